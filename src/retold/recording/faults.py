"""Whose fault an exception is. The words in one that the agent raised never decide."""

import re
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from retold.model.events import RunEnded
from retold.recording.plain import plain_text

if TYPE_CHECKING:
    from retold.providers.failures import Failure

_MAX_CAUSES = 20
_PACKAGES = ("openai", "anthropic", "google")
_SDKS = ("openai.", "anthropic.", "google.genai.")
_NO_KEY = re.compile("Missing credentials|Could not resolve authentication|No API key|Missing key")


class InfraError(Exception):
    """Raise it for a fault that is not the agent's, such as a sandbox that would not start."""


def describe(error: BaseException) -> str:
    text = plain_text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def interruption(reason: str | None = None) -> RunEnded:
    return RunEnded("interrupted", reason, stop_cause="interrupted")


def ending(error: BaseException) -> RunEnded:
    """How a run ends that this exception stopped."""
    if not isinstance(error, Exception):
        return interruption(f"the run was interrupted by {type(error).__name__}")
    failure = failure_behind(error)
    return RunEnded("failed", describe(error), failure.kind if failure else "subject")


def failure_behind(error: BaseException) -> "Failure | None":
    """The failed request or `InfraError` that this is, or was raised from. Else None."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if failure := _own_failure(cause):
            return failure
        cause = cause.__cause__
    return None


def lacks_key(error: BaseException) -> bool:
    """Whether it is how an SDK or `os.environ` says that a key is not set. No class says so."""
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, KeyError):
        return modules[-1:] == ["os"] and str(error).endswith("_API_KEY'")
    return bool(modules and modules[-1].startswith(_SDKS) and _NO_KEY.search(str(error)))


def _own_failure(error: Any) -> "Failure | None":
    """Classes are known by name, so that no SDK is imported just to ask."""
    from retold.providers import failures, provider_at

    classes = {f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(error).__mro__}
    response = getattr(error, "response", None)
    headers = getattr(response, "headers", None)
    if isinstance(error, InfraError):
        return failures.Failure(describe(error))
    if isinstance(carried := getattr(error, "failure", None), failures.Failure):
        return carried
    if isinstance(error, BaseExceptionGroup):
        found = [failure_behind(each) for each in error.exceptions]
        return found[0] if all(each and each.kind == "infra" for each in found) else None
    if classes & {f"{sdk}.APIConnectionError" for sdk in _PACKAGES}:
        return failures.Failure(describe(error))
    if classes & {f"{sdk}.APIError" for sdk in _PACKAGES}:
        # Google's SDK has two classes of this name: one like the others', and one of its own.
        if hasattr(error, "body"):
            return failures.failure_of(getattr(error, "status_code", None), error.body, headers)
        return failures.failure_of(
            getattr(error, "code", None), getattr(error, "details", ""), headers
        )
    if lacks_key(error):
        return failures.Failure(describe(error), retryable=False)
    # A tool's own HTTP request is the agent's business.
    if classes & {"httpx.HTTPError", "httpx2.HTTPError"}:
        with suppress(RuntimeError):
            if provider_at(error.request.url.path):
                status = getattr(response, "status_code", None)
                return failures.failure_of(status, type(error).__name__, headers)
    return None
