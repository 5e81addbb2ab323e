"""The questions that the index answers. Each first brings it up to date.

Encoded as JSON, each answer is what its command prints with `--json`.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, TypeVar, Unpack

from msgspec.structs import asdict, astuple

from retold.errors import RetoldError, Unreadable
from retold.formats import agent_folders, exists, file_of
from retold.home import data_folder, local_path
from retold.index.counting import Indexed, Tally, oldest_first, own_tallies
from retold.index.database import Index, Skipped, Track, with_index
from retold.index.filters import FilterOptions, Filters, filters_of, fits
from retold.model.events import Standing
from retold.model.value import Value
from retold.session.spend import Spend, total

T = TypeVar("T")


class Listed(Spend, frozen=True, kw_only=True):
    """A session, with what it and its subagents spent."""

    id: str
    agent: str
    title: str
    project: str | None
    path: str
    started_at: datetime
    last_active_at: datetime
    runs: int
    subagents: int
    problems: int
    models: list[str]
    parent: str | None
    requests: int
    tool_calls: int


class Listing(Value, frozen=True):
    """What `ls` gives."""

    sessions: list[Listed]
    skipped: list[Skipped]


class Match(Value, frozen=True):
    """A prompt, answer, thought, call or result that holds the text, shown where it first does."""

    session: str
    title: str
    agent: str
    project: str | None
    path: str
    run: int | None
    """Counted from 1. In a subagent, the run that started it."""
    subagent: str | None
    message: str
    kind: str
    tool: str | None
    standing: Standing
    time: datetime | None
    before: str
    match: str
    after: str
    occurrences: int


class Found(Value, frozen=True):
    """What `search` gives."""

    matches: list[Match]
    skipped: list[Skipped]


class UsageRow(Spend, frozen=True, kw_only=True):
    """What was spent on one day, model, session or other group."""

    key: str
    title: str | None
    """The session's, where rows are sessions."""
    requests: int
    tool_calls: int


class Counted(Value, frozen=True):
    """What went into a total, and what did not."""

    sessions: int
    files: int
    copies: int
    """Requests that another file holds too."""
    inherited: int
    """Requests in the history that forks and subagents took over from a parent."""
    without_usage: int
    unfinished: int
    """Requests whose final counts were never written."""
    incomplete_sessions: int
    surcharged: int
    """Requests whose cost leaves out a surcharge that has no known rate."""


class UsageReport(Value, frozen=True):
    """What `usage` gives."""

    by: str
    total: UsageRow
    rows: list[UsageRow]
    counted: Counted
    skipped: list[Skipped]


def ls(
    *paths: str | Path, progress: Track | None = None, **options: Unpack[FilterOptions]
) -> Listing:
    """The sessions at these paths or with these ids, or in the usual folders, the latest first."""
    filters = filters_of(**options)
    sessions, skipped = _ask(paths, lambda _, *found: found, progress)
    chosen = _passing(sessions, filters)
    return Listing([_listed(one) for one in chosen if not one.superseded], skipped)


def search(
    text: str, *paths: str | Path, progress: Track | None = None, **options: Unpack[FilterOptions]
) -> Found:
    """Every passage that holds this text, taken literally but in any letter case."""
    from retold.index.text import hits, pattern_of

    if not text:
        raise RetoldError("there is no text to search for")
    filters, pattern = filters_of(**options), pattern_of(text)

    def answer(index: Index, sessions: list[Indexed], skipped: list[Skipped]) -> Found:
        chosen = _passing(sessions, filters)
        ids = {one.id for one in chosen}
        matches: list[Match] = []
        shown: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        for one in chosen:
            seen, about = shown[one.identity], (one.id, one.title, one.agent, one.project, one.path)
            for hit in hits(pattern, *index.text(one)):
                at = hit.passage
                place = (at.subagent, at.message, at.kind, hit.before)
                if (
                    filters.covers(at.time.timestamp() if at.time else one.started)
                    and not (at.standing == "inherited" and one.parent in ids)
                    and not (one.superseded and place in seen)
                ):
                    seen.add(place)
                    matches.append(Match(*about, *astuple(at)[1:], *astuple(hit)[1:]))
        return Found(matches, skipped)

    return _ask(paths, answer, progress, with_text=True)


def usage(
    *paths: str | Path,
    by: str = "day",
    progress: Track | None = None,
    **options: Unpack[FilterOptions],
) -> UsageReport:
    """What was spent, with each request counted once. Days and months are in local time."""
    if by not in _GROUPS:
        raise RetoldError(f"cannot group by {by!r}: choose from {', '.join(_GROUPS)}")
    filters = filters_of(**options)

    def answer(index: Index, sessions: list[Indexed], skipped: list[Skipped]) -> UsageReport:
        sessions = [one for one in sessions if _is_from(one, filters)]
        tallies, copies = own_tallies(sessions, index.bill, filters)
        every = [tally for own in tallies for tally in own]
        counted = _counted(_passing(sessions, filters), every, copies)
        spent = _spent(every)
        if counted.incomplete_sessions or any(one.is_log for one in skipped):
            spent["lower_bound"] = True
        whole = UsageRow(key="total", title=None, **spent)
        return UsageReport(by, whole, _rows(by, sessions, tallies), counted, skipped)

    return _ask(paths, answer, progress)


def files_passing(
    paths: Sequence[str | Path], options: FilterOptions, progress: Track | None = None
) -> list[Path]:
    """The files of the sessions that `ls` gives, and those that could not be read to tell."""
    filters = filters_of(**options)
    sessions, skipped = _ask(paths, lambda _, *found: found, progress)
    files = [_location(one) for one in _passing(sessions, filters) if not one.superseded]
    return sorted([*files, *(Path(one.path) for one in skipped if one.is_log)])


def paths_of(named: Sequence[str | Path], progress: Track | None = None) -> list[Path]:
    """Each is a file, a folder, a session in a file, or a session's id or the start of one."""
    return [
        path if name and file_of(path := local_path(name)).exists() else locate(name, progress)
        for name in map(str, named)
    ]


def locate(prefix: str, progress: Track | None = None) -> Path:
    """Looks in the usual folders, and among the sessions that any earlier command has seen."""
    if not prefix or Path(prefix).name != prefix or ".json" in prefix:
        raise RetoldError(f"{prefix}: no such file or folder")

    def work(index: Index) -> list[Indexed]:
        index.refreshed(_usual_folders(), progress=progress)
        return index.refreshed([*filter(exists, index.paths_with(prefix))])[0]

    sessions = [one for one in oldest_first(with_index(work)) if not one.superseded]
    # Of a session's copies that went different ways, an id names the one that was used last.
    sessions.sort(key=lambda one: one.last_active)
    sessions = list({one.identity: one for one in sessions}.values())
    found = [one for one in sessions if one.id == prefix] or [
        one for one in sessions if one.id.lower().startswith(prefix.lower())
    ]
    if not found:
        raise RetoldError(f"{prefix}: no such file or folder, and no session's id starts with it")
    if len(found) > 1:
        some = ", ".join(f"{one.id} ({one.path})" for one in found[:3])
        raise RetoldError(
            f"{prefix} could be any of {len(found):,} sessions, such as {some}. "
            "Give more of the id, or the path."
        )
    return _location(found[0])


def _ask(
    paths: Sequence[str | Path],
    answer: Callable[[Index, list[Indexed], list[Skipped]], T],
    progress: Track | None,
    with_text: bool = False,
) -> T:
    roots = paths_of(paths, progress)

    def work(index: Index) -> T:
        sessions, skipped = index.refreshed(roots or _usual_folders(), with_text, progress)
        if roots and skipped and not sessions:
            others = f"none of {len(skipped):,} files can be read; " if skipped[1:] else ""
            raise Unreadable(others + skipped[0].reason)
        return answer(index, oldest_first(sessions), skipped)

    return with_index(work)


def _usual_folders() -> list[Path]:
    return [*filter(Path.is_dir, [data_folder()]), *agent_folders()]


def _location(one: Indexed) -> Path:
    return Path(os.fsdecode(one.location))


def _is_from(one: Indexed, filters: Filters) -> bool:
    return fits(filters.project, one.project) and fits(filters.agent, one.agent)


def _passing(sessions: list[Indexed], filters: Filters) -> list[Indexed]:
    """The latest first, and copies after all the rest."""
    chosen = [
        one
        for one in sessions
        if _is_from(one, filters)
        and one.last_active >= filters.since
        and one.started < filters.until
        and (not filters.model or any(fits(filters.model, t.model) for t in one.tallies))
    ]
    return sorted(chosen, key=lambda one: (one.superseded, -one.last_active))


def _listed(one: Indexed) -> Listed:
    return Listed(
        id=one.id,
        agent=one.agent,
        title=one.title,
        project=one.project,
        path=one.path,
        started_at=datetime.fromtimestamp(one.started, UTC),
        last_active_at=datetime.fromtimestamp(one.last_active, UTC),
        runs=one.runs,
        subagents=one.subagents,
        problems=one.problems,
        models=list(dict.fromkeys(tally.model for tally in one.tallies if tally.model)),
        parent=one.parent,
        **_spent(one.tallies),
    )


def _spent(tallies: list[Tally]) -> dict[str, Any]:
    """The fields that `Listed` and `UsageRow` share."""
    spent = total(tallies)
    return asdict(spent) | {
        # So that it reads the same in whatever order the tallies were added.
        "cost_usd": spent.cost_usd and round(spent.cost_usd, 10),
        "requests": sum([tally.requests for tally in tallies]),
        "tool_calls": sum([tally.tool_calls for tally in tallies]),
    }


_GROUPS: dict[str, Callable[[Indexed, Tally], str | None]] = {
    "day": lambda one, tally: date.fromtimestamp(tally.start).isoformat(),
    "month": lambda one, tally: date.fromtimestamp(tally.start).isoformat()[:7],
    "model": lambda one, tally: tally.model,
    "project": lambda one, tally: one.project,
    "agent": lambda one, tally: one.agent,
    "session": lambda one, tally: one.id,
}


def _rows(by: str, sessions: list[Indexed], tallies: list[list[Tally]]) -> list[UsageRow]:
    key_of = _GROUPS[by]
    groups: defaultdict[str, list[Tally]] = defaultdict(list)
    for one, own in zip(sessions, tallies, strict=True):
        for tally in own:
            groups[key_of(one, tally) or "unknown"].append(tally)
    titles = {one.id: one.title for one in reversed(sessions)} if by == "session" else {}
    rows = [
        UsageRow(key=key, title=titles.get(key), **_spent(group))
        for key, group in sorted(groups.items())
    ]
    if by not in ("day", "month"):
        rows.sort(key=lambda row: (-(row.cost_usd or 0), -row.input_tokens))
    return rows


def _counted(passing: list[Indexed], tallies: list[Tally], copies: int) -> Counted:
    sessions = [one for one in passing if not one.superseded]
    return Counted(
        sessions=len(sessions),
        files=sum([one.files for one in passing]),
        copies=copies,
        inherited=sum([one.inherited for one in sessions]),
        without_usage=sum([tally.without_usage for tally in tallies]),
        unfinished=sum([tally.unfinished for tally in tallies]),
        incomplete_sessions=sum([one.incomplete for one in sessions]),
        surcharged=sum([tally.surcharged for tally in tallies]),
    )
