"""The half of a recorder that deals in events: it keeps each one inside a declared run."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from operator import attrgetter
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import ToolResult
from retold.model.history import Attempt
from retold.model.taint import CLEAN
from retold.recording.context import current, setting
from retold.recording.faults import ending, interruption
from retold.recording.journal import Journal, new_uuid
from retold.recording.plain import plain_text
from retold.session.session import Run, Session
from retold.session.thread import Thread

if TYPE_CHECKING:
    from retold.providers.failures import Failure

_COMPLETED = e.RunEnded("completed")
_error_of = attrgetter("error")


class EventRecorder:
    """Records one session or one subagent. Any thread or task may call it."""

    def __init__(self, journal: Journal, opening: e.Meta | None, channel: str) -> None:
        subagent = opening.id if opening and journal.seq else None
        self.journal = journal
        self.lock = journal.lock
        self.closed = False
        self.unfinished: dict[object, Callable[[bool], None]] = {}
        """How to end each open stream or subagent, given whether this recorder closes cleanly."""
        self.router: object = None
        """What capture keeps between this recorder's requests."""
        self.last_failure: Failure | None = None
        """How the latest captured request failed, if it did."""
        self._subagent = subagent
        self._channel = plain_text(channel)
        self.open_run: Run | None = None
        self._metrics: dict[str, float] = {}
        self._files: dict[str, str] = {}
        self._outer: object = None
        self._ids = 0
        if opening:
            journal.write(e.header(opening), None, subagent)
        self._thread = journal.fold.thread(subagent)
        """The fold's state. Unlike `thread`, it may lack the text of the latest deltas."""

    @property
    def thread(self) -> Thread:
        """The fold's state, for looking things up by id."""
        with self.lock:
            return self.journal.fold.thread(self._subagent)

    @property
    def session(self) -> Session:
        """All that has been recorded so far, exactly as `retold.read` would give it."""
        return self.thread.session

    @property
    def run_id(self) -> str:
        """The id of the open run. If none is open, asking starts one."""
        with self.lock:
            return self.open_run.id if self.open_run else self.start_run()

    def last_attempt(self) -> Attempt | None:
        """The open run's latest that is no aside."""
        for attempt in reversed(self.open_run.attempts) if self.open_run else ():
            if not attempt.aside:
                return attempt
        return None

    def new_id(self) -> str:
        """An id for a message, an attempt or a call. The caller holds the lock."""
        self._ids += 1
        while (id := f"m{self._ids}") in self._thread.messages or id in self._thread.attempts:
            self._ids += 1
        return id

    def add(self, event: e.Event) -> None:
        """Record any event. Its text must be valid Unicode, and its values plain JSON."""
        with self.lock:
            if type(event) is e.Said:
                event = self._placed(event)
            elif type(event) is e.Responded:
                if not self.open_run and self._is_new_work(event):
                    self.start_run()
            elif type(event) is e.Returned:
                event = self._labelled(event)
            elif type(event) is e.Emitted and not self.open_run:
                self.start_run()
            self.write(event)

    def write(self, event: e.Event) -> None:
        """Record an event as it is. The caller holds the lock."""
        self._insist_open()
        self.journal.write(event, self.open_run.id if self.open_run else None, self._subagent)

    def start_run(self, id: object = None, channel: str | None = None) -> str:
        """End the open run and start another. Chat clients demand that `id` be a UUID."""
        with self.lock:
            run_id = new_uuid() if id is None else self._unused_uuid(id)
            if run := self.open_run:
                # The time that the person took to reply is no part of the run.
                self.end_run(replace(_natural_end(run), time=run.last_active_at))
            self._insist_open()
            started = e.RunStarted(run_id, plain_text(channel) if channel else self._channel)
            self.journal.write(started, run_id, self._subagent)
            self.open_run = self._thread.run
            return run_id

    def end_run(
        self, error: BaseException | e.RunEnded | None = None, stop_cause: str | None = None
    ) -> None:
        """End the open run. Without `error`, it fails only if its last request did."""
        with self.lock:
            if error is not None and not self.open_run:
                self.start_run()
            if not self.open_run:
                return
            end = ending(error) if isinstance(error, BaseException) else error
            end = end or _natural_end(self.open_run)
            cause = plain_text(stop_cause) if stop_cause else end.stop_cause
            reason = end.error and self.journal.scrubbed(plain_text(end.error))
            metrics, files = end.metrics | self._metrics, end.files | self._files
            self.write(replace(end, error=reason, stop_cause=cause, metrics=metrics, files=files))
            self.open_run, self._metrics, self._files = None, {}, {}

    def metric(self, name: str, value: float) -> None:
        """A figure of this run, written at its end. One that is not finite becomes a problem."""
        with self.lock:
            if not self.open_run:
                self.start_run()
            if math.isfinite(value):
                self._metrics[plain_text(name)] = float(value)
            else:
                message = f"the metric {plain_text(name)} is {value}; left out"
                self.write(e.Problem("repaired", message))

    def file(self, name: object, content: str | bytes) -> None:
        """A text file that this run produced, written at its end."""
        text = content.decode(errors="replace") if isinstance(content, bytes) else content
        with self.lock:
            if not self.open_run:
                self.start_run()
            self._files[plain_text(name)] = plain_text(text)

    def capturing(self) -> AbstractContextManager[None]:
        """Capture to this recorder in a thread, which does not inherit its `with` block."""
        return setting(current, self)

    def close(self, error: BaseException | e.RunEnded | None = None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with self.lock:
            if self.closed:
                return
            try:
                if self.unfinished:
                    with ExitStack() as endings:
                        for finish in list(self.unfinished.values()):
                            endings.callback(finish, error is None)
                self.end_run(error)
            finally:
                self.closed, self.router = True, None

    def _leave_open(self, clean: bool) -> None:
        """A subagent's parent is closing."""
        self.close(None if clean or not self.open_run else interruption())

    def __enter__(self) -> Self:
        self._outer = current.get()
        current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if current.get() is self:
            current.set(self._outer)
        self.close(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _insist_open(self) -> None:
        if self.closed:
            raise RetoldError("this recorder is closed: record inside its `with` block")

    def _placed(self, said: e.Said) -> e.Said:
        """Open the run that the fold will put this message in."""
        if said.standing == "inherited" or said.origin not in ("person", "model"):
            return said
        if not (run := self.open_run):
            self.start_run()
        elif said.origin == "person" and not any(type(b) is ToolResult for b in said.content):
            answered = any(not attempt.aside for attempt in run.attempts)
            if (said.steering or (run.prompt and not answered)) and run.waiting:
                return replace(said, steering=True)
            if answered or run.prompt:
                self.start_run()
        return replace(said, steering=False) if said.steering else said

    def _is_new_work(self, event: e.Responded) -> bool:
        return not (event.aside or event.standing or event.id in self._thread.attempts)

    def _labelled(self, event: e.Returned) -> e.Returned:
        """A result says what it adds to the taint, so that no other line is needed to know."""
        calls = self._thread.calls.get(event.result.call)
        if not calls or event.result.trust or event.result.status == "denied":
            return event
        trust = calls[0].profile.taint
        if trust.inferred or trust == CLEAN:
            return event
        return replace(event, result=replace(event.result, trust=trust))

    def _unused_uuid(self, id: object) -> str:
        from uuid import UUID

        try:
            run_id = str(UUID(str(id)))
        except ValueError:
            raise RetoldError(f"a run's id must be a UUID, and {id!r} is not one") from None
        if any(run.id == run_id for run in self.session.runs):
            raise RetoldError(f"this session already has a run {run_id}: give each its own id")
        return run_id


def _natural_end(run: Run) -> e.RunEnded:
    if not (run.rolled_back or any(map(_error_of, run.attempts))):
        return _COMPLETED
    over = dataclasses.replace(run, over=True)
    if over.status != "failed":
        return _COMPLETED
    return e.RunEnded("failed", over.error, over.error_kind)
