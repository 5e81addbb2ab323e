"""Cutting a session down to share it. Each cut is made on events, so it holds in every view."""

from collections.abc import Iterator

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Block, ToolResult
from retold.model.taint import CLEAN
from retold.session.fold import Fold
from retold.session.session import Session

LEFT_OUT = "[tool output left out]"


def in_runs(session: Session, numbers: range) -> Iterator[e.Event]:
    """The events of these runs, counted from 1, with the config and taint that they began under."""
    folding, ids = Fold(), set[str]()
    subagents: dict[str, bool] = {}
    config: e.Event | None = None
    begun = False
    for event in session.events:
        folding.feed(event)
        if event.subagent is None and isinstance(event, e.Header):
            yield event
            continue
        inside = folding.run_count in numbers
        if event.subagent is not None:
            if subagents.setdefault(event.subagent, inside):
                yield event
            continue
        if not inside:
            config = event if isinstance(event, e.Configured) else config
            continue
        if not begun:
            begun, run = True, folding.run_of()
            yield from [config] if config else ()
            if run and run.taint != CLEAN:
                yield e.Tainted(run.taint)
        if isinstance(event, e.Said | e.Responded | e.Returned):
            ids.add(event.id)
        if isinstance(event, e.Rewritten):
            ids.update(new.id for new in event.insert if new.content is not None)
            yield _within(event, ids)
        elif not isinstance(event, e.Totalled):
            yield event


def _within(rewrite: e.Rewritten, ids: set[str]) -> e.Rewritten:
    return replace(
        rewrite,
        back_to=rewrite.back_to if rewrite.back_to is None or rewrite.back_to in ids else "",
        drop=[id for id in rewrite.drop if id in ids],
        edit={id: content for id, content in rewrite.edit.items() if id in ids},
        insert=[new for new in rewrite.insert if new.id in ids],
    )


def without_tool_output(events: list[e.Event]) -> Iterator[e.Event]:
    def emptied(result: ToolResult) -> ToolResult:
        return replace(result, content=LEFT_OUT, citations=(), extra=None)

    def cut(blocks: list[Block]) -> list[Block]:
        return [emptied(block) if isinstance(block, ToolResult) else block for block in blocks]

    for event in events:
        match event:
            case e.Returned():
                yield replace(event, result=emptied(event.result))
            case e.ResultAmended():
                yield replace(event, content=None)
            case e.Said() | e.Responded():
                yield replace(event, content=cut(event.content))
            case e.Amended(block=ToolResult() as result):
                yield replace(event, block=emptied(result))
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
