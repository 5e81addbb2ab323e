"""Where two requests differ, in words that point at the cause."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from retold.model.secrets import Masker
from retold.model.value import json_text
from retold.recording.patches import canonical, in_common

ABSENT: Any = object()
_BEFORE, _SHOWN = 40, 160


class Difference(NamedTuple):
    path: str
    old: Any
    new: Any

    @property
    def size(self) -> int:
        """How many characters would have to change."""
        old, new = _text(self.old), _text(self.new)
        head = in_common(old, new)
        tail = in_common(old[head:][::-1], new[head:][::-1])
        return 1 + len(old) + len(new) - 2 * (head + tail)

    def __str__(self) -> str:
        old, new = excerpts(self.old, self.new)
        return f"differs at {self.path}\n  recorded: {old}\n  now:      {new}"


def excerpts(old: Any, new: Any) -> tuple[str, str]:
    """Two JSON values, each on one line, from a little before they part. Secrets are masked."""
    was, now = (Masker().text(_text(value)) for value in (old, new))
    start = _excerpt_start(was, now)
    return _excerpt(old, was, start), _excerpt(new, now, start)


def differences(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    """Between two JSON values, in the order of the new one."""
    if type(old) is dict and type(new) is dict:
        for key in new | old:
            inner = f"{path}.{key}" if path else key
            yield from differences(old.get(key, ABSENT), new.get(key, ABSENT), inner)
    elif type(old) is list and type(new) is list:
        for index, (was, now) in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
            if not _same(was, now):
                yield from differences(was, now, f"{path}[{index}]")
    elif not _same(old, new):
        yield Difference(path, old, new)


def first_from_nearest(candidates: Iterable[Any], new: Any) -> Difference | None:
    """The first difference from the candidate that is most like it. None if one is the same."""
    found = (list(differences(old, new)) for old in candidates)
    nearest = min(found, key=lambda all: sum(each.size for each in all))
    return nearest[0] if nearest else None


def without(patterns: Iterable[re.Pattern[str]], value: Any) -> Any:
    """A JSON value whose strings have lost what the patterns match."""
    if type(value) is str:
        for pattern in patterns:
            value = pattern.sub(lambda match: "<ignored>" if match[0] else "", value)
    elif type(value) is list:
        return [without(patterns, item) for item in value]
    elif type(value) is dict:
        return {key: without(patterns, item) for key, item in value.items()}
    return value


def _same(old: Any, new: Any) -> bool:
    return old is not ABSENT and new is not ABSENT and canonical(old) == canonical(new)


def _text(value: Any) -> str:
    return "" if value is ABSENT else value if type(value) is str else json_text(value)


def _excerpt_start(old: str, new: str) -> int:
    """A little before they part, at the start of a word."""
    parting = in_common(old, new)
    if parting <= _BEFORE:
        return 0
    return old.find(" ", parting - _BEFORE, parting) + 1 or parting - _BEFORE


def _excerpt(value: Any, text: str, start: int) -> str:
    if value is ABSENT:
        return "(nothing)"
    shown = "…" * (start > 0) + text[start : start + _SHOWN] + "…" * (len(text) > start + _SHOWN)
    # Quoting shows a difference in white space, and keeps the text from acting on a terminal.
    return repr(shown) if type(value) is str or not shown.isprintable() else shown
