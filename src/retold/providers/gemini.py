"""Gemini, on its own API and Vertex AI: request bodies read and written, and responses as events.

What the provider ran itself is kept as the parts that it sent, since only those can be sent back.
The calls and results that show it come beside them, and a search's after the turn's text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import (
    Block,
    Citation,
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
from retold.model.history import cause_of
from retold.model.usage import Modality, Usage
from retold.model.value import Json, Shape
from retold.providers import wire
from retold.providers.decoder import Decoder
from retold.providers.wire import RequestBody, as_text, count, kept, listed, own, rest, string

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


def read(given: Json, path: str) -> RequestBody:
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
    return RequestBody(config, messages, ":streamGenerateContent" in path)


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


_TEXT, _REASONING = Text(""), Reasoning("", provider=NAME)
_NO_CALLS = {
    *(SIGNATURE, "text", "thought", "toolResponse", "codeExecutionResult", "audioTranscription"),
    *("mediaResolution", "mediaProcessing"),
}
_MODALITIES = (("AUDIO",), ("IMAGE", "DOCUMENT"), ("VIDEO",))
_OUTCOMES: dict[str, Status] = {"OUTCOME_OK": "ok", "OUTCOME_UNSPECIFIED": "unknown"}
TIER_HEADER = "x-gemini-service-tier"
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d+)\]|\[['"](.*?)['"]\]""")


class GeminiContent(Shape):
    parts: list[Json] | None = None


class Candidate(Shape, rename="camel"):
    index: int | None = None
    content: GeminiContent | None = None
    finish_reason: str | None = None
    grounding_metadata: Json | None = None
    url_context_metadata: Json | None = None


class GeminiChunk(Shape, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: msgspec.Raw = msgspec.Raw()
    """In every chunk, though only the last counts."""
    model_version: str | None = None
    response_id: str | None = None
    prompt_feedback: Json | None = None
    error: Any = None


class GeminiDecoder(Decoder):
    parse = msgspec.json.Decoder(GeminiChunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._named = False
        self._model: str | None = None
        self.tier = (self.headers or {}).get(TIER_HEADER) or self.tier
        self._counts = msgspec.Raw()
        self._grounding: Json = {}
        self._pages: list[Json] = []
        self._queries: list[Any] | None = None
        """Of a search that has not been told yet."""
        self._searches = 0
        self._arguments: Json | None = None
        """Of a call that is still streaming."""
        self._continued: str | None = None

    def take(self, chunk: GeminiChunk) -> None:
        if not self._named:
            self._named, self._model = True, chunk.model_version
            self.note(model=chunk.model_version, response_id=chunk.response_id)
        self._counts = chunk.usage_metadata or self._counts
        if chunk.candidates is None and not chunk.error and self.may_be_call():
            self.unknown("an event without candidates", lost=True)
        for candidate in chunk.candidates or ():
            if candidate.index:
                parts = (candidate.content and candidate.content.parts) or ()
                self.unknown("a candidate after the first", any("text" not in p for p in parts))
                continue
            for part in (candidate.content and candidate.content.parts) or ():
                if len(part) == 1 and type(text := part.get("text")) is str:
                    if text:
                        self.write("text", text, _TEXT)
                else:
                    self._part(part)
            if candidate.grounding_metadata:
                self._grounding |= candidate.grounding_metadata
            if candidate.url_context_metadata:
                self._pages = listed(candidate.url_context_metadata.get("urlMetadata"))
            if candidate.finish_reason:
                self._finish(candidate.finish_reason)
        if chunk.prompt_feedback and (reason := string(chunk.prompt_feedback.get("blockReason"))):
            # `OTHER` means something else as a reason to finish.
            self._finish(reason if cause_of(reason) == "safety" else "PROMPT_BLOCKED")
        if chunk.error:
            self.fail_with(chunk.error)

    def _part(self, part: Json) -> None:
        block = read_part(part)
        if type(block) is Text or type(block) is Reasoning:
            self._prose(block, string(part.get(SIGNATURE)))
        elif (call := part.get("functionCall")) is not None:
            self._call(block, call)
        else:
            self.add(block)
            if type(block) is Opaque:
                self._server_work(block.data)

    def _prose(self, block: Text | Reasoning, signature: str | None) -> None:
        key, blank = ("text", _TEXT) if type(block) is Text else ("thought", _REASONING)
        if block.text or (signature and self.places.get(key) != len(self.blocks) - 1):
            self.write(key, block.text, blank)
        if signature:
            self.amend(key, signature=None if block.extra else signature, extra=block.extra)
            # A signature covers its own part, so what follows is another.
            del self.places[key]

    def _call(self, block: Any, call: Json) -> None:
        """Vertex AI can stream a call's arguments, one value or piece of a string at a time."""
        if type(block) is ToolCall:
            self._end_arguments()
            if not (call.get("willContinue") or call.get("partialArgs")):
                self.add(block)
                return
            self._arguments = block.arguments
            self.add(replace(block, arguments=None), "call")
        for piece in call.get("partialArgs") or ():
            path = piece["jsonPath"]
            value = next((v for k, v in piece.items() if k.endswith("Value")), "")
            value = None if "nullValue" in piece else value
            _put(self._arguments, path, value, extend=path == self._continued)
            self._continued = path if piece.get("willContinue") else None
        if not call.get("willContinue"):
            self._end_arguments()

    def _end_arguments(self) -> None:
        if self._arguments is not None:
            self.amend("call", arguments=self._arguments)
            self._arguments = self._continued = None

    def _server_work(self, part: Json) -> None:
        match part:
            case {"toolCall": {"toolType": kind} as call} if kind == SEARCH:
                queries = listed((call.get("args") or {}).get("queries"))
                self._queries = [*(self._queries or ()), *queries]
            case {"toolCall": {"toolType": str(kind)} as call}:
                if kind != "URL_CONTEXT":
                    self._began(kind.lower(), call.get("args") or {}, ("tool", call.get("id")))
            case {"toolResponse": dict(told)} if ("tool", told.get("id")) in self.places:
                response = told.get("response")
                self._ended(("tool", told.get("id")), as_text(response), status_of(response))
            case {"executableCode": dict(code)}:
                self._began("code_execution", code, "code")
            case {"codeExecutionResult": dict(ran)} if "code" in self.places:
                status = _OUTCOMES.get(ran.get("outcome") or "OUTCOME_UNSPECIFIED", "error")
                self._ended("code", as_text(ran.get("output")), status)
            case _:
                for key in sorted(part.keys() - _NO_CALLS):
                    if not key.endswith("Metadata"):
                        self.unknown(f"Gemini's part {key!r}", lost=True)

    def _began(self, name: str, arguments: Any, key: Any) -> None:
        self.add(ToolCall("", name, arguments, server=True), key)

    def _ended(
        self, key: Any, text: str = "", status: Status = "ok", found: tuple[Citation, ...] = ()
    ) -> None:
        call: Any = self.blocks[self.places[key]]
        self.add(ToolResult(call.id, text, status, citations=found))

    def _finish(self, reason: str) -> None:
        self._tell_the_rest()
        self.finish(reason, self._usage(lower_bound=False))

    def wind_up(self) -> None:
        self._tell_the_rest()
        self.note(usage=self._usage(lower_bound=not self.finished))

    def _tell_the_rest(self) -> None:
        self._end_arguments()
        grounding, queries, pages = self._grounding, self._queries, self._pages
        self._grounding, self._queries, self._pages = {}, None, []
        found = [_citation(chunk) for chunk in grounding.get("groundingChunks") or ()]
        self._cite(grounding.get("groundingSupports") or [], found)
        for page in pages:
            self._began("web_fetch", {"url": page.get("retrievedUrl")}, "page")
            fetched = str(page.get("urlRetrievalStatus")).endswith("_SUCCESS")
            self._ended("page", status="ok" if fetched else "error")
        asked = [*(queries or ()), *(grounding.get("webSearchQueries") or ())]
        if asked or queries is not None or (any(c.url for c in found) and not pages):
            asked = list(dict.fromkeys(filter(None, asked)))
            self._searches += len(asked)
            self._began("web_search", {"queries": asked}, "search")
            self._ended("search", found=tuple(found))

    def _cite(self, supports: list[Json], found: list[Citation]) -> None:
        """A support goes to the block that holds its text, which is surer than its offsets."""
        blocks = enumerate(self.blocks)
        texts = {at: "".join(self.pieces[at]) for at, block in blocks if type(block) is Text}
        cited: dict[int, dict[int, Citation]] = {}
        for support in supports if texts else ():
            quote = (support.get("segment") or {}).get("text") or ""
            at = next((at for at, text in texts.items() if quote in text), max(texts))
            numbers = support.get("groundingChunkIndices") or ()
            cited.setdefault(at, {}).update({n: found[n] for n in numbers if n < len(found)})
        for at, citations in cited.items():
            self.out.append(e.Amended(self.attempt, at, citations=tuple(citations.values())))

    def _usage(self, lower_bound: bool) -> Usage | None:
        counts: Any = msgspec.json.decode(self._counts) if self._counts else None
        if not count(counts, "promptTokenCount") and not count(counts, "candidatesTokenCount"):
            return None
        thoughts = count(counts, "thoughtsTokenCount")
        traffic = as_text(counts.get("trafficType")).replace("TRAFFIC_TYPE_UNSPECIFIED", "")
        self.tier = traffic.removeprefix("ON_DEMAND_") or counts.get("serviceTier") or self.tier
        audio, image, video = (_modality(counts, names) for names in _MODALITIES)
        # Before Gemini 3, a prompt that is grounded is billed once, whatever it searched for.
        once = re.search(r"gemini-[12]\.", self._model or self.url)
        return Usage(
            count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount"),
            count(counts, "candidatesTokenCount") + thoughts,
            count(counts, "cachedContentTokenCount"),
            reasoning_tokens=thoughts,
            web_searches=min(self._searches, 1) if once else self._searches,
            lower_bound=lower_bound,
            audio=audio,
            image=image,
            video=video,
        )


def _modality(counts: Json, names: tuple[str, ...]) -> Modality | None:
    def tokens(*sides: str) -> int:
        details = (each for side in sides for each in listed(counts.get(f"{side}TokensDetails")))
        return sum(count(each, "tokenCount") for each in details if each.get("modality") in names)

    used = Modality(tokens("prompt", "toolUsePrompt"), tokens("candidates"), tokens("cache"))
    return used if used.input_tokens or used.output_tokens else None


def _citation(chunk: Json) -> Citation:
    source = chunk.get("web") or chunk.get("retrievedContext") or chunk.get("maps") or {}
    return Citation(string(source.get("uri")), string(source.get("title")))


def _put(target: Any, path: str, value: Any, extend: bool) -> None:
    """Set the value at a JSON path such as `$.stops[0].name`."""
    steps = [int(index) if index else name or quoted for name, index, quoted in _STEP.findall(path)]
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(target, list) and step == len(target):
            target.append(None)
        found = target.get(step) if isinstance(target, dict) else target[step]
        if following is None:
            target[step] = found + value if extend else value
        elif found is None:
            target[step] = [] if isinstance(following, int) else {}
        target = target[step]
