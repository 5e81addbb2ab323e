"""The index's SQLite file, and bringing it up to date: only what has changed is read again.

It holds nothing that the files do not, so a damaged one is deleted.
"""

import os
import sqlite3
import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from retold import pricing
from retold.errors import RetoldError, is_log
from retold.formats import file_of, owners, parts_of, plug_in_versions, read, stamp_of
from retold.formats.listing import borrowed_by, database_stamps, listing, sessions_in
from retold.formats.source import Stamp, file_stamp, printable_path
from retold.home import cache_folder
from retold.index.counting import Indexed, keys_of, tallies_of
from retold.model.value import Value, plausible, well_formed
from retold.parallel import each_file
from retold.session.session import Session
from retold.session.spend import Billed, billed

T = TypeVar("T")

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""`(items, total, doing)` to the same items, which it may count as they pass."""

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS readings (path BLOB PRIMARY KEY, id BLOB, reading BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS bills (path BLOB PRIMARY KEY, lines BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS texts (path BLOB PRIMARY KEY, text BLOB NOT NULL, places BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS databases (path BLOB PRIMARY KEY, stamps BLOB, sessions BLOB NOT NULL);
CREATE TRIGGER IF NOT EXISTS forget AFTER DELETE ON readings BEGIN
    DELETE FROM bills WHERE path = old.path;
    DELETE FROM texts WHERE path = old.path;
END;
"""
_WAIT = 60
"""Seconds for another command's write, which is one batch of rows."""
_BATCH = 8 * 2**20
_TITLE = 200


class Skipped(Value, frozen=True):
    """A file that could not be read."""

    path: str
    reason: str
    is_log: bool
    """False for a JSON document that is merely something else, as settings are."""


class Reading(Value, frozen=True, array_like=True):
    """What came of reading one path, and how to tell whether that still holds."""

    stamps: dict[bytes, Stamp | None]
    """Its own, then those of its subagents' files, from just before they were read."""
    session: Indexed | None = None
    skipped: Skipped | None = None
    has_text: bool = True
    prices: str = ""
    """The edition of those in the session's tallies."""
    shared: dict[bytes, Stamp | None] = {}
    """The files that it borrows from."""
    borrowed: str = ""

    @property
    def path(self) -> bytes:
        return next(iter(self.stamps))


class _Rows(NamedTuple):
    reading: Reading
    bill: bytes = b""
    text: tuple[bytes, ...] = ()


class _Outdated(Exception):
    """Another command has changed a row since this one brought it up to date."""


_encode = msgspec.msgpack.Encoder().encode
_decode_reading = msgspec.msgpack.Decoder(Reading).decode
_decode_stamps = msgspec.msgpack.Decoder(dict[bytes, Stamp]).decode
_decode_bill = msgspec.msgpack.Decoder(list[Billed]).decode


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._prices = pricing.edition()
        self._shared_stamp = cache(stamp_of)
        self._session_stamps: dict[bytes, Stamp] = {}

    def refreshed(
        self, paths: Sequence[Path], with_text: bool = False, progress: Track | None = None
    ) -> tuple[list[Indexed], list[Skipped]]:
        """The sessions at these paths as they are now, and the files that cannot be read."""
        roots = [path.resolve() for path in paths]
        named = {os.fsencode(root) for root in roots}
        listed = dict.fromkeys(listing(roots, self._sessions_in))
        known = {reading.path: reading for root in named for reading in self._under(root)}
        readings = {
            path: revised
            for path, old in known.items()
            if path in listed
            and (old.has_text or not with_text)
            and self._is_unchanged(old, path in named)
            and (revised := self._revised(old))
        }
        self._update(known, readings)
        loose = _not_in(readings, listed)
        owned = owners(loose, listed)
        readings |= self._read([owned.get(path, path) for path in loose], with_text, progress)
        # The subagents of a session that cannot be read count by themselves.
        readings |= self._read(_not_in(readings, loose), with_text, progress)
        self._forget_deleted(listed, known)
        parts = {part for path, one in readings.items() for part in one.stamps if part != path}
        whole = [readings[path] for path in sorted(readings) if path not in parts]
        sessions = [one.session for one in whole if one.session]
        return sessions, [one.skipped for one in whole if one.skipped]

    def paths_with(self, prefix: str) -> list[Path]:
        """Those whose session's id started so, in any letter case, when they were last read."""
        start = prefix.lower().encode(errors="replace")
        query = "SELECT path FROM readings WHERE id BETWEEN ? AND ?"
        rows = self._database.execute(query, (start, start + b"\xff"))
        return [Path(os.fsdecode(path)) for (path,) in rows]

    def bill(self, session: Indexed) -> list[Billed]:
        return _decode_bill(*self._row("SELECT lines FROM bills WHERE path = ?", session))

    def text(self, session: Indexed) -> tuple[bytes, ...]:
        return self._row("SELECT text, places FROM texts WHERE path = ?", session)

    def _row(self, query: str, session: Indexed) -> tuple[bytes, ...]:
        if not (rows := self._database.execute(query, (session.location,)).fetchall()):
            raise _Outdated
        return tuple(rows[0])

    def _under(self, root: bytes) -> list[Reading]:
        folder = root.rstrip(os.sep.encode()) + os.sep.encode()
        query = "SELECT reading FROM readings WHERE path = ? OR path BETWEEN ? AND ?"
        rows = self._database.execute(query, (root, folder, folder + b"\xff\xff"))
        return [_decode_reading(reading) for (reading,) in rows]

    def _sessions_in(self, file: Path) -> list[Path] | None:
        """A database is opened only if it has changed: to list its sessions may scan all of it."""
        key = os.fsencode(file), _encode(database_stamps(file))
        query = "SELECT sessions FROM databases WHERE path = ? AND stamps = ?"
        if rows := self._database.execute(query, key).fetchall():
            stamps = _decode_stamps(*rows[0])
        elif (sessions := sessions_in(file)) is not None:
            stamps = {os.fsencode(path): stamp for path, stamp in sessions.items()}
            with self._database as database:
                database.execute("REPLACE INTO databases VALUES (?, ?, ?)", (*key, _encode(stamps)))
        else:
            return None
        self._session_stamps |= stamps
        return [Path(os.fsdecode(path)) for path in stamps]

    def _is_unchanged(self, reading: Reading, named: bool) -> bool:
        for path, stamp in reading.stamps.items():
            if (self._session_stamps.get(path) or stamp_of(path)) != stamp:
                return False
        if reading.skipped:
            # A session in a database may have failed only because that was locked.
            return file_stamp(reading.path) is not None
        # In a folder, a new subagent's file is seen in the listing.
        subagents = len(reading.stamps) - 1
        return not named or len(parts_of(Path(os.fsdecode(reading.path)))) == subagents

    def _revised(self, reading: Reading) -> Reading | None:
        """After a change to prices or to a file that it borrows from. None if it must be read."""
        then = reading.shared
        if then and then != {file: self._shared_stamp(file) for file in then}:
            shared, borrowed = _borrowing(Path(os.fsdecode(reading.path)))
            if borrowed != reading.borrowed:
                return None
            reading = replace(reading, shared=shared)
        if reading.session and reading.prices != self._prices:
            return self._tallied(reading, reading.session, self.bill(reading.session))
        return reading

    def _tallied(self, reading: Reading, session: Indexed, bill: list[Billed]) -> Reading:
        tallied = replace(session, tallies=tallies_of(bill, session.started))
        return replace(reading, session=tallied, prices=self._prices)

    def _update(self, old: dict[bytes, Reading], new: dict[bytes, Reading]) -> None:
        """Unless another command has put a later reading in the old one's place."""
        with self._database as database:
            database.executemany(
                "UPDATE readings SET reading = ? WHERE path = ? AND reading = ?",
                [(_encode(new[at]), at, _encode(old[at])) for at in new if new[at] is not old[at]],
            )

    def _read(
        self, paths: list[bytes], with_text: bool, progress: Track | None
    ) -> dict[bytes, Reading]:
        unread = [Path(os.fsdecode(path)) for path in dict.fromkeys(paths)]
        found: Iterable[tuple[Path, _Rows]] = each_file(partial(_rows_of, with_text), unread)
        found = progress(found, len(unread), "Reading") if progress else found
        readings, batch, size = {}, [], 0
        for _, (reading, bill, text) in found:
            if reading.session:
                # Not in the workers, each of which would have to load the prices.
                reading = self._tallied(reading, reading.session, _decode_bill(bill))
            readings[reading.path] = reading
            batch.append(_Rows(reading, bill, text))
            size += len(bill) + sum(map(len, text))
            if size > _BATCH:
                self._write(batch)
                batch, size = [], 0
        self._write(batch)
        return readings

    def _write(self, batch: list[_Rows]) -> None:
        """Rows are gathered first, so that another command waits for no file to be read."""
        with self._database as database:
            for reading, bill, text in batch:
                path, id = reading.path, reading.session and reading.session.id.lower().encode()
                row = (path, id, _encode(reading))
                database.execute("DELETE FROM readings WHERE path = ?", (path,))
                database.execute("INSERT INTO readings VALUES (?, ?, ?)", row)
                database.execute("INSERT INTO bills VALUES (?, ?)", (path, bill))
                if text:
                    database.execute("INSERT INTO texts VALUES (?, ?, ?)", (path, *text))

    def _forget_deleted(self, listed: Container[bytes], known: Container[bytes]) -> None:
        """Whatever is asked about, the index keeps no text of a file that has been deleted."""
        for table in ("readings", "databases"):
            gone = [
                (path,)
                for (path,) in self._database.execute(f"SELECT path FROM {table}").fetchall()
                if path not in listed and (path in known or not _has_file(path))
            ]
            with self._database as database:
                database.executemany(f"DELETE FROM {table} WHERE path = ?", gone)


def _has_file(path: bytes) -> bool:
    """A database that was not asked about is not opened."""
    return bool(file_stamp(path) or file_stamp(file_of(Path(os.fsdecode(path)))))


def _not_in(readings: dict[bytes, Reading], paths: Iterable[bytes]) -> list[bytes]:
    covered = {path for reading in readings.values() for path in reading.stamps}
    return [path for path in paths if path not in covered]


def _borrowing(path: Path) -> tuple[dict[bytes, Stamp | None], str]:
    """It asks twice, so that the stamps are older than the values."""
    stamps = {os.fsencode(file): stamp_of(file) for file in borrowed_by(path)}
    return stamps, ascii(list(borrowed_by(path).values())) if stamps else ""


def _rows_of(with_text: bool, path: Path) -> _Rows:
    """Stamps are taken first, so that a file that grows meanwhile is read again next time."""
    own, name = {os.fsencode(path): stamp_of(path)}, printable_path(path)
    try:
        if path.is_dir():
            # Only a folder that could not be listed comes here. This raises the reason.
            list(path.iterdir())
        stamps = own | {os.fsencode(part): stamp_of(part) for part in parts_of(path)}
        shared, borrowed = _borrowing(path)
        bill = billed(session := read(path))
        indexed = _indexed(session, path, bill, len(stamps))
        reading = Reading(stamps, indexed, has_text=with_text, shared=shared, borrowed=borrowed)
        if not with_text:
            return _Rows(reading, _encode(bill))
        from retold.index.text import packed

        return _Rows(reading, _encode(bill), packed(session))
    except RetoldError as error:
        skipped = Skipped(name, str(error), is_log(path, error))
    except OverflowError:
        skipped = Skipped(name, f"{name}: a count in it is too large to be real", is_log=True)
    except Exception as error:  # Whatever one file holds, it must not stop thousands.
        reason = error.strerror if isinstance(error, OSError) else None
        skipped = Skipped(name, f"{name}: {reason or repr(error)}", is_log=True)
    return _Rows(Reading(own, skipped=skipped))


def _indexed(session: Session, path: Path, bill: list[Billed], files: int) -> Indexed:
    meta, tree = session.meta, list(session.tree())
    requests = [request for part in tree for request in part.attempts]
    moments = [
        meta.created_at,
        *(time for run in session.runs for time in (run.started_at, run.last_active_at)),
        *(request.time for request in requests if not request.inherited),
    ]
    known = list(filter(None, map(plausible, moments)))
    written = file_of(path).stat().st_mtime
    return Indexed(
        os.fsencode(path),
        printable_path(path),
        well_formed(meta.id),
        meta.agent,
        session.title[:_TITLE],
        meta.workspace,
        meta.parent.session if meta.parent else None,
        started=min(known).timestamp() if known else written,
        last_active=max(known).timestamp() if known else written,
        dated=bool(known),
        runs=len(session.runs),
        messages=sum(len(part.history) for part in tree),
        subagents=len(tree) - 1,
        files=files,
        problems=len(session.problems),
        inherited=sum([request.inherited for request in requests]),
        incomplete=any(line.incomplete for line in bill),
        keys=keys_of(bill),
    )


def with_index(work: Callable[[Index], T]) -> T:
    """Do the work on the index, or on a temporary one if that is locked or cannot be written."""
    path = cache_folder() / f"index-{_edition()}.sqlite"
    for _ in range(2):
        try:
            _create(path)
        except OSError:
            break
        try:
            return _run(path, work)
        except _Outdated:
            continue
        except (sqlite3.Error, msgspec.DecodeError) as error:
            if not _is_damage(error):
                break
            _delete(path.parent.glob(f"{path.name}*"))
    return _run("", work)


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    damaged = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return damaged or isinstance(error, msgspec.DecodeError)


def _run(path: Path | str, work: Callable[[Index], T]) -> T:
    with closing(sqlite3.connect(path, timeout=_WAIT)) as database:
        database.executescript(_SCHEMA)
        return work(Index(database))


def _create(path: Path) -> None:
    if not path.exists():
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        _delete(old for old in path.parent.glob("index-*") if not old.name.startswith(path.name))
        path.touch(mode=0o600)


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):
            path.unlink()


@cache
def _edition() -> str:
    """Changes with any code that reads files, so a reader's fix reaches those that did not."""
    package = Path(__file__).parent.parent
    layers = ("model", "session", "providers", "conversations", "formats", "stores", "index")
    stamps = [
        (name, (status := Path(folder, name).stat()).st_size, status.st_mtime_ns)
        for layer in layers
        for folder, _, names in os.walk(package / layer)
        for name in names
        if name.endswith(".py")
    ]
    return f"{zlib.crc32(ascii((sorted(stamps), plug_in_versions())).encode()):08x}"
