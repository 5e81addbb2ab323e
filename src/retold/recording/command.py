"""Running another program as if it had been run directly, with its model traffic recorded."""

import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from retold.errors import RetoldError
from retold.model.events import RunEnded
from retold.model.value import Value
from retold.recording.faults import interruption
from retold.recording.logs import Logs, OneLog
from retold.recording.proxy import Proxy
from retold.recording.recorder import recordings_folder
from retold.recording.tape import Answerer

_FROM_KEYS = ("SIGINT", "SIGQUIT", "SIGBREAK")
_PASSED_ON = (*_FROM_KEYS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Recorded(Value, frozen=True):
    status: int
    logs: list[Path]
    errors: list[RetoldError]
    """Why requests were refused, if any were."""


def record_command(
    command: Sequence[str], output: Path | None = None, answerer: Answerer | None = None
) -> Recorded:
    """Record to one log if `output` is a `.jsonl` file, and else to a folder of logs."""
    program(command, os.environ)
    output = (output or recordings_folder()).expanduser()
    one_log = output.is_file() or (output.suffix.lower() == ".jsonl" and not output.is_dir())
    logs = OneLog(output) if one_log else Logs(output)
    end: RunEnded | None = interruption()
    try:
        with Proxy(logs, answerer=answerer) as proxy:
            status = run_command(command, proxy.environment)
        end = ending_of(status)
    finally:
        logs.close(end)
    return Recorded(exit_status(status), logs.paths, proxy.errors)


def exit_status(returncode: int) -> int:
    """As a shell gives it."""
    return 128 - returncode if returncode < 0 else returncode


def ending_of(status: int) -> RunEnded | None:
    """How a run ends that was still open when its program exited."""
    if status < 0 or status == 128 + signal.SIGINT:
        return interruption(f"the program was stopped by signal {abs(status) % 128}")
    return RunEnded("failed", f"the program exited with status {status}") if status else None


def program(command: Sequence[str], environ: Mapping[str, str]) -> str:
    if found := shutil.which(command[0], path=environ.get("PATH")):
        return found
    raise RetoldError(f"{command[0]}: no such program. Name it and each argument separately.")


def run_command(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Run it on our own terminal, pass signals on, and return `Popen.returncode`."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # A terminal sends its keys' signals to the child too, and twice would mean "force".
        elif not (signal.Signals(number).name in _FROM_KEYS and _on_terminal()):
            child.send_signal(number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
                # What is ignored, as under nohup, stays ignored for the child.
                if signal.getsignal(number) != signal.SIG_IGN:
                    handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        arguments = [program(command, environ), *command[1:]]
        child = subprocess.Popen(arguments, env=environ, close_fds=False)
        for number in early:
            child.send_signal(number)
        return child.wait()


def _on_terminal() -> bool:
    if os.name == "nt":
        return True
    for fd in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp()
    return False
