"""Is the second eval better than the first? Samples are paired, so their difficulty cancels.

Each variant's pass rate and each of its checks is a measure. One test covers them all, so that a
gain in one cannot hide a loss in another, and many measures raise no more false alarms than one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from math import fsum
from typing import Literal, NamedTuple

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.evals.reading import stats
from retold.evals.reading.results import (
    NO_SPEND,
    Case,
    CaseVerdict,
    Result,
    Variant,
    digests_differ,
)
from retold.evals.reading.saved import SavedEval, decode_sample
from retold.evals.reading.summary import unseen
from retold.model.sample import Sample
from retold.model.value import Value
from retold.scoring.score import Score, verdict
from retold.session.spend import Spend


class PairedCase(NamedTuple):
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


ByTrial = dict[int, PairedCase]
"""One sample's cases, by trial."""


class Half:
    """One side of a pair of variants."""

    def __init__(self, saved: SavedEval, variant: Variant) -> None:
        self.saved, self.variant = saved, variant
        self.planned = next(p for p in saved.manifest.evals if p.name == variant.eval)
        self.checks = places_of(self.planned.checks)
        self.places: list[int] = []
        """Where the shared checks are among a result's scores."""
        self.samples: defaultdict[str, ByTrial] = defaultdict(dict)
        self.verdicts = Counter[CaseVerdict]()
        """By all of its own checks."""
        self.left_out: set[str] = set()
        self.inapplicable: defaultdict[int, set[tuple[str, int]]] = defaultdict(set)
        """The samples and trials that a shared check did not apply to, by its place."""
        self.unseen: str | None = None
        """Why a shared check's passes count for nothing."""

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
        if result.log and said == "skipped":
            self.left_out.add(result.case.sample)
        if len(result.scores) == len(self.planned.checks):
            scores = [self._score(result, place) for place in self.places]
            if (len(scores) < len(result.scores) or self.unseen) and result.error is None:
                said = verdict(scores)
            values = tuple([None if score.na else score.value for score in scores])
        else:
            scores, values = [], (None,) * len(self.places)
        unmade = None in values and any(score.na and not score.verified for score in scores)
        self.samples[result.case.sample][result.case.trial] = PairedCase(
            result.case.number,
            said,
            values,
            tuple([score.passed for score in scores]),
            said in ("passed", "failed") and not unmade,
            result.spend,
            result.duration_ms,
        )

    def _score(self, result: Result, place: int) -> Score:
        score, eval = result.scores[place], self.variant.eval
        if score.na and score.verified:
            self.inapplicable[place].add((result.case.sample, result.case.trial))
        elif (
            score.by_absence and score.passed and not result.seen and self.saved.is_unrecorded(eval)
        ):
            self.unseen = self.unseen or unseen(self.planned.checks[place], eval)
            return Score.unmade(self.unseen)
        return score

    def never_applied(self) -> set[str]:
        """The shared checks that applied to none of the cases that were graded."""
        if not self.inapplicable:
            return set()
        graded = sum(bool(c.passes) for trials in self.samples.values() for c in trials.values())
        places = [place for place, cases in self.inapplicable.items() if len(cases) == graded]
        return {name for name, place in self.checks.items() if place in places}

    def without(self, checks: set[str]) -> "Half":
        """As if it did not have these checks. Its cases are yet to be read."""
        half = Half(self.saved, self.variant)
        half.checks = {name: place for name, place in self.checks.items() if name not in checks}
        return half

    def sample_ids(self) -> dict[str, None]:
        """In order. A sample that no case reached is among them, but no skipped file."""
        ids = [*self.saved.samples.get(self.variant.eval, ()), *self.samples]
        return {id: None for id in ids if id not in self.left_out}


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
        """Those that are the same on both sides."""
        later, edited = self.after.sample_ids(), self.edited_samples
        return [id for id in self.before.sample_ids() if id in later and id not in edited]

    @cached_property
    def edited_samples(self) -> dict[str, None]:
        old, new = (h.saved.samples.get(h.variant.eval, {}) for h in (self.before, self.after))
        return {
            id: None
            for id, text in old.items()
            if new.get(id, text) != text and _is_edited(decode_sample(text), decode_sample(new[id]))
        }

    def cases(self, id: str) -> list[tuple[PairedCase, PairedCase]]:
        """The trials of a sample that have a result on both sides."""
        old, new = self.before.samples[id], self.after.samples[id]
        return [(old[trial], new[trial]) for trial in old if trial in new]

    def edited_checks(self) -> Iterator[str]:
        """Those whose name is the same, and whose code is known not to be."""
        old, new = self.before.planned.check_digests, self.after.planned.check_digests
        for name, a, b in zip(self.checks, self.before.places, self.after.places, strict=True):
            if old and new and digests_differ(old[a], new[b]):
                yield name


def _is_edited(old: Sample, new: Sample) -> bool:
    """A tag or a column that was added changes neither the question nor its answer."""
    shared = old.metadata.keys() & new.metadata.keys()
    a, b = (
        replace(one, input=one.turns, tags=[], metadata={key: one.metadata[key] for key in shared})
        for one in (old, new)
    )
    return a != b


def pairs_of(
    before: SavedEval, after: SavedEval, models: tuple[str | None, str | None]
) -> tuple[list[Pair], list[Half], list[Half]]:
    """The pairs, and every variant of each side that was asked for, with their cases read."""
    old, new = _halves(before, models[0]), _halves(after, models[1])
    pairs = _read(before, after, old, new)
    # A check that applies on one side alone is not shared, or it would move the pass rate.
    lacking = {
        half: half.never_applied() - other.never_applied()
        for pair in pairs
        for half, other in ((pair.before, pair.after), (pair.after, pair.before))
    }
    if any(lacking.values()):
        old, new = ([h.without(lacking.get(h, set())) for h in side] for side in (old, new))
        pairs = _read(before, after, old, new)
    return pairs, old, new


def _read(before: SavedEval, after: SavedEval, old: list[Half], new: list[Half]) -> list[Pair]:
    pairs = [Pair(*halves) for halves in _matched(old, new)]
    for saved, halves in (before, old), (after, new):
        by_label = {half.variant.label: half for half in halves}
        for result in saved.results():
            if half := by_label.get(result.case.variant.label):
                half.add(result)
    return [pair for pair in pairs if not (pair.before.skipped or pair.after.skipped)]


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


Direction = Literal["better", "worse", "undecided"]
ComparisonVerdict = Literal[Direction, "inconclusive"]

MOST_NA = 0.1
"""The share of the shared cases that may be N/A on a side."""


class Measure(Value, frozen=True, omit_defaults=False):
    """A mean over the paired samples, before and after."""

    variant: str | None
    """None for all of them together."""
    check: str | None
    """None for the pass rate."""
    verdict: Direction
    pairs: int
    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    """It leaves out zero only where the verdict is not `undecided`."""
    p_value: float
    """It allows for all the other measures."""
    fell: int
    rose: int


class Trials(Value, frozen=True):
    """One sample's paired cases on one side, by the measure that changed."""

    passed: int
    scored: int
    case: Case
    """The trial that changed the most. It is the same one on both sides."""
    reason: str
    value: float
    """The check's mean, or the pass rate."""


class Flip(Value, frozen=True):
    """A sample that got better or worse."""

    sample: str
    """As `eval/id`."""
    before: Trials
    after: Trials
    variant: str
    check: str | None
    """None where it is the pass rate that changed."""


class Side(Value, frozen=True):
    """The figures are of the paired cases alone."""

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
    unmatched_checks: list[str]
    """Those that the other side lacks, or that applied to none of its cases."""
    applied_alone: dict[str, int]
    """For a shared check, how many cases it scored here and did not apply to on the other side."""
    unmatched_variants: list[str]
    unmatched_trials: int
    """How many of each sample's trials the other side did not plan."""
    cost_per_case: float | None
    """None unless every case has a price. It is a lower bound if the spend is."""


class Comparison(Value, frozen=True):
    """Whether the second eval is better than the first, and by what."""

    verdict: ComparisonVerdict
    reason: str | None
    """Why it is inconclusive."""
    pairs: int
    difference: float | None
    """After minus before, in pass rate. None if nothing could be paired."""
    interval: tuple[float, float] | None
    p_value: float | None
    """Of the first measure."""
    level: float
    cost_change: float | None
    """For each case, in US dollars. None unless both costs are known."""
    before: Side
    after: Side
    measures: list[Measure]
    """The worse, then the better, then the rest; of each, the clearest first."""
    regressed: list[Flip]
    improved: list[Flip]
    edited: list[str]
    """Samples that were left out, since they differ under the same id."""
    edited_checks: list[str]
    """Checks that were paired by name and moved, though they are not the same check."""


_Key = tuple[str | None, str | None]
"""A measure's variant and check."""
_OVERALL: _Key = None, None


class _Column:
    """A measure as it is added up. For each sample, it has the mean of each side."""

    def __init__(self) -> None:
        self.before: dict[str, float] = {}
        self.after: dict[str, float] = {}

    def changes(self) -> dict[str, int]:
        """Of the samples that moved, in steps."""
        after = self.after
        return {
            name: step
            for name, old in self.before.items()
            if after[name] != old and (step := round((after[name] - old) * stats.STEPS))
        }


class _Moved(NamedTuple):
    """A sample that changed under one variant, with the measure that shows it best."""

    pair: Pair
    id: str
    check: str | None
    step: int


def compare(
    before: SavedEval, after: SavedEval, models: tuple[str | None, str | None] = (None, None)
) -> Comparison:
    """`models` picks one on each side, where a saved eval has several."""
    pairs, old, new = pairs_of(before, after, models)
    columns: dict[_Key, _Column] = {
        (pair.label, check): column for pair in pairs for check, column in _columns(pair).items()
    }
    if len(pairs) > 1:
        columns |= _pooled(columns)
    changes = {key: column.changes() for key, column in columns.items()}
    regraded = _same_runs(before, after, pairs)
    edited = _edited_checks(pairs, changes, regraded)
    # An edited check may be all that moved its own measures and the pass rates.
    untested = {(v, c) for label, check in edited for v in (label, None) for c in (check, None)}
    found = _measures(columns, changes, untested)
    overall = found.get(_OVERALL) or next((m for m in found.values() if m.check is None), None)
    measures = sorted(found.values(), key=lambda m: _telling(m, overall))
    edited_checks = _once(check for _, check in edited)
    verdict, reason = _verdict(pairs, measures, edited_checks, regraded)
    sides = _side(before, old, pairs, 0, overall), _side(after, new, pairs, 1, overall)
    costs = [cost for side in sides if (cost := side.cost_per_case) is not None]
    flips = _flips(before, after, _moves(pairs, changes, measures))
    return Comparison(
        verdict,
        reason,
        overall.pairs if overall else 0,
        overall.difference if overall else None,
        overall.interval if overall else None,
        measures[0].p_value if measures else None,
        stats.LEVEL,
        costs[1] - costs[0] if len(costs) == 2 else None,
        *sides,
        measures=measures,
        regressed=[flip for flip in flips if flip.after.value < flip.before.value],
        improved=[flip for flip in flips if flip.after.value > flip.before.value],
        edited=_once(pair.sample_name(id) for pair in pairs for id in pair.edited_samples),
        edited_checks=edited_checks,
    )


def _figures(case: PairedCase) -> tuple[float | None, ...]:
    """Its value by each check, and last by the pass rate.

    With a judge down a case can only fail or be N/A, so such failures would bias the rate.
    """
    return *case.values, float(case.verdict == "passed") if case.whole else None


def _columns(pair: Pair) -> dict[str | None, _Column]:
    """By check. Without a shared check there is no pass rate either."""
    columns = {check: _Column() for check in (*pair.checks, None)}
    for id in pair.sample_ids() if pair.checks else ():
        if not (cases := pair.cases(id)):
            continue
        name = pair.sample_name(id)
        for column, old, new in zip(columns.values(), *_means(cases), strict=True):
            if old is not None and new is not None:
                column.before[name], column.after[name] = old, new
    return {check: column for check, column in columns.items() if column.before}


def _means(cases: list[tuple[PairedCase, PairedCase]]) -> Iterable[Iterable[float | None]]:
    """For each side, each figure's mean over the trials in which both sides have it."""
    if len(cases) == 1:
        return map(_figures, cases[0])
    means: list[list[float | None]] = [[], []]
    for trials in zip(*(zip(*map(_figures, case), strict=True) for case in cases), strict=True):
        both = [(old, new) for old, new in trials if old is not None and new is not None]
        for side, found in enumerate(means):
            found.append(sum([values[side] for values in both]) / len(both) if both else None)
    return means


def _pooled(columns: dict[_Key, _Column]) -> dict[_Key, _Column]:
    """Over all variants, since a loss may be spread too thinly to show in any one."""
    alike: defaultdict[str | None, list[_Column]] = defaultdict(list)
    for (_, check), column in columns.items():
        alike[check].append(column)
    pooled: dict[_Key, _Column] = {}
    for check, parts in alike.items():
        if len(parts) > 1 or check is None:
            column = pooled[None, check] = _Column()
            for name in _once(chain.from_iterable(part.before for part in parts)):
                having = [part for part in parts if name in part.before]
                column.before[name] = sum([part.before[name] for part in having]) / len(having)
                column.after[name] = sum([part.after[name] for part in having]) / len(having)
    return pooled


def _measures(
    columns: dict[_Key, _Column], changes: dict[_Key, dict[str, int]], untested: set[_Key]
) -> dict[_Key, Measure]:
    found = {}
    tested = [{} if key in untested else steps for key, steps in changes.items()]
    for key, p_value in zip(changes, stats.joint_p(tested), strict=True):
        column, steps = columns[key], list(changes[key].values())
        count, total = len(column.before), sum(steps)
        low, high = stats.paired_interval([step / stats.STEPS for step in steps], count)
        verdict: Direction = "undecided"
        if p_value < 1 - stats.LEVEL:
            verdict = "worse" if total < 0 else "better"
        else:
            # The interval is approximate and stands alone, so the test may be the stricter.
            low, high = min(low, 0.0), max(high, 0.0)
        found[key] = Measure(
            *key,
            verdict=verdict,
            pairs=count,
            before=fsum(column.before.values()) / count,
            after=fsum(column.after.values()) / count,
            difference=total / (stats.STEPS * count),
            interval=(low, high),
            p_value=p_value,
            fell=sum(step < 0 for step in steps),
            rose=sum(step > 0 for step in steps),
        )
    return found


def _telling(measure: Measure, overall: Measure | None) -> tuple[object, ...]:
    return (
        ("worse", "better", "undecided").index(measure.verdict),
        round(measure.p_value, 3),
        -abs(measure.difference),
        measure is not overall,
        measure.check is not None,
    )


def _same_runs(before: SavedEval, after: SavedEval, pairs: list[Pair]) -> bool:
    """Whether these are two gradings of one run. A regrade keeps its original's time."""
    return (
        before.manifest.created_at == after.manifest.created_at
        and all(pair.before.variant == pair.after.variant for pair in pairs)
        and any(pair.before.planned.regraded or pair.after.planned.regraded for pair in pairs)
    )


def _edited_checks(
    pairs: list[Pair], changes: dict[_Key, dict[str, int]], regraded: bool
) -> list[tuple[str, str]]:
    """Those that moved, each with its variant."""
    return [
        (pair.label, check)
        for pair in pairs
        for check in (pair.checks if regraded else pair.edited_checks())
        if changes.get((pair.label, check))
    ]


def _verdict(
    pairs: list[Pair], measures: list[Measure], edited_checks: list[str], regraded: bool
) -> tuple[ComparisonVerdict, str | None]:
    if regraded and edited_checks:
        return "inconclusive", f"these are the same runs, graded otherwise by {edited_checks[0]}"
    if measures and measures[0].verdict == "worse":
        return "worse", None
    if not pairs:
        return "inconclusive", "no variant ran on both sides"
    if not (checked := [pair for pair in pairs if pair.checks]):
        return "inconclusive", "no check is on both sides"
    if missing := _unseen(checked) or _many_edited(checked) or _outage(checked):
        return "inconclusive", missing
    if not any(measure.check is None for measure in measures):
        return "inconclusive", "no sample was scored on both sides"
    if edited_checks:
        return "inconclusive", f"the check {edited_checks[0]} was edited; regrade both sides alike"
    return measures[0].verdict, None


def _unseen(pairs: list[Pair]) -> str | None:
    for pair in pairs:
        for side, half in ("before", pair.before), ("after", pair.after):
            if half.unseen:
                return f"{side}, {half.unseen}"
    return None


def _many_edited(pairs: list[Pair]) -> str | None:
    if not (edited := {pair.sample_name(id) for pair in pairs for id in pair.edited_samples}):
        return None
    shared = edited | {pair.sample_name(id) for pair in pairs for id in pair.sample_ids()}
    if len(edited) / len(shared) > MOST_NA:
        return f"{len(edited):,} of the {len(shared):,} shared samples were edited; run both alike"
    return None


def _outage(pairs: list[Pair]) -> str | None:
    shared, whole = 0, {"before": 0, "after": 0}
    for pair in pairs:
        ids = pair.sample_ids()
        shared += len(ids) * pair.trials
        for side, half in ("before", pair.before), ("after", pair.after):
            cases = (case for id in ids for case in half.samples[id].items())
            whole[side] += sum(case.whole for trial, case in cases if trial < pair.trials)
    side = min(whole, key=whole.__getitem__)
    na = shared - whole[side]
    if shared and na / shared > MOST_NA:
        return f"{na:,} of the {shared:,} shared cases are N/A {side}, in whole or in part"
    return None


def _moves(
    pairs: list[Pair], changes: dict[_Key, dict[str, int]], measures: list[Measure]
) -> list[_Moved]:
    """Each once: by what is worse if it fell in that, else by its pass rate, else by a check."""
    worse = {(m.variant, m.check) for m in measures if m.verdict == "worse"}

    def rank(move: _Moved) -> tuple[bool, bool, bool, int]:
        decides = (move.pair.label, move.check) in worse or (None, move.check) in worse
        fell = move.step < 0
        return decides and fell, move.check is None, fell, abs(move.step)

    found = []
    for pair in pairs:
        columns = [(check, changes.get((pair.label, check), {})) for check in (None, *pair.checks)]
        columns = [(check, steps) for check, steps in columns if steps]
        for id in pair.sample_ids() if columns else ():
            name = pair.sample_name(id)
            moves = [_Moved(pair, id, c, steps[name]) for c, steps in columns if name in steps]
            if moves:
                found.append(max(moves, key=rank))
    return sorted(found, key=lambda move: rank(move)[:2], reverse=True)


def _flips(before: SavedEval, after: SavedEval, moves: list[_Moved]) -> list[Flip]:
    shown = [_shown(move) for move in moves]
    sides = [
        list(_trials(saved, moves, [[case[side] for case in cases] for cases in shown], side))
        for side, saved in enumerate((before, after))
    ]
    return [
        Flip(move.pair.sample_name(move.id), old, new, move.pair.label, move.check)
        for move, old, new in zip(moves, *sides, strict=True)
    ]


def _place(move: _Moved) -> int:
    """Of its measure, among a case's figures."""
    return -1 if move.check is None else move.pair.checks.index(move.check)


def _shown(move: _Moved) -> list[tuple[PairedCase, PairedCase]]:
    """The trials that its measure has, led by the one that went furthest its way."""
    at, scored = _place(move), []
    for old, new in move.pair.cases(move.id):
        if (was := _figures(old)[at]) is not None and (now := _figures(new)[at]) is not None:
            scored.append(((was - now) * move.step, old, new))
    return [(old, new) for _, old, new in sorted(scored, key=lambda entry: entry[0])]


def _trials(
    saved: SavedEval, moves: list[_Moved], shown: list[list[PairedCase]], side: int
) -> Iterator[Trials]:
    results = saved.results(cases[0].number for cases in shown)
    for move, cases, result in zip(moves, shown, results, strict=True):
        at, places = _place(move), (move.pair.before, move.pair.after)[side].places
        if move.check is None:
            passed = sum(case.verdict == "passed" for case in cases)
            scores = [result.scores[place] for place in places if place < len(result.scores)]
            reason = replace(result, verdict=cases[0].verdict, scores=scores).reason
        else:
            passed = sum(case.passes[at] for case in cases)
            reason = result.scores[places[at]].reason
        mean = fsum(_figures(case)[at] or 0.0 for case in cases) / len(cases)
        yield Trials(passed, len(cases), result.case, reason, mean)


def _side(
    saved: SavedEval, halves: list[Half], pairs: list[Pair], side: int, overall: Measure | None
) -> Side:
    own = [(pair.before, pair.after)[side] for pair in pairs]
    used: list[PairedCase] = []
    paired: set[str] = set()
    scored: list[str] = []
    for pair, half in zip(pairs, own, strict=True):
        for id in pair.sample_ids() if pair.checks else ():
            if cases := [both[side] for both in pair.cases(id) if both[0].whole and both[1].whole]:
                used += cases
                paired.add(pair.sample_name(id))
        ids = (id for id, trials in half.samples.items() if any(c.whole for c in trials.values()))
        scored += [
            pair.sample_name(id) for id in ids if pair.checks and id not in pair.edited_samples
        ]
    spends = [case.spend for case in used if case.spend != NO_SPEND]
    spend = sum(spends, NO_SPEND)
    known = all(case.spend.cost_usd is not None for case in used) and not spend.unpriced
    durations = [case.duration_ms for case in used if case.duration_ms is not None]
    return Side(
        str(saved.folder),
        [half.variant.label for half in own],
        (overall.before, overall.after)[side] if overall else None,
        len(used),
        spend,
        sum(durations) / len(durations) if durations else None,
        sum(half.na for half in own),
        _once(name for name in scored if name not in paired),
        _once(c for p, h in zip(pairs, own, strict=True) for c in h.checks if c not in p.checks),
        _applied_alone(pairs, side),
        [half.variant.label for half in halves if half not in own and not half.skipped],
        max((h.planned.trials - p.trials for p, h in zip(pairs, own, strict=True)), default=0),
        spend.cost_usd / len(used) if known and spend.cost_usd is not None else None,
    )


def _applied_alone(pairs: list[Pair], side: int) -> dict[str, int]:
    counts = Counter[str]()
    for pair in pairs:
        other = (pair.after, pair.before)[side]
        for at, check in enumerate(pair.checks):
            if inapplicable := other.inapplicable.get(other.places[at]):
                own = (pair.before, pair.after)[side].samples
                counts[check] += sum(
                    case.values[at] is not None and (id, trial) in inapplicable
                    for id in pair.sample_ids()
                    for trial, case in own[id].items()
                )
    return dict(+counts)


def _once(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
