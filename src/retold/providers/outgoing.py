"""A convo as a list that a provider accepts, whatever it was recorded from, with each repair."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from retold.model.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.events import Role, Said
from retold.model.value import Json, Value, loads
from retold.providers import Provider, provider_named
from retold.providers.wire import MISSHAPEN, made_up_id, own, tool_name
from retold.session.diff import Turn
from retold.session.session import Session

INTERRUPTED = "The call was interrupted, and its result is unknown."
OPENING = "(The conversation continues.)"

_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")


class Repair(Value, frozen=True):
    index: int
    """Of the message in the convo."""
    what: str
    fault: bool = True
    """False where the convo is sound, and only holds something that this provider cannot take."""

    def __str__(self) -> str:
        return f"message {self.index}: {self.what}"


def messages_for(session: Session, provider: str) -> list[Any]:
    """The convo as `messages` for "anthropic" or "openai", as `input` for "responses", or as
    `contents` for "gemini". Only the list for "openai" holds the system prompt."""
    return outgoing(session, provider)[0]


def outgoing(session: Session, provider: str) -> tuple[list[Json], list[Repair]]:
    config = session.configs[-1] if session.configs else Config()
    written, repairs = _written(provider_named(provider), config, session.convo.messages)
    return _copy(written), repairs


def request_body(
    provider: str, config: Config, messages: Sequence[Turn], stream: bool = False
) -> Json:
    """A whole request. Settings and native tools that are another provider's are left out."""
    wire = provider_named(provider)
    body = _copy(wire.body(config, _written(wire, config, messages)[0], stream))
    return {key: value for key, value in body.items() if value is not None}


def _copy(value: object) -> Any:
    """One that the caller may change, with U+FFFD for each lone surrogate."""
    return loads(json.dumps(value))


def _written(
    provider: Provider, config: Config, messages: Sequence[Turn]
) -> tuple[list[Json], list[Repair]]:
    mending = _Mending(provider, config, messages)
    written = provider.write(list(mending.messages()))
    opening = provider.opening(config)
    if opening != written[: len(opening)]:
        written = opening + written
    return written, sorted(mending.repairs, key=lambda repair: repair.index)


BlockAt = tuple[int, int]
"""A block's message and its index there."""


class _Mending:
    def __init__(self, provider: Provider, config: Config, convo: Sequence[Turn]) -> None:
        self.provider, self.convo = provider, convo
        self.repairs: list[Repair] = []
        self.emits = {spec.name for spec in config.tool_specs if spec.emit}
        self.ids: set[str] = set()
        self.results: dict[BlockAt, list[BlockAt]] = {}
        self.callers: dict[BlockAt, BlockAt] = {}
        waiting: dict[str | None, list[BlockAt]] = {}
        for at, message in enumerate(convo):
            for index, block in enumerate(message.content):
                if type(block) is ToolCall:
                    twins = [place for place in waiting.get(block.id, ()) if place[0] == at]
                    waiting[block.id] = [*twins, (at, index)]
                    self.results[at, index] = []
                elif type(block) is ToolResult and (calls := waiting.get(block.call)):
                    call = self.callers[at, index] = calls.pop(0) if len(calls) > 1 else calls[0]
                    self.results[call].append((at, index))

    def messages(self) -> Iterator[Said]:
        """Each turn of the model is one message, followed by one with all its results."""
        opened = False
        sides = groupby(range(len(self.convo)), lambda at: self.convo[at].role == "assistant")
        for is_model, group in sides:
            turn = list(group)
            for message in self._model_turn(turn) if is_model else map(self._said, turn):
                if not message.content:
                    continue
                if is_model and not opened and self.provider.opens_with_user:
                    self._note(turn[0], "the model speaks first; a user's message was put before")
                    yield Said("", [Text(OPENING)])
                opened = True
                yield message

    def _said(self, at: int) -> Said:
        message = self.convo[at]
        blocks: list[Block] = []
        for index, block in enumerate(message.content):
            if type(block) is ToolResult:
                self._check_called(at, index, block)
            elif type(block) is ToolCall or type(block) is Reasoning:
                self._note(at, f"{_describe(block)} is not the model's; left out")
            else:
                self._keep(at, block, message.role, blocks)
        if not blocks and all(type(block) is Text for block in message.content):
            self._note(at, "it is empty; left out")
        return Said("", blocks, message.role)

    def _model_turn(self, turn: list[int]) -> list[Said]:
        blocks: list[Block] = []
        results: list[Block] = []
        media: list[Block] = []
        for at in turn:
            if not self.convo[at].content:
                self._note(at, "it is empty; left out")
            for index, block in enumerate(self.convo[at].content):
                if type(block) is ToolResult:
                    if self._check_called(at, index, block) and self._resent(
                        self.callers[at, index]
                    ):
                        blocks.append(block)
                elif type(block) is not ToolCall:
                    self._keep(at, block, "assistant", blocks)
                elif not self._ran_there((at, index)):
                    blocks.append(call := self._call(at, block))
                    results.append(self._result((at, index), call.id, turn[-1], media))
                elif self._resent((at, index)):
                    blocks.append(block)
                else:
                    self._cannot_take(at, f"the provider's own call to {block.name}")
        while blocks and type(blocks[-1]) is Reasoning:
            blocks.pop()
            self._note(turn[-1], "it ends in reasoning that led to nothing; left out")
        return [Said("", blocks, "assistant"), Said("", results), Said("", media)]

    def _block(self, place: BlockAt) -> Any:
        return self.convo[place[0]].content[place[1]]

    def _ran_there(self, call: BlockAt) -> bool:
        """Whether the provider ran the call."""
        roles = [self.convo[at].role for at, _ in self.results[call]]
        return "assistant" in roles or (self._block(call).server and not roles)

    def _resent(self, call: BlockAt) -> bool:
        """A provider takes back its own calls: the finished ones, and one that it paused at."""
        block, answers = self._block(call), self.results[call]
        later = self.convo[call[0] + 1 : call[0] + 3]
        paused = len(later) < 2 and all(type(b) is ToolResult for m in later for b in m.content)
        if attempt := getattr(self.convo[call[0]], "attempt", None):
            paused = paused and attempt.stop is not None and attempt.error is None
        whole = block.raw is None and block.arguments is not None
        blocks = [block, *map(self._block, answers)]
        return whole and (bool(answers) or paused) and self._takes(blocks, "assistant")

    def _takes(self, blocks: list[Block], role: Role) -> bool:
        """What was kept of a provider's own may be of any shape, and only writing it tells."""
        try:
            accepted = all(self.provider.accepts(block, role) for block in blocks)
            return accepted and bool(self.provider.write([Said("", blocks, role)]))
        except MISSHAPEN:
            return False

    def _call(self, at: int, call: ToolCall) -> ToolCall:
        id, name = call.id, tool_name(call.name)
        if id in self.ids or not _ID.fullmatch(id):
            id = made_up_id(id, len(self.ids))
            self._note(at, f"the call id {call.id!r} is used twice or is not allowed; now {id}")
        self.ids.add(id)
        if name != call.name:
            self._note(at, f"the tool name {call.name!r} is not allowed; now {name}")
        custom = own(call, self.provider.name).get("type") == "custom"
        if custom:
            return replace(call, id=id, name=name, raw=call.raw or "")
        arguments = call.arguments
        if call.raw is not None or not isinstance(arguments, dict):
            arguments = {} if call.input is None else {"input": call.input}
            self._note(at, f"the arguments of {name} are not a JSON object; put in one")
        extra = None if call.server else call.extra
        return ToolCall(id, name, arguments, extra=extra)

    def _result(self, call: BlockAt, id: str, turn_end: int, media: list[Block]) -> ToolResult:
        block, places = self._block(call), self.results[call]
        if not places:
            if block.name in self.emits:
                return ToolResult(id, "ok")
            self._note(call[0], f"{_describe(block)} has no result; it gets an 'interrupted' error")
            return ToolResult(id, INTERRUPTED, "error")
        at, last = places[-1][0], self._block(places[-1])
        if len(places) > 1:
            self._note(at, f"{_describe(block)} has {len(places)} results; they were joined")
        if any(self.convo[between].role == "assistant" for between in range(turn_end + 1, at)):
            self._note(at, f"the result of {_describe(block)} came late; moved up to its call")
        special = "type" in own(block, self.provider.name) and not block.server
        extra = last.extra if special and len(places) == 1 else None
        if len(places) == 1 and isinstance(last.content, str):
            return ToolResult(id, last.content, last.status, extra=extra)
        parts: list[Any] = []
        for result in map(self._block, places):
            for part in (
                [Text(result.content)] if isinstance(result.content, str) else result.content
            ):
                stays = type(part) is Text or self.provider.media_in_results
                self._keep(at, part, "user", parts if stays else media)
        return ToolResult(id, parts or "", last.status, extra=extra)

    def _keep(self, at: int, block: Block, role: Role, blocks: list[Block]) -> None:
        if type(block) is Text and not (block.text.strip() or own(block, self.provider.name)):
            # Blank blocks are refused, but the space between two pieces of prose matters.
            if blocks and type(last := blocks[-1]) is Text and role == "assistant":
                blocks[-1] = replace(last, text=last.text + block.text)
        elif type(block) is Text or self._takes([block], role):
            blocks.append(block)
        else:
            self._cannot_take(at, _describe(block))
            if type(block) is Media and role != "assistant":
                blocks.append(Text(f"[{block.name or block.uri or block.media_type}: left out]"))

    def _check_called(self, at: int, index: int, result: ToolResult) -> bool:
        if not (called := (at, index) in self.callers):
            self._note(at, f"a result ({result.call or 'no id'}) answers no call; left out")
        return called

    def _cannot_take(self, at: int, what: str) -> None:
        self.repairs.append(Repair(at, f"{self.provider.name} cannot take {what}; left out", False))

    def _note(self, at: int, what: str) -> None:
        self.repairs.append(Repair(at, what))


def _describe(block: Block) -> str:
    match block:
        case ToolCall():
            return f"the call to {block.name} ({block.id})"
        case Reasoning():
            return "another provider's reasoning" if block.signature else "unsigned reasoning"
        case Media():
            return f"this {block.media_type}"
        case Opaque():
            return f"a block of {block.source}'s own"
    return "this block"
