"""Cutting a session down to share it. Each cut is made on events, so it holds in every view.

A cut goes by where a text came from, so a kind of message that no reader knows yet is left out
too. Only in model traffic, where a harness writes in the person's name, do its marks count.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.history import Message, uses_tool_by_text
from retold.model.tools import strings_in
from retold.model.value import Json
from retold.session.fold import Fold
from retold.session.session import Stretch

LEFT_OUT = "[tool output left out]"
_REMINDER = "<system-reminder>"
# A subagent's arguments to these are what another agent reads as its answer.
_ANSWERING = frozenset(
    {"complete_task", "final_answer", "final_result", "StructuredOutput"}
    | {"send_message", "SendMessage"}
)


def without_tool_output(events: list[e.Event]) -> Iterator[e.Event]:
    """Also without what a harness or a summary says, and without subagents' answers."""
    fold = Fold()
    for event in events:
        fold.feed(event)
    tree = list(fold.session.tree())
    relayed = {id(m) for stretch in tree for m in (*_relayed(stretch), *_results_in_text(stretch))}
    has_calls = any(any(stretch.calls()) or stretch.own_gaps() for stretch in tree)

    def message_of(event: e.Event, name: str) -> Message | None:
        return fold.folding(event.subagent).messages.get(name)

    def cut(event: e.Event, name: str, block: Block) -> Block:
        message = message_of(event, name)
        if type(block) is ToolResult:
            return replace(block, content=LEFT_OUT, citations=(), extra=None)
        if type(block) is ToolCall:
            return _bare_call(block, event.subagent is not None)
        if message is None or type(block) is Opaque:
            return Text(LEFT_OUT)
        if message.origin not in ("person", "model") or id(message) in relayed:
            return emptied(block, LEFT_OUT)
        if message.origin == "person" and type(block) is Text and _REMINDER in block.text:
            return Text(_without_reminders(block.text))
        # A citation quotes what a search found.
        return replace(block, citations=()) if type(block) is Text else block

    for event in events:
        match event:
            case e.Delta():
                message = message_of(event, event.message)
                if message and message.origin == "model" and id(message) not in relayed:
                    yield event
            case e.Amended():
                message = message_of(event, event.message)
                if message and 0 <= event.index < len(message.content):
                    # Of a block that loses nothing, late facts such as a signature are kept.
                    block = message.content[event.index]
                    if event.block or cut(event, event.message, block) == block:
                        yield with_blocks(replace(event, citations=()), cut)
                    elif type(block) is ToolCall:
                        bare = replace(event, arguments=None, raw=None, extra=None, block=block)
                        yield with_blocks(bare, cut)
            case e.ResultAmended():
                yield replace(event, content=None)
            case e.RunEnded("failed", str(), "subject") if has_calls:
                # What a tool raised may have ended the run, under any other exception's name.
                yield replace(event, error=LEFT_OUT)
            case e.Emitted():
                yield replace(event, payload={})
            case e.Rewritten() if event.edit:
                edit = {
                    name: [only_own(block, message_of(event, name), LEFT_OUT) for block in content]
                    for name, content in event.edit.items()
                }
                yield without_copies(with_blocks(replace(event, edit=edit), cut))
            case e.Exchanged():
                pass
            case _:
                yield without_copies(with_blocks(event, cut))


def _relayed(parent: Stretch) -> Iterator[Message]:
    """What its subagents answered, and what they were told that no model's call spelled out."""
    if not parent.subagents:
        return
    given = "\n".join(text for call in parent.calls() for text in strings_in(call.block.input))
    for subagent in parent.subagents:
        for run in subagent.runs:
            answers = [message for message in run.history if message.origin == "model"]
            yield from [message for message in answers if not message.calls] + answers[-1:]
        for message in subagent.history:
            if message.origin == "person" and message.text.strip() not in given:
                yield message


def _results_in_text(stretch: Stretch) -> Iterator[Message]:
    """Where calls are written as text, what answers one comes in the person's name."""
    for before, message in pairwise([None, *stretch.history]):
        asked = before and before.role == "assistant" and not before.calls
        if message and message.role == "user":
            both = [message, before] if before and asked else [message]
            if any(uses_tool_by_text(each.role, each.content) for each in both):
                yield message


def _without_reminders(text: str) -> str:
    before, _, rest = text.partition(_REMINDER)
    _, closed, after = rest.rpartition("</system-reminder>")
    return before + LEFT_OUT + (after if closed and _REMINDER not in after else "")


def _bare_call(call: ToolCall, in_subagent: bool) -> ToolCall:
    if in_subagent and call.name in _ANSWERING:
        return replace(call, arguments={}, raw=None, extra=None)
    # Of a tool that it ran itself, a provider tells in one item.
    return replace(call, extra=None) if call.server else call


def emptied(block: Block, words: str) -> Block:
    """The block with these words for its own. A picture still counts as read."""
    if type(block) is Media:
        return Media(block.media_type, name=words)
    return Reasoning(words) if type(block) is Reasoning else Text(words)


def only_own(block: Block, message: Message | None, words: str) -> Block:
    """For an edit of this message: what it adds, other than calls and results, is a summary."""
    if isinstance(block, ToolCall | ToolResult) or (message and block in message.content):
        return block
    return emptied(block, words)


def with_blocks(event: e.Event, change: Callable[[e.Event, str, Block], Block]) -> e.Event:
    """The event with each block changed. `change` is also told the id of the block's message."""

    def changed(name: str, blocks: list[Block]) -> list[Block]:
        return [_without_atif(change(event, name, block)) for block in blocks]

    match event:
        case e.Said() | e.Responded():
            return replace(event, content=changed(event.id, event.content))
        case e.Returned():
            return replace(event, result=changed(event.id, [event.result])[0])
        case e.Amended() if event.block:
            return replace(event, block=changed(event.message, [event.block])[0])
        case e.Rewritten():
            return replace(
                event,
                edit={name: changed(name, content) for name, content in event.edit.items()},
                insert=[
                    replace(new, content=new.content and changed(new.id, new.content))
                    for new in event.insert
                ],
            )
    return event


def without_copies(event: e.Event) -> e.Event:
    """Without what retold kept and never read, which may repeat anything in the session."""
    match event:
        case e.Problem():
            return replace(event, record=None)
        case e.Stated():
            return replace(event, metadata={}, debug=[])
        case e.Header():
            extra = _understood(event.session.extra, "risky_sends", "git_branch")
            return replace(event, session=replace(event.session, extra=extra))
        case e.Said() | e.Responded():
            extra = _understood(event.extra, "llm_call_count", "reasoning_effort")
            return replace(event, extra=extra)
    return event


def _understood(extra: Json | None, *names: str) -> Json | None:
    kept = {name: value for name, value in (extra or {}).items() if name in names}
    if extra and (atif := _understood(extra.get("atif"), *names)):
        kept["atif"] = atif
    return kept or None


def _without_atif(block: Block) -> Block:
    """Other programs put anything in ATIF's `extra`. A provider's own is needed to resend."""
    extra = getattr(block, "extra", None)
    return replace(block, extra=None) if extra and "atif" in extra else block
