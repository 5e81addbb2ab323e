"""The responses of OpenAI Responses, streamed or whole, to events.

Each item is told up to three times: in deltas, when it is done, and in the final response.
Every later telling adds only what the earlier ones left out.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model.blocks import Block, Opaque, Reasoning, Text, ToolCall
from retold.model.value import Json
from retold.providers.decoder import Decoder, Shape
from retold.providers.openai.request import read_citation
from retold.providers.openai.response import read_usage
from retold.providers.responses.request import NAME, read_item
from retold.providers.wire import kept, listed, string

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


class Chunk(Shape):
    """An event, or a whole response."""

    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    content_index: int = 0
    summary_index: int = 0
    delta: Any = None
    item: Json | None = None
    annotation: Json | None = None
    response: "Chunk | None" = None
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
    parse = msgspec.json.Decoder(Chunk).decode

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

    def take(self, chunk: Chunk) -> None:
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

    def _end_with(self, response: Chunk, status: str | None) -> None:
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
