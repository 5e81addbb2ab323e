"""When two tool calls count as the same."""

from typing import Any

from retold.model.blocks import ToolCall
from retold.model.value import Json
from retold.providers.wire import tool_name


def arguments_of(call: ToolCall) -> Json:
    """As an object, which is how a call with free-form input is sent to any provider."""
    given = call.input
    return given if isinstance(given, dict) else {} if given is None else {"input": given}


def same_arguments(one: Any, other: Any) -> bool:
    """As JSON values, without the space at the ends of strings."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_arguments(one[k], other[k]) for k in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_arguments, one, other))
    if isinstance(one, str) and isinstance(other, str):
        return one.strip() == other.strip()
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def same_tool(one: ToolCall, other: ToolCall) -> bool:
    """A name that a provider does not allow was sent as the nearest that it does."""
    return tool_name(one.name) == tool_name(other.name)


def same_call(one: ToolCall, other: ToolCall) -> bool:
    return same_tool(one, other) and same_arguments(arguments_of(one), arguments_of(other))
