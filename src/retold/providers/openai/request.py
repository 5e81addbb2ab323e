"""Chat Completions messages and request bodies, read and written."""

from itertools import takewhile
from typing import Any

from retold.model.blocks import (
    Block,
    Citation,
    Media,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    parse_arguments,
    text_of,
)
from retold.model.config import Config, ToolSpec
from retold.model.events import Role, Said
from retold.model.value import Json, json_text
from retold.providers import wire
from retold.providers.wire import Request, kept, listed, own, rest, string

NAME = "openai"
REFUSAL = {NAME: {"refusal": True}}
ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
_AUDIO = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def read(body: Json, path: str) -> Request:
    prompt, messages = instructions(wire.messages_of(map(_turn, body["messages"])))
    read = ("model", "messages", "tools", "functions", "temperature", "seed", "reasoning_effort")
    tools = [*listed(body.get("tools")), *({"function": f} for f in listed(body.get("functions")))]
    config = wire.config_of(
        NAME,
        # The older `max_tokens` stays, since many compatible servers know no other name.
        rest(body, *read, "max_completion_tokens"),
        map(_spec, tools),
        model=body.get("model"),
        system_prompt=prompt,
        max_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        temperature=body.get("temperature"),
        seed=body.get("seed"),
        effort=body.get("reasoning_effort"),
    )
    return Request(config, messages, body.get("stream") is True)


def instructions(messages: list[Said]) -> tuple[str, list[Said]]:
    """The system prompt that opens a list, and the messages after it."""
    opening = list(takewhile(lambda message: message.role == "system", messages))
    blocks = (block for message in opening for block in message.content)
    return text_of(blocks, "\n\n"), messages[len(opening) :]


def _spec(tool: Json) -> ToolSpec:
    if "function" in tool:
        return wire.function_spec(NAME, tool["function"], "parameters")
    return wire.native_spec(NAME, tool.get("custom", {}).get("name") or tool.get("type"), tool)


def _turn(message: Json) -> tuple[Role, list[Block]]:
    role, content = message["role"], message.get("content")
    if role in ("tool", "function"):
        parts = [*map(read_part, content)] if isinstance(content, list) else wire.as_text(content)
        return "user", [ToolResult(string(message.get("tool_call_id")) or None, parts, "unknown")]
    blocks: list[Block] = [read_part(part) for part in listed(content)]
    if role == "assistant":
        if thought := string(message.get("reasoning_content") or message.get("reasoning")):
            blocks.insert(0, Reasoning(thought, provider=NAME))
        if refusal := string(message.get("refusal")):
            blocks.append(Text(refusal, extra=REFUSAL))
        blocks += map(read_call, message.get("tool_calls") or ())
        if legacy := message.get("function_call"):
            blocks.append(read_call({"function": legacy}))
    return ROLES[role], blocks


def read_part(part: Any) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return Text(text)
        case {"refusal": str(text)}:
            return Text(text, extra=REFUSAL)
        case {"image_url": str(url)}:
            return wire.media_at(url, "image/*")
        case {"image_url": {"url": str(url)} as image}:
            return wire.media_at(url, "image/*", extra=kept(NAME, image, "url"))
        case {"input_audio": {"data": str(data), "format": str(kind)}}:
            return Media(f"audio/{kind}", data)
        case {"file": {"file_data": str(url)} as file} if url.startswith("data:"):
            return wire.media_at(url, "application/pdf", file.get("filename"))
    return Opaque(NAME, rest(part) if isinstance(part, dict) else part)


def read_call(given: Json) -> ToolCall:
    id = string(given.get("id")) or ""
    extra = kept(NAME, given, "id", "index", "type", "function", "custom")
    if custom := given.get("custom"):
        name, text = wire.as_text(custom.get("name")), wire.as_text(custom.get("input"))
        return ToolCall(id, name, raw=text, extra={NAME: {"type": "custom"}})
    function = given.get("function") or {}
    arguments, raw = parse_arguments(wire.as_text(function.get("arguments")))
    return ToolCall(id, wire.as_text(function.get("name")), arguments, raw, extra=extra)


def read_citation(annotation: Json) -> Citation:
    cited = annotation.get("url_citation") or annotation
    return Citation(string(cited.get("url")), string(cited.get("title")) or None)


def accepts(block: Block, role: Role) -> bool:
    match block:
        case Reasoning():
            return "reasoning_details" in own(block, NAME)
        case Media(kind, data):
            inline = bool(data) and (kind in _AUDIO or kind == "application/pdf")
            return (
                role == "user" and (inline or wire.is_picture(block)) and wire.is_fetchable(block)
            )
        case Opaque():
            return block.source == NAME and role == "user"
    return type(block) is Text


def write(messages: list[Said]) -> list[Json]:
    written: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            written.append(_answer(message.content))
        elif results := [block for block in message.content if type(block) is ToolResult]:
            written += (
                {"role": "tool", "tool_call_id": r.call, "content": r.text} for r in results
            )
        else:
            parts = [_written_part(block) for block in message.content]
            plain = len(parts) == 1 and parts[0]["type"] == "text"
            written.append({"role": message.role, "content": parts[0]["text"] if plain else parts})
    return written


def _answer(blocks: list[Block]) -> Json:
    calls = [_written_call(block) for block in blocks if type(block) is ToolCall]
    # A router's signed reasoning. The text is not kept twice, so it is put back here.
    details = [
        detail | ({"text": block.text} if "signature" in detail else {})
        for block in blocks
        if type(block) is Reasoning
        for detail in own(block, NAME)["reasoning_details"]
    ]
    optional = rest({"tool_calls": calls or None, "reasoning_details": details or None})
    return {"role": "assistant", "content": text_of(blocks) or None} | optional


def _written_call(call: ToolCall) -> Json:
    if call.raw is not None:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.raw}}
    function = {"name": call.name, "arguments": json_text(call.arguments)}
    return {"id": call.id, "type": "function", "function": function} | own(call, NAME)


def _written_part(part: Any) -> Json:
    if not isinstance(part, Media):
        return {"type": "text", "text": part.text} if isinstance(part, Text) else dict(part.data)
    if kind := _AUDIO.get(part.media_type):
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": kind}}
    if wire.is_picture(part):
        return {"type": "image_url", "image_url": {"url": wire.url_of(part)} | own(part, NAME)}
    file = {"filename": part.name or "file.pdf", "file_data": wire.url_of(part)}
    return {"type": "file", "file": file}


def opening(config: Config) -> list[Json]:
    """Here alone the system prompt is part of the list."""
    return [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []


def body(config: Config, messages: list[Json], stream: bool) -> Json:
    settings = wire.settings_of(config, NAME)
    functions, natives = wire.tools_of(config, NAME, "parameters")
    return settings | {
        "model": config.model,
        "messages": messages,
        "tools": [{"type": "function", "function": f} for f in functions] + natives or None,
        "max_tokens" if "max_tokens" in settings else "max_completion_tokens": config.max_tokens,
        "temperature": config.temperature,
        "seed": config.seed,
        "reasoning_effort": config.effort,
        "stream": stream or None,
        "stream_options": {"include_usage": True} if stream else None,
    }
