"""What the listed sessions spent, in all and over time. A bar leads to its day's sessions."""

from collections.abc import Callable
from datetime import date

from retold.catalog.results import Listed, Row
from retold.render import words
from retold.render.html.chart import Point, chart, short
from retold.render.html.markup import Child, el
from retold.render.html.page import spend_tiles, tiles
from retold.server.viewer.address import Address
from retold.server.viewer.shelf import Shelf

MAX_DAYS = 180
"""A longer time is charted by the month."""
FEWEST_BARS, MAX_BARS = 7, 240


def usage(shelf: Shelf, sessions: list[Listed], at: Address) -> Child:
    span = max(one.last_active_at for one in sessions) - min(one.started_at for one in sessions)
    by = "day" if span.days <= MAX_DAYS else "month"
    report = shelf.usage(by, at.filters)
    rows = {row.key: row for row in report.rows if row.key != "unknown"}
    periods = _periods(min(rows), max(rows), 1 if at.get("since") else FEWEST_BARS) if rows else []

    def points(figure: Callable[[Row], float | None]) -> list[Point]:
        return [
            Point(key, figure(rows[key]), at.changed(since=key, until=key))
            if key in rows
            else Point(key, 0)
            for key in periods
        ]

    tokens = points(lambda row: row.input_tokens + row.output_tokens if row.reported else None)
    counts = [
        ("Sessions", f"{len(sessions):,}", ""),
        ("Tool calls", f"{report.total.tool_calls:,}", ""),
    ]
    return tiles([*counts, *spend_tiles(report.total.spend)]), el(
        "div.charts",
        chart(f"Tokens per {by}", tokens, short, "bars"),
        chart(f"Cost per {by}", points(lambda row: row.cost_usd), words.dollars, "bars"),
    )


def _periods(first: str, last: str, fewest: int) -> list[str]:
    """Every day or month up to the last, so that idle ones show as gaps."""
    periods = [last]
    while (periods[-1] > first or len(periods) < fewest) and len(periods) < MAX_BARS:
        start = date.fromisoformat(f"{periods[-1]}-01"[:10]).toordinal()
        periods.append(date.fromordinal(max(1, start - 1)).isoformat()[: len(last)])
    return periods[::-1]
