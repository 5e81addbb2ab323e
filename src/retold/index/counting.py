"""Counting each request once, however many files hold a copy of it.

The index keeps each session's bill line by line, and added up by model and quarter of an hour.
Every time zone's days begin on a quarter, so those tallies answer most questions. Single lines are
looked at only in sessions that overlap, or that a time filter cuts through.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from zlib import crc32

from msgspec.structs import astuple, replace

from retold.index.filters import Filters, fits
from retold.model.value import Value
from retold.pricing import Pricer, pricer
from retold.pricing.rates import AtLeast
from retold.session.spend import Billed, Spend, priced, total

QUARTER = 900


class Tally(Spend, frozen=True, array_like=True, kw_only=True):
    """What one session spent on one model in one quarter of an hour."""

    start: int
    model: str | None
    requests: int
    tool_calls: int
    without_usage: int
    unfinished: int
    surcharged: int


class Indexed(Value, frozen=True, array_like=True):
    """What the index knows of a session, as one file has it."""

    location: bytes
    path: str
    """Its location, as it can be printed."""
    id: str
    agent: str
    title: str
    project: str | None
    parent: str | None
    started: float
    last_active: float
    """In a session without times, both are when its file was last written."""
    dated: bool
    runs: int
    messages: int
    subagents: int
    files: int
    problems: int
    inherited: int
    incomplete: bool
    keys: bytes
    """Those of its bill's lines."""
    tallies: list[Tally] = []
    superseded: bool = False
    """Another file that was asked about holds the same session, with all of these requests."""

    @property
    def identity(self) -> Hashable:
        """An id alone is not enough: some formats have none but their file's name."""
        return self.agent, self.id, self.started if self.dated else (self.title, self.keys)


def keys_of(lines: Iterable[Billed]) -> bytes:
    """A number for each line, negative if it is provisional, by which overlaps are found fast.

    Two checksums are quicker than a digest, and a collision would cost only a closer look.
    """
    keys = array("q")
    for line in lines:
        id = line.id.encode(errors="replace")
        key = crc32(id) << 31 ^ crc32(id[::-1])
        keys.append(-key if line.provisional else key)
    return keys.tobytes()


def tallies_of(lines: Iterable[Billed], undated: float) -> list[Tally]:
    groups: defaultdict[tuple[float, str | None], list[Billed]] = defaultdict(list)
    for line in lines:
        groups[_time(line, undated) // QUARTER, line.model].append(line)
    price = pricer()
    return [_tally(int(quarter) * QUARTER, group, price) for (quarter, _), group in groups.items()]


def _tally(start: int, lines: list[Billed], price: Pricer) -> Tally:
    spends = [priced(line, price) for line in lines]
    short = [pair for pair in zip(lines, spends, strict=True) if pair[1].lower_bound]
    return Tally(
        *astuple(total(spends)),
        start=start,
        model=lines[0].model,
        requests=sum([line.requests for line in lines]),
        tool_calls=sum([line.tool_calls for line in lines]),
        without_usage=sum([line.lacks_usage for line, _ in short]),
        unfinished=sum([line.usage.lower_bound for line, _ in short if line.usage]),
        surcharged=sum([type(spent.cost_usd) is AtLeast for _, spent in short]),
    )


def oldest_first(sessions: Iterable[Indexed]) -> list[Indexed]:
    """With copies marked, and last. The oldest of the sessions that share a request made it."""
    kept: dict[Hashable, list[Indexed]] = {}
    marked = []
    for one in sorted(sessions, key=lambda s: (-s.messages, s.path.endswith(".zst"), s.path)):
        fuller = kept.setdefault(one.identity, [])
        if fuller and any(_holds(other, one) for other in fuller):
            marked.append(replace(one, superseded=True))
        else:
            fuller.append(one)
            marked.append(one)
    return sorted(marked, key=lambda one: (one.superseded, one.started, one.last_active))


def _holds(fuller: Indexed, one: Indexed) -> bool:
    """Two copies of a session may each have been continued in their own way."""
    return fuller.keys.startswith(one.keys) or set(_keys(fuller)).issuperset(
        key for key in _keys(one) if key > 0
    )


def own_lines(
    sessions: Sequence[Indexed], bill: Callable[[Indexed], list[Billed]], filters: Filters
) -> tuple[list[list[Billed]], int]:
    """The lines that each session pays for, and how many requests were left out as copies.

    The sessions are as `oldest_first` gives them. Only lines within the filters are counted.
    """
    bills = [bill(one) for one in sessions]
    owners: dict[str, int] = {}
    fuller: dict[str, Billed] = {}
    for at, lines in enumerate(bills):
        for line in lines:
            if owners.setdefault(line.id, at) != at:
                fuller[line.id] = max(fuller.get(line.id, line), line, key=_fullness)

    own: list[list[Billed]] = [[] for _ in sessions]
    copies = 0
    for at, one in enumerate(sessions):
        for line in bills[at]:
            if not (filters.covers(_time(line, one.started)) and fits(filters.model, line.model)):
                continue
            if owners[line.id] != at or (one.superseded and line.provisional):
                copies += line.requests
            elif (copy := fuller.get(line.id)) and _fullness(copy) > _fullness(line):
                own[at].append(replace(line, usage=copy.usage, tool_calls=copy.tool_calls))
            else:
                own[at].append(line)
    return own, copies


def own_tallies(
    sessions: Sequence[Indexed], bill: Callable[[Indexed], list[Billed]], filters: Filters
) -> tuple[list[list[Tally]], int]:
    """The tallies of what `own_lines` gives, got from as few bills as can be."""
    twins = _twins(sessions)
    distinct = {at: one for at, one in enumerate(sessions) if at not in twins}
    shared = _shared(distinct.values())
    opened = {
        at: one
        for at, one in distinct.items()
        if one.superseded or (shared and not shared.isdisjoint(_keys(one))) or _is_cut(one, filters)
    }
    tallies = [_within(one.tallies, filters) for one in sessions]
    lines, copies = own_lines(list(opened.values()), bill, filters)
    for (at, one), own in zip(opened.items(), lines, strict=True):
        tallies[at] = tallies_of(own, one.started)
    for at in twins:
        copies += sum([tally.requests for tally in tallies[at]])
        tallies[at] = []
    return tallies, copies


def _twins(sessions: Sequence[Indexed]) -> set[int]:
    """Those with nothing of their own, as an archived copy has, which need no closer look."""
    first: dict[bytes, int] = {}
    return {
        at
        for at, one in enumerate(sessions)
        if (other := first.setdefault(one.keys, at)) != at
        and sessions[other].tallies == one.tallies
    }


def _shared(sessions: Iterable[Indexed]) -> set[int]:
    """Every key that two of them have, among the other keys of the later one."""
    seen: set[int] = set()
    shared: set[int] = set()
    for one in sessions:
        before, keys = len(seen), _keys(one).tolist()
        seen.update(keys)
        if len(seen) < before + len(keys):
            shared.update(keys)
    return shared


def _keys(one: Indexed) -> memoryview:
    return memoryview(one.keys).cast("q")


def _time(line: Billed, undated: float) -> float:
    return line.time.timestamp() if line.time else undated


def _fullness(line: Billed) -> tuple[int, int]:
    return line.usage.output_tokens if line.usage else 0, line.tool_calls


def _is_cut(one: Indexed, filters: Filters) -> bool:
    return any(
        tally.start < bound < tally.start + QUARTER
        for bound in (filters.since, filters.until)
        if one.started - QUARTER < bound < one.last_active + QUARTER
        for tally in one.tallies
    )


def _within(tallies: list[Tally], filters: Filters) -> list[Tally]:
    if filters == _ALL:
        return tallies
    return [t for t in tallies if filters.covers(t.start) and fits(filters.model, t.model)]


_ALL = Filters()
