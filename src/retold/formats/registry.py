"""The formats that there are, built in or installed, and which of them a file is in."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from retold.errors import RetoldError, Unreadable, Unrecognised
from retold.formats.protocol import Format
from retold.formats.source import LineDecoder, Source
from retold.model.value import Json

P = ParamSpec("P")
T = TypeVar("T")

GROUP = "retold.formats"
_AGENTS = ("agents.claude_code", "agents.codex", "agents.gemini", "agents.mecha")
_INTERCHANGE = ("atif", "har", "messages", "transcript")
_LINES_TO_TRY = 1000


def formats() -> Iterator[Format]:
    """In the order in which they may claim a file. Each is imported only when its turn comes."""
    yield _built_in("log")
    yield from program_formats()
    yield from (_built_in(f"interchange.{name}") for name in _INTERCHANGE)


def program_formats() -> Iterator[Format]:
    """Those that may have folders and other files. Every listing imports them."""
    yield from map(_built_in, _AGENTS)
    yield from _plug_ins().values()


def plug_in_versions() -> list[str]:
    """Changes when a plug-in is added, removed, upgraded or edited."""
    return list(_plug_ins())


@cache
def _built_in(module: str) -> Format:
    format: Format = import_module(f"retold.formats.{module}").FORMAT
    return format


@cache
def _plug_ins() -> dict[str, Format]:
    if not any(map(_may_have_plug_ins, sys.path)):
        return {}
    from importlib.metadata import entry_points

    found: dict[str, Format] = {}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        package = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
        who = f"the format {point.name!r} of {package}"
        try:
            if not isinstance(format := point.load(), Format):
                raise TypeError(f"{point.value} is not a retold.formats.Format")
            edited = Path(sys.modules[point.module].__file__ or "").stat().st_mtime_ns
        except (Exception, SystemExit) as error:
            _warn(f"{who} cannot be loaded, and is left out: {error!r}")
        else:
            found[f"{who} {edited}"] = _guarded(format, who)
    return found


def _may_have_plug_ins(folder: str) -> bool:
    """`importlib.metadata` takes longer than a small file's reading, and mostly finds nothing."""
    try:
        packages = [e.path for e in os.scandir(folder or ".") if e.name.endswith("-info")]
    except OSError:
        return False
    for package in packages:
        with suppress(OSError), open(f"{package}/entry_points.txt", "rb") as file:  # noqa: PTH123
            if f"[{GROUP}]".encode() in file.read():
                return True
    return False


def _guarded(format: Format, who: str) -> Format:
    """A plug-in is asked about every file, so its faults must cost only its own."""

    def harmless(function: Callable[P, T], nothing: T) -> Callable[P, T]:
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                _warn(f"{who} failed, so its files may be missed: {error!r}")
                return nothing

        return guarded

    return format._replace(
        claims_line=format.claims_line and harmless(format.claims_line, False),
        claims_document=format.claims_document and harmless(format.claims_document, False),
        claims_tables=format.claims_tables and harmless(format.claims_tables, False),
        folders=harmless(lambda: list(format.folders()), list[Path]()),
        parts=harmless(format.parts, []),
        owner=harmless(format.owner, None),
        attachments=harmless(format.attachments, []),
        borrowed=harmless(format.borrowed, {}),
    )


@cache
def _warn(message: str) -> None:
    import logging

    logging.getLogger("retold").warning("retold: %s", message)


def consult(source: Source, format: Format, work: Callable[[], T]) -> T:
    """Run a format's code on a source. Whatever goes wrong in a plug-in's is that file's error."""
    try:
        return source.consistently(work)
    except RetoldError:
        raise
    except Exception as error:
        if format not in _plug_ins().values():
            raise
        raise Unreadable(f"{source.name}: the format {format.name!r} failed: {error!r}") from error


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
    if start.startswith(b"SQLite format 3\0"):
        rows = source.consistently(lambda: source.query("SELECT name FROM sqlite_master"))
        tables = {row["name"] for row in rows}
        claiming = (f for f in formats() if f.claims_tables and f.claims_tables(tables))
        return _first(claiming, source, "a database in no known format")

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
    document = None
    if text.startswith(("{", "[")) and values <= 1:
        try:
            document = source.document
        except Unreadable:
            if not values:
                raise
    what = "a binary file" if "\0" in text or "\ufffd" in text[:-1] else "not in a known format"
    candidates = () if document is None else formats()
    claiming = (f for f in candidates if f.claims_document and f.claims_document(document))
    return _first(claiming, source, what)


def _first(claiming: Iterable[Format], source: Source, otherwise: str) -> Format:
    for format in claiming:
        return format
    names = ", ".join(format.name for format in formats())
    raise Unrecognised(f"{source.name}: {otherwise}. retold reads these: {names}.")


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
    return next((f for f in formats() if f.claims_line and f.claims_line(record)), None)


_ANY_LINE = LineDecoder[Any](Any, lambda record: _line_format(record) is not None)
