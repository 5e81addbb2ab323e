"""Opening a log to add to it. Reading it is the same fold as ever, so its taint is kept."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.log import Reader
from retold.formats.source import Source
from retold.model import events as e
from retold.model.taint import UNKNOWN
from retold.recording.faults import interruption
from retold.recording.journal import Journal, Sink
from retold.session.fold import Fold
from retold.session.session import Session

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
