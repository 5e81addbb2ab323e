"""An eval's figures in words, the same in every medium."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from retold.evals.compare import Comparison
from retold.evals.results import Case
from retold.evals.summary import Counts, VariantSummary

VERDICTS = {"passed": "pass", "failed": "FAIL", "na": "n/a", "skipped": "skip"}


def percent(share: float | None) -> str:
    """Never 100% or 0% for what is only close to them."""
    if share is None:
        return "no rate"
    shown = share if share in (0, 1) else min(0.999, max(0.001, share))
    return f"{shown * 100:.1f}".removesuffix(".0") + "%"


def interval(variant: VariantSummary) -> str:
    return " to ".join(map(percent, variant.interval or ()))


def counts(of: Counts) -> str:
    unrun = f" ({of.not_run:,} not run)" * bool(of.not_run)
    parts = [f"{of.passed:,} passed", f"{of.failed:,} failed"]
    parts += [f"{of.na:,} n/a{unrun}"] * bool(of.na)
    return ", ".join(parts + [f"{of.skipped:,} skipped"] * bool(of.skipped))


def headline(c: Comparison) -> str:
    if c.difference is None or c.interval is None or c.p_value is None:
        return "undecided: no sample was scored on both sides"
    low, high, change = (f"{value * 100:+.1f}" for value in (*c.interval, c.difference))
    p = "p < 0.001" if c.p_value < 0.001 else f"p = {c.p_value:.3f}"
    return (
        f"{c.verdict}: {change} points of pass rate ({c.level:.0%} interval {low} to {high}; "
        f"{p}; {c.pairs:,} paired sample{'s' * (c.pairs != 1)})"
    )


def some(names: Iterable[str], limit: int = 10) -> str:
    listed = list(names)
    more = len(listed) - limit
    return ", ".join(listed[:limit]) + f" and {more:,} more" * (more > 0)


def show_command(folder: Path | str, case: Case) -> str:
    return shlex.join(["retold", "show", str(folder), "--case", case.key])
