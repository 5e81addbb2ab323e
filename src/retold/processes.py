"""Finding a program, and ending a process with all that it started, in any session or group."""

import gc
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def collect_rarely() -> None:
    """For processes of our own. Sessions hold no cycles, so looking for them is wasted time."""
    gc.set_threshold(200_000, 50, 100)


def find_program(name: str, environment: Mapping[str, str]) -> str | None:
    """As a shell would. Left to itself, Windows searches our own `PATH`, and for `.exe` alone."""
    import shutil

    found = shutil.which(name, path=environment.get("PATH"))
    return found and str(Path(found).absolute())


def exit_words(status: int) -> str:
    with suppress(ValueError):
        return f"signal {signal.Signals(-status).name}"
    return f"exit {status}"


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits stays a descendant. Only Linux can do this."""
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap_orphans() -> bool:
    """Those that have exited would each hold on to a process id. True if no child is left."""
    if sys.platform == "linux":
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
    return False


def exit_with_children() -> NoReturn:
    try:
        # Searching all processes for children takes longer than many a whole job.
        if not reap_orphans():
            kill_trees(os.getpid())
    finally:
        os._exit(1)


def kill_trees(*pids: int) -> None:
    """One may be the caller itself. A process that is not ours to signal is passed over."""
    import psutil  # type: ignore[import-untyped]

    # All are stopped before any is killed, or one could start another and leave it an orphan.
    stopped: dict[int, psutil.Process] = {}
    tried: set[int] = set()
    found = set(pids)
    while found:
        tried |= found
        for pid in found - {os.getpid()}:
            with suppress(psutil.Error):
                stopped[pid] = psutil.Process(pid)
                stopped[pid].suspend()
        parents = {p.pid: p.info["ppid"] for p in psutil.process_iter(["ppid"])}
        found = {pid for pid, parent in parents.items() if parent in tried} - tried
    for process in stopped.values():
        with suppress(psutil.Error):
            process.kill()
    if sys.platform != "win32":
        # What a process leaves behind when it crashes can still be found by its group.
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
