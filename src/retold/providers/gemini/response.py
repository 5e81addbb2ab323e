"""Gemini's responses, streamed or whole, to events.

What the provider ran itself is kept as the parts that it sent, since only those can be sent
back. The calls and results that show it come beside them, and a search's after the turn's text.
"""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Citation, Opaque, Reasoning, Status, Text, ToolCall, ToolResult
from retold.model.stops import cause_of
from retold.model.usage import Modality, Usage
from retold.model.value import Json
from retold.providers.decoder import Decoder, Shape
from retold.providers.gemini.request import NAME, SEARCH, SIGNATURE, read_part, status_of
from retold.providers.wire import as_text, count, listed, string

_TEXT, _REASONING = Text(""), Reasoning("", provider=NAME)
_NO_CALLS = {
    *(SIGNATURE, "text", "thought", "toolResponse", "codeExecutionResult", "audioTranscription"),
    *("mediaResolution", "mediaProcessing"),
}
_MODALITIES = (("AUDIO",), ("IMAGE", "DOCUMENT"), ("VIDEO",))
_OUTCOMES: dict[str, Status] = {"OUTCOME_OK": "ok", "OUTCOME_UNSPECIFIED": "unknown"}
TIER_HEADER = "x-gemini-service-tier"
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d+)\]|\[['"](.*?)['"]\]""")


class Content(Shape):
    parts: list[Json] | None = None


class Candidate(Shape, rename="camel"):
    index: int | None = None
    content: Content | None = None
    finish_reason: str | None = None
    grounding_metadata: Json | None = None
    url_context_metadata: Json | None = None


class Chunk(Shape, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: msgspec.Raw = msgspec.Raw()
    """In every chunk, though only the last counts."""
    model_version: str | None = None
    response_id: str | None = None
    prompt_feedback: Json | None = None
    error: Any = None


class GeminiDecoder(Decoder):
    parse = msgspec.json.Decoder(Chunk).decode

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

    def take(self, chunk: Chunk) -> None:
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
