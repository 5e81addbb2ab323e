"""A report as one offline page."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy

from msgspec.structs import replace

from retold.model.secrets import Masker
from retold.reports import words
from retold.reports.document import (
    Badge,
    Bar,
    Bullets,
    Cell,
    Conclusion,
    Document,
    Element,
    Embedded,
    Excerpt,
    Fields,
    Heading,
    Hint,
    Interval,
    Names,
    Note,
    Section,
    SideBySide,
    Square,
    Styled,
    Table,
    text_of,
)
from retold.reports.html.markup import Child, Html, around, el, fold_out
from retold.reports.html.page import READING_CONTROLS, badge, byline, page, tiles, when
from retold.reports.html.session import problems, rows
from retold.reports.html.tools import fields
from retold.session.fold import fold
from retold.session.masking import masked

MAX_SESSIONS = 2000
MAX_BYTES = 50 * 2**20
"""Of the sessions in one page. Past either, a browser would struggle to open it."""


def document_page(document: Document) -> str:
    gallery = _Gallery()
    # These come first, since a reason may quote a secret without the name that gives it away.
    embedded = [html for section in document.sections for html in gallery.section(section)]
    sections = [section for section in document.sections if not section.sessions]
    # A command that opens a session is of no use beside it, and would tell where it is kept.
    notes = [note for note in document.notes if not (embedded and isinstance(note, Hint))]
    document = gallery.masker.value(replace(document, sections=sections, notes=notes))
    end = document.conclusion
    main = around(
        "main.report",
        el("h1", document.title, [" ", badge(end.status)] if end else None),
        byline(
            [end.reason if end else None, when(document.time), words.masked(gallery.masker.count)]
        ),
        tiles(document.tiles) if document.tiles else None,
        _change(end) if end else None,
        map(_section, document.sections),
        el("footer", map(_element, document.notes)),
        around("div", embedded, id="rows"),
    )
    return page(document.title, main, controls=READING_CONTROLS if embedded else None).decode()


def _change(conclusion: Conclusion) -> Child:
    if conclusion.change is None:
        return None
    ends = "\u2212100: worse", "no change", "better: +100"
    axis = el("div.axis", (el("span", end) for end in ends))
    drawing = _error_bar(conclusion.change)
    return el("figure.chart.difference", drawing, axis, data_status=conclusion.status)


def _section(section: Section) -> Child:
    drawn = [html for element in section.elements if (html := _element(element))]
    return el("h2", section.title) if section.title and drawn else None, drawn


def _element(element: Element) -> Html:
    match element:
        case Table():
            return _table(element)
        case Heading(text, remark):
            return el("h3", text, el("small", f" {remark}") if remark else None)
        case Note(text, tone, status):
            selector = {"warn": "p.problems", "dim": "p.byline"}.get(tone or "", "p")
            return el(selector, status and [badge(status), " "], text)
        case Names(caption, names):
            return fold_out("problems", f"{caption} ({len(names):,})", ", ".join(names))
        case Bullets(caption, items):
            return el("p", caption) + el("ul", (el("li", item) for item in items))
        case Fields(values):
            return fields(values)
        case Excerpt(place, before, match, after):
            return el("p", el("small", f"{place}: "), before, el("mark", match), after)
        case Hint(caption, commands):
            return el("p", f"{caption}:") + el("pre", "\n".join(commands))


def _table(table: Table) -> Html:
    columns, cells = table.filled()
    if not cells:
        return b""
    aligned = [".right" if column.figures else "" for column in columns]
    head = el("tr", (el(f"th{a}", c.name) for a, c in zip(aligned, columns, strict=True)))
    body = (
        el("tr", (el(f"td{a}", _cell(cell)) for a, cell in zip(aligned, row, strict=True)))
        for row in cells
    )
    selector = "table.total" if table.total else "table"
    return el("div.wide", el(selector, el("thead", head), el("tbody", body)))


def _cell(cell: Cell) -> Child:
    match cell:
        case Styled(text, tone):
            return el("span", text, data_tone=tone)
        case Badge(status):
            return badge(status)
        case Interval(text):
            return _error_bar(cell), el("small", text)
        case Bar(share):
            return el("svg.share", el("rect", width=f"{share:.1%}"), aria_hidden="true")
    return text_of(cell)


def _error_bar(interval: Interval) -> Html:
    return el(
        "svg.interval",
        el("line.track", x1="0", x2="100%", y1="50%", y2="50%"),
        el("line", x1=f"{interval.low:.1%}", x2=f"{interval.high:.1%}", y1="50%", y2="50%"),
        el("circle", cx=f"{interval.estimate:.1%}", cy="50%", r="4.5"),
        aria_hidden="true",
    )


class _Gallery:
    """Draws the sessions of one page, and keeps count of the secrets and of the room left."""

    def __init__(self) -> None:
        self.masker = Masker()
        self._count = self._bytes = 0

    def section(self, section: Section) -> Iterator[Child]:
        if not (section.sessions and section.count):
            return
        drawn: list[Html] = []
        squares: list[tuple[Square, Html]] = []
        for item in section.sessions():
            if self._count >= MAX_SESSIONS or self._bytes >= MAX_BYTES:
                break
            if isinstance(item, SideBySide):
                sides = [self._embedded(side, squares) for side in item.sides]
                drawn.append(el("section.pair", _element(self.masker.value(item.heading)), sides))
            else:
                drawn.append(self._embedded(item, squares))
        yield el("h2", self.masker.text(section.title))
        if left := section.count - len(drawn):
            rest = f"the last {words.plural(left, section.noun)}"
            yield el("p.remark", f"Left out for room: {rest}. `retold show` opens any.")
        yield _grids(squares), drawn

    def _embedded(self, item: Embedded, squares: list[tuple[Square, Html]]) -> Html:
        transcript: Child = None
        if item.transcript:
            session = fold(masked(item.transcript.events, self.masker))
            shown = (row.html() for row in rows(session, f"{item.id}/"))
            transcript = problems(session.problems), el("div.transcript", shown)
        elements = map(_element, self.masker.value(item.elements))
        # These repeat the elements, whose secrets are counted.
        name, gist, square = copy(self.masker).value((item.name, item.gist, item.square))
        gist = words.one_line(gist, 200)
        summary = badge(item.status), el("b", name), el("span.gist", gist)
        details = fold_out("line.case", summary, elements, transcript)
        html = el("div.entry", details, id=item.id, data_status=item.status)
        if square:
            tip = gist or item.status
            link = el("a.square", href=f"#{item.id}", data_status=item.status, title=tip)
            squares.append((square, link))
        self._count, self._bytes = self._count + 1, self._bytes + len(html)
        return html


def _grids(squares: list[tuple[Square, Html]]) -> Iterator[Html]:
    grids: defaultdict[str, dict[str, dict[str, list[Html]]]] = defaultdict(dict)
    for square, link in sorted(squares, key=lambda pair: pair[0].order):
        grids[square.grid].setdefault(square.row, {}).setdefault(square.column, []).append(link)
    for name, grid in grids.items():
        columns = list(dict.fromkeys(column for row in grid.values() for column in row))
        head = el("tr", (el("th", header) for header in (name, *columns)))
        body = (
            el("tr", el("td", label), (el("td", row.get(column)) for column in columns))
            for label, row in grid.items()
        )
        yield el("div.wide", el("table.grid", el("thead", head), el("tbody", body)))
