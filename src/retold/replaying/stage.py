"""The conversation of one trial: the recorded convo, with the replay's own turns in their places.

Whatever else the recording's model saw is sent as it was: prompts, steering, notices, summaries.
So a rollback takes back the replay's own turns, and a compaction drops them.
"""

from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from retold.client import Reply
from retold.model import events as e
from retold.model.blocks import Block, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.history import Call, Message
from retold.model.taint import CLEAN
from retold.recording.by_hand import Recorder
from retold.recording.journal import new_uuid
from retold.replaying.script import Script, Turn, beside_results, has_results


class _Answer(NamedTuple):
    said: e.Said
    results: list[tuple[str, ToolResult]]
    """The id of each of its calls, and the recorded result that it got."""


class Stage:
    """Keeps the replay's own log in step with what is sent."""

    def __init__(self, script: Script, title: str, muted: Message | None = None) -> None:
        """`muted` is a message whose steering is left out."""
        parent = e.Parent(script.session.meta.id, fork=True)
        now = datetime.now(UTC)
        meta = e.Meta(new_uuid(), title=title, created_at=now, kind="replay", parent=parent)
        self.recorder = Recorder(None, meta)
        self._script, self._muted = script, muted and muted.id
        self._turn: Turn | None = None
        self._replaced: set[str] = set()
        """The recorded messages that the replay's own stand in for."""
        self._answers: dict[str, list[_Answer]] = defaultdict(list)
        """By the recorded turn that they were asked in place of."""

    def ask(self, turn: Turn, config: Config) -> list[e.Said]:
        """The messages to send in place of this turn, which the log then has too."""
        add, arriving = self.recorder.add, turn is not self._turn
        if self._turn is None and turn.taint != CLEAN:
            add(e.Tainted(turn.taint))
        if arriving and self._turn and turn.steer:
            add(e.Said(turn.steer.id, beside_results(turn.steer), steering=True))
        wanted = self._convo(turn)
        new = self._rewrite(wanted, turn.rewrite if arriving else None)
        if config != self.recorder.thread.config:
            add(e.Configured(config))
        inherited = 0 if self._turn else _prefix(new)
        for at, said in enumerate(new):
            add(replace(said, standing="inherited") if at < inherited else said)
        self._turn = turn
        # The recording's messages keep their ids, and these must be none of them.
        add(e.Responded(new_uuid()))
        return wanted

    def answer(self, reply: Reply, found: dict[int, Call], passed: list[Turn]) -> None:
        """Record the reply and its recorded results. `passed` are the turns that it stands for."""
        assert self._turn
        name, add = self.recorder.session.attempts[-1].id, self.recorder.add
        named = {id(reply.calls[n]): call.block.name for n, call in found.items()}
        content = [_renamed(block, named.get(id(block))) for block in reply.content]
        add(
            e.Responded(name, content, reply.model, usage=reply.usage, stop=reply.stop or "unknown")
        )
        results = [
            (reply.calls[n].id, result) for n in sorted(found) for result in found[n].results
        ]
        for call, result in results:
            add(e.Returned(f"{name}.results", _served(result, call)))
        self._answers[self._turn.id].append(_Answer(e.Said(name, content, "assistant"), results))
        self._replaced.update(message.id for turn in passed for message in turn.messages)

    def _convo(self, turn: Turn) -> list[e.Said]:
        convo = turn.convo
        edits = self._edited_results(convo)
        wanted: list[e.Said] = []
        results: list[Block] | None = None
        """Of the replay's latest turn, while the recorded results that follow are to be skipped."""
        for message in convo:
            if message.id in self._replaced:
                results = self._own(message.id, edits, wanted) or results or []
            elif has_results(message) and results is not None:
                results += beside_results(message)
            elif message.id == self._muted:
                only = [block for block in message.content if type(block) is ToolResult]
                wanted.append(e.Said(message.id, list(only), origin="tool"))
            else:
                results = None if message.role == "assistant" else results
                wanted.append(e.Said(message.id, message.content, message.role, message.origin))
        self._own(turn.id, edits, wanted)
        return wanted

    def _own(self, turn: str, edits: dict[int, ToolResult], wanted: list[e.Said]) -> list[Block]:
        """Add the replay's messages for a recorded turn, and return the last one's results."""
        served: list[Block] = []
        for said, results in self._answers.get(turn, ()):
            served = [_served(edits.get(id(result), result), call) for call, result in results]
            wanted.append(said)
            if served:
                wanted.append(e.Said(f"{said.id}.results", served, origin="tool"))
        return served

    def _edited_results(self, convo: list[Message]) -> dict[int, ToolResult]:
        """What the model saw of each result that a rewrite had shortened or reworded."""
        edits: dict[int, ToolResult] = {}
        for message in convo:
            if (first := self._script.messages[message.id]) is not message:
                now = {b.call: b for b in message.content if type(b) is ToolResult}
                were = (b for b in first.content if type(b) is ToolResult and b.call in now)
                edits |= {id(result): now[result.call] for result in were}
        return edits

    def _rewrite(self, wanted: list[e.Said], kind: e.RewriteKind | None) -> list[e.Said]:
        """Make the log's convo the start of `wanted`, and return the new messages at its end."""
        thread = self.recorder.thread
        end = len(wanted)
        while end and wanted[end - 1].id not in thread.messages:
            end -= 1
        old = {message.id: message for message in thread.session.convo.messages}
        edit, insert = {}, []
        for at, said in enumerate(wanted[:end]):
            if (message := old.pop(said.id, None)) is None:
                content = None if said.id in thread.messages else said.content
                insert.append(e.Insert(at, said.id, content, said.role, said.origin))
            elif message.content != said.content:
                edit[said.id] = said.content
        if old or edit or insert:
            kind = kind or ("truncating" if old else "in_place")
            self.recorder.add(e.Rewritten(kind, None, list(old), edit, insert))
        return wanted[end:]


def _prefix(messages: list[e.Said]) -> int:
    """How many are copies of what the recording's model and tools did, or came before those."""
    done = (
        at
        for at, said in enumerate(messages, 1)
        if said.role == "assistant" or any(type(block) is ToolResult for block in said.content)
    )
    return max(done, default=0)


def _served(result: ToolResult, call: str) -> ToolResult:
    return replace(result, call=call, duration_ms=None)


def _renamed(block: Block, name: str | None) -> Block:
    return replace(block, name=name) if name and type(block) is ToolCall else block
