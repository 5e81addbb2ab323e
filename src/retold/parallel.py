"""Run one function over many files on all cores."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from retold.errors import RetoldError

T = TypeVar("T")

_WORTH_IT = 8 * 2**20
"""Below this many bytes, starting workers takes longer than the work."""
_BATCH = 2**20
_FILE_OVERHEAD = 20_000
"""Opening a file costs about as much as reading this many bytes."""

_hiding = threading.Lock()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def each_file(function: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[tuple[Path, T]]:
    """Each path with its result, as they finish. The function and results must pickle."""
    sizes = {path: _size(path) + _FILE_OVERHEAD for path in paths}
    if len(paths) < 2 or cores() < 2 or sum(sizes.values()) < _WORTH_IT:
        return ((path, function(path)) for path in paths)
    # The largest go first, so that no worker is left alone with a giant at the end.
    batches: list[list[Path]] = []
    room = 0
    for path in sorted(paths, key=sizes.__getitem__, reverse=True):
        if room <= 0:
            batches.append([])
            room = _BATCH
        batches[-1].append(path)
        room -= sizes[path]
    return _in_workers(function, batches)


def _in_workers(
    function: Callable[[Path], T], batches: list[list[Path]]
) -> Iterator[tuple[Path, T]]:
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

    # A fork keeps our imports, but is safe only on Linux and only without other threads.
    method = "fork" if sys.platform == "linux" and threading.active_count() == 1 else "spawn"
    pool = ProcessPoolExecutor(
        min(cores(), len(batches)), multiprocessing.get_context(method), _start
    )
    # Submitted now, so that the workers exist before a caller starts a progress bar's thread.
    with _script_hidden():
        finished = as_completed([pool.submit(_batch, function, batch) for batch in batches])

    def results() -> Iterator[tuple[Path, T]]:
        try:
            for future in finished:
                yield from future.result()
        except BrokenExecutor:
            raise RetoldError("a worker process was killed, perhaps for want of memory") from None
        finally:
            pool.shutdown(cancel_futures=True)

    return results()


@contextmanager
def _script_hidden() -> Iterator[None]:
    """A spawned worker would run the caller's script again, and ours need nothing from it."""
    with _hiding:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = script


def _start() -> None:
    # The parent alone answers Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_rarely()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A killed parent shuts no pool down, and its workers would hold its stdout open for ever."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def collect_rarely() -> None:
    """For processes of our own. Sessions hold no cycles, so looking for them is wasted time."""
    gc.set_threshold(200_000, 50, 100)


def _batch(function: Callable[[Path], T], paths: list[Path]) -> list[tuple[Path, T]]:
    return [(path, function(path)) for path in paths]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
