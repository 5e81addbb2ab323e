"""Digests of an eval's functions, to tell later whether they are still the same."""

import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from retold.evals.defining.command import Command
from retold.evals.defining.eval import Eval
from retold.evals.running.inputs import is_own
from retold.scoring.score import Check

_ACCESS = re.compile(r"(?i)key|token|secret|password|url|host|proxy")
_SCALARS = str, bytes, int, float, range, Decimal, Fraction, timedelta, Enum, type(None)
_CHANGING = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
    | {"remove", "setdefault", "update"}
)
# These differ from one process to the next, and say nothing of what passes.
_INCIDENTAL_NAME = re.compile(r"(?i)(^|_)(api_?key|token|secret|password|base_url|host|port|pid)$")
_INCIDENTAL_VALUE = re.compile(
    r"""[1-9]\d*\.\d{6,} | 1\d{9}(\.\d+|\d{3}|\d{9})?  # a clock's reading
    | \S* (?<![\d.]) 20\d\d-?[01]\d-?\d\d[T _-]?\d\d[:-]?\d\d[:-]?\d\d \S*  # a time
    | \S* ([0-9a-f]{32} | [0-9a-f]{8}(-[0-9a-f]{4}){4}) \S*  # a UUID
    | <.*\ at\ 0x.*> | \w+://[^/\s]+:\d+\S*  # an address
    | (/[^/\s]+/|[A-Z]:\\)\S+  # a full path
    """,
    re.VERBOSE,
)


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
    return [_hashed([*_behaviour(scorer, set()), *_settings(scorer)]) for scorer in eval.scorers]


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


def _settings(scorer: object) -> Iterator[object]:
    """The plain values that a scorer reads and never changes, with the code that it reaches."""
    read = {"__call__", "__wrapped__"}
    while True:
        # Only the attributes that its code names count, and each may lead to more code.
        reached = list(_reached(scorer, read, set()))
        codes = [value for _, value in reached if type(value) is CodeType]
        if (named := {name for code in codes for name in _names(code)}) <= read:
            break
        read |= named
    for name, value in _reached(scorer, read, {name for code in codes for name in _changed(code)}):
        if type(value) is CodeType:
            yield from _instructions(value)
        elif not _INCIDENTAL_NAME.search(name) and not _is_incidental(value):
            yield name, value


def _is_incidental(value: object) -> bool:
    return len(text := str(value)) < 300 and bool(_INCIDENTAL_VALUE.fullmatch(text))


def _reached(start: object, read: set[str], skipped: set[str]) -> Iterator[tuple[str, object]]:
    """Each piece of code and each scalar that this leads to, with the name that it goes by."""
    waiting, seen = [("", start)], dict[int, object]()
    while waiting:
        name, value = waiting.pop()
        if issubclass(type(value), (CodeType, *_SCALARS)):
            yield name, value
        # Whether two equal tuples are one object is up to the compiler.
        elif id(value) not in seen or type(value) in (tuple, frozenset):
            seen[id(value)] = value
            waiting += [member for member in _members(value, read) if member[0] not in skipped]


def _members(value: Any, read: set[str]) -> Iterable[tuple[str, object]]:
    """A library's object, such as a client, has none: what it holds is not the user's choice."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return [("", item) for item in value]
    if issubclass(kind, set | frozenset):
        return [("", item) for item in sorted(value, key=repr)]
    if issubclass(kind, dict):
        return [
            (k if type(k) is str else "", part)
            for k in sorted(value, key=repr)
            for part in (k, value[k])
        ]
    if kind is re.Pattern:
        return [("", (value.pattern, value.flags))]
    if kind is Check:
        return [("", value.arguments)]
    if kind is partial:
        return [("", (value.func, value.args, value.keywords))]
    if kind is MethodType:
        return [("", (value.__func__, value.__self__))]
    if kind in (property, staticmethod, classmethod):
        return [("", value.fget if kind is property else value.__func__)]
    if kind is FunctionType and is_own(value.__code__.co_filename):
        return _variables(value)
    return _attributes(value, sorted(read) if _is_users(value) else ["__wrapped__"])


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    yield "", code
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name in _names(code):
        if name in function.__globals__ and not name.startswith("__"):
            yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents


def _attributes(value: object, names: list[str]) -> Iterator[tuple[str, object]]:
    """Without running any of its code."""
    for name in names:
        with suppress(AttributeError, TypeError):
            found = inspect.getattr_static(value, name)
            yield name, found.__get__(value) if type(found) is MemberDescriptorType else found


def _is_users(value: Any) -> bool:
    """Whether it is a module of the user's, a class from one, or an instance of such a class."""
    module = value
    if (kind := type(value)) is not ModuleType:
        name = (value if issubclass(kind, type) else kind).__module__
        # An eval's file is run, and is not kept among the modules.
        if kind is SimpleNamespace or name == "__main__" or not (module := sys.modules.get(name)):
            return True
    return isinstance(file := vars(module).get("__file__"), str) and is_own(file)


def _changed(code: CodeType) -> Iterator[str]:
    """The names of what this code assigns to or adds to, such as a counter or a cache."""
    last: dict[object, str] = {}
    for step in dis.get_instructions(code):
        # All the steps of `self.cache[key] = 1` that concern the cache begin at `self`.
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        loads = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            yield step.argval
        elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or (
            loads and step.argval in _CHANGING
        ):
            yield from [last[start]] if start in last else []
        elif loads and isinstance(step.argval, str):
            last[start] = step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _changed(constant)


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
