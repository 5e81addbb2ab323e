"""A history in reading order, with its marks. Each medium only decides how an entry looks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

import msgspec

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
from retold.model.tools import CLEAN, Taint, command_of
from retold.model.value import json_text
from retold.reports import words
from retold.session.session import Run, Session

SPEAKERS = {
    "person": "User",
    "model": "Assistant",
    "harness": "Harness",
    "summary": "Summary",
    "tool": "Tool",
}
_TELLING = (
    *("file_path", "path", "pattern", "query", "url"),
    *("description", "prompt", "skill", "name"),
)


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


OutlineEntry = RunStart | Words | Piece | Tool | Mark | Datum | Session
"""A `Session` is a subagent that no call is known to have started."""


def entries(session: Session, only: Run | None = None) -> Iterator[OutlineEntry]:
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

    def entries(self, only: Run | None) -> Iterator[OutlineEntry]:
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

    def _run(self, run: Run) -> Iterator[OutlineEntry]:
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

    def _message(self, message: Message) -> Iterator[OutlineEntry]:
        standing = "current" if message.counts else message.standing
        if standing != self.standing and standing == "withdrawn":
            yield Mark("withdrawn", "withdrawn: retried or rolled back")
        elif standing != self.standing and standing == "inherited":
            yield Mark("inherited", "inherited from an earlier conversation")
        self.standing = standing
        if message.config is not None and message.config is not self.config:
            if change := _config_change(self.config, message.config):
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

    def _blocks(self, message: Message, blocks: list[Block]) -> Iterator[OutlineEntry]:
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
            elif isinstance(block, Reasoning):
                if block.text.strip():
                    yield Piece(message, block)
            elif isinstance(block, Media | Opaque | ToolResult) and id(block) not in self.joined:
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
            yield Mark("taint", taint_words(Taint(private, untrusted, inferred=new.inferred)))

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


def title(session: Session, limit: int = 100) -> str:
    return words.one_line(session.title, limit) or "Untitled session"


def indented(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.format(json_text(value))


def gist(call: Call, limit: int = 100) -> str:
    """The part of a call's arguments that says most about it."""
    given = call.block.input
    if call.profile.kind == "shell":
        return words.one_line(command_of(given), limit)
    if isinstance(given, dict) and not call.emit:
        for key in _TELLING:
            if isinstance(given.get(key), str) and (
                len(given) == 1 or call.profile.kind != "other"
            ):
                return words.one_line(given[key], limit)
    return words.one_line(
        given if isinstance(given, str) else json_text(given) if given else "", limit
    )


def _config_change(old: Config | None, new: Config) -> str:
    if old is None:
        tools = f", {words.plural(len(new.tools), 'tool')}" if new.tools else ""
        return f"model {new.model or 'unknown'}{tools}"
    changes = []
    for name in Config.__struct_fields__:
        before, after = getattr(old, name), getattr(new, name)
        if before == after:
            continue
        if name == "settings":
            changed = [key for key in before | after if before.get(key) != after.get(key)]
            changes.append(f"{', '.join(changed)} changed")
        elif name in ("system_prompt", "tool_specs"):
            changes.append("system prompt changed" if name == "system_prompt" else "tools changed")
        else:
            shown = ("unset" if value is None else value for value in (before, after))
            changes.append("{} {} → {}".format(name.replace("_", " "), *shown))
    return "; ".join(changes)


def taint_words(value: Taint) -> str:
    """Empty for a clean one."""
    flags = {"private": value.private, "untrusted": value.untrusted}
    read = [name if flag else f"maybe {name}" for name, flag in flags.items() if flag is not False]
    inferred = " (inferred)" if value.inferred else ""
    return f"read {' and '.join(read)} content{inferred}" if read else ""


def byline(session: Session) -> list[str]:
    meta = session.meta
    started = words.local_time(meta.created_at)
    agent = " ".join(filter(None, [meta.agent, meta.agent_version]))
    extract = None if meta.extract is None else "an extract of a longer session"
    return [part for part in (agent, meta.id, started, meta.workspace, extract) if part]


def outcome(run: Run) -> str | None:
    """How it ended, unless it simply completed."""
    if run.status != "completed":
        return run.status
    return "cut short" if run.reason else None


def calls(stretch: Session | Run) -> str:
    """Its subagents' too."""
    count = words.plural(sum(1 for part in stretch.tree() for _ in part.calls()), "tool call")
    if not may_hide_calls(stretch):
        return count
    return "tool calls unknown" if count.startswith("0") else f"at least {count}"


def may_hide_calls(stretch: Session | Run) -> bool:
    return any("calls" in gap.hides for gap in stretch.all_gaps())


def footer(stretch: Session | Run) -> str:
    """Totals for the whole tree."""
    spend, tree = stretch.spend(), list(stretch.tree())
    found = [
        words.plural(len(stretch.runs), "run") if isinstance(stretch, Session) else None,
        calls(stretch),
        words.plural(len(tree) - 1, "subagent") if len(tree) > 1 else None,
        words.tokens(spend),
        words.cost(spend),
        None if stretch.duration_ms is None else words.duration(stretch.duration_ms),
        taint_words(stretch.convo.taint if isinstance(stretch, Session) else stretch.taint),
        words.plural(len(stretch.problems), "problem")
        if isinstance(stretch, Session) and stretch.problems
        else None,
    ]
    return words.dotted(found)
