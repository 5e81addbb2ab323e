"""Reading a session from a file in any format, and all that is needed to write a format."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.listing import (
    agent_folders,
    attachments_of,
    exists,
    file_of,
    find,
    owners,
    parts_of,
    sessions_in,
    stamp_of,
)
from retold.formats.protocol import Format, Resumable
from retold.formats.registry import consult, formats, plug_in_versions, recognise
from retold.formats.source import LineDecoder, Source, Stamp, printable_path
from retold.model.blocks import ToolCall
from retold.model.events import Event, Problem, Responded, RunEnded, Said
from retold.model.tools import Kind
from retold.session.session import Session

__all__ = [
    "Bookmark",
    "Format",
    "LineDecoder",
    "Resumable",
    "Source",
    "Stamp",
    "agent_folders",
    "attachments_of",
    "exists",
    "file_of",
    "find",
    "formats",
    "owners",
    "parts_of",
    "plug_in_versions",
    "read",
    "recognise",
    "sessions_in",
    "stamp_of",
]


def read(path: str | os.PathLike[str]) -> Session:
    """The session in a file of any supported format, with its subagents.

    Where a file holds several, one is named as `state.db/<id>`.
    """
    return _session(*_opened(Path(path).expanduser()))


class Bookmark:
    """Reads a session on from where it was left. What it has given adds up to one `read`.

    Only a half-written last line is passed over in silence: it is given once it is whole.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._given: list[Event] | None = None
        self._reading: tuple[Source, Format, Resumable] | None = None
        self._others: list[tuple[Path, Stamp | None]] = []

    def read(self) -> tuple[list[Event], bool]:
        """The events since last time, and whether they replace all those that came before."""
        given, self._given = self._given, None
        events = self._given = [
            one for one in self._events() if type(one) is not Problem or one.kind != "unfinished"
        ]
        if given is not None and events[: len(given)] == given:
            return events[len(given) :], False
        return list(events), True

    def _events(self) -> list[Event]:
        files = (*parts_of(self._path), *attachments_of(self._path))
        others, self._others = self._others, [(file, stamp_of(file)) for file in files]
        # Put back only at the end, so that after an error the file is read from its start.
        last, self._reading = self._reading, None
        if last and others == self._others and last[2].can_go_on and last[0].has_only_grown():
            source, format, _ = last
            reader, events = _events(source, format, last[2])
        else:
            source, format = _opened(self._path)
            reader, events = _events(source, format)
        if isinstance(reader, Resumable):
            self._reading = source, format, reader
        return _folded(source, format, events).events if _is_left(source, format) else events


def _opened(path: Path) -> tuple[Source, Format]:
    format = recognise(source := Source(file := file_of(path)))
    if (sessions := sessions_in(file) if format.sessions else None) is None:
        if file != path:
            raise Unreadable(f"{printable_path(path)}: no such file or folder")
        return source, format
    if file == path and len(sessions) == 1:
        (path,) = sessions
    if path in sessions:
        return Source(file, unquote(path.name)), format
    if not sessions:
        raise Unreadable(f"{source.name}: it holds no sessions")
    what = f"{len(sessions):,} sessions" if file == path else f"no session {path.name}"
    some = ", ".join(one.name for one in islice(sessions, 5))
    raise Unreadable(
        f"{source.name} holds {what}. Name one as {Path(source.name, '<id>')}, where <id> is one "
        f"of {some}{', ...' if len(sessions) > 5 else ''}. `retold ls {source.name}` lists them."
    )


def _events(
    source: Source, format: Format, resumed: Resumable | None = None
) -> tuple[Iterable[Event], list[Event]]:
    """The format's reader, and all that it gives."""

    def work() -> tuple[Iterable[Event], list[Event]]:
        reader = resumed or format.events(source)
        return reader, list(_with_kinds(reader, format.tools) if format.tools else reader)

    return consult(source, format, work)


def _with_kinds(events: Iterable[Event], tools: Mapping[str, Kind]) -> Iterator[Event]:
    for event in events:
        if type(event) is Responded or type(event) is Said:
            for at, block in enumerate(event.content):
                if type(block) is ToolCall and block.name in tools and not block.kind:
                    event.content[at] = replace(block, kind=tools[block.name])
        yield event


def _session(source: Source, format: Format) -> Session:
    _, events = _events(source, format)
    session = consult(source, format, lambda: _folded(source, format, events))
    session.path, session.format = source.session_path, format.name
    return session


def _is_left(source: Source, format: Format) -> bool:
    return format.agent and not source.live


def _folded(source: Source, format: Format, events: list[Event]) -> Session:
    """With an end for each run that a program left unfinished."""
    from retold.session.fold import Fold

    fold = Fold()
    for event in events:
        fold.feed(event)
    session = fold.session
    error = "the run was interrupted: its log was left unfinished"
    for part in list(session.tree()) if _is_left(source, format) else ():
        if isinstance(part, Session) and part.runs and part.runs[-1].status == "pending":
            subagent = None if part is session else part.meta.id
            fold.feed(RunEnded("interrupted", error, subagent=subagent))
    return session
