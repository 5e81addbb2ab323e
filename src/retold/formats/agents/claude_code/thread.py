"""One thread of a Claude Code log, the main one or a subagent's, as events.

The lines form a tree, but nearly every fork is only parallel results or progress lines. So they
are taken in file order, and the tree is asked one thing: does this prompt go back?
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from retold.formats.agents.claude_code.queue import Queue
from retold.formats.agents.claude_code.records import (
    Attachment,
    Line,
    WireMessage,
    blocks_of,
    parts_of,
    unknown_in,
)
from retold.formats.agents.claude_code.revisions import Revisions
from retold.formats.agents.faults import failed, stop_cause
from retold.formats.agents.prompts import split_context
from retold.model import events as e
from retold.model.anthropic_usage import as_refused
from retold.model.blocks import Block, Opaque, Text, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.history import cause_of
from retold.model.usage import Usage
from retold.model.value import moment

# The harness writes these in the person's name.
_INTERRUPTED = "[Request interrupted by user"
_CAVEAT = ("<local-command-caveat>", "Caveat: The messages below")
_HARNESS = (
    *("<command-name>", "<local-command-", "<bash-", "<user-memory-input>"),
    *("<task-notification>", "<agent-notification>", "<teammate-message", "<agent-message"),
    *("<cross-session-message", "Another Claude session sent a message", *_CAVEAT, _INTERRUPTED),
)
_CONTEXT = re.compile(r"(?:\s*<(ide_\w+|system-reminder)>.*?</\1>)+", re.DOTALL)
_GOAL = re.compile(r"/goal\s+(?!(?:clear|stop|off|reset|none|cancel)\s*$)\S")
_NO_ANSWER = ("No response requested.", "(no content)", "")
_DELEGATING = ("Task", "Agent", "Workflow", "SendMessage")

_SLASH_COMMAND = re.compile(
    r"(?:<command-message>[^<]*</command-message>\s*)?<command-name>([^<]*)</command-name>\s*"
    r"(?:<command-message>[^<]*</command-message>\s*)?(?:<command-args>(.*)</command-args>\s*)?",
    re.DOTALL,
)


class Thread:
    def __init__(
        self, subagent: str | None, revisions: Revisions, parent: "Thread | None" = None
    ) -> None:
        self.subagent, self._revisions, self._parent = subagent, revisions, parent
        self.queue = Queue(revisions)
        self.said = False
        self.waiting = False
        """Whether the next word is the model's or a tool's."""
        self.calls = 0
        self.delegations: list[ToolCall] = []
        """Calls that give work to subagents, until the reader takes them."""
        self.unknown: list[Any] = []
        """Blocks that were not understood, until the reader takes them."""
        self.nodes: dict[str | None, tuple[str, int]] = {}
        """For each line, the latest message at that point, and the input that it follows from."""
        self._tip = ("", 0)
        self._inputs = 0
        """Counts prompts, commands and compactions."""
        self._linked = False
        self._config = Config()
        self._permission_mode: str | None = None
        self._prompt: str | None = None
        """The prompt that no response has answered yet."""
        self._responses: dict[str | None, tuple[str, str | None, Usage | None]] = {}
        self._openings: dict[str | None, list[Block]] = {}
        """What each response began with."""
        self._inherited: set[str] = set()
        self._last_usage: Usage | None = None
        self._at_work = self._after_caveat = False
        self._command: e.Said | None = None
        """A slash command, which was a prompt if the model speaks next."""
        self._notice_said: e.Said | None = None
        """A reply with no model's name, which was the model's if an interruption comes next."""

    def events(self, line: Line, text: bytes, id: str, copied: bool) -> Iterator[e.Event]:
        time = moment(line.timestamp)
        standing: e.Standing = "inherited" if copied else "current"
        kind, message = line.type, line.message
        before = self._tip
        self._linked = self._linked or bool(line.parent_uuid)
        if kind == "assistant" and type(message) is WireMessage:
            if message.model == "<synthetic>" or line.is_api_error_message:
                yield from self._notice(line, message, text, id, time, standing)
            else:
                yield from self._response(line, message, text, id, time, standing)
        elif kind == "user" and type(message) is WireMessage:
            yield from self._user(line, blocks_of(message.content, text), id, time, standing)
        elif kind == "attachment" and line.attachment:
            yield from self._attachment(line.attachment, id, time, standing)
        elif line.subtype == "local_command" and line.content:
            yield from self._user(line, [*parts_of(line.content)], id, time, standing)
        elif line.subtype == "compact_boundary":
            self._inputs += 1
            self._tip, self._command = ("", self._inputs), None
            yield e.Rewritten("summarising", back_to="", time=time, subagent=self.subagent)
        elif line.subtype == "api_error":
            yield from self._failure(id, _api_error(line.error), None, time, standing)
        # A line that adds no message stands where its parent does.
        self.nodes[id] = (
            self._tip if self._tip is not before else self.nodes.get(line.parent_uuid, before)
        )

    def continue_as_another_session(self) -> None:
        """Its first line has no parent, and takes back nothing of what was copied before it."""
        self._linked = False

    def queued(self, answered: bool = False) -> Iterator[e.Event]:
        """Say what waits in the queue. Between runs, words that get no answer must start none."""
        for entry in self.queue.unsaid():
            heard = answered or self.waiting
            typed = heard and not _is_harness(entry.blocks)
            entry.said = e.Said(
                entry.id,
                entry.blocks,
                origin="person" if typed else "harness",
                steering=typed,
                sent=None if heard else [],
                time=entry.time,
                subagent=self.subagent,
            )
            yield entry.said

    def answer(self, line: Line, id: str, last: WireMessage) -> Iterator[e.Event]:
        """A rebuilt subagent's last response, which its parent has only as the call's result."""
        usage = last.usage.usage() if last.usage else None
        if not (self.waiting and (usage or last.content)) or (
            usage and self._last_usage and _same_input(usage, self._last_usage)
        ):
            return
        self.waiting = False
        content: list[Block] = [Text(block.text) for block in last.blocks if block.text]
        if usage and self._last_usage:
            usage = replace(usage, host=self._last_usage.host)
        time = moment(line.timestamp)
        yield e.Responded(
            id, content, usage=usage, stop="end_turn", time=time, subagent=self.subagent
        )

    def _response(
        self,
        line: Line,
        message: WireMessage,
        text: bytes,
        id: str,
        time: datetime | None,
        standing: e.Standing,
    ) -> Iterator[e.Event]:
        usage, content = _usage(line, message), blocks_of(message.content, text)
        known = self._responses.get(message.id) if message.id else None
        if known and _is_same(known[1], known[2], line.request_id, usage):
            id = known[0]
            if known[2] and usage and usage.lower_bound and not known[2].lower_bound:
                usage = (
                    replace(usage, lower_bound=False)
                    if usage.output_tokens >= known[2].output_tokens
                    else known[2]
                )
            yield e.Responded(
                id,
                content,
                None,
                None,
                usage,
                message.stop_reason,
                time=time,
                subagent=self.subagent,
            )
        else:
            yield from self._asked()
            config = self._config
            effort = line.effort if isinstance(line.effort, str) else None
            now = (message.model, line.version, self._permission_mode, effort, line.cwd)
            if now != (
                config.model,
                config.agent_version,
                config.permission_mode,
                config.effort,
                config.workspace,
            ):
                self._config = Config(
                    message.model,
                    "anthropic",
                    effort=effort,
                    permission_mode=self._permission_mode,
                    workspace=line.cwd,
                    agent_version=line.version,
                )
                yield e.Configured(self._config, self._prompt, time=time, subagent=self.subagent)
            self._prompt = None
            self.said = True
            self._openings[message.id] = content
            if self._parent and message.id and self._parent._made(message.id, content, usage):
                standing = "inherited"
            if standing == "inherited":
                self._inherited.add(id)
            yield e.Responded(
                id,
                content,
                message.model,
                message.id,
                usage,
                message.stop_reason or (None if content else "unknown"),
                standing=None if standing == "current" else standing,
                time=time,
                subagent=self.subagent,
            )
        self._responses[message.id] = (id, line.request_id, usage)
        self._tip, self._last_usage, self.waiting = (id, self._inputs), usage, False
        own = id not in self._inherited
        for block in content if own else ():
            if type(block) is ToolCall:
                self.calls, self.waiting = self.calls + 1, True
                if block.name in _DELEGATING:
                    self.delegations.append(block)
            elif type(block) is Opaque:
                self.unknown += unknown_in([block])
        if message.usage and message.usage.iterations:
            for turn in message.usage.extra_turns(id, message.model, message.id):
                copy: e.Standing | None = None if own else "inherited"
                yield replace(turn, standing=copy, time=time, subagent=self.subagent)

    def _asked(self) -> Iterator[e.Event]:
        """A request was made, so what came before it was sent to the model."""
        if command := self._command:
            self._revisions.replace(command, replace(command, origin="person"))
            self._prompt = command.id
        self._at_work, self._command, self._notice_said = True, None, None
        if self.queue.entries:
            yield from self.queued(answered=True)
            self.queue.forget_sent()

    def _made(self, id: str, content: list[Block], usage: Usage | None) -> bool:
        """A subagent may open with its parent's responses, under new line and request ids."""
        return self._openings.get(id) == content and _is_same(
            None, self._responses[id][2], None, usage
        )

    def _user(
        self, line: Line, blocks: list[Block], id: str, time: datetime | None, standing: e.Standing
    ) -> Iterator[e.Event]:
        self._permission_mode = line.permission_mode or self._permission_mode
        rest: list[Block] = []
        for index, block in enumerate(blocks):
            if type(block) is ToolResult:
                name = f"{id}.{index}" if index else id
                self._tip, self.waiting = (name, self._inputs), True
                yield e.Returned(name, block, standing, time=time, subagent=self.subagent)
            else:
                rest.append(block)
        if rest:
            steering = len(rest) < len(blocks)
            yield from self._input(
                line, rest, f"{id}.said" if steering else id, time, standing, steering
            )

    def _input(
        self,
        line: Line,
        blocks: list[Block],
        id: str,
        time: datetime | None,
        standing: e.Standing,
        steering: bool,
    ) -> Iterator[e.Event]:
        typed, context = split_context(blocks, _CONTEXT)
        start, words = text_of(typed[:1]).lstrip(), [*map(_as_typed, typed)]
        origin = self._origin(line, typed, text_of(words))
        if origin != "person":
            words, context = [*context, *words], []
        is_command = start.startswith(("<local-command-caveat>", "<command-name>", "<bash-input>"))
        is_input = not steering and (origin == "person" or (is_command and line.type == "user"))
        if self.queue.entries:
            whole = not (line.is_meta or origin == "summary" or start.startswith(_INTERRUPTED))
            self.queue.logged(text_of(words, "\n"), whole)
            yield from self.queued() if is_input else ()
        if is_input:
            # A real branch is two inputs under one parent. That may be no line at all.
            root = ("", 0) if self._linked and line.parent_uuid is None else None
            parent = self.nodes.get(line.parent_uuid, root)
            if parent and parent[1] != self._tip[1]:
                yield e.Rewritten("truncating", parent[0], time=time, subagent=self.subagent)
            self._inputs += 1
            self._prompt = id if origin == "person" else None
            self._at_work = origin == "person" or self.waiting
            self.waiting = self._at_work
        yield (said := self._say(e.Said(id, words, "user", origin, standing, steering), time))
        if context:
            yield self._say(e.Said(f"{id}.context", context, "user", "harness", standing), time)
        if start.startswith(_INTERRUPTED):
            yield from self._stop(time, standing)
        self._note_command(line, said, start)
        self._notice_said = None

    def _origin(self, line: Line, typed: list[Block], text: str) -> e.Origin:
        if line.is_compact_summary:
            return "summary"
        if line.is_meta or not typed:
            return "harness"
        if line.type == "user" and line.is_sidechain and not self.said:
            return "person"  # A subagent's task, whoever sent it and in whatever tags.
        if _GOAL.match(text) and _is_human(line.origin):
            return "person"
        by_person = line.type == "user" and _is_human(line.origin) and not _is_harness(typed)
        return "person" if by_person else "harness"

    def _note_command(self, line: Line, said: e.Said, start: str) -> None:
        """Only a command that asks the model nothing has a caveat before it."""
        if start.startswith("<command-name>"):
            local = self._after_caveat or self.waiting or line.type == "system"
            self._command = None if local else said
        elif not (line.is_meta or start.startswith("<local-command-std")):
            self._command = None
        self._after_caveat = start.startswith(_CAVEAT)

    def _stop(self, time: datetime | None, standing: e.Standing) -> Iterator[e.Event]:
        if (notice := self._notice_said) and text_of(notice.content).strip() not in _NO_ANSWER:
            self._revisions.replace(notice, replace(notice, origin="model", sent=None))
        if standing == "current" and self._at_work:
            yield e.RunEnded("stopped", stop_cause="interrupted", time=time, subagent=self.subagent)
        self._at_work = self.waiting = False

    def _attachment(
        self, attachment: Attachment, id: str, time: datetime | None, standing: e.Standing
    ) -> Iterator[e.Event]:
        if attachment.type == "queued_command":
            blocks: list[Block] = [*parts_of(attachment.prompt)]
            self.queue.logged(text_of(blocks, "\n"), as_prompt=False)
            typed = (
                attachment.command_mode in (None, "prompt")
                and _is_human(attachment.origin)
                and not (attachment.is_meta or _is_harness(blocks))
            )
            origin: e.Origin = "person" if typed else "harness"
            yield self._say(e.Said(id, blocks, "user", origin, standing, typed), time)
        elif attachment.type == "max_turns_reached" and standing == "current":
            yield e.RunEnded(stop_cause="max_turns", time=time, subagent=self.subagent)

    def _notice(
        self,
        line: Line,
        message: WireMessage,
        text: bytes,
        id: str,
        time: datetime | None,
        standing: e.Standing,
    ) -> Iterator[e.Event]:
        """A reply that Claude Code made up itself is no model turn."""
        blocks = blocks_of(message.content, text)
        if line.is_api_error_message:
            error = text_of(blocks)
            yield from self._failure(id, error, line.error, time, standing)
            cause = cause_of(message.stop_reason) or stop_cause(error, line.error)
            if cause and standing == "current":
                yield e.RunEnded(stop_cause=cause, time=time, subagent=self.subagent)
            return
        notice = e.Said(id, blocks, "assistant", "harness", standing, sent=[])
        self._notice_said = replace(notice, time=time, subagent=self.subagent)
        yield self._notice_said

    def _failure(
        self, id: str, error: str, code: object, time: datetime | None, standing: e.Standing
    ) -> Iterator[e.Event]:
        yield from self._asked() if self._command else ()
        yield replace(failed(id, error, code), standing=standing, time=time, subagent=self.subagent)

    def _say(self, said: e.Said, time: datetime | None) -> e.Said:
        self.said = True
        self._tip = (said.id, self._inputs)
        return replace(said, time=time, subagent=self.subagent)


def _usage(line: Line, message: WireMessage) -> Usage | None:
    if message.usage is None:
        return None
    # Where `stop_reason` is null, the output count is the one from the stream's start.
    usage = message.usage.usage(line.cost_usd, message.stop_reason is None, message.id)
    if message.stop_reason == "refusal" and isinstance(message.stop_details, dict):
        return as_refused(usage, message.stop_details.get("category"))
    return usage


def _is_same(
    request: str | None, usage: Usage | None, new_request: str | None, new: Usage | None
) -> bool:
    """Whether a line continues the response that has its message id. Gateways reuse ids."""
    if request and new_request:
        return request == new_request
    return usage is None or new is None or _same_input(usage, new)


def _same_input(one: Usage, other: Usage) -> bool:
    return (one.input_tokens, one.cache_read_tokens) == (
        other.input_tokens,
        other.cache_read_tokens,
    )


def _as_typed(block: Block) -> Block:
    """A slash command is stored in tags."""
    found = type(block) is Text and _SLASH_COMMAND.fullmatch(block.text)
    return Text(" ".join(filter(None, found.groups()))) if found else block


def _is_harness(blocks: list[Block]) -> bool:
    typed, context = split_context(blocks, _CONTEXT)
    return text_of(typed[:1]).lstrip().startswith(_HARNESS) if typed else bool(context)


def _is_human(origin: Any) -> bool:
    """Later versions say who a message is from."""
    return not isinstance(origin, dict) or origin.get("kind") in (None, "human")


def _api_error(error: Any) -> str:
    status = error.get("status") if isinstance(error, dict) else None
    while isinstance(error, dict) and "message" not in error and "error" in error:
        error = error["error"]
    text = error.get("message") if isinstance(error, dict) else error
    return " ".join(str(part) for part in ("API Error:", status, text) if part)
