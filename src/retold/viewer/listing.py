"""The viewer's first page: the sessions or what a search found in them, and what they spent."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import groupby
from pathlib import PureWindowsPath
from typing import TypeVar

from retold.index.database import Skipped
from retold.index.queries import Listed, Match, UsageRow
from retold.reports import words
from retold.reports.document import Tile
from retold.reports.html.markup import Child, Html, el, fold_out
from retold.reports.html.page import Point, badge, chart, page, spend_tiles, tiles, when
from retold.reports.html.session import message_id, subagent_id
from retold.reports.words import brief_cost, short
from retold.viewer.address import Address, Sessions

T = TypeVar("T")

PAGE = 100
MATCHES_SHOWN = 5
"""In each session. The rest are found on its own page."""
_ACTIVE = timedelta(minutes=2)
_PERIODS = {"today": "Today", "7d": "Last 7 days", "30d": "Last 30 days", "90d": "Last 90 days"}
_SORTS: dict[str, Callable[[Listed], float]] = {
    "cost": lambda one: -(one.cost_usd or 0),
    "tools": lambda one: -one.tool_calls,
}


def list_page(served: Sessions, at: Address) -> Html:
    every = served.listing({})
    sessions = (served.listing(at.filters) if at.filters else every).sessions
    content: Child
    if text := at.get("q"):
        content = _found(sessions, served.search(text, at.filters), at)
    elif sessions:
        content = usage(served, sessions, at), _sessions(sessions, at)
    elif at.filters:
        content = el("p.nothing", "No session passes these filters.")
    else:
        hint = "Record one with retold record, or name a folder: retold serve PATH."
        content = el("p.nothing", f"There are no sessions yet. {hint}")
    main = el("main", _form(every.sessions, at), content, _skipped(every.skipped))
    return page(f"Search: {text}" if text else "Sessions", main, home=at.to("/"))


def _form(sessions: list[Listed], at: Address) -> Html:
    def choice(name: str, anything: str, options: dict[str, str]) -> Html:
        chosen = at.get(name)
        offered = {"": anything} | options
        offered.setdefault(chosen, chosen)
        items = (el("option", text, value=v, selected=v == chosen) for v, text in offered.items())
        return el("select", items, name=name, aria_label=anything)

    def each(values: Iterable[str | None]) -> dict[str, str]:
        return {value: value for value in sorted(set(filter(None, values)))}

    hint = "Search prompts, answers, tool calls and results"
    until = {at.get("until"): f"until {at.get('until')}"} if at.get("until") else {}
    return el(
        "form.filters",
        el("input", type="search", name="q", value=at.get("q"), placeholder=hint, aria_label=hint),
        choice("project", "All projects", each(one.project for one in sessions)),
        choice("agent", "All agents", each(one.agent for one in sessions)),
        choice("model", "All models", each(model for one in sessions for model in one.models)),
        choice("since", "Any time", _PERIODS),
        choice("until", "Until now", until) if until else None,
        el("a.button", "Clear", href=at.to("/")) if at.filters or at.get("q") else None,
        el("input", type="hidden", name="token", value=at.token),
        action="/",
        role="search",
    )


def _sessions(sessions: list[Listed], at: Address) -> Child:
    sort = at.get("sort") if at.get("sort") in _SORTS else ""

    def sorter(text: str, by: str) -> Html:
        return el("a", text, href=at.changed(sort=by), aria_current="true" if by == sort else None)

    columns = sorter("Tool calls", "tools"), sorter("Cost", "cost"), sorter("Last active", "")
    ordered = sorted(sessions, key=_SORTS[sort]) if sort else sessions
    return el(
        "div.list", el("div.heads", el("span", "Session"), columns), _paged(ordered, _session, at)
    )


def _session(one: Listed, at: Address) -> Html:
    active = timedelta(minutes=-1) < datetime.now(UTC) - one.last_active_at < _ACTIVE
    facts = [
        words.plural(one.runs, "run"),
        words.plural(one.subagents, "subagent") if one.subagents else None,
        words.plural(one.problems, "problem") if one.problems else None,
        *one.models[:2],
    ]
    return el(
        "a.entry",
        el("div", _heading(one, facts, badge("active") if active else None)),
        el("span", f"{one.tool_calls:,}"),
        el("span", brief_cost(one)),
        when(one.last_active_at),
        href=at.session(one.path),
    )


def _heading(one: Listed | Match, facts: list[str | None], sign: Html | None = None) -> Child:
    # Either kind of slash may part the folders, whichever machine reads the log.
    project = one.project and (PureWindowsPath(one.project).name or one.project)
    title = words.one_line(one.title, 160) or "Untitled session"
    about = " · ".join(filter(None, [project, *facts]))
    return el("b", sign, title), el(
        "small", el("span.agent", one.agent, data_agent=one.agent), about
    )


def _found(sessions: list[Listed], matches: list[Match], at: Address) -> Child:
    """The passages, after the sessions that match by their title or id alone."""
    text, hit = at.get("q").casefold(), {match.path for match in matches}
    named = [
        _session(one, at)
        for one in sessions
        if one.path not in hit
        and (text in one.title.casefold() or one.id.casefold().startswith(text))
    ]
    if not matches and not named:
        return el("p.nothing", f"Nothing matches “{at.get('q')}”.")
    groups = [list(group) for _, group in groupby(matches, lambda match: match.path)]
    found = f"{words.plural(len(matches), 'passage')} in {words.plural(len(groups), 'session')}"
    by_name = el("h2", "By title or id"), el("div.list", named[:PAGE])
    return by_name if named else None, (
        el("h2", found),
        _paged(groups, _hits, at),
    ) if groups else None


def _hits(matches: list[Match], at: Address) -> Html:
    first = matches[0]
    address = at.session(first.path, find=at.get("q"))

    def hit(match: Match) -> Html:
        prefix = f"{subagent_id(match.subagent)}/" if match.subagent else ""
        return el(
            "a.entry.hit",
            el("small", match.tool or match.kind),
            el("span", match.before, el("mark", match.match), match.after),
            href=f"{address}#{message_id(match.message, prefix)}",
        )

    more = len(matches) - MATCHES_SHOWN
    return el(
        "div.list",
        el("a.entry", el("div", _heading(first, [])), when(first.time), href=address),
        map(hit, matches[:MATCHES_SHOWN]),
        el("a.entry.hit", el("small"), el("small", f"and {more:,} more"), href=address)
        if more > 0
        else None,
    )


def _paged(items: Sequence[T], draw: Callable[[T, Address], Html], at: Address) -> Child:
    start = min(at.number("from"), (len(items) - 1) // PAGE * PAGE)
    shown = [draw(item, at) for item in items[start : start + PAGE]]
    if len(shown) == len(items):
        return shown

    def turn(text: str, to: int) -> Html:
        return el("a.button", text, href=at.changed(**{"from": str(max(0, to))}))

    return shown, el(
        "nav.pages",
        turn("Previous", start - PAGE) if start else None,
        el("small", f"{start + 1:,} to {start + len(shown):,} of {len(items):,}"),
        turn("Next", start + PAGE) if start + PAGE < len(items) else None,
    )


def _skipped(skipped: list[Skipped]) -> Html | None:
    if not (reasons := [one.reason for one in skipped if one.is_log]):
        return None
    summary = f"{words.plural(len(reasons), 'log')} could not be read"
    return fold_out("problems", summary, el("ul", (el("li", reason) for reason in reasons)))


MAX_DAYS = 180
"""A longer time is charted by the month."""
FEWEST_BARS, MAX_BARS = 7, 240


def usage(served: Sessions, sessions: list[Listed], at: Address) -> Child:
    period = max(one.last_active_at for one in sessions) - min(one.started_at for one in sessions)
    by = "day" if period.days <= MAX_DAYS else "month"
    report = served.usage(by, at.filters)
    rows = {row.key: row for row in report.rows if row.key != "unknown"}
    periods = _periods(min(rows), max(rows), 1 if at.get("since") else FEWEST_BARS) if rows else []

    def points(figure: Callable[[UsageRow], float | None]) -> list[Point]:
        return [
            Point(key, figure(rows[key]), at.changed(since=key, until=key))
            if key in rows
            else Point(key, 0)
            for key in periods
        ]

    tokens = points(lambda row: row.input_tokens + row.output_tokens if row.reported else None)
    counts = [
        Tile("Sessions", f"{len(sessions):,}"),
        Tile("Tool calls", f"{report.total.tool_calls:,}"),
    ]
    return tiles([*counts, *spend_tiles(report.total)]), el(
        "div.charts",
        chart(f"Tokens per {by}", tokens, short, "bars"),
        chart(f"Cost per {by}", points(lambda row: row.cost_usd), words.dollars, "bars"),
    )


def _periods(first: str, last: str, fewest: int) -> list[str]:
    """Every day or month up to the last, so that idle ones show as gaps."""
    periods = [last]
    while (periods[-1] > first or len(periods) < fewest) and len(periods) < MAX_BARS:
        start = date.fromisoformat(f"{periods[-1]}-01"[:10]).toordinal()
        periods.append(date.fromordinal(max(1, start - 1)).isoformat()[: len(last)])
    return periods[::-1]
