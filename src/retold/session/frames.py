"""The live view of a session: events in, frames of PromptJuggler's stream protocol out.

Each event is folded, the chat's items are compared with those already sent, and the frames are
the difference. So a client that applies them holds the fetched run, whatever the events were.
What lands at a message's end, or resolves one call, needs no comparing: a stream stays linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal
from zlib import crc32

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Block, Reasoning, Text, ToolCall, ToolResult
from retold.model.history import Call, Message
from retold.model.value import Json, Value
from retold.session.chat import (
    DataItem,
    Item,
    Link,
    Payloads,
    TextItem,
    ToolItem,
    item_of,
    items_of,
    public_error,
    speaks,
)
from retold.session.fold import Fold, Folding
from retold.session.session import Run


class BaseFrame(Value, frozen=True, kw_only=True, rename="camel", tag_field="kind"):
    kind: ClassVar[str]
    id: str = ""
    """The cursor from which to resume just after this frame."""
    run_id: str = ""
    channel: str | None = None


class Reset(BaseFrame, frozen=True, tag="reset"):
    """Opens a segment, and discards what it and all later ones held."""

    segment: int
    seq: int
    kind = "reset"


class Token(BaseFrame, frozen=True, tag="token"):
    """More prose."""

    segment: int
    seq: int
    text: str
    kind = "token"


class Data(BaseFrame, frozen=True, tag="data"):
    """A payload."""

    segment: int
    seq: int
    tool: str
    payload: Json
    kind = "data"


class ToolStart(BaseFrame, frozen=True, tag="tool_start"):
    """A tool was called."""

    segment: int
    seq: int
    ref: str
    tool: str
    kind = "tool_start"


class ToolEnd(BaseFrame, frozen=True, tag="tool_end"):
    """That call has its result."""

    ref: str
    tool: str
    status: Literal["ok", "error"]
    queries: list[str] = []
    citations: list[Link] = []
    kind = "tool_end"


class Done(BaseFrame, frozen=True, tag="done"):
    """The run is over, and did not fail."""

    kind = "done"


class Failed(BaseFrame, frozen=True, tag="failure"):
    """The run failed or was interrupted."""

    code: Literal["subject", "infra", "interrupted"]
    message: str
    kind = "failure"


class Stale(BaseFrame, frozen=True, tag="stale"):
    """Forget every unfinished run. What follows starts at a run's first `reset`."""

    kind = "stale"


Frame = Reset | Token | Data | ToolStart | ToolEnd | Done | Failed | Stale


def frames(events: Iterable[e.Event]) -> Iterator[Frame]:
    """The frames of a session that is no longer growing."""
    framer = Framer()
    for event in events:
        yield from framer.feed(event)
    yield from framer.finish()


def pass_of(cursor: str) -> str:
    """What the cursors of one pass over one run have in common."""
    return cursor.partition(".")[0]


class Framer:
    """Turns one session's events into frames. The same events always give the same cursors."""

    def __init__(self) -> None:
        self._fold = Fold()
        self._live: _Live | None = None
        self._ended: Run | None = None
        self._begun: set[str] = set()
        self._passes = 0

    @property
    def open(self) -> bool:
        """Whether a run has begun and has had neither `done` nor `failure`."""
        return self._live is not None

    def feed(self, event: e.Event) -> list[Frame]:
        if event.subagent is not None or type(event) is e.Exchanged:
            return []
        self._fold.feed(event)
        if self._live and (direct := self._live.directly(event, self._fold)) is not None:
            return list(map(self._live.stamp, direct))
        folding = self._fold.folding()
        run, out = folding.run, []
        if self._live and self._live.run is not run:
            out += self.finish()
        if run is None or (run is self._ended and run.over):
            return out
        if self._live is None:
            self._passes += 1
            self._live, self._ended = _Live(run, self._passes), None
            if run.id in self._begun:
                # A client drops all frames of a run that has ended, unless it forgets the end.
                out.append(self._live.stamp(Stale()))
            self._begun.add(run.id)
        out += self._live.update(event, folding)
        return out + self.finish() if run.over else out

    def finish(self) -> list[Frame]:
        """End the open run if it awaits nothing. Some sources never say that a run is over."""
        live = self._live
        if live is None or live.run.status == "pending":
            return []
        self._live, self._ended = None, live.run
        return live.end()


class _Segment:
    """What a client holds of one model message."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.tokens: list[str] = []
        """Sent after `items`. Joining them one by one would make a long answer quadratic."""
        self.refs: dict[int, str] = {}
        """Of the tools that are pending, by their place in `items`."""
        self.calls: dict[int, int] = {}
        """The place in `items` of each call that shows as a tool, by the call's identity."""
        self.seq = 0

    def next(self) -> int:
        self.seq += 1
        return self.seq

    def held(self) -> list[Item]:
        if self.tokens:
            if self.items and isinstance(last := self.items[-1], TextItem):
                self.tokens.insert(0, last.content)
                self.items.pop()
            self.items.append(TextItem("".join(self.tokens)))
            self.tokens.clear()
        return self.items

    def leads_to(self, items: list[Item]) -> bool:
        """Whether frames can get there, which only append and resolve pending tools."""
        held = self.held()
        for place, (old, new) in enumerate(zip(held, items, strict=False), 1):
            if isinstance(old, TextItem) and isinstance(new, TextItem):
                grew = place == len(held) and new.content.startswith(old.content)
                fits = grew or old.content == new.content
            elif isinstance(old, ToolItem) and isinstance(new, ToolItem):
                fits = old == new or (old.status == "pending" and old.name == new.name)
            else:
                # To Python, though not to a client, 1 equals true.
                fits = _encode(old) == _encode(new)
            if not fits:
                return False
        return len(held) <= len(items)


class _Live:
    """One pass over one run. Segment n shows the nth of the model's messages that still stand."""

    def __init__(self, run: Run, number: int) -> None:
        self.run = run
        self._segments: list[_Segment] = []
        self._messages: list[Message] = []
        self._places: dict[str, int] = {}
        self._data: Payloads = defaultdict(list)
        self._history_seen = self._data_seen = self._tools = self._sent = 0
        self._name = f"{number}-{crc32(run.id.encode()):x}"
        self._checksum = 0

    def stamp(self, frame: Frame) -> Frame:
        """The checksum makes a cursor unknown once the frames that led to it have changed."""
        self._sent += 1
        self._checksum = crc32(_encode(frame), self._checksum)
        return self._named(frame, f"{self._sent}.{self._checksum:x}")

    def directly(self, event: e.Event, fold: Fold) -> list[Frame] | None:
        """The frames for an event whose effect is plain. None where it takes comparing."""
        last = max(len(self._messages) - 1, 0)
        match event:
            case e.Delta(message=id) if id in self._places:
                return self._grow(self._places[id], event)
            case e.Emitted():
                return self._append(last, DataItem(event.tool, event.payload))
            case e.Responded(id, [block], standing=None) if self._places.get(id) == last:
                return self._extend(last, block)
            case e.Amended(id, index, block=None) if id in self._places:
                content = self._messages[self._places[id]].content
                if 0 <= index < len(content) and _amends_unseen(content[index], fold):
                    return []
            case e.Returned(result=result):
                calls = fold.folding().calls.get(result.call, [])
                if len(calls) == 1 and calls[0].results and calls[0].results[-1] is result:
                    return self._resolve(last, calls[0])
        return None

    def _grow(self, place: int, delta: e.Delta) -> list[Frame] | None:
        blocks = self._messages[place].content[delta.index :]
        if not delta.text or (blocks and type(blocks[0]) is Reasoning):
            return []
        if delta.index < 0 or len(blocks) != 1 or type(blocks[0]) is not Text:
            return None
        return self._token(place, delta.text)

    def _extend(self, place: int, block: Block) -> list[Frame] | None:
        if type(block) is Text:
            return self._token(place, block.text) if block.text else []
        if type(block) is not ToolCall:
            return None if type(block) is ToolResult else []
        call, segment = self._messages[place].calls[-1], self._segments[place]
        if type(item := item_of(call)) is ToolItem:
            segment.calls[id(call)] = len(segment.held())
        return self._append(place, item) if item else []

    def _resolve(self, place: int, call: Call) -> list[Frame] | None:
        segment = self._segments[place]
        if (index := segment.calls.get(id(call), -1)) not in segment.refs:
            return None
        item = item_of(call)
        assert item is not None
        segment.items[index] = item
        return list(self._frames_for(place, index, item))

    def _token(self, place: int, text: str) -> list[Frame]:
        segment = self._segments[place]
        segment.tokens.append(text)
        return [Token(place, segment.next(), text)]

    def _append(self, place: int, item: Item) -> list[Frame]:
        held = self._segments[place].held()
        held.append(item)
        return list(self._frames_for(place, len(held) - 1, None))

    def update(self, event: e.Event, folding: Folding) -> list[Frame]:
        first = self._first_touched(event, folding)
        history = self.run.history
        # Only a rewrite can bring back a message that was withdrawn.
        rewritten = type(event) is e.Rewritten
        later = history if rewritten else self._messages[first:] + history[self._history_seen :]
        for message in self._messages[first:]:
            self._places.pop(message.id, None)
        del self._messages[first:]
        for message in filter(speaks, later):
            self._places[message.id] = len(self._messages)
            self._messages.append(message)
        for datum in self.run.data[self._data_seen :]:
            self._data[datum.message].append(datum)
        self._history_seen, self._data_seen = len(history), len(self.run.data)
        return [self.stamp(frame) for frame in self._difference(first)]

    def end(self) -> list[Frame]:
        """The last cursor names only the outcome, so that it holds when a crash is written up."""
        run = self.run
        if run.status in ("completed", "stopped"):
            return [self._named(Done(), "done")]
        cut_short = [
            self.stamp(ToolEnd(ref, item.name, "error"))
            for segment in self._segments
            for place, ref in segment.refs.items()
            if isinstance(item := segment.items[place], ToolItem)
        ]
        message = public_error(run.error or "", run)
        failure = Failed("interrupted" if run.status == "interrupted" else run.error_kind, message)
        return [*cut_short, self._named(failure, "failure")]

    def _named(self, frame: Frame, place: str) -> Frame:
        run = self.run
        return replace(frame, id=f"{self._name}.{place}", run_id=run.id, channel=run.channel)

    def _first_touched(self, event: e.Event, folding: Folding) -> int:
        """A segment before which the event changed nothing. Any event may add to the last."""
        last = max(len(self._messages) - 1, 0)
        match event:
            case e.Rewritten():
                return 0
            case e.ResultAmended():
                calls = folding.calls.get(event.call, ())
                return self._caller([found for call in calls for found in call.results], last)
            case e.Amended(message=id) | e.Delta(message=id):
                if (place := self._places.get(id)) is None:
                    return 0 if type(event) is e.Amended else last
                # The block may be a result, whose call is in an earlier message.
                return self._caller(self._messages[place].content[event.index :][:1], place)
            case e.Responded() | e.Said():
                return self._caller(event.content, self._places.get(event.id, last))
            case e.Returned():
                return self._caller([event.result], last)
        return last

    def _caller(self, blocks: Iterable[object], first: int) -> int:
        """The first segment with a call that these blocks answer, if that is before `first`."""
        results = {id(block) for block in blocks if type(block) is ToolResult}
        place = len(self._messages)
        while results and place:
            place -= 1
            results -= {id(found) for call in self._messages[place].calls for found in call.results}
        return min(first, place)

    def _difference(self, first: int) -> Iterator[Frame]:
        segments, count = self._segments, max(len(self._messages), 1)
        for place in range(first, count):
            items = items_of(self._messages[place : place + 1], self._data, opening=place == 0)
            if place == len(segments) or not segments[place].leads_to(items):
                yield self._reset(place)
            yield from self._additions(place, items)
        if any(segment.seq for segment in segments[count:]):
            yield self._reset(count)

    def _reset(self, place: int) -> Reset:
        self._segments[place:] = [_Segment()]
        return Reset(place, 0)

    def _additions(self, place: int, items: list[Item]) -> Iterator[Frame]:
        segment = self._segments[place]
        held, segment.items = segment.held(), items
        calls = (call for message in self._messages[place : place + 1] for call in message.calls)
        shown = (id(call) for call in calls if type(item_of(call)) is ToolItem)
        tools = (index for index, item in enumerate(items) if type(item) is ToolItem)
        segment.calls = dict(zip(shown, tools, strict=True))
        for index in range(len(items)):
            yield from self._frames_for(place, index, held[index] if index < len(held) else None)

    def _frames_for(self, place: int, index: int, old: Item | None) -> Iterator[Frame]:
        """The frames that bring a client from the old item to the one that is there now."""
        segment = self._segments[place]
        item = segment.items[index]
        if isinstance(item, TextItem):
            if text := item.content[len(old.content) if isinstance(old, TextItem) else 0 :]:
                yield Token(place, segment.next(), text)
        elif isinstance(item, DataItem):
            if old is None:
                yield Data(place, segment.next(), item.tool, item.payload)
        else:
            if old is None:
                self._tools += 1
                ref = segment.refs[index] = f"t{self._tools}"
                yield ToolStart(place, segment.next(), ref, item.name)
            if item.status != "pending" and index in segment.refs:
                ref = segment.refs.pop(index)
                yield ToolEnd(ref, item.name, item.status, item.queries, item.citations)


def _amends_unseen(block: Block, fold: Fold) -> bool:
    """A text's citations are never live. Only emit tools and searches show their arguments."""
    if type(block) is ToolCall and not block.server:
        calls = fold.folding().calls.get(block.id, [])
        return any(call.block is block and not call.emit for call in calls)
    return type(block) is Text


_encode = msgspec.json.Encoder().encode
