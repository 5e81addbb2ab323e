"""One JSON value as an edit of another, so that a request costs only what it adds.

Logs hold these, so their shapes never change. `null` is the old value as it was.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import msgspec

# Encoding tells 1, 1.0 and true apart, which == does not.
canonical = msgspec.json.Encoder(order="sorted").encode
_SHORT = 64


class _Edit(msgspec.Struct, frozen=True, array_like=True):
    pass


class New(_Edit, frozen=True, tag="new"):
    value: Any


class Fields(_Edit, frozen=True, tag="fields"):
    """An object with exactly these keys, each an edit of the old value at that key."""

    fields: dict[str, "Patch"]


class Splice(_Edit, frozen=True, tag="splice"):
    """A string with this many characters of the old one's start and end, and text between."""

    head: int
    text: str
    tail: int


class Items(_Edit, frozen=True, tag="items"):
    """An array. Each piece is the old items from `start` to `stop`, or an edit of one of them."""

    pieces: list[tuple[int, int, "Patch"]]


Patch = New | Fields | Splice | Items | None


def patch_between(old: Any, new: Any) -> Patch:
    if type(old) is not type(new):
        return New(new)
    if type(new) is dict:
        fields = {
            key: patch_between(old[key], item) if key in old else New(item)
            for key, item in new.items()
        }
        return Fields(fields) if len(old) != len(new) or any(fields.values()) else None
    if type(new) is list:
        pieces = list(_pieces(old, new))
        return None if old == new == [] or pieces == [(0, len(old), None)] else Items(pieces)
    if old == new and (type(new) is not float or repr(old) == repr(new)):
        return None
    if type(new) is str and min(len(old), len(new)) > _SHORT:
        head = in_common(old, new)
        tail = in_common(old[head:][::-1], new[head:][::-1])
        return Splice(head, new[head : len(new) - tail], tail)
    return New(new)


def in_common(a: str, b: str) -> int:
    """How many characters they begin with alike."""
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect_left(lengths, True, key=lambda length: not a.startswith(b[:length]))


def _pieces(old: list[Any], new: list[Any]) -> Iterator[tuple[int, int, Patch]]:
    keys = list(map(canonical, old))
    first = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
    start = stop = 0
    for item in new:
        key = canonical(item)
        if stop < len(keys) and keys[stop] == key:
            stop += 1
            continue
        if start < stop:
            yield start, stop, None
        if (found := first.get(key)) is not None:
            start, stop = found, found + 1
        elif stop < len(old):
            yield stop, stop + 1, patch_between(old[stop], item)
            start = stop = stop + 1
        else:
            yield stop, stop, New(item)
            start = stop
    if start < stop:
        yield start, stop, None


def patched(old: Any, patch: Patch) -> Any:
    """The new value. It shares what did not change with the old one."""
    match patch:
        case None:
            return old
        case New(value):
            return value
        case Fields(fields):
            return {key: patched(old.get(key), edit) for key, edit in fields.items()}
        case Splice(head, text, tail):
            return old[:head] + text + old[len(old) - tail :]
        case Items(pieces):
            items = []
            for start, stop, edit in pieces:
                if edit is None:
                    items += old[start:stop]
                else:
                    items.append(patched(old[start] if start < stop else None, edit))
            return items
