"""Claude Code's session logs, with subagents inline, beside the session or in its folder."""

from collections.abc import Generator, Iterator
from pathlib import Path

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.claude_code import layout
from retold.formats.claude_code.layout import owner, parts
from retold.formats.claude_code.records import (
    BOOKKEEPING,
    LINES,
    SPOKEN,
    TITLES,
    TREE,
    Delegation,
    Line,
    WireMessage,
    claims,
)
from retold.formats.claude_code.thread import Thread
from retold.formats.source import Misfit, Source, not_understood, whole_record
from retold.model import events as e
from retold.model.value import moment

__all__ = ["claims", "events", "owner", "parts"]


def events(source: Source) -> Iterator[e.Event]:
    return _Reader(source).read()


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.meta = e.Meta(layout.stem(source.path), "claude-code", provider="anthropic")
        self.title_rank = 0
        self.files = {layout.agent_id(path): path for path in parts(source.path)}
        """The subagent files that have not been read yet."""
        self.started: set[str] = set()
        self.owners: dict[str | None, Thread] = {}
        """The thread of every line so far."""
        self.sidechains: dict[str, Thread] = {}
        self.tasks: dict[str, list[str | None]] = {}
        """Calls that start a subagent, by their prompt, which is all that an inline one has."""
        self.main_is_sidechain: bool | None = None

    def read(self) -> Iterator[e.Event]:
        main = Thread(None)
        lines = self._file(self.source, main)
        first = next(lines, None)
        if type(first) is not e.Header:
            yield e.header(self.meta)
        if first is not None:
            yield first
        yield from lines
        # These have no result to hang from: compaction calls, warm-ups, agents still at work.
        for agent in list(self.files):
            yield from self._subagent(agent or "", None, main)
        if not main.said and not self.started:
            yield self.source.missing("the file holds no messages")

    def _file(self, source: Source, own: Thread) -> Iterator[e.Event]:
        is_main, owners = own.subagent is None, self.owners
        for number, text, line in source.records(LINES):
            if type(line) is not Line:
                yield replace(_problem(line, source, number), subagent=own.subagent)
                continue
            if line.type not in TREE:
                if line.type in TITLES:
                    yield from self._title(line) if is_main else ()
                elif line.type not in BOOKKEEPING:
                    record = Misfit(whole_record(text), "")
                    yield replace(
                        not_understood(record, None, source.name, number), subagent=own.subagent
                    )
                    if line.uuid and line.parent_uuid in own.nodes:
                        own.nodes[line.uuid], owners[line.uuid] = own.nodes[line.parent_uuid], own
                continue
            if type(line.message) is not WireMessage and line.type in SPOKEN:
                record = Misfit(whole_record(text), "it has no message")
                yield replace(_problem(record, source, number), subagent=own.subagent)
                continue

            thread = own
            if is_main:
                if self.main_is_sidechain is None or (
                    line.session_id != self.meta.id and line.session_id and not line.is_sidechain
                ):
                    yield self._header(line)
                    own.continue_as_another_session()
                if line.is_sidechain and not self.main_is_sidechain:
                    thread = yield from self._inline(line, number)
            id = line.uuid or f"line-{number}"
            seen_in = owners.get(id)
            if seen_in is thread:
                continue
            if (
                line.message
                and line.parent_uuid
                and line.parent_uuid not in owners
                and thread.nodes
            ):
                message = "its parent line is not in the file; read in file order"
                yield e.Problem("repaired", message, source.name, number, subagent=thread.subagent)
            owners[id] = thread

            if (
                type(delegation := line.tool_use_result or line.data) is Delegation
                and delegation.agent_id
            ):
                yield from self._subagent(str(delegation.agent_id), _call_of(line), thread)
            elif line.type == "assistant" and type(line.message) is WireMessage:
                self._note_tasks(line.message)
            yield from thread.events(line, text, id, seen_in is not None or bool(line.forked_from))

    def _header(self, line: Line) -> e.Header:
        """Made at the first line, and again where copied history gives way to the session's own."""
        if self.main_is_sidechain is None:
            self.main_is_sidechain = bool(line.is_sidechain)
        id, parent = line.session_id or self.meta.id, self.meta.parent
        if self.main_is_sidechain:
            id, parent = line.agent_id or layout.stem(self.source.path), e.Parent(id)
        elif isinstance(line.forked_from, dict):
            parent = e.Parent(str(line.forked_from.get("sessionId")), fork=True)
        self.meta = replace(
            self.meta,
            id=id,
            parent=parent,
            agent_version=line.version,
            created_at=self.meta.created_at or moment(line.timestamp),
            workspace=line.cwd,
            extra={"git_branch": line.git_branch} if line.git_branch else None,
        )
        return e.header(self.meta)

    def _title(self, line: Line) -> Iterator[e.Event]:
        title, rank = line.custom_title or line.ai_title or line.summary, TITLES.index(line.type)
        if isinstance(title, str) and rank >= self.title_rank and title != self.meta.title:
            self.meta, self.title_rank = replace(self.meta, title=title), rank
            yield e.header(self.meta)

    def _note_tasks(self, message: WireMessage) -> None:
        for block in () if isinstance(message.content, str) else message.content:
            if block.name in ("Task", "Agent") and isinstance(block.input, dict):
                self.tasks.setdefault(str(block.input.get("prompt")), []).append(block.id)

    def _inline(self, line: Line, number: int) -> Generator[e.Event, None, Thread]:
        """The sidechain that this line continues, or a new one."""
        thread = self.sidechains.get(line.agent_id or "") or self.owners.get(line.parent_uuid)
        if thread and thread.subagent is not None:
            return thread
        agent = line.agent_id or line.uuid or f"line-{number}"
        content = line.message.content if type(line.message) is WireMessage else ""
        prompt = content if isinstance(content, str) else "".join(b.text or "" for b in content)
        calls = self.tasks.get(prompt)
        yield self._start(agent, calls.pop(0) if calls else None, None, line)
        self.sidechains[agent] = Thread(agent)
        return self.sidechains[agent]

    def _subagent(self, agent: str, call: str | None, parent: Thread) -> Iterator[e.Event]:
        """Read a subagent's file where its call is answered, so that its taint arrives in time."""
        if agent in self.started:
            return
        path: Path | None = self.files.pop(agent, None)
        try:
            if path is None:
                raise Unreadable("it is not beside the session")
            source = Source(path)
            first = next((line for _, _, line in source.records(LINES) if type(line) is Line), None)
            yield self._start(agent, call, parent.subagent, first or Line(""))
            yield from self._file(source, Thread(agent, parent))
        except (OSError, Unreadable) as error:
            self.started.add(agent)
            yield self.source.lost_subagent(agent, error, parent.subagent)

    def _start(self, agent: str, call: str | None, parent: str | None, first: Line) -> e.Header:
        self.started.add(agent)
        meta = e.Meta(
            agent,
            "claude-code",
            first.version,
            created_at=moment(first.timestamp),
            workspace=first.cwd,
            provider="anthropic",
            parent=e.Parent(parent or self.meta.id, call),
        )
        return e.header(meta, agent)


def _call_of(line: Line) -> str | None:
    content = line.message.content if type(line.message) is WireMessage else ""
    ids = () if isinstance(content, str) else (block.tool_use_id for block in content)
    return next(filter(None, ids), line.parent_tool_use_id)


def _problem(found: object, source: Source, number: int) -> e.Problem:
    if not isinstance(found, Misfit):
        assert isinstance(found, e.Problem)
        return found
    kind = found.value.get("type") if isinstance(found.value, dict) else None
    known = isinstance(kind, str) and kind in TREE
    problem = not_understood(found, kind if known else None, source.name, number)
    return replace(problem, lost=kind in SPOKEN)
