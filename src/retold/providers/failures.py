"""Whose fault a failed request is. Only its status and its error's type decide, never its words."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from retold.model.events import ErrorKind
from retold.model.history import cause_of
from retold.model.secrets import Masker
from retold.model.value import Value, json_text

MAX_MESSAGE = 2000


class Failure(Value, frozen=True):
    message: str
    kind: ErrorKind = "infra"
    retryable: bool = True
    status: int | None = None
    retry_after: float | None = None
    """The seconds that the provider asked for."""
    stop: str | None = None
    """The provider's word, where it is a safety filter that turned the request down."""


CUT_SHORT = Failure("the response was cut short")

# The status that each type stands for, since an error inside a stream arrives under a 200.
_TYPES = {
    400: """invalid_request_error invalid_request invalid_prompt context_length_exceeded
        request_too_large not_found_error model_not_found invalid_image invalid_image_format
        invalid_base64_image invalid_image_url invalid_image_mode image_too_large image_too_small
        image_parse_error image_file_too_large image_file_not_found
        unsupported_image_media_type empty_image_file
        exceed_context_size_error INVALID_ARGUMENT NOT_FOUND FAILED_PRECONDITION OUT_OF_RANGE""",
    401: """authentication_error permission_error invalid_api_key billing_error insufficient_quota
        billing_hard_limit_reached billing_not_active UNAUTHENTICATED PERMISSION_DENIED
        API_KEY_INVALID API_KEY_EXPIRED""",
    500: """overloaded_error api_error rate_limit_error timeout_error server_error
        rate_limit_exceeded UNAVAILABLE RESOURCE_EXHAUSTED INTERNAL DEADLINE_EXCEEDED""",
}
_STATUS_OF = {name: status for status, names in _TYPES.items() for name in names.split()}


def classify(status: int | None, *types: object) -> tuple[ErrorKind, bool]:
    """The kind of an error with this HTTP status and these types or codes, and whether to retry."""
    if _safety_word(types):
        return "subject", False
    named = [_STATUS_OF[name] for name in types if isinstance(name, str) and name in _STATUS_OF]
    # Keys and billing come first: an empty account is a 429, and Gemini's bad key a 400.
    if 401 in named:
        return "infra", False
    if status is None or status < 300:
        codes = [code for code in types if isinstance(code, int) and 400 <= code < 600]
        status = next(iter(codes + named), 500)
    if status in (408, 409, 429) or status >= 500:
        return "infra", True
    return "infra" if status in (401, 402, 403, 407) or status < 400 else "subject", False


def _safety_word(types: Iterable[object]) -> str | None:
    return next((t for t in types if isinstance(t, str) and cause_of(t) == "safety"), None)


def failure_of(status: int | None, body: Any, headers: Mapping[str, str] | None = None) -> Failure:
    """The failure that an error body, parsed or not, describes."""
    error = body[0] if isinstance(body, list) and body else body
    if isinstance(error, dict) and error.get("error"):
        error = error["error"]
    if not isinstance(error, dict):
        error = {"message": error}
    listed = error.get("details")
    details = [d for d in listed if isinstance(d, dict)] if isinstance(listed, list) else []
    types = [error.get(key) for key in ("code", "status", "type")]
    if isinstance(metadata := error.get("metadata"), dict) and "flagged_input" in metadata:
        # OpenRouter's moderation answers with a 403, as a bad key would.
        types.append("content_filter")
    kind, retryable = classify(status, *types, *(detail.get("reason") for detail in details))

    said = error.get("message", error.get("detail", error)) or ""
    words = " ".join((said if isinstance(said, str) else json_text(said))[:MAX_MESSAGE].split())
    name = next((name for name in types if isinstance(name, str) and name != "error"), None)
    label = " ".join(filter(None, [f"HTTP {status}" if status and status >= 300 else None, name]))
    # Providers quote the key that they turn down.
    message = Masker().text(": ".join(filter(None, [label, words])) or "an unexplained error")
    delays = [detail.get("retryDelay") for detail in details]
    wait = retry_after(headers or {}, *delays)
    return Failure(message, kind, retryable, status, wait, _safety_word(types))


def retry_after(headers: Mapping[str, str], *delays: object) -> float | None:
    """The wait in seconds that these headers, or else Gemini's `retryDelay`s, ask for."""
    named = {name.lower(): value for name, value in headers.items()}
    if (milliseconds := _number(named.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    for value in (named.get("retry-after"), *delays):
        if (seconds := _number(value)) is not None:
            return seconds
    if "retry-after" in named:
        from email.utils import parsedate_to_datetime

        with suppress(TypeError, ValueError):
            wait = parsedate_to_datetime(named["retry-after"]) - datetime.now(UTC)
            return max(0.0, wait.total_seconds())
    return None


def _number(text: object) -> float | None:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)s?\s*", str(text))
    return float(match[1]) if match else None
