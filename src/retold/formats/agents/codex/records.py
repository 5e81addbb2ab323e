"""The shape of Codex CLI's lines, and its items as blocks."""

import re
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from retold.formats.source import LineDecoder, whole_record
from retold.model.blocks import Block, Opaque, Status, Text, ToolResult
from retold.model.usage import Usage
from retold.model.value import Json
from retold.providers.responses import NAME, read_item
from retold.providers.wire import MISSHAPEN, listed

ENVELOPES = frozenset(
    {"session_meta", "response_item", "event_msg", "turn_context", "compacted"}
    | {"token_usage_record", "world_state"}
    | {"inter_agent_communication", "inter_agent_communication_metadata"}
)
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


class Shape(msgspec.Struct, gc=False):
    pass


class Counts(Shape):
    input_tokens: int = 0
    cached_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    output_tokens: int = 0
    reasoning_output_tokens: int | None = None

    def usage(self, before: "Counts | None" = None) -> Usage:
        before = before or Counts()
        return Usage(
            self.input_tokens - before.input_tokens,
            self.output_tokens - before.output_tokens,
            (self.cached_input_tokens or 0) - (before.cached_input_tokens or 0),
            (self.cache_write_input_tokens or 0) - (before.cache_write_input_tokens or 0),
            0,
            (self.reasoning_output_tokens or 0) - (before.reasoning_output_tokens or 0),
        )


class Info(Shape):
    total_token_usage: Counts
    last_token_usage: Counts | None = None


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


class Payload(Shape):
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
    usage: Counts | None = None
    replacement_history: list[Json] | None = None
    model: str | None = None
    effort: Any = None
    approval_policy: Any = None
    sandbox_policy: Any = None
    cwd: str | None = None


class Line(Payload):
    """An envelope around a payload or, in the legacy format, a bare one."""

    timestamp: Any = None
    payload: Payload | None = None
    ordinal: int | None = None
    record_type: str | None = None
    metadata: Any = None


class Base(Shape):
    thread_id: str
    end_ordinal_exclusive: int


class Opening(Shape):
    """A file's first record, which says whose it is."""

    id: str
    timestamp: Any = None
    cwd: str | None = None
    cli_version: str | None = None
    model_provider: str | None = None
    source: Any = None
    git: Any = None
    base_instructions: Any = None
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    agent_path: str | None = None
    history_mode: Any = None
    history_base: Base | None = None
    subagent_history_start_ordinal: int | None = None

    @property
    def spawned_by(self) -> str | None:
        match self.source:
            case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
                return parent
        return self.parent_thread_id

    @property
    def task_name(self) -> str | None:
        """What the call that started it named it."""
        match self.source:
            case {"subagent": {"thread_spawn": {"agent_path": str(path)}}}:
                return path.rpartition("/")[2]
        return self.agent_path and self.agent_path.rpartition("/")[2]

    @property
    def role(self) -> str:
        """Codex starts subagents of its own, as for a `review`. A call's are `thread_spawn`."""
        match self.source:
            case {"subagent": str(role)} | {"subagent": {"other": str(role)}}:
                return role
        return "thread_spawn"


def claims(record: Json) -> bool:
    kind = record.get("type")
    if kind is None:
        return record.get("record_type") == "state" or _is_legacy_opening(record)
    return isinstance(kind, str) and kind in ENVELOPES and isinstance(record.get("payload"), dict)


def _is_legacy_opening(record: Json) -> bool:
    return {"id", "timestamp"} <= record.keys() <= {"id", "timestamp", "instructions", "git"}


LINES = LineDecoder[Line](Line, claims)


def opening_of(line: Line, text: bytes) -> Opening | None:
    if line.type != "session_meta" and (line.type or not line.id):
        return None
    record = whole_record(text)
    try:
        return msgspec.convert(record.get("payload", record), Opening)
    except msgspec.ValidationError:
        return None


def text_in(content: Any) -> str:
    texts = (part.get("text") if isinstance(part, dict) else part for part in listed(content))
    return "".join([text for text in texts if isinstance(text, str)])


_SENT = (
    *("type", "id", "role", "content", "summary", "encrypted_content", "name", "namespace"),
    *("arguments", "input", "action", "call_id", "status", "result"),
)


def blocks_of(item: Payload, id: str) -> list[Block]:
    """Items are those of OpenAI's Responses API. `id` names a call that has none."""
    sent = {name: value for name in _SENT if (value := getattr(item, name)) is not None}
    return read(sent | {"id": item.id or id} if item.type in SERVER_CALLS else sent)


def read(item: Json) -> list[Block]:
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


def result_of(item: Payload, told: Status | None) -> ToolResult:
    """Outputs have no flag for errors: the text may say, or an event may have `told`."""
    output = item.output if item.tools is None else {"tools": item.tools}
    if isinstance(output, dict) and "content" in output:
        told = told or _status(None, None, output.get("success"))
        output = output["content"]
    kind = item.type if item.type == "custom_tool_call_output" else "function_call_output"
    (result,) = read({"type": kind, "call_id": item.call_id, "output": output})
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


def status_told(event: Payload) -> tuple[str, Status] | None:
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


def spawned(event: Payload) -> tuple[str, str] | None:
    """The call and the thread, if this event says that the one started the other."""
    if event.item and event.item.kind == "started":
        call, thread = event.item.id, event.item.agent_thread_id
    elif event.kind == "started":
        call, thread = event.event_id, event.agent_thread_id
    else:
        call, thread = event.call_id, event.new_thread_id
    return (call, thread) if isinstance(call, str) and isinstance(thread, str) else None


def review_step(event: Payload) -> Literal["entered", "exited"] | None:
    kind = event.item.type if event.item else event.type
    if kind in ("EnteredReviewMode", "entered_review_mode"):
        return "entered"
    return "exited" if kind in ("ExitedReviewMode", "exited_review_mode") else None


def as_mail(item: Payload, text: str) -> Payload | None:
    """Early messages between agents were JSON in the text of an assistant's message."""
    if item.role != "assistant" or not text.startswith('{"author":"/'):
        return None
    try:
        return msgspec.json.decode(text, type=Payload)
    except (ValueError, RecursionError):
        return None


_CIPHER = re.compile(r"[\w+/=-]{40,}", re.ASCII)


def mail_of(item: Payload) -> list[Block]:
    """A message between agents. Only OpenAI's own service encrypts what is sent as encrypted."""
    sealed = [{"type": "encrypted_content", "encrypted_content": item.encrypted_content}]
    parts = listed(item.content or []) + (sealed if item.encrypted_content else [])
    blocks = read({"type": "message", "role": "user", "content": parts})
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


def is_injected(item: Payload) -> bool:
    """Whether Codex wrote this message in the person's name."""
    if text_in(item.content).lstrip().startswith(_NEVER_TYPED):
        return True
    match item.provenance:
        case {"content_item_kinds": [_, *_] as kinds}:
            return not any(str(kind).startswith("user.") for kind in kinds)
    return all(_INJECTED.match(text_in(part)) for part in listed(item.content))


def shown(event: Payload) -> tuple[str, str] | None:
    """The role and text of the message that an event shows."""
    if event.type in ("user_message", "agent_message") and isinstance(event.message, str):
        return "user" if event.type == "user_message" else "assistant", event.message
    if event.type == "item_completed" and event.item:
        role = {"UserMessage": "user", "AgentMessage": "assistant"}.get(str(event.item.type))
        return (role, text_in(event.item.content)) if role else None
    return None
