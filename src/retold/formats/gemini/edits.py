"""Gemini CLI's log is a list of edits. This applies them, and keeps what happened in which order.

Only the latest version of each message is held, so memory does not grow with the snapshots.
"""

from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from retold.formats.gemini.records import Head, Message, Patch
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
        self._live: dict[str, None] = {}

    def put(self, message: Message) -> None:
        known = self.messages.get(message.id)
        self._merge(message)
        if known and message.tool_calls:
            self.messages[message.id].tool_calls = message.tool_calls
        if message.id not in self._live:
            self._live[message.id] = None
            self.steps.append(Reshaped(list(self._live)) if known else message.id)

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
        added = ids[len(self._live) :]
        grows = ids[: len(self._live)] == list(self._live) and self.messages.keys().isdisjoint(
            added
        )
        for message in head.messages:
            self._merge(message)
        if grows:
            self.steps += added
            self._live = dict.fromkeys(ids)
        else:
            self._reshape(ids)

    def rewind(self, id: str) -> None:
        """Gemini CLI itself takes an id that it does not know to mean the very start."""
        ids = list(self._live)
        self._reshape(ids[: ids.index(id)] if id in self._live else [], rewound=True)

    def patch(self, patch: Patch) -> None:
        for update in patch.updates:
            if update.id in self.messages:
                self._merge(update)
        removed = set(patch.remove_ids)
        order = [id for id in patch.order_ids or () if id in self._live]
        ids = [id for id in dict.fromkeys([*order, *self._live]) if id not in removed]
        if ids == list(self._live):
            return
        # Compression first appends its summary and copies of the messages that it keeps.
        added = (self.messages[id] if isinstance(id, str) else None for id in reversed(self.steps))
        latest = [m for m in takewhile(lambda m: m and not m.tokens, added) if m]
        if summary := summary_in(latest[::-1]):
            del self.steps[self.steps.index(summary) :]
        self._reshape(ids)

    def _reshape(self, ids: list[str], rewound: bool = False) -> None:
        self._live = dict.fromkeys(ids)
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


def is_summary(message: Message) -> bool:
    return message.type == "user" and "</state_snapshot>" in message.text


def summary_in(messages: list[Message]) -> str | None:
    """The id of a compression's summary. Its tag may be missing, but thanks always follow."""
    for message, after in pairwise([*messages, Message()]):
        if is_summary(message) or (after.text == _THANKS and not after.tokens):
            return message.id
    return None
