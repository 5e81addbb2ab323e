"""A small chart in SVG. It stretches to any width, so its labels are HTML around it."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from retold.model.value import json_text
from retold.reports.html.markup import Html, el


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


def short(count: float) -> str:
    """1234567 is 1.23M."""
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:,.3g}{letter}" if count < 999e9 else f"{count / size:,.0f}B"
    return f"{count:.0f}"


def error_bar(estimate: float, low: float, high: float) -> Html:
    """An estimate within its interval, on a scale from 0 to 1."""
    return el(
        "svg.interval",
        el("line.track", x1="0", x2="100%", y1="50%", y2="50%"),
        el("line", x1=f"{low:.1%}", x2=f"{high:.1%}", y1="50%", y2="50%"),
        el("circle", cx=f"{estimate:.1%}", cy="50%", r="4.5"),
        aria_hidden="true",
    )
