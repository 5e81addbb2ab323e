"""Markdown as HTML. Tags in it stay text, images are never loaded, and links are the web's."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from retold.model.blocks import Citation
from retold.reports.html.markup import Html, el, is_web, link
from retold.reports.words import MAX_MARKDOWN, inert

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token
    from pygments.lexer import Lexer

MAX_NESTING = 24
MAX_HIGHLIGHTED = 20_000
"""Longer code is shown plain: a lexer can be slow on what is not its language."""

# A footnote's number travels through the parser between two marks that it takes for punctuation.
_FOOTNOTE = re.compile("\u2e20([0-9]{1,5})\u2e21")
_FOOTNOTE_OR_URL = re.compile(rf"{_FOOTNOTE.pattern}|https?://[^\s<>\"\u2e20]*[\w/=]")
_MARKED_UP = re.compile(r"^(?:```|#{1,4} \w|\*\*\w)", re.MULTILINE)


def typed(text: str) -> Html:
    """Text that is seldom meant as Markdown, such as a prompt: `__init__` must stay as it is."""
    return prose(text) if _MARKED_UP.search(text) else el("div.plain", text.strip())


def prose(text: str, citations: Sequence[Citation] = (), places: Sequence[int] = ()) -> Html:
    sources: dict[str, tuple[int, Citation]] = {}
    marks: dict[int, dict[int, None]] = {}
    for citation, place in zip(citations, places, strict=True):
        name = citation.url or citation.title or ""
        number, _ = sources.setdefault(name, (len(sources) + 1, citation))
        marks.setdefault(place, {})[number] = None
    cited = [citation for _, citation in sources.values()]
    parser = _parser()
    tokens = parser.parse(inert(_with_marks(text, marks))) if len(text) <= MAX_MARKDOWN else []
    # The parser drops what is nested past its limit.
    if not tokens or max([token.level for token in tokens]) >= MAX_NESTING - 1:
        return el("div.plain", text) + footnotes(cited)
    html = parser.renderer.render(tokens, parser.options, {"cited": cited})
    if cited:
        # Those that are left fell inside code.
        html = _FOOTNOTE.sub("", html)
    return el("div.prose", html.encode(errors="replace")) + footnotes(cited)


def footnotes(citations: Sequence[Citation]) -> Html:
    items = [
        el("li", link(c.url or "", c.title or c.url or "a document"), el("small", _site(c)))
        for c in citations
    ]
    return el("ol.footnotes", items) if items else b""


def _site(citation: Citation) -> str:
    return (citation.url or "").partition("://")[2].partition("/")[0] if citation.title else ""


def _with_marks(text: str, marks: dict[int, dict[int, None]]) -> str:
    pieces, start = [], 0
    for end, numbers in marks.items():
        passage = text[start:end].rstrip()
        start += len(passage)
        # On the same line, a mark would keep a fence from closing.
        pieces.append(f"{passage}\n" if passage.endswith("```") else passage)
        pieces += [f"\u2e20{number}\u2e21" for number in numbers]
    return "".join([*pieces, text[start:]])


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    options = {"breaks": True, "highlight": _highlight, "maxNesting": MAX_NESTING}
    # An entity could spell a character that was stripped, and an unused reference would vanish.
    parser = MarkdownIt("js-default", options).disable(["image", "entity", "reference"])
    parser.add_render_rule("text", _text)
    for rule in ("link_open", "link_close"):
        parser.add_render_rule(rule, _link)
    for rule in ("th_open", "td_open"):
        parser.add_render_rule(rule, _cell)
    return parser


def _text(renderer: Any, tokens: Sequence["Token"], at: int, options: Any, env: Any) -> str:
    text = tokens[at].content
    if env.get("in_link") or not (env["cited"] or "://" in text):
        return str(type(renderer).text(renderer, tokens, at, options, env))
    pieces: list[str | Html] = []
    start = 0
    for found in _FOOTNOTE_OR_URL.finditer(text):
        pieces.append(text[start : found.start()])
        start = found.end()
        if found[1] is None:
            pieces.append(link(found[0], found[0]))
        elif 0 < int(found[1]) <= len(env["cited"]):
            source = env["cited"][int(found[1]) - 1]
            pieces.append(el("sup", link(source.url or "", found[1]), title=source.title))
    return el("span", pieces, text[start:]).decode()


def _link(renderer: Any, tokens: Sequence["Token"], at: int, options: Any, env: Any) -> str:
    token = tokens[at]
    env["in_link"] = token.nesting == 1
    if env["in_link"]:
        url = str(token.attrs["href"])
        # Agents link to files by path, which means nothing here but is worth seeing.
        outward = {"href": url, "rel": "noreferrer", "target": "_blank"} if is_web(url) else {}
        token.attrs = {"title": url, **outward}
    return str(renderer.renderToken(tokens, at, options, env))


def _cell(renderer: Any, tokens: Sequence["Token"], at: int, options: Any, env: Any) -> str:
    """The page's policy allows no `style` attribute."""
    if style := tokens[at].attrs.pop("style", None):
        tokens[at].attrs["class"] = str(style).removeprefix("text-align:")
    return str(renderer.renderToken(tokens, at, options, env))


def _highlight(code: str, language: str, _: str) -> str:
    """Empty where the parser should escape the code itself."""
    if not language or len(code) > MAX_HIGHLIGHTED or not (lexer := _lexer(language)):
        return ""
    from pygments import highlight
    from pygments.formatters.html import HtmlFormatter

    return str(highlight(_FOOTNOTE.sub("", code), lexer, HtmlFormatter(nowrap=True)))


@lru_cache(256)
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name

    try:
        return get_lexer_by_name(language, stripnl=False)
    except ValueError:
        return None
