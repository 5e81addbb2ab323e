"""CSV in which text stays text: a spreadsheet runs no cell of it as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence

from retold.reports.inert import inert

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def csv_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers stay numbers, and None is an empty cell. Lines end in CRLF, so write it as bytes."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in (headers, *rows))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    text = inert(given := str(value))
    return f"'{text}" if given.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
