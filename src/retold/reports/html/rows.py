"""A session's outline as rows, each with an id to link to.

A row is a function and a snapshot of its arguments, so two rows that are equal look the same.
That is how a page that follows a session knows what to draw again.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from retold.model.blocks import Opaque, Reasoning, ToolResult
from retold.model.config import Config
from retold.model.history import Datum
from retold.reports import words
from retold.reports.html import tools
from retold.reports.html.markup import Html, el, fold_out
from retold.reports.html.prose import prose, typed
from retold.reports.html.values import fields, part, pre
from retold.reports.outline import Entry, Mark, Piece, RunStart, Tool, Words, outline
from retold.session.session import Run, Session

_ASIDES = {"harness": "Harness", "summary": "Summary", "tool": "Tool"}


class Row(NamedTuple):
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


def rows(session: Session, page: str = "", within: str = "") -> Iterator[Row]:
    """`page` keeps the ids of several sessions apart, and `within` is a subagent's prefix."""
    prefix = page + within
    seen = Counter[str]()
    replies = {id(m.content[0]): m.id for m in session.history if m.content}
    place, running = f"{prefix}start", False

    def unique(name: str) -> str:
        seen[name] += 1
        return name if seen[name] == 1 else f"{name}:{seen[name]}"

    def row(name: str, kind: str, draw: Callable[..., Html], *arguments: Any) -> Row:
        return Row(unique(name), f"div.row.{kind}", draw, arguments)

    def alias(entry: Entry) -> str | None:
        first = entry.call.results[0] if isinstance(entry, Tool) and entry.call.results else None
        name = replies.get(id(first))
        return name and unique(message_id(name, prefix))

    def subagent(child: Session) -> Row:
        name = subagent_id(child.meta.id)
        inside = tuple(row for row in rows(child, page, f"{name}/") if row.draw is not _run)
        return row(
            page + name,
            "step",
            _subagent,
            words.one_line(child.title, 200),
            _figures(child),
            inside,
        )

    for entry in outline(session):
        if isinstance(entry, Words | Tool | Piece):
            message = entry.message
            place = message_id(message.id, prefix)
            if drawn := _said(entry, session.meta.workspace, running):
                kind = drawn[0] if message.counts else f"{drawn[0]}.{message.standing}"
                yield row(place, kind, *drawn[1:])._replace(alias=alias(entry))
            yield from map(subagent, entry.subagents if isinstance(entry, Tool) else ())
        elif isinstance(entry, RunStart):
            run, place = entry.run, f"{prefix}run-{entry.number}"
            running = run.status == "pending"
            yield row(
                place, "run", _run, entry.number, words.outcome(run), run.started_at, _figures(run)
            )
        elif isinstance(entry, Mark):
            yield row(f"{place}:{entry.kind}", f"mark.{entry.kind}", _mark, entry)
        elif isinstance(entry, Datum):
            yield row(f"{place}:data", "data", tools.card, entry.tool, entry.payload)
        else:
            yield subagent(entry)


def _said(entry: Entry, workspace: str | None, running: bool) -> tuple[Any, ...]:
    """A row's kind, its function and that one's arguments, or nothing for what shows nothing."""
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
            name = "System" if message.role == "system" else _ASIDES[message.origin]
            return "step", _aside, name, text
        case Piece(_, Reasoning(text)):
            return ("step", _aside, "Reasoning", text) if text.strip() else ()
        case Piece(_, ToolResult() as result):
            return "step", _observation, result
        case Piece(_, block):
            return "step" if isinstance(block, Opaque) else "attached", part, block
    return ()


def _figures(span: Run | Session) -> str:
    spend, calls = span.spend(), words.calls(span)
    figures = [
        None if calls.startswith("0") else calls,
        None if spend.cost_usd is None else words.cost(spend),
        words.duration(span.duration_ms) if span.duration_ms else None,
    ]
    return " · ".join(filter(None, figures))


def when(time: datetime | None) -> Html:
    """In this machine's zone. Some programs write the year 1 for no time, which has none."""
    if time is None or not 1970 < time.year < 3000:
        return b""
    return el("time", time.astimezone().strftime("%Y-%m-%d %H:%M"), datetime=time.isoformat())


def badge(status: str) -> Html:
    return el("span.badge", "N/A" if status == "na" else status, data_status=status)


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


def _subagent(title: str, about: str, inside: tuple[Row, ...]) -> Html:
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
