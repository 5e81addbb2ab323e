"""Counting each request once, however many logs hold a copy of it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from retold.index.entries import Entry
from retold.index.filters import Filters, fits
from retold.index.index import Index, Log
from retold.index.requests import Billed
from retold.index.tallies import QUARTER, Tally, tallies_of, time_of


class SessionCopy(NamedTuple):
    """A log that holds a session."""

    log: Log
    entry: Entry
    superseded: bool
    """Another log holds the same session, with all the requests that this one has."""


def copies_in(logs: Sequence[Log]) -> list[SessionCopy]:
    """The oldest first, since the oldest of the sessions that share a request made it."""
    entries = [(log, log.entry) for log in logs if type(log.entry) is Entry]
    entries.sort(key=lambda pair: (-pair[1].messages, pair[1].path.endswith(".zst"), pair[1].path))
    kept: dict[Hashable, list[Log]] = {}
    held = []
    for log, entry in entries:
        fuller = kept.setdefault(identity(log, entry), [])
        superseded = any(_holds(other, log) for other in fuller)
        fuller += [] if superseded else [log]
        held.append(SessionCopy(log, entry, superseded))
    held.sort(key=lambda one: (one.superseded, one.entry.started, one.entry.last_active))
    return held


def _holds(fuller: Log, log: Log) -> bool:
    """Two copies of a session may each have been continued in their own way."""
    return fuller.keys.startswith(log.keys) or set(_keys(fuller)).issuperset(
        key for key in _keys(log) if key > 0
    )


def identity(log: Log, entry: Entry) -> Hashable:
    """An id alone is not enough: some formats have none but their file's name."""
    return entry.agent, entry.id, entry.started if entry.dated else (entry.title, log.keys)


def counted_once(
    index: Index, held: Sequence[SessionCopy], filters: Filters
) -> tuple[list[list[Tally]], int]:
    """Each log's own tallies within the filters, and how many requests were left out as copies.

    Single requests are looked at only in logs that overlap, or that a time filter cuts through.
    """
    twins = _twins(held)
    shared = _shared([one.log for at, one in enumerate(held) if at not in twins])
    requests = {
        at: index.requests(one.log)
        for at, one in enumerate(held)
        if at not in twins
        and (
            one.superseded
            or (shared and not shared.isdisjoint(_keys(one.log)))
            or _is_cut(one, filters)
        )
    }
    owners: dict[int, int] = {}
    fullest: dict[int, Billed] = {}
    for at, found in requests.items():
        for request in found:
            owners.setdefault(request.key, at)
            fullest[request.key] = max(fullest.get(request.key, request), request, key=_fullness)

    tallies, copies = [], 0
    for at, (log, entry, superseded) in enumerate(held):
        if at not in requests:
            own = _within(log.tallies, filters)
            copies += sum([tally.requests for tally in own]) if at in twins else 0
            tallies.append([] if at in twins else own)
            continue
        kept = []
        for request in requests[at]:
            if filters.covers(time_of(request, entry.started)) and fits(
                filters.model, request.model
            ):
                # A copy taken in mid-response has no usage yet, and so another key.
                if owners[request.key] != at or (superseded and request.usage is None):
                    copies += request.requests
                else:
                    kept.append(fullest[request.key] if request.key in shared else request)
        tallies.append(tallies_of(kept, entry.started))
    return tallies, copies


def _twins(held: Sequence[SessionCopy]) -> set[int]:
    """The logs with nothing of their own, as an archived copy has, which need no closer look."""
    first: dict[bytes, int] = {}
    return {
        at
        for at, one in enumerate(held)
        if (other := first.setdefault(one.log.keys, at)) != at
        and held[other].log.tallies == one.log.tallies
    }


def _shared(logs: list[Log]) -> set[int]:
    seen: set[int] = set()
    shared: set[int] = set()
    for log in logs:
        keys = _keys(log).tolist()
        shared.update(seen.intersection(keys))
        seen.update(keys)
    return shared


def _keys(log: Log) -> memoryview:
    return memoryview(log.keys).cast("q")


def _fullness(request: Billed) -> tuple[int, int]:
    return request.usage.output_tokens if request.usage else 0, request.calls


def _is_cut(one: SessionCopy, filters: Filters) -> bool:
    return any(
        tally.start < bound < tally.start + QUARTER
        for bound in (filters.since, filters.until)
        if one.entry.started - QUARTER < bound < one.entry.last_active + QUARTER
        for tally in one.log.tallies
    )


def _within(tallies: list[Tally], filters: Filters) -> list[Tally]:
    if filters == _ALL:
        return tallies
    return [t for t in tallies if filters.covers(t.start) and fits(filters.model, t.model)]


_ALL = Filters()
