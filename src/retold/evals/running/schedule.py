"""Which case may start now: retries, backing off, and the limit on cost. It does no I/O."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from retold.evals.reading.results import Result
from retold.evals.running.job import CaseOutcome, Task
from retold.model.value import Value

_ERRORS_EXCUSED = 4
"""A subject may fail before its first request, but one that always fails may be spending."""


class Budget:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._spent = 0.0
        self._unknown: str | None = None
        self._priced: set[str] = set()
        self._silent: dict[str, str] = {}
        """For each variant with no priced case so far, one that showed nothing at all."""
        self._errors = Counter[str]()

    @property
    def stop(self) -> str | None:
        """Why no other case may start, if none may."""
        if self._spent >= self.limit:
            return f"stopped at --max-cost {self.limit:g}"
        unknown = self._unknown or next(iter(self._silent.values()), None)
        return unknown and f"stopped, as --max-cost cannot be held to: {unknown}"

    def add(self, result: Result) -> None:
        self._spent += result.cost_usd
        variant, judges = result.case.variant.label, result.judge_spend
        silent = f"{result.case.key} reported no usage"
        if unpriced := (*result.spend.unpriced, *judges.unpriced):
            self._unknown = f"no price is known for {', '.join(dict.fromkeys(unpriced))}"
        elif judges.lower_bound and judges.cost_usd is None:
            self._unknown = f"the judge of {silent}"
        elif result.spend.cost_usd is not None:
            self._priced.add(variant)
            self._silent.pop(variant, None)
        elif result.error is not None:
            self._errors[variant] += result.error_kind == "subject"
            if self._errors[variant] > _ERRORS_EXCUSED and variant not in self._priced:
                self._silent.setdefault(variant, silent)
        elif result.spend.lower_bound:
            self._unknown = silent
        elif variant not in self._priced:
            # Beside cases that show their requests, one that shows none made none.
            self._silent.setdefault(variant, silent)


FIRST_WAIT, LONGEST_WAIT = 0.5, 16.0
LONGEST_RETRY_AFTER = 600.0
"""A provider that asks for more than this has an outage, and is not waited for."""
_GIVE_UP_AFTER = 8
"""When this many of a model's cases in a row have used up their retries, its others get none."""


class Limits(Value, frozen=True):
    concurrency: int = 8
    retries: int = 4
    budget: Budget | None = None
    """Whoever takes the outcomes adds them to it."""


class Schedule:
    def __init__(self, tasks: Iterable[Task], limits: Limits) -> None:
        self.limits = limits
        self.width: float = limits.concurrency
        """How many may run at once. A rate limit halves it, and each success restores a little."""
        self._fresh: Iterator[Task] = iter(tasks)
        self._ready = deque(islice(self._fresh, 1))
        self._waiting: list[tuple[float, int, Task]] = []
        self._paused_until = 0.0
        self._hopeless: Counter[str | None] = Counter()

    @property
    def finished(self) -> bool:
        """Nothing more will start, unless a case that is running has to be retried."""
        budget = self.limits.budget
        return not (self._ready or self._waiting) or bool(budget and budget.stop)

    def take(self, count: int, now: float) -> list[Task]:
        if self.finished or now < self._paused_until:
            return []
        if self._waiting and self._waiting[0][0] <= now:
            return [heapq.heappop(self._waiting)[2]]
        # In an outage every case would be started, only to join the wait.
        if len(self._waiting) >= 4 * self.limits.concurrency:
            return []
        if self.limits.budget or self.width < self.limits.concurrency:
            count = 1
        # One is always kept back, to know whether there are more.
        self._ready.extend(islice(self._fresh, max(0, count + 1 - len(self._ready))))
        return [self._ready.popleft() for _ in range(min(count, len(self._ready)))]

    def give_back(self, tasks: Iterable[Task]) -> None:
        """Those that were taken and not started."""
        self._ready.extendleft(reversed(list(tasks)))

    def settle(self, task: Task, outcome: CaseOutcome, now: float) -> CaseOutcome:
        """Take note of how an attempt went. The outcome keeps its `retry` only if it gets one."""
        model, retry = task.case.variant.model, outcome.retry
        if retry is None:
            self.width = min(self.limits.concurrency, self.width + 1 / self.width)
            self._hopeless.pop(model, None)
            return outcome
        retry_after = retry.after or 0.0
        again = (
            task.attempt < self.limits.retries
            and self._hopeless[model] < _GIVE_UP_AFTER
            and retry_after <= LONGEST_RETRY_AFTER
        )
        wait = min(LONGEST_WAIT, FIRST_WAIT * 2 ** min(task.attempt, 10)) if again else 0.0
        wait = max(wait, retry_after if retry_after <= LONGEST_RETRY_AFTER else 0.0)
        if retry.throttled or retry_after:
            if now >= self._paused_until:
                self.width = max(1, self.width / 2)
            self._paused_until = max(self._paused_until, now + wait)
        if not again:
            self._hopeless[model] += 1
            return replace(outcome, retry=None)
        entry = now + wait, task.case.number, replace(task, attempt=task.attempt + 1)
        heapq.heappush(self._waiting, entry)
        return outcome
