"""A session's page: what it cost, how it grew and what was wrong with its file, then its rows.

A row is a function and a snapshot of its arguments, so two rows that are equal look the same.
That is how a page that follows a session knows what to draw again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from retold.model.blocks import Opaque, Reasoning, ToolResult
from retold.model.config import Config
from retold.model.events import Problem
from retold.model.history import Datum
from retold.pricing import pricer
from retold.reports import outline, words
from retold.reports.document import Tile
from retold.reports.html import tools
from retold.reports.html.markup import Html, around, el, fold_out
from retold.reports.html.page import (
    READING_CONTROLS,
    Point,
    badge,
    byline,
    chart,
    page,
    spend_tiles,
    tiles,
    when,
)
from retold.reports.html.prose import prose, typed
from retold.reports.html.tools import fields, part, pre
from retold.reports.outline import Mark, OutlineEntry, Piece, RunStart, Tool, Words
from retold.session.session import Run, Session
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
    return page(
        outline.title(session, 140), content, home=home, controls=READING_CONTROLS, live=live
    )


def overview(session: Session, notes: Sequence[str] = ()) -> dict[str, Html]:
    """The parts of the page that are not rows, by their ids."""
    summary = el(
        "section",
        el("h1", outline.title(session, 140)),
        byline([*outline.byline(session), outline.taint_words(session.convo.taint), *notes]),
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
            data_status=outline.outcome(run) or run.status,
        )
        for number, run in enumerate(session.runs, session.first_run)
    )
    return {"overview": summary, "runs": el("nav", runs, id="runs", aria_label="Runs")}


def problems(found: Sequence[Problem]) -> Html:
    if not found:
        return b""
    items = [el("li", problem) for problem in words.problems(found[:MAX_PROBLEMS])]
    more = el("p", f"… and {len(found) - len(items):,} more") if len(found) > len(items) else None
    summary = f"{words.plural(len(found), 'problem')} in the log"
    return fold_out("problems", summary, el("ul", items), more)


def _counts(session: Session) -> list[Tile]:
    tree = list(session.tree())
    statuses = [call.status for part in tree for call in part.calls()]
    failed, subagents = statuses.count("error"), len(tree) - 1
    calls = f"{len(statuses):,}"
    if outline.may_hide_calls(session):
        calls = f"≥ {calls}" if statuses else "unknown"
    counts = [
        Tile(
            "Runs",
            f"{len(session.runs):,}",
            words.plural(subagents, "subagent") if subagents else "",
        ),
        Tile("Tool calls", calls, f"{failed:,} failed" if failed else ""),
    ]
    if session.duration_ms:
        counts.append(Tile("Time", words.duration(session.duration_ms), ""))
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
    yield chart("Context size", context, lambda size: f"{words.short(size)} tokens", "area")
    yield chart("Cost per turn", cost, words.dollars, "bars")


class PageRow(NamedTuple):
    id: str
    selector: str
    draw: Callable[..., Html]
    arguments: tuple[Any, ...]
    alias: str | None = None
    """The id of the message of results that begins here, which has no row of its own."""

    def html(self) -> Html:
        anchor = el("a.anchor", href=f"#{self.id}", title="Link to this", tabindex="-1")
        alias = el("span", id=self.alias) if self.alias else None
        return el(self.selector, alias, self.draw(*self.arguments), anchor, id=self.id)


def message_id(message: str, prefix: str = "") -> str:
    """The id of a message's first row."""
    return f"{prefix}m-{quote(message, safe='')}"


def subagent_id(subagent: str) -> str:
    """The id of a subagent's row. With a slash, it is the prefix of the rows inside."""
    return f"a-{quote(subagent, safe='')}"


def rows(session: Session, page: str = "", within: str = "") -> Iterator[PageRow]:
    """`page` keeps the ids of several sessions apart, and `within` is a subagent's prefix."""
    prefix = page + within
    seen = Counter[str]()
    replies = {id(m.content[0]): m.id for m in session.history if m.content}
    place, running = f"{prefix}start", False

    def unique(name: str) -> str:
        seen[name] += 1
        return name if seen[name] == 1 else f"{name}:{seen[name]}"

    def row(name: str, kind: str, draw: Callable[..., Html], *arguments: Any) -> PageRow:
        return PageRow(unique(name), f"div.row.{kind}", draw, arguments)

    def alias(entry: OutlineEntry) -> str | None:
        first = entry.call.results[0] if isinstance(entry, Tool) and entry.call.results else None
        name = replies.get(id(first))
        return name and unique(message_id(name, prefix))

    def subagent(child: Session) -> PageRow:
        name = subagent_id(child.meta.id)
        inside = tuple(row for row in rows(child, page, f"{name}/") if row.draw is not _run)
        title = words.one_line(child.title, 200)
        return row(page + name, "step", _subagent, title, _figures(child), inside)

    for entry in outline.entries(session):
        if isinstance(entry, Words | Tool | Piece):
            message = entry.message
            place = message_id(message.id, prefix)
            kind, *drawn = _said(entry, session.meta.workspace, running)
            kind = kind if message.counts else f"{kind}.{message.standing}"
            yield row(place, kind, *drawn)._replace(alias=alias(entry))
            yield from map(subagent, entry.subagents if isinstance(entry, Tool) else ())
        elif isinstance(entry, RunStart):
            run, place = entry.run, f"{prefix}run-{entry.number}"
            running = run.status == "pending"
            about = entry.number, outline.outcome(run), run.started_at, _figures(run)
            yield row(place, "run", _run, *about)
        elif isinstance(entry, Mark):
            yield row(f"{place}:{entry.kind}", f"mark.{entry.kind}", _mark, entry)
        elif isinstance(entry, Datum):
            yield row(f"{place}:data", "data", tools.card, entry.tool, entry.payload)
        else:
            yield subagent(entry)


def _said(entry: Words | Tool | Piece, workspace: str | None, running: bool) -> tuple[Any, ...]:
    """A row's kind, its function and that one's arguments."""
    match entry:
        case Tool(_, call):
            snapshot = replace(call, results=list(call.results))
            kind = "data" if call.emit else "step"
            return kind, tools.tool, snapshot, workspace, running and not call.results
        case Words(message, text, citations, places) if message.origin == "model":
            return "answer", prose, text, citations, places
        case Words(message, text) if message.origin == "person":
            return "prompt", _prompt, text
        case Words(message, text):
            name = "System" if message.role == "system" else outline.SPEAKERS[message.origin]
            return "step", _aside, name, text
        case Piece(_, Reasoning(text)):
            return "step", _aside, "Reasoning", text
        case Piece(_, ToolResult() as result):
            return "step", _observation, result
    return "step" if isinstance(entry.block, Opaque) else "attached", part, entry.block


def _figures(stretch: Run | Session) -> str:
    spend, calls = stretch.spend(), outline.calls(stretch)
    figures = [
        None if calls.startswith("0") else calls,
        None if spend.cost_usd is None else words.cost(spend),
        words.duration(stretch.duration_ms) if stretch.duration_ms else None,
    ]
    return words.dotted(figures)


def _run(number: int, outcome: str | None, started: datetime | None, figures: str) -> Html:
    about = el("p", when(started), outcome and badge(outcome))
    return el("h2", f"Run {number}") + about + el("small", figures)


def _prompt(text: str) -> Html:
    if len(text) < 1500 and text.count("\n") < 18:
        return el("div.bubble", typed(text))
    return el("div.bubble.long", typed(text), el("details.more", el("summary", "Show all")))


def _aside(name: str, text: str) -> Html:
    summary = el("b", name), el("span.gist", words.one_line(text, 160).replace("**", ""))
    return fold_out("line.aside", summary, typed(text))


def _observation(result: ToolResult) -> Html:
    summary = el("b", "Observation"), el("span.gist", words.one_line(result.text, 160))
    return fold_out("line.aside", summary, tools.result(result))


def _subagent(title: str, about: str, inside: tuple[PageRow, ...]) -> Html:
    summary = el("b", "Subagent"), el("span.gist", title), el("small", about)
    return fold_out("line.subagent", summary, [row.html() for row in inside])


def _mark(mark: Mark) -> Html:
    if not mark.detail:
        return el("p", mark.text)
    detail = _config(mark.detail) if isinstance(mark.detail, Config) else pre(mark.detail)
    return fold_out("note", mark.text, detail)


def _config(config: Config) -> Html:
    stated = msgspec.to_builtins(replace(config, tool_specs=(), settings={}))
    return fields(
        config.settings | stated | ({"tools": ", ".join(config.tools)} if config.tools else {})
    )
