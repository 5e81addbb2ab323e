"""Digests of an eval's functions, to tell later whether they are still the same."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import CodeType

from retold.evals.eval import Eval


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
    functions = (getattr(scorer, "func", scorer) for scorer in eval.scorers)
    return [
        f"{sys.implementation.cache_tag} {_hashed(_instructions(function.__code__))}"
        if inspect.isfunction(function)
        else ""
        for function in functions
    ]


def _instructions(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:
            # A set's order differs from one process to the next.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _hashed(parts: Iterator[object]) -> str:
    return sha256(ascii(list(parts)).encode()).hexdigest()[:16]
