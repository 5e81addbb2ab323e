"""The index's SQLite file, and bringing it up to date: only what has changed is read again.

It holds nothing that the files do not, so a damaged one is deleted.
"""

import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from retold import pricing
from retold.errors import RetoldError, is_log
from retold.formats import owners, parts_of, read
from retold.formats.listing import listing
from retold.formats.source import printable_path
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
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, file BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS sessions (
    location BLOB PRIMARY KEY,
    path BLOB NOT NULL REFERENCES files ON DELETE CASCADE,
    id BLOB NOT NULL,
    prices BLOB NOT NULL,
    session BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS sessions_by_path ON sessions (path);
CREATE TABLE IF NOT EXISTS bills (
    location BLOB PRIMARY KEY REFERENCES sessions ON DELETE CASCADE, lines BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS texts (
    location BLOB PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    text BLOB NOT NULL,
    places BLOB NOT NULL
);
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


class IndexedFile(Value, frozen=True, array_like=True):
    stamps: dict[bytes, tuple[int, int, int] | None]
    """Its own, then those of its subagents' files, from just before they were read."""
    has_text: bool
    skipped: Skipped | None = None

    @property
    def path(self) -> bytes:
        return next(iter(self.stamps))


class _Packed(NamedTuple):
    session: Indexed
    bill: bytes
    text: tuple[bytes, bytes] | None


class _Outdated(Exception):
    """Another command has changed a row since this one brought it up to date."""


_encode = msgspec.msgpack.Encoder().encode
_decode_file = msgspec.msgpack.Decoder(IndexedFile).decode
_decode_session = msgspec.msgpack.Decoder(Indexed).decode
_decode_bill = msgspec.msgpack.Decoder(list[Billed]).decode


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._prices = pricing.edition().encode()

    def refreshed(
        self, paths: Sequence[Path], with_text: bool = False, progress: Track | None = None
    ) -> tuple[list[Indexed], list[Skipped]]:
        """The sessions at these paths as they are now, and the files that cannot be read."""
        roots = [path.resolve() for path in paths]
        named = {os.fsencode(root) for root in roots}
        listed = dict.fromkeys(listing(roots))
        known = {path: _decode_file(file) for path, file in self._under(named, "file", "files")}
        files = {
            path: file
            for path, file in known.items()
            if path in listed and _is_fresh(file, with_text, path in named)
        }
        loose = _not_in(files, listed)
        owned = owners(loose, listed)
        files |= self._read([owned.get(path, path) for path in loose], with_text, progress)
        # The subagents of a session that cannot be read count by themselves.
        files |= self._read(_not_in(files, loose), with_text, progress)
        for part in [part for path, file in files.items() for part in file.stamps if part != path]:
            files.pop(part, None)
        # Whatever is asked about, the index keeps no text of a file that has been deleted.
        gone = [
            (path,)
            for (path,) in self._database.execute("SELECT path FROM files").fetchall()
            if path not in listed and (path in known or _stamp(path) is None)
        ]
        with self._database:
            self._database.executemany("DELETE FROM files WHERE path = ?", gone)
        with self._database:
            rows = self._under(named, "prices, session", "sessions")
            sessions = [self._session(*row) for path, *row in rows if path in files]
        return sessions, [file.skipped for _, file in sorted(files.items()) if file.skipped]

    def files_with(self, prefix: str) -> list[Path]:
        """Those that had a session whose id starts so, in any letter case, when last read."""
        start = prefix.lower().encode(errors="replace")
        query = "SELECT DISTINCT path FROM sessions WHERE id BETWEEN ? AND ?"
        rows = self._database.execute(query, (start, start + b"\xff"))
        return [Path(os.fsdecode(path)) for (path,) in rows]

    def bill(self, session: Indexed) -> list[Billed]:
        return _decode_bill(*self._row("SELECT lines FROM bills WHERE location = ?", session))

    def text(self, session: Indexed) -> tuple[bytes, ...]:
        return self._row("SELECT text, places FROM texts WHERE location = ?", session)

    def _row(self, query: str, session: Indexed) -> tuple[bytes, ...]:
        if not (rows := self._database.execute(query, (session.location,)).fetchall()):
            raise _Outdated
        return tuple(rows[0])

    def _under(self, roots: Iterable[bytes], columns: str, table: str) -> Iterable[Any]:
        """The rows at or under these paths, each once, with its path first."""
        query = f"SELECT rowid, path, {columns} FROM {table} WHERE path = ? OR path BETWEEN ? AND ?"
        rows = {}
        for root in roots:
            folder = root.rstrip(os.sep.encode()) + os.sep.encode()
            found = self._database.execute(query, (root, folder, folder + b"\xff\xff"))
            rows.update({row[0]: row[1:] for row in found})
        return rows.values()

    def _session(self, prices: bytes, stored: bytes) -> Indexed:
        session = _decode_session(stored)
        if prices != self._prices:
            session = replace(session, tallies=tallies_of(self.bill(session), session.started))
            self._database.execute(
                "UPDATE sessions SET prices = ?, session = ? WHERE location = ? AND session = ?",
                (self._prices, _encode(session), session.location, stored),
            )
        return session

    def _read(
        self, paths: list[bytes], with_text: bool, progress: Track | None
    ) -> dict[bytes, IndexedFile]:
        unread = [Path(os.fsdecode(path)) for path in dict.fromkeys(paths)]
        readings = each_file(partial(_reading, with_text), unread)
        files, size = {}, 0
        batch: list[tuple[IndexedFile, list[_Packed]]] = []
        for _, (file, packed) in (
            progress(readings, len(unread), "Reading") if progress else readings
        ):
            files[file.path] = file
            batch.append((file, [*map(_tallied, packed)]))
            size += sum(len(one.bill) + sum(map(len, one.text or ())) for one in packed)
            if size > _BATCH:
                self._write(batch)
                batch, size = [], 0
        self._write(batch)
        return files

    def _write(self, batch: list[tuple[IndexedFile, list[_Packed]]]) -> None:
        """Rows are gathered first, so that another command waits for no file to be read."""
        with self._database as database:
            for file, packed in batch:
                database.execute("REPLACE INTO files VALUES (?, ?)", (file.path, _encode(file)))
                for session, bill, text in packed:
                    at, id = session.location, session.id.lower().encode()
                    row = (at, file.path, id, self._prices, _encode(session))
                    database.execute("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?)", row)
                    database.execute("INSERT INTO bills VALUES (?, ?)", (at, bill))
                    if text:
                        database.execute("INSERT INTO texts VALUES (?, ?, ?)", (at, *text))


def _tallied(packed: _Packed) -> _Packed:
    """Not in the workers, each of which would have to load the prices."""
    tallies = tallies_of(_decode_bill(packed.bill), packed.session.started)
    return packed._replace(session=replace(packed.session, tallies=tallies))


def _not_in(files: dict[bytes, IndexedFile], paths: Iterable[bytes]) -> list[bytes]:
    covered = {path for file in files.values() for path in file.stamps}
    return [path for path in paths if path not in covered]


def _is_fresh(file: IndexedFile, with_text: bool, named: bool) -> bool:
    if with_text and not file.has_text:
        return False
    for path, stamp in file.stamps.items():
        if _stamp(path) != stamp:
            return False
    # In a folder, a new subagent's file is seen in the listing.
    return not named or len(parts_of(Path(os.fsdecode(file.path)))) == len(file.stamps) - 1


def _stamp(path: bytes | Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of thousands of files is slow
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _reading(with_text: bool, path: Path) -> tuple[IndexedFile, list[_Packed]]:
    """Stamps are taken first, so that a file that grows meanwhile is read again next time."""
    own, name = {os.fsencode(path): _stamp(path)}, printable_path(path)
    try:
        if path.is_dir():
            # Only a folder that could not be listed comes here. This raises the reason.
            list(path.iterdir())
        parts = {os.fsencode(part): _stamp(part) for part in parts_of(path)}
        return IndexedFile(own | parts, with_text), [_packed(read(path), path, with_text)]
    except RetoldError as error:
        skipped = Skipped(name, str(error), is_log(path, error))
    except OverflowError:
        skipped = Skipped(name, f"{name}: a count in it is too large to be real", is_log=True)
    except Exception as error:  # Whatever one file holds, it must not stop thousands.
        reason = error.strerror if isinstance(error, OSError) else None
        skipped = Skipped(name, f"{name}: {reason or repr(error)}", is_log=True)
    return IndexedFile(own, True, skipped), []


def _packed(session: Session, path: Path, with_text: bool) -> _Packed:
    meta, tree, lines = session.meta, list(session.tree()), billed(session)
    requests = [request for part in tree for request in part.attempts]
    moments = [
        meta.created_at,
        *(time for run in session.runs for time in (run.started_at, run.last_active_at)),
        *(request.time for request in requests if not request.inherited),
    ]
    known = list(filter(None, map(plausible, moments)))
    written = path.stat().st_mtime
    indexed = Indexed(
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
        files=1 + len(parts_of(path)),
        problems=len(session.problems),
        inherited=sum([request.inherited for request in requests]),
        incomplete=any(line.incomplete for line in lines[:1]),
        keys=keys_of(lines),
    )
    if not with_text:
        return _Packed(indexed, _encode(lines), None)
    from retold.index.text import packed

    return _Packed(indexed, _encode(lines), packed(session))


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
    """Changes with the code that reads files, so a reader's fix reaches those that did not."""
    package = Path(__file__).parent.parent
    layers = ("model", "session", "providers", "conversations", "formats", "stores", "index")
    stamps = [
        (name, (status := Path(folder, name).stat()).st_size, status.st_mtime_ns)
        for layer in layers
        for folder, _, names in os.walk(package / layer)
        for name in names
        if name.endswith(".py")
    ]
    return f"{zlib.crc32(repr(sorted(stamps)).encode()):08x}"
