"""Some runs of a session, as a session that holds nothing of the others and scores as they do.

The whole session and the extract are folded side by side. What the runs owe to events that are
left out (taint, gaps, how they ended) is stated outright wherever the two would differ.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from retold.export.sharing import emptied, only_own, with_blocks, without_copies
from retold.model import events as e
from retold.model.blocks import Block, Opaque, ToolCall, ToolResult
from retold.model.tools import UNKNOWN, Taint
from retold.session.fold import Fold, Folding
from retold.session.session import Run, Session, Stretch

LEFT_OUT = "[left out: it may tell of other runs]"


def extract(session: Session, numbers: range) -> list[e.Event]:
    """The events of these runs, which the session has."""
    cut = _Cut(session, numbers)
    for event in session.events:
        cut.take(event)
    return cut.finish()


class _Cut:
    def __init__(self, session: Session, numbers: range) -> None:
        self.session = session
        self.runs = [session.run(number) for number in numbers]
        self.skipped = numbers.start - session.first_run
        self.whole, self.part = Fold(), Fold()
        self.root, self.own = self.whole.folding(), self.part.folding()
        self.has_past = bool(self.skipped) or _inherits(session)
        """Whether a summary may tell of more than these runs."""
        self.is_all = len(self.runs) == len(session.runs) and not self.has_past
        self.undone = len(self.runs) == 1 and self.runs[0].rolled_back
        """Asked for alone, a run that was rolled back shows what it did."""
        self.subagents = {
            stretch.meta.id: self.has_past and _reads_the_convo(stretch, run, session)
            for run in self.runs
            for stretch in run.tree()
            if isinstance(stretch, Session)
        }
        """Those of these runs, and whether each one's words are left out."""
        self.forks = {stretch.meta.id for stretch in session.tree() if _inherits(stretch)}
        later = session.runs[self.skipped + len(self.runs) :]
        self.until = later[0].started_at if later else None
        self.foldings: dict[str | None, Folding] = {None: self.root}
        self.ours: dict[tuple[str | None, str, str | None], bool] = {}
        """Whether each message, attempt and call is kept. An id names the latest that had it."""
        self.turns: set[str] = set()
        """Messages that a rewrite inserts and that make a new call, so they are no copies."""
        self.configs = {
            id(m.config) for run in self.runs for m in run.history if m.origin != "harness"
        }
        self.config: e.Configured | None = None
        """Held back until something is said under it: it may be for a run that is left out."""
        self.checkpoints = list(_checkpoints(session))[::-1]
        """The taint at those still to come, the next one last."""

        meta = replace(session.meta, extract=numbers.start)
        # A title may be made from any run.
        self.add(e.header(meta if self.is_all else replace(meta, title=None)))

    def take(self, event: e.Event) -> None:
        folding = self.foldings.get(event.subagent)
        taint = folding.session.convo.taint if folding else None
        unvouched, count = self.root.unvouched is not None, self.whole.run_count
        self.whole.feed(event)
        if folding is None:
            folding = self.foldings[event.subagent] = self.whole.folding(event.subagent)
        if self.whole.run_count > count and 0 < count - self.skipped <= len(self.runs):
            self.end(self.runs[count - self.skipped - 1])

        if event.subagent is None:
            inside = 0 < self.whole.run_count - self.skipped <= len(self.runs) or self.is_all
        else:
            inside = folding.session.meta.id in self.subagents
        for kept in self.kept(event, inside):
            if taint is not None and type(kept) is not e.Delta:
                self.taint(kept.subagent, taint, unvouched)
            self.add(kept)
        if type(event) is e.Tainted and self.checkpoints:
            self.checkpoints.pop()

    def finish(self) -> list[e.Event]:
        if self.runs[-1] is self.session.runs[-1]:
            self.end(self.runs[-1])
        for run, copy in zip(self.runs, self.part.session.runs, strict=False):
            for gap in run.gaps:
                if gap.reason not in [known.reason for known in copy.gaps]:
                    self.add(gap)
        return self.part.session.events

    def add(self, event: e.Event) -> None:
        self.part.feed(event if self.is_all else without_copies(event))

    def kept(self, event: e.Event, inside: bool) -> Iterator[e.Event]:
        """What stands for this event in the extract."""
        match event:
            case e.Header() if event.subagent is None:
                pass
            case e.Gap() if event.subagent is None:
                yield event
            case e.Configured() if event.subagent is None:
                self.config = event
                if inside and self.is_ours(event, "message", event.since):
                    yield from self.held_config()
            case e.Said() | e.Responded() | e.Returned():
                yield from self.message(event, inside)
            case e.Rewritten():
                yield from self.rewrite(event, inside)
            case e.Delta() if not self.is_ours(event, "message", event.message):
                pass
            case e.Delta():
                yield from () if self.is_muted(event) else [event]
            case e.Amended():
                if self.is_ours(event, "message", event.message) and not self.is_muted(event):
                    yield with_blocks(event, self.block)
            case e.ResultAmended():
                if self.is_ours(event, "call", event.call):
                    yield replace(event, content=None) if self.is_muted(event) else event
            case e.Exchanged():
                # A request repeats the conversation before it, and may come before its own run.
                yield from [event] if self.is_all else ()
            case e.Totalled() | e.Stated() if event.subagent is None:
                run = self.runs[0]
                is_the_runs = len(self.runs) == 1 and (
                    run.totals is event.totals if type(event) is e.Totalled else run.stated is event
                )
                yield from (
                    [event] if is_the_runs or len(self.runs) == len(self.session.runs) else ()
                )
            case _ if inside:
                yield event

    def message(self, event: e.Said | e.Responded | e.Returned, inside: bool) -> Iterator[e.Event]:
        folding, subagent = self.foldings[event.subagent], event.subagent
        blocks: list[Block] = [event.result] if isinstance(event, e.Returned) else event.content
        message = folding.messages.get(event.id)
        ours = inside and "inherited" not in (event.standing, message and message.standing)
        if type(event) is e.Responded:
            # It may be more about an attempt, or a message, that began in another run.
            billed = self.ours.setdefault((subagent, "attempt", event.id), ours)
            if message:
                ours = self.ours.setdefault((subagent, "message", event.id), ours)
                if billed and not ours:
                    yield replace(event, content=[], stop=None, extra=None)
            else:
                ours = billed
        else:
            self.ours[subagent, "message", event.id] = ours
        self.note_calls(event, blocks, ours)
        if not ours:
            yield from self.late_results(event, blocks)
            return
        if subagent is None and self.config:
            is_asked = type(event) is e.Responded and not event.aside
            if is_asked or id(self.config.config) in self.configs:
                yield from self.held_config()
        if self.undone and subagent is None and event.standing == "withdrawn":
            attempt = folding.attempts.get(event.id)
            event = event if attempt and attempt.error else replace(event, standing="current")
        if self.is_later_work(event) and ToolCall in map(type, blocks):
            yield e.Gap(
                "a later run's calls by a subagent are left out", ("calls",), subagent=subagent
            )
        yield with_blocks(event, self.block)

    def rewrite(self, event: e.Rewritten, inside: bool) -> Iterator[e.Event]:
        def ours(id: str | None) -> bool:
            return self.is_ours(event, "message", id)

        messages = self.foldings[event.subagent].messages
        for id, content in event.edit.items():
            self.note_calls(event, content, ours(id))
        for new in event.insert:
            if new.content is not None:
                self.ours[event.subagent, "message", new.id] = inside
                made = [block.id for block in new.content if type(block) is ToolCall]
                if any((event.subagent, "call", call) not in self.ours for call in made):
                    self.turns.add(new.id)
                self.note_calls(event, new.content, inside)
        edit = {id: content for id, content in event.edit.items() if ours(id)}
        if self.has_past:
            edit = {
                id: [only_own(block, messages.get(id), LEFT_OUT) for block in content]
                for id, content in edit.items()
            }
        others = [content for id, content in event.edit.items() if not ours(id)]
        if not inside:
            others += [new.content for new in event.insert if new.content]
            yield from self.late_calls(event)
        else:
            back_to = event.back_to if event.back_to is None or ours(event.back_to) else ""
            insert = [new for new in event.insert if ours(new.id)]
            drop = [*filter(ours, event.drop)]
            if self.undone and event.kind == "truncating" and event.subagent is None:
                back_to, drop = None, []
                insert = [new for new in insert if new.content is not None]
            if back_to is not None or drop or edit or insert or event.kind == "summarising":
                cut = replace(event, back_to=back_to, drop=drop, edit=edit, insert=insert)
                yield with_blocks(cut, self.block)
        for content in others:
            yield from self.late_results(event, content)

    def block(self, event: e.Event, id: str, block: Block) -> Block:
        """A block of a message that is kept."""
        folding = self.foldings[event.subagent]
        if self.is_later_work(event) and type(block) is ToolResult:
            return ToolResult(block.call, LEFT_OUT, block.status, block.trust)
        if self.is_later_work(event) and type(block) is ToolCall:
            return ToolCall(block.id, block.name, {}, kind=block.kind, server=block.server)
        if type(block) is ToolResult:
            if self.ours.get((event.subagent, "call", block.call), type(event) is not e.Rewritten):
                return block
            # Its call is left out, which is no gap. A rewrite only copies it from its own run.
            content = LEFT_OUT if type(event) is e.Rewritten else block.content
            return ToolResult(None, content, block.status, folding.session.convo.taint)
        if type(block) is ToolCall:
            return block
        if self.is_muted(event):
            return emptied(block, LEFT_OUT)
        if not self.has_past or (event.subagent and folding.session.meta.id not in self.forks):
            return block
        is_inserted = type(event) is e.Rewritten and id not in event.edit and id not in self.turns
        is_summary = (type(event) is e.Said and event.origin == "summary") or (
            type(block) is Opaque
            and isinstance(block.data, dict)
            and "compact" in str(block.data.get("type"))
        )
        return emptied(block, LEFT_OUT) if is_inserted or is_summary else block

    def late_results(self, event: e.Event, blocks: list[Block]) -> Iterator[e.Event]:
        """A call's result is a part of its run, even where it came in a later one."""
        for block in blocks:
            if type(block) is ToolResult and self.is_ours(event, "call", block.call):
                made = self.part.folding(event.subagent).calls.get(block.call, ())
                given = self.foldings[event.subagent].calls.get(block.call, ())
                if made and given and len(made[0].results) < len(given[0].results):
                    id = f"{block.call}.{len(made[0].results)}"
                    yield with_blocks(e.Returned(id, block, subagent=event.subagent), self.block)

    def late_calls(self, event: e.Rewritten) -> Iterator[e.Event]:
        """The calls and results that a later run's rewrite adds to a message of these runs."""
        for id in event.edit:
            if self.is_ours(event, "message", id):
                part, whole = self.part.folding(event.subagent), self.foldings[event.subagent]
                if (copy := part.messages.get(id)) and (
                    added := whole.messages[id].content[len(copy.content) :]
                ):
                    content = [*part.edited.get(copy.id, copy).content, *added]
                    edit = e.Rewritten("in_place", edit={id: content}, subagent=event.subagent)
                    yield with_blocks(edit, self.block)

    def note_calls(self, event: e.Event, blocks: list[Block], ours: bool) -> None:
        for block in blocks:
            if type(block) is ToolCall:
                self.ours[event.subagent, "call", block.id] = ours

    def is_ours(self, event: e.Event, kind: str, id: str | None) -> bool:
        return self.ours.get((event.subagent, kind, id), False)

    def is_muted(self, event: e.Event) -> bool:
        meta = self.foldings[event.subagent].session.meta
        return self.is_later_work(event) or bool(event.subagent and self.subagents.get(meta.id))

    def is_later_work(self, event: e.Event) -> bool:
        """A later run may give one of these runs' subagents more to do."""
        runs = self.foldings[event.subagent].session.runs
        if event.subagent is None or len(runs) < 2 or not (self.until and runs[-1].started_at):
            return False
        return runs[-1].started_at >= self.until

    def held_config(self) -> Iterator[e.Event]:
        config, self.config = self.config, None
        return iter([config] if config else [])

    def taint(self, subagent: str | None, taint: Taint, unvouched: bool = False) -> None:
        """Bring the extract's taint up to what the whole session's was."""
        folding = self.own if subagent is None else self.part.folding(subagent)
        if unvouched and self.own.unvouched is None:
            taint = taint.merge(self.at_most())
        now = folding.session.convo.taint
        if now.merge(taint) is not now:
            self.add(e.Tainted(taint, subagent=subagent))

    def at_most(self) -> Taint:
        """What may have been read since the last checkpoint: all that the next does not deny."""
        ahead = self.checkpoints[-1] if self.checkpoints else UNKNOWN
        return Taint(
            False if ahead.private is False else None, False if ahead.untrusted is False else None
        )

    def end(self, run: Run) -> None:
        """State what only later events show of this run."""
        if self.own.unvouched and self.checkpoints and run is self.runs[-1]:
            self.add(e.Tainted(self.at_most()))
        self.taint(None, run.taint)
        copy = self.part.run_of()
        if copy is None or (copy.end and copy.end.status) or run.status == "pending":
            return
        if run is not self.session.runs[-1] or copy.status != run.status:
            end = replace(run.end or e.RunEnded(), outcome=None, time=None)
            self.add(replace(end, status=run.status, error=run.error, error_kind=run.error_kind))


def _checkpoints(session: Session) -> Iterator[Taint]:
    folding = Fold()
    for event in session.events if session.meta.checkpointed else ():
        folding.feed(event)
        if type(event) is e.Tainted:
            yield folding.session.convo.taint


def _inherits(stretch: Stretch) -> bool:
    return any(message.standing == "inherited" for message in stretch.history)


def _reads_the_convo(subagent: Session, run: Run, session: Session) -> bool:
    """Whether it is a side request about the whole conversation, as for a summary or a route."""
    if (subagent.meta.parent and subagent.meta.parent.call) or any(subagent.calls()):
        return False
    compacts = any(rewrite.kind == "summarising" for rewrite in run.rewrites)
    if compacts or "compact" in subagent.meta.id or _inherits(subagent):
        return True
    said = "\n".join(message.text for message in subagent.history)
    prompts = (other.prompt.text for other in session.runs if other.prompt and other is not run)
    return any(len(prompt) >= 8 and prompt in said for prompt in prompts)
