"""The catalog's answers for people: tables with bars, matches, and what a total is made of."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import accumulate, groupby, takewhile
from pathlib import Path
from unicodedata import east_asian_width

from retold.index.queries import Listed, Match, UsageReport, UsageRow
from retold.pricing import price_file
from retold.reports.inert import inert
from retold.reports.table import Cell, print_table
from retold.reports.words import dollars, one_line, plural
from retold.session.spend import Spend

_COLUMNS = ("Requests", "Input", "Cache read", "Cache write", "Output", "Tools", "Cost")
_MAIN_COLUMNS = ("Input", "Output", "Tools", "Cost")
_UUID = re.compile(r"[\da-f]{8}-[\da-f]{4}-(.)[\da-f-]{21}")
_EIGHTHS = " ▏▎▍▌▋▊▉"
_BAR = 20


def print_sessions(sessions: Sequence[Listed]) -> None:
    ids = short_ids([one.id for one in sessions])
    headers = ["Session", "Last active", "Agent", "Project", "Runs", "Cost", "Title"]
    rows = [
        [
            ids[one.id],
            _local(one.last_active_at),
            one.agent,
            one_line(re.split(r"[/\\]", (one.project or "").rstrip("/\\"))[-1], 16),
            f"{one.runs:,}",
            _cost(one),
        ]
        for one in sessions
    ]
    room = _room(headers[:-1], rows, 100)
    if room < 20:
        headers, rows = headers[:2] + headers[3:], [row[:2] + row[3:] for row in rows]
        room = _room(headers[:-1], rows, 100)
    print_table(
        headers,
        [
            [(row[0], "cyan"), *row[1:], _cut(one_line(one.title, room + 10), max(room, 10))]
            for row, one in zip(rows, sessions, strict=True)
        ],
        right=("Runs", "Cost"),
    )


def print_usage(report: UsageReport) -> None:
    ids = short_ids([row.key for row in report.rows] if report.by == "session" else [])
    names = [*(_name(row, ids) for row in report.rows), "Total"]
    # A narrow screen gets rounded figures, and then fewer of them.
    for brief, columns in ((False, _COLUMNS), (True, _COLUMNS), (True, _MAIN_COLUMNS)):
        figures = [_figures(row, brief, columns) for row in (*report.rows, report.total)]
        spare = _room(columns, figures, 1000)
        if spare >= max(map(len, names)) + 2 + _BAR // 2:
            break
    names = [_cut(name, max(spare - 8, 14), report.by == "project") for name in names]
    headers = [report.by.capitalize(), *columns]
    rows: list[list[Cell]] = [[name, *cells] for name, cells in zip(names, figures, strict=True)]
    rows[-1] = [(str(cell), "bold") for cell in rows[-1]]
    if (width := min(_BAR, spare - max(map(len, [*names, headers[0]])) - 2)) >= 3:
        for row, bar in zip(rows, [*_bars(report, width), ""], strict=True):
            row.append((bar, "cyan"))
        headers.append("")
    print_table(headers, rows, right=columns)
    print()
    for line in explained(report):
        print(
            textwrap.fill(line, _room([], [], 1000), break_on_hyphens=False, break_long_words=False)
        )


def explained(report: UsageReport) -> list[str]:
    """What was counted, what was left out, and why the total may be too low."""
    counted, total = report.counted, report.total
    unread = sum(one.is_log for one in report.skipped)
    left_out = [
        (counted.copies, "request", "that another file holds too"),
        (counted.inherited, "request", "inherited from a parent"),
    ]
    missing = [
        (counted.unfinished, "request", "without final counts"),
        (counted.without_usage, "request", "without any usage"),
        (counted.incomplete_sessions, "session", "with a lost line or subagent"),
        (unread, "file", "that cannot be read"),
    ]
    lines = [
        f"Counted {plural(total.requests, 'request')} in {plural(counted.sessions, 'session')} "
        f"({plural(counted.files, 'file')}). Input includes cache reads and writes."
    ]
    for label, reasons in (("Dropped as copies", left_out), ("A lower bound (+)", missing)):
        if told := [f"{plural(count, noun)} {why}" for count, noun, why in reasons if count]:
            lines.append(f"{label}: {'; '.join(told)}.")
    if total.unpriced:
        lines.append(
            f"Not in the cost: {', '.join(total.unpriced)}. Add a price in {price_file()}."
        )
    return [inert(line) for line in lines]


def print_matches(matches: Sequence[Match]) -> None:
    lines = _match_lines(matches)
    if sys.stdout.isatty():
        import click

        styles = {"id": ("cyan", True), "match": ("red", True), "place": ("bright_black", False)}
        for line in lines:
            print(
                "".join(
                    click.style(text, styles[part][0], bold=styles[part][1]) if part else text
                    for text, part in line
                )
            )
    else:
        sys.stdout.writelines("".join(text for text, _ in line) + "\n" for line in lines)


def _match_lines(matches: Sequence[Match]) -> Iterator[list[tuple[str, str]]]:
    ids = short_ids([match.session for match in matches])
    width = _room([], [], 200)
    for _, group in groupby(matches, lambda match: match.path):
        first, *_ = found = list(group)
        id, about = ids[first.session], f"  {_local(first.time)}  {first.agent}  "
        about += _cut(one_line(first.title, 200), max(10, width - len(id + about)))
        yield [(_flat(id), "id"), (_flat(about), "")]
        for match in found:
            words = [
                match.run and f"run {match.run}",
                match.subagent and "subagent",
                match.standing in ("withdrawn", "inherited") and match.standing,
                match.tool,
                match.kind,
            ]
            place = f"  {_flat(' '.join(str(word) for word in words if word))}: "
            room = max(20, width - len(place) - _width(match.match))
            before, after = _flat(match.before, True).lstrip(), _flat(match.after, True).rstrip()
            before = _cut(before, max(room // 3, room - _width(after)), from_start=True)
            after = _cut(after, room - _width(before))
            yield [(place, "place"), (before, ""), (_flat(match.match), "match"), (after, "")]
        yield []


def short_ids(ids: Sequence[str]) -> dict[str, str]:
    """The start of each UUID, as much as tells it from the others. Version 7 opens with a time."""
    ordered = ["", *sorted(set(ids)), ""]
    short = {}
    for before, id, after in zip(ordered, ordered[1:], ordered[2:], strict=False):
        shared = max(sum(takewhile(bool, map(str.__eq__, id, other))) for other in (before, after))
        uuid = _UUID.fullmatch(id)
        short[id] = id[: max(13 if uuid[1] == "7" else 8, shared + 1)] if uuid else id
    return short


def _name(row: UsageRow, ids: dict[str, str]) -> str:
    name = ids.get(row.key, row.key).replace(str(Path.home()), "~", 1)
    return f"{name} {one_line(row.title, 40)}" if row.title else name


def _figures(row: UsageRow, brief: bool, columns: Sequence[str]) -> list[str]:
    counts = (row.input_tokens, row.cache_read_tokens, row.cache_write_tokens, row.output_tokens)
    tokens = [_count(count, brief) if row.reported else "?" for count in counts]
    cells = [f"{row.requests:,}", *tokens, f"{row.tool_calls:,}", _cost(row)]
    return [cell for name, cell in zip(_COLUMNS, cells, strict=True) if name in columns]


def _count(count: int, brief: bool) -> str:
    for size, unit in ((10**9, "B"), (10**6, "M"), (10**3, "k")) if brief else ():
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:,}"


def _cost(figures: Spend) -> str:
    if figures.cost_usd is None:
        return "?"
    return dollars(figures.cost_usd) + "+" * bool(figures.lower_bound or figures.unpriced)


def _bars(report: UsageReport, width: int) -> Iterator[str]:
    """Of cost or, where nothing has a price, of input."""
    priced = report.total.cost_usd is not None
    sizes = [(row.cost_usd or 0) if priced else row.input_tokens for row in report.rows]
    most = max(sizes, default=0) or 1
    for size in sizes:
        whole, part = divmod(max(round(size / most * width * 8), size > 0), 8)
        yield ("█" * whole + _EIGHTHS[part]).rstrip()


def _room(headers: Sequence[str], rows: Sequence[Sequence[str]], in_a_pipe: int) -> int:
    """The width that these columns leave on the screen."""
    if not sys.stdout.isatty():
        return in_a_pipe
    used = sum(max(map(_width, column)) + 2 for column in zip(headers, *rows, strict=True))
    return shutil.get_terminal_size().columns - used


def _cut(text: str, width: int, from_start: bool = False) -> str:
    if _width(text) <= width:
        return text
    widths = accumulate(map(_width, reversed(text) if from_start else text))
    count = sum(1 for _ in takewhile(width.__gt__, widths))
    return f"…{text[len(text) - count :]}" if from_start else f"{text[:count]}…"


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return len(text) + sum(east_asian_width(letter) in "WF" for letter in text)


def _flat(text: str, squeeze: bool = False) -> str:
    return re.sub(r"\s+" if squeeze else r"\s", " ", inert(text))


def _local(time: datetime | None) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M") if time else "undated"
