"""Gemini's parts and request bodies, read and written."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from retold.model.blocks import (
    Block,
    Media,
    Opaque,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolResult,
    parse_arguments,
    text_of,
)
from retold.model.config import Config, ToolSpec
from retold.model.events import Role, Said
from retold.model.value import Json
from retold.providers import wire
from retold.providers.wire import Request, as_text, kept, listed, own, rest, string

NAME = "gemini"
SIGNATURE = "thoughtSignature"
SEARCH = "GOOGLE_SEARCH_WEB"

# Gemini 3 refuses a call without a signature, and documents this one for calls it did not make.
_UNSIGNED = "skip_thought_signature_validator"
# A result must be an object, so frameworks wrap plain text under one of these.
_WRAPPERS = ("output", "result", "return_value", "content", "error")
_SCHEMA = "parametersJsonSchema"


@lru_cache(maxsize=1024)
def _camel_name(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def camel(given: Any) -> Json:
    """The API takes either spelling of a key, and its SDKs send both."""
    return {_camel_name(key): value for key, value in (given or {}).items() if value is not None}


def read(given: Json, path: str) -> Request:
    body = camel(given)
    options, system = camel(body.get("generationConfig")), body.get("systemInstruction")
    parts = listed(system.get("parts") if isinstance(system, dict) else system)
    settings = rest(body, "contents", "systemInstruction", "tools")
    config = wire.config_of(
        NAME,
        settings | {"generationConfig": rest(options, "temperature", "seed", "maxOutputTokens")},
        (spec for tool in listed(body.get("tools")) for spec in _specs(camel(tool))),
        model=path.rpartition("/")[2].partition(":")[0],
        system_prompt=text_of(map(read_part, parts), "\n\n"),
        max_tokens=options.get("maxOutputTokens"),
        temperature=options.get("temperature"),
        seed=options.get("seed"),
    )
    messages = wire.messages_of(_turns(listed(body["contents"])))
    return Request(config, messages, ":streamGenerateContent" in path)


def _specs(tool: Json) -> Iterator[ToolSpec]:
    for declared in map(camel, listed(tool.get("functionDeclarations"))):
        spec = wire.function_spec(NAME, declared, _SCHEMA if _SCHEMA in declared else "parameters")
        yield spec if _SCHEMA in declared else replace(spec, parameters=_schema(spec.parameters))
    for name, value in rest(tool, "functionDeclarations").items():
        yield wire.native_spec(
            NAME, "web_search" if name == "googleSearch" else name, {name: value}
        )


def _schema(value: Any) -> Any:
    """Gemini's own schemas differ from JSON Schema in writing types in capitals."""
    if isinstance(value, dict):
        return {
            key: item.lower() if key == "type" and isinstance(item, str) else _schema(item)
            for key, item in value.items()
        }
    return [_schema(item) for item in value] if isinstance(value, list) else value


def _turns(contents: list[Json]) -> list[tuple[Role, list[Block]]]:
    """The SDK's chats keep a streamed answer as one content for each chunk."""
    turns: list[tuple[Role, list[Block]]] = []
    for content in contents:
        blocks = [read_part(part) for part in listed(content.get("parts"))]
        if content.get("role") != "model":
            turns.append(("user", blocks))
        elif turns and turns[-1][0] == "assistant":
            turns[-1][1].extend(blocks)
        else:
            turns.append(("assistant", blocks))
    return turns


def read_part(given: Any) -> Block:
    part: Json = {"text": given} if isinstance(given, str) else camel(given)
    signature = string(part.get(SIGNATURE))
    extra = {NAME: {SIGNATURE: signature}} if signature else None
    match part:
        case {"text": str(text)} if part.get("thought"):
            return Reasoning(text, signature, NAME)
        case {"text": str(text)}:
            return Text(text, extra=extra)
        case {"functionCall": {"name": str(name)} as call}:
            return ToolCall(string(call.get("id")) or "", name, call.get("args") or {}, extra=extra)
        case {"functionResponse": dict(response)}:
            return _result(response)
        case {"inlineData": dict(media)} | {"fileData": dict(media)}:
            media = camel(media)
            kind = string(media.get("mimeType")) or "application/octet-stream"
            return Media(kind, string(media.get("data")), string(media.get("fileUri")), extra=extra)
    return Opaque(NAME, part)


def _result(given: Json) -> ToolResult:
    response = given.get("response") or {}
    text, key = as_text(response), next(iter(response), None)
    if len(response) == 1 and key in _WRAPPERS:
        text = as_text(response[key])
    media = [part for part in map(read_part, listed(given.get("parts"))) if type(part) is Media]
    return ToolResult(
        string(given.get("id")) or None,
        [Text(text), *media] if media else text,
        status_of(response),
        extra=kept(NAME, {"name": given.get("name")}),
    )


def status_of(response: Any) -> Status:
    """`error` is the only sign that the API defines. The others are what frameworks write."""
    said = camel(response) if isinstance(response, dict) else {}
    code = next((said[key] for key in ("exitCode", "returncode") if key in said), None)
    signs = (
        False if said.get("error") else None,
        code == 0 if type(code) is int else None,
        said.get("success"),
        not said["isError"] if "isError" in said else None,
        {"success": True, "error": False}.get(str(said.get("status")).lower()),
    )
    if any(sign is False for sign in signs):
        return "error"
    return "ok" if any(sign is True for sign in signs) else "unknown"


def accepts(block: Block, role: Role) -> bool:
    match block:
        case Reasoning():
            return block.provider == NAME and bool(block.signature)
        case Media():
            held = (block.uri or "").startswith("gs://")
            return "*" not in block.media_type and (held or wire.is_fetchable(block))
        case Opaque():
            return block.source == NAME and isinstance(block.data, dict)
    return type(block) is Text


def write(messages: list[Said]) -> list[Json]:
    contents: list[Json] = []
    names: dict[str | None, str] = {}
    for message in messages:
        names |= {block.id: block.name for block in message.content if type(block) is ToolCall}
        role = "model" if message.role == "assistant" else "user"
        if not contents or contents[-1]["role"] != role:
            contents.append({"role": role, "parts": []})
        parts = [_written(block, names) for block in message.content]
        if calls := [part for part in parts if "functionCall" in part]:
            calls[0].setdefault(SIGNATURE, _UNSIGNED)
        contents[-1]["parts"] += parts
    return contents


def _written(block: Block, names: dict[str | None, str]) -> Json:
    match block:
        case Text():
            return {"text": block.text} | own(block, NAME)
        case Reasoning():
            return {"text": block.text, "thought": True, SIGNATURE: block.signature}
        case Media(kind, data, uri):
            media = rest({"mimeType": kind, "data": data, "fileUri": uri})
            return {"inlineData" if data else "fileData": media} | own(block, NAME)
        case ToolCall():
            call = {"name": block.name, "args": block.arguments} | _id(block.id)
            return {"functionCall": call} | own(block, NAME)
        case ToolResult():
            response = parse_arguments(block.text)[0]
            failed, says_so = block.status in wire.FAILED, status_of(response) == "error"
            if not (isinstance(response, dict) and response and failed == says_so):
                response = (
                    {"error": block.text or block.status} if failed else {"output": block.text}
                )
            answer = {"name": names[block.call], "response": response}
            return {"functionResponse": answer | _id(block.call or "")}
    return dict(block.data)


def _id(id: str) -> Json:
    return {} if id.startswith(wire.MADE_UP) else {"id": id}


def body(config: Config, messages: list[Json], stream: bool) -> Json:
    """The model, and whether to stream, are in the path."""
    settings = wire.settings_of(config, NAME)
    functions, natives = wire.tools_of(config, NAME, _SCHEMA)
    limits = {"temperature": config.temperature, "maxOutputTokens": config.max_tokens}
    options = rest(wire.object_at(settings, "generationConfig") | limits | {"seed": config.seed})
    system = config.system_prompt
    return settings | {
        "contents": messages,
        "systemInstruction": {"parts": [{"text": system}]} if system else None,
        "tools": ([{"functionDeclarations": functions}] if functions else []) + natives or None,
        "generationConfig": options or None,
    }
