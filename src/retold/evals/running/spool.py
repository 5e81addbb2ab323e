"""A scratch file in which a worker notes what its case has done, for when it is killed.

It is mapped into memory, so a note costs no system call and still outlives the process. It starts
with the length of what has been written whole; then come the case's number, events and record.
"""

import mmap
import os
import shutil
import struct
from pathlib import Path

from retold.formats.log import line_of
from retold.model.events import Event

_HEAD = 8
_put_length = struct.Struct(">Q").pack_into
_RECORD = b"record "


class Spool:
    def __init__(self, path: Path) -> None:
        self._folder, self._used = path.with_suffix(""), False
        self.lines: list[bytes] = []
        """The events of the current case."""
        self._file = path.open("w+b")
        self._map = self._mapped(2**16)

    def begin(self, number: int) -> None:
        if self._used:
            shutil.rmtree(self._folder, ignore_errors=True)
            # A new name, since the last case may have left something that cannot be deleted.
            self._folder, self._used = self._folder.with_suffix(f".{os.urandom(4).hex()}"), False
        self.lines = []
        _put_length(self._map, 0, 0)
        self._map.seek(_HEAD)
        self._write(b"%d\n" % number)

    def scratch(self) -> Path:
        """A folder where the current case may keep files of its own."""
        self._used = True
        self._folder.mkdir(exist_ok=True)
        return self._folder

    def event(self, event: Event) -> None:
        self.lines.append(line := line_of(event))
        self._write(line)

    def finish(self, record: bytes) -> None:
        """The subject is done, and the scorers are next."""
        self._write(_RECORD + record + b"\n")

    def _write(self, data: bytes) -> None:
        try:
            self._map.write(data)
        except ValueError:
            end = self._map.tell()
            self._map.close()
            self._map = self._mapped(2 * (end + len(data)))
            self._map.seek(end)
            self._map.write(data)
        _put_length(self._map, 0, self._map.tell())

    def _mapped(self, size: int) -> mmap.mmap:
        self._file.truncate(size)
        return mmap.mmap(self._file.fileno(), size)


def spooled(path: Path, number: int) -> tuple[list[bytes], bytes | None]:
    """A case's events so far, and its whole record if the subject had finished."""
    data = path.read_bytes()
    lines = data[_HEAD : int.from_bytes(data[:_HEAD])].splitlines(keepends=True)
    if not lines or lines.pop(0) != b"%d\n" % number:
        return [], None
    if lines and lines[-1].startswith(_RECORD):
        return lines[:-1], lines[-1].removeprefix(_RECORD).rstrip()
    return lines, None
