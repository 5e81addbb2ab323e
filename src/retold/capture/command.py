"""Running another program as if it had been run directly, with its model traffic recorded."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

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
from retold.stores import Log, Store
from retold.stores.folder import Folder, LogFile
from retold.stores.opening import Location, open_store


class Logs:
    """Where a program's traffic goes: one log, or a store with one for each conversation."""

    def __init__(self, output: Location) -> None:
        self._open: dict[Journal, tuple[Recording, int]] = {}
        """Each with the number of its last event when it was opened."""
        self._grown: dict[Log, bool] = {}
        path = Path(output).expanduser()
        one = path.is_file() or (path.suffix.lower() == ".jsonl" and not path.is_dir())
        self._new_file = LogFile(path) if one and not path.exists() else None
        if one:
            self.traffic = Traffic.into(self._opened(record(output)), ends_runs=True)
            return
        if isinstance(store := open_store(output), Folder):
            # If it cannot be made, the program is not started.
            store.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.traffic = Traffic(Router(lambda: self._conversation(store, new_uuid())))

    @property
    def written(self) -> list[Log]:
        """Those that are closed, and that anything was added to."""
        return [log for log, grown in self._grown.items() if grown]

    def _conversation(self, store: Store, name: str) -> LiveConversation:
        def put_away() -> Callable[[], LiveConversation]:
            self._close(journal)
            return partial(self._conversation, store, name)

        conversation = LiveConversation(journal := self._opened(record(name, store=store)))
        conversation.put_away = put_away
        return conversation

    def _opened(self, recording: Recording) -> Journal:
        journal = journal_of(recording.open())
        self._open[journal] = recording, journal.log.seq
        self._grown.setdefault(recording.log, False)
        return journal

    def _close(self, journal: Journal, end: RunEnded | None = None) -> None:
        recording, seq = self._open.pop(journal)
        # A provider's failure says better than an exit status what became of a run.
        last = journal.last_request()
        recording.close(end if last and last.error_kind != "infra" else None)
        self._grown[recording.log] |= journal.log.seq > seq
        # Only now is it known whether the first request was the conversation or its title.
        if self._new_file and (events := leading_events(journal.session)):
            self._new_file.rewrite(events)

    def close(self, end: RunEnded | None) -> None:
        """`end` is how the program ended, which is how the runs still open end."""
        with self.traffic.lock, ExitStack() as closing:
            self.traffic.closed = True
            for journal in self._open:
                closing.callback(self._close, journal, end)


_FROM_KEYS = ("SIGINT", "SIGQUIT", "SIGBREAK")
_PASSED_ON = (*_FROM_KEYS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Recorded(Value, frozen=True):
    status: int
    logs: list[Log]
    errors: list[RetoldError]
    """Why requests were refused, if any were."""


def record_command(
    command: Sequence[str], output: Location | None = None, answerer: Answerer | None = None
) -> Recorded:
    """Record to one log if `output` is a `.jsonl` file, and else to a store."""
    program(command, os.environ)
    logs = Logs(output or recordings_folder())
    end: RunEnded | None = interruption()
    try:
        with Proxy(logs.traffic, answerer=answerer) as proxy:
            status = run_command(command, proxy.environment)
        end = ending_of(status)
    finally:
        logs.close(end)
    return Recorded(exit_status(status), logs.written, proxy.errors)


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
