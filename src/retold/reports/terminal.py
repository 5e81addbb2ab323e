"""A session in the terminal: styled with Markdown on a screen, and plain text in a pipe."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from retold.model.blocks import Media, Reasoning, ToolResult
from retold.model.history import Datum, Message
from retold.model.value import json_text
from retold.reports import words
from retold.reports.inert import inert
from retold.reports.outline import Entry, Mark, Piece, RunStart, Tool, Words, outline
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


class Line(NamedTuple):
    """Text after a sign that hangs in the margin. `rule`, `markdown` and `clip` are layouts."""

    text: str = ""
    style: str = ""
    sign: str = ""
    sign_style: str = ""
    layout: str = "wrap"
    indent: int = 0


class Details(NamedTuple):
    tools: bool = False
    """Arguments and results in full, subagents' work, and what the harness added."""
    reasoning: bool = False


def lines(session: Session, details: Details, only: Run | None = None) -> Iterator[Line]:
    yield Line(words.one_line(session.title) or "Untitled session", "bold", layout="clip")
    yield Line(" · ".join(words.byline(session)), "dim")
    for entry in outline(session, only):
        yield from _entry(entry, details)
    yield Line()
    yield Line(layout="rule")
    yield Line(" · ".join(words.footer(only or session)), "dim")


def plain(shown: Iterable[Line]) -> Iterator[str]:
    for line in shown:
        text = inert(line.text)
        if line.layout == "rule":
            text = f"── {text} ──" if text else "──"
        margin = " " * line.indent + (f"{line.sign} " if line.sign else "")
        yield (margin + text.replace("\n", "\n" + " " * len(margin))).rstrip() + "\n"


def print_styled(shown: Iterable[Line]) -> None:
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
        margin = " " * line.indent + (f"{line.sign} " if line.sign else "")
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


def _entry(entry: Entry, details: Details) -> Iterator[Line]:
    match entry:
        case RunStart(number, run):
            took = None if run.duration_ms is None else words.duration(run.duration_ms)
            yield Line()
            yield Line(
                " · ".join(filter(None, [f"Run {number}", words.outcome(run), took])), layout="rule"
            )
        case Words(message, text, citations):
            yield from _words(message, text.strip(), details)
            for url in dict.fromkeys(citation.url for citation in citations if citation.url):
                yield Line(url, "dim", "↗", "dim", "clip", 2)
        case Tool():
            yield from _tool(entry, details)
        case Piece(_, Reasoning(text)):
            if details.reasoning and text.strip():
                yield Line(text.strip(), "dim italic", "∴", "dim")
        case Piece(_, Media() as media):
            yield Line(
                f"[{media.name or media.uri or 'attached'}: {media.media_type}]", "dim", indent=2
            )
        case Piece(_, ToolResult() as result):
            if result.text.strip():
                yield _aside(result.text, "↳", details)
        case Datum(tool, payload):
            yield Line(
                f"{tool} {json_text(payload)}",
                "",
                "◆",
                "blue",
                "wrap" if details.tools else "clip",
                2,
            )
        case Mark(kind, text):
            style = _MARKS.get(kind, "dim")
            yield Line(words.one_line(text, 300), style, "!" if kind == "error" else "·", style)
        case Session():
            yield from _subagent(entry, details)


def _words(message: Message, text: str, details: Details) -> Iterator[Line]:
    faded = "" if message.counts else "dim"
    if message.origin == "person":
        yield Line(text, faded or "bold", ">", "bold cyan")
    elif message.origin == "model":
        yield Line(text, faded, "●", faded or "cyan", "markdown")
    else:
        yield _aside(f"{message.origin}: {text}", "·", details)


def _aside(text: str, sign: str, details: Details) -> Line:
    if details.tools:
        return Line(text, "dim", sign, "dim")
    return Line(words.one_line(text, 120), "dim", sign, "dim", "clip")


def _tool(tool: Tool, details: Details) -> Iterator[Line]:
    call = tool.call
    sign, colour = ("◆", "blue") if call.emit else _STATUS[call.status]
    faded = "" if tool.message.counts else "dim"
    failed = call.status in ("error", "denied") and not details.tools
    text = f"{words.one_line(call.block.name)}  {words.gist(call, 60 if failed else 120)}"
    if failed:
        text += f"  → {words.one_line(call.results[-1].text, 80)}"
    yield Line(text, faded, sign, faded or colour, "clip", 2)
    if details.tools:
        given = call.block.input
        arguments = given if isinstance(given, str) else msgspec.json.format(json_text(given))
        yield Line(arguments, "dim", "→", "dim", indent=4)
    for subagent in tool.subagents:
        yield from _subagent(subagent, details)
    for result in call.results if details.tools else ():
        yield Line(result.text or "(no text)", "dim", "←", "dim", indent=4)


def _subagent(subagent: Session, details: Details) -> Iterator[Line]:
    summary = (
        f"subagent {subagent.meta.id}: {words.calls(subagent)}, {words.cost(subagent.spend())}"
    )
    yield Line(summary, "dim", "↳", "dim", "clip", 4)
    for entry in outline(subagent) if details.tools else ():
        if not isinstance(entry, RunStart):
            yield from (line._replace(indent=line.indent + 6) for line in _entry(entry, details))
