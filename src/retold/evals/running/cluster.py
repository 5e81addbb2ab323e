"""The same workers on a Dask cluster. Tasks go out in batches, and their outcomes come back.

Dask runs a lost batch again elsewhere. Each batch retries and backs off by itself.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile
from typing import Any, TypeVar

from retold.errors import RetoldError
from retold.evals.running.job import CaseOutcome, Engine, Job, Task
from retold.evals.running.packing import pack_job, unpack_job
from retold.evals.running.pool import run_tasks
from retold.evals.running.schedule import Limits

T = TypeVar("T")
R = TypeVar("R")

_BATCH_SECONDS, _LARGEST_BATCH = 2.0, 2000
_POLL_SECONDS = 0.02


@contextmanager
def connected(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise RetoldError("--cluster needs Dask: pip install 'retold[cluster]'") from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RetoldError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError:
            raise RetoldError(f"the cluster at {address} has no workers") from None
        yield client


def in_batches(
    client: Any,
    function: Callable[[list[T]], list[R]],
    items: Iterable[T],
    slots: int,
    sizes: tuple[int, int] = (1, _LARGEST_BATCH),
) -> Generator[list[R], None, None]:
    """The results of at most `slots` batches at a time, and an empty list while there are none."""
    least, most = sizes
    items, size = iter(items), least
    running: dict[Any, tuple[float, int]] = {}
    while True:
        while len(running) < slots and (batch := list(islice(items, size))):
            # Bound beforehand, or Dask would search every item for tasks of its own.
            future = client.submit(partial(function, batch), pure=False)
            running[future] = time.monotonic(), len(batch)
        if not running:
            return
        time.sleep(_POLL_SECONDS)
        results: list[R] = []
        for future in [future for future in running if future.done()]:
            began, count = running.pop(future)
            fitting = math.ceil(count * _BATCH_SECONDS / (time.monotonic() - began + 1e-3))
            size = max(least, min(fitting, 4 * count, most))
            try:
                results += future.result()
            except Exception as error:
                yield results
                raise RetoldError(f"on the cluster: {type(error).__name__}: {error}") from None
        yield results


@contextmanager
def cluster_engine(address: str, job: Job, limits: Limits) -> Iterator[Engine]:
    packed = pack_job(job, local=False)
    with connected(address) as client:
        slots = min(limits.concurrency, threads_of(client))
        each = limits.concurrency // slots
        run_batch = partial(_run_batch, packed, Limits(each, limits.retries))
        # A batch cannot be stopped, so under a budget none holds more than can run at once.
        sizes = each, each if (budget := limits.budget) else _LARGEST_BATCH

        def run(tasks: Iterable[Task]) -> Generator[list[CaseOutcome], None, None]:
            allowed = takewhile(lambda _: not (budget and budget.stop), tasks)
            return in_batches(client, run_batch, allowed, slots, sizes)

        yield run


def threads_of(client: Any) -> int:
    return max(1, int(sum(client.nthreads().values())))


def _run_batch(packed: bytes, limits: Limits, tasks: list[Task]) -> list[CaseOutcome]:
    return [outcome for some in run_tasks(unpack_job(packed), limits, tasks) for outcome in some]
