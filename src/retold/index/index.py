"""Bringing the index up to date for some paths: only what has changed is read again."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.formats import owners, parts_of
from retold.formats.listing import listing
from retold.index.entries import Entry, Reading, Stamp, Unread, reading_of, stamp_of
from retold.index.requests import Billed
from retold.index.store import Outdated
from retold.index.tallies import Tally, tallies_of
from retold.model.value import Value
from retold.parallel import each_file
from retold.pricing import edition

Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""`(items, total, doing)` to the same items, which it may count as they pass."""

_BATCH = 8 * 2**20


class Log(Value, frozen=True, array_like=True):
    files: list[tuple[bytes, Stamp]]
    """Its own, then its subagents'."""
    entry: Entry | Unread
    keys: bytes
    has_text: bool
    prices: str
    """The edition of the prices in `tallies`."""
    tallies: list[Tally]

    @property
    def path(self) -> bytes:
        return self.files[0][0]


_encode = msgspec.msgpack.Encoder().encode
_decode_log = msgspec.msgpack.Decoder(Log).decode
_decode_requests = msgspec.msgpack.Decoder(list[Billed]).decode


class Index:
    def __init__(self, store: sqlite3.Connection) -> None:
        self.store = store
        self.prices = edition()

    def refreshed(
        self, paths: Sequence[Path], with_text: bool, progress: Progress | None
    ) -> list[Log]:
        """The logs at these paths, as they are now."""
        roots = [path.resolve() for path in paths]
        named = {os.fsencode(root) for root in roots}
        listed = dict.fromkeys(listing(roots))
        known = {log.path: log for root in named for log in self.stored(root)}
        fresh = {
            path: log
            for path, log in known.items()
            if path in listed and _is_fresh(log, with_text, path in named)
        }
        loose = _not_in(fresh, listed)
        owned = owners(loose, listed)
        unread = list(dict.fromkeys(owned.get(path, path) for path in loose))
        logs = fresh | {log.path: log for log in self._read(unread, with_text, progress)}
        # The subagents of a session that cannot be read count by themselves.
        logs |= {log.path: log for log in self._read(_not_in(logs, loose), with_text, progress)}
        parts = {file for log in logs.values() for file, _ in log.files[1:]}
        # Whatever is asked about, the index keeps no text of a log that has been deleted.
        paths_held = self.store.execute("SELECT path FROM logs").fetchall()
        gone = [
            (path,)
            for (path,) in paths_held
            if path not in listed and (path in known or stamp_of(path) is None)
        ]
        with self.store:
            for table in ("logs", "requests", "texts") if gone else ():
                self.store.executemany(f"DELETE FROM {table} WHERE path = ?", gone)
            return [self._repriced(log) for path, log in logs.items() if path not in parts]

    def stored(self, root: bytes = b"") -> list[Log]:
        """The logs at or under a path, or all of them, as they were when last read."""
        folder = root and root.rstrip(os.sep.encode()) + os.sep.encode()
        rows = self.store.execute(
            "SELECT log FROM logs WHERE path = ? OR path BETWEEN ? AND ?",
            (root, folder, folder + b"\xff\xff"),
        )
        return [_decode_log(log) for (log,) in rows]

    def requests(self, log: Log) -> list[Billed]:
        return _decode_requests(*self._row("SELECT requests FROM requests WHERE path = ?", log))

    def text(self, log: Log) -> tuple[bytes, ...]:
        return self._row("SELECT text, places FROM texts WHERE path = ?", log)

    def _row(self, query: str, log: Log) -> tuple[bytes, ...]:
        if not (rows := self.store.execute(query, (log.path,)).fetchall()):
            raise Outdated
        return tuple(rows[0])

    def _read(
        self, paths: list[bytes], with_text: bool, progress: Progress | None
    ) -> Iterator[Log]:
        files = [Path(os.fsdecode(path)) for path in paths]
        readings: Iterable[tuple[Path, Reading]] = each_file(partial(reading_of, with_text), files)
        batch: list[tuple[Log, Reading]] = []
        size = 0
        for _, reading in progress(readings, len(files), "Reading") if progress else readings:
            log = Log(reading.files, reading.entry, reading.keys, with_text, "", [])
            batch.append((log := self._priced(log, _decode_requests(reading.requests)), reading))
            size += len(reading.requests) + sum(map(len, reading.text or ()))
            if size > _BATCH:
                self._write(batch)
                batch, size = [], 0
            yield log
        self._write(batch)

    def _write(self, batch: list[tuple[Log, Reading]]) -> None:
        """Rows are gathered first, so that another command waits for no file to be read."""
        with self.store as store:
            for log, reading in batch:
                store.execute("REPLACE INTO logs VALUES (?, ?)", (log.path, _encode(log)))
                store.execute("REPLACE INTO requests VALUES (?, ?)", (log.path, reading.requests))
                if reading.text:
                    store.execute("REPLACE INTO texts VALUES (?, ?, ?)", (log.path, *reading.text))
                else:
                    store.execute("DELETE FROM texts WHERE path = ?", (log.path,))

    def _priced(self, log: Log, requests: list[Billed]) -> Log:
        undated = log.entry.started if type(log.entry) is Entry else 0
        return replace(log, prices=self.prices, tallies=tallies_of(requests, undated))

    def _repriced(self, log: Log) -> Log:
        if log.prices == self.prices:
            return log
        new = self._priced(log, self.requests(log))
        self.store.execute(
            "UPDATE logs SET log = ? WHERE log = ? AND path = ?",
            (_encode(new), _encode(log), log.path),
        )
        return new


def _not_in(logs: dict[bytes, Log], files: Iterable[bytes]) -> list[bytes]:
    covered = {file for log in logs.values() for file, _ in log.files}
    return [file for file in files if file not in covered]


def _is_fresh(log: Log, with_text: bool, named: bool) -> bool:
    if with_text and not log.has_text:
        return False
    for file, stamp in log.files:
        if stamp_of(file) != stamp:
            return False
    # In a folder, a new subagent's file is seen in the listing.
    return not named or len(parts_of(Path(os.fsdecode(log.path)))) == len(log.files) - 1
