"""HTML by construction: `bytes` are markup, and a `str` is text, which is always escaped.

Nothing read from a log is `bytes`, so nothing from a log can become markup by an oversight.
"""

import html
import re
from collections.abc import Iterable
from functools import cache

from retold.reports.words import inert

Html = bytes
Child = Html | str | Iterable["Child"] | None

_VOID = frozenset({"img", "input", "meta", "link"})
_WEB = re.compile(r"https?://|mailto:", re.IGNORECASE)


def el(selector: str, *children: Child, **attributes: str | bool | None) -> Html:
    """An element, from `tag.class.class`. In an attribute's name, `_` stands for `-`."""
    start, end = _tags(selector)
    for name, value in attributes.items():
        if value is not None and value is not False:
            text = b"" if value is True else escaped(value).replace(b'"', b"&quot;")
            start += b' %b="%b"' % (name.replace("_", "-").encode(), text)
    pieces = [start, b">"]
    _gather(pieces, children)
    pieces.append(end)
    return b"".join(pieces)


def around(selector: str, *children: Child, **attributes: str | None) -> Child:
    """An element that is not put together yet, to spare a copy of megabytes at every level."""
    end = _tags(selector)[1]
    return el(selector, **attributes).removesuffix(end), children, end


def joined(*children: Child) -> Html:
    pieces: list[Html] = []
    _gather(pieces, children)
    return b"".join(pieces)


def _gather(pieces: list[Html], children: Iterable[Child]) -> None:
    for child in children:
        if isinstance(child, bytes):
            pieces.append(child)
        elif isinstance(child, str):
            pieces.append(escaped(child))
        elif child:
            _gather(pieces, child)


def escaped(text: str) -> Html:
    return html.escape(inert(text), quote=False).encode(errors="replace")


def is_web(url: str) -> bool:
    """Whether a link to it is safe to offer. Any other scheme might run something."""
    return _WEB.match(url) is not None


def link(url: str, text: str) -> Html:
    """A link out of the page, or only its text if the address is not the web's."""
    return (
        el("a", text, href=url, rel="noreferrer", target="_blank") if is_web(url) else escaped(text)
    )


def fold_out(selector: str, summary: Child, *body: Child) -> Html:
    """One line that opens."""
    return el(f"details.{selector}", el("summary", summary), el("div.body", *body))


@cache
def _tags(selector: str) -> tuple[Html, Html]:
    tag, *classes = selector.split(".")
    start = f'<{tag} class="{" ".join(classes)}"' if classes else f"<{tag}"
    return start.encode(), b"" if tag in _VOID else f"</{tag}>".encode()
