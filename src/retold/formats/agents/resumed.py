"""A subagent may be given more work in a later run. That work is the later run's.

So from there on it is a subagent of its own, as `a1.2`. Otherwise the later run's checks would not
see its calls, and an extract of the earlier run would hold them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import ToolCall

RESUMING = ("Task", "Agent", "SendMessage", "followup_task", "send_input")
"""The tools that can give work to a subagent which already exists."""


@dataclass
class _Work:
    """A subagent's work in one run."""

    meta: e.Meta
    run: int
    place: int = 0
    """The index of the event that it may not come before."""
    ids: set[str] = field(default_factory=set)
    config: e.Configured | None = None
    idle: bool = False


def split_resumed(events: list[e.Event]) -> list[e.Event]:
    """A whole session's events, with each subagent's later work moved to its run."""
    if all(event.subagent is None for event in events):
        return events
    placed = sorted(_Splitter(events).placed(), key=lambda pair: pair[0])
    return [event for _, event in placed]


class _Splitter:
    def __init__(self, events: list[e.Event]) -> None:
        self.events = events
        self.prompts = [at for at, event in enumerate(events) if _starts_run(event)]
        self.parts: dict[str, list[_Work]] = {}
        self.nested: dict[str, _Work] = {}
        """For each subagent of a subagent, the part that it moves with."""

    def placed(self) -> Iterator[tuple[int, e.Event]]:
        for at, event in enumerate(self.events):
            agent = event.subagent
            if type(event) is e.Header and agent and agent not in self.parts:
                event = self._begin(at, agent, event)
            if agent in self.parts:
                yield from self._own(at, self.parts[agent], event)
            else:
                yield max(at, self.nested[agent].place if agent in self.nested else 0), event

    def _begin(self, at: int, agent: str, header: e.Header) -> e.Header:
        meta = header.session
        above = meta.parent or e.Parent("")
        if above.session in self.parts:
            part = self.nested.setdefault(agent, self.parts[above.session][-1])
            return replace(
                header, session=replace(meta, parent=replace(above, session=part.meta.id))
            )
        if above.session in self.nested:
            self.nested[agent] = self.nested[above.session]
        else:
            run = sum(prompt < at for prompt in self.prompts)
            if above.call is None and meta.created_at:
                run = min(run, self._run_at(meta.created_at))
            self.parts[agent] = [_Work(meta, run)]
        return header

    def _own(self, at: int, parts: list[_Work], event: e.Event) -> Iterator[tuple[int, e.Event]]:
        part = parts[-1]
        woken = part.idle and type(event) is e.Said and event.role == "user"
        if woken and event.time and (run := self._run_at(event.time)) > part.run:
            parts.append(part := self._next(parts, run, event.time))
            yield max(at, part.place), e.header(part.meta, part.meta.id)
            if part.config:
                yield max(at, part.place), replace(part.config, since=None, subagent=part.meta.id)
        _note(part, event)
        if type(event) is e.Problem and event.lost and event.line is None:
            yield from ((max(at, p.place), replace(event, subagent=p.meta.id)) for p in parts[1:])
            yield at, event
        else:
            yield (at, event) if len(parts) == 1 else (max(at, part.place), _moved(event, part))

    def _run_at(self, time: datetime) -> int:
        """Counted from 1."""
        starts = (self.events[at].time for at in self.prompts)
        return max((n for n, start in enumerate(starts, 1) if start and start < time), default=0)

    def _next(self, parts: list[_Work], run: int, time: datetime) -> _Work:
        first, calls = parts[0].meta, []
        start, end = [*self.prompts, len(self.events)][run - 1 : run + 1]
        place = start
        for at, event in enumerate(self.events[start:end], start):
            if event.subagent is None and event.time and event.time <= time:
                blocks = event.content if type(event) is e.Responded else []
                calls += [b for b in blocks if type(b) is ToolCall and b.name in RESUMING]
                place = at
        calls = [call for call in calls if first.id in str(call.input)][-1:] or calls
        parent = first.parent and replace(
            first.parent, call=calls[0].id if len(calls) == 1 else None
        )
        meta = replace(first, id=f"{first.id}.{len(parts) + 1}", created_at=time, parent=parent)
        return _Work(meta, run, place + 1, config=parts[-1].config)


def _starts_run(event: e.Event) -> bool:
    if type(event) is not e.Said or event.subagent is not None:
        return False
    return event.origin == "person" and event.standing != "inherited" and not event.steering


def _note(part: _Work, event: e.Event) -> None:
    if isinstance(event, e.Said | e.Responded | e.Returned):
        part.ids.add(event.id)
    if type(event) is e.Responded and event.content and event.standing != "inherited":
        part.idle = ToolCall not in map(type, event.content)
    elif type(event) is e.RunEnded:
        part.idle = True
    elif type(event) is e.Configured:
        part.config = event
    elif type(event) is e.Rewritten:
        part.ids.update(new.id for new in event.insert if new.content is not None)


def _moved(event: e.Event, part: _Work) -> e.Event:
    """A later part does not have the earlier ones' messages, so nothing may refer to them."""
    if type(event) is e.Header:
        event = replace(event, session=part.meta)
    elif type(event) is e.Rewritten:
        kept = [new for new in event.insert if new.id in part.ids]
        event = replace(
            event,
            back_to=event.back_to if event.back_to in (None, *part.ids) else "",
            drop=[id for id in event.drop if id in part.ids],
            insert=[replace(new, at=at) for at, new in enumerate(kept)],
        )
    return replace(event, subagent=part.meta.id)
