"""A scratch file in which a worker notes what its case has done, for when it is killed."""

import os
import shutil
from pathlib import Path

from retold.formats.log import line_of
from retold.model.events import Event

_CASE, _RECORD = b"\n\0case %d\n", b"\0record "
_ROOM = 2**20


class Spool:
    def __init__(self, path: Path) -> None:
        self.folder = path.with_suffix("")
        """Where a case may keep files of its own."""
        self.lines: list[bytes] = []
        """The events of the current case."""
        self._file = path.open("wb", buffering=0)
        self._size = 0

    def begin(self, number: int) -> None:
        if self._size > _ROOM:
            self._size = self._file.seek(self._file.truncate(0))
        if os.access(self.folder, os.F_OK):
            # Moved first, since the last case may have left something that cannot be deleted.
            old = self.folder.rename(self.folder.with_suffix(f".{os.urandom(4).hex()}"))
            shutil.rmtree(old, ignore_errors=True)
        self.lines = []
        self._file.write(_CASE % number)

    def event(self, event: Event) -> None:
        self.lines.append(line := line_of(event))
        self._file.write(line)

    def finish(self, record: bytes) -> None:
        """The subject is done, and the scorers are next."""
        self._size += 2 * self._file.write(_RECORD + record + b"\n")


def spooled(path: Path, number: int) -> tuple[list[bytes], bytes | None]:
    """A case's events so far, and its whole record if the subject had finished."""
    _, found, rest = path.read_bytes().rpartition(_CASE % number)
    lines = rest.split(b"\n")[:-1] if found else []
    if lines and lines[-1].startswith(_RECORD):
        return lines[:-1], lines[-1].removeprefix(_RECORD)
    return lines, None
