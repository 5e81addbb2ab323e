"""The shape of Claude Code's lines. Only what is named here is decoded, which keeps it fast."""

from typing import Any

import msgspec

from retold.formats.source import LineDecoder, whole_record
from retold.model.anthropic_usage import AnthropicUsage
from retold.model.blocks import Block, Media, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from retold.model.value import Json

TREE = frozenset({"user", "assistant", "system", "attachment", "progress"})
SPOKEN = ("user", "assistant")
TITLES = ("summary", "ai-title", "custom-title")
"""From the weakest to the strongest."""
BOOKKEEPING = frozenset(
    {
        *("file-history-snapshot", "queue-operation", "permission-mode", "mode", "last-prompt"),
        *("atis-latch", "agent-name", "agent-color", "agent-setting", "tag", "pr-link"),
        *("attribution-snapshot", "worktree-state", "task-summary"),
    }
)
_SYSTEM = (
    *("compact_boundary", "microcompact_boundary", "api_error", "turn_duration"),
    *("stop_hook_summary", "local_command", "informational", "bridge_status", "away_summary"),
)
_NO_CALLS = ("redacted_thinking", "compaction", "fallback", "container_upload", "image", "document")
_DENIALS = (
    "The user doesn't want to proceed with this tool use",
    "The user doesn't want to take this action",
    "Permission to use ",
    "Permission for this action has been denied",
)


class Shape(msgspec.Struct, gc=False, omit_defaults=True):
    pass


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


class Line(Shape, rename="camel"):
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


def claims(record: Json) -> bool:
    """Qwen Code's lines have the same envelope, so that alone is no mark."""
    kind, message = record.get("type"), record.get("message")
    if kind in SPOKEN:
        keys = message.keys() if isinstance(message, dict) else set()
        return bool(keys & {"content", "usage"}) and "parts" not in keys
    if kind == "system" and (record.get("subtype") not in _SYSTEM or "systemPayload" in record):
        return False
    return _is_whole(record)


def _is_whole(record: Json) -> bool:
    """Progress lines nest copies of messages, but those lack the keys asked for here."""
    kind = record.get("type")
    if not isinstance(kind, str):
        return False
    if kind in TREE:
        return "parentUuid" in record or ("sessionId" in record and "uuid" in record)
    keys = ("sessionId", "leafUuid", "messageId")
    return (kind in BOOKKEEPING or kind in TITLES) and any(key in record for key in keys)


LINES = LineDecoder[Line](Line, _is_whole)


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
