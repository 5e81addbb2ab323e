"""The reports on logs: a list of sessions, what they spent, what a search found, and damage."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from retold.pricing.user import price_file
from retold.reports.document import (
    Bar,
    Bullets,
    Cell,
    Column,
    Document,
    Element,
    Excerpt,
    Heading,
    Hint,
    Note,
    Section,
    Styled,
    Table,
    figures,
)
from retold.reports.words import brief_cost, local_time, one_line, plural

if TYPE_CHECKING:
    from retold.formats.diagnosis import Diagnosis
    from retold.index.queries import Listed, Match, UsageReport, UsageRow
    from retold.session.spend import Spend

_UUID = re.compile(r"[\da-f]{8}-[\da-f]{4}-(.)[\da-f-]{21}")


def listing_report(sessions: Sequence["Listed"]) -> Document:
    ids = short_ids([one.id for one in sessions])
    rows: list[list[Cell]] = [
        [
            Styled(ids[one.id], "name"),
            local_time(one.last_active_at) or "undated",
            one.agent,
            re.split(r"[/\\]", (one.project or "").rstrip("/\\"))[-1],
            one.runs,
            _cost(one),
            one.title,
        ]
        for one in sessions
    ]
    columns = [
        *(Column("Session"), Column("Last active"), Column("Agent", minor=True)),
        *(Column("Project", limit=16), *figures("Runs", "Cost")),
        Column("Title", limit=100, room=20),
    ]
    return Document("Sessions", [Section("", [Table(columns, rows)])], verbatim=True)


def usage_report(usage: "UsageReport") -> Document:
    ids = short_ids([row.key for row in usage.rows] if usage.by == "session" else [])
    # The bars are of cost or, where nothing has a price, of input.
    priced = usage.total.cost_usd is not None
    sizes = [(row.cost_usd or 0) if priced else row.input_tokens for row in usage.rows]
    most, home = max(sizes, default=0) or 1, str(Path.home())

    def cells(name: str, row: "UsageRow", bar: Cell) -> list[Cell]:
        counts = row.input_tokens, row.cache_read_tokens, row.cache_write_tokens, row.output_tokens
        tokens: list[Cell] = [count if row.reported else "?" for count in counts]
        name = f"{name} {one_line(row.title, 40)}" if row.title else name
        return [name, row.requests, *tokens, row.tool_calls, _cost(row), bar]

    rows = [
        cells(ids.get(row.key, row.key).replace(home, "~", 1), row, Bar(size / most))
        for row, size in zip(usage.rows, sizes, strict=True)
    ]
    columns = [
        Column(usage.by.capitalize(), room=80, keep_end=usage.by == "project"),
        *figures("Requests", minor=True),
        *figures("Input"),
        *figures("Cache read", "Cache write", minor=True),
        *figures("Output", "Tools", "Cost"),
        Column(""),
    ]
    table = Table(columns, [*rows, cells("Total", usage.total, "")], total=True)
    return Document("Usage", [Section("", [table])], [*map(Note, explained(usage))], verbatim=True)


def _cost(spend: "Spend") -> str:
    return brief_cost(spend, "{}+", "?")


def explained(usage: "UsageReport") -> Iterator[str]:
    """What was counted, what was left out, and why the total may be too low."""
    counted, total = usage.counted, usage.total
    left_out = [
        (counted.copies, "request", "that another file holds too"),
        (counted.inherited, "request", "inherited from a parent"),
    ]
    missing = [
        (counted.unfinished, "request", "without final counts"),
        (counted.without_usage, "request", "without any usage"),
        (counted.surcharged, "request", "with a surcharge that has no known rate"),
        (counted.incomplete_sessions, "session", "with a lost line or subagent"),
        (sum(one.is_log for one in usage.skipped), "file", "that cannot be read"),
    ]
    yield (
        f"Counted {plural(total.requests, 'request')} in {plural(counted.sessions, 'session')} "
        f"({plural(counted.files, 'file')}). Input includes cache reads and writes."
    )
    for label, reasons in (("Dropped as copies", left_out), ("A lower bound (+)", missing)):
        if told := [f"{plural(count, noun)} {why}" for count, noun, why in reasons if count]:
            yield f"{label}: {'; '.join(told)}."
    if total.unpriced:
        yield f"Not in the cost: {', '.join(total.unpriced)}. Add a price in {price_file()}."


def search_report(matches: Sequence["Match"]) -> Document:
    ids = short_ids([match.session for match in matches])
    sections = []
    for _, group in groupby(matches, lambda match: match.path):
        first, *_ = found = list(group)
        about = local_time(first.time) or "undated", first.agent, one_line(first.title, 200)
        heading = Heading(ids[first.session], "  ".join(about))
        excerpts = (Excerpt(_place(m), m.before, m.match, m.after) for m in found)
        sections.append(Section("", [heading, *excerpts]))
    return Document("Search", sections, verbatim=True)


def _place(match: "Match") -> str:
    parts = [
        f"run {match.run}" if match.run else None,
        "subagent" if match.subagent else None,
        match.standing if match.standing in ("withdrawn", "inherited") else None,
        match.tool,
        match.kind,
    ]
    return " ".join(filter(None, parts))


def short_ids(ids: Sequence[str]) -> dict[str, str]:
    """The start of each UUID, as much as tells it from the others. Version 7 opens with a time."""
    ordered = ["", *sorted(set(ids)), ""]
    short = {}
    for before, id, after in zip(ordered, ordered[1:], ordered[2:], strict=False):
        shared = max(sum(takewhile(bool, map(str.__eq__, id, other))) for other in (before, after))
        uuid = _UUID.fullmatch(id)
        short[id] = id[: max(13 if uuid[1] == "7" else 8, shared + 1)] if uuid else id
    return short


def doctor_report(found: Sequence["Diagnosis"], many: bool) -> Document:
    """Of a folder, only the logs with something wrong are shown."""
    shown = [one for one in found if not many or one.problems or one.unsendable or one.error]
    count = Note(f"{plural(len(found), 'log')}, {len(shown):,} with something wrong")
    sections = [Section("", list(_diagnosis(one))) for one in shown]
    return Document("Diagnosis", sections, [count] if many else [], verbatim=True)


def _diagnosis(one: "Diagnosis") -> Iterator[Element]:
    if one.error:
        yield Note(one.error)
        return
    yield Note(f"{one.path}: {one.format} session {one.session}", "strong")
    damage = [
        f"{p.file}{'' if p.line is None else f':{p.line}'}: {p.kind}: {p.message}"
        for p in one.problems
    ]
    count = f"{plural(len(damage), 'problem')} in the log"
    yield Bullets(f"{count}:", damage) if damage else Note(f"{count}.")
    if any(problem.lost for problem in one.problems):
        yield Note("A record may be lost, so spend is a lower bound and clean taint is unknown.")
    reasons = [f"message {r.index} ({', '.join(r.providers)}): {r.message}" for r in one.unsendable]
    if reasons:
        why = f"{plural(len(reasons), 'reason')} why a provider would reject the convo:"
        yield Bullets(why, reasons)
    else:
        yield Note("Nothing in the convo needs repair before it is sent.")
    for message, times in Counter(reason.message for reason in one.left_out).items():
        yield Note(f"Note: {message} ({plural(times, 'message')})")
    if commands := repair_commands(one):
        yield Hint("To write a repaired copy", commands)


def repair_commands(one: "Diagnosis") -> list[str]:
    """Those that write a repaired copy."""
    from retold.formats.diagnosis import PROVIDERS

    targets = [("retold", "repaired.jsonl")] if one.problems else []
    targets += [
        (provider, f"messages.{provider}.json")
        for provider in PROVIDERS
        if any(provider in reason.providers for reason in one.unsendable)
    ]
    return [
        shlex.join(["retold", "export", one.path, "--to", to, "-o", out]) for to, out in targets
    ]
