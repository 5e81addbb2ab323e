"""Sessions and reports in the terminal: styled and fitted on a screen, and plain in a pipe."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple
from unicodedata import east_asian_width

from retold.model.blocks import Media, Reasoning, ToolResult
from retold.model.history import Datum, Message
from retold.model.value import json_text
from retold.reports import document as doc
from retold.reports import outline, words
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
        yield (line.margin + text.replace("\n", "\n" + " " * len(line.margin))).rstrip() + "\n"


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
            about = words.dotted([f"Run {number}", outline.outcome(run), took])
            yield from (TextLine(), TextLine(about, layout="rule"))
        case Words(message, text, citations):
            yield from _words(message, text.strip(), details)
            for url in dict.fromkeys(citation.url for citation in citations if citation.url):
                yield TextLine(url, "dim", "↗", "dim", "clip", 2)
        case Tool():
            yield from _tool(entry, details)
        case Piece(_, Reasoning(text)) if details.reasoning:
            yield TextLine(text.strip(), "dim italic", "∴", "dim")
        case Piece(_, Media() as media):
            name = media.name or media.uri or "attached"
            yield TextLine(f"[{name}: {media.media_type}]", "dim", indent=2)
        case Piece(_, ToolResult() as result) if result.text.strip():
            yield _aside(result.text, "↳", details)
        case Datum(tool, payload):
            layout = "wrap" if details.tools else "clip"
            yield TextLine(f"{tool} {json_text(payload)}", "", "◆", "blue", layout, 2)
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
        yield TextLine(outline.indented(call.block.input), "dim", "→", "dim", indent=4)
    for subagent in tool.subagents:
        yield from _subagent(subagent, details)
    for result in call.results if details.tools else ():
        yield TextLine(result.text or "(no text)", "dim", "←", "dim", indent=4)


def _subagent(subagent: Session, details: Details) -> Iterator[TextLine]:
    about = f"{outline.calls(subagent)}, {words.cost(subagent.spend())}"
    yield TextLine(f"subagent {subagent.meta.id}: {about}", "dim", "↳", "dim", "clip", 4)
    for entry in outline.entries(subagent) if details.tools else ():
        if not isinstance(entry, RunStart):
            yield from (line._replace(indent=line.indent + 6) for line in _entry(entry, details))


def document_text(document: doc.Document, width: int | None) -> str:
    """`width` is the screen's, and None in a pipe."""
    parts = [section.elements for section in document.sections]
    closing = list(document.notes)
    if end := document.conclusion:
        parts.reverse()
        closing.append(doc.Note(end.reason, status=end.status))
    drawn = (
        "".join(f"{line}\n" for element in doc.for_text(part) for line in _element(element, width))
        for part in (*parts, closing)
    )
    # A heading brings an empty line, which the first of a part does not need.
    return "\n".join(text.removeprefix("\n") for text in drawn if text)


def _element(element: doc.Element, width: int | None) -> Iterator[str]:
    match element:
        case doc.Table(_, [_, *_]):
            yield from _plain_table(element) if width is None else _styled_table(element, width)
        case doc.Heading(text, remark):
            room = max(10, (width or _PIPE) - _width(text) - 2)
            rest = f"  {_cut(_flat(remark), room)}" if remark else ""
            yield "\n" + _painted(_flat(text), "strong", width) + rest
        case doc.Note(text, tone, None):
            yield _painted(_wrapped(text, width), tone, width)
        case doc.Note(text, _, str(status)):
            word = f"{words.status(status).upper()}:"
            yield _painted(word, status, width) + _wrapped(f"{word} {text}", width)[len(word) :]
        case doc.Bullets(caption, items):
            yield _wrapped(caption, width)
            yield from (_wrapped(f"- {item}", width, "  ") for item in items)
        case doc.Excerpt():
            yield _excerpt(element, width)
        case doc.Hint(caption, [command]):
            yield _flat(f"{caption}: {command}")
        case doc.Hint(caption, commands):
            yield from map(_flat, [f"{caption}:", *(f"  {command}" for command in commands)])


def _excerpt(found: doc.Excerpt, width: int | None) -> str:
    place = f"  {_flat(found.place)}: "
    room = max(20, (width or _PIPE) - len(place) - _width(found.match))
    before, after = (re.sub(r"\s+", " ", inert(text)) for text in (found.before, found.after))
    before, after = before.lstrip(), after.rstrip()
    before = _cut(before, max(room // 3, room - _width(after)), keep_end=True)
    after = _cut(after, room - _width(before))
    match = _painted(_flat(found.match), "match", width)
    return _painted(place, "dim", width) + before + match + after


def _plain_table(table: doc.Table) -> Iterator[str]:
    padded = []
    for column, cells in table.filled():
        texts = [_flat(doc.text_of(cell)) for cell in (column.name, *cells)]
        pad, width = str.rjust if column.figures else str.ljust, max(map(len, texts))
        padded.append([pad(text, width) for text in texts])
    return ("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _styled_table(table: doc.Table, width: int) -> list[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    drawn, columns = Table(box=None, pad_edge=False, header_style="bold"), []
    for column, cells, (name, *texts) in _fitted(table, width):
        side: Literal["right", "left"] = "right" if column.figures else "left"
        drawn.add_column(Text(name), justify=side, no_wrap=column.figures, overflow="fold")
        columns.append(map(Text, texts, map(_style, cells)))
    for number, row in enumerate(zip(*columns, strict=True), 1):
        drawn.add_row(*row, style="bold" if table.total and number == len(table.rows) else None)
    console = Console(highlight=False, width=width)
    with console.capture() as captured:
        console.print(drawn)
    return captured.get().splitlines()


def _fitted(
    table: doc.Table, width: int
) -> Iterator[tuple[doc.Column, Sequence[doc.Cell], list[str]]]:
    """A narrow screen gets rounded counts, then fewer columns, then shorter text and bars."""
    filled = list(table.filled())
    bars = (
        filled.pop() if isinstance(table.rows[0][-1], doc.Bar) and not filled[-1][0].name else None
    )
    for rounded, minor in ((False, True), (True, True), (True, False)):
        kept = [(column, cells) for column, cells in filled if minor or not column.minor]
        texts = [[_text(cell, rounded) for cell in (c.name, *cells)] for c, cells in kept]
        widths = [max(map(_width, each)) for each in texts]
        wanted = (min(size, c.room or size) + 2 for size, (c, _) in zip(widths, kept, strict=True))
        if sum(wanted) + (_BAR // 2 if bars else -2) <= width:
            break
    spare = width - sum(widths) - 2 * len(widths)
    for (column, cells), each, size in zip(kept, texts, widths, strict=True):
        if column.room:
            room = min(size, max(size + spare + (-6 if bars else 2), 10))
            each[1:] = [_cut(text, room, column.keep_end) for text in each[1:]]
            spare += size - room
        yield column, cells, each
    if bars and spare >= 3:
        yield *bars, ["", *(doc.text_of(cell, min(spare, _BAR)) for cell in bars[1])]


def _text(cell: doc.Cell, rounded: bool) -> str:
    return words.short(cell) if rounded and isinstance(cell, int) else _flat(doc.text_of(cell))


def _style(cell: doc.Cell) -> str:
    match cell:
        case doc.Styled(_, str(name)) | doc.Badge(name):
            return _STYLES.get(name, "")
    return "cyan" if isinstance(cell, doc.Bar) else ""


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
