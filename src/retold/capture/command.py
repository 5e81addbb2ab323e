"""Running another program as if it had been run directly, with its model traffic recorded."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from retold.capture.proxy import Proxy
from retold.capture.tape import Answerer
from retold.capture.traffic import LiveConversation, Traffic
from retold.conversations.router import Router, leading_events
from retold.errors import RetoldError
from retold.model.events import RunEnded
from retold.model.value import Value
from retold.processes import find_program
from retold.recording.faults import interruption
from retold.recording.journal import Journal, new_uuid
from retold.recording.record import Recording, record, recordings_folder
from retold.recording.recorder import journal_of
from retold.stores.folder import rewrite


class Logs:
    """Where a program's traffic goes: one log, or a folder with one for each conversation."""

    def __init__(self, output: Path) -> None:
        self._open: dict[Journal, tuple[Recording, int]] = {}
        """Each with the number of its last event when it was opened."""
        self._grown: dict[Path, bool] = {}
        one = output.is_file() or (output.suffix.lower() == ".jsonl" and not output.is_dir())
        self._new_file = output if one and not output.exists() else None
        if one:
            self.traffic = Traffic.into(self.open(output), ends_runs=True)
        else:
            output.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.traffic = Traffic(Router(lambda: _InOwnLog(self, output / f"{new_uuid()}.jsonl")))

    @property
    def paths(self) -> list[Path]:
        """Of the closed logs that anything was added to."""
        return [path for path, grown in self._grown.items() if grown]

    def open(self, path: Path) -> Journal:
        recording = record(path)
        journal = journal_of(recording.open())
        self._open[journal] = recording, journal.log.seq
        self._grown.setdefault(path, False)
        return journal

    def close_one(self, journal: Journal, end: RunEnded | None = None) -> None:
        recording, seq = self._open.pop(journal)
        # A provider's failure says better than an exit status what became of a run.
        last = journal.last_request()
        recording.close(end if last and last.error_kind != "infra" else None)
        self._grown[recording.path] |= journal.log.seq > seq
        # Only now is it known whether the first request was the conversation or its title.
        if self._new_file and (events := leading_events(journal.session)):
            rewrite(self._new_file, events)

    def close(self, end: RunEnded | None) -> None:
        """`end` is how the program ended, which is how the runs still open end."""
        with self.traffic.lock, ExitStack() as closing:
            self.traffic.closed = True
            for journal in self._open:
                closing.callback(self.close_one, journal, end)


class _InOwnLog(LiveConversation):
    """While it rests, it holds neither memory nor an open file."""

    def __init__(self, logs: Logs, path: Path) -> None:
        super().__init__(logs.open(path))
        self._logs, self._path = logs, path

    def put_away(self) -> Callable[[], Self]:
        self._logs.close_one(self.journal)
        return partial(type(self), self._logs, self._path)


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
    logs = Logs((output or recordings_folder()).expanduser())
    end: RunEnded | None = interruption()
    try:
        with Proxy(logs.traffic, answerer=answerer) as proxy:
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
    if found := find_program(command[0], environ):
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
