"""The path of every recorded event: placed in a run, stamped, given to the sink, then folded.

This is the inside of a `Recorder`. Capture, replay and evals get it from `journal_of`.
"""

import dataclasses
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from operator import attrgetter
from time import monotonic, time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import ToolResult
from retold.model.config import Config
from retold.model.history import Request
from retold.model.secrets import MASK
from retold.model.tools import CLEAN
from retold.recording.faults import ending, interruption
from retold.recording.plain import plain_text
from retold.session.fold import Fold, Folding
from retold.session.session import Run, Session

if TYPE_CHECKING:
    from retold.providers.failures import Failure

Sink = Callable[[e.Event], object]
"""Takes each stamped event, one call at a time. If it raises, the event was not recorded."""

_COMPLETED = e.RunEnded("completed")
_error_of = attrgetter("error")


class OpenLog:
    """What a session's journal shares with its subagents' journals."""

    __slots__ = ("_epoch", "commit", "fold", "lock", "secrets", "seq", "sink", "writing")

    def __init__(self, sink: Sink | None, fold: Fold | None = None, seq: int = 0) -> None:
        self.sink = sink or (lambda event: None)
        self.commit: Callable[[], object] = lambda: None
        """Waits until the sink has kept all, before a model is asked or a tool runs."""
        self.fold = fold or Fold()
        self.seq = seq
        self.lock = threading.RLock()
        self.writing = False
        self.secrets: set[str] = set()
        """The credentials of the requests so far, which an error may well quote."""
        self._epoch = time() - monotonic()

    def write(self, event: e.Event, run: str | None, subagent: str | None) -> None:
        """The caller holds the lock."""
        if type(event) is e.RunStarted and subagent is None:
            # The wall clock can step, so it is read once a run. Within one, times are monotonic.
            self._epoch = time() - monotonic()
        seq, now = (
            self.seq + 1,
            event.time or datetime.fromtimestamp(self._epoch + monotonic(), UTC),
        )
        event = replace(event, seq=seq, time=now, run=run, subagent=subagent)
        self.writing = True
        try:
            try:
                self.sink(event)
            except KeyboardInterrupt:
                # Nobody knows if it was written. Twice is harmless: a reader skips the second.
                self.sink(event)
                self.seq = seq
                self.fold.feed(event)
                raise
            self.seq = seq
            self.fold.feed(event)
        finally:
            self.writing = False

    def scrubbed(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text


class Journal:
    """Writes one session or one subagent, each event inside a run. Any thread may call it."""

    def __init__(self, log: OpenLog, meta: e.Meta, channel: str = "default") -> None:
        self.log = log
        self.lock = log.lock
        self.closed = False
        self.unfinished: dict[object, Callable[[bool], None]] = {}
        """How to end each open stream or subagent, given whether this journal closes cleanly."""
        self.capture: object = None
        """What capture keeps between this session's requests."""
        self.last_failure: Failure | None = None
        """How the latest captured request failed, if it did."""
        self.open_run: Run | None = None
        self.by_hand: set[str] = set()
        """The prompts and requests that were not captured."""
        self.metrics: dict[str, float] = {}
        self.files: dict[str, str] = {}
        self.subagent_id = meta.id if meta.parent and log.seq else None
        self._channel = plain_text(channel)
        self._ids = 0
        # A log that has begun is resumed, unless this is a subagent in it.
        if meta.parent or not log.seq:
            log.write(e.header(meta), None, self.subagent_id)
        self.lagging = log.fold.folding(self.subagent_id)
        """As `folding`, at no cost, but it may lack the text of the latest deltas."""
        self._inherited_run = self.lagging.run
        """The last run of the log that was resumed, which no new subagent belongs to."""

    @property
    def folding(self) -> Folding:
        """The fold's state, for looking things up by id."""
        with self.lock:
            return self.log.fold.folding(self.subagent_id)

    @property
    def session(self) -> Session:
        return self.folding.session

    def last_request(self) -> Request | None:
        """The open run's latest that is no aside."""
        for request in reversed(self.open_run.attempts) if self.open_run else ():
            if not request.aside:
                return request
        return None

    def new_id(self) -> str:
        """An id for a message, a request or a call. The caller holds the lock."""
        self._ids += 1
        while (id := f"m{self._ids}") in self.lagging.messages or id in self.lagging.attempts:
            self._ids += 1
        return id

    def own_id(self) -> str:
        """As `new_id`, for what is recorded by hand."""
        self.by_hand.add(id := self.new_id())
        return id

    def add(self, event: e.Event) -> None:
        """Record an event, in the run that the fold will put it in."""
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
        self.log.write(event, self.open_run.id if self.open_run else None, self.subagent_id)

    def start_run(self, id: object = None, channel: str | None = None) -> str:
        with self.lock:
            run_id = new_uuid() if id is None else self._unused_uuid(id)
            if run := self.open_run:
                # The time that the person took to reply is no part of the run.
                self.end_run(replace(_natural_end(run), time=run.last_active_at))
            self._insist_open()
            started = e.RunStarted(run_id, plain_text(channel) if channel else self._channel)
            self.log.write(started, run_id, self.subagent_id)
            self.open_run = self.lagging.run
            return run_id

    def end_run(
        self, error: BaseException | e.RunEnded | None = None, stop_cause: str | None = None
    ) -> None:
        with self.lock:
            if error is not None and not self.open_run:
                self.start_run()
            if not self.open_run:
                return
            end = ending(error) if isinstance(error, BaseException) else error
            end = end or _natural_end(self.open_run)
            cause = plain_text(stop_cause) if stop_cause else end.stop_cause
            reason = end.error and self.log.scrubbed(plain_text(end.error))
            metrics, files = end.metrics | self.metrics, end.files | self.files
            self.write(replace(end, error=reason, stop_cause=cause, metrics=metrics, files=files))
            self.open_run, self.metrics, self.files = None, {}, {}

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
                self.closed, self.capture = True, None

    def _leave_open(self, clean: bool) -> None:
        """A subagent's parent is closing."""
        self.close(None if clean or not self.open_run else interruption())

    def subagent(self, name: str | None = None, call: str | None = None) -> "Journal":
        """It starts with this session's declared tools, and is closed with it at the latest."""
        with self.lock:
            self._insist_open()
            if self.lagging.run is self._inherited_run:
                self.start_run()
            meta = new_meta(name, parent=e.Parent(self.lagging.session.meta.id, call))
            child = Journal(self.log, meta, self._channel)
            specs = self.lagging.config.tool_specs if self.lagging.config else ()
            if declared := [spec for spec in specs if spec.kind or spec.capabilities or spec.emit]:
                child.add(e.Configured(Config(tool_specs=tuple(declared))))
            self.unfinished[child] = child._leave_open
            return child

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
            answered = any(not request.aside for request in run.attempts)
            if (said.steering or (run.prompt and not answered)) and run.waiting:
                return replace(said, steering=True)
            if answered or run.prompt:
                self.start_run()
        return replace(said, steering=False) if said.steering else said

    def _is_new_work(self, event: e.Responded) -> bool:
        return not (event.aside or event.standing or event.id in self.lagging.attempts)

    def _labelled(self, event: e.Returned) -> e.Returned:
        """A result says what it adds to the taint, so that no other line is needed to know."""
        calls = self.lagging.calls.get(event.result.call)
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


def new_meta(
    title: str | None = None, id: str | None = None, parent: e.Parent | None = None
) -> e.Meta:
    """Of a session that begins now."""
    id = new_uuid() if id is None else id
    return e.Meta(id, title=title, created_at=datetime.now(UTC), parent=parent)


def new_uuid() -> str:
    """A version 4 UUID, in a third of the time that the `uuid` module takes."""
    h = os.urandom(16).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"
