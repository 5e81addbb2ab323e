"""What every provider's response decoder shares: bytes are pushed in, and events come out.

A body is a stream of server-sent events or else whole JSON. Its first character tells which, since
gateways mislabel the content type. The events do not depend on how the bytes were chunked. A
decoder never raises: what it cannot read becomes a problem, and a response that does not reach its
end becomes a failed attempt.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Block, Citation, Reasoning, Text, ToolCall, parse_arguments
from retold.model.config import Config
from retold.model.usage import Usage, unless_standard
from retold.model.value import Json, loads
from retold.providers.failures import CUT_SHORT, Failure, failure_of
from retold.providers.wire import MISSHAPEN, as_value, made_up_id, object_at, settings_of

MAX_PENDING = 128 * 2**20
"""Of one event, or of one body that is not streamed."""

_FIELDS = (b"event:", b"id:", b"retry:", b":")
_LEAD = b"\xef\xbb\xbf \t\r\n"


class TooLarge(Exception):
    pass


class Splitter:
    def __init__(self, streamed: bool | None = None) -> None:
        self.streamed = streamed
        self._pending = bytearray()
        """The line in progress, or all of a body that is not streamed."""
        self._data: bytes | bytearray | None = None
        self._loose = bytearray()
        """Lines that are no part of an event, which is how Gemini may send an error."""
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes | bytearray]:
        """The data of each event that this chunk completes."""
        if self.streamed is None:
            if not (chunk := chunk.lstrip(_LEAD)):
                return []
            self.streamed = chunk[0] not in b"{["
        if not self.streamed or not chunk:
            self._hold(self._pending, chunk)
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
            self._after_cr = False
        # Looking for an int is several times quicker than for bytes.
        if 13 in chunk:
            self._after_cr = chunk[-1] == 13
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._pending and lines:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        if rest:
            self._hold(self._pending, rest)

        found, data = [], self._data
        for line in lines:
            if not line:
                if data is not None:
                    found.append(data)
                    data = None
            elif line[:5] != b"data:":
                if not line.startswith(_FIELDS):
                    self._hold(self._loose, line + b"\n")
            elif data is None:
                data = line[5:]
            else:
                data = data if isinstance(data, bytearray) else bytearray(data)
                self._hold(data, b"\n" + line[5:])
        self._data = data
        return found

    def close(self) -> tuple[list[bytes | bytearray], str]:
        """An event that never got its blank line, and all the text that was no event."""
        if self.streamed and any(name.startswith(self._pending) for name in (b"data:", *_FIELDS)):
            self._pending.clear()
        last = self.feed(b"\n\n\n") if self.streamed else []
        return last, (self._loose + self._pending).decode("utf-8-sig", errors="replace").strip()

    @staticmethod
    def _hold(buffer: bytearray, data: bytes) -> None:
        buffer += data
        if len(buffer) > MAX_PENDING:
            buffer.clear()
            raise TooLarge


def documents(text: str) -> Iterator[str]:
    """The JSON values in a text, with a list's elements one by one, and last whatever is torn."""
    start, decoder = 0, json.JSONDecoder()
    while start < len(text):
        if text[start] in "[],\r\n\t ":
            start += 1
            continue
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            end = len(text)
        yield text[start:end]
        start = end


_REGIONAL = re.compile(
    r"(\w+)\.api\.openai\.com|([\w-]+)-aiplatform\.googleapis\.com"
    r"|aiplatform\.(\w+)\.rep\.googleapis\.com"
)
_TICKS_A_DOLLAR = 1e10


def host_at(url: str) -> str | None:
    """The server's name. An address, or a name without a domain, says nothing of who runs it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    if parts.hostname == "router.huggingface.co":
        # It passes a request on to the provider that its path names, at that one's price.
        return f"{parts.hostname}/{parts.path[1:].partition('/')[0]}"
    return parts.hostname if re.search(r"\.[a-z]+$", parts.hostname or "") else None


def region_of(host: str | None) -> str | None:
    found = _REGIONAL.fullmatch(host or "")
    return found[found.lastindex or 0] if found else None


def as_charged(usage: Usage, counts: Json) -> Usage:
    """With the cost that the provider's usage object states, if it states all of it."""
    cost = _dollars(counts.get("cost"), counts.get("cost_usd"), counts.get("estimated_cost"))
    if cost is None and (ticks := _dollars(counts.get("cost_in_usd_ticks"))) is not None:
        cost = ticks / _TICKS_A_DOLLAR
    upstream = _dollars(object_at(counts, "cost_details").get("upstream_inference_cost"))
    # With the user's own key, a router's cost is only its fee. Without, it may repeat its cost.
    if counts.get("is_byok", (upstream or 0) > (cost or 0)):
        if not upstream:
            return replace(usage, lower_bound=usage.lower_bound or bool(cost))
        cost = (cost or 0) + upstream
    return usage if cost is None else replace(usage, cost_usd=cost)


def _dollars(*stated: Any) -> float | None:
    """The first of these that is an amount: a number, one as text, or an object with a total."""
    for amount in stated:
        if isinstance(amount, dict) and str(amount.get("currency") or "usd").lower() == "usd":
            totals = ("total_cost", "total_cost_usd", "total", "usd")
            amount = next((amount[key] for key in totals if key in amount), None)
        if type(amount) in (int, float, str):
            with suppress(ValueError, OverflowError):
                if 0 <= float(amount) < 1e18:
                    return float(amount)
    return None


MAX_PROBLEMS = 20
"""For one response. The last one says that there are more."""

_CALL_KINDS = re.compile(r"(?i)tool|call|function|exec|command|shell|(?<![a-z])action|mcp|_use\b")
_CALL_KEYS = re.compile(
    rb'(?i)"(?:arguments|args|input|command|call_?id|tool_?(?:calls?|use|name)|function_?call)"\s*:'
)
_WAITING = ("tool_use", "tool_calls", "function_call")


class Decoder:
    """Decodes the response to one attempt. Feed it decompressed bytes, and always close it."""

    parse: Callable[[Any], Any]
    """From one event's JSON, or a whole body's, to what `take` wants."""

    def __init__(
        self,
        attempt: str,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        url: str = "",
        config: Config | None = None,
    ) -> None:
        self.attempt, self.status, self.headers, self.url = attempt, status, headers, url
        asked = settings_of(config, config.provider or "") if config else {}
        self.tier: object = asked.get("service_tier") or asked.get("serviceTier")
        """The one that was asked for, until the response says which it got. So is `speed`."""
        self.speed: object = asked.get("speed")
        self.failure: Failure | None = None
        self.finished = False
        """The provider has marked the response's end."""
        self.out: list[e.Event] = []
        self.blocks: list[Block] = []
        """Each as it was when it began."""
        self.places: dict[Hashable, int] = {}
        """Where each block is, by the provider's own key for it."""
        self.pieces: dict[int, list[str]] = {}
        """The text, or the arguments, streamed into each block."""
        self._open_calls: dict[int, Any] = {}
        self._facts: dict[str, Any] = {}
        self._problems: set[str] = set()
        self._lost = False
        self._data: bytes | bytearray = b""
        """The JSON that is being read."""
        self._splitter: Splitter | None = Splitter(None if status < 300 else False)

    def take(self, chunk: Any) -> None:
        raise NotImplementedError

    def wind_up(self) -> None:
        """Emit whatever was held back for the response's end."""

    def feed(self, chunk: bytes) -> list[e.Event]:
        out = self.out = []
        if self._splitter is None:
            return out
        try:
            for data in self._splitter.feed(chunk):
                self._read(data)
        except TooLarge:
            message = f"one piece of the response is over {MAX_PENDING // 2**20} MiB"
            self.fail(Failure(f"{message}; the rest was not read", retryable=False))
            self.lose(message)
            self._splitter = None
            out += self._end(None)
        return out

    def close(self, failure: Failure | None = None) -> list[e.Event]:
        """The last events. `failure` is why the bytes stopped, and counts if that was early."""
        splitter, self._splitter, self.out = self._splitter, None, []
        if splitter is None:
            return []
        try:
            last, text = splitter.close()
        except TooLarge:
            last, text = [], ""
        if self.status >= 300:
            self.fail(failure_of(self.status, as_value(text), self.headers))
        else:
            # What is torn here is the cut itself, which the attempt's error reports.
            for data in last:
                self._read(data, may_be_torn=True)
            for document in documents(text):
                self._read(document.encode(), may_be_torn=not self.finished)
            if text and not (self.finished or self.failure or failure or splitter.streamed):
                self.lose("the response's body cannot be read")
            if text and not (self._facts or self.blocks or _is_torn(text)):
                failure = failure or failure_of(self.status, f"not a model's response: {text}")
                self.lose("the response's body cannot be read")
        return self.out + self._end(failure)

    def _end(self, failure: Failure | None) -> list[e.Event]:
        self.out = []
        self.end_calls()
        try:
            self.wind_up()
        except MISSHAPEN as error:
            self._damaged(error, "")
        if self._facts.get("stop") in _WAITING and ToolCall not in map(type, self.blocks):
            self.lose("the response stopped for a call, and none is in it")
        if not self.finished:
            self.fail(failure or CUT_SHORT)
            if failure and self.failure is failure and failure.kind == "subject":
                # Its caller left and the provider went on, so it is billed, unlike a refusal.
                self.note(stop="unknown")
        return self.out

    def _read(self, data: bytes | bytearray, may_be_torn: bool = False) -> None:
        self._data = data
        try:
            try:
                chunk = self.parse(data)
            except ValueError:
                # Half a character is legal in JavaScript's JSON, and a delta may end in one.
                text = data.decode(errors="replace").strip()
                if text in ("", "[DONE]") or (may_be_torn and as_value(text) is text):
                    return
                chunk = self.parse(msgspec.json.encode(loads(text)))
            self.take(chunk)
        except MISSHAPEN as error:
            self._damaged(error, data.decode(errors="replace"))

    def _damaged(self, error: Exception, text: str) -> None:
        message = f"a piece of the response cannot be read ({error}); skipped"
        self._problem(e.Problem("damaged", message, lost=True, record=text.strip() or None))

    def may_be_call(self, kind: str = "") -> bool:
        """Whether the JSON that is being read, which is of this type, looks like part of a call."""
        return bool(_CALL_KINDS.search(kind) or _CALL_KEYS.search(self._data))

    def unknown(self, what: str, lost: bool) -> None:
        self._problem(e.Problem("unknown", f"{what} is not understood", lost=lost))

    def lose(self, why: str) -> None:
        """Say that calls may be missing, unless something has said so."""
        if not self._lost:
            self._problem(e.Problem("missing", why, lost=True))

    def _problem(self, problem: e.Problem) -> None:
        self._lost |= problem.lost
        if len(self._problems) == MAX_PROBLEMS - 1:
            problem = e.Problem("damaged", "more of the response cannot be read", lost=True)
        key = (
            f"{problem.message}{problem.lost}"
            if problem.kind == "unknown"
            else str(len(self._problems))
        )
        if key not in self._problems and len(self._problems) < MAX_PROBLEMS:
            self._problems.add(key)
            self.out.append(problem)

    def note(self, **facts: str | Usage | None) -> None:
        """State those facts about the attempt that are new."""
        if isinstance(usage := facts.get("usage"), Usage):
            facts["usage"] = self.on_its_terms(usage)
        new: dict[str, Any] = {
            name: fact for name, fact in facts.items() if fact and fact != self._facts.get(name)
        }
        if new:
            self._facts |= new
            self.out.append(e.Responded(self.attempt, **new))

    def on_its_terms(self, usage: Usage) -> Usage:
        """With what changes the price of every turn of this response."""
        host = host_at(self.url)
        return msgspec.structs.replace(
            usage,
            tier=unless_standard(self.tier),
            speed=unless_standard(self.speed),
            region=usage.region or region_of(host),
            host=usage.host or host,
        )

    def finish(self, stop: str | None, usage: Usage | None = None) -> None:
        self.end_calls()
        self.finished = True
        self.note(stop=stop or "unknown", usage=usage)

    def fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            self.note(stop=failure.stop, error=failure.message, error_kind=failure.kind)

    def fail_with(self, error: Any) -> None:
        self.fail(failure_of(self.status, error, self.headers))

    def add(self, block: Block, key: Hashable = None) -> int:
        index = self.places[key] = len(self.blocks)
        if type(block) is ToolCall and not block.id:
            block = msgspec.structs.replace(block, id=made_up_id(self.attempt, index))
        self.blocks.append(block)
        self.pieces[index] = [block.text] if isinstance(block, Text | Reasoning) else []
        self.out.append(e.Responded(self.attempt, [block]))
        return index

    def write(self, key: Hashable, text: str, blank: Text | Reasoning) -> None:
        """Extend the block with this key if it is the last, and else begin one like `blank`."""
        index = self.places.get(key)
        if index == len(self.blocks) - 1:
            self.pieces[index].append(text)
            self.out.append(e.Delta(self.attempt, index, text))
        else:
            self.add(msgspec.structs.replace(blank, text=text), key)

    def amend(self, key: Hashable, **facts: Any) -> None:
        self.out.append(e.Amended(self.attempt, self.places[key], **facts))

    def cite(self, key: Hashable, citations: Iterable[Citation]) -> None:
        if found := tuple(citations):
            if key in self.places:
                self.amend(key, citations=found)
            else:
                self.add(Text("", found), key)

    def begin_call(self, call: ToolCall, key: Hashable) -> None:
        """Its arguments follow in pieces. Those that it has now count only if none does."""
        index = self.add(msgspec.structs.replace(call, arguments=None, raw=None), key)
        self._open_calls[index] = call

    def end_call(self, index: int, whole: bool = True) -> None:
        if (call := self._open_calls.pop(index, None)) is None:
            return
        text = "".join(self.pieces[index])
        if text and call.raw is not None:
            self.out.append(e.Amended(self.attempt, index, raw=text))
        elif text.strip():
            self.out.append(e.Amended(self.attempt, index, *parse_arguments(text)))
        elif whole:
            self.out.append(e.Amended(self.attempt, index, call.arguments, call.raw))

    def forget_call(self, index: int) -> None:
        """Its arguments are known better than from its pieces."""
        self._open_calls.pop(index, None)

    def end_calls(self) -> None:
        for index in list(self._open_calls):
            self.end_call(index, whole=self._splitter is not None or self.finished)


def _is_torn(text: str) -> bool:
    return text.startswith(("{", "[")) and as_value(text) is text
