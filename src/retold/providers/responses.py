"""OpenAI Responses: its request bodies read and written, and its responses as events.

A response tells each item up to three times: in deltas, when it is done, and at its end. Every
later telling adds only what the earlier ones left out.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model.blocks import (
    Block,
    Citation,
    Media,
    Opaque,
    Part,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolResult,
    parse_arguments,
)
from retold.model.config import Config, ToolSpec
from retold.model.events import Role, Said
from retold.model.value import Json, Shape, json_text, loads
from retold.providers import wire
from retold.providers.decoder import Decoder
from retold.providers.openai import ROLES, instructions, read_citation, read_usage
from retold.providers.wire import RequestBody, as_text, kept, listed, own, rest, string

NAME = "responses"

# Where each tool that the provider runs puts what it found.
_OUTPUTS = {
    "mcp_call": "output",
    "file_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "result",
}


def read(body: Json, path: str) -> RequestBody:
    prompt, messages = instructions(wire.messages_of(_turns(listed(body.get("input")))))
    reasoning = body.get("reasoning") or {}
    read = ("model", "input", "instructions", "tools", "temperature", "max_output_tokens")
    config = wire.config_of(
        NAME,
        rest(body, *read) | {"reasoning": rest(reasoning, "effort")},
        map(_spec, listed(body.get("tools"))),
        model=body.get("model"),
        system_prompt="\n\n".join(filter(None, [body.get("instructions"), prompt])),
        max_tokens=body.get("max_output_tokens"),
        temperature=body.get("temperature"),
        effort=reasoning.get("effort"),
    )
    previous = string(body.get("previous_response_id"))
    return RequestBody(config, messages, body.get("stream") is True, previous)


def _spec(tool: Json) -> ToolSpec:
    if tool.get("type") == "function":
        return wire.function_spec(NAME, tool, "parameters", "type")
    kind = str(tool.get("type"))
    name = "web_search" if kind.startswith("web_search") else kind
    return wire.native_spec(NAME, tool.get("name") or tool.get("server_label") or name, tool)


def _turns(items: list[Any]) -> list[tuple[Role, list[Block]]]:
    """All the items that the model made in a row are one message."""
    turns: list[tuple[Role, list[Block]]] = []
    for given in items:
        item = {"role": "user", "content": given} if isinstance(given, str) else given
        answers = str(item.get("type")).endswith(("_output", "_response"))
        role = ROLES[item.get("role") or ("user" if answers else "assistant")]
        if role == "assistant" and turns and turns[-1][0] == role:
            turns[-1][1].extend(read_item(item))
        else:
            turns.append((role, read_item(item)))
    return turns


def read_item(item: Json) -> list[Block]:
    kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    if kind == "message":
        extra = kept(NAME, item, "type", "role", "content", "status")
        return [_part(part, extra) for part in listed(item.get("content"))]
    if kind == "reasoning":
        parts = item.get("summary") or item.get("content") or ()
        text = "\n\n".join([part["text"] for part in parts])
        extra = kept(NAME, {"id": item.get("id")})
        return [Reasoning(text, string(item.get("encrypted_content")), NAME, extra)]
    if kind.endswith("_call"):
        return [_call(kind, item)] if item.get("call_id") or kind == "function_call" else _run(item)
    if kind.endswith("_call_output"):
        return [_result(kind, item)]
    return [Opaque(NAME, item | {"type": kind})]


def _part(part: Any, extra: Json | None = None) -> Part:
    match part:
        case str(text) | {"refusal": str(text)}:
            return Text(text, extra=extra)
        case {"text": str(text)}:
            return Text(text, tuple(map(read_citation, part.get("annotations") or ())), extra)
        case {"image_url": str(url)}:
            return wire.media_at(url, "image/*", extra=kept(NAME, part, "type", "image_url"))
        case {"file_data": str(url)} | {"file_url": str(url)} if ":" in url[:8]:
            return wire.media_at(url, "application/pdf", part.get("filename"))
    return Opaque(NAME, part)


def _call(kind: str, item: Json) -> ToolCall:
    """A call that the caller is to run."""
    id, name = string(item.get("call_id")) or "", as_text(item.get("name"))
    if kind == "function_call":
        extra = kept(NAME, item, "type", "call_id", "name", "arguments", "status")
        return ToolCall(id, name, *parse_arguments(as_text(item.get("arguments"))), extra=extra)
    if kind == "custom_tool_call":
        extra = kept(NAME, {"type": "custom", "id": item.get("id")})
        return ToolCall(id, name, raw=as_text(item.get("input")), extra=extra)
    arguments = rest(item, "type", "id", "call_id", "status")
    extra = kept(NAME, {"type": kind, "id": item.get("id")})
    return ToolCall(id, kind.removesuffix("_call"), arguments, extra=extra)


def _run(item: Json) -> list[Block]:
    """A call that the provider runs, and its result if it has one yet."""
    kind, id, status = item["type"], as_text(item.get("id")), item.get("status")
    name, raw, sources = kind.removesuffix("_call"), None, []
    output, extra = item.get(_OUTPUTS.get(kind, "")), {"type": kind}
    if kind == "mcp_call":
        name, extra = as_text(item.get("name")), extra | {"server_label": item.get("server_label")}
        arguments, raw = parse_arguments(as_text(item.get("arguments")))
    elif kind == "web_search_call":
        action = item.get("action") or {}
        arguments, sources = rest(action, "sources"), listed(action.get("sources"))
    else:
        arguments = rest(item, "type", "id", "status", _OUTPUTS.get(kind, ""))
    call = ToolCall(id, name, arguments, raw, server=True, extra={NAME: extra})
    if status not in (None, "completed", "failed", "incomplete"):
        return [call]
    content: str | list[Part] = as_text(item.get("error") or output)
    if kind == "image_generation_call" and string(output):
        content = [Media(f"image/{item.get('output_format') or 'png'}", output)]
    found = tuple(Citation(url) for source in sources if (url := string(source.get("url"))))
    failed = status in ("failed", "incomplete") or item.get("error")
    result = ToolResult(id, content, "error" if failed else "ok", citations=found)
    return [call, result]


def _result(kind: str, item: Json) -> ToolResult:
    call, output = string(item.get("call_id")), item.get("output")
    if kind in ("function_call_output", "custom_tool_call_output"):
        parts = [_part(part) for part in output] if isinstance(output, list) else as_text(output)
        return ToolResult(call, parts, "unknown")
    extra = {NAME: rest(item, "call_id", "output") | {"json": not isinstance(output, str)}}
    return ToolResult(call, as_text(output), _status(kind, item), extra=extra)


def _status(kind: str, item: Json) -> Status:
    """For most kinds, `completed` says that the item is whole and not that the tool succeeded."""
    outcomes = [each.get("outcome") for each in listed(item.get("output")) if type(each) is dict]
    codes = [outcome.get("exit_code") for outcome in outcomes if type(outcome) is dict]
    # A command that timed out has no exit code.
    if item.get("status") in ("failed", "incomplete") or any(code != 0 for code in codes):
        return "error"
    patched = kind == "apply_patch_call_output" and item.get("status") == "completed"
    return "ok" if codes or patched else "unknown"


def accepts(block: Block, role: Role) -> bool:
    match block:
        case Reasoning():
            return bool(block.signature) and "id" in own(block, NAME)
        case Media():
            readable = wire.is_picture(block) or block.media_type == "application/pdf"
            return role == "user" and readable and wire.is_fetchable(block)
        case Opaque():
            return block.source == NAME and isinstance(block.data, dict)
        case ToolCall():
            return "type" in own(block, NAME)
    return True


def write(messages: list[Said]) -> list[Json]:
    items: list[Json] = []
    calls: dict[str | None, ToolCall] = {}
    for message in messages:
        if message.role == "assistant":
            calls = {block.id: block for block in message.content if type(block) is ToolCall}
            items += _answer(message.content)
            continue
        parts = []
        for block in message.content:
            if type(block) is ToolResult:
                items.append(_written_result(block, calls[block.call]))
            elif type(block) is Opaque and not block.data.get("type", "").startswith("input_"):
                items.append(block.data)
            else:
                parts.append(_written_part(block))
        if parts:
            items.append({"type": "message", "role": message.role, "content": parts})
    return items


def _answer(blocks: list[Block]) -> Iterator[Json]:
    # An item that has its id must come with the reasoning that led to it, and the other way round.
    linked = any(type(block) is Reasoning for block in blocks)
    results = {block.call: block for block in blocks if type(block) is ToolResult}
    prose: list[Text] = []
    for block in [*blocks, None]:
        if prose and not (type(block) is Text and own(block, NAME) == own(prose[0], NAME)):
            yield _written_prose(prose, linked)
            prose = []
        if type(block) is Text:
            prose.append(block)
        elif type(block) is Reasoning:
            summary = [{"type": "summary_text", "text": block.text}] if block.text else []
            item = {"type": "reasoning", "summary": summary, "encrypted_content": block.signature}
            yield item | own(block, NAME)
        elif type(block) is ToolCall and block.server:
            yield _written_run(block, results.get(block.id))
        elif type(block) is ToolCall:
            yield rest(_written_call(block), "" if linked else "id")
            if block.id in results:
                yield _written_result(results[block.id], block)
        elif type(block) is Opaque:
            yield block.data


def _written_prose(prose: list[Text], linked: bool) -> Json:
    text, mine = "".join(block.text for block in prose), own(prose[0], NAME)
    if not (linked and "id" in mine):
        return {"type": "message", "role": "assistant", "content": text} | rest(mine, "id")
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
    } | mine


def _written_call(call: ToolCall) -> Json:
    mine = own(call, NAME) | {"call_id": call.id}
    if call.raw is not None:
        return mine | {"type": "custom_tool_call", "name": call.name, "input": call.raw}
    if "type" in mine:
        return mine | {"status": "completed"} | dict(call.arguments)
    arguments = json_text(call.arguments)
    return {"type": "function_call", "name": call.name, "arguments": arguments} | mine


def _written_run(call: ToolCall, result: ToolResult | None) -> Json:
    result = result or ToolResult(call.id, status="error")
    done = result.status not in wire.FAILED
    item = own(call, NAME) | {"id": call.id, "status": "completed" if done else "failed"}
    kind, text = item["type"], result.text if done else ""
    if kind == "web_search_call":
        return item | {"action": call.arguments or {"type": "search"}}
    if kind == "mcp_call":
        return item | {"name": call.name, "arguments": as_text(call.input), "output": text}
    pictures = [part.data for part in result.content if isinstance(part, Media)]
    output = pictures[0] if pictures else loads(text) if text else None
    return item | (call.arguments or {}) | ({_OUTPUTS[kind]: output} if kind in _OUTPUTS else {})


def _written_result(result: ToolResult, call: ToolCall) -> Json:
    mine, content = own(result, NAME), result.content
    output = content if isinstance(content, str) else [_written_part(part) for part in content]
    kind = own(call, NAME).get("type", "function_call") if call.raw is None else "custom_tool_call"
    if mine.get("json"):
        output = wire.as_value(result.text or "null")
    return {"type": f"{kind}_output", "call_id": result.call, "output": output} | rest(mine, "json")


def _written_part(part: Any) -> Json:
    if not isinstance(part, Media):
        return {"type": "input_text", "text": part.text} if isinstance(part, Text) else part.data
    if wire.is_picture(part):
        image = {"type": "input_image", "image_url": wire.url_of(part), "detail": "auto"}
        return image | own(part, NAME)
    inline = {"filename": part.name or "file.pdf", "file_data": wire.url_of(part)}
    return {"type": "input_file"} | (inline if part.data else {"file_url": part.uri})


def body(config: Config, messages: list[Json], stream: bool) -> Json:
    # The messages are all here, so the provider's copy of the conversation would double them.
    settings = rest(wire.settings_of(config, NAME), "conversation", "background")
    functions, natives = wire.tools_of(config, NAME, "parameters")
    # Strict is the default here, and most schemas that were not written for it fail it.
    declared = [{"type": "function", "strict": False} | function for function in functions]
    return settings | {
        "model": config.model,
        "instructions": config.system_prompt,
        "input": messages,
        "tools": declared + natives or None,
        "max_output_tokens": config.max_tokens,
        "temperature": config.temperature,
        "reasoning": rest(wire.object_at(settings, "reasoning") | {"effort": config.effort})
        or None,
        "stream": stream or None,
    }


_TEXT, _REASONING = Text(""), Reasoning("", provider=NAME)
_PROSE = ("response.output_text.delta", "response.refusal.delta")
_THOUGHT = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ARGUMENTS = ("_arguments.delta", "custom_tool_call_input.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
# A program's calls, and a call that is approved, are items of their own.
_NO_CALLS = (
    *("compaction", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("program", "program_output", "tool_search_output", "additional_tools"),
    *("configuration_update", "reasoning_deadline", "current_time_reminder"),
    *("output_text", "refusal", "output_audio"),
)
_CHARGED_APART = ("image_generation_call", "code_interpreter_call", "file_search_call")
"""Their charges are in no count that the response gives."""


class ResponsesChunk(Shape):
    """An event, or a whole response."""

    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    content_index: int = 0
    summary_index: int = 0
    delta: Any = None
    item: Json | None = None
    annotation: Json | None = None
    response: "ResponsesChunk | None" = None
    id: str | None = None
    model: str | None = None
    status: str | None = None
    output: list[Json] | None = None
    incomplete_details: Json | None = None
    usage: Json | None = None
    service_tier: Any = None
    error: Any = None
    code: Any = None
    message: Any = None


class ResponsesDecoder(Decoder):
    parse = msgspec.json.Decoder(ResponsesChunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._keys: dict[Any, Hashable] = {}
        """Each item's key by its id, for servers that number no items."""
        self._blanks: dict[Hashable, Text] = {}
        self._told: dict[Hashable, list[str]] = {}
        self._cited: Counter[Hashable] = Counter()
        self._paragraph: dict[Hashable, int] = {}
        self._done: set[Hashable] = set()
        self._refused = False
        self._strays: dict[Hashable, str] = {}
        """The events that may be of a call, by the item that they are about."""

    def take(self, chunk: ResponsesChunk) -> None:
        kind, item = chunk.type, chunk.item_id if chunk.output_index is None else chunk.output_index
        if kind in _PROSE:
            self._refused |= kind == "response.refusal.delta"
            self._tell((item, chunk.content_index), chunk.delta, self._blanks.get(item, _TEXT))
        elif kind in _THOUGHT:
            paragraph = chunk.summary_index + chunk.content_index
            gap = "\n\n" if self._paragraph.setdefault(item, paragraph) != paragraph else ""
            self._paragraph[item] = paragraph
            self._tell((item, 0), gap + chunk.delta, _REASONING)
        elif kind.endswith(_ARGUMENTS):
            if (item, 0) in self.places:
                self.pieces[self.places[item, 0]].append("" + chunk.delta)
            else:
                self._strays[item] = kind
        elif chunk.item:
            item = _id(chunk.item) if item is None else item
            if kind == "response.output_item.added":
                self._begin(item, chunk.item)
            else:
                self._complete(item, chunk.item)
        elif chunk.annotation:
            self._cited[item, chunk.content_index] += 1
            self.cite((item, chunk.content_index), [read_citation(chunk.annotation)])
        elif chunk.response:
            self.note(model=chunk.response.model, response_id=chunk.response.id)
            if kind in _ENDS:
                self._end_with(chunk.response, kind.removeprefix("response."))
        elif chunk.output is not None:
            self.note(model=chunk.model, response_id=chunk.id)
            self._end_with(chunk, chunk.status)
        elif kind == "error" or chunk.error:
            self.fail_with(chunk.error or {"code": chunk.code, "message": chunk.message})
        elif not kind.startswith("response.") and kind != "keepalive":
            self.unknown(f"OpenAI's event {kind!r}", self.may_be_call(kind))
        elif not self._has(item) and self.may_be_call(kind):
            self._strays[item] = kind

    def wind_up(self) -> None:
        """Such events tell nothing that their item does not, if that came."""
        for item, kind in self._strays.items():
            if not self._has(item):
                self.unknown(f"OpenAI's event {kind!r}", lost=True)

    def _has(self, item: Hashable) -> bool:
        return item in self._keys or item in self._keys.values()

    def _tell(self, key: Hashable, text: str, blank: Text | Reasoning) -> None:
        if type(text) is not str:
            raise TypeError("a delta that is not text")
        if text:
            self._told.setdefault(key, []).append(text)
            self.write(key, text, blank)

    def _begin(self, key: Hashable, item: Json) -> None:
        self._keys[_id(item)] = key
        if item.get("type") == "message":
            extra = kept(NAME, item, "type", "role", "content", "status")
            self._blanks[key] = Text("", extra=extra)
        elif type(first := read_item(item)[0]) is ToolCall:
            self.begin_call(first, (key, 0))
        elif type(first) is Reasoning:
            self.add(replace(first, text="", signature=None), (key, 0))
        else:
            self._check(first)

    def _complete(self, item: Hashable, given: Json) -> None:
        if item not in self._done:
            self._done.add(item)
            self._keys[_id(given)] = item
            parts = listed(given.get("content"))
            self._refused |= any(type(part) is dict and part.get("refusal") for part in parts)
            for part, block in enumerate(read_item(given)):
                self._check(block)
                self._reconcile((item, part), block)

    def _check(self, block: Block) -> None:
        if type(block) is Opaque and (kind := block.data.get("type")) not in _NO_CALLS:
            self.unknown(f"OpenAI's item {kind!r}", lost=True)

    def _reconcile(self, key: Hashable, block: Block) -> None:
        if (index := self.places.get(key)) is None:
            self.add(block, key)
        elif type(block) is ToolCall:
            began: Any = self.blocks[index]
            self.forget_call(index)
            if (block.id or began.id, block.name, block.extra) == (
                began.id,
                began.name,
                began.extra,
            ):
                self.amend(key, arguments=block.arguments, raw=block.raw)
            else:
                self.amend(key, block=replace(block, id=block.id or began.id))
        elif type(block) is Text or type(block) is Reasoning:
            told, began = "".join(self._told.get(key, ())), self.blocks[index]
            if block.text.startswith(told):
                blank = _REASONING if type(block) is Reasoning else Text("", extra=block.extra)
                self._tell(key, block.text[len(told) :], blank)
            if block.extra and block.extra != began.extra:
                self.amend(key, extra=block.extra)
            if type(block) is Text:
                self.cite(key, block.citations[self._cited[key] :])
            elif type(block) is Reasoning and block.signature:
                self.amend(key, signature=block.signature)

    def _end_with(self, response: ResponsesChunk, status: str | None) -> None:
        output = response.output or []
        for index, item in enumerate(output):
            self._complete(self._keys.get(_id(item) or index, index), item)
        self.tier = response.service_tier or self.tier
        apart = any(item["type"] in _CHARGED_APART for item in output)
        usage = read_usage(response.usage, "input", "output") if response.usage else None
        searches = [
            item.get("action") or {} for item in output if item["type"] == "web_search_call"
        ]
        if usage and searches:
            usage = replace(usage, web_searches=sum(s.get("type") == "search" for s in searches))
        if usage and apart and usage.cost_usd is None:
            usage = replace(usage, lower_bound=True)
        if response.error or status == "failed":
            self.note(usage=usage)
            self.fail_with(response.error)
            return
        reason = string((response.incomplete_details or {}).get("reason"))
        self.finish(reason or ("refusal" if self._refused else status), usage)
        if status in ("queued", "in_progress"):
            self.lose("the response is made in the background, so its answer is not recorded")


def _id(item: Json) -> Any:
    """llama.cpp gives a call no id but its `call_id`."""
    return item.get("id") or item.get("call_id")
