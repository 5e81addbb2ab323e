"""The path of every recorded event: stamped, handed to the sink, and only then folded.

Opening a log to add to it is the same fold as ever, so its taint is kept.
"""

import os
import threading
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic, time

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.log import Reader
from retold.formats.source import Source
from retold.model import events as e
from retold.model.events import Event, RunStarted
from retold.model.secrets import MASK
from retold.model.tools import UNKNOWN
from retold.recording.faults import interruption
from retold.session.fold import Fold
from retold.session.session import Session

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


_HEADER = b'{"type":"header","format":"retold"'


def resume(path: Path, sink: Sink) -> Journal:
    """The journal of the log so far, with what its last writer left open closed off."""
    source, fold = Source(path), Fold()
    reader = Reader(source.name)
    if path.exists():
        _read(source, reader, fold)
    journal = Journal(sink, fold, reader.seq)
    for end in reader.interruptions():
        # It was over when its writer died, however long ago that was.
        run = fold.run_of(end.subagent)
        journal.write(replace(end, time=run and run.last_active_at), end.run, end.subagent)
    for event in _taking_over(fold.session):
        journal.write(event, None, None)
    return journal


def _read(source: Source, reader: Reader, fold: Fold) -> None:
    with source.path.open("rb") as file:
        start = file.read(4096).strip(b"\0\r\n")
    if start.startswith((b"{", BOM_UTF8)):
        for number, line in enumerate(source.lines(), 1):
            for event in reader.read(line, number):
                fold.feed(event)
    # A crash of the machine can leave nothing but part of the header.
    stub = b"\n" not in start and start.startswith(_HEADER[: len(start)])
    if not (reader.has_header or stub):
        raise Unreadable(
            f"{source.name}: not a retold log, so nothing can be added to it. "
            "To continue another kind of session, convert it with `retold export --to retold`."
        )


def _taking_over(session: Session) -> Iterator[e.Event]:
    """What a log that was converted from another format needs before ours can follow."""
    if session.runs and session.runs[-1].status == "pending":
        yield interruption()
    if session.meta.checkpointed:
        last = len(session.convo.messages) - 1
        if last >= 0 and session.taint_timeline.covering(last) is None:
            yield e.Tainted(UNKNOWN)
        # From here on each result carries its own taint.
        yield replace(e.header(replace(session.meta, checkpointed=False)), time=None)
