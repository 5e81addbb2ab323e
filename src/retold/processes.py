"""Ending a process with all that it started, in whatever session or group that has put itself."""

import os
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits stays a descendant. Only Linux can do this."""
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap_orphans() -> None:
    """Those that were adopted and have exited would each hold on to a process id."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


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
    if os.getpid() in pids:
        os._exit(1)
