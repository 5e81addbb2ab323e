"""Gemini CLI's log is a list of edits. This applies them, and keeps what happened in which order.

Only the latest version of each message is held, so memory does not grow with the snapshots.
"""

from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from retold.formats.agents.faults import unknown
from retold.formats.agents.gemini.records import KINDS, LINES, Head, Message, Patch, claims
from retold.formats.source import Misfit, Source, not_understood, whole_record
from retold.model.events import Problem

_THANKS = "Got it. Thanks for the additional context!"


class Reshaped(NamedTuple):
    """The list of messages became this one, other than by growing."""

    ids: list[str]
    rewound: bool = False


class Edits:
    def __init__(self) -> None:
        self.head = Head()
        self.messages: dict[str, Message] = {}
        self.steps: list[str | Reshaped | Problem] = []
        """An id stands for that message's being added."""
        self.live: dict[str, None] = {}

    def put(self, message: Message) -> None:
        known = self.messages.get(message.id)
        self._merge(message)
        if known and message.tool_calls:
            self.messages[message.id].tool_calls = message.tool_calls
        if message.id not in self.live:
            self.live[message.id] = None
            self.steps.append(Reshaped(list(self.live)) if known else message.id)

    def set(self, head: Head) -> None:
        self.head = Head(
            head.session_id or self.head.session_id,
            self.head.start_time or head.start_time,
            head.summary or self.head.summary,
            head.kind or self.head.kind,
        )
        if head.messages is None:
            return
        ids = list(dict.fromkeys(message.id for message in head.messages))
        added = ids[len(self.live) :]
        grows = ids[: len(self.live)] == list(self.live) and self.messages.keys().isdisjoint(added)
        for message in head.messages:
            self._merge(message)
        if grows:
            self.steps += added
            self.live = dict.fromkeys(ids)
        else:
            self._reshape(ids)

    def rewind(self, id: str) -> None:
        """Gemini CLI itself takes an id that it does not know to mean the very start."""
        ids = list(self.live)
        self._reshape(ids[: ids.index(id)] if id in self.live else [], rewound=True)

    def patch(self, patch: Patch, file: str, line: int) -> None:
        for update in (patch, *patch.updates):
            if update.id in self.messages:
                self._merge(update)
            elif update.id:
                message = f"message {update.id} is updated, but is not in the log"
                self.steps.append(Problem("missing", message, file, line, lost=True))
        removed = set(patch.remove_ids)
        # Those that a new order leaves out come before it.
        order = dict.fromkeys(id for id in patch.order_ids or () if id in self.live)
        ids = [*(id for id in self.live if id not in order), *order]
        ids = [id for id in ids if id not in removed]
        if ids == list(self.live):
            return
        # Compression first appends its summary and copies of the messages that it keeps.
        steps = (step for step in reversed(self.steps) if not isinstance(step, Problem))
        added = (self.messages[id] if isinstance(id, str) else None for id in steps)
        latest = [m for m in takewhile(lambda m: m and not m.tokens, added) if m]
        if summary := summary_in(latest[::-1]):
            at = self.steps.index(summary)
            self.steps[at:] = [step for step in self.steps[at:] if isinstance(step, Problem)]
        self._reshape(ids)

    def _reshape(self, ids: list[str], rewound: bool = False) -> None:
        self.live = dict.fromkeys(ids)
        self.steps.append(Reshaped(ids, rewound))

    def _merge(self, new: Message) -> None:
        """A later version may lack the tokens, and may have its tools' outputs masked."""
        if (old := self.messages.get(new.id)) is None:
            self.messages[new.id] = new
            return
        calls = {call.id: call for call in old.tool_calls or ()}
        for call in new.tool_calls or ():
            known = calls.get(call.id)
            if known is None or known.result is None:
                calls[call.id] = (
                    call if call.name or not known else replace(known, result=call.result)
                )
        old.content = old.content if new.content is None else new.content
        old.thoughts = new.thoughts or old.thoughts
        old.tokens = new.tokens or old.tokens
        old.model = new.model or old.model
        old.tool_calls = list(calls.values())


def edits_of(source: Source) -> Edits:
    edits = Edits()
    first = next(filter(bytes.strip, islice(source.lines(), 10)), b"")
    if first.decode("utf-8-sig", "replace").strip() == "{" and isinstance(source.document, dict):
        _take_document(edits, source.document, source.name, None)
        return edits
    for number, text, line in source.records(LINES):
        if isinstance(line, Problem):
            edits.steps.append(line)
        elif isinstance(line, Misfit):
            edits.steps.append(_misfit(line, source.name, number))
        elif line.set:
            edits.set(line.set)
        elif line.rewind_to is not None:
            edits.rewind(line.rewind_to)
        elif line.patch:
            edits.patch(line.patch, source.name, number)
        elif line.id and line.type in KINDS:
            edits.put(line)
        elif line.session_id:
            _take_document(edits, whole_record(text), source.name, number)
        else:
            edits.steps.append(_misfit(Misfit(whole_record(text), ""), source.name, number))
    return edits


def _take_document(edits: Edits, document: dict[str, object], file: str, line: int | None) -> None:
    """The header, and any messages in it, one by one so that a bad one costs only itself."""
    messages = document.get("messages")
    for value in [document | {"messages": None}, *(messages if isinstance(messages, list) else ())]:
        try:
            if isinstance(value, dict) and "sessionId" in value:
                edits.set(msgspec.convert(value, Head, strict=False))
            elif (message := msgspec.convert(value, Message, strict=False)).type in KINDS:
                edits.put(replace(message, id=message.id or f"message-{len(edits.messages)}"))
            else:
                edits.steps.append(_misfit(Misfit(value, ""), file, line))
        except msgspec.ValidationError as error:
            edits.steps.append(_misfit(Misfit(value, str(error)), file, line))


def _misfit(found: Misfit, file: str, line: int | None) -> Problem:
    if claims(found.value):
        return replace(not_understood(found, "Gemini CLI", file, 0), line=line, lost=True)
    is_message = isinstance(found.value, dict) and "type" in found.value
    return unknown(found.value, file, line, is_message)


def is_summary(message: Message) -> bool:
    return message.type == "user" and "</state_snapshot>" in message.text


def summary_in(messages: list[Message]) -> str | None:
    """The id of a compression's summary. Its tag may be missing, but thanks always follow."""
    for message, after in pairwise([*messages, Message()]):
        if is_summary(message) or (after.text == _THANKS and not after.tokens):
            return message.id
    return None
