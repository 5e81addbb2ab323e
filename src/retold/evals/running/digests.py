"""Digests of an eval's functions, to tell later whether they are still the same."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import CodeType

from retold.evals.defining.command import Command
from retold.evals.defining.eval import Eval
from retold.evals.running.inputs import is_own

_ACCESS = re.compile(r"(?i)key|token|secret|password|url|host|proxy")


def code_digest(eval: Eval, file: Path | None) -> str:
    """Of the eval's file and its functions. What those use in other files is among its inputs."""
    digest = sha256(file.read_text("utf-8", "replace").encode() if file else b"")
    for function in (eval.subject, eval.user, *eval.scorers):
        digest.update(getattr(function, "label", "").encode())
        if inspect.isfunction(function := getattr(function, "func", function)):
            with suppress(OSError):
                digest.update(inspect.getsource(function).encode())
    return digest.hexdigest()


def check_digests(eval: Eval) -> list[str]:
    """Of what each scorer does, whatever its comments and layout. A built-in has its label."""
    return [_hashed(_behaviour(scorer, set())) for scorer in eval.scorers]


def setup_digest(eval: Eval) -> str:
    """Of what a script or a notebook, which has no file to digest, may have changed."""
    parts: list[object] = [eval.multi_turn, eval.max_turns]
    if isinstance(command := eval.subject, Command):
        # An address or a key may be put right after an outage.
        env = sorted(item for item in command.env.items() if not _ACCESS.search(item[0]))
        parts += command.stdin, command.files, env
    for function in (eval.subject, eval.user, *eval.scorers):
        parts += _behaviour(function, set())
        if isinstance(function, partial):
            given = (*function.args, *function.keywords.values())
            parts += [value for value in given if isinstance(value, str | int | float)]
    return _hashed(parts)


def _behaviour(value: object, seen: set[int]) -> Iterator[object]:
    """The code of a function or class of the user's, and of the others that it names."""
    if not callable(value) or id(value) in seen:
        return
    seen.add(id(value))
    used: Iterable[object] = ()
    if isinstance(value, partial):
        used = [value.func]
    elif inspect.ismethod(value):
        used = [value.__func__, type(value.__self__)]
    elif inspect.isclass(value):
        used = vars(value).values()
    elif not inspect.isfunction(value):
        used = [type(value)]
    elif is_own(value.__code__.co_filename):
        yield from _instructions(value.__code__)
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        with suppress(ValueError):
            used += [cell.cell_contents for cell in value.__closure__ or ()]
    for other in used:
        yield from _behaviour(other, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _instructions(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:
            # A set's order differs from one process to the next.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _hashed(parts: Iterable[object]) -> str:
    digest = sha256(ascii(list(parts)).encode()).hexdigest()
    return f"{sys.implementation.cache_tag} {digest[:16]}"
