"""Every file format that retold reads, recognised by content. A new one is a module and a row."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from retold.errors import Unreadable, Unrecognised
from retold.formats import atif, claude_code, log, mecha, transcript
from retold.formats.source import LineDecoder, Source
from retold.model.events import Event
from retold.model.transcript import Transcript
from retold.model.value import Json
from retold.session.fold import fold
from retold.session.session import Session


class Format(NamedTuple):
    name: str
    events: Callable[[Source], Iterator[Event]]
    claims_line: Callable[[Json], bool] | None = None
    """Whether this object, found on a line of its own, is one of the format's records."""
    claims_document: Callable[[Any], bool] | None = None
    """Whether this value, being the whole file, is in the format."""
    parts: Callable[[Path], list[Path]] | None = None
    """The other files that are read as part of this one's session."""


FORMATS = (
    Format("retold", log.events, log.claims),
    Format("claude-code", claude_code.events, claude_code.claims, parts=claude_code.parts),
    Format("mecha", mecha.events, mecha.claims),
    Format("atif", atif.events, claims_document=atif.claims),
    Format("transcript", transcript.events, claims_document=transcript.claims),
)

_ENDINGS = tuple(
    f"{kind}{packed}" for kind in (".jsonl", ".json", ".har") for packed in ("", ".gz", ".zst")
)
_LINES_TO_TRY = 1000


def read(path: str | os.PathLike[str]) -> Session:
    """The session in a file of any supported format, with its subagents."""
    source = Source(Path(path).expanduser())
    return _session(source, recognise(source))


def read_transcript(path: Path) -> tuple[Transcript, Session]:
    """What to score in a file: a saved transcript as it stands, and else its session's."""
    source = Source(path)
    format = recognise(source)
    session = _session(source, format)
    saved = format.name == "transcript"
    return transcript.transcript(source) if saved else session.transcript(), session


def _session(source: Source, format: Format) -> Session:
    session = fold(format.events(source))
    session.path, session.format = source.path, format.name
    return session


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
    with source.open() as file:
        start = file.read(4096)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Unrecognised(f"{source.name}: the file is UTF-16. Save it as UTF-8.")

    # A document spread over many lines is recognised by its first: no record is only a bracket.
    text = start.decode("utf-8-sig", errors="replace").lstrip()
    spread = text.partition("\n")[0].strip() in ("{", "[")
    values = 0
    for _, _, record in () if spread else islice(source.records(_ANY_LINE), _LINES_TO_TRY):
        if isinstance(record, dict):
            if format := _line_format(record):
                return format
            values += 1
    if not text and not values:
        raise Unrecognised(f"{source.name}: the file is empty")
    if text.startswith(("{", "[")) and (spread or values <= 1):
        try:
            document = source.document
        except Unreadable:
            if not values:
                raise
        else:
            for format in FORMATS:
                if format.claims_document and format.claims_document(document):
                    return format
    what = "a binary file" if "\0" in text or "\ufffd" in text[:-1] else "not in a known format"
    names = ", ".join(format.name for format in FORMATS)
    raise Unrecognised(f"{source.name}: {what}. retold reads these: {names}.")


def _line_format(record: Json) -> Format | None:
    return next((f for f in FORMATS if f.claims_line and f.claims_line(record)), None)


_ANY_LINE = LineDecoder[Any](Any, lambda record: _line_format(record) is not None)


def find(paths: Iterable[Path]) -> list[Path]:
    """The files that may each hold a session: those named, and those under the folders named.

    A file that is read as part of another's session, as a subagent's is, is not listed again.
    """
    found: dict[Path, None] = {}
    for path in paths:
        if not path.is_dir():
            found[path] = None
            continue
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if name not in _NEVER_LOGS)
            for name in sorted(names):
                if name.lower().endswith(_ENDINGS) and not name.endswith(".meta.json"):
                    found[Path(folder, name)] = None
    owned = {part for path in found for part in parts_of(path)}
    return [path for path in found if path not in owned]


_NEVER_LOGS = frozenset({".git", ".venv", "node_modules", "tool-results"})


def parts_of(path: Path) -> list[Path]:
    """The other files of this file's session, going by their names and places."""
    if not path.is_file():
        return []
    return [part for format in FORMATS if format.parts for part in format.parts(path)]
