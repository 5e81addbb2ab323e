"""Late facts about a block or a result that the history already holds."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from retold.model.blocks import Block, Reasoning, Text, ToolCall, ToolResult
from retold.model.events import Amended, ResultAmended
from retold.model.history import Message

if TYPE_CHECKING:
    from retold.session.thread import Thread


def amend(thread: "Thread", event: Amended) -> None:
    if (block := _block(thread, event.message, event.index)) is None:
        return
    changes: dict[str, Any] = {
        name: value
        for name in ("arguments", "raw", "signature")
        if (value := getattr(event, name)) is not None and hasattr(block, name)
    }
    if event.citations and isinstance(block, Text | ToolResult):
        changes["citations"] = block.citations + event.citations
    if event.extra and hasattr(block, "extra"):
        changes["extra"] = (block.extra or {}) | event.extra
    new = event.block or replace(block, **changes)
    _swap(thread, thread.messages[event.message], event.index, new)


def amend_result(thread: "Thread", event: ResultAmended) -> None:
    calls = thread.calls.get(event.call)
    if not calls or not calls[0].results:
        thread.complain(f"call {event.call} has no result to amend")
        return
    old = calls[0].results[-1]
    content = old.content if event.content is None else event.content
    for message in reversed(thread.session.history):
        for index, block in enumerate(message.content):
            if block is old:
                new = replace(old, status=event.status or old.status, content=content)
                _swap(thread, message, index, new)
                return


def extend(thread: "Thread", message: str, index: int, text: str) -> None:
    block = _block(thread, message, index)
    if isinstance(block, Text | Reasoning):
        _swap(thread, thread.messages[message], index, replace(block, text=block.text + text))
    elif block is not None:
        thread.complain(f"block {index} of message {message} holds no text to extend")


def _block(thread: "Thread", message: str, index: int) -> Block | None:
    found = thread.messages.get(message)
    if found and 0 <= index < len(found.content):
        return found.content[index]
    thread.complain(f"message {message} has no block {index} to amend")
    return None


def _swap(thread: "Thread", message: Message, index: int, new: Block) -> None:
    old = message.content[index]
    if type(new) is ToolCall and type(old) is not ToolCall:
        thread.complain(f"block {index} of message {message.id} cannot become a tool call")
        return
    message.content[index] = new
    if copy := thread.edited.get(message.id):
        copy.content = [new if block is old else block for block in copy.content]
    if type(old) is ToolCall:
        # It is nearly always the latest, and a scan from the start would be quadratic.
        call = next(call for call in reversed(message.calls) if call.block is old)
        if type(new) is ToolCall:
            call.block, call.profile = new, thread.profile(new)
            for result in call.results:
                thread.read_result(result, call)
        else:
            # A call that became something else was withdrawn by its provider.
            message.calls[:] = [other for other in message.calls if other is not call]
    elif type(old) is ToolResult and type(new) is ToolResult:
        calls = thread.calls.get(old.call, [])
        for call in calls:
            call.results = [new if result is old else result for result in call.results]
        # It may have been denied at first, or have had a milder label.
        thread.read_result(new, calls[0] if calls else None)
