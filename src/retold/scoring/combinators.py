"""Scorers made of others. Every child runs, and those that are N/A are left out."""

from collections.abc import Callable, Sequence

from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.scoring.score import Judge, Score, Scorer, apply, builtin, grade


def _combined(
    name: str, of: Sequence[Scorer], combine: Callable[[list[Score]], tuple[bool, float, bool]]
) -> Judge:
    if not isinstance(of, Sequence) or not all(map(callable, of)):
        raise TypeError(f"{name!r} needs a list of scorers as its second argument")

    def judge(sample: Sample, t: Transcript) -> Score:
        scores = grade(t, of, sample)
        judged = [score for score in scores if not score.na]
        unmade = [score for score in scores if score.na and not score.verified]
        # A check that could not be made matters only if it could have changed the result.
        if (
            not judged
            or combine(judged + unmade)[0] != combine(judged + [Score(True)] * len(unmade))[0]
        ):
            reason = _reasons(unmade or scores) or "it has no scorers"
            return Score(False, reason, scorer=name, na=True, verified=not unmade)
        passed, value, verified = combine(judged)
        deciding = [score for score in judged if score.passed == passed]
        # Would the verdict stand if each that rests on an absence went against it?
        turned = [Score(not passed) if score.by_absence else score for score in judged]
        by_absence = combine(turned)[0] != passed
        return Score(passed, _reasons(deciding), value, name, False, verified, by_absence)

    return judge


def _reasons(scores: list[Score]) -> str:
    return "; ".join(f"{score.scorer}: {score.reason}" for score in scores)


@builtin
def all_of(name: str, of: Sequence[Scorer]) -> Judge:
    """All of them pass. The value is their mean."""

    def combine(scores: list[Score]) -> tuple[bool, float, bool]:
        failed = [score for score in scores if not score.passed]
        mean = sum(score.value for score in scores) / len(scores)
        return not failed, mean, not failed or any(score.verified for score in failed)

    return _combined(name, of, combine)


@builtin
def any_of(name: str, of: Sequence[Scorer]) -> Judge:
    """At least one passes. The value is the highest."""

    def combine(scores: list[Score]) -> tuple[bool, float, bool]:
        passed = any(score.passed for score in scores)
        return passed, max(s.value for s in scores), passed or all(s.verified for s in scores)

    return _combined(name, of, combine)


@builtin
def not_(of: Scorer) -> Judge:
    """The scorer fails. One that failed for want of evidence proves nothing, so this fails too."""
    if not callable(of):
        raise TypeError(f"not_() takes one scorer, not {of!r}")

    def judge(sample: Sample, t: Transcript) -> Score:
        inner = apply(of, sample, t)
        name = f"not({inner.scorer})"
        if inner.na or not inner.verified:
            return Score(False, inner.reason, 0.0, name, inner.na, inner.verified)
        reason = (
            f"expected {inner.scorer} to fail; {inner.reason}" if inner.passed else inner.reason
        )
        return Score(not inner.passed, reason, 1 - inner.value, name, by_absence=inner.by_absence)

    return judge
