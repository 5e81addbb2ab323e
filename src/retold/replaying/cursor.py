"""Comparing the calls of a replay with the recorded ones. All tools share one place in them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from retold.model.blocks import ToolCall
from retold.model.history import Call
from retold.model.value import Json, Value
from retold.providers.wire import tool_name
from retold.replaying.script import RecordedTurn


def arguments_of(call: ToolCall) -> Json:
    """As an object, which is how a call with free-form input is sent to any provider."""
    given = call.input
    return given if isinstance(given, dict) else {} if given is None else {"input": given}


def same_arguments(one: Any, other: Any) -> bool:
    """As JSON values, without the space at the ends of strings."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_arguments(one[k], other[k]) for k in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_arguments, one, other))
    if isinstance(one, str) and isinstance(other, str):
        return one.strip() == other.strip()
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def same_tool(one: ToolCall, other: ToolCall) -> bool:
    """A name that a provider does not allow was sent as the nearest that it does."""
    return tool_name(one.name) == tool_name(other.name)


def same_call(one: ToolCall, other: ToolCall) -> bool:
    return same_tool(one, other) and same_arguments(arguments_of(one), arguments_of(other))


DivergenceKind = Literal["tool", "arguments", "extra", "missing"]


class Move(Value, frozen=True):
    """What a model did at one point: a call, or else what it said."""

    tool: str | None = None
    arguments: Json | None = None
    text: str | None = None


class Divergence(Value, frozen=True):
    """A point at which the replay did not do what the recording did."""

    kind: DivergenceKind
    index: int
    """Of the call among the recorded ones, from 0."""
    run: int
    message: int
    """The recorded turn's index in the history, from which it can be replayed."""
    expected: Move
    actual: Move

    @property
    def structural(self) -> bool:
        """The recording has no answer to it, so the comparison ends."""
        return self.kind != "arguments"


class Cursor:
    """A model may make one turn's calls in several turns, or those of several in one."""

    def __init__(self, turns: Sequence[RecordedTurn]) -> None:
        self.turns = turns
        self.divergences: list[Divergence] = []
        self.matched = 0
        """How many calls were the recorded ones, in arguments too."""
        self._go_to(0)

    @property
    def turn(self) -> RecordedTurn:
        return self.turns[self.at]

    @property
    def over(self) -> bool:
        return self.at == len(self.turns) or self.derailed

    @property
    def derailed(self) -> bool:
        return bool(self.divergences) and self.divergences[-1].structural

    def take(self, calls: Sequence[ToolCall], text: str) -> dict[int, Call]:
        """Compare one answer. Returns the recorded call for each of its calls that has one."""
        left, found = dict(enumerate(calls)), dict[int, Call]()
        if self._waiting and not left:
            self._diverge("missing", next(iter(self._waiting)), Move(text=text))
        while left and not self.derailed:
            self._pair(left, found, same_call)
            self._pair(left, found, same_tool)
            if not left:
                break
            actual = _move(next(iter(left.values())))
            if self._waiting:
                self._diverge("tool", next(iter(self._waiting)), actual)
            elif self.at + 1 < len(self.turns) and self.turns[self.at + 1].follows_on:
                self._go_to(self.at + 1)
            else:
                self._diverge("extra", None, actual)
        if not (self._waiting or self.derailed):
            self._go_to(self.at + 1)
        return found

    def _go_to(self, at: int) -> None:
        self.at = at
        self._waiting = dict(enumerate(self.turn.calls)) if at < len(self.turns) else {}

    def _pair(
        self,
        left: dict[int, ToolCall],
        found: dict[int, Call],
        alike: Callable[[ToolCall, ToolCall], bool],
    ) -> None:
        for number, call in list(left.items()):
            place = next((n for n, was in self._waiting.items() if alike(was.block, call)), None)
            if place is None:
                continue
            if alike is same_call:
                self.matched += 1
            else:
                self._diverge("arguments", place, _move(call))
            found[number] = self._waiting.pop(place)
            del left[number]

    def _diverge(self, kind: DivergenceKind, place: int | None, actual: Move) -> None:
        turn = self.turn
        expected = Move(text=turn.text) if place is None else _move(turn.calls[place].block)
        index = turn.first_call + (len(turn.calls) if place is None else place)
        self.divergences.append(Divergence(kind, index, turn.run, turn.index, expected, actual))


def _move(call: ToolCall) -> Move:
    return Move(call.name, arguments_of(call))
