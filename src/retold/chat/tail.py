"""Reading the frames of a file that may be growing, or may not exist yet.

When its writer seems to be gone, a run is given the end that `retold.read` would give it. That
end is a guess, so if the file grows after all, it is read again from its start.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from retold.errors import Unreadable
from retold.formats import log, read, recognise
from retold.formats.source import TOO_LONG, Source, lines_in
from retold.model.events import Event
from retold.session.frames import Frame, Framer

CHECK_WRITER = 0.5
"""Seconds between checks that the writer of a quiet, open run is alive."""
QUIET = 10
"""Seconds after which another program's file, which has no lock, counts as finished."""
_OVERLAP = 256


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: float


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime)


@contextmanager
def unless_new(path: Path) -> Iterator[None]:
    """Excuse a file that is still to be made, is empty, or has only half of its first line."""
    try:
        with path.open("rb") as file:
            begun = file.readline(2**20).endswith(b"\n") or bool(file.read(1))
    except FileNotFoundError:
        begun = False
    except OSError as error:
        raise Unreadable(f"{path}: {error.strerror}") from None
    try:
        yield
    except (Unreadable, FileNotFoundError):
        if begun:
            raise


def is_log(path: Path) -> bool:
    """Whether the file can be read a line at a time: a retold log that is not compressed."""
    with path.open("rb") as file:
        start = file.read(4096).lstrip(b"\xef\xbb\xbf")
    return start.startswith(b'{"') and recognise(Source(path)).name == "retold"


def lines_from(path: Path, offset: int, torn: bool = False) -> Iterator[tuple[bytes, int]]:
    """Each line, and where it ends. Unless `torn`, not a last one that may be half written."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in lines_in(file):
            end = file.tell()
            last = _before(path, end) if line is TOO_LONG else line
            if not (torn or last.endswith(b"\n")):
                return
            yield line, end


def _before(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        return file.read(offset - file.seek(max(0, offset - _OVERLAP)))


class Follower(Protocol):
    """What a tail hands its events to. It makes a new one whenever it starts again."""

    @property
    def open(self) -> bool: ...

    def feed(self, event: Event) -> list[Frame]: ...

    def finish(self) -> list[Frame]: ...


class Tail:
    def __init__(self, path: Path, follower: Callable[[], Follower] = Framer) -> None:
        self._follower = follower
        self._source = Source(path)
        self._stamp: Stamp | None = None
        self._read_at = 0.0
        self._restart()

    def _restart(self) -> None:
        self._framer = self._follower()
        self._reader: log.Reader | None = None
        self._offset = self._lines = 0
        self._last = b""
        """The bytes before the offset. If they change, the file was replaced."""
        self._settled = False

    def due(self) -> bool:
        """Whether `read` may have news. It costs one `stat`."""
        if stamp_of(self._source.path) != self._stamp:
            return True
        return self._unfinished() and time.monotonic() - self._read_at > CHECK_WRITER

    def read(self) -> tuple[list[Frame], bool]:
        """The new frames, and whether they replace all those given before."""
        self._read_at = time.monotonic()
        old, self._stamp = self._stamp, stamp_of(self._source.path)
        try:
            if self._stamp == old:
                return self._settle(), False
            if old and self._stamp and old.inode == self._stamp.inode and self._continues():
                return self._frames(self._appended()), False
            self._restart()
            return self._frames(self._whole()) + self._settle(), True
        except FileNotFoundError:
            self._restart()
            return [], True
        except OSError as error:
            raise Unreadable(f"{self._source.name}: {error.strerror or error}") from None

    def _unfinished(self) -> bool:
        """Whether a run or a line awaits its end."""
        torn = self._reader and self._stamp and self._offset < self._stamp.size
        return not self._settled and (self._framer.open or bool(torn))

    def _frames(self, events: Iterable[Event]) -> list[Frame]:
        return [frame for event in events for frame in self._framer.feed(event)]

    def _continues(self) -> bool:
        if self._reader is None or self._settled:
            return False
        return _before(self._source.path, self._offset).endswith(self._last)

    def _whole(self) -> Iterable[Event]:
        source = Source(self._source.path)
        with unless_new(source.path):
            if not is_log(source.path):
                # Only `read` ends the runs that a program has left unfinished.
                return recognise(source).events(source) if source.live else read(source.path).events
            self._reader = log.Reader(source.name)
            return self._appended()
        return ()

    def _appended(self, torn: bool = False) -> Iterator[Event]:
        assert self._reader is not None
        for line, end in lines_from(self._source.path, self._offset, torn):
            self._offset, self._lines = end, self._lines + 1
            self._last = b"\n" if line is TOO_LONG else line[-_OVERLAP:]
            yield from self._reader.read(line, self._lines)

    def _settle(self) -> list[Frame]:
        """The last frames of an open run that nobody is writing any more."""
        if self._stamp is None or not self._unfinished():
            return []
        if self._reader is None:
            self._settled = time.time() - self._stamp.modified > QUIET
            return self._framer.finish() if self._settled else []
        path = self._source.path
        # The writer may have ended the run and left since the last look.
        if log.has_writer(path) or stamp_of(path) != self._stamp:
            return []
        self._settled = True
        last = self._frames(self._appended(torn=True))
        return last + self._frames(self._reader.interruptions()) + self._framer.finish()
