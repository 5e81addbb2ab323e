"""A report as one offline page."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import takewhile

from msgspec.structs import replace

from retold.model.secrets import Masker
from retold.reports import document as doc
from retold.reports import words
from retold.reports.html.markup import Child, Html, around, el, fold_out
from retold.reports.html.page import READING_CONTROLS, badge, byline, page, tiles, when
from retold.reports.html.session import problems, rows
from retold.reports.html.tools import fields
from retold.session.fold import fold
from retold.session.masking import masked

MAX_BYTES = 50 * 2**20
"""Of the sessions in one page. Past it, a browser would struggle to open it."""


def document_page(document: doc.Document) -> str:
    gallery = _Gallery()
    # These come first, since a reason may quote a secret without the name that gives it away.
    embedded = [html for section in document.sections for html in gallery.section(section)]
    sections = [section for section in document.sections if not section.sessions]
    # A command that opens a session is of no use beside it, and would tell where it is kept.
    notes = [note for note in document.notes if not (embedded and isinstance(note, doc.Hint))]
    document = gallery.masker.value(replace(document, sections=sections, notes=notes))
    end, secrets = document.conclusion, words.masked(gallery.masker.count)
    main = around(
        "main.report",
        el("h1", document.title, [" ", badge(end.status)] if end else None),
        byline([end.reason if end else None, when(document.time), secrets]),
        tiles(document.tiles) if document.tiles else None,
        _change(end.change, end.status) if end and end.change else None,
        map(_section, document.sections),
        el("footer", map(_element, document.notes)),
        around("div", embedded, id="rows"),
    )
    return page(document.title, main, controls=READING_CONTROLS if embedded else None).decode()


def _change(change: doc.Interval, status: str) -> Html:
    ends = "\u2212100: worse", "no change", "better: +100"
    axis = el("div.axis", (el("span", end) for end in ends))
    return el("figure.chart.difference", _error_bar(change), axis, data_status=status)


def _section(section: doc.Section) -> Child:
    drawn = [html for element in section.elements if (html := _element(element))]
    return el("h2", section.title) if section.title and drawn else None, drawn


def _element(element: doc.Element) -> Html:
    match element:
        case doc.Table():
            columns = [
                [_aligned("th", c, c.name), *(_aligned("td", c, cell) for cell in cells)]
                for c, cells in element.filled()
            ]
            return _table(".total" if element.total else "", zip(*columns, strict=True))
        case doc.Heading(text, remark):
            return el("h3", text, el("small", f" {remark}") if remark else None)
        case doc.Note(text, tone, status):
            selector = {"warn": "p.problems", "dim": "p.byline"}.get(tone or "", "p")
            return el(selector, status and [badge(status), " "], text)
        case doc.Bullets(caption, items, folded=True):
            return fold_out("problems", f"{caption}: {len(items):,} in all", ", ".join(items))
        case doc.Bullets(caption, items):
            return el("p", caption) + el("ul", (el("li", item) for item in items))
        case doc.NamedValues(values):
            return fields(values)
        case doc.Excerpt(place, before, match, after):
            return el("p", el("small", f"{place}: "), before, el("mark", match), after)
        case doc.Hint(caption, commands):
            return el("p", f"{caption}:") + el("pre", "\n".join(commands))


def _table(classes: str, cells: Iterable[Child]) -> Html:
    """The first row is its head."""
    drawn = [el("tr", row) for row in cells]
    table = el(f"table{classes}", el("thead", drawn[:1]), el("tbody", drawn[1:]))
    return el("div.wide", table) if drawn else b""


def _aligned(tag: str, column: doc.Column, cell: doc.Cell) -> Html:
    return el(f"{tag}.right" if column.figures else tag, _cell(cell))


def _cell(cell: doc.Cell) -> Child:
    match cell:
        case doc.Styled(text, tone):
            return el("span", text, data_tone=tone)
        case doc.Badge(status):
            return badge(status)
        case doc.Interval(text):
            return _error_bar(cell), el("small", text)
        case doc.Bar(share):
            return el("svg.share", el("rect", width=f"{share:.1%}"), aria_hidden="true")
    return doc.text_of(cell)


def _error_bar(interval: doc.Interval) -> Html:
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
        self._squares: list[tuple[tuple[str, str, str, int], Html]] = []

    def section(self, section: doc.Section) -> Iterator[Child]:
        if section.sessions and section.count:
            drawn = [self._embedded(item) for item in takewhile(self._fits, section.sessions())]
            yield el("h2", self.masker.text(section.title))
            if left := section.count - len(drawn):
                rest = f"the last {words.plural(left, 'case')}"
                yield el(
                    "p.remark", f"Left out for room: {rest}. See one: retold show DIR --case KEY"
                )
            yield list(self._grids()), drawn

    def _fits(self, _: doc.Embedded) -> bool:
        return self._count < doc.MAX_SESSIONS and self._bytes < MAX_BYTES

    def _embedded(self, item: doc.Embedded) -> Html:
        transcript: Child = None
        if item.transcript:
            session = fold(masked(item.transcript.events, self.masker))
            shown = (row.html() for row in rows(session, f"{item.id}/"))
            transcript = problems(session.problems), el("div.transcript", shown)
        elements, heading = self.masker.value((item.elements, item.heading))
        # These repeat the elements, whose secrets are counted.
        name, gist, square = copy(self.masker).value((item.name, item.gist, item.square))
        gist = words.one_line(gist, 200)
        summary = badge(item.status), el("b", name), el("span.gist", gist)
        details = fold_out("line.case", summary, map(_element, elements), transcript)
        html = el("div.entry", details, id=item.id, data_status=item.status)
        if square:
            tip = gist or item.status
            link = el("a.square", href=f"#{item.id}", data_status=item.status, title=tip)
            self._squares.append((square, link))
        self._count, self._bytes = self._count + 1, self._bytes + len(html)
        return _element(heading) + html if heading else html

    def _grids(self) -> Iterator[Html]:
        grids: defaultdict[str, dict[str, dict[str, list[Html]]]] = defaultdict(dict)
        for (name, row, column, _), link in sorted(self._squares, key=lambda pair: pair[0][3]):
            grids[name].setdefault(row, {}).setdefault(column, []).append(link)
        self._squares.clear()
        for name, grid in grids.items():
            columns = list(dict.fromkeys(column for cells in grid.values() for column in cells))
            body = ([el("td", c) for c in (row, *map(grid[row].get, columns))] for row in grid)
            yield _table(".grid", [[el("th", header) for header in (name, *columns)], *body])
