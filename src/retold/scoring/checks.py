"""Checks as people give them on a command line: an expression, or a Python file of their own."""

import ast
import inspect
import re
import runpy
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from retold import scorers
from retold.errors import RetoldError
from retold.scoring.score import Check, Scorer

MAX_EXPRESSION = 10_000
_JSON_WORDS = {"true": True, "false": False, "null": None}
_EXAMPLE = """such as 'tool_called("Bash")'"""


def parse(expression: str) -> Scorer:
    """The built-in scorer that an expression calls. It is parsed, and nothing in it is run."""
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
    if close := get_close_matches(name, scorers.__all__, 1, 0.7):
        raise ValueError(f"there is no scorer {name}; did you mean {close[0]}?")
    raise ValueError(f"there is no scorer {name}{hint}. `retold score --help` lists them")


def load(path: Path) -> list[Scorer]:
    return among(run_file(path), path)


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
    if isinstance(value, Check):
        return True
    own = inspect.isfunction(value) and value.__module__ == names["__name__"]
    return own and value.__code__.co_argcount - len(value.__defaults__ or ()) == 2
