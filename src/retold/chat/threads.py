"""Which file holds a thread, and which thread holds a run."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from retold.chat.tail import Stamp, is_log, lines_from, stamp_of
from retold.errors import Unreadable
from retold.formats import read

_THREAD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,199}")


class Threads(Protocol):
    """Both methods are called in a worker thread, and may block."""

    def log_of(self, thread: str) -> Path | None:
        """Its file, which need not exist yet. None if there can be no such thread."""

    def thread_of(self, run: str) -> str | None: ...


class _Line(msgspec.Struct):
    run: str | None = None
    subagent: str | None = None


_decode = msgspec.json.Decoder(_Line).decode


class Files:
    """Threads that a function lists, each with its file in any format.

    Runs are found by reading the files, since any process may have written them: the newest
    first, and of a log only what it has gained since the last search.
    """

    def __init__(self, listing: Callable[[], Mapping[str, Path]]) -> None:
        self._listing = listing
        self._owners: dict[str, str] = {}
        self._searched: dict[str, tuple[Stamp, int]] = {}
        self._lock = threading.Lock()

    def log_of(self, thread: str) -> Path | None:
        return self._listing().get(thread)

    def thread_of(self, run: str) -> str | None:
        if not self._knows(run):
            with self._lock:
                for stamp, thread, path in self._changed():
                    if self._knows(run):
                        break
                    # One file that cannot be read must not hide the runs of the others.
                    with suppress(OSError, Unreadable):
                        self._search(thread, path, stamp)
        return self._owners.get(run)

    def _knows(self, run: str) -> bool:
        path = self.log_of(self._owners[run]) if run in self._owners else None
        return path is not None and path.exists()

    def _changed(self) -> list[tuple[Stamp, str, Path]]:
        changed = [
            (stamp, thread, path)
            for thread, path in self._listing().items()
            if (stamp := stamp_of(path)) and stamp != self._searched.get(thread, (None,))[0]
        ]
        return sorted(changed, key=lambda found: -found[0].modified)

    def _search(self, thread: str, path: Path, stamp: Stamp) -> None:
        old, offset = self._searched.get(thread, (stamp, 0))
        if old.inode != stamp.inode or old.size > stamp.size:
            offset = 0
        self._searched[thread] = stamp, 0
        runs = set()
        if offset or is_log(path):
            for line, end in lines_from(path, offset):
                offset = end
                with suppress(ValueError, RecursionError):
                    if (found := _decode(line)).run and found.subagent is None:
                        runs.add(found.run)
            self._searched[thread] = stamp, offset
        # Another format, or a log whose lines do not name their runs.
        runs = runs or {run.id for run in read(path).runs}
        for run in runs:
            # A copy of a log does not take over its runs.
            if self._owners.get(run) != thread and not self._knows(run):
                self._owners[run] = thread


class Folder(Files):
    """The thread `T` is the log `T.jsonl`, directly in the folder."""

    def __init__(self, path: Path) -> None:
        super().__init__(self._logs)
        self.path = path.expanduser().resolve()

    def log_of(self, thread: str) -> Path | None:
        path = self.path / f"{thread}.jsonl"
        # A link could lead out of the folder, or to another thread.
        return path if _THREAD.fullmatch(thread) and not path.is_symlink() else None

    def _logs(self) -> dict[str, Path]:
        if not self.path.is_dir():
            return {}
        with os.scandir(self.path) as entries:
            names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        threads = (name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl"))
        return {t: self.path / f"{t}.jsonl" for t in threads if _THREAD.fullmatch(t)}
