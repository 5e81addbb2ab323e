"""Cutting a session down to share it. Each cut is made on events, so it holds in every view."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Block, Opaque, Text, ToolResult
from retold.model.taint import CLEAN, UNKNOWN, Taint
from retold.model.value import Json
from retold.session.fold import Fold
from retold.session.session import Run, Session

LEFT_OUT = "[tool output left out]"
_RESULT = re.compile("result|output|response", re.IGNORECASE)


def in_runs(session: Session, numbers: range) -> Iterator[e.Event]:
    """The events of these runs, counted from 1, with the config and taint that they began under."""
    folding, ids = Fold(), set[str]()
    subagents: dict[str, bool] = {}
    config: list[e.Event] = []
    """Held back until something is said under it: the last may be for a run that is left out."""
    carried: Taint | None = None
    for at, event in enumerate(session.events):
        folding.feed(event)
        inside = folding.run_count in numbers
        if event.subagent is None and isinstance(event, e.Header):
            yield event
        elif event.subagent is None and isinstance(event, e.Configured):
            config = [event]
            if inside and event.since is not None:
                yield config.pop()
        elif event.subagent is not None and subagents.setdefault(event.subagent, inside):
            yield from _alone(event, numbers, session)
        elif inside and (run := folding.run_of()):
            if config and isinstance(event, e.Said | e.Responded | e.RunStarted):
                yield config.pop()
            # What was read before these runs, or is read now by a subagent from before them.
            if carried is None or event.subagent:
                taint = run.taint
                if numbers.start > 1 and carried is None and folding.thread().unvouched is not None:
                    taint = taint.merge(_at_most(session, at))
                yield from [e.Tainted(taint)] if taint != (carried or CLEAN) else ()
            carried = run.taint
            if event.subagent is None:
                if isinstance(event, e.Said | e.Responded | e.Returned):
                    ids.add(event.id)
                elif isinstance(event, e.Rewritten):
                    ids.update(new.id for new in event.insert if new.content is not None)
                    event = _within(event, ids)
                yield from _alone(event, numbers, session)
    if numbers[-1] < len(session.runs):
        yield from _ending(session.run(numbers[-1]))


def _at_most(session: Session, after: int) -> Taint:
    """What a run that wrote no checkpoint may have read: all that no later one rules out."""
    vouched = any(isinstance(event, e.Tainted) for event in session.events[after:])
    final = session.convo.taint if vouched else UNKNOWN
    return Taint(
        False if final.private is False else None, False if final.untrusted is False else None
    )


def _ending(run: Run) -> Iterator[e.Event]:
    """What later runs decided of this one: that it is over, or that it was rolled back."""
    if run.rolled_back and not (run.end and run.end.status):
        yield e.RunEnded("failed", run.error, run.error_kind)
    elif run.end is None:
        yield e.RunEnded()


def _alone(event: e.Event, numbers: range, session: Session) -> Iterator[e.Event]:
    """The event without what it holds of other runs."""
    match event:
        case e.Problem():
            yield replace(event, record=None)
        case e.Exchanged() if numbers.start > 1:
            pass  # A request repeats the conversation before it.
        case e.Totalled(subagent=None) if not (1 in numbers and len(session.runs) in numbers):
            pass
        case _:
            yield event


def _within(rewrite: e.Rewritten, ids: set[str]) -> e.Rewritten:
    return replace(
        rewrite,
        back_to=rewrite.back_to if rewrite.back_to is None or rewrite.back_to in ids else "",
        drop=[id for id in rewrite.drop if id in ids],
        edit={id: content for id, content in rewrite.edit.items() if id in ids},
        insert=[new for new in rewrite.insert if new.id in ids],
    )


def _emptied(result: ToolResult) -> ToolResult:
    return replace(result, content=LEFT_OUT, citations=(), extra=None)


def _cut_block(block: Block) -> Block:
    match block:
        case ToolResult():
            return _emptied(block)
        # A result in a shape that is not understood still says what it is.
        case Opaque(data=dict(data)) if _RESULT.search(f"{data.get('type')} {list(data)}"):
            return Text(LEFT_OUT)
    return block


def _cut_extra(extra: Json | None) -> Json | None:
    """ATIF's producers often put a second copy of the results in a step's own `extra`."""
    if extra and "atif" in extra:
        return extra | {"atif": extra["atif"] | {"extra": None}}
    return extra


def without_tool_output(events: list[e.Event]) -> Iterator[e.Event]:
    def cut(blocks: list[Block]) -> list[Block]:
        return list(map(_cut_block, blocks))

    for event in events:
        match event:
            case e.Returned():
                yield replace(event, result=_emptied(event.result))
            case e.ResultAmended():
                yield replace(event, content=None)
            case e.Said() | e.Responded():
                yield replace(event, content=cut(event.content), extra=_cut_extra(event.extra))
            case e.Amended() if event.block:
                yield replace(event, block=_cut_block(event.block))
            case e.Rewritten():
                insert = [
                    replace(new, content=new.content and cut(new.content)) for new in event.insert
                ]
                yield replace(
                    event, edit={id: cut(new) for id, new in event.edit.items()}, insert=insert
                )
            case e.Problem():
                yield replace(event, record=None)
            case e.Exchanged():
                pass
            case _:
                yield event
