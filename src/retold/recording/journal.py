"""The path of every recorded event: stamped, handed to the sink, and only then folded."""

import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from retold.model.events import Event
from retold.session.fold import Fold

Sink = Callable[[Event], object]
"""Takes each stamped event, one call at a time. If it raises, the event was not recorded."""


class Journal:
    """What a session's recorder shares with its subagents' recorders."""

    __slots__ = ("fold", "lock", "seq", "sink")

    def __init__(self, sink: Sink | None, fold: Fold | None = None, seq: int = 0) -> None:
        self.sink = sink
        self.fold = fold or Fold()
        self.seq = seq
        self.lock = threading.RLock()

    def write(self, event: Event, run: str | None, subagent: str | None) -> None:
        """The caller holds the lock."""
        seq = self.seq + 1
        event = replace(event, seq=seq, time=datetime.now(UTC), run=run, subagent=subagent)
        if self.sink:
            self.sink(event)
        self.seq = seq
        self.fold.feed(event)


def new_uuid() -> str:
    """A version 4 UUID, in a third of the time that the `uuid` module takes."""
    h = os.urandom(16).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"
