"""The one writer of a log. It only appends, and a line is with the system when `write` returns.

That is enough to survive the process. To survive the machine, one thread syncs every log that
has grown, so nobody who records ever waits for the disk.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from retold.errors import RetoldError
from retold.formats.log import line_of, lines_of, lock_path
from retold.formats.source import MAX_LINE
from retold.home import sync_folder, write_private
from retold.model.events import Event, RunEnded

SYNC_SECONDS = 1.0
_LOCK_SECONDS = 0.5
"""A reader that asks whether there is a writer holds the lock for an instant."""


class Busy(RetoldError):
    """Another recorder has this log open."""


class Unwritable(RetoldError):
    """An event could not be written. The log is as it was before that event."""


class Writer:
    """Holds a log's lock until it is closed. The file appears with its first line."""

    def __init__(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        if path.exists() and not path.is_file():
            raise Unwritable(f"{path}: not a file. Name a log, such as run.jsonl.")
        self.path = path
        self._real = path.resolve()
        self._fd: int | None = None
        self._syncer = _syncer
        self._torn = self._new = False
        self._size = 0
        self._failure: Unwritable | None = None
        self._syncing = threading.Lock()
        self._held = ExitStack()
        lock = FileLock(lock_path(path), mode=0o600, thread_local=False)
        try:
            self._real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._held.enter_context(lock.acquire(_LOCK_SECONDS, poll_interval=0.01))
        except Timeout:
            raise Busy(
                f"{path}: another recorder is writing to this log. "
                "Wait for it to finish, or record to another file."
            ) from None
        except OSError as error:
            raise self._unwritable(error) from None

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
            raise self._unwritable(error) from None
        if self not in _syncer.grown or type(event) is RunEnded:
            _syncer.ask(self, now=type(event) is RunEnded)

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
                self._failure = self._unwritable(error)

    def close(self) -> None:
        """Wait until all is on the disk, and free the lock."""
        self.sync()
        with self._syncing, self._held:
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
        # Nobody may find a log without its header, so a new one is written under another name.
        target = self._real.with_name(f".{self._real.name}.new") if new else self._real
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
        self._fd = self._held.enter_context(self._real.open("ab", buffering=0)).fileno()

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

    def _unwritable(self, error: OSError) -> Unwritable:
        return Unwritable(
            f"{self.path}: the log cannot be written ({error.strerror or error}). "
            "What it already holds is intact, and recording can resume once that is put right."
        )


def rewrite(path: Path, events: Iterable[Event]) -> None:
    """Replace a log that is closed, in one step."""
    with closing(Writer(path)):
        write_private(path, b"".join(lines_of(events)), durable=True)


def _owner_only(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


class _Syncer:
    """Syncs the logs that have grown, together, once a second or at a run's end."""

    def __init__(self) -> None:
        self.grown: set[Writer] = set()
        self._due = threading.Event()
        self._thread: threading.Thread | None = None

    def ask(self, writer: Writer, now: bool) -> None:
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
