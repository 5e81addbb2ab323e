"""Samples from a spreadsheet's CSV, from JSON or from JSON Lines. A bad row stops the load."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from retold.errors import Unreadable
from retold.model.sample import Sample
from retold.model.value import Json, loads

MAX_BYTES = 2**30
_ROWS_ABOVE_HEADER = 20
_USUAL_NAMES = {
    "id": ("id",),
    "input": ("input", "prompt", "question"),
    "expected": ("expected", "answer", "target"),
    "tags": ("tags", "tag"),
}
_NESTED = ("attachments", "files", "metadata", "earlier", "recorded_calls")

Rows = Iterable[tuple[str, Any]]
"""Each row's place, such as `line 3`, with what it holds."""


def load_samples(
    path: str | os.PathLike[str],
    *,
    id: str | None = None,
    input: str | None = None,
    expected: str | None = None,
    tags: str | None = None,
) -> list[Sample]:
    """Each keyword names the column that holds that field. Other columns become `metadata`.

    Without an id column the samples are numbered from 1. A CSV cell always stays text.
    """
    given = {"id": id, "input": input, "expected": expected, "tags": tags}
    columns = _Columns({field: name for field, name in given.items() if name is not None})
    path = Path(path).expanduser()
    samples: list[Sample] = []
    places: dict[str, str] = {}
    try:
        text = _text(path)
        is_json = "json" in path.suffix.lower() or text.lstrip().startswith("{")
        for place, row in _json_rows(text) if is_json else _csv_rows(text, columns):
            sample = _sample(row, place, columns, len(samples) + 1)
            if sample.id in places:
                raise ValueError(f"{places[sample.id]} and {place} both have the id {sample.id!r}")
            places[sample.id] = place
            samples.append(sample)
    except RecursionError:
        raise Unreadable(f"{path}: the JSON is nested too deeply to read") from None
    except OSError as error:
        raise Unreadable(f"{path.absolute()}: {error.strerror}") from None
    except ValueError as error:
        raise Unreadable(f"{path}: {error}") from None
    if not samples:
        raise Unreadable(f"{path}: it holds no samples")
    return samples


def _text(path: Path) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError("this is a workbook. Save the sheet as CSV UTF-8.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("a dataset may be at most 1 GiB")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8 (CSV UTF-8).") from None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


class _Columns:
    """Finds each field's column, whatever its letter case and spacing."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given = given
        self._found: dict[tuple[str, ...], dict[str, str]] = {}

    def among(self, names: tuple[str, ...]) -> dict[str, str]:
        if names not in self._found:
            present = {_plain(name): name for name in reversed(names)}
            free = present.keys() - set(map(_plain, self.given.values()))
            found = self._found[names] = {}
            for field, usual in _USUAL_NAMES.items():
                given = self.given.get(field)
                wanted = [_plain(given)] if given else [name for name in usual if name in free]
                if wanted and wanted[0] in present:
                    found[field] = present[wanted[0]]
        return self._found[names]

    def missing(self, field: str, names: Iterable[str]) -> str:
        return (
            f"there is no column {self.given.get(field, field)!r} among {list(names)}. "
            f'Name the right one: load_samples(path, {field}="...")'
        )


def _sample(row: Any, place: str, columns: _Columns, number: int) -> Sample:
    if not isinstance(row, dict):
        raise ValueError(f"{place} is not an object with an `input`")
    found = columns.among(tuple(row))
    for field in ("input", *columns.given):
        if field not in found and field != "tags":
            raise ValueError(f"{place}: {columns.missing(field, row)}")
    fields = {field: row[name] for field, name in found.items() if row[name] is not None}
    for field in ("input", "id"):
        if field in found and fields.get(field, "") == "":
            raise ValueError(f"{place} has nothing in the column {found[field]!r}")
    fields["id"] = str(fields.get("id", number))
    if isinstance(tags := fields.get("tags"), str):
        fields["tags"] = [tag for part in re.split("[,;|]", tags) if (tag := part.strip())]
    rest = {name: value for name, value in row.items() if name not in found.values()}
    for name in _NESTED:
        if isinstance(rest.get(name), dict | list):
            fields[name] = rest.pop(name)
    try:
        sample = msgspec.convert(fields, Sample)
    except msgspec.ValidationError as error:
        raise ValueError(f"{place}: {error}") from None
    return msgspec.structs.replace(sample, metadata=rest | sample.metadata) if rest else sample


def _json_rows(text: str) -> Rows:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and lines[0][1].strip()[0] == "{" and lines[0][1].strip()[-1] == "}":
        return ((f"line {number}", _parsed(line, number)) for number, line in lines)
    document = _parsed(text, 1) if lines else []
    if isinstance(document, dict):
        wrapped = (document.get(key) for key in ("samples", "cases", "data"))
        document = next((rows for rows in wrapped if isinstance(rows, list)), document)
    rows = document if isinstance(document, list) else [document]
    return ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _parsed(text: str, first_line: int) -> Any:
    try:
        return loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON ({error.msg})") from None


def _csv_rows(text: str, columns: _Columns) -> Iterator[tuple[str, Json]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, skipped, header = _header(text, columns)
    counts = Counter(map(_plain, header))
    if twice := [name for name in header if name and counts[_plain(name)] > 1]:
        raise ValueError(f"row {skipped} has two columns named {twice[0]!r}")
    number, expected = skipped, columns.among(tuple(header)).get("expected")
    try:
        for number, cells in enumerate(islice(_cells(text, separator), skipped, None), skipped + 1):
            if any(cells[len(header) :]):
                raise ValueError(
                    f"row {number} has more cells than the header. "
                    f"Put quotes around a cell that holds {separator!r}."
                )
            if any(cells) and cells != header:
                padded = zip(header, cells + [""] * len(header), strict=False)
                row: Json = {name: cell for name, cell in padded if name}
                # A sheet cannot tell an empty answer from none.
                yield f"row {number}", row | {expected: row[expected] or None} if expected else row
    except csv.Error as error:
        raise ValueError(f"row {number + 1} has a quote that is out of place ({error})") from None


def _cells(text: str, separator: str) -> Iterator[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    return ([cell.strip() for cell in row] for row in rows)


def _header(text: str, columns: _Columns) -> tuple[str, int, list[str]]:
    """The separator, and the number and cells of the first row that names the input column."""
    rows: list[tuple[str, int, list[str]]] = []
    for separator in ",;\t|":
        with suppress(csv.Error):
            for number, cells in enumerate(islice(_cells(text, separator), _ROWS_ABOVE_HEADER), 1):
                if any(cells):
                    rows.append((separator, number, cells))
    if not rows:
        raise ValueError("it has no header row")
    rows.sort(key=lambda row: -len(row[2]))
    if headers := [row for row in rows if "input" in columns.among(tuple(row[2]))]:
        return min(headers, key=lambda row: row[1])
    raise ValueError(columns.missing("input", rows[0][2]))
