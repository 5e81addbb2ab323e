"""Anthropic's responses, streamed or whole, to events."""

from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.anthropic_usage import AnthropicUsage, as_refused
from retold.model.blocks import Block, Opaque, Reasoning, Text, ToolCall
from retold.model.usage import Usage
from retold.model.value import Json
from retold.providers.anthropic.request import NAME, read_block, read_citation
from retold.providers.billing import as_charged
from retold.providers.decoder import Decoder, Shape
from retold.providers.failures import Failure
from retold.providers.wire import object_at, rest, string

_TEXT, _THINKING = Text(""), Reasoning("", provider=NAME)
_NO_CALLS = ("redacted_thinking", "compaction", "fallback", "container_upload", "mcp_tool_listing")


class Change(Shape):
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


class Chunk(Shape):
    """An event, or a whole message."""

    type: str = "message"
    index: int = 0
    delta: Change | None = None
    content_block: Json | None = None
    incomplete: bool | None = None
    message: "Chunk | str | None" = None
    id: str | None = None
    model: str | None = None
    content: list[Any] | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    usage: Json | None = None
    error: Any = None


class AnthropicDecoder(Decoder):
    parse = msgspec.json.Decoder(Chunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._id: str | None = None
        self._model: str | None = None
        self._counts: Json = {}
        self._stop: str | None = None
        self._stop_details: Json = {}
        self._refusals: dict[str, str | None] = {}
        """The category in which each model declined, before another took over."""

    def take(self, chunk: Chunk) -> None:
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
        elif kind == "message_start" and isinstance(chunk.message, Chunk):
            self._open(chunk.message)
            self.note(usage=self._usage(lower_bound=True))
        elif kind == "message_delta":
            self._counts |= rest(chunk.usage or {})
            self._stopped(delta or Change())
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

    def _open(self, message: Chunk) -> None:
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

    def _change(self, key: int, delta: Change) -> None:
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
            news = {"content": delta.content, "encrypted_content": delta.encrypted_content}
            self.amend(key, block=Opaque(NAME, block.data | rest(news)))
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

    def _stopped(self, told: Change | Chunk) -> None:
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
