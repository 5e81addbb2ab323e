"""Checks as people give them on a command line: an expression, or a Python file of their own."""

import ast
import inspect
import re
import runpy
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from retold import scorers
from retold.errors import RetoldError
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.scoring.score import Check, Score, Scorer, apply

MAX_EXPRESSION = 10_000
_JSON_WORDS = {"true": True, "false": False, "null": None}
_EXAMPLE = """such as 'tool_called("Bash")'"""


def parse(expression: str) -> Scorer:
    """The scorer that an expression calls. It is parsed, and never run as Python."""
    shown = expression if len(expression) < 200 else f"{expression[:200]}…"
    try:
        if len(expression) > MAX_EXPRESSION:
            raise ValueError(f"it is over {MAX_EXPRESSION:,} characters; use --checks FILE.py")
        with warnings.catch_warnings():
            # "\d" is what people type in a pattern, and it means what they think.
            warnings.simplefilter("ignore")
            tree = ast.parse(re.sub(r"^\s*not\(", "not_(", expression).strip(), mode="eval")
        scorer = _value(tree.body)
        if not isinstance(scorer, Check):
            raise ValueError(f"it must call a scorer, {_EXAMPLE}")
    except SyntaxError as error:
        raise RetoldError(f"bad check {shown!r}: {error.msg}. Write a call, {_EXAMPLE}.") from None
    except re.error as error:
        raise RetoldError(f"bad check {shown!r}: the pattern is not valid: {error}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise RetoldError(f"bad check {shown!r}: {error}") from None
    except (RecursionError, MemoryError):
        raise RetoldError(f"bad check {shown!r}: it is nested too deeply") from None
    return scorer


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name(name), args, keywords) if all(keyword.arg for keyword in keywords):
            named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
            return _builder(name)(*map(_value, args), **named)
        case ast.Name(name) if name in _JSON_WORDS:
            return _JSON_WORDS[name]
        case ast.Name(name):
            return _builder(name, "; text needs quotes")()
        case ast.UnaryOp(ast.Not(), operand):
            return scorers.not_(_value(operand))
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, values) if None not in keys:
            return {
                _value(key): _value(value) for key, value in zip(keys, values, strict=True) if key
            }
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(f"only scorers and plain values are allowed, not `{ast.unparse(node)}`")


def _builder(name: str, hint: str = "") -> Any:
    if name in scorers.__all__:
        return getattr(scorers, name)
    if name in installed():
        return _Installed(name)
    if close := get_close_matches(name, [*scorers.__all__, *installed()], 1, 0.7):
        raise ValueError(f"there is no scorer {name}; did you mean {close[0]}?")
    raise ValueError(f"there is no scorer {name}{hint}. `retold score --help` lists them")


@cache
def installed() -> dict[str, Any]:
    """The entry points of other packages' scorers, by name. None takes a built-in's place."""
    from importlib.metadata import entry_points

    found = entry_points(group="retold.scorers")
    return {point.name: point for point in found if point.name not in scorers.__all__}


@dataclass(frozen=True)
class _Installed:
    """Its entry point is a scorer, or a function that builds one from the check's arguments."""

    name: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Check:
        point = installed()[self.name]
        try:
            found = point.load()
            is_scorer = not (args or kwargs) and _is_scorer(found)
            scorer = found if is_scorer else found(*args, **kwargs)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{point.value} raised {type(error).__name__}: {error}") from None
        if not callable(scorer):
            raise ValueError(f"{point.value} gave {type(scorer).__name__}, not a scorer")

        def judge(sample: Sample, transcript: Transcript) -> Score:
            return replace(apply(scorer, sample, transcript), scorer=self.name)

        return Check(self.name, judge, partial(self, *args, **kwargs))


def may_wait(given: Any) -> bool:
    """Whether any of these scorers may spend its time waiting: a judge, or one that is not ours."""
    if isinstance(given, Check):
        name = given.__name__
        return name == "judge" or name not in scorers.__all__ or may_wait(given.arguments)
    return any(map(may_wait, given)) if isinstance(given, list | tuple) else callable(given)


def among(names: dict[str, Any], path: Path) -> list[Scorer]:
    """The file's `checks` list if it has one; else each public scorer that it defines."""
    listed = next(
        (
            names[key]
            for key in ("checks", "CHECKS", "scorers")
            if isinstance(names.get(key), list | tuple)
        ),
        None,
    )
    if listed is None:
        listed = [
            value
            for name, value in names.items()
            if name[0] != "_" and _is_own_scorer(value, names)
        ]
    if not listed or not all(map(callable, listed)):
        raise RetoldError(
            f"{path}: no checks found. Define functions of (sample, transcript), or a list "
            "named `checks` that holds only scorers."
        )
    return list(listed)


def run_file(path: Path) -> dict[str, Any]:
    """Run a user's Python file, with its folder importable as a script's is."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        # Stdout is for results.
        with redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name=f"retold_user_{path.stem}")
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}:{lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, RetoldError) else f"{type(error).__name__}: "
        raise RetoldError(f"{where}: {kind}{error}") from None


def _is_own_scorer(value: Any, names: dict[str, Any]) -> bool:
    return _is_scorer(value) and (isinstance(value, Check) or value.__module__ == names["__name__"])


def _is_scorer(value: Any) -> bool:
    if not inspect.isfunction(value):
        return isinstance(value, Check)
    return value.__code__.co_argcount - len(value.__defaults__ or ()) == 2
