"""Results go to stdout; progress and problems go to stderr."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from retold.reports.document import Document

T = TypeVar("T")

FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3
_PROBLEMS_SHOWN = 10


def warn(message: object) -> None:
    from retold.reports.words import inert

    print(inert(str(message)).replace("\n", " "), file=sys.stderr)


def warn_of(problems: Sequence[object]) -> None:
    for problem in problems[:_PROBLEMS_SHOWN]:
        warn(problem)
    if len(problems) > _PROBLEMS_SHOWN:
        warn(f"… and {len(problems) - _PROBLEMS_SHOWN:,} more")


@contextmanager
def exiting(status: int) -> Iterator[None]:
    """Print a verdict, then exit with its status, even if the reader has left as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        drop_stdout()
    raise SystemExit(status)


def drop_stdout() -> None:
    """The reader has seen enough. Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_document(document: "Document") -> None:
    from shutil import get_terminal_size

    from retold.reports import draw

    width = get_terminal_size().columns if sys.stdout.isatty() else None
    print(draw(document, "text", width), end="", flush=True)


def print_json(document: object) -> None:
    import msgspec

    print_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def print_bytes(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)


def progress(items: Iterable[T], total: int, doing: str) -> Iterator[T]:
    """Pass the items through, with a bar if a person is watching and there is enough to watch."""
    if total < 2 or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(items, doing, total, console=Console(stderr=True), transient=True)
