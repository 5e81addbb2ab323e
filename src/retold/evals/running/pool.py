"""Runs a job's tasks in worker processes, and ends those that pass their time limit.

A worker is sent a batch and runs its cases one at a time, so that killing it ends exactly one. It
answers each with an outcome, and sends an empty message when it is idle; whatever is then left of
the batch was not started.
"""

import math
import tempfile
import time
from collections.abc import Generator, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from retold.evals.running.inputs import watching
from retold.evals.running.job import CaseOutcome, Job, Task
from retold.evals.running.schedule import Limits, Schedule
from retold.evals.running.spool import Spool, spooled
from retold.parallel import ParentProcess, Pool, Worker, can_fork, could_not_start
from retold.processes import cores, exit_words, reap_orphans

_TICK = 0.05
_BATCH_SECONDS, _LARGEST_BATCH = 0.04, 256
_LONGEST_BATCH = 0.1
"""Seconds. Cases that turn out slow go back, to be shared among the workers."""
_QUICK = 0.002
"""Cases that take less than this keep a core busy, so more workers than cores would not help."""

_encode = msgspec.msgpack.Encoder().encode
_decode_outcome = msgspec.msgpack.Decoder(CaseOutcome).decode
_decode_batch = msgspec.msgpack.Decoder(list[Task]).decode


def run_tasks(
    job: Job, limits: Limits, tasks: Iterable[Task]
) -> Generator[list[CaseOutcome], None, None]:
    """The outcomes as they come, and an empty list now and then while there are none."""
    if fork := can_fork():
        given: Job | bytes = job
    else:
        from retold.evals.running.packing import pack_job

        given = pack_job(job, local=True)
    with (
        tempfile.TemporaryDirectory(prefix="retold-", ignore_cleanup_errors=True) as scratch,
        Pool(fork, Path(scratch)) as pool,
    ):
        dispatcher = _Dispatcher(pool, job, given, Schedule(tasks, limits), Path(scratch))
        while dispatcher.dispatch():
            yield dispatcher.collect()


def _serve(job: Job | bytes, path: Path, parent: ParentProcess) -> None:
    if isinstance(job, bytes):
        from retold.evals.running.packing import unpack_job

        job = unpack_job(job)
    spool = Spool(path)
    with watching(job.root, path.parent) if job.resumable else nullcontext() as watch:
        while True:
            reap_orphans()
            parent.send(b"")
            batch = _decode_batch(parent.receive())
            end = time.monotonic() + _LONGEST_BATCH
            for task in batch:
                outcome = job.run(task, spool)
                if watch and (uses := watch.take()):
                    outcome = replace(outcome, uses=uses)
                parent.send(_encode(outcome))
                if outcome.retry or time.monotonic() > end:
                    break


@dataclass
class _WorkerState:
    spool: Path
    tasks: dict[int, Task] = field(default_factory=dict)
    """What it has been sent and not answered, by the number of the case."""
    since: float = field(default_factory=time.monotonic)
    """When it began the task that it is running."""
    started: bool = False
    answered: bool = False
    idle: bool = False
    scoring: bool = False

    @property
    def running(self) -> Task | None:
        return next(iter(self.tasks.values()), None)


class _Dispatcher:
    def __init__(
        self, pool: Pool, job: Job, given: Job | bytes, schedule: Schedule, scratch: Path
    ) -> None:
        self.pool, self.job, self.given, self.schedule = pool, job, given, schedule
        self.spools = (scratch / f"{number}.spool" for number in count())
        self.states: dict[Worker, _WorkerState] = {}
        self.pace = 0.0
        """About how many seconds a case takes; 0 until that is known."""
        self.timed = 0
        self.outcomes: list[CaseOutcome] = []

    def dispatch(self) -> bool:
        """Start what may be started. False when all is done."""
        now, schedule, states = time.monotonic(), self.schedule, self.states.values()
        size = min(_LARGEST_BATCH, math.ceil(_BATCH_SECONDS / self.pace)) if self.pace else 1
        busy = sum(bool(state.tasks) for state in states)
        for worker, state in self.states.items():
            if state.idle and busy < int(schedule.width) and (tasks := schedule.take(size, now)):
                state.tasks = {task.case.number: task for task in tasks}
                state.since, state.idle = time.monotonic(), False
                worker.send(_encode(tasks))
                busy += 1
        if schedule.finished:
            return busy > 0
        free = len(states) - busy
        if free < cores() and self._wants_worker(now) and not any(state.idle for state in states):
            state = _WorkerState(next(self.spools))
            self.states[self.pool.start(partial(_serve, self.given, state.spool))] = state
        return True

    def collect(self) -> list[CaseOutcome]:
        self.outcomes = []
        if 0 < self.pace < _QUICK:
            # Waking for each case would cost more than the case did, but no worker should idle.
            left = min((len(s.tasks) for s in self.states.values() if s.tasks), default=0)
            time.sleep(min(_QUICK, left * self.pace))
        for worker, messages in self.pool.receive(_TICK):
            if messages is None:
                self._end(worker, None)
            else:
                self._read(self.states[worker], messages)
        now = time.monotonic()
        for worker, state in list(self.states.items()):
            if (task := state.running) and now - state.since > self.job.timeout(task):
                if state.scoring or spooled(state.spool, task.case.number)[1] is None:
                    self._end(worker, task)
                else:
                    state.since, state.scoring = now, True
        return self.outcomes

    def _wants_worker(self, now: float) -> bool:
        if len(self.states) >= int(self.schedule.width):
            return False
        # Among quick cases, a short stall is only a busy machine.
        patience = min(1.0, _TICK + self.timed * _QUICK)
        stuck = any(state.tasks and now - state.since > patience for state in self.states.values())
        return len(self.states) < cores() or stuck or self.pace > _QUICK

    def _read(self, state: _WorkerState, messages: list[bytes]) -> None:
        if not messages:
            return
        now, outcomes = time.monotonic(), [_decode_outcome(one) for one in messages if one]
        # A worker's first case pays for imports, and says little about the others.
        if outcomes and state.answered:
            took, recent = now - state.since, min(self.timed, _LARGEST_BATCH)
            self.pace = max(1e-5, (self.pace * recent + took) / (recent + len(outcomes)))
            self.timed += len(outcomes)
        for outcome in outcomes:
            task, state.answered = state.tasks.pop(outcome.number), True
            self.outcomes.append(self.schedule.settle(task, outcome, now))
        state.since, state.scoring = now, False
        if not messages[-1]:
            state.started = state.idle = True
            self.schedule.give_back(state.tasks.values())
            state.tasks = {}

    def _end(self, worker: Worker, overdue: Task | None) -> None:
        """Blame the case that it was running, and put the rest of its batch back."""
        state = self.states.pop(worker)
        status, messages = self.pool.end(worker)
        self._read(state, messages)
        if not state.started:
            raise could_not_start(status)
        # An overdue case may have finished after all, just before the kill.
        if (task := state.running) and (overdue is None or overdue is task):
            del state.tasks[task.case.number]
            cause = (
                f"passed the time limit of {self.job.timeout(task):g} s"
                if overdue
                else f"crashed the process ({exit_words(status)})"
            )
            outcome = self.job.killed(task, *spooled(state.spool, task.case.number), cause)
            self.outcomes.append(self.schedule.settle(task, outcome, time.monotonic()))
        self.schedule.give_back(state.tasks.values())
