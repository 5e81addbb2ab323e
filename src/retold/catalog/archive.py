"""Compressed copies of logs, safe from their agents' clean-up.

A copy keeps its original's whole path under the archive, so subagents' files stay where readers
look for them. Nothing in the archive is ever replaced by less.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import zstandard

from retold.catalog.entries import is_log
from retold.errors import RetoldError, Unrecognised
from retold.formats import find, parts_of, recognise
from retold.formats.source import MAX_LINE, MAX_RATIO, Source, printable_path
from retold.home import write_private
from retold.model.value import Value
from retold.parallel import each_file

_PACKED = (".gz", ".zst")
_CHUNK = 2**20


class Kept(Value, frozen=True):
    path: str
    outcome: Literal["new", "updated", "unchanged", "skipped", "failed"]
    """A file that is no log is skipped."""
    size: int = 0
    stored: int = 0
    error: str | None = None


def files_to_keep(paths: Sequence[Path], folder: Path) -> list[Path]:
    roots, folder = [path.resolve() for path in paths], folder.resolve()
    if inside := next((root for root in roots if root.is_relative_to(folder)), None):
        raise RetoldError(f"{inside} is inside the archive, {folder}. Choose another with -o.")
    files = dict.fromkeys(file for path in find(roots) for file in (path, *parts_of(path)))
    return [file for file in files if not file.is_relative_to(folder)]


def archive(files: Sequence[Path], folder: Path) -> Iterator[Kept]:
    """Copy those that have changed. They come in the order in which they finish."""
    return (kept for _, kept in each_file(partial(_keep, folder), files))


def _keep(folder: Path, path: Path) -> Kept:
    name = printable_path(path)
    place = Path(path.drive.strip("\\:"), *path.parts[1:-1], path.name)
    copy = folder / (place if path.suffix in _PACKED else f"{place}.zst")
    try:
        status, existed = path.stat(), copy.exists()
        if existed and _is_current(copy, path, status):
            return Kept(name, "unchanged", status.st_size, copy.stat().st_size)
        if not existed:
            recognise(Source(path))
        data = path.read_bytes() if path.suffix in _PACKED else _compressed(path, status.st_size)
        if existed and not _begins(path, copy):
            earlier = folder / "earlier" / str(copy.stat().st_mtime_ns) / copy.relative_to(folder)
            write_private(earlier, copy.read_bytes())
        write_private(copy, data)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    except Unrecognised as error:
        return Kept(name, "skipped", error=str(error) if is_log(path, error) else None)
    except (OSError, RetoldError, zstandard.ZstdError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        return Kept(name, "failed", error=f"{name}: not archived: {cause or error}")
    return Kept(name, "updated" if existed else "new", status.st_size, len(data))


def _is_current(copy: Path, path: Path, status: os.stat_result) -> bool:
    if copy.stat().st_mtime_ns != status.st_mtime_ns:
        return False
    if path.suffix in _PACKED:
        return copy.stat().st_size == status.st_size
    with copy.open("rb") as file:
        try:
            return zstandard.frame_content_size(file.read(18)) == status.st_size
        except zstandard.ZstdError:
            return False


def _compressed(path: Path, size: int) -> bytes:
    """The first `size` bytes: the file may be growing."""
    packer = zstandard.ZstdCompressor(6, write_checksum=True).compressobj(size)
    with path.open("rb") as file:
        chunks = (file.read(min(_CHUNK, size - at)) for at in range(0, size, _CHUNK))
        data = b"".join([*map(packer.compress, chunks), packer.flush()])
    # Repeated snapshots can shrink past what readers take on trust. A skippable frame pads them.
    if size > MAX_LINE and (short := size // MAX_RATIO + 1 - len(data)) > 0:
        data += struct.pack("<II", 0x184D2A50, short) + bytes(short)
    return data


def _begins(path: Path, copy: Path) -> bool:
    """Whether the file has only grown since the copy was made."""
    try:
        with Source(path).open() as new, Source(copy).open() as old:
            chunks = iter(partial(old.read, _CHUNK), b"")
            return all(new.read(len(chunk)) == chunk for chunk in chunks)
    except EOFError:
        return False
