"""What a comparison concludes, on saved evals that are written here result by result."""

import json
import random
from datetime import UTC, datetime
from itertools import count, product
from statistics import fmean

import msgspec
import pytest
from support import cli

from retold import Eval, RetoldError, Sample, SavedEval, Score, compare, run_eval
from retold import scorers as s
from retold.evals.reading.results import Manifest, Planned, Result, Variant
from retold.evals.running.job import outcome_of
from retold.evals.running.plan import EvalPlan, cases_of
from retold.scoring.score import verdict
from retold.session.spend import Spend


@pytest.fixture
def saved(tmp_path):
    """`values(sample, model, trial)` gives each check's value, or None for an outage."""
    folders = (tmp_path / str(number) for number in count())

    def write(values, checks=("ok",), samples=50, models=("m",), trials=1, axis=(), spend=None):
        params = [{"tone": tone} for tone in axis] or [{}]
        variants = [Variant("e", *choice) for choice in product(models, params)]
        planned = Planned("e", list(checks), variants, samples, trials)
        plan = EvalPlan(planned, {str(n): b'{"id":"%d","input":"?"}' % n for n in range(samples)})
        lines = []
        for case, _ in cases_of([plan]):
            found = values(int(case.sample), case.variant.model, case.trial)
            if found is None or found == "skipped":
                result = Result(case, found or "na", error="down", error_kind="infra")
            else:
                scores = [
                    Score.unmade("the judge is down") if v is None else Score.graded(float(v))
                    for v in found
                ]
                cost = spend(int(case.sample)) if spend else Spend()
                result = Result(case, verdict(scores), scores, spend=cost)
            lines.append(outcome_of(result).line)
        (folder := next(folders)).mkdir()
        manifest = Manifest("retold-eval", 1, datetime.now(UTC), [planned])
        (folder / "eval.json").write_bytes(msgspec.json.encode(manifest))
        (folder / "cases.jsonl").write_bytes(b"".join(lines))
        (folder / "samples.jsonl").write_bytes(
            b"".join(b'{"eval":"e","sample":%b}\n' % sample for sample in plan.samples.values())
        )
        return SavedEval(folder)

    return write


@pytest.mark.parametrize("down", ["weak", "strong"])
def test_a_model_that_is_down_changes_no_rate(saved, down):
    def values(n, model, trial):
        return [n >= (25 if model == "weak" else 5)]

    models = "weak", "strong"
    before = saved(values, models=models)
    after = saved(lambda *case: None if case[1] == down else values(*case), models=models)
    found = json.loads(cli("compare", before.folder, after.folder, "--json", status=3).stdout)
    assert (found["verdict"], found["difference"], found["regressed"]) == ("inconclusive", 0, [])
    assert "50 of the 100 shared cases are N/A after" in found["reason"]


@pytest.mark.parametrize(("na", "expected"), [(5, "better"), (6, "inconclusive")])
def test_over_a_tenth_of_the_cases_may_not_be_missing(saved, na, expected):
    before, after = saved(lambda *_: [0]), saved(lambda n, *_: None if n < na else [1])
    assert compare(before, after).verdict == expected
    assert compare(after, before).verdict == "worse"


def test_cases_that_never_ran_are_missing_too(saved):
    before, after = saved(lambda *_: [1]), saved(lambda *_: [1])
    lines = after.folder / "cases.jsonl"
    lines.write_text("".join(lines.read_text().splitlines(keepends=True)[:2]))
    assert "48 of the 50" in cli("compare", before.folder, after.folder, status=3).stdout


def test_a_check_that_could_not_be_made_on_failing_cases_holds_back_better(saved):
    before = saved(lambda n, *_: [n < 20, 1], ["solved", "safe"])
    after = saved(lambda n, *_: [n < 30, 1 if n < 30 else None], ["solved", "safe"])
    assert compare(before, after).verdict == "inconclusive"


def test_a_judge_that_is_down_does_not_leave_only_the_failures_to_compare(saved):
    before = saved(lambda n, *_: [n % 2, 1], ["solved", "judge"])
    after = saved(lambda n, *_: [1 - n % 2, None], ["solved", "judge"])
    assert compare(before, after).verdict == "inconclusive"


def test_one_variants_gain_does_not_hide_anothers_loss(saved):
    before = saved(lambda n, model, _: [model == "a" or n > 10], models="ab")
    after = saved(lambda n, model, _: [model == "b" or n > 10], models="ab")
    found = compare(before, after)
    assert (found.verdict, found.difference) == ("worse", 0)
    for flips, model in (found.regressed, "a"), (found.improved, "b"):
        assert len(flips) == 11
        assert {t.case.variant.model for f in flips for t in (f.before, f.after)} == {model}
    shown = cli("compare", before.folder, after.folder, status=1).stdout
    assert "WORSE: -22.0 points of pass rate in e@a" in shown


def test_a_loss_that_is_spread_over_variants_is_found(saved):
    before = saved(lambda *_: [1], models="ab")
    after = saved(lambda n, model, _: [n // 3 != "ab".index(model)], models="ab")
    worst = compare(before, after).measures[0]
    assert (worst.verdict, worst.variant, worst.p_value) == ("worse", None, 2 / 64)


def test_a_check_that_falls_on_samples_that_already_failed_is_worse(saved):
    before = saved(lambda n, *_: [n < 20, 1], ["solved", "safe"])
    after = saved(lambda n, *_: [n < 30, n < 30], ["solved", "safe"])
    found = compare(before, after)
    assert (found.verdict, found.difference, len(found.improved)) == ("worse", 0.2, 10)
    assert [(f.sample, f.check) for f in found.regressed] == [
        (f"e/{n}", "safe") for n in range(30, 50)
    ]
    shown = cli("compare", before.folder, after.folder, "--to", "markdown", status=1).stdout
    assert "### Eval worse" in shown and "40.0 points of safe" in shown


def test_values_count_where_no_verdict_changes(saved):
    before, after = saved(lambda *_: [0.95]), saved(lambda *_: [0.55])
    shown = cli("compare", before.folder, after.folder, status=1).stdout
    assert "WORSE: -40.0 points of ok" in shown and "50 got worse" in shown
    assert compare(after, before).verdict == "better"
    assert compare(saved(lambda *_: [0.3]), saved(lambda *_: [0.1 + 0.2])).verdict == "undecided"


def test_only_shared_checks_count(saved):
    strict = saved(lambda n, *_: [1, n < 20], ["polite", "strict"])
    found = compare(strict, saved(lambda *_: [1, 1], ["weak", "polite"]))
    assert (found.verdict, found.difference, found.improved) == ("undecided", 0, [])
    assert (found.before.unmatched_checks, found.after.unmatched_checks) == (["strict"], ["weak"])
    shown = cli("compare", strict.folder, saved(lambda *_: [1], ["weak"]).folder, status=3).stdout
    assert "no check is on both sides" in shown and "Checked only after: weak" in shown


def test_the_same_runs_under_an_edited_check_are_neither_better_nor_worse(bench):
    bench.write("""
        BAR = 15
        def solved(sample, t): return int(t.final_response) >= BAR
        e = Eval("e", lambda sample, cx: sample.id, samples(*range(20)), [solved])
    """)
    bench.run(status=1)
    bench.file.write_text(bench.file.read_text().replace("BAR = 15", "BAR = 0"))
    cli("score", bench.out, "-o", (regraded := bench.folder / "regraded"))
    for sides in (bench.out, regraded), (regraded, bench.out):
        assert "the same runs, graded otherwise" in cli("compare", *sides, status=3).stdout


def test_a_check_that_was_weakened_between_two_runs_does_not_make_the_second_better(tmp_path):
    def run(name, check):
        samples = [Sample(str(n), "?") for n in range(20)]
        return run_eval(Eval("e", lambda sample, cx: sample.id, samples, [check]), tmp_path / name)

    before = run("before", lambda sample, t: int(t.final_response) >= 15)
    found = compare(before, run("after", lambda sample, t: int(t.final_response) >= 0))
    assert (found.verdict, found.edited_checks) == ("inconclusive", ["<lambda>"])


def test_the_cases_shown_are_a_trial_that_changed(saved):
    before = saved(lambda n, _, trial: [trial != 0], trials=3, samples=1)
    after = saved(lambda n, _, trial: [trial == 1], trials=3, samples=1)
    for flip in *compare(before, after).regressed, *compare(after, before).improved:
        assert (flip.before.case.trial, flip.after.case.trial) == (2, 2)
        assert {(t.passed, t.scored) for t in (flip.before, flip.after)} == {(2, 3), (1, 3)}


def test_variants_pair_by_name_and_else_two_models_by_their_axes(saved):
    both = saved(lambda n, model, _: [model == "a"], models="ab", axis=["dry", "warm"])
    found = compare(both, both, ("a", "b"))
    assert found.verdict == "worse" and len(found.regressed) == 100
    assert all(f.before.case.variant.params == f.after.case.variant.params for f in found.regressed)
    with pytest.raises(RetoldError, match="Pick one"):
        compare(saved(lambda *_: [1], models="ab"), saved(lambda *_: [1], models="cd"))


def test_a_skipped_model_is_listed_and_stands_for_no_other(saved):
    def without(skipped):
        return saved(lambda n, m, _: "skipped" if m == skipped else [m == "a"], models="ab")

    found = compare(without(None), without("a"))
    assert (found.verdict, found.before.unmatched_variants) == ("undecided", ["e@a"])
    assert compare(without("a"), without("b")).verdict == "inconclusive"


def test_a_cost_that_some_cases_lack_is_not_compared(saved):
    whole = saved(lambda *_: [1], spend=lambda n: Spend(cost_usd=0.5))
    part = saved(lambda *_: [1], spend=lambda n: Spend(cost_usd=0.5 if n else None))
    found = compare(whole, part)
    assert (found.before.cost_per_case, found.after.cost_per_case) == (0.5, None)
    assert found.cost_change is None


@pytest.mark.parametrize(("failing", "expected"), [(5, "undecided"), (6, "worse")])
def test_six_samples_that_newly_fail_one_of_fifteen_checks_decide(saved, failing, expected):
    checks = [f"check{n}" for n in range(15)]
    before = saved(lambda n, *_: [1] * 14 + [n % 2], checks, 20)
    after = saved(lambda n, *_: [n >= failing] + [1] * 13 + [n % 2], checks, 20)
    found = compare(before, after)
    assert (found.verdict, found.p_value) == (expected, 2 / 2**failing)


def test_clear_gains_in_other_checks_do_not_cost_six_samples_their_say(saved):
    checks = [f"check{n}" for n in range(15)]
    before = saved(lambda n, *_: [1] + [n % (c + 3) == 0 for c in range(14)], checks, 20)
    after = saved(lambda n, *_: [n >= 6] + [1] * 14, checks, 20)
    assert compare(before, after).verdict == "worse"


@pytest.mark.parametrize(("outage", "trials"), [(0, 1), (0.5, 1), (0.7, 4)])
def test_equal_runs_are_called_worse_as_seldom_as_the_level_says(saved, outage, trials):
    rng = random.Random(trials + outage)

    def run(down):
        def values(n, model, trial):
            chance = (0.97 if model == "a" else 0.8) - n % 5 / 20
            passes = [rng.random() < chance for _ in range(2)]
            return None if rng.random() < down else [*passes, rng.uniform(0.5, chance)]

        return saved(values, ["one", "two", "graded"], 30, "ab", trials)

    verdicts = [compare(run(outage), run(0)).verdict for _ in range(120)]
    assert fmean(verdict == "worse" for verdict in verdicts) <= 0.05
    assert set(verdicts) - {"worse"} <= ({"inconclusive"} if outage else {"undecided", "better"})


def ran(answer, *checks, sample=lambda n: Sample(str(n), "?")):
    return run_eval(Eval("e", lambda *_: answer, list(map(sample, range(20))), checks))


def longer_than(least):
    return lambda sample, t: len(t.final_response) > least


def test_a_check_with_another_constant_is_neither_better_nor_worse():
    strict, weak = ran("abc", longer_than(5)), ran("abc", longer_than(1))
    for found in compare(strict, weak), compare(weak, strict):
        assert (found.verdict, found.edited_checks) == ("inconclusive", ["<lambda>"])
        assert {measure.verdict for measure in found.measures} == {"undecided"}


def test_an_edited_check_does_not_hide_a_loss_in_another():
    has_a = s.contains("a")
    found = compare(ran("abc", longer_than(5), has_a), ran("xyz", longer_than(1), has_a))
    assert (found.verdict, found.measures[0].check) == ("worse", has_a.label)


@pytest.mark.parametrize("field", ["expected", "metadata"])
def test_edited_samples_are_left_out(field):
    def run(edited, **more):
        def sample(n):
            return Sample(str(n), "?", **{field: {"right": n < edited}}, **more)

        return ran("", lambda sample, t: getattr(sample, field)["right"], sample=sample)

    before, after = run(0), run(20)
    for found in compare(before, after), compare(after, before):
        assert (found.verdict, len(found.edited), found.pairs) == ("inconclusive", 20, 0)
    assert "20 of the 20 shared samples were edited" in found.reason
    found = compare(before, run(2, tags=["new"]))
    assert (found.verdict, found.edited, found.pairs) == ("undecided", ["e/0", "e/1"], 18)
    assert found.improved == found.after.unmatched == []


def valid(sample, t):
    applies = t.final_response == "all" or t.final_response == sample.id
    return Score(False) if applies else Score.not_applicable("nothing to check")


@pytest.mark.parametrize("to", ["text", "markdown", "html"])
def test_a_check_that_stops_applying_is_listed_and_is_no_gain(to):
    before, never, once = (ran(answer, valid, s.non_empty()) for answer in ("all", "none", "7"))
    found = compare(before, never)
    assert (found.verdict, found.difference) == ("undecided", 0)
    assert (found.before.unmatched_checks, found.after.unmatched_checks) == (["valid"], [])
    assert compare(never, before).after.unmatched_checks == ["valid"]
    assert compare(before, once).before.applied_alone == {"valid": 19}
    for after, caption in (never, "Checked only before"), (once, "Applied only before"):
        assert caption in cli("compare", before.folder, after.folder, "--to", to).stdout
