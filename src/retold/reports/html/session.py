"""A session's page: what it cost, how it grew and what was wrong with its file, then its rows."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PureWindowsPath

from msgspec.structs import replace

from retold.model.events import Problem
from retold.pricing import pricer
from retold.reports import words
from retold.reports.html.chart import Point, chart, short
from retold.reports.html.markup import Html, around, el, fold_out
from retold.reports.html.page import READING_CONTROLS, byline, page, spend_tiles, tiles
from retold.reports.html.rows import message_id, rows
from retold.session.session import Session
from retold.session.spend import charged

MAX_PROBLEMS = 500


def session_page(session: Session, notes: Sequence[str] = ()) -> str:
    """One offline file. Its text is shown as it is given: mask secrets first."""
    shown = (row.html() for row in rows(session))
    return assembled(session, overview(session, notes), shown).decode()


def assembled(
    session: Session,
    panels: dict[str, Html],
    shown: Iterable[Html],
    home: str | None = None,
    live: str | None = None,
) -> Html:
    main = around("main", panels["overview"], around("div", shown, id="rows"))
    content = around("div.session", panels["runs"], main)
    return page(_title(session), content, home=home, controls=READING_CONTROLS, live=live)


def overview(session: Session, notes: Sequence[str] = ()) -> dict[str, Html]:
    """The parts of the page that are not rows, by their ids."""
    summary = el(
        "section",
        el("h1", _title(session)),
        byline([*words.byline(session), words.taint(session.convo.taint), *notes]),
        tiles([*_counts(session), *spend_tiles(session.spend())]),
        el("div.charts", _charts(session)),
        problems(session.problems),
        id="overview",
    )
    runs = (
        el(
            "a",
            el("small", str(number)),
            el("span", words.one_line(run.prompt.text if run.prompt else "", 90) or "(no text)"),
            href=f"#run-{number}",
            data_status=words.outcome(run) or run.status,
        )
        for number, run in enumerate(session.runs, session.first_run)
    )
    return {"overview": summary, "runs": el("nav", runs, id="runs", aria_label="Runs")}


def problems(found: Sequence[Problem]) -> Html:
    if not found:
        return b""
    # A page may be shared, and where its log was kept is nobody else's business.
    named = (replace(p, file=p.file and PureWindowsPath(p.file).name) for p in found[:MAX_PROBLEMS])
    items = [el("li", str(problem)) for problem in named]
    more = el("p", f"… and {len(found) - len(items):,} more") if len(found) > len(items) else None
    summary = f"{words.plural(len(found), 'problem')} in the log"
    return fold_out("problems", summary, el("ul", items), more)


def _title(session: Session) -> str:
    return words.one_line(session.title, 140) or "Untitled session"


def _counts(session: Session) -> list[tuple[str, str, str]]:
    tree = list(session.tree())
    statuses = [call.status for part in tree for call in part.calls()]
    failed, subagents = statuses.count("error"), len(tree) - 1
    calls = f"{len(statuses):,}"
    if any("calls" in gap.hides for gap in session.all_gaps()):
        calls = f"≥ {calls}" if statuses else "unknown"
    counts = [
        (
            "Runs",
            f"{len(session.runs):,}",
            words.plural(subagents, "subagent") if subagents else "",
        ),
        ("Tool calls", calls, f"{failed:,} failed" if failed else ""),
    ]
    if session.duration_ms:
        counts.append(("Time", words.duration(session.duration_ms), ""))
    return counts


def _charts(session: Session) -> Iterator[Html]:
    """Of the session's own turns: a subagent has a context of its own."""
    context: list[Point] = []
    cost: list[Point] = []
    price = pricer()
    for turn in charged(session.attempts):
        if turn.answered:
            label, href = f"turn {len(cost) + 1:,}", f"#{message_id(turn.id)}"
            size = turn.usage.input_tokens if turn.usage and turn.requests == 1 else None
            context.append(Point(label, size, href))
            paid = price(turn.model, turn.time, turn.usage, turn.requests) if turn.usage else None
            cost.append(Point(label, paid, href))
    yield chart("Context size", context, lambda size: f"{short(size)} tokens", "area")
    yield chart("Cost per turn", cost, words.dollars, "bars")
