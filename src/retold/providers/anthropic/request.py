"""Anthropic's blocks and request bodies, read and written."""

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
    text_of,
)
from retold.model.config import Config, ToolSpec
from retold.model.events import Role, Said
from retold.model.value import Json, loads
from retold.providers import wire
from retold.providers.wire import Request, kept, listed, own, rest, string

NAME = "anthropic"
MAX_TOKENS = 4096
"""The API insists on a limit."""

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_RESENT = (
    *("redacted_thinking", "compaction", "fallback"),
    *("image", "document", "search_result", "container_upload"),
)


def read(body: Json, path: str) -> Request:
    output = body.get("output_config") or {}
    read = ("model", "messages", "system", "tools", "max_tokens", "temperature")
    config = wire.config_of(
        NAME,
        rest(body, *read) | {"output_config": rest(output, "effort")},
        map(_spec, listed(body.get("tools"))),
        # Vertex AI names the model in the path.
        model=body.get("model") or path.partition("/models/")[2].partition(":")[0],
        system_prompt=text_of(map(_part, listed(body.get("system"))), "\n\n"),
        max_tokens=body.get("max_tokens"),
        temperature=body.get("temperature"),
        effort=output.get("effort"),
    )
    turns = (
        (_ROLES[message["role"]], [read_block(block) for block in listed(message.get("content"))])
        for message in body["messages"]
    )
    return Request(config, wire.messages_of(turns), body.get("stream") is True)


def _spec(tool: Json) -> ToolSpec:
    if "input_schema" in tool:
        return wire.function_spec(NAME, tool, "input_schema")
    return wire.native_spec(NAME, tool.get("name") or tool.get("mcp_server_name"), tool)


def read_block(block: Any) -> Block:
    match block.get("type") if isinstance(block, dict) else None:
        case "tool_use" | "server_tool_use" | "mcp_tool_use" as kind if string(block.get("name")):
            server = kind != "tool_use"
            extra = kept(NAME, block, "id", "name", "input", "" if server else "type")
            id, arguments = string(block.get("id")) or "", block.get("input")
            return ToolCall(id, block["name"], arguments or {}, server=server, extra=extra)
        case "thinking":
            signature = string(block.get("signature")) or None
            return Reasoning(string(block.get("thinking")) or "", signature, NAME)
        case str(kind) if kind.endswith("tool_result"):
            return _result(block)
    return _part(block)


def _result(block: Json) -> ToolResult:
    call, content, kind = string(block.get("tool_use_id")), block.get("content"), block["type"]
    status: Any = "error" if block.get("is_error") else "ok"
    extra = None if kind == "tool_result" else kept(NAME, block, "tool_use_id", "content")
    if kind in ("tool_result", "mcp_tool_result"):
        parts = content if isinstance(content, str) else [_part(p) for p in listed(content)]
        return ToolResult(call, parts or "", status, extra=extra)
    if kind == "web_search_tool_result" and isinstance(content, list):
        return ToolResult(call, citations=tuple(map(read_citation, content)), extra=extra)
    if isinstance(content, dict) and ("error_code" in content or content.get("return_code")):
        status = "error"
    return ToolResult(call, wire.as_text(content), status, extra=extra)


def _part(part: Any) -> Part:
    match part:
        case str():
            return Text(part)
        case {"type": "text", "text": str(text)}:
            cited = part.get("citations")
            return Text(text, tuple(map(read_citation, cited)) if cited else ())
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return Media(kind, data, extra=kept(NAME, part, "type", "source"))
        case {"type": kind, "source": {"type": "url", "url": str(url)}}:
            kind = "image/*" if kind == "image" else "application/pdf"
            return Media(kind, uri=url, extra=kept(NAME, part, "type", "source"))
    return Opaque(NAME, rest(part) if isinstance(part, dict) else part)


def read_citation(given: Json) -> Citation:
    title = string(given.get("title") or given.get("document_title"))
    extra = {key: value for key, value in given.items() if key not in ("url", "title")}
    return Citation(string(given.get("url")), title, {NAME: extra})


def accepts(block: Block, role: Role) -> bool:
    match block:
        case Reasoning():
            return block.provider == NAME and bool(block.signature)
        case Media():
            readable = wire.is_picture(block) or block.media_type == "application/pdf"
            return role != "assistant" and readable and wire.is_fetchable(block)
        case Opaque(source, data):
            return source == NAME and isinstance(data, dict) and data.get("type") in _RESENT
        case ToolCall() | ToolResult():
            return "type" in own(block, NAME)
    return True


def write(messages: list[Said]) -> list[Json]:
    written: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not written or written[-1]["role"] != role:
            written.append({"role": role, "content": []})
        written[-1]["content"] += map(_written, message.content)
    # It would be continued, which the API refuses to do after white space.
    if written and written[-1]["role"] == "assistant":
        last = written[-1]["content"][-1]
        if last["type"] == "text":
            last["text"] = last["text"].rstrip()
    return written


def _written(block: Block) -> Json:
    match block:
        case Text():
            cited = [_citation(c) for c in block.citations if "cited_text" in own(c, NAME)]
            return rest({"type": "text", "text": block.text, "citations": cited or None})
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": block.signature}
        case Media():
            inline = {"type": "base64", "media_type": block.media_type, "data": block.data}
            source = inline if block.data else {"type": "url", "url": block.uri}
            kind = "image" if wire.is_picture(block) else "document"
            return {"type": kind, "source": source} | own(block, NAME)
        case ToolCall():
            call = {"type": "tool_use", "id": block.id, "name": block.name}
            return call | {"input": block.arguments} | own(block, NAME)
        case ToolResult():
            return _written_result(block)
    return dict(block.data)


def _written_result(result: ToolResult) -> Json:
    written: Json = {"type": "tool_result", "tool_use_id": result.call} | own(result, NAME)
    content = result.content
    if written["type"] not in ("tool_result", "mcp_tool_result"):
        found = loads(result.text) if content else [_citation(c) for c in result.citations]
        return written | {"content": found}
    written["content"] = content if isinstance(content, str) else list(map(_written, content))
    if result.status in wire.FAILED:
        # An error may not be empty.
        written |= {"content": written["content"] or result.status, "is_error": True}
    return written


def _citation(citation: Citation) -> Json:
    page = {"url": citation.url, "title": citation.title} if citation.url else {}
    return own(citation, NAME) | page


def body(config: Config, messages: list[Json], stream: bool) -> Json:
    settings = wire.settings_of(config, NAME)
    functions, natives = wire.tools_of(config, NAME, "input_schema")
    output = rest(wire.object_at(settings, "output_config") | {"effort": config.effort})
    return settings | {
        "model": config.model,
        "max_tokens": config.max_tokens or MAX_TOKENS,
        "system": config.system_prompt,
        "messages": messages,
        "tools": functions + natives or None,
        "temperature": config.temperature,
        "output_config": output or None,
        "stream": stream or None,
    }
