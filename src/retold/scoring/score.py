"""What a scorer is, how what it returns becomes a verdict, and scorers made of others."""

import inspect
import math
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache, partial, wraps
from typing import Any, Literal, ParamSpec, Protocol

import msgspec
from msgspec.structs import force_setattr, replace

from retold.model.events import in_words
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.model.value import Json, Value

Verdict = Literal["passed", "failed", "na"]


class Score(Value, frozen=True):
    """What a scorer says of one run."""

    passed: bool = msgspec.field(name="pass")
    reason: str = ""
    value: float = -1.0
    """From 0 to 1. Unless given, it is 1 for a pass and 0 otherwise."""
    scorer: str = ""
    na: bool = False
    """The scorer could not judge. It is neither a pass nor a fail."""
    verified: bool = True
    """False where it failed for want of evidence. Then its negation fails too.

    With `na`, it says that the check applies and could not be made, as when a judge is down.
    """

    by_absence: bool = False
    """The verdict rests on what was not seen, such as a forbidden call, so a gap voids it."""

    def __post_init__(self) -> None:
        if self.value == -1.0:
            force_setattr(self, "value", 1.0 if self.passed else 0.0)

    @classmethod
    def graded(cls, value: float, threshold: float = 0.5, reason: str = "") -> "Score":
        if not math.isfinite(value):
            return cls.unmade(f"the score was {value}")
        value = min(1.0, max(0.0, float(value)))
        return cls(value >= threshold, reason or f"{value:g}; {threshold:g} passes", value)

    @classmethod
    def not_applicable(cls, reason: str) -> "Score":
        return cls(False, reason, na=True)

    @classmethod
    def unmade(cls, reason: str) -> "Score":
        """The check applies and could not be made, so its case cannot pass."""
        return cls(False, reason, na=True, verified=False)

    @classmethod
    def unverifiable(cls, reason: str) -> "Score":
        return cls(False, reason, verified=False)

    def to_document(self) -> Json:
        """As Mira writes it."""
        document = {
            "scorer": self.scorer,
            "value": self.value,
            "pass": self.passed,
            "reason": self.reason,
        }
        return document | {"na": True} if self.na else document


class Scorer(Protocol):
    """A function that judges a run. It may be async."""

    def __call__(
        self, sample: Sample, transcript: Transcript, /
    ) -> Score | bool | float | Awaitable[Score | bool | float]: ...


def name_of(scorer: Scorer) -> str:
    named = getattr(scorer, "func", scorer)
    return getattr(named, "__name__", type(named).__name__)


def label_of(scorer: Scorer) -> str:
    """How to show it to a person: a built-in has its arguments."""
    return getattr(scorer, "label", None) or name_of(scorer)


def on_evidence(score: Score, transcript: Transcript) -> Score:
    """N/A in place of a verdict that rests on an absence, where something may be missing."""
    if score.by_absence and (gaps := transcript.gaps()):
        return replace(Score.unmade(in_words(gaps)), scorer=score.scorer)
    return score


def apply(scorer: Scorer, sample: Sample, transcript: Transcript) -> Score:
    """Run one scorer. A fault in it says nothing about the agent, so that is N/A."""
    try:
        if type(scorer) is Check:
            return scorer(sample, transcript)
        score = on_evidence(_as_score(awaited(scorer(sample, transcript))), transcript)
    except (Exception, SystemExit) as error:
        score = Score.unmade(f"the scorer raised {type(error).__name__}: {error}")
    return score if score.scorer else replace(score, scorer=name_of(scorer))


def awaited(value: Any) -> Any:
    """What a user's function gave, whether it was async or not, and inside a running loop too."""
    if type(value) is Score or type(value) is str or not inspect.isawaitable(value):
        return value
    import asyncio
    from concurrent.futures import ThreadPoolExecutor
    from contextvars import copy_context

    idle = _idle_loops(os.getpid())
    try:
        loop = idle.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    try:
        if asyncio._get_running_loop() is None:
            return loop.run_until_complete(value)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, loop.run_until_complete, value).result()
    finally:
        idle.append(loop)


@cache
def _idle_loops(process: int) -> list[Any]:
    """Kept for a process's life, since an async client is bound to the loop that first used it."""
    return []


def grade(
    transcript: Transcript, scorers: Iterable[Scorer], sample: Sample | None = None
) -> list[Score]:
    """One score for each scorer, in order."""
    sample = sample or Sample("", [])
    # A trajectory may have been put in after the transcript was built.
    if not transcript.iterations:
        transcript.project_trajectory()
    return [apply(scorer, sample, transcript) for scorer in scorers]


def verdict(scores: Sequence[Score]) -> Verdict:
    """A pass needs at least one score that applies, and every such score to pass.

    A check that could not be made holds back a pass, or a gate would open with its judge down.
    """
    judged = [score.passed for score in scores if not score.na]
    unmade = any(score.na and not score.verified for score in scores)
    if (scores and not judged) or (unmade and all(judged)):
        return "na"
    return "passed" if judged and all(judged) else "failed"


def _as_score(result: Any) -> Score:
    if isinstance(result, Score):
        if not math.isfinite(result.value):
            return Score.unmade(f"the score was {result.value}")
        return result if 0 <= result.value <= 1 else replace(result, value=float(result.value > 0))
    if isinstance(result, bool):
        return Score(result, f"returned {result}")
    if hasattr(result, "__float__"):
        return Score.graded(float(result))
    return Score.unmade(f"the scorer returned {type(result).__name__}, not a Score, bool or number")


P = ParamSpec("P")
Judge = Callable[[Sample, Transcript], Score]

_TYPES: dict[Any, type | tuple[type, ...]] = {str: str, int: int, float: (int, float)}


class Check:
    """A scorer built by name. It pickles as the call that built it, so it can go to a worker."""

    def __init__(self, name: str, judge: Judge, built_by: "partial[Check]") -> None:
        self.__name__, self._judge, self._built_by = name, judge, built_by

    def __call__(self, sample: Sample, transcript: Transcript) -> Score:
        score = on_evidence(self._judge(sample, transcript), transcript)
        return score if score.scorer else replace(score, scorer=self.__name__)

    @property
    def label(self) -> str:
        named = (f"{key}={_shown(value)}" for key, value in self._built_by.keywords.items())
        return f"{self.__name__}({', '.join([*map(_shown, self._built_by.args), *named])})"

    @property
    def arguments(self) -> list[Any]:
        return [*self._built_by.args, *self._built_by.keywords.values()]

    def __repr__(self) -> str:
        return self.label

    def __reduce__(self) -> tuple[Any, ...]:
        return self._built_by, ()


def builtin(build: Callable[P, Judge]) -> Callable[P, Check]:
    @wraps(build)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Check:
        if args and isinstance(args[0], Sample):
            raise TypeError(f"{build.__name__} builds a scorer: write {build.__name__}(...)")
        try:
            given = inspect.signature(build).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{build.__name__}(): {error}") from None
        for name, value in given.items():
            wanted = build.__annotations__[name]
            if wanted in _TYPES and not isinstance(value, _TYPES[wanted]):
                raise TypeError(
                    f"{build.__name__}(): {name} must be {wanted.__name__}, not {value!r}"
                )
        return Check(build.__name__, build(*args, **kwargs), partial(checked, *args, **kwargs))

    return checked


def quoted(text: object, limit: int = 120) -> str:
    """A value for a reason: on one line, and not too long."""
    shown = repr(text[: limit + 1] if isinstance(text, str) else text)
    return shown if len(shown) <= limit else f"{shown[:limit]}…"


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, re.Pattern):
        return repr(value.pattern)
    return label_of(value) if callable(value) else repr(value)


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
