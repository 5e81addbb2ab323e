"""What two saved evals have in common: their variants, checks and cases, side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from retold.errors import RetoldError
from retold.evals.results import CaseVerdict, Result, Variant, digests_differ
from retold.evals.saved import SavedEval
from retold.scoring.score import verdict
from retold.session.spend import Spend


class Graded(NamedTuple):
    """As much of a result as a comparison keeps, by the checks that both sides have."""

    number: int
    verdict: CaseVerdict
    values: tuple[float | None, ...]
    """Of each of those checks. None where it gave no score."""
    passes: tuple[bool, ...]
    whole: bool
    """Whether it was scored, and by every check that applies."""
    spend: Spend
    duration_ms: int | None


Trials = dict[int, Graded]
"""One sample's cases, by trial."""


class Half:
    """One side of a pair of variants."""

    def __init__(self, saved: SavedEval, variant: Variant) -> None:
        self.saved, self.variant = saved, variant
        self.planned = next(p for p in saved.manifest.evals if p.name == variant.eval)
        self.checks = places_of(self.planned.checks)
        self.places: list[int] = []
        """Where the shared checks are among a result's scores."""
        self.samples: defaultdict[str, Trials] = defaultdict(dict)
        self.verdicts = Counter[CaseVerdict]()
        """By all of its own checks."""

    @property
    def skipped(self) -> bool:
        return self.verdicts.keys() == {"skipped"}

    @property
    def na(self) -> int:
        """With the cases that were never run."""
        unrun = self.planned.samples * self.planned.trials - self.verdicts.total()
        return self.verdicts["na"] + unrun

    def add(self, result: Result) -> None:
        self.verdicts[result.verdict] += 1
        said = result.verdict
        if len(result.scores) == len(self.checks):
            scores = [result.scores[place] for place in self.places]
            if len(scores) < len(self.checks) and result.error is None:
                said = verdict(scores)
            values = tuple([None if score.na else score.value for score in scores])
        else:
            scores, values = [], (None,) * len(self.places)
        unmade = None in values and any(score.na and not score.verified for score in scores)
        self.samples[result.case.sample][result.case.trial] = Graded(
            result.case.number,
            said,
            values,
            tuple([score.passed for score in scores]),
            said in ("passed", "failed") and not unmade,
            result.spend,
            result.duration_ms,
        )

    def sample_ids(self) -> dict[str, None]:
        """In order. A sample that no case reached is among them."""
        return dict.fromkeys([*self.saved.samples.get(self.variant.eval, ()), *self.samples])


class Pair:
    """A variant before and after. Its cases pair by sample and trial.

    Were one trial set against the mean of several, equal runs would differ in one direction more
    often than in the other, and no test of signs would hold its level.
    """

    def __init__(self, before: Half, after: Half) -> None:
        self.before, self.after = before, after
        self.checks = [name for name in before.checks if name in after.checks]
        self.trials = min(before.planned.trials, after.planned.trials)
        for half in before, after:
            half.places = [half.checks[name] for name in self.checks]

    @property
    def label(self) -> str:
        old, new = self.before.variant.label, self.after.variant.label
        return new if old == new else f"{old} → {new}"

    def sample_name(self, id: str) -> str:
        return f"{self.after.variant.eval}/{id}"

    def sample_ids(self) -> list[str]:
        later = self.after.sample_ids()
        return [id for id in self.before.sample_ids() if id in later]

    def cases(self, id: str) -> list[tuple[Graded, Graded]]:
        """The trials of a sample that have a result on both sides."""
        old, new = self.before.samples[id], self.after.samples[id]
        return [(old[trial], new[trial]) for trial in old if trial in new]

    def edited_checks(self) -> Iterator[str]:
        """Those whose name is the same, and whose code is known not to be."""
        old, new = self.before.planned.check_digests, self.after.planned.check_digests
        for name, a, b in zip(self.checks, self.before.places, self.after.places, strict=True):
            if old and new and digests_differ(old[a], new[b]):
                yield name


def pairs_of(
    before: SavedEval, after: SavedEval, models: tuple[str | None, str | None]
) -> tuple[list[Pair], list[Half], list[Half]]:
    """The pairs, and every variant of each side that was asked for, with their cases read."""
    old, new = _halves(before, models[0]), _halves(after, models[1])
    pairs = [Pair(*halves) for halves in _matched(old, new)]
    for saved, halves in (before, old), (after, new):
        by_label = {half.variant.label: half for half in halves}
        for result in saved.results():
            if half := by_label.get(result.case.variant.label):
                half.add(result)
    return [pair for pair in pairs if not (pair.before.skipped or pair.after.skipped)], old, new


def _halves(saved: SavedEval, model: str | None) -> list[Half]:
    every = [variant for planned in saved.manifest.evals for variant in planned.variants]
    found = [v for v in every if model in (None, v.model, v.suffix.removeprefix("@"))]
    if not found and model:
        known = ", ".join(dict.fromkeys(v.suffix or "no model" for v in every))
        raise RetoldError(f"{saved.folder} has no cases for @{model}; it has {known or 'none'}")
    return [Half(saved, variant) for variant in found]


def _matched(old: list[Half], new: list[Half]) -> list[tuple[Half, Half]]:
    names = [name for name in _evals(old) if name in _evals(new)]
    if not names:
        old, new = _run(old), _run(new)
        return [(old[0], new[0])] if len(old) == len(new) == 1 else []
    return [
        pair
        for name in names
        for pair in _within(*([h for h in side if h.variant.eval == name] for side in (old, new)))
    ]


def _within(old: list[Half], new: list[Half]) -> list[tuple[Half, Half]]:
    """Of one eval: the same variants; else one model against another, on the same axes."""
    if same := [(a, b) for a in old for b in new if a.variant.label == b.variant.label]:
        return same
    old, new = _run(old), _run(new)
    if not old or not new or len(old) == len(new) == 1:
        return list(zip(old, new, strict=False))
    alike = [(a, b) for a in old for b in new if a.variant.params == b.variant.params]
    if alike and all(len({half.variant.model for half in side}) == 1 for side in (old, new)):
        return alike
    was, now = (", ".join(half.variant.label for half in side) for side in (old, new))
    raise RetoldError(
        f"{old[0].variant.eval} ran as {was} and then as {now}. Pick one of each: DIR@MODEL"
    )


def _evals(halves: list[Half]) -> dict[str, None]:
    return dict.fromkeys(half.variant.eval for half in halves)


def _run(halves: list[Half]) -> list[Half]:
    """Of several, those that were not skipped for want of a key."""
    if len(halves) < 2:
        return halves
    ran = [v.variant for v in halves[0].saved.summary.variants if v.scored or not v.skipped]
    return [half for half in halves if half.variant in ran]


def places_of(checks: list[str]) -> dict[str, int]:
    """The place of each check by its label, which is numbered from its second use on."""
    uses, places = Counter[str](), {}
    for place, label in enumerate(checks):
        uses[label] += 1
        places[label if uses[label] == 1 else f"{label} #{uses[label]}"] = place
    return places
