"""From results to rates and a verdict, in one pass that keeps no result."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

from retold.evals.reading import stats
from retold.evals.reading.results import NO_SPEND, Gate, Manifest, Planned, Result, Variant
from retold.model.value import Value
from retold.session.spend import Spend

GateVerdict = Literal["passed", "failed", "inconclusive"]


class Figures(Value, frozen=True):
    """How one figure is spread over the scored cases."""

    count: int
    mean: float
    min: float
    median: float
    p95: float
    max: float


class CheckCount(Value, frozen=True):
    """How many cases one check passed, failed and could not judge."""

    check: str
    passed: int
    failed: int
    na: int


class Counts(Value, frozen=True, omit_defaults=False):
    """How many cases had each verdict, and what they spent."""

    passed: int
    failed: int
    na: int
    """With the cases that were never run, since nothing is known of those either."""
    skipped: int
    not_run: int
    retries: int
    pass_rate: float | None
    """Of the cases that passed or failed. None if there are none."""
    spend: Spend
    judge_spend: Spend

    @property
    def scored(self) -> int:
        return self.passed + self.failed


class VariantSummary(Counts, frozen=True):
    """The rates of one variant."""

    variant: Variant
    samples: int
    """Those with a scored trial. The interval rests on this number."""
    trials: int
    interval: tuple[float, float] | None
    pass_at_k: float | None
    """With k the number of trials: the share of samples with a trial that passed."""
    pass_all_k: float | None
    """Both are None if a scored sample has fewer than k scored trials."""
    pass_all: dict[str, float]
    """pass^k by k, up to the fewest scored trials that a scored sample has."""
    flaky: list[str]
    """The samples that both passed and failed."""
    checks: list[CheckCount]
    duration_ms: Figures | None
    metrics: dict[str, Figures]
    skip_reason: str | None


class Summary(Counts, frozen=True):
    """The verdict on a whole eval, and the counts behind it."""

    verdict: GateVerdict
    reason: str
    """Why the gate gave this verdict."""
    gate: Gate
    variants: list[VariantSummary]


def summarise(
    manifest: Manifest, results: Iterable[Result], is_unrecorded: Callable[[str], bool]
) -> Summary:
    tallies = {v.label: _Tally(p, v) for p in manifest.evals for v in p.variants}
    stale = 0
    for result in results:
        tallies[result.case.variant.label].add(result)
        stale += result.stale
    gate = manifest.gate
    variants = [tally.summary() for tally in tallies.values()]
    passed, failed, na, skipped, not_run, retries = (
        sum(getattr(variant, name) for variant in variants) for name in Counts.__struct_fields__[:6]
    )
    verdict, reason = _verdict(variants, manifest, na, passed + failed)
    if vacuous := next(
        (t for t in tallies.values() if t.by_absence and is_unrecorded(t.variant.eval)), None
    ):
        gated = f"; also, {reason}" if verdict != "passed" else ""
        verdict, reason = (
            "inconclusive",
            unseen(str(vacuous.by_absence), vacuous.variant.eval) + gated,
        )
    if manifest.stopped and not_run:
        reason = f"{manifest.stopped}; {reason}"
    if stale:
        # Allowing N/A cases is for outages. These would be N/A at every run.
        verdict = "inconclusive"
        reason = f"the recording is stale for {stale:,} of the cases; run it again with --record"
    return Summary(
        *(passed, failed, na, skipped, not_run, retries),
        pass_rate=passed / (passed + failed) if passed + failed else None,
        spend=sum((variant.spend for variant in variants), NO_SPEND),
        judge_spend=sum((variant.judge_spend for variant in variants), NO_SPEND),
        verdict=verdict,
        reason=reason,
        gate=gate,
        variants=variants,
    )


def _verdict(
    variants: list[VariantSummary], manifest: Manifest, na: int, scored: int
) -> tuple[GateVerdict, str]:
    gate = manifest.gate
    needed = f"{gate.min_pass * 100:g}%"
    excused = na <= (gate.max_na if gate.max_na >= 1 else gate.max_na * (na + scored) + 1e-9)
    below = [
        f"{v.variant.label} is below the required pass rate of {needed}"
        for v in variants
        if v.scored and not _reaches(v, 0 if excused else v.na, gate)
    ]
    if not excused and not (below and manifest.of_logs):
        counted = f"{na:,} of {na + scored:,} cases are N/A"
        if below:
            return "inconclusive", f"{counted}, and it would fail in any case: {below[0]}"
        return "inconclusive", f"{counted}; --max-na allows some"
    if below:
        return "failed", below[0]
    if empty := [v for v in variants if not v.scored and (v.na or not scored)]:
        return "inconclusive", f"no case of {empty[0].variant.label} was scored"
    return (
        "passed",
        "every scored case passed" if gate.min_pass == 1 else f"{needed} or more passed",
    )


def unseen(check: str, eval: str) -> str:
    """Why a pass by absence counts for nothing in an eval that is unrecorded."""
    return (
        f"{check} passed, but no case of {eval} showed a request or a call. "
        "Record them, or return a Transcript"
    )


def _reaches(counts: Counts, more: int, gate: Gate) -> bool:
    """Had this many more cases passed."""
    return (counts.passed + more) / (counts.scored + more) >= gate.min_pass - 1e-12


class _Tally:
    def __init__(self, planned: Planned, variant: Variant) -> None:
        self.planned, self.variant = planned, variant
        self.verdicts = dict.fromkeys(("passed", "failed", "na", "skipped"), 0)
        self.retries = 0
        self.spend = self.judge_spend = NO_SPEND
        self.passes: dict[str, int] = defaultdict(int)
        self.scored: dict[str, int] = defaultdict(int)
        self.checks = [[0, 0, 0] for _ in planned.checks]
        self.durations = array("d")
        self.metrics: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.skip_reason: str | None = None
        self.by_absence: str | None = None
        """A check that passed because something was not seen, in a case that showed nothing."""

    def add(self, result: Result) -> None:
        self.verdicts[result.verdict] += 1
        self.retries += result.attempts - 1
        if result.spend != NO_SPEND:
            self.spend += result.spend
        if result.judge_spend != NO_SPEND:
            self.judge_spend += result.judge_spend
        for counts, score in zip(self.checks, result.scores, strict=False):
            counts[2 if score.na else 0 if score.passed else 1] += 1
        if not result.seen and not self.by_absence:
            for label, score in zip(self.planned.checks, result.scores, strict=False):
                if score.by_absence and score.passed:
                    self.by_absence = self.by_absence or label
        if result.verdict == "skipped":
            self.skip_reason = result.error
        elif result.verdict != "na":
            self.scored[result.case.sample] += 1
            self.passes[result.case.sample] += result.verdict == "passed"
            if result.duration_ms is not None:
                self.durations.append(result.duration_ms)
            for name, value in result.metrics.items():
                self.metrics[name].append(value)

    def summary(self) -> VariantSummary:
        passed, failed, na, skipped = self.verdicts.values()
        k, samples = self.planned.trials, len(self.scored)
        not_run = self.planned.samples * k - sum(self.verdicts.values())
        rate = passed / (passed + failed) if samples else None
        kinds = Counter(zip(self.passes.values(), self.scored.values(), strict=True))
        fewest = min(self.scored.values(), default=0)

        def mean(chance: Callable[[int, int, int], float], k: int) -> float:
            return sum(chance(*kind, k) * n for kind, n in kinds.items()) / samples

        pass_all = {str(n): mean(stats.pass_all_k, n) for n in range(1, fewest + 1)}
        return VariantSummary(
            *(passed, failed, na + not_run, skipped, not_run, self.retries),
            pass_rate=rate,
            spend=self.spend,
            judge_spend=self.judge_spend,
            variant=self.variant,
            samples=samples,
            trials=k,
            interval=None if rate is None else stats.wilson(rate, samples),
            pass_at_k=mean(stats.pass_at_k, k) if fewest >= k else None,
            pass_all_k=pass_all.get(str(k)),
            pass_all=pass_all,
            flaky=[id for id, count in self.passes.items() if 0 < count < self.scored[id]],
            checks=[
                CheckCount(label, *counts)
                for label, counts in zip(self.planned.checks, self.checks, strict=True)
            ],
            duration_ms=_figures(self.durations) if self.durations else None,
            metrics={name: _figures(values) for name, values in sorted(self.metrics.items())},
            skip_reason=self.skip_reason,
        )


def _figures(values: Iterable[float]) -> Figures:
    ordered = sorted(values)
    mean = math.fsum(value / len(ordered) for value in ordered)
    return Figures(len(ordered), mean, *(stats.percentile(ordered, s) for s in (0, 0.5, 0.95, 1)))
