"""A second store, with no files, to show that nothing but the protocol is asked of one."""

import os
from dataclasses import dataclass, field

from retold.formats.log import line_of
from retold.stores import BadName, Busy, Lines


@dataclass(eq=False)
class Row:
    lines: list = field(default_factory=list)
    committed: int = 0


class MemoryStore:
    def __init__(self):
        self.rows, self.writing, self._secret = {}, set(), os.urandom(32)

    def list(self):
        return {name: (row, len(row.lines)) for name, row in reversed(self.rows.items())}

    def log(self, name):
        if not name.replace("-", "").isalnum():
            raise BadName("not a name")
        return MemoryLog(self, name)

    def secret(self):
        return self._secret


@dataclass(frozen=True)
class MemoryLog:
    store: MemoryStore
    name: str
    path = None

    def __str__(self):
        return f"memory/{self.name}"

    def read(self, cursor=None):
        row, live = self.store.rows.get(self.name), self.name in self.store.writing
        if row is None or (cursor and cursor[0] is not row):
            return Lines([], None, live, replaced=cursor is not None)
        lines = list(row.lines)
        return Lines(lines[cursor[1] if cursor else 0 :], (row, len(lines)), live)

    def changed(self, cursor):
        return self.store.list().get(self.name) != cursor

    def append(self):
        self._insist_free()
        self.store.writing.add(self.name)
        return MemoryWriter(self.store, self.name)

    def delete(self):
        self._insist_free()
        self.store.rows.pop(self.name, None)

    def _insist_free(self):
        if self.name in self.store.writing:
            raise Busy(f"{self}: another recorder is writing to this log")


@dataclass
class MemoryWriter:
    store: MemoryStore
    name: str

    def write(self, event):
        rows = self.store.rows
        row = rows.get(self.name) or Row()
        row.lines.append(line_of(event))
        others = {name: other for name, other in rows.items() if other is not row}
        self.store.rows = others | {self.name: row}

    def commit(self):
        row = self.store.rows[self.name]
        row.committed = len(row.lines)

    def close(self):
        self.store.writing.remove(self.name)
