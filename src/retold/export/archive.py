"""Compressed copies of logs, safe from their agents' clean-up.

A copy keeps its original's whole path under the archive, so subagents' files stay where readers
look for them. Nothing in the archive is ever replaced by less. A database is never copied, as it
holds more than sessions and may be in mid-write: each of its sessions is kept as a log of our own.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Literal

import zstandard

from retold.errors import RetoldError, Unreadable, Unrecognised, is_log
from retold.formats import attachments_of, file_of, find, log, parts_of, read, recognise
from retold.formats.source import MAX_LINE, MAX_RATIO, Source, printable_path
from retold.home import write_private
from retold.model.value import Value
from retold.parallel import each_file

_PACKED = (".gz", ".zst")
_CHUNK = 2**20

_Change = Literal["new", "none", "grown", "other"]
_OUTCOMES: dict[_Change, Literal["new", "updated", "unchanged"]] = {
    "new": "new",
    "none": "unchanged",
    "grown": "updated",
    "other": "updated",
}


class Kept(Value, frozen=True):
    path: str
    outcome: Literal["new", "updated", "unchanged", "skipped", "failed"]
    """A file that is no log is skipped."""
    size: int = 0
    stored: int = 0
    error: str | None = None


def sessions_to_keep(paths: Sequence[Path], folder: Path) -> list[Path]:
    roots, folder = [path.resolve() for path in paths], folder.resolve()
    if inside := next((root for root in roots if root.is_relative_to(folder)), None):
        raise RetoldError(f"{inside} is inside the archive, {folder}. Choose another with -o.")
    return [path for path in find(roots) if not path.is_relative_to(folder)]


def archive(sessions: Sequence[Path], folder: Path) -> Iterator[list[Kept]]:
    """Copy each session's files that have changed. They come in the order in which they finish."""
    return (kept for _, kept in each_file(partial(_keep_session, folder), sessions))


def _keep_session(folder: Path, path: Path) -> list[Kept]:
    copy = _place(folder, path, packed=True)
    try:
        if file_of(path) != path:
            return [_keep_as_log(folder, path)]
        if not copy.exists():
            recognise(Source(path))
        copies = {file: _place(folder, file, packed=True) for file in (path, *parts_of(path))}
        # Readers look for these by name.
        copies |= {file: _place(folder, file, packed=False) for file in attachments_of(path)}
        changes = {file: _file_change(file, copies[file]) for file in copies}
        if any(changes[file] == "other" and _holds_a_log(copies[file]) for file in copies):
            _set_aside(folder, copy)
    except Unrecognised as error:
        reason = str(error) if is_log(path, error) else None
        return [Kept(printable_path(path), "skipped", error=reason)]
    except (OSError, RetoldError) as error:
        return [_failed(path, error)]
    return [_keep(file, copies[file], change) for file, change in changes.items()]


def _keep_as_log(folder: Path, path: Path) -> Kept:
    copy = _place(folder, path.with_name(f"{path.name}.jsonl"), packed=True)
    data = b"".join(log.lines_of(read(path).events))
    change = _change(partial(io.BytesIO, data), copy)
    if change == "other" and _holds_a_log(copy):
        _set_aside(folder, copy)
    if change != "none":
        _write(copy, _compressed(io.BytesIO(data), len(data)), file_of(path).stat())
    return Kept(printable_path(path), _OUTCOMES[change], len(data), copy.stat().st_size)


def _place(folder: Path, path: Path, packed: bool) -> Path:
    place = Path(path.drive.strip("\\:"), *path.parts[1:])
    return folder / (f"{place}.zst" if packed and path.suffix not in _PACKED else place)


def _file_change(path: Path, copy: Path) -> _Change:
    """A file that is compressed already is copied as it is, even if it cannot be unfolded."""
    if copy.name == path.name and _change(lambda: path.open("rb"), copy, as_stored=True) == "none":
        return "none"
    return _change(Source(path).open, copy)


def _change(original: Callable[[], IO[bytes]], copy: Path, as_stored: bool = False) -> _Change:
    """By content: sizes and times say nothing of a copy that a loss of power has cut short."""
    if not copy.exists():
        return "new"
    try:
        with original() as new, copy.open("rb") if as_stored else Source(copy).open() as old:
            if any(new.read(len(chunk)) != chunk for chunk in iter(partial(old.read, _CHUNK), b"")):
                return "other"
            return "grown" if new.read(1) else "none"
    except (EOFError, OSError, RetoldError):
        return "other"


def _holds_a_log(copy: Path) -> bool:
    try:
        return bool(recognise(Source(copy)))
    except Unreadable:
        return False


def _set_aside(folder: Path, copy: Path) -> None:
    """Keep the session as it was archived, whole, since one of its files is about to lose text."""
    files = [file for file in (copy, *parts_of(copy), *attachments_of(copy)) if file.is_file()]
    earlier = folder / "earlier" / str(max(file.stat().st_ctime_ns for file in files))
    for file in files:
        _write(earlier / file.relative_to(folder), file.read_bytes(), file.stat())


def _keep(path: Path, copy: Path, change: _Change) -> Kept:
    try:
        status = path.stat()
        if change != "none":
            with path.open("rb") as file:
                data = file.read() if copy.name == path.name else _compressed(file, status.st_size)
            _write(copy, data, status)
        return Kept(printable_path(path), _OUTCOMES[change], status.st_size, copy.stat().st_size)
    except (OSError, zstandard.ZstdError) as error:
        return _failed(path, error)


def _write(copy: Path, data: bytes, original: os.stat_result) -> None:
    write_private(copy, data, durable=True)
    os.utime(copy, ns=(original.st_atime_ns, original.st_mtime_ns))


def _failed(path: Path, error: Exception) -> Kept:
    name, cause = printable_path(path), error.strerror if isinstance(error, OSError) else None
    return Kept(name, "failed", error=f"{name}: not archived: {cause or error}")


def _compressed(file: IO[bytes], size: int) -> bytes:
    """The first `size` bytes: the file may be growing."""
    packer = zstandard.ZstdCompressor(6, write_checksum=True).compressobj(size)
    chunks = (file.read(min(_CHUNK, size - at)) for at in range(0, size, _CHUNK))
    data = b"".join([*map(packer.compress, chunks), packer.flush()])
    # Repeated snapshots can shrink past what readers take on trust. A skippable frame pads them.
    if size > MAX_LINE and (short := size // MAX_RATIO + 1 - len(data)) > 0:
        data += struct.pack("<II", 0x184D2A50, short) + bytes(short)
    return data
