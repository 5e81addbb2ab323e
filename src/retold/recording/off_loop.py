"""Waiting for files without holding up an event loop.

The loop's own threads are few and are the host app's: its slow tools may well take them all.
"""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_THREADS = 16


def off_loop(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_pool(os.getpid()), work)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "retold")
