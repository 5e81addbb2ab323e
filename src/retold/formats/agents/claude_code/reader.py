"""Claude Code's session logs, with subagents inline, beside the session or in its folder."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.agents.claude_code import layout
from retold.formats.agents.claude_code.records import (
    BOOKKEEPING,
    LINES,
    SPOKEN,
    TITLES,
    TREE,
    Delegation,
    Line,
    WireMessage,
    never_ran,
)
from retold.formats.agents.claude_code.revisions import Revisions
from retold.formats.agents.claude_code.thread import Thread
from retold.formats.agents.faults import ABSENT, cut_short, refused_link, unknown
from retold.formats.agents.resumed import split_resumed
from retold.formats.source import Misfit, Source, not_understood, whole_record
from retold.model import events as e
from retold.model.blocks import ToolCall
from retold.model.value import moment


def events(source: Source) -> Iterator[e.Event]:
    reader = _Reader(source)
    yield from split_resumed(list(reader.revisions.applied(list(reader.read()))))


@dataclass
class _Task:
    """A call that starts a subagent or a workflow, for which none has been found yet."""

    call: ToolCall
    thread: Thread
    loss: e.Problem
    """Stands at the call, until it is revised."""
    refused: bool = False

    @property
    def prompt(self) -> str:
        arguments = self.call.arguments
        return str(arguments.get("prompt") or "") if isinstance(arguments, dict) else ""


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.meta = e.Meta(layout.stem(source.path), "claude-code", provider="anthropic")
        self.title_rank = 0
        self.revisions = Revisions()
        self.main = Thread(None, self.revisions)
        self.main_is_sidechain: bool | None = None
        self.owners: dict[str | None, Thread] = {}
        """The thread of every line so far."""
        self.line_ids: dict[Path, set[str | None]] = {}
        self.files = layout.subagents(source.path)
        """Logs are taken out as they are read."""
        self.first_messages: dict[str, Line] = {}
        self.tasks: dict[str | None, _Task] = {}
        self.started: dict[str, Thread | None] = {}
        """None for a subagent that is lost."""
        self.rebuilt: dict[str, bool] = {}
        """For each subagent with no file, whether its result has shown that no call is missing."""
        self.stated_calls: Counter[str] = Counter()

    def read(self) -> Iterator[e.Event]:
        lines = self._file(self.source, self.main)
        first = next(lines, None)
        if type(first) is not e.Header:
            yield e.header(self.meta)
        if first is not None:
            yield first
        yield from lines
        yield from self.main.queued()
        yield from self._unclaimed()
        for agent, whole in self.rebuilt.items():
            lacks = "the text between its calls" if whole else "calls and requests"
            message = f"subagent {agent} was rebuilt without its log, and may lack {lacks}"
            yield self.source.missing(message, agent, lost=not whole)
        if not self.main.said and not self.started:
            yield self.source.missing("the file holds no messages")

    def _file(self, source: Source, own: Thread) -> Iterator[e.Event]:
        is_main, owners = own.subagent is None, self.owners
        for number, text, line in source.records(LINES):
            if type(line) is not Line:
                yield replace(_problem(line, source, number), subagent=own.subagent)
                continue
            if line.type not in TREE:
                yield from self._outside_tree(line, text, source, number, own)
                continue
            if line.type in SPOKEN and (fault := _fault_in(line)):
                record = Misfit(whole_record(text), fault)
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
            parent = line.parent_uuid
            if parent and parent not in owners and thread.nodes and self._is_orphan(line, source):
                message = "its parent line is not in the file; read in file order"
                yield e.Problem(
                    "missing", message, source.name, number, True, subagent=thread.subagent
                )
            owners[id] = thread

            copied = seen_in is not None or bool(line.forked_from)
            delegation = line.tool_use_result or line.data
            names_agent = type(delegation) is Delegation and delegation.agent_id
            if (names_agent or (self.tasks and line.type == "user")) and not copied:
                yield from self._delegated(line, text, id, thread)
            yield from thread.events(line, text, id, copied)
            if thread.delegations or thread.unknown:
                yield from self._unseen(thread, source, number)

    def _outside_tree(
        self, line: Line, text: bytes, source: Source, number: int, thread: Thread
    ) -> Iterator[e.Event]:
        if line.type in TITLES:
            yield from self._title(line) if thread is self.main else ()
        elif line.type == "queue-operation" and thread is self.main:
            thread.queue.operate(line, f"queued-{number}")
        elif line.type not in BOOKKEEPING:
            problem = unknown(
                whole_record(text), source.name, number, type(line.message) is WireMessage
            )
            yield replace(problem, subagent=thread.subagent)
        if line.uuid and line.parent_uuid in thread.nodes:
            thread.nodes[line.uuid], self.owners[line.uuid] = thread.nodes[line.parent_uuid], thread

    def _is_orphan(self, child: Line, source: Source) -> bool:
        """A line is sometimes written after its child, so the whole file is asked."""
        if child.type in ("progress", "system"):
            return False  # In whole logs, these can follow progress that was never written.
        if source.path not in self.line_ids:
            lines = (line for _, _, line in source.records(LINES) if type(line) is Line)
            self.line_ids[source.path] = {line.uuid for line in lines}
        return child.parent_uuid not in self.line_ids[source.path]

    def _unseen(self, thread: Thread, source: Source, number: int | None) -> Iterator[e.Event]:
        """A response's unknown blocks, and the subagents that it starts, until they are found."""
        for block in thread.unknown:
            yield replace(unknown(block, source.name, number, True), subagent=thread.subagent)
        for call in thread.delegations:
            if call.name == "SendMessage":
                lost = [agent for agent, found in self.started.items() if found is None]
                for agent in (agent for agent in lost if agent in str(call.input)):
                    yield from self._subagent(agent, call.id, thread)
                continue
            message = f"no log was found of the subagents that {call.name} call {call.id} started"
            loss = source.missing(message, thread.subagent, lost=True)
            self.tasks[call.id] = _Task(call, thread, loss)
            yield loss
        thread.unknown, thread.delegations = [], []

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

    def _inline(self, line: Line, number: int) -> Generator[e.Event, None, Thread]:
        """The sidechain that this line continues, or a new one."""
        thread = self.started.get(line.agent_id or "") or self.owners.get(line.parent_uuid)
        if thread and thread.subagent is not None:
            return thread
        agent = line.agent_id or line.uuid or f"line-{number}"
        asked = [task for task in self.tasks.values() if _is_task(task.prompt, line)]
        call = min(asked, key=lambda task: task.refused).call.id if asked else None
        self._claim(call)
        return (yield from self._start(agent, call, self.main, line))

    def _delegated(self, line: Line, text: bytes, id: str, thread: Thread) -> Iterator[e.Event]:
        """Read a subagent where a line first names it, so that its taint arrives in time."""
        call, delegation = _call_of(line), line.tool_use_result or line.data
        if type(delegation) is Delegation and delegation.agent_id:
            agent = str(delegation.agent_id)
            self._claim(call)
            if line.type == "progress":
                yield from self._progress(agent, call, thread, line, text, id)
            else:
                yield from self._subagent(agent, call, thread)
                yield from self._finished(agent, delegation, line, text, id)
        elif type(delegation) is Delegation and delegation.run_id and call in self.tasks:
            if (run := str(delegation.run_id)) in self.files.workflows:
                self._claim(call)
                yield from self._workflow(run, call, thread)
            else:
                del self.tasks[call]
        elif type(line.message) is WireMessage:
            for block in line.message.blocks:
                if (task := self.tasks.get(block.tool_use_id)) and never_ran(block):
                    task.refused = True
                    self.revisions.replace(task.loss)

    def _claim(self, call: str | None) -> None:
        if task := self.tasks.pop(call, None):
            self.revisions.replace(task.loss)

    def _workflow(self, run: str, call: str | None, thread: Thread) -> Iterator[e.Event]:
        for agent in layout.agents_of(self.files.workflows[run]):
            yield from self._subagent(agent, call, thread)

    def _progress(
        self, agent: str, call: str | None, parent: Thread, line: Line, text: bytes, id: str
    ) -> Iterator[e.Event]:
        """Progress lines hold copies of a subagent's calls and results, for want of its file."""
        if agent not in self.started and agent not in self.files.logs:
            self.rebuilt[agent] = False
            yield from self._start(agent, call, parent, line)
        if agent not in self.rebuilt or not (thread := self.started[agent]):
            yield from () if agent in self.started else self._subagent(agent, call, parent)
            return
        self.rebuilt[agent] = False
        copy = msgspec.json.encode(whole_record(text)["data"].get("message"))
        try:
            held = LINES.decode(copy)
        except ValueError:
            return
        id = held.uuid or f"{id}.held"
        if id in thread.nodes or _fault_in(held):
            return
        held = replace(held, version=line.version, cwd=line.cwd, is_sidechain=True)
        yield from self._delegated(held, copy, id, thread)
        yield from thread.events(
            replace(held, timestamp=held.timestamp or line.timestamp), copy, id, False
        )
        yield from self._unseen(thread, self.source, None)

    def _finished(
        self, agent: str, result: Delegation, line: Line, text: bytes, id: str
    ) -> Iterator[e.Event]:
        """A result says how many calls the subagent made, which shows whether any is missing."""
        thread, calls = self.started[agent], result.total_tool_use_count
        if thread is None or result.status not in (None, "completed"):
            return
        self.stated_calls[agent] += calls if type(calls) is int else 0
        whole = type(calls) is int and thread.calls >= self.stated_calls[agent]
        if agent not in self.rebuilt:
            if thread.waiting and not whole:
                yield cut_short(self.source, agent)
            return
        try:
            last = msgspec.convert(whole_record(text)["toolUseResult"], WireMessage, strict=False)
        except msgspec.ValidationError:
            return
        yield from thread.answer(line, f"{id}.answer", last)
        self.rebuilt[agent] = whole

    def _unclaimed(self) -> Iterator[e.Event]:
        """Match the calls and the files that no line has joined, and read what is left over."""
        logs, notes = self.files.logs, self.files.notes
        noted = {layout.call_noted(notes[agent]): agent for agent in notes.keys() - self.started}
        noted.pop(None, None)
        while self.tasks or logs:
            if not self.tasks:
                # Compaction calls and warm-ups have no call. The fold places them by their time.
                yield from self._subagent(min(logs, key=self._start_time), None, self.main)
                continue
            call = min(self.tasks, key=lambda call: (call not in noted, self.tasks[call].refused))
            task = self.tasks.pop(call)
            agents = [noted[call]] if call in noted else self._candidates(task, noted.values())
            if found := [ev for one in agents for ev in self._subagent(one, call, task.thread)]:
                self.revisions.replace(task.loss, *found)
        for agent in sorted(notes.keys() - self.started):
            yield from self._subagent(agent, None, self.main)
            yield e.Gap(f"the log of subagent {agent} is missing")
        for link in self.files.outside:
            yield from refused_link(self.source, link, layout.agent_id(link) in self.started)

    def _candidates(self, task: _Task, spoken_for: Iterable[str]) -> list[str]:
        """The subagents that a call seems to have started: a workflow's, or one with its prompt."""
        if task.call.name == "Workflow":
            runs = map(layout.agents_of, self.files.workflows.values())
            unread = (agents for agents in runs if self.started.keys().isdisjoint(agents))
            return [] if task.refused else next(filter(None, unread), [])
        free = sorted(self.files.logs.keys() - set(spoken_for), key=self._start_time)
        return [agent for agent in free if _is_task(task.prompt, self._first(agent))][:1]

    def _first(self, agent: str) -> Line:
        if agent not in self.first_messages:
            self.first_messages[agent] = layout.first_message(self.files.logs[agent])
        return self.first_messages[agent]

    def _start_time(self, agent: str) -> tuple[str, str]:
        return str(self._first(agent).timestamp), agent

    def _subagent(self, agent: str, call: str | None, parent: Thread) -> Iterator[e.Event]:
        # One that is lost is lost again at each call that gives it work.
        if self.started.get(agent):
            self.files.logs.pop(agent, None)
            return
        try:
            if agent not in self.files.logs:
                raise Unreadable(ABSENT)
            first, source = self._first(agent), Source(self.files.logs.pop(agent))
            thread = yield from self._start(agent, call, parent, first)
            yield from self._file(source, thread)
            if not thread.said:
                yield source.missing("the file holds no messages", agent, lost=True)
        except (OSError, Unreadable) as error:
            where = agent if self.started.get(agent) else parent.subagent
            self.started[agent] = None
            yield self.source.lost_subagent(agent, error, where)

    def _start(
        self, agent: str, call: str | None, parent: Thread, first: Line
    ) -> Generator[e.Event, None, Thread]:
        thread = self.started[agent] = Thread(agent, self.revisions, parent)
        meta = e.Meta(
            agent,
            "claude-code",
            first.version,
            created_at=moment(first.timestamp),
            workspace=first.cwd,
            provider="anthropic",
            parent=e.Parent(parent.subagent or self.meta.id, call),
        )
        yield e.header(meta, agent)
        return thread


def _is_task(prompt: str, first: Line) -> bool:
    """Whether a subagent opens with this prompt, which may be wrapped in lines of other text."""
    blocks = first.message.blocks if type(first.message) is WireMessage else []
    text = "\n".join(["", *(block.text.strip() for block in blocks if block.text), ""])
    return bool(prompt) and f"\n{prompt.strip()}\n" in text


def _fault_in(line: Line) -> str | None:
    if type(line.message) is not WireMessage:
        return "it has no message"
    foreign = line.message.parts or line.message.tool_calls
    return "its message is not in Anthropic's form" if foreign else None


def _call_of(line: Line) -> str | None:
    blocks = line.message.blocks if type(line.message) is WireMessage else []
    return next((b.tool_use_id for b in blocks if b.tool_use_id), line.parent_tool_use_id)


def _problem(found: object, source: Source, number: int) -> e.Problem:
    if not isinstance(found, Misfit):
        assert isinstance(found, e.Problem)
        return found
    kind = found.value.get("type") if isinstance(found.value, dict) else None
    if not isinstance(kind, str) or kind not in TREE:
        return unknown(found.value, source.name, number)
    problem = not_understood(found, kind, source.name, number)
    return replace(problem, lost=problem.lost or kind in SPOKEN)
