"""Gemini CLI's chats: one JSON document, or JSON lines that edit one."""

import re
from collections.abc import Hashable, Iterator
from pathlib import Path

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.faults import failed
from retold.formats.gemini import layout, records
from retold.formats.gemini.edits import Edits, Reshaped, edits_of, is_summary, summary_in
from retold.formats.gemini.layout import owner, parts
from retold.formats.gemini.records import Message, claims
from retold.formats.source import Source
from retold.model import events as e
from retold.model.blocks import Block, Text, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.value import moment

__all__ = ["claims", "events", "owner", "parts"]

_CONTEXT = ("<session_context>", "This is the Gemini CLI. We are setting up the context")
_HARNESS = (*_CONTEXT, "System: Please continue.")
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
        self.calls: set[str | None] = set()
        self.returned: list[Block] = []
        """The parts of the latest reply's results."""
        self.model: str | None = None
        self.prompt: str | None = None

    def read(self) -> Iterator[e.Event]:
        yield e.header(self.meta, self.subagent)
        for step in self.edits.steps:
            if isinstance(step, str):
                made = self._add(step)
            else:
                made = self._reshape(step) if isinstance(step, Reshaped) else iter([step])
            for event in made:
                yield event if event.subagent else replace(event, subagent=self.subagent)
        for id in list(self.children):
            yield from self._subagent(id, None)
        if not self.edits.messages:
            yield self.source.missing("the file holds no messages", self.subagent)

    def _add(self, id: str) -> Iterator[e.Event]:
        message = self.edits.messages[id]
        made = self.made[id] = []
        if message.type == "gemini":
            yield from self._reply(message, made)
        elif message.type == "user":
            yield from self._input(message, made)
        elif message.type == "error" and "API Error" in message.text:
            yield replace(failed(id, message.text), time=moment(message.timestamp))
        elif message.text:
            notice: list[Block] = [Text(message.text)]
            yield e.Said(id, notice, "system", "harness", sent=[], time=moment(message.timestamp))
        self.convo += made

    def _reply(self, message: Message, made: list[str]) -> Iterator[e.Event]:
        time, blocks = moment(message.timestamp), records.blocks_of(message)
        if message.model and message.model != self.model:
            self.model = message.model
            config = Config(message.model, "gemini", workspace=self.meta.workspace)
            yield e.Configured(config, self.prompt, time=time)
        self.prompt = None
        usage = message.tokens.usage() if message.tokens else None
        yield e.Responded(message.id, blocks, message.model, usage=usage, time=time)
        made += [message.id] * bool(blocks)
        self.open_calls = {block.id: None for block in blocks if type(block) is ToolCall}
        self.calls.update(self.open_calls)
        self.returned = []
        for at, call in enumerate(message.tool_calls or ()):
            if call.agent_id:
                yield from self._subagent(call.agent_id, call.id)
            if result := records.result_of(call):
                id = f"{message.id}.{at}"
                made[1:] = made[1:] or [id]
                self.open_calls.pop(call.id, None)
                self.returned += [] if isinstance(result.content, str) else result.content
                yield e.Returned(id, result, time=moment(call.timestamp))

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
                yield e.Returned(id, replace(result, call=call), time=time)
        if results:
            blocks = [b for b in blocks if type(b) is not ToolResult and b not in self.returned]
        if not blocks:
            return
        origin = "harness" if results else _origin(message)
        self.prompt = message.id if origin == "person" else self.prompt
        made.append(message.id)
        yield e.Said(message.id, blocks, "user", origin, steering=bool(results), time=time)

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

    def _subagent(self, id: str, call: str | None) -> Iterator[e.Event]:
        path = self.children.pop(id, None)
        try:
            if path is None:
                raise Unreadable("it is not beside the session")
            if path not in self.visited:
                yield from _Reader(Source(path), e.Parent(self.meta.id, call), self.visited).read()
        except (OSError, Unreadable) as error:
            yield self.source.lost_subagent(id, error, self.subagent)


def _origin(message: Message) -> e.Origin:
    if is_summary(message):
        return "summary"
    return "harness" if message.text.startswith(_HARNESS) else "person"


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
