"""What every provider's response decoder shares: bytes are pushed in, and events come out.

The events do not depend on how the bytes were chunked. A decoder never raises: what it cannot
read becomes a problem, and a response that does not reach its end becomes a failed attempt.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import msgspec

from retold.model import events as e
from retold.model.blocks import Block, Citation, Reasoning, Text, ToolCall, parse_arguments
from retold.model.config import Config
from retold.model.usage import Usage, unless_standard
from retold.model.value import loads
from retold.providers.billing import host_at, region_of
from retold.providers.failures import CUT_SHORT, Failure, failure_of
from retold.providers.splitting import MAX_PENDING, Splitter, TooLarge, documents
from retold.providers.wire import MISSHAPEN, as_value, made_up_id, settings_of

MAX_PROBLEMS = 20
"""For one response. The last one says that there are more."""

_CALL_KINDS = re.compile(r"(?i)tool|call|function|exec|command|shell|(?<![a-z])action|mcp|_use\b")
_CALL_KEYS = re.compile(
    rb'(?i)"(?:arguments|args|input|command|call_?id|tool_?(?:calls?|use|name)|function_?call)"\s*:'
)
_WAITING = ("tool_use", "tool_calls", "function_call")


class Shape(msgspec.Struct, gc=False):
    """Part of a provider's JSON. Only the fields that are named get decoded."""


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
        """State those facts about the attempt that are news."""
        if isinstance(usage := facts.get("usage"), Usage):
            facts["usage"] = self.on_its_terms(usage)
        news: dict[str, Any] = {
            name: fact for name, fact in facts.items() if fact and fact != self._facts.get(name)
        }
        if news:
            self._facts |= news
            self.out.append(e.Responded(self.attempt, **news))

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
