"""The shape of Gemini CLI's records, and its parts as blocks."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.formats.source import LineDecoder
from retold.model.blocks import Block, Media, Opaque, Reasoning, Status, Text, ToolCall, ToolResult
from retold.model.history import cause_of
from retold.model.usage import Usage
from retold.providers.gemini import NAME, read_part
from retold.providers.wire import MISSHAPEN, listed

KINDS = ("user", "gemini", "info", "error", "warning")
_HEAD = {"sessionId", "startTime", "lastUpdated", "kind", "summary", "messages"}
_DENIED = re.compile(r"User (?:denied|did not allow)|denied by policy", re.IGNORECASE)
_SHELL = "run_shell_command"
_KILLED = re.compile(r"(?:<untrusted_context>\s*)?Command was (?:automatically )?cancelled")
_TRAILER = re.compile(
    r"(?:^|\n)(?:Exit Code: -?[1-9]\d*|Signal: (?!\(none\)|0\b)\w+)"
    r"(?:\n(?:Signal|Error|Background PIDs|Process Group PGID): .*)*"
    r"\s*(?:</untrusted_context>\s*)?$"
)
"""The last lines of a failed command's result, which is logged as a success."""
_NOTICES = {
    "truncated due to token limits": "MAX_TOKENS",
    "due to safety reasons": "SAFETY",
    "due to recitation policy": "RECITATION",
    "due to forbidden terms": "BLOCKLIST",
    "due to prohibited content": "PROHIBITED_CONTENT",
    "due to sensitive personally identifiable": "SPII",
    "due to image safety": "IMAGE_SAFETY",
    "due to prohibited image content": "IMAGE_PROHIBITED_CONTENT",
    "due to malformed function call": "MALFORMED_FUNCTION_CALL",
    "due to unexpected tool call": "UNEXPECTED_TOOL_CALL",
}
_LIMITS = {
    "reached the maximum number of turns": "max_turns",
    "A potential loop was detected": "loop",
    "might exceed the remaining context window": "context_window",
}


class Shape(msgspec.Struct, gc=False, rename="camel"):
    pass


class Tokens(Shape):
    input: int | None = None
    output: int | None = None
    cached: int | None = None
    thoughts: int | None = None
    tool: int | None = None

    def usage(self) -> Usage:
        return Usage(
            (self.input or 0) + (self.tool or 0),
            (self.output or 0) + (self.thoughts or 0),
            self.cached or 0,
            reasoning_tokens=self.thoughts or 0,
            lower_bound=self.input is None or self.output is None,
        )


class Thought(Shape):
    subject: str | None = None
    description: str | None = None


class Call(Shape):
    id: str = ""
    name: str = ""
    args: Any = None
    status: str | None = None
    result: Any = None
    timestamp: Any = None
    agent_id: str | None = None


class Message(Shape):
    id: str = ""
    type: str | None = None
    timestamp: Any = None
    content: Any = None
    thoughts: list[Thought] | None = None
    tokens: Tokens | None = None
    model: str | None = None
    tool_calls: list[Call] | None = None

    @property
    def parts(self) -> list[Any]:
        return listed(self.content)

    @property
    def text(self) -> str:
        return "".join([block.text for block in map(_block, self.parts) if type(block) is Text])


class Head(Shape):
    session_id: str | None = None
    start_time: Any = None
    summary: str | None = None
    kind: str | None = None
    messages: list[Message] | None = None


class Patch(Message):
    """With an id, it is itself an update."""

    updates: list[Message] = []
    remove_ids: list[str] = []
    order_ids: list[str] | None = None


class Line(Message):
    """A message, the header, or an edit."""

    session_id: str | None = None
    set: Head | None = msgspec.field(default=None, name="$set")
    rewind_to: str | None = msgspec.field(default=None, name="$rewindTo")
    patch: Patch | None = msgspec.field(default=None, name="$patch")


def claims(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    if len(record) == 1:
        return not record.keys().isdisjoint(("$set", "$rewindTo", "$patch"))
    if "sessionId" in record:
        said = [m for m in listed(record.get("messages")) if isinstance(m, dict)]
        # Early Qwen Code wrote the same document, with replies under its own name.
        return all(message.get("type") != "qwen" for message in said) and (
            "projectHash" in record
            or ("startTime" in record and record.keys() <= _HEAD)
            or any(message.get("type") in KINDS for message in said)
        )
    return record.get("type") in KINDS and {"id", "timestamp", "content"} <= record.keys()


LINES = LineDecoder[Line](Line, claims)


def blocks_of(message: Message) -> list[Block]:
    """Thoughts and calls may be in `content` as well as in their own fields, which win."""
    thoughts = [
        Reasoning(f"**{t.subject}** {t.description or ''}" if t.subject else t.description or "")
        for t in message.thoughts or ()
    ]
    calls = [ToolCall(call.id, call.name, call.args or {}) for call in message.tool_calls or ()]
    ids = {call.id for call in calls}
    content = [
        block
        for block in map(_block, message.parts)
        if block
        and not (type(block) is Reasoning and thoughts)
        and not (type(block) is ToolCall and calls and (block.id in ids or not block.id))
    ]
    return [*thoughts, *content, *calls]


def results_in(parts: Any) -> list[ToolResult]:
    return [block for block in map(_block, listed(parts)) if type(block) is ToolResult]


def result_of(call: Call) -> ToolResult | None:
    """A call's record may hold the responses to all the calls of its turn."""
    if call.result is None and call.status not in ("success", "error", "cancelled"):
        return None
    results = results_in(call.result)
    own = next((r for r in results if r.call == call.id), results[0] if results else None)
    result = replace(own, call=call.id) if own else ToolResult(call.id)
    beside = [b for b in map(_block, listed(call.result)) if isinstance(b, Text | Media | Opaque)]
    if beside:
        content = [Text(result.content)] if isinstance(result.content, str) else result.content
        result = replace(result, content=[*content, *beside] if own else beside)
    return with_status(result, call.name, call.status)


def with_status(result: ToolResult, tool: str | None, logged: str | None) -> ToolResult:
    """A response itself says only if it is an error. That it went well is its call's to say."""
    if result.status in ("error", "denied"):
        return result
    status: Status = "ok" if logged == "success" else "unknown"
    if logged in ("error", "cancelled") or (tool == _SHELL and _command_failed(result.text)):
        status = "error"
    return replace(result, status=status)


def _command_failed(text: str) -> bool:
    return bool(_KILLED.match(text) or _TRAILER.search(text[-1000:]))


def stop_in(notice: str) -> tuple[str | None, str | None]:
    """Why a notice says that the run was cut short: Gemini's word for it, if any, and the cause."""
    word = next((word for words, word in _NOTICES.items() if words in notice[:200]), None)
    limit = next((cause for words, cause in _LIMITS.items() if words in notice[:200]), None)
    return word, cause_of(word) or limit


def unknown_in(blocks: list[Block]) -> list[Any]:
    """The parts of a reply that retold does not know. Any of them may be a call."""
    kept = (block.data for block in blocks if type(block) is Opaque)
    harmless = {"thought", "thoughtSignature", "text"}
    return [part for part in kept if isinstance(part, dict) and not part.keys() <= harmless]


def _block(part: Any) -> Block | None:
    try:
        block = read_part(part)
    except MISSHAPEN:
        return Opaque(NAME, part)
    if type(block) is ToolResult and block.status == "error" and _DENIED.search(block.text[:200]):
        return replace(block, status="denied")
    return None if type(block) is Text and not block.text else block
