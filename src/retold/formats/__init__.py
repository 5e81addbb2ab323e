"""Every file format that retold reads, recognised by content. A new one is a module and a row."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from retold.errors import Unreadable, Unrecognised
from retold.formats.listing import listing
from retold.formats.source import LineDecoder, Source
from retold.model.events import Event, RunEnded
from retold.model.value import Json
from retold.session.fold import Fold
from retold.session.session import Session

if TYPE_CHECKING:
    from retold.model.transcript import Transcript


class Format(NamedTuple):
    """Its module has `events(source)`, and is imported only once a file may need it."""

    name: str
    module_name: str
    line: str | None = None
    """The module's test of whether an object on a line of its own is one of its records."""
    document: str | None = None
    """Its test of whether a value that is the whole file is in the format."""
    parts: str | None = None
    """A pattern for the paths of sessions that may span several files.

    The module's `parts(path)` gives a session's other files, and for one of those `owner(path)`
    says how the name of the session's own file ends.
    """
    agent: bool = False
    """A program adds to it while it works, so a run that stays unfinished was interrupted."""

    @property
    def module(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module_name}")

    def events(self, source: Source) -> Iterator[Event]:
        events: Iterator[Event] = self.module.events(source)
        return events

    def claims(self, test: str | None, value: Any) -> bool:
        return test is not None and getattr(self.module, test)(value)


FORMATS = (
    Format("retold", "log", line="claims"),
    Format("claude-code", "agents.claude_code", line="claims", parts=".", agent=True),
    Format("codex", "agents.codex", line="claims", parts=r"/rollout-[^/]*$", agent=True),
    Format(
        "gemini-cli",
        "agents.gemini",
        "claims",
        "claims",
        parts=r"/chats/([^/]+/)?[^/]+$",
        agent=True,
    ),
    Format("mecha", "agents.mecha", line="claims", agent=True),
    Format("atif", "interchange.atif", document="claims"),
    Format("har", "interchange.har", document="claims"),
    Format("messages", "interchange.messages", line="claims_line", document="claims"),
    Format("transcript", "interchange.transcript", document="claims"),
)

_LINES_TO_TRY = 1000


def read(path: str | os.PathLike[str]) -> Session:
    """The session in a file of any supported format, with its subagents."""
    source = Source(Path(path).expanduser())
    return _session(source, recognise(source))


def read_transcript(path: Path) -> tuple["Transcript", Session]:
    """What to score in a file: a saved transcript as it stands, and else its session's."""
    source = Source(path)
    format = recognise(source)
    session = _session(source, format)
    saved = format.name == "transcript"
    return format.module.transcript(source) if saved else session.transcript(), session


def _session(source: Source, format: Format) -> Session:
    folding = Fold()
    for event in format.events(source):
        folding.feed(event)
    session = folding.session
    if format.agent and not source.live:
        for event in _abandoned(session):
            folding.feed(event)
    session.path, session.format = source.path, format.name
    return session


def _abandoned(session: Session) -> list[RunEnded]:
    """The ends of the runs that a program left unfinished."""
    error = "the run was interrupted: its log was left unfinished"
    return [
        RunEnded("interrupted", error, subagent=None if part is session else part.meta.id)
        for part in session.tree()
        if isinstance(part, Session) and part.runs and part.runs[-1].status == "pending"
    ]


def recognise(source: Source) -> Format:
    try:
        return _recognise(source)
    except OSError as error:
        raise Unreadable(f"{source.name}: {error.strerror or error}") from None
    except EOFError as error:
        raise Unreadable(f"{source.name}: the compressed data is damaged ({error})") from None


def _recognise(source: Source) -> Format:
    if source.path.is_dir():
        raise Unreadable(f"{source.name}: a folder, where one session's file is needed")
    if source.path.is_fifo():
        raise Unreadable(f"{source.name}: a pipe, which cannot be read twice. Save it to a file.")
    with source.open() as file:
        start = file.read(4096)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Unrecognised(f"{source.name}: the file is UTF-16. Save it as UTF-8.")

    text = start.decode("utf-8-sig", errors="replace").lstrip()
    records = () if _is_one_object(source, text) else source.records(_ANY_LINE)
    values = 0
    for _, _, record in islice(records, _LINES_TO_TRY):
        if isinstance(record, dict):
            if format := _line_format(record):
                return format
            values += 1
    if not text and not values:
        raise Unrecognised(f"{source.name}: the file is empty")
    if text.startswith(("{", "[")) and values <= 1:
        try:
            document = source.document
        except Unreadable:
            if not values:
                raise
        else:
            for format in FORMATS:
                if format.claims(format.document, document):
                    return format
    what = "a binary file" if "\0" in text or "\ufffd" in text[:-1] else "not in a known format"
    names = ", ".join(format.name for format in FORMATS)
    raise Unrecognised(f"{source.name}: {what}. retold reads these: {names}.")


def _is_one_object(source: Source, start: str) -> bool:
    """Whether the file is one object over many lines. Then no line of it is a record."""
    first, newline, _ = start.partition("\n")
    if first.strip() in ("{", "["):
        return isinstance(source.document, dict)
    if not first.startswith("{") or (newline and first.rstrip().endswith("}")):
        return False
    with suppress(Unreadable, EOFError):
        is_open = next(source.lines()).rstrip().endswith((b"[", b"{", b","))
        return is_open and isinstance(source.document, dict)
    return False


def _line_format(record: Json) -> Format | None:
    return next((f for f in FORMATS if f.claims(f.line, record)), None)


_ANY_LINE = LineDecoder[Any](Any, lambda record: _line_format(record) is not None)


def find(paths: Iterable[Path]) -> list[Path]:
    """The files that may each hold a session: those named, and those under the folders named.

    A file that is read as part of another's session, as a subagent's is, is not listed again.
    """
    listed = list(dict.fromkeys(listing(paths)))
    owned = owners(listed, listed)
    return [Path(os.fsdecode(file)) for file in listed if file not in owned]


def owners(files: Iterable[bytes], among: Iterable[bytes]) -> dict[bytes, bytes]:
    """For each of these files that is part of a session `among` those, that session's file."""

    @cache
    def by_ending() -> dict[bytes, list[bytes]]:
        found: dict[bytes, list[bytes]] = {}
        for file in among:
            name = file.rpartition(os.sep.encode())[2].partition(b".json")[0]
            found.setdefault(name[-_ENDING:], []).append(file)
        return found

    @cache
    def parts(file: bytes) -> set[Path]:
        return {part.absolute() for part in parts_of(Path(os.fsdecode(file)))}

    def outermost(file: bytes, seen: tuple[bytes, ...]) -> bytes:
        path = Path(os.fsdecode(file))
        for format in _with_parts(path):
            if ending := format.module.owner(path):
                for other in by_ending().get(os.fsencode(ending)[-_ENDING:], ()):
                    if other != file and path.absolute() in parts(other):
                        # Files that each claim the other are both read.
                        return seen[0] if other in seen else outermost(other, (*seen, other))
        return file

    return {file: top for file in files if (top := outermost(file, (file,))) != file}


_ENDING = 8
"""Gemini CLI's names end with this much of an id."""


def parts_of(path: Path) -> list[Path]:
    """The other files of this file's session, going by their names and places."""
    if not path.is_file():
        return []
    return [part for format in _with_parts(path) for part in format.module.parts(path)]


def attachments_of(path: Path) -> list[Path]:
    """The files that belong to this file's session and are no logs, such as long tool outputs."""
    modules = (format.module for format in _with_parts(path))
    return [file for m in modules if hasattr(m, "attachments") for file in m.attachments(path)]


def _with_parts(path: Path) -> list[Format]:
    name = path.absolute().as_posix()
    return [format for format in FORMATS if format.parts and re.search(format.parts, name)]
