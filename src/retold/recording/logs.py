"""Where a program's conversations go: all in one log, or each in its own."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from retold.model.events import RunEnded
from retold.providers.leading import leading_events
from retold.recording.conversations import Conversation, Conversations, Router
from retold.recording.exchange import Exchange
from retold.recording.journal import new_uuid
from retold.recording.recorder import Recording, record
from retold.recording.writer import rewrite


class OneLog(Conversations):
    def __init__(self, path: Path) -> None:
        self._new = not path.exists()
        self._log = record(path)
        super().__init__(self._log.open())
        self._opened_at = self.main.recorder.journal.seq

    @property
    def paths(self) -> list[Path]:
        """The log, if anything was added to it."""
        return [self._log.path] if self.main.recorder.journal.seq > self._opened_at else []

    def began(self, conversation: Conversation, exchange: Exchange) -> None:
        super().began(conversation, exchange)
        exchange.then = conversation.end_run_if_answered

    def close(self, end: RunEnded | None) -> None:
        """`end` is how the program ended, which is how the runs still open end."""
        with self.lock:
            self._log.close(_ending(self.main, end))
            # Only now is it known whether the first request was the conversation or its title.
            if self._new and (events := leading_events(self.main.recorder.session)):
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
        self._open[conversation := Conversation(log.open())] = log
        return conversation


def _ending(conversation: Conversation, end: RunEnded | None) -> RunEnded | None:
    """A provider's failure says better than an exit status what became of a run."""
    run = conversation.recorder.open_run
    asked = [attempt for attempt in run.attempts if not attempt.aside] if run else []
    return end if asked and asked[-1].error_kind != "infra" else None
