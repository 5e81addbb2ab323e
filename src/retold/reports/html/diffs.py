"""What an editing tool was asked to do, as a diff, however its agent spells that."""

from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from retold.model.value import Json
from retold.reports.html.markup import Html, el

MAX_COMPARED = 250_000
"""Of old lines times new lines. Past it, all the old is shown as removed and the new as added."""

_PAIRS = (("old_string", "new_string"), ("old_str", "new_str"), ("old_text", "new_text"))
_WHOLE = ("content", "file_text", "new_source")
_PATCH = "*** Begin Patch"
_ELEMENTS = {"+": "ins", "-": "del", "@": "span.hunk", "*": "span.hunk"}


class Edit(NamedTuple):
    lines: list[str]
    """Each starts with `+`, `-` or a space, or heads a part with `@@` or `***`."""
    rest: Json
    """The arguments that the diff does not show."""

    @property
    def files(self) -> str:
        heads = (line.partition("File: ") for line in self.lines if line.startswith("***"))
        return ", ".join(path for _, _, path in heads if path)


def edit_of(given: Any) -> Edit | None:
    arguments = given if isinstance(given, dict) else {"": given}

    def without(*names: str) -> Json:
        return {name: value for name, value in arguments.items() if name not in names}

    for old, new in _PAIRS:
        if isinstance(arguments.get(old), str) and isinstance(arguments.get(new), str):
            return Edit(list(_compared(arguments[old], arguments[new])), without(old, new))
    for name, value in arguments.items():
        if isinstance(value, str) and value.startswith(_PATCH):
            return Edit(
                [x for x in _lines(value) if x not in (_PATCH, "*** End Patch")], without(name)
            )
        if isinstance(value, str) and name in _WHOLE:
            return Edit([f"+{line}" for line in _lines(value)], without(name))
        if isinstance(value, list) and name == "edits":
            edits = [edit for item in value if (edit := edit_of(item))]
            if edits and len(edits) == len(value):
                lines = [line for edit in edits for line in (f"@@ {_options(edit)}", *edit.lines)]
                return Edit(lines, without(name))
    return None


def diff(edit: Edit) -> Html:
    # A run of like lines is one element, which keeps a page of many edits light.
    runs = groupby([line or " " for line in edit.lines], itemgetter(0))
    return el("pre.diff", [el(_ELEMENTS.get(sign, "span"), "\n".join(run)) for sign, run in runs])


def tally(edit: Edit) -> Html:
    signs = [line[:1] for line in edit.lines]
    added, removed = signs.count("+"), signs.count("-")
    return el("ins", f"+{added:,}") * (added > 0) + el("del", f"\u2212{removed:,}") * (removed > 0)


def _options(edit: Edit) -> str:
    return ", ".join(f"{name}: {value}" for name, value in edit.rest.items())


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _compared(before: str, after: str) -> Iterator[str]:
    old, new = _lines(before), _lines(after)
    small = len(old) * len(new) <= MAX_COMPARED
    same = SequenceMatcher(None, old, new).get_matching_blocks() if small else []
    i = j = 0
    for in_old, in_new, size in same or [Match(len(old), len(new), 0)]:
        yield from (f"-{line}" for line in old[i:in_old])
        yield from (f"+{line}" for line in new[j:in_new])
        i, j = in_old + size, in_new + size
        yield from (f" {line}" for line in old[in_old:i])
