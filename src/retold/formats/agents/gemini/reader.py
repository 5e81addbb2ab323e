"""Gemini CLI's chats: one JSON document, or JSON lines that edit one."""

import re
from collections.abc import Hashable, Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.agents.faults import ABSENT, cut_short, failed, refused_link, unknown
from retold.formats.agents.gemini import layout, records
from retold.formats.agents.gemini.edits import Edits, Reshaped, edits_of, is_summary, summary_in
from retold.formats.agents.gemini.records import Call, Message
from retold.formats.agents.prompts import split_context
from retold.formats.source import Source
from retold.model import events as e
from retold.model.blocks import Block, Text, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.tools import profile_of, strings_in
from retold.model.value import moment

_CONTEXT = ("<session_context>", "This is the Gemini CLI. We are setting up the context")
_HARNESS = (
    *_CONTEXT,
    *("System: Please continue.", "[System: ", "- **Workspace Directories:**"),
    *("I ran the following shell command:\n```", "Background execution update:"),
    *("Here is the user's editor context as", "Here is a summary of changes in the user's editor"),
    "User has manually exited Plan Mode.",
)
_ADDED = re.compile(r"(?:\s*<(hook_context|loaded_context)>.*?</\1>)+", re.DOTALL)
_FILES = "--- Content from referenced files ---"
_CANCELLED = ("Request cancelled.", "User cancelled the request.")
_INVALID = re.compile(r"params\b|Tool .* not found")
_PLACEHOLDER = "[The previous response was interrupted before it completed.]"
_WORKSPACE = re.compile(r"(?:Workspace Directories:\*\*\s+- |working in the directory: )(.+)")


def events(source: Source) -> Iterator[e.Event]:
    return _Reader(source, None, set()).read()


class _Reader:
    def __init__(self, source: Source, parent: e.Parent | None, visited: set[Path]) -> None:
        """With a parent, the file is read as that session's subagent."""
        self.source, self.visited = source, visited
        visited.add(source.path.absolute())
        self.edits = edits_of(source)
        self.meta = _meta(self.edits, source, parent)
        self.subagent = self.meta.id if parent else None
        self.children = layout.children(source.path)
        self.made: dict[str, list[str]] = {}
        """For each of Gemini's messages, the ids of ours: a reply brings its results."""
        self.convo: list[str] = []
        self.open_calls: dict[str | None, None] = {}
        self.calls: dict[str | None, str] = {}
        """The tool of each call so far."""
        self.returned: list[Block] = []
        """The parts of the latest reply's results."""
        self.model: str | None = None
        self.prompt: str | None = None
        self.last_reply: str | None = None
        self.at_work = False
        self.stop: Message | None = None
        """The notice that the person stopped the run, whose partial answer may be logged later."""
        self.read_subagents: set[str] = set()
        messages = self.edits.messages.values()
        self.named = {call.agent_id for m in messages for call in m.tool_calls or ()}
        self.answered = {m.id for m, after in pairwise(messages) if after.type == "gemini"}

    def read(self) -> Iterator[e.Event]:
        yield e.header(self.meta, self.subagent)
        for step in self.edits.steps:
            if isinstance(step, str):
                made = self._add(step)
            else:
                made = self._reshape(step) if isinstance(step, Reshaped) else iter([step])
            for event in made:
                yield event if event.subagent else replace(event, subagent=self.subagent)
        yield from (replace(end, subagent=self.subagent) for end in self._stopped())
        for id in list(self.children):
            yield from self._subagent(id, None)
        for link in layout.links_out(self.source.path):
            for event in refused_link(self.source, link, layout.id_of(link) in self.named):
                yield replace(event, subagent=self.subagent)
        if not self.edits.messages:
            lost = self.subagent is not None
            yield self.source.missing("the file holds no messages", self.subagent, lost)

    def _add(self, id: str) -> Iterator[e.Event]:
        message = self.edits.messages[id]
        made = self.made[id] = []
        if message.type not in records.KINDS or (message.tool_calls and message.type != "gemini"):
            yield unknown(msgspec.to_builtins(message), self.source.name, None, among_calls=True)
        elif message.type == "user":
            yield from self._input(message, made)
        elif message.type == "gemini" and (message.tokens or message.text != _PLACEHOLDER):
            yield from self._reply(message, made)
        elif message.type == "error" and "API Error" in message.text:
            yield replace(failed(id, message.text), time=moment(message.timestamp))
        elif message.text:
            yield from self._notice(message)
        self.convo += made

    def _notice(self, message: Message) -> Iterator[e.Event]:
        time, text = moment(message.timestamp), message.text
        yield e.Said(message.id, [Text(text)], "system", "harness", sent=[], time=time)
        word, cause = records.stop_in(text)
        if self.at_work and text.strip() in _CANCELLED:
            self.stop = message
        elif self.at_work and cause:
            if word and self.last_reply:
                yield e.Responded(self.last_reply, stop=word, time=time)
            yield e.RunEnded(stop_cause=cause, time=time)

    def _stopped(self) -> Iterator[e.Event]:
        if self.stop:
            yield e.RunEnded("stopped", stop_cause="interrupted", time=moment(self.stop.timestamp))
            self.stop, self.at_work = None, False

    def _reply(self, message: Message, made: list[str]) -> Iterator[e.Event]:
        time, blocks = moment(message.timestamp), records.blocks_of(message)
        if message.model and message.model != self.model:
            self.model = message.model
            config = Config(message.model, "gemini", workspace=self.meta.workspace)
            yield e.Configured(config, self.prompt, time=time)
        self.prompt, self.last_reply, self.at_work = None, message.id, True
        usage = message.tokens.usage() if message.tokens else None
        yield e.Responded(message.id, blocks, message.model, usage=usage, time=time)
        made += [message.id] * bool(blocks)
        self.open_calls = {block.id: None for block in blocks if type(block) is ToolCall}
        self.calls.update((block.id, block.name) for block in blocks if type(block) is ToolCall)
        for part in records.unknown_in(blocks):
            yield unknown(part, self.source.name, None, among_calls=True)
        self.returned = []
        for at, call in enumerate(message.tool_calls or ()):
            if call.agent_id:
                yield from self._subagent(call.agent_id, call)
            elif _delegates(call.name):
                yield from self._unnamed_subagent(call)
            if result := records.result_of(call):
                id = f"{message.id}.{at}"
                made[1:] = made[1:] or [id]
                self.open_calls.pop(call.id, None)
                self.returned += [] if isinstance(result.content, str) else result.content
                yield e.Returned(id, result, time=moment(call.timestamp))
        recorded = {call.id for call in message.tool_calls or ()}
        for block in blocks:
            if type(block) is ToolCall and block.id not in recorded and _delegates(block.name):
                yield from self._unnamed_subagent(Call(block.id, block.name, block.arguments))

    def _input(self, message: Message, made: list[str]) -> Iterator[e.Event]:
        time, blocks = moment(message.timestamp), records.blocks_of(message)
        results = [block for block in blocks if type(block) is ToolResult]
        for at, result in enumerate(results):
            # Most are repeats of what the call's own record said.
            call = result.call or next(iter(self.open_calls), None)
            if call in self.open_calls or (call and call not in self.calls):
                self.open_calls.pop(call, None)
                self.prompt = None
                id = f"{message.id}.{at}"
                made[:] = made or [id]
                result = records.with_status(result, self.calls.get(call), None)
                yield e.Returned(id, replace(result, call=call), time=time)
        if results:
            blocks = [b for b in blocks if type(b) is not ToolResult and b not in self.returned]
        if not blocks:
            return
        typed, context = _typed(blocks)
        origin = "harness" if results else self._origin(message, typed)
        if not results:
            yield from self._stopped()
        if origin == "person":
            self.prompt, self.last_reply, self.at_work = message.id, None, True
        else:
            typed, context = blocks, []
        made.append(message.id)
        yield e.Said(message.id, typed, "user", origin, steering=bool(results), time=time)
        if context:
            made.append(f"{message.id}.context")
            yield e.Said(made[-1], context, "user", "harness", time=time)

    def _origin(self, message: Message, typed: list[Block]) -> e.Origin:
        if is_summary(message):
            return "summary"
        text = text_of(typed).lstrip()
        escape = text.startswith("!") and message.id not in self.answered
        return "harness" if not typed or escape or text.startswith(_HARNESS) else "person"

    def _reshape(self, step: Reshaped) -> Iterator[e.Event]:
        messages = self.edits.messages
        new = [id for id in step.ids if id not in self.made]
        summarising = summary_in([messages[id] for id in new])
        self._match_copies(new, step.ids)
        inserted = {
            id for id in new if summarising and id not in self.made and not messages[id].tokens
        }
        for id in inserted:
            self.made[id] = [id]
        wanted = list(dict.fromkeys(own for id in step.ids for own in self.made.get(id, ())))
        staying = set(wanted) & set(self.convo)
        if [id for id in self.convo if id in staying] != [id for id in wanted if id in staying]:
            staying = set()
        dropped = [id for id in self.convo if id not in staying]
        inserts = [
            _insert(at, messages[id], id == summarising) if id in inserted else e.Insert(at, id)
            for at, id in enumerate(wanted)
            if id not in staying
        ]
        cut = step.rewound or wanted == self.convo[: len(wanted)]
        self.convo = wanted
        if dropped or inserts:
            kind: e.RewriteKind = (
                "summarising" if summarising else "truncating" if cut else "in_place"
            )
            time = moment(messages[new[0]].timestamp) if new else None
            yield e.Rewritten(kind, drop=dropped, insert=inserts, time=time)
        for id in new:
            if id not in self.made:
                yield from self._add(id)

    def _match_copies(self, new: list[str], kept: list[str]) -> None:
        """Messages that are kept come back under new ids. Each stands for the one it copies."""
        messages, convo, ids = self.edits.messages, set(self.convo), set(kept)
        originals: dict[Hashable, list[str]] = {}
        for id, made in self.made.items() if new else ():
            if id not in ids and convo.issuperset(made):
                originals.setdefault(_likeness(messages[id]), []).append(id)
        for id in reversed(new):
            if messages[id].tokens:
                continue
            if found := originals.get(_likeness(messages[id])):
                self.made[id] = self.made[found.pop()]
            elif records.results_in(messages[id].content):
                self.made[id] = []

    def _unnamed_subagent(self, call: Call) -> Iterator[e.Event]:
        """The file that has this call's task, or else the earliest that no call names."""
        result = records.result_of(call)
        if result and (result.status == "denied" or _INVALID.match(result.text)):
            return
        task = max(strings_in(call.args), key=len, default="")
        unnamed = [id for id in self.children if id not in self.named]
        if unnamed:
            yield from self._subagent(min(unnamed, key=lambda id: self._fit(id, task)), call)
        else:
            message = f"no log was found of the subagent that call {call.id} started"
            yield self.source.missing(message, lost=True)

    def _fit(self, id: str, task: str) -> tuple[bool, str]:
        try:
            edits = edits_of(Source(self.children[id]))
        except (OSError, EOFError, Unreadable):
            return True, ""
        has_task = any(task in m.text for m in edits.messages.values() if m.type == "user")
        return not has_task, str(edits.head.start_time)

    def _subagent(self, id: str, call: Call | None) -> Iterator[e.Event]:
        if id in self.read_subagents:
            return
        self.read_subagents.add(id)
        path = self.children.pop(id, None)
        try:
            if path is None:
                raise Unreadable(ABSENT)
            if path not in self.visited:
                parent = e.Parent(self.meta.id, call.id if call else None)
                yield from (child := _Reader(Source(path), parent, self.visited)).read()
                if call and call.status == "success" and _ends_in_mid_run(child.edits):
                    yield cut_short(self.source, child.meta.id)
        except (OSError, Unreadable) as error:
            yield self.source.lost_subagent(id, error, self.subagent)


def _ends_in_mid_run(edits: Edits) -> bool:
    """A subagent ends with an answer, or with the call that hands one in."""
    replies = [message for message in edits.messages.values() if message.type == "gemini"]
    if not replies:
        return bool(edits.messages)
    calls = [block.name for block in records.blocks_of(replies[-1]) if type(block) is ToolCall]
    return "complete_task" not in calls if calls else not replies[-1].text


def _delegates(tool: str) -> bool:
    return profile_of(tool, None).kind == "agent"


def _typed(blocks: list[Block]) -> tuple[list[Block], list[Block]]:
    """What the person typed, and what hooks and the files that they named added to it."""
    marks = (at for at, b in enumerate(blocks) if type(b) is Text and b.text.strip() == _FILES)
    end = next(marks, len(blocks))
    typed, context = split_context(blocks[:end], _ADDED)
    return typed, context + blocks[end:]


def _insert(at: int, message: Message, summary: bool) -> e.Insert:
    """The summary, or the thanks for it, which the model never wrote."""
    role: e.Role = "assistant" if message.type == "gemini" else "user"
    origin: e.Origin = "summary" if summary else "harness"
    return e.Insert(at, message.id, records.blocks_of(message), role, origin)


def _likeness(message: Message) -> Hashable:
    blocks = records.blocks_of(message)
    calls = tuple(block.id for block in blocks if type(block) is ToolCall)
    results = tuple(block.call for block in blocks if type(block) is ToolResult)
    return message.type, calls or results or message.text.strip()


def _meta(edits: Edits, source: Source, parent: e.Parent | None) -> e.Meta:
    head = edits.head
    if parent is None and head.kind == "subagent" and layout.owner(source.path):
        parent = e.Parent(source.path.absolute().parent.name)
    contexts = (m.text for m in edits.messages.values() if m.type == "user")
    named = (_WORKSPACE.search(text) for text in contexts if text.startswith(_CONTEXT))
    workspace = next((match[1].strip() for match in named if match), None)
    return e.Meta(
        head.session_id or source.stem,
        "gemini-cli",
        title=head.summary,
        created_at=moment(head.start_time),
        workspace=workspace,
        provider="gemini",
        parent=parent,
    )
