"""OpenAI Chat Completions, and the servers that are compatible with it.

Its request bodies are read and written. Of a response, only the first choice is read.
"""

from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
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
from retold.model.tools import Taint
from retold.model.usage import Modality, Usage
from retold.model.value import Json, Shape, json_text
from retold.providers import wire
from retold.providers.decoder import Decoder, as_charged
from retold.providers.wire import (
    RequestBody,
    as_text,
    as_value,
    count,
    kept,
    listed,
    object_at,
    own,
    rest,
    string,
)

NAME = "openai"
REFUSAL = {NAME: {"refusal": True}}
ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
_AUDIO = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def read(body: Json, path: str) -> RequestBody:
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
    return RequestBody(config, messages, body.get("stream") is True)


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


_TEXT, _REFUSAL, _REASONING = Text(""), Text("", extra=REFUSAL), Reasoning("", provider=NAME)
_CUSTOM = {NAME: {"type": "custom"}}
_CACHE_READS = ("prompt_cache_hit_tokens", "cached_tokens")


class ChatDelta(Shape):
    """A delta, or a whole message."""

    content: str | list[Any] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None
    audio: Json | None = None
    images: list[Json] | None = None
    executed_tools: Any = None


class Choice(Shape):
    index: int | None = None
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    error: Any = None


class ChatChunk(Shape):
    id: str | None = None
    model: str | None = None
    type: Any = None
    choices: list[Choice] | None = None
    usage: Json | None = None
    x_groq: Json | None = None
    service_tier: Any = None
    error: Any = None


class ChatDecoder(Decoder):
    parse = msgspec.json.Decoder(ChatChunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._named = self._searched = self._refused = False
        self._details: list[Json] = []

    def take(self, chunk: ChatChunk) -> None:
        if not self._named:
            # Azure opens with a chunk whose id and model are empty.
            self._named = bool(chunk.id and chunk.model)
            self.note(model=chunk.model, response_id=chunk.id)
        if chunk.service_tier:
            self.tier = chunk.service_tier
        counts = chunk.usage or (chunk.x_groq and chunk.x_groq.get("usage"))
        if chunk.choices is None and not chunk.error and self.may_be_call(as_text(chunk.type)):
            self.unknown("an event without choices", lost=True)
        for choice in chunk.choices or ():
            if choice.index:
                other = choice.delta or choice.message or ChatDelta()
                self.unknown(
                    "a choice after the first", bool(other.tool_calls or other.function_call)
                )
                continue
            counts = counts or choice.usage
            if change := choice.delta:
                self._change(change, whole=False)
            elif choice.message:
                self._change(choice.message, whole=True)
                self._finish(choice.finish_reason)
            if choice.error or choice.finish_reason == "error":
                self.fail_with(choice.error or chunk.error)
            elif choice.finish_reason:
                self._finish(choice.finish_reason)
        if counts:
            self.note(usage=read_usage(counts, "prompt", "completion", not self.finished))
        if chunk.error:
            self.fail_with(chunk.error)

    def _finish(self, reason: str | None) -> None:
        """A refusal has a field of its own, and finishes like any answer."""
        self.finish("refusal" if self._refused and reason in (None, "stop") else reason)

    def _change(self, change: ChatDelta, whole: bool) -> None:
        if thought := change.reasoning_content or change.reasoning:
            self.write("reasoning", thought, _REASONING)
        if change.reasoning_details:
            self._sign(change.reasoning_details)
        if content := change.content:
            if type(content) is str:
                self.write("text", content, _TEXT)
            else:
                self._parts(content)
        if change.refusal:
            self._refuse(change.refusal)
        if change.audio or change.images:
            self._media(change.audio or {}, change.images or [])
        if change.annotations:
            self.cite("text", map(read_citation, change.annotations))
            self._taint()
        if change.tool_calls or change.function_call:
            for given in change.tool_calls or [{"function": change.function_call}]:
                if given.get("type") not in (None, "", "function", "custom", "builtin_function"):
                    self.unknown(f"a call of type {given['type']!r}", lost=True)
                if whole:
                    self.add(read_call(given))
                else:
                    self._fragment(given)
        if change.executed_tools:
            self.unknown("the list of tools that the server ran", lost=True)

    def _refuse(self, text: str) -> None:
        self._refused = True
        self.write("refusal", text, _REFUSAL)

    def _parts(self, parts: Any) -> None:
        for given in parts:
            if given.get("type") == "thinking":
                thought = "".join(piece["text"] for piece in given["thinking"])
                self.write("reasoning", thought, _REASONING)
            elif type(part := read_part(given)) is not Text:
                self.add(part)
                if type(part) is Opaque and self.may_be_call(kind := as_text(given.get("type"))):
                    self.unknown(f"a part of type {kind!r}", lost=True)
            elif part.extra == REFUSAL:
                self._refuse(part.text)
            else:
                self.write("text", part.text, _TEXT)

    def _media(self, audio: Json, images: list[Json]) -> None:
        if said := string(audio.get("transcript")):
            self.write("text", said, _TEXT)
        if data := string(audio.get("data")):
            self.add(Media("audio/*", data))
        self._parts(images)

    def _sign(self, details: list[Json]) -> None:
        if signed := [rest(d, "text") for d in details if d.get("signature") or d.get("data")]:
            self._details = [*self._details, *signed]
            if "reasoning" not in self.places:
                self.add(_REASONING, "reasoning")
            self.amend("reasoning", extra={NAME: {"reasoning_details": self._details}})

    def _taint(self) -> None:
        """A search shows here only as citations, so no result says that the web was read."""
        if not self._searched:
            self._searched = True
            self.out.append(e.Tainted(Taint(untrusted=True, inferred=True)))

    def _fragment(self, given: Json) -> None:
        key, id = ("call", given.get("index")), string(given.get("id"))
        body = given.get("function") or given.get("custom") or {}
        name, text = string(body.get("name")), as_text(body.get("arguments") or body.get("input"))
        if id and (key, id) in self.places:
            self.places[key] = self.places[key, id]
        elif key not in self.places or self._is_another(self.places[key], id, name, text):
            self.begin_call(read_call(given), key)
        index = self.places[key, id] = self.places[key]
        began: Any = self.blocks[index]
        if name and not began.name:
            self.blocks[index] = replace(began, name=name)
            self.amend(key, block=self.blocks[index])
        if text:
            self.pieces[index].append(text)

    def _is_another(self, index: int, id: str | None, name: str | None, text: str) -> bool:
        """Whether a fragment begins a call, though it has the index of one that has begun.

        Some servers send all their calls under one index, and others give each fragment a new id
        or repeat the name. So it is the arguments that tell.
        """
        began: Any = self.blocks[index]
        pieces = self.pieces[index]
        if not (name and began.name):
            return bool(id and text.strip()) and _is_whole(pieces)
        if name != began.name or began.extra == _CUSTOM:
            return bool(id) or name != began.name
        if pieces:
            return bool(id or text) and _is_whole(pieces)
        # The call before has no arguments, or else these are the first of them.
        return bool(id) and (not text or _is_whole([text]))

    def begin_call(self, call: ToolCall, key: Any) -> None:
        # Its first piece need not be JSON by itself.
        custom = call.extra == _CUSTOM
        super().begin_call(call if custom else replace(call, arguments={}, raw=None), key)


def _is_whole(pieces: list[str]) -> bool:
    closed = "".join(pieces[-2:]).rstrip().endswith("}")
    return closed and isinstance(as_value("".join(pieces)), dict)


def read_usage(counts: Json, input: str, output: str, lower_bound: bool = False) -> Usage:
    """Chat Completions and Responses differ only in what they call the two sides."""
    taken, given = count(counts, f"{input}_tokens"), count(counts, f"{output}_tokens")
    prompt, answer = (object_at(counts, f"{side}_tokens_details") for side in (input, output))
    reasoning = count(answer, "reasoning_tokens")
    # DeepSeek and Moonshot have names of their own.
    cached = max(count(prompt, "cached_tokens"), *(count(counts, key) for key in _CACHE_READS))
    # Some compatible servers leave reasoning out of the output, or out of all but the total.
    unexplained = count(counts, "total_tokens") - taken - given

    def modality(key: str) -> Modality | None:
        read, written = count(prompt, key), count(answer, key)
        # The cache is not broken down, so it is taken to hold text as far as there is any.
        from_cache = max(0, min(read, read + cached - taken))
        return Modality(read, written, from_cache) if read or written else None

    usage = Usage(
        taken,
        given + (reasoning if unexplained == reasoning else 0),
        cached,
        count(prompt, "cache_write_tokens"),
        reasoning_tokens=reasoning,
        lower_bound=lower_bound or (unexplained > 0 and unexplained != reasoning),
        audio=modality("audio_tokens"),
        image=modality("image_tokens"),
        video=modality("video_tokens"),
    )
    return as_charged(usage, counts)
