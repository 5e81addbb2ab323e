"""Gives each built-in scorer a name, a label and checked arguments."""

import inspect
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

from msgspec.structs import replace

from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.scoring.score import Score, label_of, on_evidence

P = ParamSpec("P")
Judge = Callable[[Sample, Transcript], Score]

_TYPES: dict[Any, type | tuple[type, ...]] = {str: str, int: int, float: (int, float)}


class Check:
    """A built-in scorer. It pickles as the call that built it, so it can go to a worker."""

    def __init__(self, name: str, judge: Judge, built_by: "partial[Check]") -> None:
        self.__name__, self._judge, self._built_by = name, judge, built_by

    def __call__(self, sample: Sample, transcript: Transcript) -> Score:
        score = on_evidence(self._judge(sample, transcript), transcript)
        return score if score.scorer else replace(score, scorer=self.__name__)

    @property
    def label(self) -> str:
        named = (f"{key}={_shown(value)}" for key, value in self._built_by.keywords.items())
        return f"{self.__name__}({', '.join([*map(_shown, self._built_by.args), *named])})"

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
