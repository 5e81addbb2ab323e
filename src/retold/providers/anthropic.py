"""Anthropic Messages: its request bodies read and written, and its responses as events."""

from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.anthropic_usage import AnthropicUsage, as_refused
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
from retold.model.usage import Usage
from retold.model.value import Json, Shape, loads
from retold.providers import wire
from retold.providers.decoder import Decoder, as_charged
from retold.providers.failures import Failure
from retold.providers.wire import RequestBody, kept, listed, object_at, own, rest, string

NAME = "anthropic"
MAX_TOKENS = 4096
"""The API insists on a limit."""

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_RESENT = (
    *("redacted_thinking", "compaction", "fallback"),
    *("image", "document", "search_result", "container_upload"),
)


def read(body: Json, path: str) -> RequestBody:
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
    return RequestBody(config, wire.messages_of(turns), body.get("stream") is True)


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


_TEXT, _THINKING = Text(""), Reasoning("", provider=NAME)
_NO_CALLS = ("redacted_thinking", "compaction", "fallback", "container_upload", "mcp_tool_listing")


class AnthropicDelta(Shape):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Json | None = None
    content: str | None = None
    encrypted_content: str | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None


class AnthropicChunk(Shape):
    """An event, or a whole message."""

    type: str = "message"
    index: int = 0
    delta: AnthropicDelta | None = None
    content_block: Json | None = None
    incomplete: bool | None = None
    message: "AnthropicChunk | str | None" = None
    id: str | None = None
    model: str | None = None
    content: list[Any] | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    usage: Json | None = None
    error: Any = None


class AnthropicDecoder(Decoder):
    parse = msgspec.json.Decoder(AnthropicChunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._id: str | None = None
        self._model: str | None = None
        self._counts: Json = {}
        self._stop: str | None = None
        self._stop_details: Json = {}
        self._refusals: dict[str, str | None] = {}
        """The category in which each model declined, before another took over."""

    def take(self, chunk: AnthropicChunk) -> None:
        kind, delta = chunk.type, chunk.delta
        if kind == "content_block_delta" and delta:
            if delta.text:
                self.write(chunk.index, delta.text, _TEXT)
            else:
                self._change(chunk.index, delta)
        elif kind == "content_block_start":
            self._begin(chunk.index, chunk.content_block)
        elif kind == "content_block_stop":
            self._end_block(chunk.index, bool(chunk.incomplete))
        elif kind == "message_start" and isinstance(chunk.message, AnthropicChunk):
            self._open(chunk.message)
            self.note(usage=self._usage(lower_bound=True))
        elif kind == "message_delta":
            self._counts |= rest(chunk.usage or {})
            self._stopped(delta or AnthropicDelta())
        elif kind == "message_stop":
            self._finish()
        elif kind == "error" or chunk.error:
            self.fail_with(chunk.error or chunk.message)
        elif kind == "message" and chunk.content is not None:
            self._open(chunk)
            self._stopped(chunk)
            self._finish()
        elif kind != "ping":
            self.unknown(f"Anthropic's event {kind!r}", self.may_be_call(kind))

    def _open(self, message: AnthropicChunk) -> None:
        self._id, self._model, self._stop = message.id, message.model, message.stop_reason
        self._counts = rest(message.usage or {})
        self.note(model=message.model, response_id=message.id)
        for index, block in enumerate(message.content or ()):
            self.add(self._block(block), index)

    def _begin(self, key: int, given: Any) -> None:
        if type(block := self._block(given)) is ToolCall:
            self.begin_call(block, key)
        else:
            self.add(block, key)

    def _block(self, given: Any) -> Block:
        block, kind = read_block(given), isinstance(given, dict) and given.get("type")
        if kind == "fallback":
            self._model = string(given["to"]["model"])
            self.note(model=self._model)
            if "trigger" in given:
                self._refusals[given["from"]["model"]] = object_at(given, "trigger").get("category")
        elif type(block) is Opaque and kind not in _NO_CALLS:
            self.unknown(f"Anthropic's block {kind!r}", lost=True)
        return block

    def _change(self, key: int, delta: AnthropicDelta) -> None:
        if delta.partial_json is not None:
            self.pieces[self.places[key]].append(delta.partial_json)
        elif delta.thinking:
            self.write(key, delta.thinking, _THINKING)
        elif delta.signature:
            self.amend(key, signature=delta.signature)
        elif delta.citation:
            self.cite(key, [read_citation(delta.citation)])
        elif delta.type == "compaction_delta":
            block: Any = self.blocks[self.places[key]]
            new = {"content": delta.content, "encrypted_content": delta.encrypted_content}
            self.amend(key, block=Opaque(NAME, block.data | rest(new)))
        elif delta.type not in ("text_delta", "thinking_delta", "signature_delta"):
            in_call = key in self.places and type(self.blocks[self.places[key]]) is ToolCall
            self.unknown(
                f"Anthropic's delta {delta.type!r}", in_call or self.may_be_call(delta.type)
            )

    def _end_block(self, key: int, incomplete: bool) -> None:
        if (index := self.places.get(key)) is None:
            return
        if incomplete:
            self.forget_call(index)
            began, text = msgspec.to_builtins(self.blocks[index]), "".join(self.pieces[index])
            self.amend(key, block=Opaque("withdrawn", began | {"text": text}))
        self.end_call(index)

    def _stopped(self, told: AnthropicDelta | AnthropicChunk) -> None:
        self._stop = told.stop_reason or self._stop
        if told.stop_details:
            self._stop_details = told.stop_details
            extra = {NAME: {"stop_details": told.stop_details}}
            self.out.append(e.Responded(self.attempt, stop=self._stop, extra=extra))

    def _finish(self) -> None:
        self.finish(self._stop, self._usage())
        if self._stop == "schema_enforcement_failed":
            self.fail(Failure("the response does not fit its schema", "subject", False))

    def wind_up(self) -> None:
        self.note(usage=self._usage(lower_bound=self._stop is None))
        counts = msgspec.convert(self._counts, AnthropicUsage, strict=False)
        for turn in counts.extra_turns(self.attempt, self._model, self._id, self._refusals):
            usage = turn.usage and replace(self.on_its_terms(turn.usage), speed=turn.usage.speed)
            self.out.append(replace(turn, usage=usage))

    def _usage(self, lower_bound: bool = False) -> Usage | None:
        if not self._counts:
            return None
        counts = msgspec.convert(self._counts, AnthropicUsage, strict=False)
        self.tier, self.speed = counts.service_tier or self.tier, counts.speed or self.speed
        usage = counts.usage(None, lower_bound, self._id)
        if self._stop == "refusal" and "category" in self._stop_details:
            usage = as_refused(usage, self._stop_details["category"])
        return as_charged(usage, self._counts)
