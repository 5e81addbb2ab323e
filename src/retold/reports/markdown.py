"""Sessions and reports as Markdown, to paste into an issue or a pull request.

Prose keeps its own Markdown, but cannot bring in HTML, load an image or swallow what follows.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from retold.model.blocks import Media, Reasoning, ToolResult
from retold.model.history import Datum
from retold.reports import document as doc
from retold.reports import outline, words
from retold.reports.outline import Mark, OutlineEntry, Piece, RunStart, Tool, Words
from retold.reports.words import MAX_MARKDOWN, inert
from retold.session.session import Session

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_SPECIAL = re.compile(r"([\\`*_\[\]<>|&~#!$])")
_SUSPECT = re.compile(r"<|!\[|\]\(|\]:|```|~~~")
_CODE_OR_MARKUP = re.compile(
    r"(^ *(```++|~~~++).*?^ *\2|(?<!`)(`++)[^`\n]+\3)|(<|!(?=\[))", re.DOTALL | re.MULTILINE
)
_SAFE_LINK = re.compile(r"https?:|mailto:|[^:]*$|[^:]*/", re.IGNORECASE)


def markdown(session: Session, notes: list[str]) -> str:
    paragraphs = [
        f"# {literal(outline.title(session))}",
        literal(words.dotted(outline.byline(session))),
        *_paragraphs(session, nested=False),
        "---",
        literal(words.dotted([outline.footer(session), *notes])),
    ]
    return "\n\n".join(paragraphs) + "\n"


def literal(text: str) -> str:
    """Text for one line or table cell, with nothing in it read as Markdown."""
    return _SPECIAL.sub(r"\\\1", " ".join(inert(text).split()))


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"{fence}{language}\n{inert(text)}\n{fence}"


def prose(text: str) -> str:
    text = inert(text).strip()
    if not _SUSPECT.search(text):
        return text
    if len(text) > MAX_MARKDOWN:
        return fenced(text)
    if _is_harmless(text):
        return text
    escaped = _CODE_OR_MARKUP.sub(lambda m: m[1] or ("&lt;" if m[4] == "<" else "\\!"), text)
    # A pattern cannot parse Markdown, so the parser has the last word.
    return escaped if _is_harmless(escaped) else fenced(text)


def _is_harmless(text: str) -> bool:
    env: dict[str, object] = {}
    blocks = _parser().parse(f"{text}\n\n---", env)
    tokens = [*blocks, *(child for block in blocks for child in block.children or ())]
    return (
        blocks[-1].type == "hr"
        and not env.get("references")
        and not any(token.type in ("html_block", "html_inline", "image") for token in tokens)
        and all(_SAFE_LINK.match(str(token.attrs.get("href", ""))) for token in tokens)
    )


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").enable("table")
    # Other renderers may accept any link, so each must be seen here.
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    return parser


def _paragraphs(session: Session, nested: bool) -> Iterator[str]:
    speaker = None
    for entry in outline.entries(session):
        if isinstance(entry, RunStart):
            speaker = None
            if not nested:
                outcome = outline.outcome(entry.run)
                yield f"## Run {entry.number}" + (f" ({outcome})" if outcome else "")
            continue
        if isinstance(entry, Words | Tool):
            message = entry.message
            now = outline.SPEAKERS[message.origin] + (
                "" if message.counts else f" ({message.standing})"
            )
            if now != speaker:
                yield f"**{now}**"
            speaker = now
        yield from _entry(entry)


def _entry(entry: OutlineEntry) -> Iterator[str]:
    match entry:
        case Words(message, text, citations):
            yield prose(text) if message.origin in ("person", "model") else fenced(text)
            if cited := {c.url: c.title for c in citations if c.url}:
                yield "\n".join(
                    f"- {literal(title or '')} {literal(url)}" for url, title in cited.items()
                )
        case Tool(_, call, subagents):
            said = "status unknown" if call.status == "unknown" else call.status
            status = "" if call.status == "ok" or call.emit else f" ({said})"
            yield f"▸ **{literal(call.block.name)}**{status}"
            yield _json(call.block.input)
            for subagent in subagents:
                yield from _entry(subagent)
            yield from (fenced(result.text) for result in call.results if result.text)
        case Piece(_, Reasoning(text)):
            yield _quote(f"*Reasoning*\n\n{prose(text)}")
        case Piece(_, Media() as media):
            yield f"*{literal(f'[{media.name or media.media_type}]')}*"
        case Piece(_, ToolResult() as result) if result.text:
            yield fenced(result.text)
        case Datum(tool, payload):
            yield f"▸ **{literal(tool)}**"
            yield _json(payload)
        case Mark(_, text):
            yield f"*{literal(text)}*"
        case Session():
            heading = f"**Subagent {literal(entry.meta.id)}**"
            yield _quote("\n\n".join([heading, *_paragraphs(entry, nested=True)]))


def _json(value: object) -> str:
    return fenced(outline.indented(value), "" if isinstance(value, str) else "json")


def _quote(text: str) -> str:
    return "> " + text.replace("\n", "\n> ")


def document_markdown(document: doc.Document) -> str:
    paragraphs = [f"### {literal(document.title)}"]
    if end := document.conclusion:
        paragraphs = [f"### {literal(end.subject)} {words.status(end.status)}", literal(end.reason)]
    for section in document.sections:
        drawn = [text for element in doc.for_text(section.elements) for text in _element(element)]
        if drawn and section.title:
            paragraphs.append(f"#### {literal(section.title)}")
        paragraphs += drawn
    paragraphs += [text for note in doc.for_text(document.notes) for text in _element(note)]
    return "\n\n".join(paragraphs) + "\n"


def _element(element: doc.Element) -> Iterator[str]:
    match element:
        case doc.Table(_, [_, *_]):
            columns = [
                [
                    literal(c.name),
                    "---:" if c.figures else "---",
                    *map(literal, map(doc.text_of, cells)),
                ]
                for c, cells in element.filled()
            ]
            yield "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
        case doc.Heading(text, remark):
            yield f"**{literal(text)}** {literal(remark)}".rstrip()
        case doc.Note(text, _, status):
            verdict = f"**{literal(words.status(status))}**: " if status else ""
            yield verdict + literal(text.replace("`", ""))
        case doc.Bullets(caption, items):
            yield literal(caption)
            yield "\n".join(f"- {literal(item)}" for item in items)
        case doc.Excerpt(place, before, match, after):
            yield f"- {literal(f'{place}: {before}{match}{after}')}"
        case doc.Hint(caption, commands):
            yield f"{literal(caption)}:"
            yield fenced("\n".join(commands), "sh")
