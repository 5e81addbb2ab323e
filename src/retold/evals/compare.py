"""Is the second eval better than the first? Samples are paired, so their difficulty cancels."""

from collections.abc import Container
from fractions import Fraction
from typing import Literal

from msgspec.structs import astuple

from retold.errors import RetoldError
from retold.evals import stats
from retold.evals.results import NO_SPEND, Case, Result, Variant
from retold.evals.saved import SavedEval
from retold.model.value import Value
from retold.session.spend import Spend


class Trials(Value, frozen=True):
    """One sample's scored cases on one side."""

    passed: int
    scored: int
    case: Case
    """One to look at: the first that failed, if any did."""
    reason: str

    @property
    def rate(self) -> Fraction:
        return Fraction(self.passed, self.scored)


class Flip(Value, frozen=True):
    sample: str
    """As `eval/id`."""
    before: Trials
    after: Trials


class Side(Value, frozen=True):
    """The figures are of the paired samples alone."""

    folder: str
    variants: list[str]
    pass_rate: float | None
    cases: int
    spend: Spend
    mean_duration_ms: float | None
    na: int
    """Of all its samples."""
    unmatched: list[str]
    """The samples that were scored on this side only."""

    @property
    def cost_per_case(self) -> float | None:
        cost = self.spend.cost_usd
        return None if cost is None or self.spend.unpriced else cost / self.cases


class Comparison(Value, frozen=True):
    verdict: Literal["better", "worse", "undecided"]
    pairs: int
    difference: float | None
    """After minus before, in pass rate. None if nothing could be paired."""
    interval: tuple[float, float] | None
    """It leaves out zero exactly when the verdict is not `undecided`."""
    p_value: float | None
    level: float
    cost_change: float | None
    """For each case, in US dollars. None unless both costs are known."""
    before: Side
    after: Side
    regressed: list[Flip]
    improved: list[Flip]
    edited: list[str]
    """Samples that were paired by id, though their input or `expected` differs."""


class _Sample:
    def __init__(self, first: Case) -> None:
        self.trials = Trials(0, 0, first, "")
        self.spend = NO_SPEND
        self.durations: list[int] = []

    def add(self, result: Result) -> None:
        passed, scored, case, reason = astuple(self.trials)
        if result.verdict == "failed" and passed == scored:
            case, reason = result.case, result.reason
        self.trials = Trials(passed + (result.verdict == "passed"), scored + 1, case, reason)
        self.spend += result.spend
        if result.duration_ms is not None:
            self.durations.append(result.duration_ms)


def compare(
    before: SavedEval, after: SavedEval, models: tuple[str | None, str | None] = (None, None)
) -> Comparison:
    """`models` picks one on each side, where a saved eval has several."""
    chosen = _matched(_variants(before, models[0]), _variants(after, models[1]))
    old, new = _samples(before, chosen[0]), _samples(after, chosen[1])
    flips = [Flip(name, old[name].trials, new[name].trials) for name in old if name in new]
    sides = _side(before, chosen[0], old, new), _side(after, chosen[1], new, old)
    if not flips:
        return Comparison("undecided", 0, None, None, None, stats.LEVEL, None, *sides, [], [], [])
    changes = [flip.after.rate - flip.before.rate for flip in flips]
    p_value, (low, high) = stats.paired(changes)
    costs = [cost for side in sides if (cost := side.cost_per_case) is not None]
    return Comparison(
        "better" if low > 0 else "worse" if high < 0 else "undecided",
        len(flips),
        float(sum(changes) / len(changes)),
        (low, high),
        p_value,
        stats.LEVEL,
        costs[1] - costs[0] if len(costs) == 2 else None,
        *sides,
        regressed=[flip for flip, change in zip(flips, changes, strict=True) if change < 0],
        improved=[flip for flip, change in zip(flips, changes, strict=True) if change > 0],
        edited=[flip.sample for flip in flips if _edited(before, after, flip)],
    )


def _variants(saved: SavedEval, model: str | None) -> list[Variant]:
    every = [v.variant for v in saved.summary.variants if v.scored or not v.skipped]
    found = [v for v in every if model in (None, v.model, v.suffix.removeprefix("@"))]
    if not found and model:
        known = ", ".join(dict.fromkeys(v.suffix or "no model" for v in every))
        raise RetoldError(f"{saved.folder} has no cases for @{model}; it has {known or 'none'}")
    return found


def _matched(old: list[Variant], new: list[Variant]) -> tuple[dict[str, str], dict[str, str]]:
    """For each side, the variants to use by label, each with the name that pairs its samples."""
    if len(old) == len(new) == 1:
        return {old[0].label: new[0].eval}, {new[0].label: new[0].eval}
    chosen: tuple[dict[str, str], dict[str, str]] = ({}, {})
    for name in dict.fromkeys(variant.eval for variant in old + new):
        a, b = ([variant for variant in side if variant.eval == name] for side in (old, new))
        if shared := [variant for variant in a if variant in b]:
            a = b = shared
        elif a and b and len(a + b) > 2 and [v.params for v in a] != [v.params for v in b]:
            raise RetoldError(
                f"{name} ran as {', '.join(v.label for v in a)} and then as "
                f"{', '.join(v.label for v in b)}. Pick one of each: DIR@MODEL"
            )
        for side, variants in zip(chosen, (a, b), strict=True):
            side.update({variant.label: name for variant in variants})
    return chosen


def _samples(saved: SavedEval, chosen: dict[str, str]) -> dict[str, _Sample]:
    samples: dict[str, _Sample] = {}
    for result in saved.results():
        case = result.case
        if case.variant.label in chosen and result.verdict in ("passed", "failed"):
            name = f"{chosen[case.variant.label]}/{case.sample}"
            samples.setdefault(name, _Sample(case)).add(result)
    return samples


def _side(
    saved: SavedEval, chosen: dict[str, str], samples: dict[str, _Sample], paired: Container[str]
) -> Side:
    used = [sample for name, sample in samples.items() if name in paired]
    trials = [sample.trials for sample in used]
    durations = [ms for sample in used for ms in sample.durations]
    return Side(
        str(saved.folder),
        list(chosen),
        float(sum(t.rate for t in trials) / len(trials)) if trials else None,
        sum(t.scored for t in trials),
        sum((sample.spend for sample in used), NO_SPEND),
        sum(durations) / len(durations) if durations else None,
        sum(v.na for v in saved.summary.variants if v.variant.label in chosen),
        [name for name in samples if name not in paired],
    )


def _edited(before: SavedEval, after: SavedEval, flip: Flip) -> bool:
    old, new = before.sample(flip.before.case), after.sample(flip.after.case)
    return (old.turns, old.expected) != (new.turns, new.expected)
