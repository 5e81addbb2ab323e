"""Chat Completions responses, streamed or whole, to events. Only the first choice is read."""

from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Media, Reasoning, Text, ToolCall
from retold.model.taint import Taint
from retold.model.usage import Usage
from retold.model.value import Json
from retold.providers.decoder import Decoder, Shape
from retold.providers.openai.request import NAME, REFUSAL, read_call, read_citation, read_part
from retold.providers.wire import as_text, count, rest, string

_TEXT, _REFUSAL, _REASONING = Text(""), Text("", extra=REFUSAL), Reasoning("", provider=NAME)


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


class Choice(Shape):
    index: int | None = None
    delta: Change | None = None
    message: Change | None = None
    finish_reason: str | None = None
    error: Any = None


class Chunk(Shape):
    id: str | None = None
    model: str | None = None
    choices: list[Choice] | None = None
    usage: Json | None = None
    error: Any = None


class ChatDecoder(Decoder):
    parse = msgspec.json.Decoder(Chunk).decode

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._named = self._searched = False
        self._details: list[Json] = []

    def take(self, chunk: Chunk) -> None:
        if not self._named:
            # Azure opens with a chunk whose id and model are empty.
            self._named = bool(chunk.id and chunk.model)
            self.note(model=chunk.model, response_id=chunk.id)
        for choice in chunk.choices or ():
            if choice.index:
                self.unknown("a choice after the first")
                continue
            if change := choice.delta:
                self._change(change, whole=False)
            elif choice.message:
                self._change(choice.message, whole=True)
                self.finish(choice.finish_reason)
            if choice.error or choice.finish_reason == "error":
                self.fail_with(choice.error or chunk.error)
            elif choice.finish_reason:
                self.finish(choice.finish_reason)
        if chunk.usage:
            self.note(usage=read_usage(chunk.usage, "prompt", "completion", not self.finished))
        if chunk.error:
            self.fail_with(chunk.error)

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
            self.write("refusal", change.refusal, _REFUSAL)
        if change.audio or change.images:
            self._media(change.audio or {}, change.images or [])
        if change.annotations:
            self.cite("text", map(read_citation, change.annotations))
            self._taint()
        if change.tool_calls or change.function_call:
            for given in change.tool_calls or [{"function": change.function_call}]:
                if whole:
                    self.add(read_call(given))
                else:
                    self._fragment(given)

    def _parts(self, parts: Any) -> None:
        for given in parts:
            if given.get("type") == "thinking":
                thought = "".join(piece["text"] for piece in given["thinking"])
                self.write("reasoning", thought, _REASONING)
            elif type(part := read_part(given)) is Text:
                self.write("text", part.text, _TEXT)
            else:
                self.add(part)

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
        key, id = ("call", given.get("index")), given.get("id")
        body = given.get("function") or given.get("custom") or {}
        index = self.places.get(key)
        began: Any = None if index is None else self.blocks[index]
        # Servers that give no ids may send whole calls, all under one index.
        again = began and not id and body.get("name") and self._is_whole(self.places[key])
        if index is None or again or (id and id != began.id):
            self.begin_call(read_call(given), key)
        elif not began.name and (name := string(body.get("name"))):
            self.blocks[index] = replace(began, name=name)
            self.amend(key, block=self.blocks[index])
        if text := as_text(body.get("arguments") or body.get("input")):
            self.pieces[self.places[key]].append(text)

    def _is_whole(self, index: int) -> bool:
        pieces = self.pieces[index]
        return len(pieces) == 1 and pieces[0].endswith("}")

    def begin_call(self, call: ToolCall, key: Any) -> None:
        # Its first piece need not be JSON by itself.
        custom = call.extra == {NAME: {"type": "custom"}}
        super().begin_call(call if custom else replace(call, arguments={}, raw=None), key)


def read_usage(counts: Json, input: str, output: str, lower_bound: bool = False) -> Usage:
    """Chat Completions and Responses differ only in what they call the two sides."""
    taken, given = count(counts, f"{input}_tokens"), count(counts, f"{output}_tokens")
    reasoning = count(counts, f"{output}_tokens_details", "reasoning_tokens")
    # Some compatible servers leave reasoning out of the output, or out of all but the total.
    unexplained = count(counts, "total_tokens") - taken - given
    cost = counts.get("cost")
    return Usage(
        taken,
        given + (reasoning if unexplained == reasoning else 0),
        count(counts, f"{input}_tokens_details", "cached_tokens"),
        count(counts, f"{input}_tokens_details", "cache_write_tokens"),
        reasoning_tokens=reasoning,
        cost_usd=float(cost) if isinstance(cost, int | float) else None,
        lower_bound=lower_bound or (unexplained > 0 and unexplained != reasoning),
    )
