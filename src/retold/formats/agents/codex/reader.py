"""Codex's records as events: their shapes, one thread's turns, and then all of its files.

Messages are built from items. Events repeat them, and are used for what no item holds.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.formats.agents.codex import layout
from retold.formats.agents.codex.layout import ENVELOPES, Opening, claims
from retold.formats.agents.resumed import RESUMING, split_resumed
from retold.formats.helpers import (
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
from retold.model.blocks import Block, Media, Opaque, Status, Text, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.tools import UNKNOWN
from retold.model.usage import Usage, unless_standard
from retold.model.value import Json, Shape, moment
from retold.providers.responses import NAME, read_item
from retold.providers.wire import MISSHAPEN, listed

BOOKKEEPING = frozenset(
    {"session_meta", "world_state", "retained_context", "security_risk_score"}
    | {"ghost_snapshot", "additional_tools", "configuration_update"}
    | {"compaction", "compaction_summary", "compaction_trigger", "context_compaction"}
)
"""Envelopes and items that hold no message, call or usage."""
CALLS = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call"})
OUTPUTS = frozenset(
    {"function_call_output", "custom_tool_call_output", "local_shell_call_output"}
    | {"tool_search_output"}
)
SERVER_CALLS = frozenset({"web_search_call", "image_generation_call"})
ITEMS = CALLS | OUTPUTS | SERVER_CALLS | {"message", "reasoning"}
ENDS = ("task_complete", "turn_complete", "turn_aborted")


class CodexCounts(Shape):
    input_tokens: int = 0
    cached_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    output_tokens: int = 0
    reasoning_output_tokens: int | None = None

    def usage(self, before: "CodexCounts | None" = None) -> Usage:
        before = before or CodexCounts()
        return Usage(
            self.input_tokens - before.input_tokens,
            self.output_tokens - before.output_tokens,
            (self.cached_input_tokens or 0) - (before.cached_input_tokens or 0),
            (self.cache_write_input_tokens or 0) - (before.cache_write_input_tokens or 0),
            0,
            (self.reasoning_output_tokens or 0) - (before.reasoning_output_tokens or 0),
        )


class Info(Shape):
    total_token_usage: CodexCounts
    last_token_usage: CodexCounts | None = None


class Completed(Shape):
    """What the interface was told of an item."""

    type: Any = None
    id: Any = None
    status: Any = None
    content: Any = None
    exit_code: Any = None
    kind: Any = None
    agent_thread_id: Any = None
    user_facing_hint: Any = None


class CodexPayload(Shape):
    """Any record's body. A field is typed only where every kind of record agrees on it."""

    type: str | None = None
    id: Any = None
    # Items
    role: str | None = None
    content: Any = None
    summary: Any = None
    encrypted_content: str | None = None
    name: Any = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    call_id: str | None = None
    output: Any = None
    tools: Any = None
    namespace: Any = None
    provenance: Any = msgspec.field(default=None, name="internal_chat_message_metadata_passthrough")
    author: Any = None
    recipient: Any = None
    trigger_turn: Any = None
    # Events
    message: Any = None
    turn_id: Any = None
    info: Info | None = None
    item: Completed | None = None
    error: Any = None
    codex_error_info: Any = None
    reason: Any = None
    num_turns: int | None = None
    exit_code: Any = None
    success: Any = None
    status: Any = None
    result: Any = None
    thread_name: Any = None
    thread_id: Any = None
    thread_settings: Any = None
    event_id: Any = None
    kind: Any = None
    agent_thread_id: Any = None
    new_thread_id: Any = None
    user_facing_hint: Any = None
    # Usage, compaction and settings
    response_id: str | None = None
    usage: CodexCounts | None = None
    replacement_history: list[Json] | None = None
    model: str | None = None
    effort: Any = None
    approval_policy: Any = None
    sandbox_policy: Any = None
    cwd: str | None = None


class CodexLine(CodexPayload):
    """An envelope around a payload or, in the legacy format, a bare one."""

    timestamp: Any = None
    payload: CodexPayload | None = None
    ordinal: int | None = None
    record_type: str | None = None
    metadata: Any = None


LINES = LineDecoder[CodexLine](CodexLine, claims)


def text_in(content: Any) -> str:
    texts = (part.get("text") if isinstance(part, dict) else part for part in listed(content))
    return "".join([text for text in texts if isinstance(text, str)])


_SENT = (
    *("type", "id", "role", "content", "summary", "encrypted_content", "name", "namespace"),
    *("arguments", "input", "action", "call_id", "status", "result"),
)


def blocks_of(item: CodexPayload, id: str) -> list[Block]:
    """Items are those of OpenAI's Responses API. `id` names a call that has none."""
    sent = {name: value for name in _SENT if (value := getattr(item, name)) is not None}
    return _blocks(sent | {"id": item.id or id} if item.type in SERVER_CALLS else sent)


def _blocks(item: Json) -> list[Block]:
    try:
        return read_item(item)
    except MISSHAPEN:
        return [Opaque(NAME, item)]


_FAILED = re.compile(
    r"(?:(?:Chunk ID|Wall time)\b.*\n)*(?:(?:Process exited with code|Exit code:) -?[1-9]|aborted)"
    r"|failed (?:in sandbox|to parse function arguments)|apply_patch verification failed"
    r"|Script failed|execution error:|unsupported call:|\w+ failed:"
)
_OLD_EXIT = re.compile(r'"metadata":\s*\{\s*"exit_code":\s*(-?\d+)[^{}]*\}\s*\}\s*$')
_SUCCEEDED = re.compile(
    r"(?:(?:Chunk ID|Wall time)\b.*\n)*(?:Process exited with code|Exit code:) 0\b"
    r"|Script completed|Success\. Updated the following files|Plan updated"
    r'|\{\s*"(?:agent_id|task_name|submission_id|previous_status)":|\{.*"timed_out":\s*\w+\s*\}$'
)
_DENIED = re.compile(r"(?:exec command |patch )?rejected by user")


def result_of(item: CodexPayload, told: Status | None) -> ToolResult:
    """Outputs have no flag for errors: the text may say, or an event may have `told`."""
    output = item.output if item.tools is None else {"tools": item.tools}
    if isinstance(output, dict) and "content" in output:
        told = told or _status(None, None, output.get("success"))
        output = output["content"]
    kind = item.type if item.type == "custom_tool_call_output" else "function_call_output"
    (result,) = _blocks({"type": kind, "call_id": item.call_id, "output": output})
    if not isinstance(result, ToolResult):
        result = ToolResult(item.call_id, [Opaque(NAME, output)])
    status = _status_in(result.text)
    for other in (told, "ok" if item.tools is not None else None):
        status = other if other and outranks(other, status) else status
    return replace(result, status=status)


def outranks(told: Status, known: Status) -> bool:
    """Whether an event says more than is known. Any sign of failure stands."""
    order = ("unknown", "ok", "error", "denied")
    return order.index(told) > order.index(known)


def _status_in(text: str) -> Status:
    if _DENIED.match(text):
        return "denied"
    if _FAILED.match(text):
        return "error"
    if code := _OLD_EXIT.search(text[-200:]):
        return "ok" if code[1] == "0" else "error"
    return "ok" if _SUCCEEDED.match(text) else "unknown"


def status_told(event: CodexPayload) -> tuple[str, Status] | None:
    """A call, and how an event says that it went."""
    if event.item:
        call, status = event.item.id, _status(event.item.status, event.item.exit_code, None)
    else:
        success = event.success
        match event.result:
            case {"Err": _} | {"Ok": {"isError": True}}:
                success = False
            case {"Ok": _}:
                success = True
        call, status = event.call_id, _status(event.status, event.exit_code, success)
    return (call, status) if status and isinstance(call, str) else None


def _status(word: Any, exit_code: Any, success: Any) -> Status | None:
    if word == "declined":
        return "denied"
    if word == "failed" or exit_code or success is False:
        return "error"
    return "ok" if word == "completed" or exit_code == 0 or success else None


def spawned(event: CodexPayload) -> tuple[str, str] | None:
    """The call and the thread, if this event says that the one started the other."""
    if event.item and event.item.kind == "started":
        call, thread = event.item.id, event.item.agent_thread_id
    elif event.kind == "started":
        call, thread = event.event_id, event.agent_thread_id
    else:
        call, thread = event.call_id, event.new_thread_id
    return (call, thread) if isinstance(call, str) and isinstance(thread, str) else None


def review_step(event: CodexPayload) -> Literal["entered", "exited"] | None:
    kind = event.item.type if event.item else event.type
    if kind in ("EnteredReviewMode", "entered_review_mode"):
        return "entered"
    return "exited" if kind in ("ExitedReviewMode", "exited_review_mode") else None


def as_mail(item: CodexPayload, text: str) -> CodexPayload | None:
    """Early messages between agents were JSON in the text of an assistant's message."""
    if item.role != "assistant" or not text.startswith('{"author":"/'):
        return None
    try:
        return msgspec.json.decode(text, type=CodexPayload)
    except (ValueError, RecursionError):
        return None


_CIPHER = re.compile(r"[\w+/=-]{40,}", re.ASCII)


def mail_of(item: CodexPayload) -> list[Block]:
    """A message between agents. Only OpenAI's own service encrypts what is sent as encrypted."""
    sealed = [{"type": "encrypted_content", "encrypted_content": item.encrypted_content}]
    parts = listed(item.content or []) + (sealed if item.encrypted_content else [])
    blocks = _blocks({"type": "message", "role": "user", "content": parts})
    for at, block in enumerate(blocks):
        match block:
            case Opaque(data={"encrypted_content": str(text)}) if not _CIPHER.fullmatch(text):
                blocks[at] = Text(text)
    return blocks


CONTEXT = re.compile(
    r"\s*(?:# (?:Context from my IDE|Files mentioned|Selected text|In app browser)|<[\w-]+context>)"
    r".*\n## My request(?: for Codex)?:\s*|</?image\b[^<>]*>\s*$",
    re.DOTALL,
)
"""What an editor puts before a prompt, and the tags around a picture."""
TASK_HEADING = re.compile(r"Message Type: \w+\nTask name: .*\nSender: .*\nPayload:\n")
_NEVER_TYPED = ("<user_shell_command>", "<subagent_notification>", "<user_action>")
_INJECTED = re.compile(
    r"\s*(?:<(skill|[^\W_]+_\w+)(?:\s[^<>]*)?>.*</\1>\s*$|<environment_context>|<user_instructions>"
    r"|# AGENTS\.md instructions"
    r"|Warning: (?:apply_patch was requested|The maximum number of unified))",
    re.DOTALL,
)


def is_injected(item: CodexPayload) -> bool:
    """Whether Codex wrote this message in the person's name."""
    if text_in(item.content).lstrip().startswith(_NEVER_TYPED):
        return True
    match item.provenance:
        case {"content_item_kinds": [_, *_] as kinds}:
            return not any(str(kind).startswith("user.") for kind in kinds)
    return all(_INJECTED.match(text_in(part)) for part in listed(item.content))


def shown_in(event: CodexPayload) -> tuple[str, str] | None:
    """The role and text of the message that an event shows."""
    if event.type in ("user_message", "agent_message") and isinstance(event.message, str):
        return "user" if event.type == "user_message" else "assistant", event.message
    if event.type == "item_completed" and event.item:
        role = {"UserMessage": "user", "AgentMessage": "assistant"}.get(str(event.item.type))
        return (role, text_in(event.item.content)) if role else None
    return None


class Bill(NamedTuple):
    usage: Usage
    response_id: str | None = None
    model: str | None = None


class Replies:
    """Codex logs items and token counts apart. This puts them together as responses.

    A count may come before its items (0.47), after them, or after their tools' outputs.
    """

    def __init__(self) -> None:
        self.legacy = False
        self.continues = False
        """The running total starts at that of another thread, which may not have been read."""
        self.early: tuple[str, Bill] | None = None
        """A count whose items have not come."""
        self._open: str | None = None
        self._answered = False
        """A tool's output has come since the open response's last item."""
        self._unbilled: str | None = None
        self._total: CodexCounts | None = None
        self._recorded: set[str | None] = set()
        self._by_record = False
        self._last: tuple[str, Usage] | None = None

    def add(self, id: str, blocks: list[Block]) -> e.Responded:
        """More of the open response, or the start of the next."""
        # Old versions wrote each call with its output, so a call can follow its sibling's.
        sibling = (self.legacy or not self._unbilled) and ToolCall in map(type, blocks)
        goes_on = self._open and not self.early and (sibling or not self._answered)
        self._answered = False
        if self._open and goes_on:
            return e.Responded(self._open, blocks)
        if self.early:
            (self._open, bill), self.early, self._unbilled = self.early, None, None
            return e.Responded(self._open, blocks, bill.model, bill.response_id, bill.usage)
        self._open = self._unbilled = id
        return e.Responded(id, blocks)

    def answer(self) -> None:
        self._answered = True

    def close(self) -> None:
        """The next item belongs to another response."""
        self._open = None

    def settle(self) -> Iterator[e.Responded]:
        """Nothing that follows is about what came before. A count with no items was a summary's."""
        self._open = self._unbilled = None
        yield from self._aside()

    def start_again(self) -> None:
        """The running total goes back to an earlier one."""
        self._total, self.continues = None, True

    def begin_turn(self) -> None:
        # A resumed file may go on in a version that writes no usage records.
        self._by_record = False

    def record(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        if bill.response_id and bill.response_id in self._recorded:
            return
        self._recorded.add(bill.response_id)
        last, first = self._last, not self._by_record
        self._by_record, self._last = True, None
        if not (first and last and last[1] == bill.usage and not self._unbilled):
            yield from self._bill(id, bill)
        elif self.early:
            self.early = (last[0], bill)
        else:
            yield e.Responded(last[0], response_id=bill.response_id)

    def count(self, info: Info, model: str | None) -> Bill | None:
        """What a running total adds. It is often repeated, and a record says the same better."""
        before, self._total = self._total, info.total_token_usage
        if self._total == before or self._by_record:
            return None
        repeated = not self._unbilled and info.last_token_usage != self._total
        if before is None and self.continues and repeated:
            return None
        usage = (
            info.last_token_usage.usage() if info.last_token_usage else self._total.usage(before)
        )
        if usage.input_tokens < 0:
            usage = self._total.usage()
        return Bill(usage, None, model) if usage.input_tokens or usage.output_tokens else None

    def counted(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        self._last = (self._unbilled or id, bill.usage)
        yield from self._bill(id, bill)

    def _bill(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        if self._unbilled:
            yield e.Responded(self._unbilled, [], bill.model, bill.response_id, bill.usage)
            self._open = self._unbilled = None
        else:
            yield from self._aside()
            self.early = (id, bill)

    def _aside(self) -> Iterator[e.Responded]:
        if self.early:
            (id, bill), self.early = self.early, None
            yield e.Responded(id, [], bill.model, bill.response_id, bill.usage, aside=True)


class _Likeness(NamedTuple):
    """What a message is known by when a compaction keeps it."""

    role: str
    text: str
    media: int
    """A hash of all that is not text."""


class CodexTurns:
    """One of Codex's threads as events. The reader adds their times and whose they are."""

    def __init__(self, config: Config, is_subagent: bool) -> None:
        self.replies = Replies()
        self.inherited = False
        self.said = False
        self.in_review = False
        self._config, self._is_subagent = config, is_subagent
        self._convo: dict[str, _Likeness | None] = {}
        """The ids now in the context, each with its likeness if it is not the model's."""
        self._tier: str | None = None
        self._next_tier: str | None = None
        self._wakes = True
        """Whether the next message from another agent asks for a turn."""
        self._reviewed = False
        """The next reply is a review's findings, which no request of this thread's made."""
        self._stop_cause: str | None = None
        self._prompts: set[str] = set()
        self._unanswered: str | None = None
        self._in_turn = self._at_work = self._failed = False
        self._shown: list[tuple[str, str, str]] = []
        """The id, role and text of messages that events showed, whose items may yet come."""
        self._unmatched: list[tuple[bool, str, str]] = []
        """The messages of this turn that came as an item (True) or as an event, but not both."""
        self._told: dict[str | None, Status] = {}
        self._returned: dict[str | None, Status] = {}
        self._latest: e.Responded | None = None

    def item(
        self, item: CodexPayload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        if item.type in OUTPUTS:
            yield from self._flush()
            result = result_of(item, self._told.pop(item.call_id, None))
            self._returned[result.call], self._convo[id] = result.status, None
            self.replies.answer()
            yield e.Returned(id, result, self._standing)
        elif item.type != "message":
            if item.type != "reasoning" or self._prompt_waits:
                yield from self._flush()
            yield self._respond(id, blocks_of(item, id))
        else:
            yield from self._message(item, id, next_shown)

    def event(self, event: CodexPayload, id: str) -> Iterator[e.Event]:
        kind = event.type
        if kind == "token_count":
            if event.info and (bill := self.replies.count(event.info, self._config.model)):
                yield from self._flush() if self.replies.early or self._prompt_waits else ()
                yield from self.replies.counted(id, self._on_terms(bill))
        elif step := review_step(event):
            yield from self._review(step == "entered", event, id)
        elif self.in_review and kind not in ENDS:
            return  # The reviewer's own events are passed on to its parent.
        elif kind == "thread_settings_applied" and isinstance(event.thread_settings, dict):
            tier = unless_standard(event.thread_settings.get("service_tier"))
            self._next_tier = "priority" if tier == "fast" else tier
        elif shown := shown_in(event):
            self._show(id, *shown)
        elif kind in ("task_started", "turn_started"):
            yield from self.settle()
            self.replies.begin_turn()
            self._in_turn, self._at_work, self._failed = True, False, False
            self._reviewed = False
        elif kind in ENDS:
            yield from self._end(event, id)
        elif kind == "error":
            yield from self._fail(id, event.message, event.codex_error_info)
        elif kind == "thread_rolled_back":
            yield from self._roll_back(event.num_turns or 0)
        elif told := status_told(event):
            call, status = told
            if call not in self._returned:
                self._told[call] = status
            elif outranks(status, self._returned[call]):
                self._returned[call] = status
                yield e.ResultAmended(call, status)

    def usage(self, record: CodexPayload, id: str) -> Iterator[e.Event]:
        if record.usage:
            bill = Bill(
                record.usage.usage(), record.response_id, record.model or self._config.model
            )
            yield from self.replies.record(id, self._on_terms(bill))

    def announce(self, metadata: CodexPayload) -> None:
        self._wakes = metadata.trigger_turn is not False

    def mail(self, item: CodexPayload, id: str) -> Iterator[e.Event]:
        """Another agent's message. One from above that starts a subagent's turn is its task."""
        wakes, self._wakes = self._wakes and item.trigger_turn is not False, True
        named = isinstance(item.author, str) and isinstance(item.recipient, str)
        from_above = not named or item.recipient.startswith(f"{item.author}/")
        blocks = mail_of(item)
        yield from self._flush()
        if self._is_subagent and from_above and wakes and not (self._in_turn and self._at_work):
            yield from self._prompt(id, blocks, TASK_HEADING)
        else:
            self.replies.close()
            yield self._say(id, blocks, "user", "harness")

    def context(self, turn: CodexPayload) -> Iterator[e.Event]:
        self.replies.close()
        config = replace(
            self._config,
            model=turn.model or self._config.model,
            effort=turn.effort if isinstance(turn.effort, str) else None,
            permission_mode=turn.approval_policy if isinstance(turn.approval_policy, str) else None,
            workspace=turn.cwd or self._config.workspace,
            settings={"sandbox_policy": turn.sandbox_policy} if turn.sandbox_policy else {},
        )
        if config != self._config:
            self._config = config
            yield e.Configured(config, self._unanswered)

    def compacted(self, record: CodexPayload, id: str) -> Iterator[e.Event]:
        summary = record.message if isinstance(record.message, str) else ""
        latest = self._latest
        yield from self.settle()
        if latest and (text := text_of(latest.content)) and f"\n{summary}".endswith(f"\n{text}"):
            # The reply to the request for a summary, which some versions log as an answer.
            yield e.Responded(latest.id, standing="withdrawn")
        items = record.replacement_history
        if items is None:
            items = [{"type": "message", "role": "user", "content": summary}]
        kept = list(map(_replacement, items))
        old, self._convo = self._convo, {}
        inserts = []
        for at, ((role, blocks), known) in enumerate(zip(kept, _originals(kept, old), strict=True)):
            name = known or f"{id}.{at}"
            if known:
                inserts.append(e.Insert(at, known))
            elif self.inherited:
                # A rewrite's own messages would count as this session's.
                yield self._say(name, blocks, role, "harness")
                inserts.append(e.Insert(at, name))
            else:
                is_summary = at == len(kept) - 1 or (summary and text_of(blocks) == summary)
                origin: e.Origin = "summary" if is_summary else "harness"
                inserts.append(e.Insert(at, name, blocks, role, origin))
            self._convo[name] = _likeness(role, blocks)
        if old or not self.inherited:
            yield e.Rewritten("summarising", back_to="", insert=inserts)

    @property
    def last_message(self) -> str:
        return next(reversed(self._convo), "")

    def revert(self, last: str | None) -> Iterator[e.Event]:
        """Go on in a new file, from just after this message if that is known."""
        yield from self.settle()
        self.replies.start_again()
        self._in_turn = self._at_work = self.in_review = False
        if last is None or last == self.last_message:
            return
        if last in self._convo or not last:
            while self.last_message != last:
                self._convo.popitem()
        else:
            self._convo = {last: None}
        yield e.Rewritten("truncating", back_to=last)

    def settle(self) -> Iterator[e.Event]:
        yield from self._flush()
        yield from self.replies.settle()
        self._unmatched, self._latest = [], None

    def inherit(self, inherited: bool) -> None:
        self.inherited, self._in_turn, self._at_work = inherited, False, False

    @property
    def _standing(self) -> e.Standing:
        return "inherited" if self.inherited else "current"

    @property
    def _prompt_waits(self) -> bool:
        return any(role == "user" for _, role, _ in self._shown)

    def _message(
        self, item: CodexPayload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        role, text, blocks = item.role, text_in(item.content), blocks_of(item, id)
        if mail := as_mail(item, text):
            yield from self.mail(mail, id)
            return
        if role == "assistant" and self._reviewed:
            self._reviewed = False
            if not self._claim(role, text):
                self._unmatched.append((True, role, text))
            yield self._say(id, blocks, "assistant", "model")
            return
        typed = role == "user" and (not is_injected(item) or next_shown == (role, text))
        if not typed and role != "assistant":
            self.replies.close()
            yield self._say(id, blocks, "user" if role == "user" else "system", "harness")
            return
        role = "user" if typed else "assistant"
        claimed = self._claim(role, text)
        if not claimed and self._matches(False, role, text):
            return
        if typed or not claimed or self._prompt_waits:
            yield from self._flush()
        if not claimed:
            self._unmatched.append((True, role, text))
        yield from self._prompt(id, blocks) if typed else [self._respond(id, blocks)]

    def _respond(self, id: str, blocks: list[Block]) -> e.Responded:
        self._latest = response = self.replies.add(id, blocks)
        self._begin_work()
        self._unanswered, self.said = None, True
        if blocks:
            self._convo[response.id] = None
        return response

    def _prompt(
        self, id: str, blocks: list[Block], context: re.Pattern[str] = CONTEXT
    ) -> Iterator[e.Event]:
        yield from self.replies.settle()
        steering = self._in_turn and self._at_work
        self._prompts.add(id)
        self._at_work, self._latest, self._reviewed = steering, None, False
        self._begin_work()
        self._unanswered = None if steering else id
        typed, added = split_context(blocks, context)
        said = self._say(id, blocks, "user", "person")
        if not (added and text_of(typed)):
            yield replace(said, steering=steering)
            return
        yield replace(said, content=typed, steering=steering)
        yield self._say(f"{id}.context", added, "user", "harness")

    def _begin_work(self) -> None:
        """New settings hold from the next turn on."""
        if not self._at_work:
            self._tier = self._next_tier
        self._at_work = True

    def _on_terms(self, bill: Bill) -> Bill:
        """With what its price depends on, which the counts themselves do not say."""
        tier = self._tier if self._at_work else self._next_tier
        host = None if self._config.provider == "openai" else self._config.provider
        if tier is None and host is None:
            return bill
        return bill._replace(usage=replace(bill.usage, tier=tier, host=host))

    def _review(self, entered: bool, event: CodexPayload, id: str) -> Iterator[e.Event]:
        """A review is a run, whose work is all a subagent's."""
        self.in_review, self._reviewed = entered, not entered
        if entered:
            yield from self.settle()
            hint = (event.item or event).user_facing_hint
            self._at_work = False
            yield from self._prompt(id, [Text(hint if isinstance(hint, str) else "/review")])

    def _say(self, id: str, blocks: list[Block], role: e.Role, origin: e.Origin) -> e.Said:
        self._convo[id], self.said = _likeness(role, blocks), True
        return e.Said(id, blocks, role, origin, self._standing)

    def _show(self, id: str, role: str, text: str) -> None:
        # Copied history has events for messages that the copy leaves out of the context.
        if text and not self.inherited and not self._matches(True, role, text):
            self._shown.append((id, role, text))

    def _claim(self, role: str, text: str) -> bool:
        """Take the waiting event of this item, if there is one. It may lack the item's markup."""
        for shown in self._shown:
            if shown[1] == role and shown[2][:20].strip() in text:
                self._shown.remove(shown)
                return True
        return False

    def _matches(self, as_item: bool, role: str, text: str) -> bool:
        for one in self._unmatched[-8:]:
            if one[:2] == (as_item, role) and (text in one[2] if as_item else one[2] in text):
                self._unmatched.remove(one)
                return True
        return False

    def _flush(self) -> Iterator[e.Event]:
        """No item came for these events, so they are the messages."""
        shown, self._shown = self._shown, []
        for id, role, text in shown:
            self._unmatched.append((False, role, text))
            if role == "user":
                yield from self._prompt(id, [Text(text)])
            else:
                yield self._respond(id, [Text(text)])

    def _end(self, event: CodexPayload, id: str) -> Iterator[e.Event]:
        yield from self.settle()
        match event.error:
            case {"message": message} | str(message) if not self._failed:
                yield from self._fail(id, message, event.error)
        if self._at_work and not self.inherited:
            yield (
                _aborted(event.reason)
                if event.type == "turn_aborted"
                else e.RunEnded(stop_cause=self._stop_cause)
            )
        self._in_turn = self._at_work = self.in_review = False
        self._stop_cause = None

    def _fail(self, id: str, message: Any, details: Any) -> Iterator[e.Event]:
        if self._at_work or self._shown:
            yield from self.settle()
            self._failed, self._stop_cause = True, stop_cause(str(message), details)
            yield failed(id, str(message), details or "")

    def _roll_back(self, turns: int) -> Iterator[e.Event]:
        yield from self.settle()
        ids = list(self._convo)
        starts = [at for at, id in enumerate(ids) if id in self._prompts]
        if turns > 0 and starts:
            dropped = ids[starts[-min(turns, len(starts))] :]
            for id in dropped:
                del self._convo[id]
            yield e.Rewritten("truncating", drop=dropped)


def _aborted(reason: Any) -> e.RunEnded:
    if reason in (None, "interrupted", "replaced"):
        return e.RunEnded("stopped", stop_cause="interrupted")
    return e.RunEnded("interrupted", f"Codex ended the turn: {reason}")


def _likeness(role: str, blocks: list[Block]) -> _Likeness:
    others = [
        (block.data, block.uri) if type(block) is Media else repr(block.data)
        for block in blocks
        if isinstance(block, Media | Opaque)
    ]
    return _Likeness(role, text_of(blocks), hash(tuple(others)) if others else 0)


def _originals(
    kept: list[tuple[e.Role, list[Block]]], convo: dict[str, _Likeness | None]
) -> list[str | None]:
    """For each message that a compaction keeps, the latest one in the convo that it copies."""
    earlier: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for id, like in reversed(convo.items()):
        if like:
            earlier.setdefault(like[:2], []).append((id, like.media))
    found: list[str | None] = []
    for role, blocks in reversed(kept):
        like = _likeness(role, blocks)
        alike = earlier.get(like[:2], [])
        # Some compactions keep a message's text without its pictures.
        same = [one for one in alike if one[1] == like.media] or ([] if like.media else alike)
        found.append(same[0][0] if same else None)
        if same:
            alike.remove(same[0])
    return found[::-1]


def _replacement(item: Json) -> tuple[e.Role, list[Block]]:
    """A summary that the provider made is encrypted, and is kept as it is."""
    role = item.get("role", "user")
    sent = {key: value for key, value in item.items() if not key.startswith("internal_")}
    return role if role in ("user", "assistant") else "system", _blocks(sent)


_KNOWN = ENVELOPES | ITEMS
_CWD = re.compile(r"<cwd>(.+?)</cwd>")
_AGENT = re.compile(r'\{\s*"agent_id":\s*"([\w-]+)"')
_TASK_NAME = re.compile(r'"task_name":\s*"(?:[^"]*/)?([^"]*)"')
_MAY_HAVE_STARTED = re.compile(r"\s*\{|.*\baborted\b", re.DOTALL)
_PAUSE = timedelta(milliseconds=100)


@dataclass
class _Rollout:
    """How far one file has been read."""

    source: Source
    opening: Opening
    name: str
    end: int | None = None
    """If set, only the records before this ordinal are read, as inherited."""
    waiting: tuple[int, bytes, CodexLine | Misfit | e.Problem | None] | None = None
    """The latest record. It is read once the next is known, which may say who wrote it."""
    id: str = ""
    number: int = 0
    time: datetime | None = None
    expected: int | None = None
    # Of a copy of the parent's records:
    inside: bool = False
    over: bool = False
    by_id: bool = False
    earlier: datetime | None = None

    def is_copied(self, line: CodexLine, ordinal: int) -> bool:
        """A fork or subagent may open with its parent's records."""
        own, body, time = self.opening, line.payload or line, self.time
        if own.subagent_history_start_ordinal is not None:
            return ordinal < own.subagent_history_start_ordinal
        if self.over:
            return False
        if not self.inside:
            self.inside = line.type == "session_meta" and body.id != own.id
            self.over = not self.inside and line.type not in ("session_meta", None)
        elif (
            body.type == "task_started" and layout.created(body.turn_id) and layout.created(own.id)
        ):
            self.by_id, self.over = True, body.turn_id > own.id
        elif not self.by_id and time and self.earlier:
            # Where ids hold no order, all that marks the copy is that it was written at once.
            self.over = time - self.earlier > _PAUSE
        self.earlier = time or self.earlier
        return self.inside and not self.over


class CodexReader(Resumable):
    def __init__(self, source: Source, parent: e.Parent | None, visited: set[str]) -> None:
        """With a parent, the file is read as that session's subagent."""
        self.source, self.visited = source, visited
        opening = layout.opening_in(source.path)
        self.paths = layout.rollouts(source.path)
        self.first = next(path for path in self.paths if self._is_inside(path))
        if self.first != source.path:
            opening = layout.opening_in(self.first) or opening
        self.can_go_on = opening is not None and len(self.paths) == 1
        self.opening = opening = opening or Opening(source.stem)
        self.subagent = opening.id if parent else None
        self.title = None if parent else layout.title(opening.id, source.path)
        self.meta = replace(_meta(opening, parent), title=self.title)
        self.turns = CodexTurns(_config(opening), bool(parent or opening.spawned_by))
        self.turns.replies.continues = bool(opening.history_base or opening.forked_from_id)
        self.children: dict[str, Path] | None = None
        """The subagents' files that have not been read. Looked for once there is a first."""
        self.spawns: dict[str | None, str | None] = {}
        """The calls whose subagents have not been read, each with the name of its task."""
        self.review_unread = self.lost_one = False
        self.rollouts: set[str] = set()
        self.marks: list[tuple[int, str]] = []
        """For a thread with reverts: each record's ordinal, and the last message before it."""
        self.file: _Rollout | None = None
        self.events: list[e.Event] = []
        visited.add(opening.id)

    def __iter__(self) -> Iterator[e.Event]:
        file = self.file
        self.events += self._take(file, self.source.appended(LINES)) if file else self._begin()
        ender = twin(self)
        ender.turns, ender.file = twin(self.turns), twin(self.file)
        ender.turns.replies = twin(self.turns.replies)
        return iter(split_resumed([*self.events, *ender._ending()]))

    def _begin(self) -> Iterator[e.Event]:
        yield e.header(self.meta, self.subagent)
        for path in self.paths:
            yield from self._close()
            if self._is_inside(path):
                yield from self._rollout(path)
            else:
                yield from self._stamped(refused_link(self.source, path, placed=False))

    def _ending(self) -> Iterator[e.Event]:
        yield from self._close()
        for id in list(self.children or ()):
            yield from self._subagent(id, None)
        if not self.turns.said:
            yield no_messages(self.source, self.subagent)

    def _is_inside(self, path: Path) -> bool:
        return path == self.source.path or layout.is_inside(path, self.source.path)

    def _rollout(self, path: Path) -> Iterator[e.Event]:
        """One of the thread's own files. Each after the first takes back some turns."""
        source = self.source if path == self.source.path else Source(path)
        opening = self.opening if path == self.first else layout.opening_in(path) or self.opening
        base, id = opening.history_base, layout.rollout_id(path, self.opening.id)
        earlier = base.thread_id if base else opening.id
        name = id if self.rollouts else "line"
        if self.rollouts and (base is None or earlier in self.rollouts):
            yield from self._revert(base.end_ordinal_exclusive if base else 0)
        elif self.rollouts or id != opening.id or (base and earlier == opening.id):
            yield from self._stamped(self.turns.revert(None))
            message = f"the log of its turns before a revert, {earlier}, is missing"
            yield self.source.missing(message, self.subagent, lost=True)
        else:
            yield from self._base(opening, {id})
        self.rollouts.add(id)
        yield from self._open(_Rollout(source, opening, name))
        if source is not self.source:
            self.source.live = source.live

    def _revert(self, end: int) -> Iterator[e.Event]:
        last = next((id for ordinal, id in self.marks if ordinal >= end), None)
        self.marks = [mark for mark in self.marks if mark[0] < end]
        yield from self._stamped(self.turns.revert(last))

    def _base(self, opening: Opening, forks: set[str]) -> Iterator[e.Event]:
        """The history that a fork refers to, in its parent's file."""
        if (base := opening.history_base) is None:
            return
        id = base.thread_id
        path = None if id in forks else layout.file_of(id, self.source.path)
        self.rollouts.add(id)
        if path and (parent := layout.opening_in(path)):
            yield from self._base(parent, forks | {id})
            yield from self._open(_Rollout(Source(path), parent, id, base.end_ordinal_exclusive))
            yield from self._close()
        else:
            yield self.source.missing(
                f"it continues {id}, whose log is not beside it", self.subagent
            )
            yield e.Tainted(UNKNOWN, subagent=self.subagent)

    def _open(self, file: _Rollout) -> Iterator[e.Event]:
        self.file = file
        return self._take(file, file.source.appended(LINES))

    def _close(self) -> Iterator[e.Event]:
        if file := self.file:
            self.file = None
            yield from self._take(file, [(0, b"", None)])
            yield from self._stamped(chain(self.turns.settle(), self._unanswered()), file.time)

    def _take(
        self,
        file: _Rollout,
        found: Iterable[tuple[int, bytes, CodexLine | Misfit | e.Problem | None]],
    ) -> Iterator[e.Event]:
        turns, source, reverted = self.turns, file.source, len(self.paths) > 1
        for following in found:
            (number, text, line), file.waiting = file.waiting or (0, b"", None), following
            if not isinstance(line, CodexLine):
                if line is not None:
                    yield from self._stamped([misfit(line, source, number, _KNOWN, _KNOWN)])
                file.expected = None
                continue
            ordinal = number - 1 if line.ordinal is None else line.ordinal
            if file.end is not None and ordinal >= file.end:
                file.waiting = None
                break
            time = file.time = moment(line.timestamp)
            inherited = file.is_copied(line, ordinal) or file.end is not None
            if file.expected is not None and ordinal > file.expected and not inherited:
                message = "the record before this one is not in the file"
                yield source.missing(message, self.subagent, lost=True, line=number)
            file.expected = None if line.ordinal is None or inherited else ordinal + 1
            if inherited != turns.inherited:
                yield from self._stamped(turns.settle(), time)
                turns.inherit(inherited)
            if reverted:
                self.marks.append((ordinal, turns.last_message))
            # Records that were rescued from one line share its number.
            file.id = f"{file.name}-{number}" if number != file.number else f"{file.id}+"
            file.number = number
            made = self._record(line, file.id, following[2])
            if made is None:
                bare = turns.replies.legacy and not line.payload
                made = [
                    unknown(
                        whole_record(text), source, number, bare or line.type == "response_item"
                    )
                ]
            yield from self._stamped(made, time)

    def _record(self, line: CodexLine, id: str, following: object) -> Iterable[e.Event] | None:
        """None for a record that is not understood."""
        turns, body = self.turns, line.payload or line
        if line.type == "event_msg":
            return self._event(body, id)
        if body.type in ITEMS:
            if isinstance(line.metadata, dict) and line.metadata.get("compaction_output"):
                return ()
            turns.replies.legacy = line.payload is None
            after = (
                following.payload if type(following) is CodexLine and body.role == "user" else None
            )
            return self._item(body, id, shown_in(after) if after else None)
        if line.type == "token_usage_record":
            return turns.usage(body, id)
        if line.type == "turn_context":
            return turns.context(body)
        if line.type == "compacted":
            return turns.compacted(body, id)
        if body.type == "agent_message" or line.type == "inter_agent_communication":
            return turns.mail(body, id)
        if line.type == "inter_agent_communication_metadata":
            turns.announce(body)
        elif line.record_type:
            turns.replies.close()
        elif BOOKKEEPING.isdisjoint((body.type, line.type)) and (
            line.type or line.id != self.meta.id
        ):
            return None
        return ()

    def _event(self, event: CodexPayload, id: str) -> Iterator[e.Event]:
        turns = self.turns
        if turns.inherited:
            yield from turns.event(event, id)
            return
        if event.type == "thread_name_updated" and event.thread_name and not self.title:
            self.meta = replace(self.meta, title=str(event.thread_name))
            yield e.header(self.meta)
        if self.spawns and (started := spawned(event)) and started[0] in self.spawns:
            yield from self._spawned(*started)
        elif self.spawns and event.type in ("task_started", *ENDS):
            yield from self._unanswered()
        was_in_review = turns.in_review
        if (
            self.review_unread
            and isinstance(event.thread_id, str)
            and event.thread_id != self.meta.id
        ):
            self.review_unread = False
            yield from self._subagent(event.thread_id, None)
        elif self.review_unread and (review_step(event) or event.type in ENDS):
            yield from self._unanswered()
        yield from turns.event(event, id)
        if turns.in_review and not was_in_review:
            self.review_unread = True

    def _item(
        self, item: CodexPayload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        if item.name == "spawn_agent" and not self.turns.inherited:
            named = _TASK_NAME.search(str(item.arguments))
            self.spawns[item.call_id] = named[1] if named else None
        elif item.name in RESUMING and self.lost_one:
            message = f"call {item.call_id} may give work to a subagent whose log is missing"
            yield self.source.missing(message, self.subagent, lost=True)
        elif item.type in OUTPUTS and item.call_id in self.spawns:
            output = text_in(item.output)
            if _MAY_HAVE_STARTED.match(output):
                agent = _AGENT.match(output)
                yield from self._spawned(item.call_id, agent[1] if agent else None)
            else:
                del self.spawns[item.call_id]
                item = replace(item, output={"content": item.output, "success": False})
        elif self.spawns and item.role == "user" and not is_injected(item):
            yield from self._unanswered()
        for event in self.turns.item(item, id, next_shown):
            # The legacy format names its folder nowhere else.
            injected = event.content if type(event) is e.Said and event.origin == "harness" else ()
            if self.meta.workspace is None and (cwd := _CWD.search(text_of(injected))):
                self.meta = replace(self.meta, workspace=cwd[1])
                yield e.header(self.meta)
            yield event

    def _unanswered(self) -> Iterator[e.Event]:
        """Before a run ends, the subagents that it started and that no record has named."""
        for call in list(self.spawns):
            yield from self._spawned(call, None)
        if self.review_unread:
            self.review_unread = False
            yield from self._likely("review", None, None)

    def _spawned(self, call: str | None, id: str | None) -> Iterator[e.Event]:
        task = self.spawns.pop(call)
        # One that has been read was taken for another call's, whose own is then still unread.
        if id is None or id in self.visited:
            return self._likely("thread_spawn", task, call)
        return self._subagent(id, call)

    def _likely(self, role: str, task: str | None, call: str | None) -> Iterator[e.Event]:
        """The earliest unread subagent that fits."""
        for id, path in sorted(self._children().items(), key=lambda child: child[1].name):
            child = layout.opening_in(path)
            if child and child.role == role and (not task or child.task_name in (None, task)):
                yield from self._subagent(id, call)
                return
        self.lost_one = True
        what = f"the subagent that call {call} started" if call else "a review"
        yield self.source.missing(f"no log was found of {what}", self.subagent, lost=True)

    def _children(self) -> dict[str, Path]:
        if self.children is None:
            own = filter(self._is_inside, self.paths)
            self.children = {id: file for path in own for id, file in layout.children(path).items()}
        return self.children

    def _subagent(self, id: str, call: str | None) -> Iterator[e.Event]:
        path = self._children().pop(id, None)
        if id in self.visited:
            return

        def read(source: Source) -> Iterator[e.Event]:
            child = CodexReader(source, e.Parent(self.meta.id, call), self.visited)
            return chain(child._begin(), child._ending())

        if not (yield from subagent_events(id, path, read, self.source, self.subagent)):
            self.lost_one = True

    def _stamped(self, made: Iterable[e.Event], time: datetime | None = None) -> Iterator[e.Event]:
        inherited = self.turns.inherited
        return stamped(map(_as_inherited, made) if inherited else made, self.subagent, time)


def _as_inherited(event: e.Event) -> e.Event:
    is_own = type(event) is e.Responded and event.subagent is None and not event.standing
    return replace(event, standing="inherited") if is_own else event


def _meta(opening: Opening, parent: e.Parent | None) -> e.Meta:
    if parent is None and (origin := opening.spawned_by or opening.forked_from_id):
        parent = e.Parent(origin, fork=not opening.spawned_by)
    branch = opening.git.get("branch") if isinstance(opening.git, dict) else None
    return e.Meta(
        opening.id,
        "codex",
        opening.cli_version,
        created_at=moment(opening.timestamp),
        workspace=opening.cwd,
        provider=opening.model_provider or "openai",
        parent=parent,
        extra={"git_branch": branch} if branch else None,
    )


def _config(opening: Opening) -> Config:
    prompt = text_in(opening.base_instructions) or None
    provider = opening.model_provider or "openai"
    return Config(None, provider, prompt, workspace=opening.cwd, agent_version=opening.cli_version)
