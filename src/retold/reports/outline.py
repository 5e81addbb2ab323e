"""A history in reading order, with its marks. Each medium only decides how an entry looks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from retold.model.blocks import (
    Block,
    Citation,
    Media,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from retold.model.config import Config
from retold.model.events import in_words
from retold.model.history import Call, Datum, Message, Rewrite
from retold.model.tools import CLEAN, Taint
from retold.reports import words
from retold.session.session import Run, Session


class RunStart(NamedTuple):
    number: int
    run: Run


class Words(NamedTuple):
    """Adjacent text of one message, with what it cites."""

    message: Message
    text: str
    citations: tuple[Citation, ...] = ()
    places: tuple[int, ...] = ()
    """For each citation, where in the text the passage that it supports ends."""


class Piece(NamedTuple):
    """A block that is neither text nor a call. A result is here only if it answers no call."""

    message: Message
    block: Reasoning | Media | Opaque | ToolResult


class Tool(NamedTuple):
    message: Message
    call: Call
    subagents: list[Session]


class Mark(NamedTuple):
    kind: Literal[
        "config",
        "compaction",
        "edit",
        "withdrawn",
        "inherited",
        "taint",
        "error",
        "pending",
        "stop",
        "gap",
    ]
    text: str
    detail: Config | str | None = None
    """The new config, or the summary that a compaction added."""


Entry = RunStart | Words | Piece | Tool | Mark | Datum | Session
"""A `Session` is a subagent that no call is known to have started."""


def outline(session: Session, only: Run | None = None) -> Iterator[Entry]:
    return _Outliner(session).entries(only)


class _Outliner:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.config: Config | None = None
        self.standing = "current"
        self.taint = CLEAN
        """What has been marked so far."""
        calls = [call for message in session.history for call in message.calls]
        self.joined = {id(result) for call in calls for result in call.results}
        self.call_ids = {call.block.id for call in calls}
        self.started_by: defaultdict[str | None, list[Session]] = defaultdict(list)
        for subagent in session.subagents:
            self.started_by[_call_of(subagent)].append(subagent)
        self.rewrites: defaultdict[str | None, list[Rewrite]] = defaultdict(list)
        for rewrite in session.rewrites:
            self.rewrites[rewrite.after].append(rewrite)

    def entries(self, only: Run | None) -> Iterator[Entry]:
        session = self.session
        if only is None:
            for message in session.history:
                if message.run is None:
                    yield from self._message(message)
            in_runs = {id(subagent) for run in session.runs for subagent in run.subagents}
            yield from self._unclaimed([s for s in session.subagents if id(s) not in in_runs])
        for number, run in enumerate(session.runs, session.first_run):
            if only is None or run is only:
                yield RunStart(number, run)
                yield from self._run(run)
            self.taint = run.taint

    def _run(self, run: Run) -> Iterator[Entry]:
        # An attempt that failed before any content is shown before the next one that had some.
        failures: dict[str | None, list[str]] = {}
        waiting: list[str] = []
        for attempt in run.attempts:
            if attempt.answered:
                failures[attempt.id], waiting = waiting, []
            elif attempt.error is not None:
                waiting.append(attempt.error)
        data: defaultdict[str | None, list[Datum]] = defaultdict(list)
        for datum in run.data:
            data[datum.message or (run.prompt.id if run.prompt else None)].append(datum)

        yield from data[None]
        for message in run.history:
            yield from _failures(failures.get(message.id, []))
            yield from self._message(message)
            yield from data.get(message.id, ())
        yield from self._unclaimed(run.subagents)
        if self.session.meta.parent is None or self.session.meta.parent.fork:
            # No one call is known to have caused the rest. A subagent's came with its prompt.
            yield from self._tainted(run.taint)
        if run.status == "stopped":
            yield from _failures(waiting)
            yield Mark("stop", run.error or "")
        elif run.error is not None:
            tries = f" ({len(waiting)} attempts)" if len(waiting) > 1 else ""
            yield Mark("error", f"{run.status}: {run.error}{tries}")
        else:
            yield from _failures(waiting)
            if run.status == "pending":
                yield Mark("pending", "the run has not ended")
        if run.reason:
            yield Mark("stop", f"cut short: {run.reason}")
        if gaps := run.all_gaps():
            yield Mark("gap", in_words(gaps))

    def _message(self, message: Message) -> Iterator[Entry]:
        standing = "current" if message.counts else message.standing
        if standing != self.standing and standing == "withdrawn":
            yield Mark("withdrawn", "withdrawn: retried or rolled back")
        elif standing != self.standing and standing == "inherited":
            yield Mark("inherited", "inherited from an earlier conversation")
        self.standing = standing
        if message.config is not None and message.config is not self.config:
            if change := words.config_change(self.config, message.config):
                yield Mark("config", change, message.config)
            self.config = message.config
        yield from self._blocks(message, message.content)
        if message.attempt and message.attempt.error is not None and not message.counts:
            yield Mark("error", f"cut short: {message.attempt.error}")
        for rewrite in self.rewrites.get(message.id, ()):
            if rewrite.kind == "summarising":
                text = f"compacted {words.plural(rewrite.removed, 'message')}"
                yield Mark("compaction", text, rewrite.summary)
            elif rewrite.kind == "in_place":
                yield Mark("edit", "earlier messages were edited")

    def _blocks(self, message: Message, blocks: list[Block]) -> Iterator[Entry]:
        calls = iter(message.calls)
        texts: list[Text] = []
        for block in [*blocks, None]:
            if type(block) is Text:
                texts.append(block)
                continue
            if texts:
                if (said := _words(message, texts)).text.strip():
                    yield said
                texts = []
            if type(block) is ToolCall:
                tool = Tool(message, next(calls), self.started_by.pop(block.id, []))
                yield tool
                yield from self._taint_from(tool)
            elif (
                isinstance(block, Reasoning | Media | Opaque | ToolResult)
                and id(block) not in self.joined
            ):
                yield Piece(message, block)

    def _taint_from(self, tool: Tool) -> Iterator[Mark]:
        final = self.session.convo.taint
        if tool.call.results and (final.private_cause or final.untrusted_cause):
            causes = (final.private_cause, final.untrusted_cause)
            private, untrusted = (cause == tool.call.block.id for cause in causes)
            if private or untrusted:
                yield from self._tainted(Taint(private, untrusted, inferred=final.inferred))

    def _tainted(self, taint: Taint) -> Iterator[Mark]:
        old, new = self.taint, self.taint.merge(taint)
        if new is not old:
            self.taint = new
            private = new.private is not old.private and new.private
            untrusted = new.untrusted is not old.untrusted and new.untrusted
            yield Mark("taint", words.taint(Taint(private, untrusted, inferred=new.inferred)))

    def _unclaimed(self, subagents: list[Session]) -> list[Session]:
        return [subagent for subagent in subagents if _call_of(subagent) not in self.call_ids]


def _words(message: Message, texts: list[Text]) -> Words:
    between = "" if message.role == "assistant" else "\n"
    ends = accumulate(len(text.text) + len(between) for text in texts)
    cited = [(c, end) for text, end in zip(texts, ends, strict=True) for c in text.citations]
    return Words(message, between.join(text.text for text in texts), *zip(*cited, strict=True))


def _call_of(subagent: Session) -> str | None:
    return subagent.meta.parent.call if subagent.meta.parent else None


def _failures(errors: list[str]) -> Iterator[Mark]:
    if errors:
        yield Mark("error", f"{words.plural(len(errors), 'failed attempt')}: {errors[-1]}")
