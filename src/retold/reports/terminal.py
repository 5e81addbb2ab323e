"""Sessions and reports in the terminal: styled and fitted on a screen, and plain in a pipe."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import east_asian_width

import msgspec

from retold.model.blocks import Media, Reasoning, ToolResult
from retold.model.history import Datum, Message
from retold.model.value import json_text
from retold.reports import outline, words
from retold.reports.document import (
    Badge,
    Bar,
    Bullets,
    Cell,
    Column,
    Count,
    Document,
    Element,
    Excerpt,
    Fields,
    Heading,
    Hint,
    Names,
    Note,
    Styled,
    Table,
    text_of,
)
from retold.reports.outline import Mark, OutlineEntry, Piece, RunStart, Tool, Words
from retold.reports.words import inert
from retold.session.session import Run, Session

if TYPE_CHECKING:
    from rich.markdown import Markdown

_STATUS = {
    "ok": ("✓", "green"),
    "error": ("✗", "red"),
    "denied": ("⊘", "yellow"),
    "pending": ("…", "yellow"),
    "unknown": ("?", "dim"),
}
_MARKS = {"error": "red", "compaction": "magenta"} | dict.fromkeys(
    ("withdrawn", "pending", "stop", "gap"), "yellow"
)
_STYLES = {
    **dict.fromkeys(("good", "pass", "passed", "better"), "green"),
    **dict.fromkeys(("fail", "failed", "worse", "match"), "bold red"),
    **dict.fromkeys(("warn", "na", "inconclusive", "undecided"), "yellow"),
    "bad": "red",
    "dim": "dim",
    "strong": "bold",
    "name": "cyan",
}
"""By tone or by verdict."""
_BAR = 20
_PIPE = 200
"""How much of the line around a match goes down a pipe."""


class TextLine(NamedTuple):
    """Text after a sign that hangs in the margin. `rule`, `markdown` and `clip` are layouts."""

    text: str = ""
    style: str = ""
    sign: str = ""
    sign_style: str = ""
    layout: str = "wrap"
    indent: int = 0

    @property
    def margin(self) -> str:
        return " " * self.indent + (f"{self.sign} " if self.sign else "")


class Details(NamedTuple):
    tools: bool = False
    """Arguments and results in full, subagents' work, and what the harness added."""
    reasoning: bool = False


def lines(session: Session, details: Details, only: Run | None = None) -> Iterator[TextLine]:
    yield TextLine(outline.title(session), "bold", layout="clip")
    yield TextLine(words.dotted(outline.byline(session)), "dim")
    for entry in outline.entries(session, only):
        yield from _entry(entry, details)
    yield TextLine()
    yield TextLine(layout="rule")
    yield TextLine(outline.footer(only or session), "dim")


def plain(shown: Iterable[TextLine]) -> Iterator[str]:
    for line in shown:
        text = inert(line.text)
        if line.layout == "rule":
            text = f"── {text} ──" if text else "──"
        margin = line.margin
        yield (margin + text.replace("\n", "\n" + " " * len(margin))).rstrip() + "\n"


def print_styled(shown: Iterable[TextLine]) -> None:
    from rich.cells import cell_len
    from rich.console import Console, RenderableType
    from rich.rule import Rule
    from rich.segment import Segment, Segments
    from rich.text import Text

    console = Console(highlight=False)
    for line in shown:
        text = inert(line.text)
        body: RenderableType = Text(text, line.style)
        if line.layout == "rule":
            body = Rule(Text(text, "bold"), align="left", style="dim")
        elif line.layout == "clip":
            body = Text(text, line.style, no_wrap=True, overflow="ellipsis")
        elif line.layout == "markdown":
            body = _markdown(text, line.style)
        margin = line.margin
        options = console.options.update_width(max(20, console.width - cell_len(margin)))
        first = Segment(margin, console.get_style(line.sign_style or "none"))
        segments = []
        for number, row in enumerate(console.render_lines(body, options, pad=False)):
            segments += [Segment(" " * cell_len(margin)) if number else first, *row, Segment.line()]
        console.print(Segments(segments), end="")


def _markdown(text: str, style: str) -> "Markdown":
    from markdown_it import MarkdownIt
    from rich.markdown import Markdown

    markdown = Markdown("", code_theme="ansi_dark", style=style or "none", hyperlinks=False)
    # With rich's own parser a tag such as <style> would vanish. Entities are left as they are
    # typed, since one can spell a character that was stripped from the text.
    markdown.parsed = MarkdownIt("js-default").disable(["image", "entity"]).parse(text)
    return markdown


def _entry(entry: OutlineEntry, details: Details) -> Iterator[TextLine]:
    match entry:
        case RunStart(number, run):
            took = None if run.duration_ms is None else words.duration(run.duration_ms)
            yield TextLine()
            yield TextLine(
                words.dotted([f"Run {number}", outline.outcome(run), took]), layout="rule"
            )
        case Words(message, text, citations):
            yield from _words(message, text.strip(), details)
            for url in dict.fromkeys(citation.url for citation in citations if citation.url):
                yield TextLine(url, "dim", "↗", "dim", "clip", 2)
        case Tool():
            yield from _tool(entry, details)
        case Piece(_, Reasoning(text)):
            if details.reasoning and text.strip():
                yield TextLine(text.strip(), "dim italic", "∴", "dim")
        case Piece(_, Media() as media):
            yield TextLine(
                f"[{media.name or media.uri or 'attached'}: {media.media_type}]", "dim", indent=2
            )
        case Piece(_, ToolResult() as result):
            if result.text.strip():
                yield _aside(result.text, "↳", details)
        case Datum(tool, payload):
            yield TextLine(
                f"{tool} {json_text(payload)}",
                "",
                "◆",
                "blue",
                "wrap" if details.tools else "clip",
                2,
            )
        case Mark(kind, text):
            style = _MARKS.get(kind, "dim")
            yield TextLine(words.one_line(text, 300), style, "!" if kind == "error" else "·", style)
        case Session():
            yield from _subagent(entry, details)


def _words(message: Message, text: str, details: Details) -> Iterator[TextLine]:
    faded = "" if message.counts else "dim"
    if message.origin == "person":
        yield TextLine(text, faded or "bold", ">", "bold cyan")
    elif message.origin == "model":
        yield TextLine(text, faded, "●", faded or "cyan", "markdown")
    else:
        yield _aside(f"{message.origin}: {text}", "·", details)


def _aside(text: str, sign: str, details: Details) -> TextLine:
    if details.tools:
        return TextLine(text, "dim", sign, "dim")
    return TextLine(words.one_line(text, 120), "dim", sign, "dim", "clip")


def _tool(tool: Tool, details: Details) -> Iterator[TextLine]:
    call = tool.call
    sign, colour = ("◆", "blue") if call.emit else _STATUS[call.status]
    faded = "" if tool.message.counts else "dim"
    failed = call.status in ("error", "denied") and not details.tools
    text = f"{words.one_line(call.block.name)}  {outline.gist(call, 60 if failed else 120)}"
    if failed:
        text += f"  → {words.one_line(call.results[-1].text, 80)}"
    yield TextLine(text, faded, sign, faded or colour, "clip", 2)
    if details.tools:
        given = call.block.input
        arguments = given if isinstance(given, str) else msgspec.json.format(json_text(given))
        yield TextLine(arguments, "dim", "→", "dim", indent=4)
    for subagent in tool.subagents:
        yield from _subagent(subagent, details)
    for result in call.results if details.tools else ():
        yield TextLine(result.text or "(no text)", "dim", "←", "dim", indent=4)


def _subagent(subagent: Session, details: Details) -> Iterator[TextLine]:
    summary = (
        f"subagent {subagent.meta.id}: {outline.calls(subagent)}, {words.cost(subagent.spend())}"
    )
    yield TextLine(summary, "dim", "↳", "dim", "clip", 4)
    for entry in outline.entries(subagent) if details.tools else ():
        if not isinstance(entry, RunStart):
            yield from (line._replace(indent=line.indent + 6) for line in _entry(entry, details))


def document_text(document: Document, width: int | None) -> str:
    """`width` is the screen's, and None in a pipe."""
    parts = [section.elements for section in document.sections]
    closing = list(document.notes)
    if end := document.conclusion:
        parts.reverse()
        closing.append(Note(end.reason, status=end.status))
    drawn = (
        "".join(f"{line}\n" for element in part for line in _element(element, width))
        for part in (*parts, closing)
    )
    return "\n".join(filter(None, drawn))


def _element(element: Element, width: int | None) -> Iterator[str]:
    match element:
        case Table(listed=None):
            yield from _table(element, width)
        case Table() | Fields():
            for simpler in element.shortened():
                yield from _element(simpler, width)
        case Heading(text, remark):
            room = max(10, (width or _PIPE) - _width(text) - 2)
            rest = f"  {_cut(_flat(remark), room)}" if remark else ""
            yield _painted(_flat(text), "strong", width) + rest
        case Note(text, tone, None):
            yield _painted(_wrapped(text, width), tone, width)
        case Note(text, _, str(status)):
            word, _, rest = _wrapped(f"{words.status(status).upper()}: {text}", width).partition(
                ":"
            )
            yield _painted(f"{word}:", status, width) + rest
        case Names():
            yield _wrapped(element.text, width)
        case Bullets(caption, items):
            yield _wrapped(caption, width)
            yield from (_wrapped(f"- {item}", width, "  ") for item in items)
        case Excerpt():
            yield _excerpt(element, width)
        case Hint(caption, [command]):
            yield _flat(f"{caption}: {command}")
        case Hint(caption, commands):
            yield from map(_flat, [f"{caption}:", *(f"  {command}" for command in commands)])


def _excerpt(found: Excerpt, width: int | None) -> str:
    place = f"  {_flat(found.place)}: "
    room = max(20, (width or _PIPE) - len(place) - _width(found.match))
    before, after = (re.sub(r"\s+", " ", inert(text)) for text in (found.before, found.after))
    before, after = before.lstrip(), after.rstrip()
    before = _cut(before, max(room // 3, room - _width(after)), keep_end=True)
    after = _cut(after, room - _width(before))
    match = _painted(_flat(found.match), "match", width)
    return _painted(place, "dim", width) + before + match + after


def _table(table: Table, width: int | None) -> Iterator[str]:
    columns, rows = table.filled()
    if not rows:
        return
    shown = [
        _Shown(column, cells)
        for column, cells in zip(columns, zip(*rows, strict=True), strict=True)
    ]
    if width is None:
        padded = [column.padded() for column in shown]
        yield from ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        return
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    shown = _fitted(shown, width)
    drawn = RichTable(box=None, pad_edge=False, header_style="bold")
    for column in (each.column for each in shown):
        drawn.add_column(
            Text(_flat(column.name)),
            justify="right" if column.figures else "left",
            no_wrap=column.figures,
            overflow="fold",
        )
    texts = ([*map(Text, each.texts, map(_style, each.cells))] for each in shown)
    for number, row in enumerate(zip(*texts, strict=True), 1):
        drawn.add_row(*row, style="bold" if table.total and number == len(rows) else None)
    console = Console(highlight=False, width=width)
    with console.capture() as captured:
        console.print(drawn)
    yield captured.get().removesuffix("\n")


class _Shown:
    """A column, with the text of its cells as it now stands."""

    def __init__(self, column: Column, cells: Sequence[Cell]) -> None:
        self.column, self.cells = column, cells
        self.texts = [_flat(text_of(cell)) for cell in cells]
        self.is_bar = any(isinstance(cell, Bar) for cell in cells)

    @property
    def width(self) -> int:
        return max(map(_width, [self.column.name, *self.texts]))

    @property
    def wanted(self) -> int:
        """With the gap after it."""
        return 2 + (_BAR // 2 if self.is_bar else min(self.width, self.column.room or self.width))

    def padded(self) -> list[str]:
        texts = [_flat(self.column.name), *self.texts]
        pad, width = str.rjust if self.column.figures else str.ljust, max(map(len, texts))
        return [pad(text, width) for text in texts]


def _fitted(shown: list[_Shown], width: int) -> list[_Shown]:
    """A narrow screen gets rounded counts, then fewer columns, then shorter text and bars."""

    def is_tight() -> bool:
        return sum(each.wanted for each in shown) - 2 > width

    def room_for(one: _Shown) -> int:
        return width - sum(each.width + 2 for each in shown if each is not one and not each.is_bar)

    for each in shown if is_tight() else ():
        each.texts = [
            words.short(cell.number) if isinstance(cell, Count) else text
            for cell, text in zip(each.cells, each.texts, strict=True)
        ]
    if is_tight():
        shown = [each for each in shown if not each.column.minor]
    last = shown[-1]
    for each in shown:
        if each.column.room:
            room = max(room_for(each) - (8 if last.is_bar else 0), 10)
            each.texts = [_cut(text, room, each.column.keep_end) for text in each.texts]
    if not last.is_bar:
        return shown
    room = min(_BAR, room_for(last))
    last.texts = [cell.drawn(room) if isinstance(cell, Bar) else "" for cell in last.cells]
    return shown if room >= 3 else shown[:-1]


def _style(cell: Cell) -> str:
    match cell:
        case Styled(_, str(name)) | Badge(name):
            return _STYLES.get(name, "")
    return "cyan" if isinstance(cell, Bar) else ""


def _painted(text: str, tone: str | None, width: int | None) -> str:
    if width is None or tone not in _STYLES or os.environ.get("NO_COLOR"):
        return text
    from rich.style import Style

    return Style.parse(_STYLES[tone]).render(text)


def _wrapped(text: str, width: int | None, indent: str = "") -> str:
    if width is None:
        return _flat(text)
    return textwrap.fill(
        _flat(text), width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _flat(text: str) -> str:
    return text if text.isprintable() else re.sub(r"[^\S ]", " ", inert(text))


def _cut(text: str, width: int, keep_end: bool = False) -> str:
    if _width(text) <= width:
        return text
    widths = accumulate(map(_width, reversed(text) if keep_end else text))
    count = sum(1 for _ in takewhile(width.__gt__, widths))
    return f"…{text[len(text) - count :]}" if keep_end else f"{text[:count]}…"


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return len(text) + sum(east_asian_width(letter) in "WF" for letter in text)
