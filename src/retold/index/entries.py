"""What the index keeps of one log, made by the same readers as any other view of it."""

import os
from array import array
from pathlib import Path
from typing import NamedTuple

import msgspec

from retold.errors import RetoldError, Unrecognised
from retold.formats import parts_of, read
from retold.formats.source import printable_path
from retold.index.requests import is_incomplete, plausible, requests_of
from retold.model.value import Value, well_formed
from retold.session.session import Session

Stamp = tuple[int, int, int] | None
_TITLE = 200


class Skipped(Value, frozen=True):
    path: str
    reason: str
    is_log: bool
    """False for a JSON document that is merely something else, as settings are."""


class Entry(Value, frozen=True, array_like=True, tag=0):
    path: str
    id: str
    agent: str
    title: str
    project: str | None
    parent: str | None
    started: float
    last_active: float
    """In a log without times, both are when its file was last written."""
    dated: bool
    runs: int
    messages: int
    subagents: int
    problems: int
    inherited: int
    incomplete: bool


class Unread(Value, frozen=True, array_like=True, tag=1):
    skipped: Skipped


class Reading(NamedTuple):
    files: list[tuple[bytes, Stamp]]
    entry: Entry | Unread
    keys: bytes = b""
    requests: bytes = msgspec.msgpack.encode([])
    text: tuple[bytes, bytes] | None = None


def stamp_of(path: bytes | Path) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of thousands of files is slow
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def reading_of(with_text: bool, path: Path) -> Reading:
    """Stamps are taken first, so that a file that grows meanwhile is read again next time."""
    files = [(os.fsencode(path), stamp_of(path))]
    name = printable_path(path)
    try:
        if path.is_dir():
            # Only a folder that could not be listed comes here. This raises the reason.
            list(path.iterdir())
        files += [(os.fsencode(part), stamp_of(part)) for part in parts_of(path)]
        session = read(path)
        requests = requests_of(session)
        text = None
        if with_text:
            from retold.index.text import packed

            text = packed(session)
        keys = array("q", [request.key for request in requests]).tobytes()
        return Reading(files, _entry(session, path), keys, msgspec.msgpack.encode(requests), text)
    except RetoldError as error:
        skipped = Skipped(name, str(error), is_log(path, error))
    except OverflowError:
        skipped = Skipped(name, f"{name}: a count in it is too large to be real", is_log=True)
    except Exception as error:  # Whatever one file holds, it must not stop thousands.
        reason = error.strerror if isinstance(error, OSError) else None
        skipped = Skipped(name, f"{name}: {reason or repr(error)}", is_log=True)
    return Reading(files[:1], Unread(skipped))


def is_log(path: Path, error: Exception) -> bool:
    """Whether a file that cannot be read is worth a warning. Much JSON is just something else."""
    return not (isinstance(error, Unrecognised) and path.suffix.lower() == ".json")


def _entry(session: Session, path: Path) -> Entry:
    meta, tree = session.meta, list(session.tree())
    moments = [
        meta.created_at,
        *(time for run in session.runs for time in (run.started_at, run.last_active_at)),
        *(attempt.time for span in tree for attempt in span.attempts if not attempt.inherited),
    ]
    known = list(filter(None, map(plausible, moments)))
    written = path.stat().st_mtime
    return Entry(
        printable_path(path),
        well_formed(meta.id),
        meta.agent,
        session.title[:_TITLE],
        meta.workspace,
        meta.parent.session if meta.parent else None,
        min(known).timestamp() if known else written,
        max(known).timestamp() if known else written,
        bool(known),
        len(session.runs),
        sum(len(span.history) for span in tree),
        len(tree) - 1,
        len(session.problems),
        sum([attempt.inherited for span in tree for attempt in span.attempts]),
        is_incomplete(session),
    )
