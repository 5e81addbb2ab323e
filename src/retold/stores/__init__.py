"""Where retold's own logs live. A new kind of store is a module with these protocols.

Their methods may block, but for `Log.changed` and `Writer.write`. A store keeps lines, and what
they mean is for the follower to say.
"""

import os
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from retold.errors import RetoldError

if TYPE_CHECKING:
    from asyncio import Future
    from concurrent.futures import Executor

    from retold.model.events import Event

T = TypeVar("T")

_THREADS = 16


class Busy(RetoldError):
    """Another recorder has this log open."""


class Unwritable(RetoldError):
    """An event could not be written. The log is as it was before that event."""


class BadName(RetoldError):
    """The store can have no log of this name."""


class Lines(NamedTuple):
    """What a log has after a cursor."""

    whole: list[bytes]
    cursor: Any
    """Where to read on from. It equals the last one unless the log has changed."""
    live: bool
    """False only if there is no log yet, or nobody is writing and these are all its lines."""
    unfinished: bytes = b""
    """A last line that lacks its newline. It comes again in the next reading."""
    replaced: bool = False
    """What the cursor was in is gone, so there are no lines: read from the start."""


class Writer(Protocol):
    """The one writer of a log. It raises `Unwritable` rather than lose an event silently."""

    def write(self, event: "Event") -> None: ...

    def commit(self) -> None:
        """Wait until what is written would outlive the process, before a model or a tool acts."""

    def close(self) -> None:
        """Wait until what is written would outlive the machine, and let another write."""


class Log(Protocol):
    """One log, which need not exist yet. It is a value, and its `str` holds no password."""

    @property
    def path(self) -> Path | None:
        """Its file, if it has one. That may turn out to be in any format."""

    def read(self, cursor: Any = None) -> Lines:
        """The lines after a cursor that it gave, or else all."""

    def changed(self, cursor: Any) -> bool:
        """Whether to read again. An event loop asks this often, so it never waits for a server."""

    def append(self) -> Writer:
        """Become its one writer, or raise `Busy`. A dead writer holds nothing."""

    def delete(self) -> None:
        """Erase it and all that the store keeps about it, or raise `Busy`."""


class Store(Protocol):
    """Logs by name, as `retold.open_store` gives them."""

    def list(self) -> dict[str, Hashable]:
        """The logs' names, the latest written first, each with a value that changes with it."""

    def log(self, name: str) -> Log:
        """The log of this name. It raises `BadName` if there can be none."""

    def secret(self) -> bytes:
        """Random bytes to sign with, the same in every process that opens the store."""


def off_loop(work: Callable[[], T]) -> "Future[T]":
    """Wait for a store without holding up an event loop.

    The loop's own threads are few and are the host app's: its slow tools may well take them all.
    """
    import asyncio

    return asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)


@cache
def _threads(process: int) -> "Executor":
    """A forked child has none of its parent's."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS, "retold")
