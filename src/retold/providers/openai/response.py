"""Chat Completions responses, streamed or whole, to events. Only the first choice is read."""

from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Media, Opaque, Reasoning, Text, ToolCall
from retold.model.taint import Taint
from retold.model.usage import Modality, Usage
from retold.model.value import Json
from retold.providers.billing import as_charged
from retold.providers.decoder import Decoder, Shape
from retold.providers.openai.request import NAME, REFUSAL, read_call, read_citation, read_part
from retold.providers.wire import as_text, as_value, count, object_at, rest, string

_TEXT, _REFUSAL, _REASONING = Text(""), Text("", extra=REFUSAL), Reasoning("", provider=NAME)
_CUSTOM = {NAME: {"type": "custom"}}
_CACHE_READS = ("prompt_cache_hit_tokens", "cached_tokens")


class Change(Shape):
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
    delta: Change | None = None
    message: Change | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    error: Any = None


class Chunk(Shape):
    id: str | None = None
    model: str | None = None
    type: Any = None
    choices: list[Choice] | None = None
    usage: Json | None = None
    x_groq: Json | None = None
    service_tier: Any = None
    error: Any = None


class ChatDecoder(Decoder):
    parse = msgspec.json.Decoder(Chunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._named = self._searched = self._refused = False
        self._details: list[Json] = []

    def take(self, chunk: Chunk) -> None:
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
                other = choice.delta or choice.message or Change()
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

    def _change(self, change: Change, whole: bool) -> None:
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
