"""What a log keeps for playback: each request, and the bytes that answered it.

An `Exchanged` event's `data` is base64 of one zstd frame, which holds a `_Head` as a line of
JSON and then the response's body. The request is a patch on an earlier one in the same log,
named by its fingerprint, so a log grows by what each request adds and never by its history.
"""

import io
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any

import msgspec
import zstandard

from retold.capture.patches import New, Patch, canonical, patch_between, patched
from retold.errors import Unreadable
from retold.model.events import Event, Exchanged
from retold.model.value import Value

MAX_BODY = 128 * 2**20
"""Of one request, one response, and the two compressed. A line of the log must hold them."""
_BASES, _REMEMBERED = 4, 256


class Ask(Value, frozen=True):
    """A request without what differs between machines: its host, headers and credentials."""

    endpoint: str
    """The end of its path, such as `messages` or `gemini-3-pro:generateContent`."""
    body: Any

    @property
    def fingerprint(self) -> str:
        return sha256(canonical([self.endpoint, self.body])).hexdigest()[:32]


class Answer(Value, frozen=True):
    status: int | None = None
    """None where no response came."""
    headers: dict[str, str] = {}
    """The content type, and those by which an SDK decides whether and when to retry."""
    body: bytes = b""
    """As far as it was read, with any content encoding undone."""
    failure: str | None = None
    """The class of the exception that ended it, such as `ReadTimeout`."""


Answerer = Callable[[Ask], Answer]
"""Stands in for the network. What it raises reaches the caller."""


def refusal(status: int, message: str) -> Answer:
    """An error of retold's own, in a shape that every SDK reads."""
    error = {"type": "retold_error", "code": status, "message": f"retold: {message}"}
    body = _encode({"type": "error", "error": error})
    return Answer(status, {"content-type": "application/json"}, body)


class _Head(Value, frozen=True):
    endpoint: str
    answer: Answer
    """Without its body."""
    base: str | None = None
    request: Patch = None


class Tape:
    """Reads the exchanges among a session's events, those of its subagents too."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.exchanges = [event for event in events if type(event) is Exchanged]
        self._first = {event.fingerprint: event for event in reversed(self.exchanges)}
        self._heads: dict[str, _Head] = {}
        self._latest: dict[str, Ask] = {}
        """So that reading every request in order costs a patch for each, and not a whole chain."""

    def answer(self, exchange: Exchanged) -> Answer:
        head, body = _unpacked(exchange, whole=True)
        return msgspec.structs.replace(head.answer, body=body)

    def ask(self, exchange: Exchanged) -> Ask | None:
        """None where an exchange that it builds on is gone. Its fingerprint still holds."""
        chain: dict[str, _Head] = {}
        fingerprint: str | None = exchange.fingerprint
        while fingerprint is not None and fingerprint not in self._latest:
            if fingerprint in chain or fingerprint not in self._first:
                return None
            if fingerprint not in self._heads:
                self._heads[fingerprint] = _unpacked(self._first[fingerprint], whole=False)[0]
            head = chain[fingerprint] = self._heads[fingerprint]
            fingerprint = head.base
        ask = self._latest[fingerprint] if fingerprint else Ask("", None)
        try:
            for head in reversed(chain.values()):
                ask = Ask(head.endpoint, patched(ask.body, head.request))
        except (AttributeError, TypeError, LookupError):
            raise _damaged(exchange) from None
        self._latest[exchange.fingerprint] = ask
        if len(self._latest) > _REMEMBERED:
            del self._latest[next(iter(self._latest))]
        return ask


class TapeWriter:
    """Writes the exchanges of one session or subagent, each against the nearest earlier request."""

    def __init__(self) -> None:
        # Many asides may come between two turns, and must not push the last turn out.
        self._bases: dict[bool, deque[tuple[str, Any]]] = {
            aside: deque(maxlen=_BASES) for aside in (False, True)
        }

    def build_on(self, fingerprint: str, body: Any, aside: bool) -> None:
        """Offer a request that is in the log."""
        self._bases[aside].appendleft((fingerprint, body))

    def exchanged(self, attempt: str, ask: Ask, answer: Answer, aside: bool) -> Exchanged:
        bodiless = msgspec.structs.replace(answer, body=b"")
        head = _encode(_Head(ask.endpoint, bodiless, None, New(ask.body)))
        whole = len(head)
        for base, body in (*self._bases[aside], *self._bases[not aside]):
            if len(head) < max(256, whole // 8):
                break
            patch = patch_between(body, ask.body)
            head = min(head, _encode(_Head(ask.endpoint, bodiless, base, patch)), key=len)
        data = zstandard.compress(b"\n".join([head, answer.body]))
        if len(data) > MAX_BODY:
            raise ValueError(f"they are over {MAX_BODY >> 20} MiB")
        return Exchanged(attempt, ask.fingerprint, b64encode(data).decode())


_encode = msgspec.json.Encoder().encode
_decode_head = msgspec.json.Decoder(_Head).decode


def _unpacked(exchange: Exchanged, whole: bool) -> tuple[_Head, bytes]:
    try:
        frame = zstandard.ZstdDecompressor().stream_reader(b64decode(exchange.data))
        with io.BufferedReader(frame) as reader:
            head = _decode_head(reader.readline(MAX_BODY))
            body = bytearray()
            while whole and (chunk := reader.read(2**20)):
                body += chunk
                if len(body) > MAX_BODY:
                    raise ValueError
            return head, bytes(body)
    except (ValueError, RecursionError, zstandard.ZstdError):
        raise _damaged(exchange) from None


def _damaged(exchange: Exchanged) -> Unreadable:
    return Unreadable(f"event {exchange.seq}: the provider's bytes are damaged. Record it again.")
