"""Figures in words, the same in every medium. Unknown is never written as zero."""

import re
import shlex
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from msgspec.structs import replace

from retold.model.secrets import UNSEEN
from retold.model.value import is_plausible

if TYPE_CHECKING:
    from retold.model.events import Problem
    from retold.session.spend import Spend


MAX_MARKDOWN = 100_000
"""Longer text is shown as it was typed: the parser can be slow on what is not Markdown."""

_UNSEEN = re.compile(UNSEEN)


def inert(text: str) -> str:
    """Text that cannot act on a terminal, or make what is around it read in another order."""
    return _UNSEEN.sub("", text)


def one_line(text: str, limit: int = 100) -> str:
    line = " ".join(inert(text[: limit * 8]).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def masked(count: int) -> str:
    return f"{plural(count, 'secret')} masked"


def status(name: str) -> str:
    return "N/A" if name == "na" else name


def some(names: Sequence[str], limit: int = 10) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def dotted(parts: Iterable[str | None]) -> str:
    return " · ".join(filter(None, parts))


def short(count: float) -> str:
    """1234567 is 1.23M."""
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:,.3g}{letter}" if count < 999e9 else f"{count / size:,.0f}B"
    return f"{count:.0f}"


def percent(share: float | None) -> str:
    """Never 100% or 0% for what is only close to them."""
    if share is None:
        return "no rate"
    shown = share if share in (0, 1) else min(0.999, max(0.001, share))
    return f"{shown * 100:.1f}".removesuffix(".0") + "%"


def local_time(time: datetime | None) -> str:
    """In this machine's zone. Some programs write the year 1 for no time, which has none."""
    return time.astimezone().strftime("%Y-%m-%d %H:%M") if time and is_plausible(time) else ""


def duration(ms: float) -> str:
    if ms < 59_950:
        return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(amount: float) -> str:
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 1e-4 else "<$0.0001"


def tokens(spend: "Spend") -> str:
    if not spend.reported:
        return "tokens unknown"
    cached = f" ({spend.cache_read_tokens:,} cached)" if spend.cache_read_tokens else ""
    at_least = "at least " if spend.lower_bound else ""
    return f"{at_least}{spend.input_tokens:,} tokens in{cached}, {spend.output_tokens:,} out"


def cost(spend: "Spend") -> str:
    amount = brief_cost(spend, "at least {}", "cost unknown")
    return f"{amount} ({unpriced(spend)})" if spend.unpriced else amount


def brief_cost(spend: "Spend", at_least: str = "≥ {}", unknown: str = "unknown") -> str:
    if spend.cost_usd is None:
        return unknown
    amount = dollars(spend.cost_usd)
    return at_least.format(amount) if spend.lower_bound or spend.unpriced else amount


def unpriced(spend: "Spend") -> str:
    return f"no price for {', '.join(spend.unpriced)}" if spend.unpriced else ""


def problems(found: Iterable["Problem"]) -> list[str]:
    """For a report that may be shared: where a log was kept is nobody else's business."""
    return [str(replace(p, file=p.file and PureWindowsPath(p.file).name)) for p in found]


def show_command(path: Path | str, case: str | None = None) -> str:
    return shlex.join(["retold", "show", str(path), *(["--case", case] if case else [])])
