"""Logs as files: `name.jsonl` in a folder, with a hidden lock beside it that its writer holds.

A writer only appends, and a line is with the system when `write` returns. That is enough to survive
the process. To survive the machine, one thread syncs every log that has grown, so nobody who
records ever waits for the disk.
"""

import os
import re
import threading
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from retold.errors import RetoldError, Unreadable
from retold.formats import Source, Stamp, file_of, recognise, stamp_of
from retold.formats.log import has_writer, line_of, lines_of, lock_path
from retold.formats.source import MAX_LINE, TOO_LONG, file_stamp, lines_in, printable_path
from retold.home import sync_folder, write_private
from retold.model.events import Event, RunEnded
from retold.stores import BadName, Busy, Lines, Unwritable

SYNC_SECONDS = 1.0
_LOCK_SECONDS = 0.5
"""A reader that asks whether there is a writer holds the lock for an instant."""
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,199}")
_HEADER = b'{"type":"header","format":"retold"'
_OVERLAP = 256


class Folder:
    """The store in a folder. The log `T` is the file `T.jsonl`, directly in it."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def list(self) -> dict[str, Hashable]:
        if not self.path.is_dir():
            return {}
        with os.scandir(self.path) as entries:
            files = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
        logs = {f.name.removesuffix(".jsonl"): f for f in files if f.name.endswith(".jsonl")}
        return _latest_first({n: file_stamp(f.path) for n, f in logs.items() if _NAME.fullmatch(n)})

    def log(self, name: str) -> "LogFile":
        if not _NAME.fullmatch(name):
            raise BadName(
                "a log's name is up to 200 letters, digits and _.@-, and does not begin with .@-"
            )
        # A link could lead out of the folder, or to another's log.
        if (path := self.path / f"{name}.jsonl").is_symlink():
            raise BadName(f"{path}: a link, which a store does not follow")
        return LogFile(path)

    def secret(self) -> bytes:
        """The first process to ask leaves it in the folder for the others."""
        from filelock import FileLock

        path = self.path / ".stream-secret"
        try:
            if not path.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                with FileLock(self.path / ".stream-secret.lock"):
                    if not path.exists():
                        write_private(path, os.urandom(32).hex().encode())
            secret = path.read_bytes()
        except OSError as error:
            raise RetoldError(
                f"{path}: {error.strerror}. Stream tokens are signed with this file. "
                "Make the folder writable, or pass key= to sign them with that."
            ) from None
        if len(secret) < 32:
            raise RetoldError(f"{path}: too short to sign with. Delete it to get a new one.")
        return secret


class Files:
    """A store of the files that a function lists by name, wherever they are."""

    def __init__(self, listing: Callable[[], Mapping[str, Path]]) -> None:
        self._listing = listing
        self._last: tuple[Mapping[str, Path], float] = {}, 0.0
        self._secret = os.urandom(32)

    def list(self) -> dict[str, Hashable]:
        paths, _ = self._last = self._listing(), time.monotonic()
        on_disk = _latest_first({name: file_stamp(file_of(path)) for name, path in paths.items()})
        return {name: stamp_of(paths[name]) for name in on_disk}

    def log(self, name: str) -> "LogFile":
        paths, listed_at = self._last
        # A search asks for every log in turn, and to list them is slow.
        if name not in paths or time.monotonic() - listed_at > 1:
            paths, _ = self._last = self._listing(), time.monotonic()
        if name not in paths:
            raise BadName("there is no such session")
        return LogFile(paths[name])

    def secret(self) -> bytes:
        return self._secret


def _latest_first(stamps: Mapping[str, Stamp | None]) -> dict[str, Hashable]:
    found = [(name, stamp) for name, stamp in stamps.items() if stamp]
    return dict(sorted(found, key=lambda each: -each[1][1]))


class _Offset(NamedTuple):
    at: int
    mark: tuple[int, bytes]
    """The inode, and the bytes just before. If they change, the file was replaced."""
    stamp: Stamp | None


@dataclass(frozen=True)
class LogFile:
    """The log at a path."""

    path: Path

    def __str__(self) -> str:
        return printable_path(self.path)

    def read(self, cursor: _Offset | None = None) -> Lines:
        stamp, whole, unfinished = file_stamp(self.path), [], b""
        try:
            with self.path.open("rb") as file:
                if cursor and _mark(file, cursor.at) != cursor.mark:
                    return Lines([], None, live=True, replaced=True)
                for line in lines_in(file):
                    if not line.endswith(b"\n") and line is not TOO_LONG:
                        unfinished = line
                        break
                    whole.append(line)
                at = file.tell() - len(unfinished)
                cursor = _Offset(at, _mark(file, at), stamp)
        except FileNotFoundError:
            return Lines([], None, live=False, replaced=cursor is not None)
        except OSError as error:
            raise Unreadable(f"{self}: {error.strerror or error}") from None
        # The writer may have added more and left since the lines were read.
        return Lines(whole, cursor, has_writer(self.path) or self.changed(cursor), unfinished)

    def changed(self, cursor: _Offset | None) -> bool:
        return file_stamp(self.path) != (cursor.stamp if cursor else None)

    def append(self) -> "FileWriter":
        self._insist_ours(
            "nothing can be added to it. "
            "To continue another kind of session, convert it with `retold export --to retold`."
        )
        return FileWriter(self.path)

    def delete(self) -> None:
        self._insist_ours("it is not deleted.")
        real, lock = self.path.resolve(), lock_path(self.path)
        if not real.parent.is_dir():
            return
        try:
            with _locked(self.path):
                # The lock goes while it is held, or it could be the next writer's that goes.
                for file in (_draft_of(real), real, *([] if os.name == "nt" else [lock])):
                    file.unlink(missing_ok=True)
        except OSError as error:
            raise Unwritable(f"{self}: the log cannot be deleted ({error.strerror})") from None
        if os.name == "nt":
            # Windows removes no file that is open, so neither ours before nor another's now.
            with suppress(OSError):
                lock.unlink()
        sync_folder(real.parent)

    def rewrite(self, events: Iterable[Event]) -> None:
        """Replace a log that is closed, in one step."""
        real = self.path.resolve()
        with _locked(self.path):
            _draft_of(real).unlink(missing_ok=True)
            write_private(real, b"".join(lines_of(events)), durable=True, draft=_draft_of(real))

    def _insist_ours(self, otherwise: str) -> None:
        try:
            if self.path.exists() and not self.path.is_file():
                raise Unwritable(f"{self}: not a file. Name a log, such as run.jsonl.")
            if is_ours(self.path) is False:
                raise Unreadable(f"{self}: not a retold log, so {otherwise}")
        except OSError as error:
            raise _unwritable(self.path, error) from None


def is_ours(path: Path) -> bool | None:
    """Whether a file is our own lines, not compressed. None if there is too little to tell."""
    try:
        with path.open("rb") as file:
            start = (raw := file.read(4096)).strip(b"\0\r\n")
        # A crash of the machine can leave nothing but NULs, or part of the header.
        if _HEADER.startswith(start[: len(_HEADER)]):
            return len(raw) >= len(_HEADER) or None
        return start.startswith((b'{"', BOM_UTF8)) and recognise(Source(path)).name == "retold"
    except FileNotFoundError:
        return None
    except Unreadable:
        return False


def _mark(file: IO[bytes], at: int) -> tuple[int, bytes]:
    """It leaves the file at that offset."""
    return os.fstat(file.fileno()).st_ino, file.read(at - file.seek(max(0, at - _OVERLAP)))


def _draft_of(log: Path) -> Path:
    """Nobody may find a log without its header, so a new one is written under this name."""
    return log.with_name(f".{log.name}.new")


def _locked(log: Path) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_path(log), mode=0o600, thread_local=False)
        return lock.acquire(_LOCK_SECONDS, poll_interval=0.01)
    except Timeout:
        raise Busy(
            f"{log}: another recorder is writing to this log. Wait for it to finish."
        ) from None


def _unwritable(log: Path, error: OSError) -> Unwritable:
    return Unwritable(
        f"{log}: the log cannot be written ({error.strerror or error}). "
        "What it already holds is intact, and recording can resume once that is put right."
    )


class FileWriter:
    """Holds a log's lock until it is closed. The file appears with its first line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._real = path.resolve()
        self._fd: int | None = None
        self._syncer = _syncer
        self._torn = self._new = False
        self._size = 0
        self._failure: Unwritable | None = None
        self._syncing = threading.Lock()
        self._closing = ExitStack()
        try:
            self._real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._closing.enter_context(_locked(path))
        except OSError as error:
            raise _unwritable(self.path, error) from None

    def write(self, event: Event) -> None:
        line = line_of(event)
        if self._syncer is not _syncer:
            raise Busy(f"{self.path}: this log is the parent process's. Record to another file.")
        if len(line) > MAX_LINE:
            raise Unwritable(f"{self.path}: one event may be at most {MAX_LINE >> 20} MiB")
        self._raise_failure()
        try:
            if self._fd is None:
                self._open(line)
            else:
                self._append(self._fd, line)
        except OSError as error:
            raise _unwritable(self.path, error) from None
        if self not in _syncer.grown or type(event) is RunEnded:
            _syncer.ask(self, now=type(event) is RunEnded)

    def commit(self) -> None:
        """Each line was with the system when `write` returned."""

    def sync(self) -> None:
        with self._syncing:
            try:
                if self._fd is not None:
                    os.fsync(self._fd)
                    self._check_kept(self._fd)
                if self._new:
                    self._new = False
                    sync_folder(self._real.parent)
            except OSError as error:
                # Some file systems say only now that they are full. The next write passes it on.
                self._failure = _unwritable(self.path, error)

    def close(self) -> None:
        """Wait until all is on the disk, and free the lock."""
        self.sync()
        with self._syncing, self._closing:
            self._fd = None
        self._raise_failure()

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure

    def _check_kept(self, fd: int) -> None:
        """Writing to a file that was deleted, replaced or emptied succeeds, and keeps nothing."""
        written, status = self._size, os.fstat(fd)
        if status.st_nlink == 0 or status.st_size < written:
            self._failure = Unwritable(
                f"{self.path}: the log was deleted, replaced or cut while it was being written, "
                "so the run is not on disk. The recorder's `session` still has it, to export."
            )

    def _open(self, line: bytes) -> None:
        new = not self._real.exists()
        target = _draft_of(self._real) if new else self._real
        with ExitStack() as opened:
            file = opened.enter_context(open(target, "a+b", buffering=0, opener=_owner_only))
            if new:
                opened.callback(target.unlink, missing_ok=True)
                file.truncate(0)
            size = self._size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            self._torn = file.read(1) not in (b"", b"\n")
            if not size:
                target.chmod(0o600)
            self._append(file.fileno(), line)
            if new:
                # Windows cannot rename a file that is open.
                file.close()
                target.replace(self._real)
                self._new = True
        self._fd = self._closing.enter_context(self._real.open("ab", buffering=0)).fileno()

    def _append(self, fd: int, line: bytes) -> None:
        if self._torn:
            line = b"\n" + line
        done = 0
        try:
            while done < len(line):
                done += os.write(fd, line[done:])
        except OSError:
            # Nobody was told of this line, so its start is taken back, or else closed off later.
            torn, self._torn = self._torn, self._torn or done > 0
            os.ftruncate(fd, os.fstat(fd).st_size - done)
            self._torn = torn
            raise
        self._torn = False
        self._size += done


def _owner_only(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


class _Syncer:
    """Syncs the logs that have grown, together, once a second or at a run's end."""

    def __init__(self) -> None:
        self.grown: set[FileWriter] = set()
        self._due = threading.Event()
        self._thread: threading.Thread | None = None

    def ask(self, writer: FileWriter, now: bool) -> None:
        self.grown.add(writer)
        if now:
            self._due.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="retold-sync", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        while True:
            self._due.wait(SYNC_SECONDS)
            self._due.clear()
            for writer in list(self.grown):
                self.grown.discard(writer)
                writer.sync()


_syncer = _Syncer()


def _forked() -> None:
    """A child has no syncing thread, and its copy of a writer would repeat the parent's numbers."""
    global _syncer
    _syncer = _Syncer()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)
