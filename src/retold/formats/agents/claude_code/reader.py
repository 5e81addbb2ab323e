"""Claude Code's lines as events: their shapes, one agent's turns, and then the whole session.

The lines form a tree, but nearly every fork is only parallel results or progress lines. So they
are taken in file order, and the tree is asked one thing: does this prompt go back?
"""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.agents.claude_code import layout
from retold.formats.agents.claude_code.layout import BOOKKEEPING, SPOKEN, TITLES, TREE, is_whole
from retold.formats.agents.resumed import split_resumed
from retold.formats.helpers import (
    cut_short,
    failed,
    misfit,
    no_messages,
    refused_link,
    split_context,
    stamped,
    stop_cause,
    subagent_events,
    twin,
    unknown,
)
from retold.formats.protocol import Resumable
from retold.formats.source import LineDecoder, Misfit, Source, whole_record
from retold.model import events as e
from retold.model.anthropic_usage import AnthropicUsage, as_refused
from retold.model.blocks import (
    Block,
    Media,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    text_of,
)
from retold.model.config import Config
from retold.model.history import cause_of
from retold.model.usage import Usage
from retold.model.value import Shape, moment

_NO_CALLS = ("redacted_thinking", "compaction", "fallback", "container_upload", "image", "document")
_DENIALS = (
    "The user doesn't want to proceed with this tool use",
    "The user doesn't want to take this action",
    "Permission to use ",
    "Permission for this action has been denied",
)


class WireBlock(Shape):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class WireMessage(Shape):
    content: str | list[WireBlock] = ""
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None
    usage: AnthropicUsage | None = None
    parts: Any = None
    tool_calls: Any = None
    """This and `parts` are where other programs that write such lines keep their calls."""

    @property
    def blocks(self) -> list[WireBlock]:
        return [WireBlock("text", self.content)] if isinstance(self.content, str) else self.content


class Delegation(Shape, rename="camel"):
    agent_id: Any = None
    run_id: Any = None
    status: Any = None
    total_tool_use_count: Any = None


class Attachment(Shape, rename="camel"):
    type: Any = None
    prompt: Any = None
    command_mode: Any = None
    origin: Any = None
    is_meta: Any = None


class ClaudeLine(Shape, rename="camel"):
    type: str
    uuid: str | None = None
    parent_uuid: str | None = ""
    """None for the root of a tree. A line that does not say is no root."""
    session_id: str | None = None
    timestamp: Any = None
    cwd: str | None = None
    version: str | None = None
    git_branch: str | None = None
    is_sidechain: bool | None = None
    agent_id: str | None = None
    message: WireMessage | str | None = None
    request_id: str | None = None
    cost_usd: float | None = msgspec.field(default=None, name="costUSD")
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    is_api_error_message: bool | None = None
    forked_from: Any = None
    permission_mode: str | None = None
    effort: Any = None
    tool_use_result: Delegation | str | list[Any] | float | bool | None = None
    data: Delegation | str | list[Any] | None = None
    parent_tool_use_id: str | None = msgspec.field(default=None, name="parentToolUseID")
    attachment: Attachment | None = None
    subtype: str | None = None
    content: Any = None
    operation: Any = None
    reason: Any = None
    origin: Any = None
    error: Any = None
    summary: Any = None
    ai_title: str | None = None
    custom_title: str | None = None


LINES = LineDecoder[ClaudeLine](ClaudeLine, is_whole)


def blocks_of(content: str | list[WireBlock], line: bytes) -> list[Block]:
    if isinstance(content, str):
        return [Text(content)]
    blocks: list[Block] = []
    for block in content:
        kind = block.type
        if kind == "tool_result":
            blocks.append(_result(block))
        elif kind == "tool_use" and block.name is not None:
            blocks.append(ToolCall(block.id or "", block.name, block.input))
        elif kind == "text":
            blocks.append(Text(block.text or ""))
        elif kind == "thinking":
            blocks.append(Reasoning(block.thinking or "", block.signature, "anthropic"))
        else:
            # Rare, so it is cheaper to decode this line again than to keep every block whole.
            blocks.append(_rare(whole_record(line)["message"]["content"][len(blocks)]))
    return blocks


def unknown_in(blocks: list[Block]) -> list[Any]:
    """The blocks of a response that retold does not know. Any of them may be a call."""
    kept = (block.data for block in blocks if type(block) is Opaque)
    return [data for data in kept if data.get("type") not in _NO_CALLS]


def never_ran(result: WireBlock) -> bool:
    """Whether a call was refused, by a person, a hook or the check of its arguments."""
    refusals = (*_DENIALS, "<tool_use_error>", "Agent type ", "PreToolUse:")
    return bool(result.is_error) and _result(result).text.startswith(refusals)


def parts_of(content: Any) -> list[Part]:
    return [_part(part) for part in (content if isinstance(content, list) else [content])]


def _result(block: WireBlock) -> ToolResult:
    content = block.content
    result = ToolResult(
        block.tool_use_id, content if type(content) is str else parts_of(content or [])
    )
    if not block.is_error:
        return result
    denied = result.text.startswith(_DENIALS)
    return ToolResult(result.call, result.content, "denied" if denied else "error")


def _rare(block: Any) -> Block:
    # Most sessions never need the providers' code, which is slow to import.
    from retold.providers.anthropic import NAME, read_block
    from retold.providers.wire import MISSHAPEN

    try:
        return read_block(block)
    except MISSHAPEN:
        return Opaque(NAME, block)


def _part(part: Any) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return Text(text)
    block = _rare(part)
    return block if isinstance(block, Media) else Opaque("anthropic", part)


Revisions = dict[int, tuple[e.Event, ...]]
"""What is to stand in the place of each event, by its identity, since equal ones can recur."""


def _revised(events: Iterable[e.Event], revisions: Revisions) -> Iterator[e.Event]:
    for event in events:
        if id(event) in revisions:
            yield from _revised(revisions[id(event)], revisions)
        else:
            yield event


@dataclass
class Queued:
    id: str
    blocks: list[Block]
    time: datetime | None
    left: Literal["dequeue", "remove"] | None = None
    """A dequeued entry is to be a prompt. A removed one goes to the model within the turn."""
    said: e.Said | None = None

    @property
    def text(self) -> str:
        return text_of(self.blocks, "\n").strip()

    def message(self, heard: bool) -> e.Said:
        """Between runs, words that get no answer must start none."""
        typed = heard and not _is_harness(self.blocks)
        origin: e.Origin = "person" if typed else "harness"
        sent: list[int] | None = None if heard else []
        return e.Said(self.id, self.blocks, "user", origin, "current", typed, sent, time=self.time)


class Queue:
    """What was typed while the model worked. Some versions log it only as it enters the queue.

    So each entry is said at the first chance, and unsaid if a later line turns out to hold it too.
    """

    def __init__(self, revisions: Revisions) -> None:
        self._revisions = revisions
        self.entries: list[Queued] = []

    def operate(self, line: ClaudeLine, id: str) -> None:
        named = Queued(id, [*parts_of(line.content or [])], moment(line.timestamp))
        if line.operation == "enqueue":
            if named.blocks:
                self.entries.append(named)
            return
        waiting = [entry for entry in self.entries if not entry.left]
        meant = [entry for entry in waiting if entry.text == named.text or not named.blocks]
        if line.operation == "popAll":
            self._drop(meant)
        elif line.operation == "popOne" or line.reason == "pulled_back":
            self._drop(meant[-1:])
        elif meant and line.operation in ("dequeue", "remove"):
            meant[0].left = line.operation

    def logged(self, text: str, as_prompt: bool) -> None:
        """A line of the conversation has this text, which may be that of several entries."""
        lines = f"\n{text.strip()}\n"
        found = {
            entry.text: entry for entry in reversed(self.entries) if f"\n{entry.text}\n" in lines
        }
        # A prompt can differ from what was queued, as when a paste is expanded.
        dequeued = [entry for entry in self.entries if as_prompt and entry.left == "dequeue"]
        self._drop(list(found.values()) or dequeued[:1])

    def say(self, heard: bool) -> Iterator[e.Event]:
        for entry in self.entries:
            if entry.said is None:
                entry.said = entry.message(heard)
                yield entry.said

    def forget_sent(self) -> None:
        """The model has answered what left the queue, so the same words again are new ones."""
        self.entries = [entry for entry in self.entries if not entry.left]

    def _drop(self, entries: list[Queued]) -> None:
        for entry in entries:
            self.entries.remove(entry)
            if entry.said:
                self._revisions[id(entry.said)] = ()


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


class ClaudeTurns:
    """The lines of the session itself, or of one subagent, as events."""

    def __init__(
        self, subagent: str | None, revisions: Revisions, parent: "ClaudeTurns | None" = None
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
        self._standing: e.Standing = "current"
        self._settings: tuple[str | None, ...] = (None,) * 5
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

    def events(self, line: ClaudeLine, text: bytes, id: str, copied: bool) -> Iterator[e.Event]:
        self._standing = "inherited" if copied else "current"
        self._linked = self._linked or bool(line.parent_uuid)
        before = self._tip
        yield from stamped(self._events(line, text, id), self.subagent, moment(line.timestamp))
        # A line that adds no message stands where its parent does.
        self.nodes[id] = (
            self._tip if self._tip is not before else self.nodes.get(line.parent_uuid, before)
        )

    def _events(self, line: ClaudeLine, text: bytes, id: str) -> Iterable[e.Event]:
        kind, message = line.type, line.message
        if kind == "assistant" and type(message) is WireMessage:
            if message.model == "<synthetic>" or line.is_api_error_message:
                return self._notice(line, message, text, id)
            return self._response(line, message, text, id)
        if kind == "user" and type(message) is WireMessage:
            return self._user(line, blocks_of(message.content, text), id)
        if kind == "attachment" and line.attachment:
            return self._attachment(line.attachment, id)
        if line.subtype == "local_command" and line.content:
            return self._user(line, [*parts_of(line.content)], id)
        if line.subtype == "compact_boundary":
            self._inputs += 1
            self._tip, self._command = ("", self._inputs), None
            return [e.Rewritten("summarising", back_to="")]
        return self._failure(id, _api_error(line.error)) if line.subtype == "api_error" else ()

    def continue_as_another_session(self) -> None:
        """Its first line has no parent, and takes back nothing of what was copied before it."""
        self._linked = False

    def answer(self, line: ClaudeLine, id: str, last: WireMessage) -> Iterator[e.Event]:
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
        who = self.subagent
        yield e.Responded(id, content, usage=usage, stop="end_turn", time=time, subagent=who)

    def _response(
        self, line: ClaudeLine, message: WireMessage, text: bytes, id: str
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
            yield e.Responded(id, content, None, None, usage, message.stop_reason)
        else:
            yield from self._requested()
            effort = line.effort if isinstance(line.effort, str) else None
            settings = (message.model, line.version, self._permission_mode, effort, line.cwd)
            if settings != self._settings:
                self._settings = settings
                config = Config(
                    message.model,
                    "anthropic",
                    effort=effort,
                    permission_mode=self._permission_mode,
                    workspace=line.cwd,
                    agent_version=line.version,
                )
                yield e.Configured(config, self._prompt)
            self._prompt = None
            self.said = True
            self._openings[message.id] = content
            copied = self._parent and message.id and self._parent._made(message.id, content, usage)
            standing: e.Standing | None = None
            if copied or self._standing == "inherited":
                self._inherited.add(id)
                standing = "inherited"
            stop = message.stop_reason or (None if content else "unknown")
            yield e.Responded(
                id, content, message.model, message.id, usage, stop, standing=standing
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
                yield replace(turn, standing=None if own else "inherited")

    def _requested(self) -> Iterator[e.Event]:
        """A request was made, so what came before it was sent to the model."""
        if command := self._command:
            self._revisions[id(command)] = (replace(command, origin="person"),)
            self._prompt = command.id
        self._at_work, self._command, self._notice_said = True, None, None
        if self.queue.entries:
            yield from self.queue.say(heard=True)
            self.queue.forget_sent()

    def _made(self, id: str, content: list[Block], usage: Usage | None) -> bool:
        """A subagent may open with its parent's responses, under new line and request ids."""
        return self._openings.get(id) == content and _is_same(
            None, self._responses[id][2], None, usage
        )

    def _user(self, line: ClaudeLine, blocks: list[Block], id: str) -> Iterator[e.Event]:
        self._permission_mode = line.permission_mode or self._permission_mode
        rest: list[Block] = []
        for index, block in enumerate(blocks):
            if type(block) is ToolResult:
                name = f"{id}.{index}" if index else id
                self._tip, self.waiting = (name, self._inputs), True
                yield e.Returned(name, block, self._standing)
            else:
                rest.append(block)
        if rest:
            steering = len(rest) < len(blocks)
            yield from self._input(line, rest, f"{id}.said" if steering else id, steering)

    def _input(
        self, line: ClaudeLine, blocks: list[Block], id: str, steering: bool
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
            yield from self.queue.say(self.waiting) if is_input else ()
        if is_input:
            # A real branch is two inputs under one parent. That may be no line at all.
            root = ("", 0) if self._linked and line.parent_uuid is None else None
            parent = self.nodes.get(line.parent_uuid, root)
            if parent and parent[1] != self._tip[1]:
                yield e.Rewritten("truncating", parent[0])
            self._inputs += 1
            self._prompt = id if origin == "person" else None
            self._at_work = origin == "person" or self.waiting
            self.waiting = self._at_work
        yield (said := self._say(e.Said(id, words, "user", origin, self._standing, steering)))
        if context:
            yield self._say(e.Said(f"{id}.context", context, "user", "harness", self._standing))
        if start.startswith(_INTERRUPTED):
            yield from self._stop()
        self._note_command(line, said, start)
        self._notice_said = None

    def _origin(self, line: ClaudeLine, typed: list[Block], text: str) -> e.Origin:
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

    def _note_command(self, line: ClaudeLine, said: e.Said, start: str) -> None:
        """Only a command that asks the model nothing has a caveat before it."""
        if start.startswith("<command-name>"):
            local = self._after_caveat or self.waiting or line.type == "system"
            self._command = None if local else said
        elif not (line.is_meta or start.startswith("<local-command-std")):
            self._command = None
        self._after_caveat = start.startswith(_CAVEAT)

    def _stop(self) -> Iterator[e.Event]:
        if (notice := self._notice_said) and text_of(notice.content).strip() not in _NO_ANSWER:
            self._revisions[id(notice)] = (replace(notice, origin="model", sent=None),)
        if self._standing == "current" and self._at_work:
            yield e.RunEnded("stopped", stop_cause="interrupted")
        self._at_work = self.waiting = False

    def _attachment(self, attachment: Attachment, id: str) -> Iterator[e.Event]:
        if attachment.type == "queued_command":
            blocks: list[Block] = [*parts_of(attachment.prompt)]
            self.queue.logged(text_of(blocks, "\n"), as_prompt=False)
            typed = (
                attachment.command_mode in (None, "prompt")
                and _is_human(attachment.origin)
                and not (attachment.is_meta or _is_harness(blocks))
            )
            origin: e.Origin = "person" if typed else "harness"
            yield self._say(e.Said(id, blocks, "user", origin, self._standing, typed))
        elif attachment.type == "max_turns_reached" and self._standing == "current":
            yield e.RunEnded(stop_cause="max_turns")

    def _notice(
        self, line: ClaudeLine, message: WireMessage, text: bytes, id: str
    ) -> Iterator[e.Event]:
        """A reply that Claude Code made up itself is no model turn."""
        blocks = blocks_of(message.content, text)
        if line.is_api_error_message:
            error = text_of(blocks)
            yield from self._failure(id, error, line.error)
            cause = cause_of(message.stop_reason) or stop_cause(error, line.error)
            if cause and self._standing == "current":
                yield e.RunEnded(stop_cause=cause)
            return
        self._notice_said = e.Said(id, blocks, "assistant", "harness", self._standing, sent=[])
        yield self._notice_said

    def _failure(self, id: str, error: str, code: object = None) -> Iterator[e.Event]:
        yield from self._requested() if self._command else ()
        yield replace(failed(id, error, code), standing=self._standing)

    def _say(self, said: e.Said) -> e.Said:
        self.said = True
        self._tip = (said.id, self._inputs)
        return said


def _usage(line: ClaudeLine, message: WireMessage) -> Usage | None:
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


class _Task(NamedTuple):
    """A call that starts a subagent or a workflow, for which none has been found yet."""

    call: ToolCall
    turns: ClaudeTurns
    loss: e.Problem
    """Stands at the call, until it is revised."""
    refused: bool = False

    @property
    def prompt(self) -> str:
        arguments = self.call.arguments
        return str(arguments.get("prompt") or "") if isinstance(arguments, dict) else ""


class ClaudeReader(Resumable):
    """Some facts come late: whose file a subagent's is, or that queued words were logged again.

    So its events are kept, and revised before anyone sees them.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.meta = e.Meta(layout.stem(source.path), "claude-code", provider="anthropic")
        self.bare_header = e.header(self.meta)
        self.title_rank = 0
        self.events: list[e.Event] = []
        self.revisions: Revisions = {}
        self.main = ClaudeTurns(None, self.revisions)
        self.main_is_sidechain: bool | None = None
        self.owners: dict[str | None, ClaudeTurns] = {}
        """Whose each line so far is."""
        self.line_ids: dict[str | None, set[str | None]] = {}
        """For the session's file and each subagent's."""
        self.orphans: list[tuple[set[str | None], str, e.Problem]] = []
        """The ids in a file, one that a line gave as its parent's too early, and the problem."""
        self.files = layout.subagents(source.path)
        self.logs = self.files.logs
        """Each is taken out as it is read."""
        self.first_messages: dict[str, ClaudeLine] = {}
        self.tasks: dict[str | None, _Task] = {}
        self.started: dict[str, ClaudeTurns | None] = {}
        """None for a subagent that is lost."""
        self.rebuilt: dict[str, bool] = {}
        """For each subagent with no file, whether its result has shown that no call is missing."""
        self.stated_calls: Counter[str] = Counter()

    def __iter__(self) -> Iterator[e.Event]:
        self.events += self._file(self.source, self.main)
        # Logs that are left over may add to a rebuilt subagent, which a twin shares.
        self.can_go_on = not (self.rebuilt and self.logs)
        ender = twin(self)
        events = ender.events
        if not events or type(events[0]) is not e.Header:
            events.insert(0, self.bare_header)
        events += ender._ending()
        return iter(split_resumed(list(_revised(events, ender.revisions))))

    def _ending(self) -> Iterator[e.Event]:
        # A line is sometimes written after its child.
        for ids, parent, problem in self.orphans:
            if parent in ids:
                self.revisions[id(problem)] = ()
        entries = self.main.queue.entries
        yield from (entry.message(self.main.waiting) for entry in entries if entry.said is None)
        yield from self._unclaimed()
        for agent, whole in self.rebuilt.items():
            lacks = "the text between its calls" if whole else "calls and requests"
            message = f"subagent {agent} was rebuilt without its log, and may lack {lacks}"
            yield self.source.missing(message, agent, lost=not whole)
        if not self.main.said and not self.started:
            yield no_messages(self.source, None)

    def _file(self, source: Source, own: ClaudeTurns) -> Iterator[e.Event]:
        is_main, owners = own.subagent is None, self.owners
        ids = self.line_ids.setdefault(own.subagent, set())
        for number, text, line in source.appended(LINES):
            if not isinstance(line, ClaudeLine):
                yield replace(misfit(line, source, number, TREE, SPOKEN), subagent=own.subagent)
                continue
            ids.add(line.uuid)
            if line.type not in TREE:
                yield from self._outside_tree(line, text, source, number, own)
                continue
            if line.type in SPOKEN and (fault := _fault_in(line)):
                record = Misfit(whole_record(text), fault)
                yield replace(misfit(record, source, number, TREE, SPOKEN), subagent=own.subagent)
                continue

            turns = own
            if is_main:
                if self.main_is_sidechain is None or (
                    line.session_id != self.meta.id and line.session_id and not line.is_sidechain
                ):
                    yield self._header(line)
                    own.continue_as_another_session()
                if line.is_sidechain and not self.main_is_sidechain:
                    turns = yield from self._inline(line, number)
            id = line.uuid or f"line-{number}"
            seen_in = owners.get(id)
            if seen_in is turns:
                continue
            parent = line.parent_uuid
            # In whole logs, progress and system lines can follow progress that was never written.
            strays = line.type not in ("progress", "system") and parent not in owners
            if strays and parent and turns.nodes:
                message = "its parent line is not in the file; read in file order"
                problem = source.missing(message, turns.subagent, lost=True, line=number)
                self.orphans.append((ids, parent, problem))
                yield problem
            owners[id] = turns

            copied = seen_in is not None or bool(line.forked_from)
            delegation = line.tool_use_result or line.data
            names_agent = type(delegation) is Delegation and delegation.agent_id
            if (names_agent or (self.tasks and line.type == "user")) and not copied:
                yield from self._delegated(line, text, id, turns)
            yield from turns.events(line, text, id, copied)
            if turns.delegations or turns.unknown:
                yield from self._unseen(turns, source, number)

    def _outside_tree(
        self, line: ClaudeLine, text: bytes, source: Source, number: int, turns: ClaudeTurns
    ) -> Iterator[e.Event]:
        if line.type in TITLES:
            yield from self._title(line) if turns is self.main else ()
        elif line.type == "queue-operation" and turns is self.main:
            turns.queue.operate(line, f"queued-{number}")
        elif line.type not in BOOKKEEPING:
            problem = unknown(whole_record(text), source, number, type(line.message) is WireMessage)
            yield replace(problem, subagent=turns.subagent)
        if line.uuid and line.parent_uuid in turns.nodes:
            turns.nodes[line.uuid], self.owners[line.uuid] = turns.nodes[line.parent_uuid], turns

    def _unseen(self, turns: ClaudeTurns, source: Source, number: int | None) -> Iterator[e.Event]:
        """A response's unknown blocks, and the subagents that it starts, until they are found."""
        for block in turns.unknown:
            yield replace(unknown(block, source, number, True), subagent=turns.subagent)
        for call in turns.delegations:
            if call.name == "SendMessage":
                lost = [agent for agent, found in self.started.items() if found is None]
                for agent in (agent for agent in lost if agent in str(call.input)):
                    yield from self._subagent(agent, call.id, turns)
                continue
            message = f"no log was found of the subagents that {call.name} call {call.id} started"
            loss = source.missing(message, turns.subagent, lost=True)
            self.tasks[call.id] = _Task(call, turns, loss)
            yield loss
        turns.unknown, turns.delegations = [], []

    def _header(self, line: ClaudeLine) -> e.Header:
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

    def _title(self, line: ClaudeLine) -> Iterator[e.Event]:
        title, rank = line.custom_title or line.ai_title or line.summary, TITLES.index(line.type)
        if isinstance(title, str) and rank >= self.title_rank and title != self.meta.title:
            self.meta, self.title_rank = replace(self.meta, title=title), rank
            yield e.header(self.meta)

    def _inline(self, line: ClaudeLine, number: int) -> Generator[e.Event, None, ClaudeTurns]:
        """The sidechain that this line continues, or a new one."""
        turns = self.started.get(line.agent_id or "") or self.owners.get(line.parent_uuid)
        if turns and turns.subagent is not None:
            return turns
        agent = line.agent_id or line.uuid or f"line-{number}"
        fitting = [task for task in self.tasks.values() if _is_task(task.prompt, line)]
        call = min(fitting, key=lambda task: task.refused).call.id if fitting else None
        self._claim(call)
        return (yield from self._start(agent, call, self.main, line))

    def _delegated(
        self, line: ClaudeLine, text: bytes, id: str, turns: ClaudeTurns
    ) -> Iterator[e.Event]:
        """Read a subagent where a line first names it, so that its taint arrives in time."""
        call, delegation = _call_of(line), line.tool_use_result or line.data
        if type(delegation) is Delegation and delegation.agent_id:
            agent = str(delegation.agent_id)
            self._claim(call)
            if line.type == "progress":
                yield from self._progress(agent, call, turns, line, text, id)
            else:
                yield from self._subagent(agent, call, turns)
                yield from self._finished(agent, delegation, line, text, id)
        elif type(delegation) is Delegation and delegation.run_id and call in self.tasks:
            if (run := str(delegation.run_id)) in self.files.workflows:
                self._claim(call)
                yield from self._workflow(run, call, turns)
            else:
                del self.tasks[call]
        elif type(line.message) is WireMessage:
            for block in line.message.blocks:
                if (task := self.tasks.get(block.tool_use_id)) and never_ran(block):
                    self.tasks[block.tool_use_id] = task._replace(refused=True)
                    self._explain(task)

    def _claim(self, call: str | None) -> None:
        if task := self.tasks.pop(call, None):
            self._explain(task)

    def _explain(self, task: _Task, *instead: e.Event) -> None:
        self.revisions[id(task.loss)] = instead

    def _workflow(self, run: str, call: str | None, turns: ClaudeTurns) -> Iterator[e.Event]:
        for agent in layout.agents_of(self.files.workflows[run]):
            yield from self._subagent(agent, call, turns)

    def _progress(
        self,
        agent: str,
        call: str | None,
        parent: ClaudeTurns,
        line: ClaudeLine,
        text: bytes,
        id: str,
    ) -> Iterator[e.Event]:
        """Progress lines hold copies of a subagent's calls and results, for want of its file."""
        if agent not in self.started and agent not in self.logs:
            self.rebuilt[agent] = False
            yield from self._start(agent, call, parent, line)
        if agent not in self.rebuilt or not (turns := self.started[agent]):
            yield from () if agent in self.started else self._subagent(agent, call, parent)
            return
        self.rebuilt[agent] = False
        copy = msgspec.json.encode(whole_record(text)["data"].get("message"))
        try:
            copied = LINES.decode(copy)
        except ValueError:
            return
        id = copied.uuid or f"{id}.held"
        if id in turns.nodes or _fault_in(copied):
            return
        copied = replace(copied, version=line.version, cwd=line.cwd, is_sidechain=True)
        yield from self._delegated(copied, copy, id, turns)
        yield from turns.events(
            replace(copied, timestamp=copied.timestamp or line.timestamp), copy, id, False
        )
        yield from self._unseen(turns, self.source, None)

    def _finished(
        self, agent: str, result: Delegation, line: ClaudeLine, text: bytes, id: str
    ) -> Iterator[e.Event]:
        """A result says how many calls the subagent made, which shows whether any is missing."""
        turns, calls = self.started[agent], result.total_tool_use_count
        if turns is None or result.status not in (None, "completed"):
            return
        self.stated_calls[agent] += calls if type(calls) is int else 0
        whole = type(calls) is int and turns.calls >= self.stated_calls[agent]
        if agent not in self.rebuilt:
            if turns.waiting and not whole:
                yield cut_short(self.source, agent)
            return
        try:
            last = msgspec.convert(whole_record(text)["toolUseResult"], WireMessage, strict=False)
        except msgspec.ValidationError:
            return
        yield from turns.answer(line, f"{id}.answer", last)
        self.rebuilt[agent] = whole

    def _unclaimed(self) -> Iterator[e.Event]:
        """Match the calls and the files that no line has joined, and read what is left over."""
        logs, notes = self.logs, self.files.notes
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
            if found := [ev for one in agents for ev in self._subagent(one, call, task.turns)]:
                self._explain(task, *found)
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
        free = sorted(self.logs.keys() - set(spoken_for), key=self._start_time)
        return [agent for agent in free if _is_task(task.prompt, self._first(agent))][:1]

    def _first(self, agent: str) -> ClaudeLine:
        if agent not in self.first_messages:
            self.first_messages[agent] = _first_message(self.logs[agent])
        return self.first_messages[agent]

    def _start_time(self, agent: str) -> tuple[str, str]:
        return str(self._first(agent).timestamp), agent

    def _subagent(self, agent: str, call: str | None, parent: ClaudeTurns) -> Iterator[e.Event]:
        # One that is lost is lost again at each call that gives it work.
        if self.started.get(agent):
            self.logs.pop(agent, None)
            return

        def read(source: Source) -> Iterator[e.Event]:
            first = self._first(agent)
            del self.logs[agent]
            turns = yield from self._start(agent, call, parent, first)
            yield from self._file(source, turns)
            if not turns.said:
                yield no_messages(source, agent)

        path = self.logs.get(agent)
        if not (yield from subagent_events(agent, path, read, self.source, parent.subagent)):
            self.started[agent] = None

    def _start(
        self, agent: str, call: str | None, parent: ClaudeTurns, first: ClaudeLine
    ) -> Generator[e.Event, None, ClaudeTurns]:
        turns = self.started[agent] = ClaudeTurns(agent, self.revisions, parent)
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
        return turns


def _is_task(prompt: str, first: ClaudeLine) -> bool:
    """Whether a subagent opens with this prompt, which may be wrapped in lines of other text."""
    blocks = first.message.blocks if type(first.message) is WireMessage else []
    text = "\n".join(["", *(block.text.strip() for block in blocks if block.text), ""])
    return bool(prompt) and f"\n{prompt.strip()}\n" in text


def _fault_in(line: ClaudeLine) -> str | None:
    if type(line.message) is not WireMessage:
        return "it has no message"
    foreign = line.message.parts or line.message.tool_calls
    return "its message is not in Anthropic's form" if foreign else None


def _call_of(line: ClaudeLine) -> str | None:
    blocks = line.message.blocks if type(line.message) is WireMessage else []
    return next((b.tool_use_id for b in blocks if b.tool_use_id), line.parent_tool_use_id)


def _first_message(path: Path) -> ClaudeLine:
    """A blank line where there is none."""
    with suppress(OSError, Unreadable):
        for _, _, line in Source(path).records(LINES):
            if type(line) is ClaudeLine and type(line.message) is WireMessage:
                return line
    return ClaudeLine("")
