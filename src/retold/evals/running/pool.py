"""Runs a job's tasks in worker processes, and ends those that pass their time limit."""

import math
import selectors
import tempfile
import time
from collections.abc import Generator, Iterable
from itertools import count
from pathlib import Path

from retold.errors import RetoldError
from retold.evals.defining.command import exit_words
from retold.evals.running.job import CaseOutcome, Job, Task
from retold.evals.running.schedule import Limits, Schedule
from retold.evals.running.spool import spooled
from retold.evals.running.worker import Worker
from retold.parallel import cores
from retold.processes import kill_trees

_TICK = 0.05
_BATCH_SECONDS, _LARGEST_BATCH = 0.04, 256
_QUICK = 0.002
"""Cases that take less than this keep a core busy, so more workers than cores would not help."""


def run_tasks(
    job: Job, limits: Limits, tasks: Iterable[Task]
) -> Generator[list[CaseOutcome], None, None]:
    """The outcomes as they come, and an empty list now and then while there are none."""
    with tempfile.TemporaryDirectory(prefix="retold-", ignore_cleanup_errors=True) as scratch:
        pool = _Pool(job, Schedule(tasks, limits), Path(scratch))
        try:
            while pool.dispatch():
                yield pool.collect()
        finally:
            pool.close()


class _Pool:
    def __init__(self, job: Job, schedule: Schedule, scratch: Path) -> None:
        self.job, self.schedule = job, schedule
        self.spools = (scratch / f"{number}.spool" for number in count())
        self.workers: list[Worker] = []
        self.selector = selectors.DefaultSelector()
        self.pace = 0.0
        """About how many seconds a case takes; 0 until that is known."""
        self.timed = 0
        self.outcomes: list[CaseOutcome] = []

    def dispatch(self) -> bool:
        """Start what may be started. False when all is done."""
        now, schedule = time.monotonic(), self.schedule
        size = min(_LARGEST_BATCH, math.ceil(_BATCH_SECONDS / self.pace)) if self.pace else 1
        busy = sum(bool(worker.tasks) for worker in self.workers)
        for worker in self.workers:
            if worker.idle and busy < int(schedule.width) and (tasks := schedule.take(size, now)):
                worker.send(tasks)
                busy += 1
        if schedule.finished:
            return busy > 0
        free = len(self.workers) - busy
        if free < cores() and self._wants_worker(now) and not any(w.idle for w in self.workers):
            self.workers.append(worker := Worker(self.job, next(self.spools)))
            self.selector.register(worker.socket, selectors.EVENT_READ, worker)
        return True

    def collect(self) -> list[CaseOutcome]:
        self.outcomes = []
        if 0 < self.pace < _QUICK:
            # Waking for each case would cost more than the case did, but no worker should idle.
            left = min((len(worker.tasks) for worker in self.workers if worker.tasks), default=0)
            time.sleep(min(_QUICK, left * self.pace))
        for key, _ in self.selector.select(_TICK):
            if not self._read(key.data):
                self._bury(key.data, None)
        now = time.monotonic()
        for worker in [worker for worker in self.workers if worker.tasks]:
            if now - worker.since > self.job.timeout(task := worker.tasks[0]):
                if worker.scoring or spooled(worker.spool, task.case.number)[1] is None:
                    self._bury(worker, task)
                else:
                    worker.since, worker.scoring = now, True
        return self.outcomes

    def close(self) -> None:
        if self.workers:
            kill_trees(*(worker.pid for worker in self.workers))
        for worker in self.workers:
            worker.wait()
            worker.socket.close()
        self.selector.close()

    def _wants_worker(self, now: float) -> bool:
        if len(self.workers) >= int(self.schedule.width):
            return False
        # Among quick cases, a short stall is only a busy machine.
        patience = min(1.0, _TICK + self.timed * _QUICK)
        stuck = any(worker.tasks and now - worker.since > patience for worker in self.workers)
        return len(self.workers) < cores() or stuck or self.pace > _QUICK

    def _read(self, worker: Worker) -> bool:
        began, warm = worker.since, worker.answered
        if (answers := worker.receive()) is None:
            return False
        # A worker's first case pays for imports, and says little about the others.
        if answers and warm:
            took, recent = worker.since - began, min(self.timed, _LARGEST_BATCH)
            self.pace = max(1e-5, (self.pace * recent + took) / (recent + len(answers)))
            self.timed += len(answers)
        self.outcomes += [self.schedule.settle(*answer, worker.since) for answer in answers]
        if worker.idle and worker.tasks:
            self.schedule.give_back(worker.tasks)
            worker.tasks.clear()
        return True

    def _bury(self, worker: Worker, overdue: Task | None) -> None:
        """Blame the case that it was running, and put the rest of its batch back."""
        self.workers.remove(worker)
        self.selector.unregister(worker.socket)
        kill_trees(worker.pid)
        status = worker.wait()
        with worker.socket:
            while self._read(worker):
                pass
        if not worker.started:
            raise RetoldError(f"a worker could not start ({exit_words(status)}); see above")
        # An overdue case may have finished after all, just before the kill.
        if worker.tasks and (overdue is None or overdue is worker.tasks[0]):
            task = worker.tasks.popleft()
            cause = (
                f"passed the time limit of {self.job.timeout(task):g} s"
                if overdue
                else f"crashed the process ({exit_words(status)})"
            )
            outcome = self.job.killed(task, *spooled(worker.spool, task.case.number), cause)
            self.outcomes.append(self.schedule.settle(task, outcome, time.monotonic()))
        self.schedule.give_back(worker.tasks)
