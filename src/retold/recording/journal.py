"""The path of every recorded event: stamped, handed to the sink, and only then folded."""

import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic, time

from msgspec.structs import replace

from retold.model.events import Event, RunStarted
from retold.model.secrets import MASK
from retold.session.fold import Fold

Sink = Callable[[Event], object]
"""Takes each stamped event, one call at a time. If it raises, the event was not recorded."""


class Journal:
    """What a session's recorder shares with its subagents' recorders."""

    __slots__ = ("_epoch", "fold", "lock", "secrets", "seq", "sink", "writing")

    def __init__(self, sink: Sink | None, fold: Fold | None = None, seq: int = 0) -> None:
        self.sink = sink or _nowhere
        self.fold = fold or Fold()
        self.seq = seq
        self.lock = threading.RLock()
        self.writing = False
        self.secrets: set[str] = set()
        """The credentials of the requests so far, which an error may well quote."""
        self._epoch = time() - monotonic()

    def write(self, event: Event, run: str | None, subagent: str | None) -> None:
        """The caller holds the lock."""
        if type(event) is RunStarted and subagent is None:
            # The wall clock can step, so it is read once a run. Within one, times are monotonic.
            self._epoch = time() - monotonic()
        seq, now = (
            self.seq + 1,
            event.time or datetime.fromtimestamp(self._epoch + monotonic(), UTC),
        )
        event = replace(event, seq=seq, time=now, run=run, subagent=subagent)
        self.writing = True
        try:
            try:
                self.sink(event)
            except KeyboardInterrupt:
                # Nobody knows if it was written. Twice is harmless: a reader skips the second.
                self.sink(event)
                self.seq = seq
                self.fold.feed(event)
                raise
            self.seq = seq
            self.fold.feed(event)
        finally:
            self.writing = False

    def scrubbed(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text


def _nowhere(event: Event) -> None:
    pass


def new_uuid() -> str:
    """A version 4 UUID, in a third of the time that the `uuid` module takes."""
    h = os.urandom(16).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"
