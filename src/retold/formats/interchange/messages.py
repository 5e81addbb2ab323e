"""A plain list of messages as a provider takes it: bare, in a request, or one on each line."""

import re
from collections.abc import Iterator
from typing import Any

from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import LineDecoder, Misfit, Source
from retold.model import events as e
from retold.model.blocks import Opaque, Text, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.history import BY_TEXT, uses_tool_by_text
from retold.model.value import Json
from retold.providers import PROVIDERS, Provider
from retold.providers.wire import listed, string

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "model")
_LISTS = {"anthropic": "messages", "openai": "messages", "responses": "input", "gemini": "contents"}
_ANTHROPIC = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_NAMES_A_FORMAT = re.compile(
    r"(?!(?:response|output|anthropic|api)_)(?:\w+_)?(?:format|version)", re.I
)
_FOREIGN = "has tool calls in a form that is no provider's"
_WORDS = "call|tool|action|function|command|exec"
_OF_CALLS = re.compile(rf"(?i:(?<![a-z])(?:{_WORDS})|^code$)|(?<=[a-z])(?:{_WORDS.title()})")
_OFFERS = re.compile(r"(?i)(?:\w+_)?(?:tools|functions)|tool_?c(?:hoice|onfig)|function_call")
"""The keys of a request that say what may be called."""


def claims_line(record: Json) -> bool:
    return record.get("role") in _ROLES and not record.keys().isdisjoint(
        ("content", "tool_calls", "parts")
    )


def claims(document: Any) -> bool:
    """Many programs keep messages in a file of their own, with calls where only they know."""
    if isinstance(document, dict) and any(map(_NAMES_A_FORMAT.fullmatch, document)):
        return False
    return any(isinstance(each, dict) and claims_line(each) for each in _listed(document))


def _listed(document: Any) -> list[Any]:
    if isinstance(document, dict):
        document = next((document[key] for key in _LISTS.values() if key in document), None)
    return document if isinstance(document, list) else []


def events(source: Source) -> Iterator[e.Event]:
    yield e.header(e.Meta(source.stem, "messages"))
    try:
        document = source.document
    except Unreadable:
        document = None
    found: list[tuple[str, int | None, Any]] = []
    if claims(document):
        found = [(f"message {n}", None, each) for n, each in enumerate(_listed(document))]
    else:
        document = None
        for line, _, record in source.records(LineDecoder[Any](Any, claims_line)):
            if isinstance(record, e.Problem):
                yield record
            else:
                found.append(("it", line, record.value if isinstance(record, Misfit) else record))

    settings = document if isinstance(document, dict) else {}
    provider = _provider(settings, [message for _, _, message in found])
    key, messages = _LISTS[provider.name], []
    for what, number, message in found:
        try:
            read = provider.request({key: [message]}).messages
        except Unreadable as error:
            said = f"{what} {_FOREIGN if _names_calls(message) else f'is {error}'}; skipped"
            yield e.Problem("damaged", said, source.name, number, lost=True, record=message)
        else:
            messages.append(message)
            if _has_unread_calls(message, read):
                said = f"{what} {_FOREIGN}"
                yield e.Problem("unknown", said, source.name, number, lost=True)
    try:
        request = provider.request(settings | {key: messages})
    except Unreadable as error:
        yield e.Problem("damaged", f"{error}; only its messages were read", source.name)
        request = provider.request({key: messages})
    if request.config != Config(provider=provider.name):
        yield e.Configured(request.config)
    beside = {name: value for name, value in settings.items() if value is not _listed(document)}
    yield from _gaps(beside, request.messages)
    yield from _told(request.messages, _refusals(messages))


def _has_unread_calls(given: Any, read: list[e.Said]) -> bool:
    if not isinstance(given, dict) or given.get("role") not in ("assistant", "model"):
        return False
    blocks = [block for said in read for block in said.content]
    if any(type(block) is Opaque and _names_calls(block.data) for block in blocks):
        return True
    names = [block.name for block in blocks if type(block) is ToolCall]
    return not all(names) if names else _names_calls(given)


def _names_calls(value: Any, depth: int = 2) -> bool:
    """Whether a key or a type says that there are calls, here or just inside."""
    return isinstance(value, dict) and any(
        (item and _OF_CALLS.search(str(item) if key == "type" else key))
        or (depth > 1 and _names_calls(item, depth - 1))
        for key, item in value.items()
    )


def _holds_calls(value: Any, depth: int = 8) -> bool:
    """Whether there are calls anywhere in a value that no provider reads."""
    if not (depth and isinstance(value, dict | list)):
        return False
    if isinstance(value, list):
        return any(_holds_calls(item, depth - 1) for item in value)
    inner = {key: item for key, item in value.items() if isinstance(item, dict | list)}
    return _names_calls(inner | {"type": value.get("type")}, 1) or any(
        _holds_calls(item, depth - 1) for key, item in inner.items() if not _OFFERS.fullmatch(key)
    )


def _gaps(beside: Json, messages: list[e.Said]) -> Iterator[e.Gap]:
    for key, value in beside.items():
        if not _OFFERS.fullmatch(key) and _holds_calls({key: value}):
            yield e.Gap(f"there are calls under {key!r}, beside the messages", ("calls",))
    if any(uses_tool_by_text(said.role, said.content) for said in messages):
        yield BY_TEXT
    called = False
    for said in messages:
        if said.role == "assistant":
            called = ToolCall in map(type, said.content)
        elif not called and any(type(b) is ToolResult and not b.call for b in said.content):
            yield e.Gap(f"message {said.id} is a result, and no call comes before it", ("calls",))
            return


def _refusals(messages: list[Any]) -> set[str]:
    """OpenAI gives a refusal a field of its own, in a message or in a part of one."""
    return {text for each in _with_parts(messages) if (text := string(each.get("refusal")))}


def _with_parts(given: list[Any]) -> list[Json]:
    """The messages that are objects, and then their parts that are."""
    messages = [message for message in given if isinstance(message, dict)]
    return messages + [p for m in messages for p in listed(m.get("content")) if isinstance(p, dict)]


def _provider(settings: Json, given: list[Any]) -> Provider:
    messages = [message for message in given if isinstance(message, dict)]
    kinds = {str(each.get("type")) for each in _with_parts(messages)}
    roles = {str(message.get("role")) for message in messages}
    if any("parts" in message for message in messages):
        return PROVIDERS["gemini"]
    has_items = any("role" not in m and str(m.get("type")).endswith("_call") for m in messages)
    if "input" in settings or has_items or kinds & {"function_call", "input_text", "output_text"}:
        return PROVIDERS["responses"]
    if roles & {"tool", "function"} or any(message.get("tool_calls") for message in messages):
        return PROVIDERS["openai"]
    tools = [tool for tool in listed(settings.get("tools")) if isinstance(tool, dict)]
    declared = "system" in settings or any("input_schema" in tool for tool in tools)
    blocks = any(kind.endswith(_ANTHROPIC) for kind in kinds)
    return PROVIDERS["anthropic" if declared or blocks else "openai"]


def _told(messages: list[e.Said], refusals: set[str]) -> Iterator[e.Event]:
    steering = False
    for said in messages:
        if said.role == "assistant":
            refused = any(type(block) is Text and block.text in refusals for block in said.content)
            yield e.Responded(said.id, said.content, stop="refusal" if refused else "unknown")
        elif said.origin == "tool":
            results = (block for block in said.content if type(block) is ToolResult)
            yield from (e.Returned(f"{said.id}.{n}", each) for n, each in enumerate(results))
        else:
            person = said.origin == "person"
            yield e.Said(
                said.id, said.content, said.role, said.origin, steering=steering and person
            )
        steering = said.origin == "tool" or (steering and said.origin == "person")


FORMAT = Format("messages", events, claims_line, claims)
