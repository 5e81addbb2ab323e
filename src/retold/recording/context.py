"""The recorder of the `with` block that a thread or task is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

current: ContextVar[object] = ContextVar("retold_recorder", default=None)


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
