"""The same workers on a Dask cluster. Tasks go out in batches, and their outcomes come back.

Dask runs a lost batch again elsewhere. Each batch retries and backs off by itself.
"""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile
from typing import Any

from retold.errors import RetoldError
from retold.evals.running.job import CaseOutcome, Engine, Job, Task
from retold.evals.running.packing import pack_job, unpack_job
from retold.evals.running.pool import run_tasks
from retold.evals.running.schedule import Limits

_BATCH_SECONDS, _LARGEST_BATCH = 2.0, 2000
_POLL_SECONDS = 0.02


@contextmanager
def cluster_engine(address: str, job: Job, limits: Limits) -> Iterator[Engine]:
    packed = pack_job(job, local=False)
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
        yield partial(_in_batches, client, packed, limits)


def _in_batches(
    client: Any, packed: bytes, limits: Limits, tasks: Iterable[Task]
) -> Generator[list[CaseOutcome], None, None]:
    """The outcomes as they come, and an empty list now and then while there are none."""
    slots = min(limits.concurrency, max(1, sum(client.nthreads().values())))
    size = least = limits.concurrency // slots
    # A batch cannot be stopped, so under a budget none holds more than can run at once.
    most = least if (budget := limits.budget) else _LARGEST_BATCH
    allowed = takewhile(lambda _: not (budget and budget.stop), tasks)
    running: dict[Any, tuple[float, int]] = {}
    while True:
        while len(running) < slots and (batch := list(islice(allowed, size))):
            # Bound beforehand, or Dask would search every item for tasks of its own.
            run = partial(_run_batch, packed, Limits(least, limits.retries), batch)
            running[client.submit(run, pure=False)] = time.monotonic(), len(batch)
        if not running:
            return
        time.sleep(_POLL_SECONDS)
        outcomes: list[CaseOutcome] = []
        for future in [future for future in running if future.done()]:
            began, count = running.pop(future)
            fitting = math.ceil(count * _BATCH_SECONDS / (time.monotonic() - began + 1e-3))
            size = max(least, min(fitting, 4 * count, most))
            try:
                outcomes += future.result()
            except Exception as error:
                yield outcomes
                raise RetoldError(f"on the cluster: {type(error).__name__}: {error}") from None
        yield outcomes


def _run_batch(packed: bytes, limits: Limits, tasks: list[Task]) -> list[CaseOutcome]:
    return [outcome for some in run_tasks(unpack_job(packed), limits, tasks) for outcome in some]
