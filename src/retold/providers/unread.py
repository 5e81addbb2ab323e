"""Model traffic in a form that retold does not read. It may hide calls, so it is never ignored."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from retold.model import events as e
from retold.model.usage import Usage
from retold.model.value import Shape
from retold.providers.decoder import MAX_PENDING, Decoder
from retold.providers.failures import Failure, failure_of
from retold.providers.wire import as_value, count

_POSTED = re.compile(
    r"""(?: /v\d\w*/(?:.+/)?interactions                                # Gemini Interactions
    | :(?:batchGenerateContent|generateMessage|generateText|rawPredict|streamRawPredict)
    | /completions | /v1/complete                                       # plain completions
    | /v1/(?:messages/)?batches
    | /threads/(?:[^/]+/)?runs | /submit_tool_outputs                   # OpenAI Assistants
    | /model/.+/(?:converse|converse-stream|invoke|invoke-with-response-stream)  # Bedrock
    | /api/(?:chat|generate) | /v[12]/chat                              # Ollama, Cohere
    )/?$""",
    re.VERBOSE,
)
_SOCKETS = re.compile(r"(?:/realtime|/responses|BidiGenerateContent\w*)/?$")
_NO_ANSWER = re.compile(r"(?i)embed|rerank|moderation|tokeniz|tokens\b|token-count|template")
_BILLED = re.compile(
    r"""(?: /embeddings | /rerank | :(?:embedContent|batchEmbedContents|predict(?:LongRunning)?)
    | /images/(?:generations|edits|variations) | /audio/(?:speech|transcriptions|translations)
    | /v1/videos
    )/?$""",
    re.VERBOSE,
)


def is_billed(method: str, url: str) -> bool:
    """Whether it costs money and can make no call, as an embedding or a picture."""
    return method.upper() == "POST" and bool(_BILLED.search(unquote(url.partition("?")[0])))


def is_unread(method: str, url: str, body: bytes) -> bool:
    """Whether a request that no provider takes asks a model for an answer all the same."""
    address = unquote(url.partition("?")[0])
    if address.startswith(("ws://", "wss://")):
        return bool(_SOCKETS.search(address))
    path = re.sub(r"^\w+://[^/]*", "", address)
    if method.upper() != "POST" or _NO_ANSWER.search(path):
        return False
    if _POSTED.search(path):
        return True
    sent = as_value(body.decode(errors="replace")) if b'"model"' in body else None
    return (
        isinstance(sent, dict)
        and isinstance(sent.get("model"), str)
        and isinstance(sent.get("messages") or sent.get("contents"), list)
    )


def unread_problem(url: str) -> e.Problem:
    """It names only the path's end, since the rest may hold an account's name or a key."""
    endpoint = url.partition("?")[0].rstrip("/").rpartition("/")[2]
    message = f"a request to a model at /{endpoint} is in an API that retold does not read"
    return e.Problem("unknown", message, lost=True)


class UnreadDecoder(Decoder):
    """Tells only whether the request was turned down, which hides nothing."""

    def feed(self, chunk: bytes) -> list[e.Event]:
        return []

    def close(self, failure: Failure | None = None) -> list[e.Event]:
        self.out = []
        if self.status >= 300:
            self.fail(failure_of(self.status, "", self.headers))
        elif failure and self.headers is None:
            # No response began.
            self.fail(failure)
        else:
            self.answered()
        return self.out

    def answered(self) -> None:
        self.out.append(unread_problem(self.url))


class _Embeddings(Shape):
    model: str | None = None
    usage: Any = None


class BilledDecoder(UnreadDecoder):
    """Tells the tokens of embeddings. Any other is marked as having no known price."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._body = bytearray()

    def feed(self, chunk: bytes) -> list[e.Event]:
        if "/embeddings" in self.url and len(self._body) < MAX_PENDING:
            self._body += chunk
        return []

    def answered(self) -> None:
        if "embed" not in self.url.rpartition("/")[2].lower():
            self.note(usage=Usage(lower_bound=True))
        with suppress(ValueError):
            told = msgspec.json.decode(self._body, type=_Embeddings)
            tokens = count(told.usage, "prompt_tokens") or count(told.usage, "total_tokens")
            self.note(model=told.model, usage=Usage(tokens) if tokens else None)
