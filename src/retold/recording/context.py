"""The recorder of the `with` block that a thread or task is in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

current: ContextVar[object] = ContextVar("retold_recorder", default=None)
ungraded: ContextVar[object] = ContextVar("retold_ungraded", default=None)
"""One for the requests that are kept for playback, but are no part of what is graded."""
if hasattr(os, "register_at_fork"):
    # As in a thread, requests in a forked worker are in no block until it enters one.
    os.register_at_fork(after_in_child=lambda: current.set(None))


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    # A generator may be closed in another context than it began in, where a token is void.
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        if variable.get() is value:
            variable.set(outer)
