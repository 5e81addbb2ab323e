"""Reading another program's SQLite database as of one moment, and leaving it as it was."""

import sqlite3
from pathlib import Path
from typing import Any

from retold.errors import Unreadable

_WAIT = 5
"""Seconds for its owner's write, which blocks readers unless there is a write-ahead log."""


class Database:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path.resolve(), name
        self._modified = self._path.stat().st_mtime_ns
        with self._path.open("rb") as file:
            logs_ahead = file.read(20)[18:] == b"\2\2"
        # Even to read, SQLite would make the write-ahead log that a closed database lacks.
        self._unlocked = logs_ahead and not Path(f"{self._path}-wal").exists()
        self._connection: sqlite3.Connection | None = None

    def query(self, sql: str, parameters: tuple[object, ...]) -> list[dict[str, Any]]:
        try:
            self._connection = self._connection or self._connect()
            rows = self._connection.execute(sql, parameters)
            names = [column[0] for column in rows.description or ()]
            return [dict(zip(names, row, strict=True)) for row in rows]
        except sqlite3.Error as error:
            raise Unreadable(f"{self._name}: the database cannot be read ({error})") from None

    def close(self) -> bool:
        """Whether what was read can be trusted: with no lock, its owner may have come back."""
        if self._connection:
            self._connection.close()
        return not self._unlocked or self._path.stat().st_mtime_ns == self._modified

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=ro&immutable={self._unlocked:d}"
        connection = sqlite3.connect(uri, _WAIT, isolation_level=None, uri=True)
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("BEGIN")
        return connection
