"""What a log keeps for playback: each request, and the bytes that answered it.

An `Exchanged` event's `data` is base64 of one zstd frame, which holds a `_Head` as a line of
JSON and then the response's body. The request is a patch on an earlier one in the same log,
named by its fingerprint, so a log grows by what each request adds and never by its history.
"""

import io
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import Any

import msgspec
import zstandard

from retold.errors import Unreadable
from retold.model.events import Event, Exchanged
from retold.model.value import Value

MAX_BODY = 128 * 2**20
"""Of one request, one response, and the two compressed. A line of the log must hold them."""
_BASES, _REMEMBERED = 4, 256
# Encoding tells 1, 1.0 and true apart, which == does not.
canonical = msgspec.json.Encoder(order="sorted").encode
_SHORT = 64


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


class _Edit(msgspec.Struct, frozen=True, array_like=True):
    """Logs hold these, so their shapes never change."""


class New(_Edit, frozen=True, tag="new"):
    value: Any


class Fields(_Edit, frozen=True, tag="fields"):
    """An object with exactly these keys, each an edit of the old value at that key."""

    fields: dict[str, "Patch"]


class Splice(_Edit, frozen=True, tag="splice"):
    """A string with this many characters of the old one's start and end, and text between."""

    head: int
    text: str
    tail: int


class Items(_Edit, frozen=True, tag="items"):
    """An array. Each piece is the old items from `start` to `stop`, or an edit of one of them."""

    pieces: list[tuple[int, int, "Patch"]]


Patch = New | Fields | Splice | Items | None
"""One JSON value as an edit of another. None is the old value as it was."""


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


def patch_between(old: Any, new: Any) -> Patch:
    if type(old) is not type(new):
        return New(new)
    if type(new) is dict:
        fields = {
            key: patch_between(old[key], item) if key in old else New(item)
            for key, item in new.items()
        }
        return Fields(fields) if len(old) != len(new) or any(fields.values()) else None
    if type(new) is list:
        pieces = list(_pieces(old, new))
        return None if old == new == [] or pieces == [(0, len(old), None)] else Items(pieces)
    if old == new and (type(new) is not float or repr(old) == repr(new)):
        return None
    if type(new) is str and min(len(old), len(new)) > _SHORT:
        head = in_common(old, new)
        tail = in_common(old[head:][::-1], new[head:][::-1])
        return Splice(head, new[head : len(new) - tail], tail)
    return New(new)


def in_common(a: str, b: str) -> int:
    """How many characters they begin with alike."""
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect_left(lengths, True, key=lambda length: not a.startswith(b[:length]))


def _pieces(old: list[Any], new: list[Any]) -> Iterator[tuple[int, int, Patch]]:
    keys = list(map(canonical, old))
    first = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
    start = stop = 0
    for item in new:
        key = canonical(item)
        if stop < len(keys) and keys[stop] == key:
            stop += 1
            continue
        if start < stop:
            yield start, stop, None
        if (found := first.get(key)) is not None:
            start, stop = found, found + 1
        elif stop < len(old):
            yield stop, stop + 1, patch_between(old[stop], item)
            start = stop = stop + 1
        else:
            yield stop, stop, New(item)
            start = stop
    if start < stop:
        yield start, stop, None


def patched(old: Any, patch: Patch) -> Any:
    """The new value. It shares what did not change with the old one."""
    match patch:
        case None:
            return old
        case New(value):
            return value
        case Fields(fields):
            return {key: patched(old.get(key), edit) for key, edit in fields.items()}
        case Splice(head, text, tail):
            return old[:head] + text + old[len(old) - tail :]
        case Items(pieces):
            items = []
            for start, stop, edit in pieces:
                if edit is None:
                    items += old[start:stop]
                else:
                    items.append(patched(old[start] if start < stop else None, edit))
            return items
