"""An HTTP request as it may be kept: without credentials, which are noted so as to spot echoes."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import httpx2

from retold.model.tools import strings_in
from retold.model.value import loads
from retold.providers import Provider, provider_at
from retold.providers.wire import without_credentials
from retold.recording.tape import MAX_BODY, Ask

# Playback needs these too. No other path is kept, since its response may be a credential.
_BESIDE = re.compile(
    r"(?:/(?:embeddings|moderations|rerank|count_tokens|input_tokens|models|responses/compact)"
    r"|:(?:countTokens|embedContent|batchEmbedContents))/?$"
)
_CONTENT = ("messages", "input", "contents", "system", "instructions", "systemInstruction")
_NAMES_SECRET = re.compile(r"(?i)auth|key|token|secret|cookie|passw|sig")
_WORD = re.compile(r"[^\s&=?#@:;,]{12,}")
"""Anything shorter is a stand-in such as `EMPTY`, which may well be a word of an answer."""


class Asking(NamedTuple):
    ask: Ask
    provider: Provider | None
    """None if it asks for no model's answer."""
    url: str
    secrets: set[str]
    kept: bool
    """Whether a log keeps it."""


def asking(request: httpx2.Request) -> Asking:
    path = request.url.path
    provider = provider_at(path) if request.method == "POST" else None
    endpoint = path.rstrip("/").rpartition("/")[2]
    if not (provider or _BESIDE.search(path)):
        return Asking(Ask(endpoint, None), None, path, set(), kept=False)
    named = [*request.headers.multi_items(), *request.url.params.multi_items()]
    secrets = _words([request.url.password, *(v for k, v in named if _NAMES_SECRET.search(k))])
    body = _body(request)
    if isinstance(body, dict):
        settings = {key: value for key, value in body.items() if key not in _CONTENT}
        stripped = without_credentials(settings)
        if stripped != settings:
            secrets |= _words(strings_in(settings)) - _words(strings_in(stripped))
        body = stripped | {key: body[key] for key in _CONTENT if key in body}
    return Asking(Ask(endpoint, body), provider, path, secrets, kept=True)


def _body(request: httpx2.Request) -> Any:
    """None where it is not JSON, and so nobody can say which part of it is a credential."""
    try:
        data = request.content
        if encoding := request.headers.get("content-encoding"):
            data = httpx2.Response(200, headers={"content-encoding": encoding}, content=data).read()
        return loads(data.decode("utf-8-sig", errors="replace")) if len(data) < MAX_BODY else None
    except (ValueError, RecursionError, httpx2.DecodingError, httpx2.RequestNotRead):
        return None


def _words(texts: Iterable[str]) -> set[str]:
    words = (word.strip("/") for text in texts for word in _WORD.findall(text))
    return {word for word in words if len(word) >= 12 and not word.startswith("application/")}
