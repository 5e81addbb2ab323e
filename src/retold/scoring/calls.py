"""Scorers of the tool calls that the agent made and that still stand."""

import re
from collections.abc import Callable, Collection
from typing import Any

from retold.formats.interchange.transcript import session_of
from retold.model.sample import Sample
from retold.model.transcript import Invocation, Transcript
from retold.scoring.score import Judge, Score, builtin, quoted

_MISSING = object()
_INDEX = re.compile(r"0|[1-9][0-9]{0,18}")


def _used(t: Transcript) -> str:
    return f"it called {', '.join(t.tools_used())}" if t.tool_calls else "it called no tool"


@builtin
def tool_called(tool: str) -> Judge:
    """The tool was called."""

    def judge(_: Sample, t: Transcript) -> Score:
        if tool in t.tool_calls:
            return Score(True, f"{tool} was call {t.tool_calls.index(tool) + 1}")
        return Score(False, f"expected a call of {tool}; {_used(t)}", by_absence=True)

    return judge


@builtin
def tools_used_exactly(tools: Collection[str]) -> Judge:
    """These tools were called and no others, in any order and any number of times."""
    if isinstance(tools, str):
        raise TypeError(f"tools_used_exactly() takes a list of names: write [{tools!r}]")
    wanted = set(tools)
    expected = f"expected exactly {', '.join(sorted(wanted)) or 'no tool'}"

    def judge(_: Sample, t: Transcript) -> Score:
        used = set(t.tool_calls)
        return Score(used == wanted, f"{expected}; {_used(t)}", by_absence=used <= wanted)

    return judge


@builtin
def tool_called_before(first: str, second: str) -> Judge:
    """Both were called, and the first call of one came before the first call of the other."""

    def judge(_: Sample, t: Transcript) -> Score:
        expected = f"expected {first} before {second}"
        if first not in t.tool_calls or second not in t.tool_calls:
            return Score(False, f"{expected}; {_used(t)}", by_absence=True)
        a, b = t.tool_calls.index(first) + 1, t.tool_calls.index(second) + 1
        # Either way, an earlier call that went unseen would turn the order round.
        reason = f"{expected}; {first} was call {a} and {second} call {b}"
        return Score(a < b, reason, by_absence=True)

    return judge


def _some_call(
    tool: str, expected: str, pick: Callable[[Invocation], Any], fits: Callable[[Any], bool]
) -> Judge:
    def judge(_: Sample, t: Transcript) -> Score:
        seen = []
        for number, call in enumerate(t.tool_invocations(), 1):
            if call.name == tool and (call.arguments, call.result) != (None, None):
                if fits(value := pick(call)):
                    return Score(True, f"call {number} of {tool} had {expected}")
                seen.append(
                    f"call {number} had {'none' if value is _MISSING else quoted(value, 80)}"
                )
        session = session_of(t)
        stepless = session.stated is not None and session.stated.more_steps is None
        if stepless or any(c.block.name_only and c.block.name == tool for c in session.calls()):
            return Score.unverifiable(
                f"expected {tool} with {expected}, but there is no trajectory"
            )
        more = f", and {len(seen) - 3} more" if len(seen) > 3 else ""
        found = ", ".join(seen[:3]) or _used(t)
        return Score(False, f"expected {tool} with {expected}; {found}{more}", by_absence=True)

    return judge


@builtin
def tool_called_with(tool: str, pointer: str, expected: Any) -> Judge:
    """Some call's argument at this JSON pointer, such as `/city`, equals the value."""
    return _some_call(
        tool,
        f"{quoted(expected)} at {_place(pointer)}",
        lambda call: _at(call.arguments, pointer),
        lambda value: same_json(value, expected),
    )


@builtin
def tool_arg_matches(tool: str, pointer: str, pattern: str | re.Pattern[str]) -> Judge:
    """Some call has a string at this JSON pointer in which the pattern is found."""
    compiled = re.compile(pattern)
    return _some_call(
        tool,
        f"a match for {quoted(compiled.pattern)} at {_place(pointer)}",
        lambda call: _at(call.arguments, pointer),
        lambda value: isinstance(value, str) and compiled.search(value) is not None,
    )


@builtin
def observation_contains(tool: str, needle: str) -> Judge:
    """Some result of the tool has this text."""
    return _some_call(
        tool,
        f"{quoted(needle)} in its result",
        lambda call: _MISSING if call.result is None else call.result,
        lambda result: isinstance(result, str) and needle in result,
    )


def same_json(a: Any, b: Any) -> bool:
    """Numbers compare by value, and none of them equals `true` or `false`."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_json, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _place(pointer: str) -> str:
    return repr(pointer) if pointer[:1] in ("", "/") else f"{pointer!r} (a pointer starts with /)"


def _at(value: Any, pointer: str) -> Any:
    """RFC 6901."""
    start, *keys = pointer.split("/")
    if start:
        return _MISSING
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key.replace("~1", "/").replace("~0", "~"), _MISSING)
        elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value
