"""An eval's figures in words, the same in every medium."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from retold.evals.reading.compare import Comparison, Flip, Measure, Side
from retold.evals.reading.results import Case
from retold.evals.reading.summary import Counts, VariantSummary
from retold.reports.words import dollars, plural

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
    """The verdict, with the measure that it rests on."""
    if c.reason:
        return f"{c.verdict}: {c.reason}"
    m = c.measures[0]
    several = len(c.after.variants) > 1
    where = f" in {m.variant}" if m.variant and several else ""
    low, high = (f"{end * 100:+.1f}" for end in m.interval)
    return (
        f"{c.verdict}: {points(m.difference)} points of {m.check or 'pass rate'}{where} "
        f"({c.level:.0%} interval {low} to {high}; {p_value(m)}; "
        f"{plural(m.pairs, 'paired sample')})"
    )


def points(change: float) -> str:
    """Never +0.0 for what did change."""
    return f"{change * 100:+.1g}" if 0 < abs(change) < 0.0005 else f"{change * 100:+.1f}"


def p_value(measure: Measure) -> str:
    return "p < 0.001" if measure.p_value < 0.001 else f"p = {measure.p_value:.3f}"


MEASURE_HEADERS = ["", "Eval", "Measure", "Before", "After", "Points", "Fell", "Rose", "Test"]


def measure_rows(c: Comparison) -> list[list[str]]:
    """Of those that moved. Where no verdict can be given, no measure shows one."""
    return [
        [
            "undecided" if c.reason else m.verdict,
            m.variant or "all variants",
            m.check or "pass rate",
            *(f"{mean:.3g}" if m.check else percent(mean) for mean in (m.before, m.after)),
            points(m.difference),
            f"{m.fell:,}",
            f"{m.rose:,}",
            p_value(m),
        ]
        for m in c.measures
        if m.fell or m.rose
    ]


def flip_figures(flip: Flip) -> list[str]:
    """Before and after: the trials that passed, or the mean where those do not show the change."""
    sides = flip.before, flip.after
    if all(side.value == side.passed / side.scored for side in sides):
        return [f"{side.passed}/{side.scored}" for side in sides]
    return [f"{side.value:.4g}" for side in sides]


def left_out(c: Comparison) -> Iterator[tuple[str, list[str]]]:
    """Each list of what could not be compared like for like, with its caption."""
    for name, side in ("before", c.before), ("after", c.after):
        yield f"Scored only {name}", side.unmatched
        yield f"Checked only {name}", side.unmatched_checks
        yield f"Run only {name}", side.unmatched_variants
        if side.unmatched_trials:
            yield f"Tried only {name}", [f"{plural(side.unmatched_trials, 'trial')} of each sample"]
    yield "Paired, though the sample was edited", c.edited
    yield "Paired, though the check was edited", c.edited_checks


def cost_per_case(side: Side) -> str:
    if side.cost_per_case is None:
        return "unknown"
    return ("≥ " if side.spend.lower_bound else "") + dollars(side.cost_per_case)


def roughly(c: Comparison) -> str:
    """What goes before the change in cost."""
    return "about " if c.before.spend.lower_bound or c.after.spend.lower_bound else ""


def some(names: Iterable[str], limit: int = 10) -> str:
    listed = list(names)
    more = len(listed) - limit
    return ", ".join(listed[:limit]) + f" and {more:,} more" * (more > 0)


def show_command(folder: Path | str, case: Case) -> str:
    return shlex.join(["retold", "show", str(folder), "--case", case.key])
