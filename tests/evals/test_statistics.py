import itertools
import math
import random
from datetime import UTC, datetime
from fractions import Fraction
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retold.evals.reading import stats
from retold.evals.reading.results import Case, Gate, Manifest, Planned, Result, Variant
from retold.evals.reading.summary import summarise

scipy = pytest.importorskip("scipy.stats")


@settings(max_examples=40)
@given(st.integers(0, 500), st.integers(0, 500))
def test_the_interval_is_scipys_wilson(passed, failed):
    if count := passed + failed:
        expected = scipy.binomtest(passed, count).proportion_ci(method="wilson")
        assert stats.wilson(passed / count, count) == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize(("up", "down"), [(0, 5), (0, 6), (3, 3), (12, 4), (90, 120), (900, 1000)])
def test_with_one_trial_the_test_is_mcnemars(up, down):
    changes = [Fraction(1)] * up + [Fraction(-1)] * down + [Fraction(0)] * 7
    expected = scipy.binomtest(up, up + down).pvalue
    assert stats.sign_flip_p(changes) == pytest.approx(expected, rel=1e-9 if up < 900 else 1e-2)


@settings(max_examples=25)
@given(st.lists(st.fractions(-1, 1, max_denominator=4), min_size=2, max_size=9))
def test_with_repeats_it_is_scipys_permutation_test(changes):
    expected = scipy.permutation_test(
        [[float(change * 12) for change in changes]],
        lambda x, axis: x.sum(axis),
        permutation_type="samples",
    )
    assert stats.sign_flip_p(changes) == pytest.approx(expected.pvalue)


def changes_between(rng, samples, trials, gain=0.0):
    chances = [rng.uniform(0.1, 0.8) for _ in range(samples)]
    return [
        Fraction(sum((rng.random() < p + gain) - (rng.random() < p) for _ in range(trials)), trials)
        for p in chances
    ]


def in_steps(changes):
    return {str(n): round(change * stats.STEPS) for n, change in enumerate(changes) if change}


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(-3, 3)] * 3), min_size=2, max_size=9))
def test_the_clearest_of_several_measures_is_tested_as_by_counting_every_flip(rows):
    def largest(signs):
        columns = [[s * d for s, d in zip(signs, c, strict=True)] for c in zip(*rows, strict=True)]
        return max(abs(sum(column)) / (math.hypot(*column) or 1) for column in columns)

    seen, *others = map(largest, itertools.product([1, -1], repeat=len(rows)))
    expected = fmean(size >= seen - 1e-9 for size in [seen, *others])
    found = stats.joint_p([in_steps(Fraction(d, 3) for d in c) for c in zip(*rows, strict=True)])
    assert min(found) == pytest.approx(expected)


def test_many_measures_of_equal_models_raise_an_alarm_as_often_as_the_level_says():
    rng = random.Random(5)
    runs = ([in_steps(changes_between(rng, 40, 2)) for _ in range(6)] for _ in range(400))
    assert 0.025 <= fmean(min(stats.joint_p(run)) < 1 - stats.LEVEL for run in runs) <= 0.075


def test_measures_of_very_many_samples_are_tested_as_the_normal_curve_says():
    rng = random.Random(6)
    measures = [[rng.gauss(shift, 0.2) for _ in range(5000)] for shift in (0.006, 0, 0)]
    alone = min(scipy.ttest_1samp(changes, 0).pvalue for changes in measures)
    found = min(stats.joint_p(list(map(in_steps, measures))))
    assert found == pytest.approx(1 - (1 - alone) ** 3, abs=0.02)


def test_on_many_samples_the_paired_interval_is_scipys():
    changes = changes_between(random.Random(1), 2000, 3, 0.1)
    expected = scipy.ttest_1samp(list(map(float, changes)), 0).confidence_interval()
    assert stats.paired_interval(changes) == pytest.approx(tuple(expected), abs=3e-4)


@pytest.mark.parametrize("trials", [1, 3])
def test_equal_models_differ_about_as_often_as_the_level_says(trials):
    rng = random.Random(trials)
    chances = [stats.joint_p([in_steps(changes_between(rng, 60, trials))]) for _ in range(1000)]
    assert 0.02 <= fmean(p < 1 - stats.LEVEL for (p,) in chances) <= 0.06


def test_on_few_samples_the_paired_interval_is_agresti_and_mins():
    # Theirs is Wald's, once each of the four cells of the table has half a pair more.
    rose, fell, pairs = 5.5, 1.5, 12
    half = scipy.norm.ppf(0.975) * (rose + fell - (rose - fell) ** 2 / pairs) ** 0.5 / pairs
    expected = (rose - fell) / pairs - half, (rose - fell) / pairs + half
    assert stats.paired_interval([1] * 5 + [-1] + [0] * 4) == pytest.approx(expected)
    assert stats.paired_interval([1] * 5 + [-1], 10) == pytest.approx(expected)


def test_the_paired_interval_covers_a_true_gain():
    rng = random.Random(3)
    intervals = [stats.paired_interval(changes_between(rng, 40, 1, 0.15)) for _ in range(500)]
    assert 0.93 <= fmean(low <= 0.15 <= high for low, high in intervals) <= 0.98


def test_pass_at_k_and_pass_all_k_agree_with_counting():
    for passed, k in itertools.product(range(6), range(1, 6)):
        draws = list(itertools.combinations([True] * passed + [False] * (5 - passed), k))
        assert stats.pass_at_k(passed, 5, k) == pytest.approx(fmean(map(any, draws)))
        assert stats.pass_all_k(passed, 5, k) == pytest.approx(fmean(map(all, draws)))


def summary_of(samples, gate):
    """Each sample is a letter for each trial: p, f, n for N/A, s, or - if it did not run."""
    names = {"p": "passed", "f": "failed", "n": "na", "s": "skipped"}
    variant = Variant("e")
    planned = Planned("e", [], [variant], len(samples), len(samples[0]))
    results = [
        Result(Case(0, variant, str(id)), names[letter])
        for id, trials in enumerate(samples)
        for letter in trials.replace("-", "")
    ]
    return summarise(
        Manifest("retold-eval", 1, datetime.now(UTC), [planned], gate), results, lambda eval: False
    )


def test_repeats_do_not_narrow_the_interval():
    (variant,) = summary_of(["pppp", "ffff", "ppff", "nnnn"], Gate()).variants
    assert (variant.pass_rate, variant.interval) == (0.5, stats.wilson(0.5, 3))
    assert (variant.pass_at_k, variant.pass_all_k, variant.flaky) == (2 / 3, 1 / 3, ["2"])


@pytest.mark.parametrize(
    ("cases", "gate", "verdict"),
    [
        ("pp", Gate(), "passed"),
        ("pf", Gate(), "failed"),
        ("pn", Gate(), "inconclusive"),
        ("p-", Gate(), "inconclusive"),
        ("pfn", Gate(), "inconclusive"),
        ("pfn", Gate(0.6), "inconclusive"),
        ("pfn", Gate(0.6, 1), "failed"),
        ("pppppppfff", Gate(0.7), "passed"),
        ("pppn", Gate(1, 0.25), "passed"),
        ("ppn", Gate(1, 0.25), "inconclusive"),
        ("nn", Gate(0, 5), "inconclusive"),
        ("ss", Gate(0), "inconclusive"),
    ],
)
def test_the_gate(cases, gate, verdict):
    assert summary_of(cases, gate).verdict == verdict


def test_an_inconclusive_gate_says_when_it_would_fail_in_any_case():
    assert "would fail in any case" in summary_of("pfn", Gate()).reason
    assert "would fail" not in summary_of("pfn", Gate(0.6)).reason
