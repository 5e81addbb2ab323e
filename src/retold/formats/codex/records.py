"""The shape of Codex CLI's lines, and its items as blocks."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.formats.source import LineDecoder, whole_record
from retold.model.blocks import Block, Opaque, Status, ToolResult
from retold.model.usage import Usage
from retold.model.value import Json
from retold.providers.responses.request import NAME, read_item
from retold.providers.wire import MISSHAPEN, listed

ENVELOPES = frozenset(
    {"session_meta", "response_item", "event_msg", "turn_context", "compacted"}
    | {"token_usage_record", "world_state"}
)
CALLS = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call"})
OUTPUTS = frozenset(
    {"function_call_output", "custom_tool_call_output", "local_shell_call_output"}
    | {"tool_search_output"}
)
SERVER_CALLS = frozenset({"web_search_call", "image_generation_call"})
ITEMS = CALLS | OUTPUTS | SERVER_CALLS | {"message", "reasoning"}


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
    history_base: Base | None = None
    subagent_history_start_ordinal: int | None = None

    @property
    def spawned_by(self) -> str | None:
        match self.source:
            case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
                return parent
        return self.parent_thread_id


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
_OLD_FAILED = re.compile(r'"metadata":\s*\{\s*"exit_code":\s*-?[1-9][^{}]*\}\s*\}\s*$')
_DENIED = re.compile(r"(?:exec command |patch )?rejected by user")


def result_of(item: Payload, told: Status | None) -> ToolResult:
    """Outputs have no flag for errors: the text says it, or an event has `told` of it."""
    output = item.output if item.tools is None else {"tools": item.tools}
    if isinstance(output, dict) and "content" in output:
        told = told or ("error" if output.get("success") is False else None)
        output = output["content"]
    kind = item.type if item.type == "custom_tool_call_output" else "function_call_output"
    (result,) = read({"type": kind, "call_id": item.call_id, "output": output})
    if not isinstance(result, ToolResult):
        result = ToolResult(item.call_id, [Opaque(NAME, output)])
    text = result.text
    status: Status = "ok"
    if _DENIED.match(text):
        status = "denied"
    elif _FAILED.match(text) or _OLD_FAILED.search(text[-200:]):
        status = "error"
    return replace(result, status=told or status)


def failure_told(event: Payload) -> tuple[str, Status] | None:
    """The call that an event says did not go well."""
    call, status = event.call_id, event.status
    if event.item:
        call, status = event.item.id, event.item.status
    if not isinstance(call, str):
        return None
    if status == "declined":
        return call, "denied"
    match event.result:
        case {"Err": _} | {"Ok": {"isError": True}}:
            return call, "error"
    return (
        (call, "error") if status == "failed" or event.exit_code or event.success is False else None
    )


_INJECTED = re.compile(
    r"\s*(?:<(skill|[^\W_]+_\w+)(?:\s[^<>]*)?>.*</\1>\s*$|<environment_context>|<user_instructions>"
    r"|# AGENTS\.md instructions"
    r"|Warning: (?:apply_patch was requested|The maximum number of unified))",
    re.DOTALL,
)


def is_injected(item: Payload) -> bool:
    """Whether Codex wrote this message in the person's name."""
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
