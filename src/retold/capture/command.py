"""Running another program as if it had been run directly, with its model traffic recorded."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from retold.capture.exchange import Exchange
from retold.capture.proxy import Proxy
from retold.capture.router import Conversation, Conversations, Router
from retold.capture.tape import Answerer
from retold.conversations.leading import leading_events
from retold.errors import RetoldError
from retold.model.events import RunEnded
from retold.model.value import Value
from retold.processes import find_program
from retold.recording.faults import interruption
from retold.recording.journal import new_uuid
from retold.recording.record import Recording, record, recordings_folder
from retold.recording.recorder import journal_of
from retold.stores.folder import rewrite


class OneLog(Conversations):
    def __init__(self, path: Path) -> None:
        self._new = not path.exists()
        self._log = record(path)
        super().__init__(journal_of(self._log.open()))
        self._opened_at = self.main.journal.log.seq

    @property
    def paths(self) -> list[Path]:
        """The log, if anything was added to it."""
        return [self._log.path] if self.main.journal.log.seq > self._opened_at else []

    def began(self, conversation: Conversation, exchange: Exchange) -> None:
        super().began(conversation, exchange)
        exchange.then = conversation.end_run_if_answered

    def close(self, end: RunEnded | None) -> None:
        """`end` is how the program ended, which is how the runs still open end."""
        with self.lock:
            self._log.close(_ending(self.main, end))
            # Only now is it known whether the first request was the conversation or its title.
            if self._new and (events := leading_events(self.main.journal.session)):
                rewrite(self._log.path, events)


class Logs(Router):
    def __init__(self, folder: Path) -> None:
        super().__init__(threading.RLock(), None)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.paths: list[Path] = []
        self._folder = folder
        self._open: dict[Conversation, Recording] = {}
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    def new(self) -> Conversation:
        conversation = self._opened(path := self._folder / f"{new_uuid()}.jsonl")
        self.paths.append(path)
        return conversation

    def rest(self, conversation: Conversation) -> Callable[[], Conversation]:
        log = self._open.pop(conversation)
        log.close()
        return partial(self._opened, log.path)

    def close(self, end: RunEnded | None) -> None:
        """`end` is how the program ended, which is how the runs still open end."""
        with self.lock, ExitStack() as closing:
            self._closed = True
            for conversation, log in self._open.items():
                closing.callback(log.close, _ending(conversation, end))

    def _opened(self, path: Path) -> Conversation:
        log = record(path)
        self._open[conversation := Conversation(journal_of(log.open()))] = log
        return conversation


def _ending(conversation: Conversation, end: RunEnded | None) -> RunEnded | None:
    """A provider's failure says better than an exit status what became of a run."""
    run = conversation.journal.open_run
    asked = [attempt for attempt in run.attempts if not attempt.aside] if run else []
    return end if asked and asked[-1].error_kind != "infra" else None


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
