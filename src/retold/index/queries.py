"""The questions that the catalog answers. Each first brings the index up to date."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TypeVar, Unpack

from retold.errors import RetoldError, Unreadable
from retold.index.counting import SessionCopy, copies_in, counted_once, identity
from retold.index.entries import Entry, Skipped, Unread
from retold.index.filters import Filters, Given, filters_of, fits
from retold.index.index import Index, Progress
from retold.index.places import default_folders
from retold.index.results import Counted, Found, Listed, Listing, Match, Report, Row
from retold.index.store import with_store
from retold.index.tallies import Tally, figures_of

T = TypeVar("T")
Named = str | Path
"""A file, a folder, or a session's id or the start of one."""


def ls(*paths: Named, progress: Progress | None = None, **given: Unpack[Given]) -> Listing:
    """The sessions at these paths, or in the usual folders, the latest first."""
    filters = filters_of(**given)

    def answer(_: Index, held: list[SessionCopy], skipped: list[Skipped]) -> Listing:
        chosen = [one for one in _passing(held, filters) if not one.superseded]
        return Listing([_listed(one) for one in chosen], skipped)

    return _ask(paths, answer, progress)


def search(
    text: str, *paths: Named, progress: Progress | None = None, **given: Unpack[Given]
) -> Found:
    """Every passage that holds this text, taken literally but in any letter case."""
    from retold.index.text import hits, pattern_of

    if not text:
        raise RetoldError("there is no text to search for")
    filters, pattern = filters_of(**given), pattern_of(text)

    def answer(index: Index, held: list[SessionCopy], skipped: list[Skipped]) -> Found:
        chosen = _passing(held, filters)
        ids = {one.entry.id for one in chosen}
        matches: list[Match] = []
        shown: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        for log, entry, superseded in chosen:
            seen = shown[identity(log, entry)]
            for hit in hits(pattern, *index.text(log)):
                at = hit.passage
                place = (at.subagent, at.message, at.kind, hit.before)
                if (
                    filters.covers(at.time.timestamp() if at.time else entry.started)
                    and not (at.standing == "inherited" and entry.parent in ids)
                    and not (superseded and place in seen)
                ):
                    seen.add(place)
                    matches.append(Match.of(entry, hit))
        return Found(matches, skipped)

    return _ask(paths, answer, progress, with_text=True)


def usage(
    *paths: Named, by: str = "day", progress: Progress | None = None, **given: Unpack[Given]
) -> Report:
    """What was spent, with each request counted once. Days and months are in local time."""
    if by not in GROUPS:
        raise RetoldError(f"cannot group by {by!r}: choose from {', '.join(GROUPS)}")
    filters = filters_of(**given)

    def answer(index: Index, held: list[SessionCopy], skipped: list[Skipped]) -> Report:
        held = [one for one in held if _is_from(one.entry, filters)]
        return _report(by, held, *counted_once(index, held, filters), filters, skipped)

    return _ask(paths, answer, progress)


def files_passing(
    paths: Sequence[Named], given: Given, progress: Progress | None = None
) -> list[Path]:
    """The files of the sessions that `ls` gives, and those that could not be read to tell."""
    filters = filters_of(**given)

    def answer(_: Index, held: list[SessionCopy], skipped: list[Skipped]) -> list[Path]:
        files = [_file(one) for one in _passing(held, filters) if not one.superseded]
        return sorted([*files, *(Path(one.path) for one in skipped if one.is_log)])

    return _ask(paths, answer, progress)


def paths_of(named: Sequence[Named], progress: Progress | None = None) -> list[Path]:
    return [
        path if name and (path := Path(name).expanduser()).exists() else locate(name, progress)
        for name in map(str, named)
    ]


def locate(prefix: str, progress: Progress | None = None) -> Path:
    """Looks in the usual folders, and among the sessions that any earlier command has seen."""
    if not prefix or Path(prefix).name != prefix or ".json" in prefix:
        raise RetoldError(f"{prefix}: no such file or folder")

    def work(index: Index) -> list[SessionCopy]:
        index.refreshed(default_folders(), False, progress)
        logs = [
            log
            for log in index.stored()
            if type(log.entry) is Entry and log.entry.id.lower().startswith(prefix.lower())
        ]
        paths = [path for log in logs if (path := Path(os.fsdecode(log.path))).exists()]
        return copies_in(index.refreshed(paths, False, None))

    held = [one for one in _with_index(work) if not one.superseded]
    # Of a session's copies that went different ways, an id names the one that was used last.
    held.sort(key=lambda one: one.entry.last_active)
    held = list({identity(one.log, one.entry): one for one in held}.values())
    found = [one for one in held if one.entry.id == prefix] or [
        one for one in held if one.entry.id.lower().startswith(prefix.lower())
    ]
    if not found:
        raise RetoldError(f"{prefix}: no such file or folder, and no session's id starts with it")
    if len(found) > 1:
        some = ", ".join(f"{one.entry.id} ({one.entry.path})" for one in found[:3])
        raise RetoldError(
            f"{prefix} could be any of {len(found):,} sessions, such as {some}. "
            "Give more of the id, or the path."
        )
    return _file(found[0])


def _ask(
    paths: Sequence[Named],
    answer: Callable[[Index, list[SessionCopy], list[Skipped]], T],
    progress: Progress | None,
    with_text: bool = False,
) -> T:
    roots = paths_of(paths, progress)

    def work(index: Index) -> T:
        logs = index.refreshed(roots or default_folders(), with_text, progress)
        failed = sorted((log.path, log.entry.skipped) for log in logs if type(log.entry) is Unread)
        skipped = [one for _, one in failed]
        if roots and skipped and len(skipped) == len(logs):
            others = f"none of {len(logs):,} files can be read; " * (len(logs) > 1)
            raise Unreadable(others + skipped[0].reason)
        return answer(index, copies_in(logs), skipped)

    return _with_index(work)


def _with_index(work: Callable[[Index], T]) -> T:
    return with_store(lambda store: work(Index(store)))


def _file(one: SessionCopy) -> Path:
    return Path(os.fsdecode(one.log.path))


def _is_from(entry: Entry, filters: Filters) -> bool:
    return fits(filters.project, entry.project) and fits(filters.agent, entry.agent)


def _passing(held: list[SessionCopy], filters: Filters) -> list[SessionCopy]:
    """The latest first, and copies after all the rest."""
    chosen = [
        one
        for one in held
        if _is_from(one.entry, filters)
        and one.entry.last_active >= filters.since
        and one.entry.started < filters.until
        and (not filters.model or any(fits(filters.model, t.model) for t in one.log.tallies))
    ]
    return sorted(chosen, key=lambda one: (one.superseded, -one.entry.last_active))


def _listed(one: SessionCopy) -> Listed:
    entry, tallies = one.entry, one.log.tallies
    return Listed(
        entry.id,
        entry.agent,
        entry.title,
        entry.project,
        entry.path,
        datetime.fromtimestamp(entry.started, UTC),
        datetime.fromtimestamp(entry.last_active, UTC),
        entry.runs,
        entry.subagents,
        entry.problems,
        list(dict.fromkeys(tally.model for tally in tallies if tally.model)),
        entry.parent,
        **figures_of(tallies, entry.incomplete),
    )


def _day(start: int) -> str:
    return date.fromtimestamp(start).isoformat()


GROUPS: dict[str, Callable[[Entry, Tally], str | None]] = {
    "day": lambda entry, tally: _day(tally.start),
    "month": lambda entry, tally: _day(tally.start)[:7],
    "model": lambda entry, tally: tally.model,
    "project": lambda entry, tally: entry.project,
    "agent": lambda entry, tally: entry.agent,
    "session": lambda entry, tally: entry.id,
}


def _report(
    by: str,
    held: list[SessionCopy],
    tallies: list[list[Tally]],
    copies: int,
    filters: Filters,
    skipped: list[Skipped],
) -> Report:
    key_of = GROUPS[by]
    groups: defaultdict[str, list[Tally]] = defaultdict(list)
    incomplete: set[str] = set()
    for (_, entry, superseded), own in zip(held, tallies, strict=True):
        for tally in own:
            groups[key := key_of(entry, tally) or "unknown"].append(tally)
            if entry.incomplete and not superseded:
                incomplete.add(key)
    passing = _passing(held, filters)
    sessions = [one.entry for one in passing if not one.superseded]
    titles = {entry.id: entry.title for entry in sessions} if by == "session" else {}
    rows = [
        Row(key, titles.get(key), **figures_of(group, key in incomplete))
        for key, group in sorted(groups.items())
    ]
    if by not in ("day", "month"):
        rows.sort(key=lambda row: (-(row.cost_usd or 0), -row.input_tokens))
    every = [tally for own in tallies for tally in own]
    counted = Counted(
        sessions=len(sessions),
        files=sum([len(one.log.files) for one in passing]),
        copies=copies,
        inherited=sum([entry.inherited for entry in sessions]),
        without_usage=sum([tally.without_usage for tally in every]),
        unfinished=sum([tally.unfinished for tally in every]),
        incomplete_sessions=sum([entry.incomplete for entry in sessions]),
    )
    short = counted.incomplete_sessions > 0 or any(one.is_log for one in skipped)
    return Report(by, Row("total", None, **figures_of(every, short)), rows, counted, skipped)
