"""What was typed while the model worked. Some versions log it only as it enters the queue.

So each entry is said at the first chance, and unsaid if a later line turns out to hold it too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from retold.formats.agents.claude_code.records import Line, parts_of
from retold.formats.agents.claude_code.revisions import Revisions
from retold.model.blocks import Block, text_of
from retold.model.events import Event
from retold.model.value import moment


@dataclass
class Entry:
    id: str
    blocks: list[Block]
    time: datetime | None
    left: Literal["dequeue", "remove"] | None = None
    """A dequeued entry is to be a prompt. A removed one goes to the model within the turn."""
    said: Event | None = None

    @property
    def text(self) -> str:
        return text_of(self.blocks, "\n").strip()


class Queue:
    def __init__(self, revisions: Revisions) -> None:
        self._revisions = revisions
        self.entries: list[Entry] = []

    def operate(self, line: Line, id: str) -> None:
        named = Entry(id, [*parts_of(line.content or [])], moment(line.timestamp))
        if line.operation == "enqueue":
            self.entries += [named] if named.blocks else []
            return
        waiting = [entry for entry in self.entries if not entry.left]
        meant = [entry for entry in waiting if entry.text == named.text or not named.blocks]
        if line.operation == "popAll":
            self._drop(meant)
        elif line.operation == "popOne" or line.reason == "pulled_back":
            self._drop(meant[-1:])
        elif meant and line.operation in ("dequeue", "remove"):
            meant[0].left = line.operation

    def logged(self, text: str, as_prompt: bool) -> None:
        """A line of the conversation has this text, which may be that of several entries."""
        lines = f"\n{text.strip()}\n"
        held = {
            entry.text: entry for entry in reversed(self.entries) if f"\n{entry.text}\n" in lines
        }
        # A prompt can differ from what was queued, as when a paste is expanded.
        dequeued = [entry for entry in self.entries if as_prompt and entry.left == "dequeue"]
        self._drop(list(held.values()) or dequeued[:1])

    def unsaid(self) -> Iterator[Entry]:
        return (entry for entry in self.entries if entry.said is None)

    def forget_sent(self) -> None:
        """The model has answered what left the queue, so the same words again are new ones."""
        self.entries = [entry for entry in self.entries if not entry.left]

    def _drop(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.entries.remove(entry)
            if entry.said:
                self._revisions.replace(entry.said)
