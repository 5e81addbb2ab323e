"""A plain list of messages as a provider takes it: bare, in a request, or one on each line."""

import re
from collections.abc import Iterator
from typing import Any

from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import LineDecoder, Misfit, Source
from retold.model import events as e
from retold.model.blocks import Opaque, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.value import Json
from retold.providers import PROVIDERS, Provider
from retold.providers.wire import listed

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "model")
_LISTS = {"anthropic": "messages", "openai": "messages", "responses": "input", "gemini": "contents"}
_ANTHROPIC = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_NAMES_A_FORMAT = re.compile(r"(?!response_|output_|anthropic_)(?:\w+_)?(?:format|version)", re.I)
_FOREIGN = "has tool calls in a form that is no provider's"
_OF_CALLS = re.compile("call|tool|action|function|command", re.I)
_CALL_IN_TEXT = re.compile(
    r"<(?:tool_call|tool_use|function_calls|function=|invoke name=|execute_\w+>)|^Action Input:",
    re.M,
)
_RESULT_IN_TEXT = re.compile(
    r"\s*(?:<(?:returncode|tool_response|tool_result|function_results|observation)>|Observation:"
    r"|OBSERVATION:|EXECUTION RESULT|\[\w+(?: for [^\n]{0,500})?\] Result:)"
)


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
    if any(map(_calls_by_text, request.messages)):
        yield e.Gap("its agent writes tool calls as plain text", ("calls",))
    yield from _told(request.messages)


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


def _calls_by_text(said: e.Said) -> bool:
    text = text_of(said.content)
    if said.role == "assistant":
        return _CALL_IN_TEXT.search(text) is not None
    return said.role == "user" and _RESULT_IN_TEXT.match(text) is not None


def _provider(settings: Json, given: list[Any]) -> Provider:
    messages = [message for message in given if isinstance(message, dict)]
    parts = [p for m in messages for p in listed(m.get("content")) if isinstance(p, dict)]
    kinds = {str(each.get("type")) for each in (*messages, *parts)}
    roles = {str(message.get("role")) for message in messages}
    if any("parts" in message for message in messages):
        return PROVIDERS["gemini"]
    if "input" in settings or kinds & {"function_call", "input_text", "output_text"}:
        return PROVIDERS["responses"]
    if roles & {"tool", "function"} or any(message.get("tool_calls") for message in messages):
        return PROVIDERS["openai"]
    tools = [tool for tool in listed(settings.get("tools")) if isinstance(tool, dict)]
    declared = "system" in settings or any("input_schema" in tool for tool in tools)
    blocks = any(kind.endswith(_ANTHROPIC) for kind in kinds)
    return PROVIDERS["anthropic" if declared or blocks else "openai"]


def _told(messages: list[e.Said]) -> Iterator[e.Event]:
    steering = False
    for said in messages:
        if said.role == "assistant":
            yield e.Responded(said.id, said.content, stop="unknown")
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
