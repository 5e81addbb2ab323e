"""What a format is. One that is built in and one from another package are the same value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from retold.formats.source import Source
from retold.model.events import Event
from retold.model.tools import Kind
from retold.model.value import Json


def _no_files(path: Path | None = None) -> list[Path]:
    return []


class Format(NamedTuple):
    """A reader of another program's files. It needs a name, `events` and one kind of mark."""

    name: str
    events: Callable[[Source], Iterable[Event]]
    """All the events of the source's session, a header first."""

    claims_line: Callable[[Json], bool] | None = None
    """Whether an object on a line of its own is one of its records."""
    claims_document: Callable[[Any], bool] | None = None
    """Whether a JSON value that is the whole file is in the format."""
    claims_tables: Callable[[set[str]], bool] | None = None
    """Whether an SQLite database with tables of these names is."""

    sessions: Callable[[Source], Mapping[str, object]] | None = None
    """Where one file holds many: each one's id, and a value whose `repr` changes when it does."""
    agent: bool = False
    """A program adds to it while it works, so a run that stays unfinished was interrupted."""
    tools: Mapping[str, Kind] = MappingProxyType({})
    """The kinds of its own tools, which its calls are given."""

    folders: Callable[[], Iterable[Path]] = _no_files
    """Where its program keeps sessions. Not a folder above that, with settings and credentials."""
    names: tuple[str, ...] = ()
    """Glob patterns for its files' names. Any `.json`, `.jsonl` or `.har` is offered without."""
    ignores: tuple[str, ...] = ()
    """Patterns for its files and folders that are no sessions. `a/b` is a `b` anywhere in `a`."""

    parts: Callable[[Path], list[Path]] = _no_files
    """The other logs that are read with this one, such as its subagents'.

    Like the next two, it is asked about any file, so it should go by name and place first.
    """
    owner: Callable[[Path], str | None] = lambda path: None
    """For one of those parts, how the name of its session's file ends: `""` if that is unknown."""
    attachments: Callable[[Path], list[Path]] = _no_files
    """A session's files that are no logs, such as long tool outputs."""
    borrowed: Callable[[Path], Mapping[Path, object]] = lambda path: {}
    """What it takes from each file that other sessions share, as a title from a list of titles.

    Name such a file even if it is not there yet. When it changes, the index asks again, and reads
    only those sessions anew whose value has another `repr`.
    """


class Resumable(ABC):
    """What `Format.events` may return, so that a file that grows is not decoded again."""

    can_go_on = True
    """False once it has to be replaced by a new reader."""

    @abstractmethod
    def __iter__(self) -> Iterator[Event]:
        """All the events so far, having taken in `source.appended(...)`."""
