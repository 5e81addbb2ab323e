"""The frame of every page, and the figures that pages share.

A page needs no other file, and its policy lets it load or run none.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from retold.model.value import json_text
from retold.reports import words
from retold.reports.document import Tile
from retold.reports.html.markup import Child, Html, around, el, joined
from retold.reports.words import short
from retold.session.spend import Spend

_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E"
    "%3Crect width='16' height='16' rx='4' fill='%234f5bd5'/%3E"
    "%3Cpath d='M4 5h8M4 8h5M4 11h7' stroke='white' stroke-width='1.5'/%3E%3C/svg%3E"
)
_KEYS = {
    "j k": "Next and previous row",
    "n p": "Next and previous run",
    "e": "Next error",
    "Enter": "Open or close the row",
    "o": "Open or close everything",
    "c": "Conversation only",
    "/": "Search",
    "t": "Light or dark",
    "?": "These keys",
}


def page(
    title: str,
    *content: Child,
    home: str | None = None,
    controls: Child = None,
    live: str | None = None,
) -> Html:
    """`home` is the address of the viewer's list, and `live` the one to ask for changes."""
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=policy(served=home is not None)),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("meta", name="referrer", content="no-referrer"),
        el("meta", http_equiv="x-dns-prefetch-control", content="off"),
        el("title", title),
        el("link", rel="icon", href=_ICON),
        el("style", _asset("css")),
        el("script", _asset("js")),
    )
    bar = el(
        "header.bar",
        el("a.brand", "retold", href=home),
        el("a.title", title, href="#"),
        el("span.live", role="status") if live else None,
        controls,
        button("theme", "◐", "Light or dark (t)"),
        button("keys", "?", "Keys (?)"),
    )
    keys = (el("dt", (el("kbd", key) for key in k.split())) + el("dd", v) for k, v in _KEYS.items())
    help = el("dialog", el("h2", "Keys"), el("dl", keys))
    body = around("body", bar, help, *content, data_live=live)
    return joined(b"<!doctype html>", around("html", head, body, lang="en"))


def policy(served: bool) -> str:
    """The second line of defence: were any text to become markup, it could still do nothing."""
    css, js = (b64encode(sha256(_asset(kind)).digest()).decode() for kind in ("css", "js"))
    own = "'self'" if served else "'none'"
    return (
        f"default-src 'none'; style-src 'sha256-{css}'; script-src 'sha256-{js}'; img-src data:; "
        f"media-src data:; base-uri 'none'; connect-src {own}; form-action {own}"
    )


def button(action: str, text: str, title: str) -> Html:
    return el("button", text, type="button", data_action=action, title=title, aria_label=title)


READING_CONTROLS = (
    el("input.find", type="search", placeholder="Find", aria_label="Find in this page"),
    el("output.found"),
    button("conversation", "Conversation", "Conversation only (c)"),
    button("open", "Expand", "Open or close everything (o)"),
    button("end", "↓", "Go to the end, and stay there as it grows (End)"),
)


def byline(parts: Iterable[Child]) -> Html:
    return el("p.byline", (el("span", part) for part in parts if part))


@cache
def _asset(kind: str) -> Html:
    # Read as text, since a browser hashes it after turning CRLF into LF.
    files = sorted((Path(__file__).parent / "assets").glob(f"*.{kind}"))
    return "".join(file.read_text("utf-8") for file in files).encode()


class Point(NamedTuple):
    label: str
    value: float | None
    """None is unknown, and leaves a gap."""
    href: str | None = None


def chart(
    title: str,
    points: Sequence[Point],
    spell: Callable[[float], str],
    shape: Literal["bars", "area"],
) -> Html:
    """In SVG. It stretches to any width, so its labels are HTML around it."""
    top = max((point.value or 0 for point in points), default=0)
    if top <= 0 or len(points) < 2:
        return b""
    gap = max(0.1, 0.5 - len(points) / 24) if shape == "bars" and len(points) < 150 else 0
    path = "".join(
        f"M{x + gap:g} 100v-{max(1, 100 * point.value / top):.1f}h{1 - 2 * gap:g}V100z"
        for x, point in enumerate(points)
        if point.value
    )
    tips = [
        (f"{point.label}: {'unknown' if point.value is None else spell(point.value)}", point.href)
        for point in points
    ]
    peak = f"peak {spell(top)}"
    drawing = el(
        "svg",
        el("rect", width="0", height="100"),
        el("path", d=path),
        viewBox=f"0 0 {len(points)} 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title}, {peak}",
        data_points=json_text(tips),
    )
    ends = points[0].label, points[-1].label
    return el(
        "figure.chart",
        el("figcaption", el("b", title), el("output", peak, data_rest=peak)),
        drawing,
        el("div.axis", (el("span", label) for label in ends)),
    )


def when(time: datetime | None) -> Html:
    shown = words.local_time(time)
    return el("time", shown, datetime=time.isoformat()) if time and shown else b""


def badge(status: str) -> Html:
    return el("span.badge", words.status(status), data_status=status)


def tiles(figures: Iterable[Tile]) -> Html:
    drawn = (
        el("div", el("dt", tile.name), el("dd", tile.figure), el("dd.remark", tile.remark))
        for tile in figures
    )
    return el("dl.tiles", drawn)


def spend_tiles(spend: Spend) -> list[Tile]:
    cost = Tile("Cost", words.brief_cost(spend), words.unpriced(spend))
    if not spend.reported:
        return [Tile("Tokens", "unknown"), cost]
    at_least = "≥ " if spend.lower_bound else ""
    share = spend.cache_read_tokens / (spend.input_tokens or 1)
    cached = f"{share:.0%} cached" if share else ""
    reasoning = f"{short(spend.reasoning_tokens)} reasoning" if spend.reasoning_tokens else ""
    return [
        Tile("Tokens in", at_least + short(spend.input_tokens), cached),
        Tile("Tokens out", at_least + short(spend.output_tokens), reasoning),
        cost,
    ]
