"""Turn "here is the whole new list" into an edit by message id, so each fact is held once."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import msgspec

from retold.model.blocks import Block, ToolCall, ToolResult
from retold.model.events import Insert, Origin, RewriteKind, Rewritten, Role


class Turn(Protocol):
    """As much of a message as a comparison needs. `Message` and `Said` both fit."""

    @property
    def id(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def content(self) -> list[Block]: ...


Key = Callable[[Turn], Hashable]

# Encoding tells 1, 1.0 and true apart, which == does not.
_encode = msgspec.json.Encoder(order="sorted").encode


def exact(turn: Turn) -> Hashable:
    return turn.role, _encode(turn.content)


def align(old: Sequence[Turn], new: Sequence[Turn], key: Key = exact) -> list[int | None]:
    """For each new message, the index of the old one that it is or that it edits, in order."""
    old_keys, new_keys = list(map(key, old)), list(map(key, new))
    shortest = min(len(old), len(new))
    head = next((n for n in range(shortest) if old_keys[n] != new_keys[n]), shortest)
    room = shortest - head
    tail = next((n for n in range(room) if old_keys[-1 - n] != new_keys[-1 - n]), room)

    places: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for index in range(head, len(old) - tail):
        places[_identity(old[index])].append(index)
    middle: list[int | None] = []
    floor = head
    for turn in new[head : len(new) - tail]:
        candidates = places[_identity(turn)]
        while candidates and candidates[0] < floor:
            candidates.popleft()
        middle.append(candidates[0] if candidates else None)
        floor = candidates[0] + 1 if candidates else floor
    return [*range(head), *middle, *range(len(old) - tail, len(old))]


def edit_between(
    old: Sequence[Turn],
    new: Sequence[Turn],
    places: Sequence[int | None],
    kind: RewriteKind,
    key: Key = exact,
) -> Rewritten:
    """The rewrite that makes `old` into `new`, given which old message each new one is."""
    kept = set(places)
    origin: Origin = "summary" if kind == "summarising" else "harness"
    edit, insert = {}, []
    for at, (turn, place) in enumerate(zip(new, places, strict=True)):
        if place is None:
            insert.append(Insert(at, turn.id, turn.content, turn.role, origin))
        elif key(turn) != key(old[place]):
            edit[old[place].id] = turn.content
    drop = [turn.id for index, turn in enumerate(old) if index not in kept]
    return Rewritten(kind, drop=drop, edit=edit, insert=insert)


def _identity(turn: Turn) -> Hashable:
    """What stays the same when results are shortened or a summary is appended."""
    ids = [
        block.id if isinstance(block, ToolCall) else block.call
        for block in turn.content
        if isinstance(block, ToolCall | ToolResult)
    ]
    return turn.role, _encode(ids or turn.content[:1])
