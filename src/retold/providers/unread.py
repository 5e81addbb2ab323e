"""Model traffic in a form that retold does not read. It may hide calls, so it is never ignored."""

import re
from urllib.parse import unquote

from retold.model import events as e
from retold.providers.decoder import Decoder
from retold.providers.failures import Failure, failure_of
from retold.providers.wire import as_value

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
            self.out.append(unread_problem(self.url))
        return self.out
