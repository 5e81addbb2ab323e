"""The index's SQLite file. It holds nothing that the logs do not, so a bad one is deleted."""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from retold.home import cache_folder

T = TypeVar("T")

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS logs (path BLOB PRIMARY KEY, log BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS requests (path BLOB PRIMARY KEY, requests BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS texts (path BLOB PRIMARY KEY, text BLOB NOT NULL, places BLOB NOT NULL);
"""
_WAIT = 60
"""Seconds for another command's write, which is one batch of rows."""


class Outdated(Exception):
    """A row that should be there is not."""


def with_store(work: Callable[[sqlite3.Connection], T]) -> T:
    """Do the work on the index; failing that on a new one; and failing that on a temporary one."""
    path = cache_folder() / f"index-{_edition()}.sqlite"
    for _ in range(2):
        try:
            _create(path)
        except OSError:
            break
        try:
            return _run(path, work)
        except (sqlite3.DatabaseError, msgspec.DecodeError, Outdated):
            _delete(path.parent.glob(f"{path.name}*"))
    return _run("", work)


def _run(path: Path | str, work: Callable[[sqlite3.Connection], T]) -> T:
    with contextlib.closing(sqlite3.connect(path, timeout=_WAIT)) as store:
        store.executescript(_SCHEMA)
        return work(store)


def _create(path: Path) -> None:
    if not path.exists():
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        _delete(old for old in path.parent.glob("index-*") if not old.name.startswith(path.name))
        path.touch(mode=0o600)


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with contextlib.suppress(OSError):
            path.unlink()


@cache
def _edition() -> str:
    """Changes with the code that reads logs, so a reader's fix reaches files that did not."""
    package = Path(__file__).parent.parent
    stamps = [
        (name, (status := Path(folder, name).stat()).st_size, status.st_mtime_ns)
        for layer in ("model", "session", "providers", "conversations", "formats", "index")
        for folder, _, names in os.walk(package / layer)
        for name in names
        if name.endswith(".py")
    ]
    return f"{zlib.crc32(repr(sorted(stamps)).encode()):08x}"
