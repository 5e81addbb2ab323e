"""The one way to read on in a log that may be growing, or may not exist yet.

When its writer seems to be gone, a run is given the end that `retold.read` would give it. That
end is a guess, so if the log grows after all, it is read again from its start.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from retold.errors import Unreadable
from retold.formats import Bookmark, Stamp, file_of, parts_of, stamp_of
from retold.formats.log import Reader
from retold.model.events import Event
from retold.session.fold import fold
from retold.session.session import Session
from retold.stores import Log
from retold.stores.folder import is_ours

CHECK_WRITER = 0.5
"""Seconds between checks that the writer of a quiet log is alive."""
QUIET = 10
"""Seconds after which another program's file, which has no lock, counts as finished."""


class Update(NamedTuple):
    events: list[Event]
    again: bool
    """Whether they are the log from its start, and replace any that came before."""
    live: bool
    """Whether somebody seems to be writing still."""


class Follower:
    """Reads our own lines from a store's cursor, and any other file from a bookmark."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._live, self._read_at = False, 0.0
        self._restart()

    def _restart(self) -> None:
        self.guessed = False
        """Whether an end was made up, here or by the caller, that more events would undo."""
        self.reader = Reader(str(self.log))
        self._cursor: object = None
        self._lines = 0
        self._file = self.log.path
        """The log's file, until that is known to be our own lines."""
        self._bookmark: Bookmark | None = None
        self._stamps: list[Stamp | None] = []
        self._written = 0.0

    def due(self) -> bool:
        """Whether `read` may give something. It is cheap enough for an event loop."""
        if self._live and time.monotonic() - self._read_at > CHECK_WRITER:
            return True
        if self._file:
            return self._stamps[:1] != [stamp_of(self._file)]
        return self.log.changed(self._cursor)

    def read(self) -> Update:
        """What is new. A last line that is still being written is no damage, and must wait."""
        try:
            update = self._read_file(self._file) if self._file else self._read_lines()
        except BaseException:
            self._restart()
            raise
        self._live, self._read_at = update.live, time.monotonic()
        return update

    def take_over(self) -> list[Event]:
        """All that is left, for the log's new writer, who knows that the last one is gone."""
        lines = self.log.read(self._cursor)
        return self._events(filter(None, [*lines.whole, lines.unfinished]))

    def _read_lines(self) -> Update:
        before, lines = self._cursor, self.log.read(self._cursor)
        if lines.replaced or (self.guessed and lines.cursor != before):
            self._restart()
            return self.read()
        self._cursor, events = lines.cursor, self._events(lines.whole)
        if not (lines.live or self.guessed):
            last = self._events([lines.unfinished]) if lines.unfinished else []
            last += self.reader.interruptions()
            self.guessed = bool(last or lines.unfinished)
            events += last
        return Update(events, before is None, lines.live)

    def _events(self, lines: Iterable[bytes]) -> list[Event]:
        events: list[Event] = []
        for line in lines:
            self._lines += 1
            events += self.reader.read(line, self._lines)
        if self.reader.seq:
            self.reader.insist_on_header()
        return events

    def _read_file(self, path: Path) -> Update:
        if self._bookmark is None:
            self._stamps = [stamp_of(path)]
            with suppress(OSError):
                if (ours := is_ours(path)) is None:
                    return Update([], True, False)
                if ours:
                    self._file = None
                    return self._read_lines()
        stamps = [stamp_of(file) for file in (path, *parts_of(path))]
        if self._bookmark and stamps == self._stamps:
            return Update([], False, time.time() - self._written < QUIET)
        if self.guessed:
            self._restart()
        self._stamps, self._bookmark = stamps, self._bookmark or Bookmark(path)
        begun = _has_begun(file := file_of(path))
        try:
            events, again = self._bookmark.read()
            # A database changes without its main file.
            self._written = file.stat().st_mtime if again else time.time()
        except (Unreadable, OSError) as error:
            if begun and file.exists():
                raise Unreadable(str(error)) from None
            self._bookmark = None
            return Update([], True, False)
        return Update(events, again, time.time() - self._written < QUIET)


def session_in(log: Log) -> Session:
    """An empty one where the log is yet to be written."""
    return fold(Follower(log).read().events)


def _has_begun(path: Path) -> bool:
    """Not a file that is still to be made, is empty, or has only half of its first line."""
    try:
        with path.open("rb") as file:
            return file.readline(2**20).endswith(b"\n") or bool(file.read(1))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
