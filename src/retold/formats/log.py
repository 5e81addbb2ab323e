"""retold's own log: one event a line, each with a sequence number."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import LineDecoder, Misfit, Source, not_understood
from retold.model.events import VERSION, Event, Header, Problem, RunEnded, RunStarted
from retold.model.value import Json, is_plausible, moment
from retold.session.fold import Fold

_TYPES = [event.__struct_config__.tag for event in get_args(Event)]
_encode = msgspec.json.Encoder().encode


def claims(record: Json) -> bool:
    return record.get("format") == "retold" or (
        type(record.get("seq")) is int and record.get("type") in _TYPES
    )


_LINES = LineDecoder[Event](Event, claims)


def line_of(event: Event) -> bytes:
    return _encode(event) + b"\n"


def lines_of(events: Iterable[Event]) -> Iterator[bytes]:
    """A whole log for these events, each stamped with its number and its run."""
    folding = Fold()
    for seq, event in enumerate(events, 1):
        folding.feed(event)
        run = folding.run_of(event.subagent)
        yield line_of(replace(event, seq=seq, run=run.id if run else None))


def events(source: Source) -> Iterator[Event]:
    reader = Reader(source.name)
    source.live = has_writer(source.path)
    for number, _, record in source.records(_LINES):
        yield from reader.take(record, number)
    reader.insist_on_header()
    if reader.open_runs and not has_writer(source.path):
        yield from reader.interruptions()


class Reader:
    """Checks a log's records one at a time, so that it can follow a file that is growing."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.seq = 0
        self._has_header = False
        self.open_runs: dict[str | None, str] = {}
        """The run that has begun and not ended, for the session and for each subagent."""
        self._excused = 0

    def read(self, line: bytes, number: int) -> Iterator[Event]:
        try:
            found: Iterable[Event | Misfit | Problem] = [_LINES.decode(line)]
        except (ValueError, RecursionError):
            found = (record for _, record in _LINES.salvage(line, self.file, number))
        for record in found:
            yield from self.take(record, number)

    def take(self, record: Event | Misfit, number: int) -> Iterator[Event]:
        event = self._misfit(record, number) if isinstance(record, Misfit) else record
        if event.seq == 0 and type(event) is Problem:
            # The number that a damaged line held is not reported again as missing.
            self._excused += int(event.lost)
        elif event.seq:
            if event.seq <= self.seq:
                yield Problem(
                    "damaged", f"event {event.seq} comes again; skipped", self.file, number
                )
                return
            if (missing := event.seq - self.seq - 1) > self._excused:
                message = f"events are missing before this line: {missing}"
                yield Problem("missing", message, self.file, number, lost=True)
            self.seq, self._excused = event.seq, 0
        if event.time and not (event.time.tzinfo and is_plausible(event.time)):
            event = replace(event, time=moment(event.time.isoformat()))
        if type(event) is Header:
            if created := event.session.created_at:
                meta = replace(event.session, created_at=moment(created.isoformat()))
                event = replace(event, session=meta)
            self._check_version(event.version)
            self._has_header = True
        elif type(event) is RunStarted:
            self.open_runs[event.subagent] = event.id
        elif type(event) is RunEnded:
            self.open_runs.pop(event.subagent, None)
        yield event

    def insist_on_header(self) -> None:
        if not self._has_header:
            raise Unreadable(f"{self.file}: a retold log whose header line is missing or damaged")

    def interruptions(self) -> list[RunEnded]:
        """The ends of the runs that a dead writer left open."""
        error = "the run was interrupted: its recorder stopped before it ended"
        return [
            RunEnded("interrupted", error, stop_cause="interrupted", run=run, subagent=subagent)
            for subagent, run in reversed(self.open_runs.items())
        ]

    def _misfit(self, record: Misfit, number: int) -> Problem:
        fields = record.value if isinstance(record.value, dict) else {}
        if fields.get("format") == "retold":
            self._check_version(fields.get("version"))
        kind, seq = fields.get("type"), fields.get("seq")
        problem = not_understood(record, kind if kind in _TYPES else None, self.file, number)
        lost = problem.lost or kind in _TYPES
        return replace(problem, lost=lost, seq=seq if type(seq) is int else 0)

    def _check_version(self, version: Any) -> None:
        if str(version).partition(".")[0] != str(VERSION):
            raise Unreadable(
                f"{self.file}: this log has format version {version}, and this retold reads "
                f"version {VERSION}. Upgrade retold to open it."
            )


def lock_path(log: Path) -> Path:
    """The file that a log's one writer keeps locked."""
    log = log.resolve()
    return log.with_name(f".{log.name}.lock")


def has_writer(log: Path) -> bool:
    try:
        with lock_path(log).open("rb") as file:
            if sys.platform == "win32":
                from filelock import FileLock

                FileLock(lock_path(log), blocking=False).acquire().lock.release()
            else:
                import fcntl

                # Shared and read-only: readers do not meet each other, and need no right to write.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | TimeoutError)
    return False


def schema() -> Json:
    """The JSON Schema of one line."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a retold log, version {VERSION}",
        **msgspec.json.schema(Event),
    }


FORMAT = Format("retold", events, claims_line=claims)
