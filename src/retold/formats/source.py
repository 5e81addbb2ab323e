"""A file to be read, and the one reader of JSON lines that every line format uses.

Damage costs only the damaged line. Lines end at the byte 0x0A and nowhere else.
"""

import json
import os
import re
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, TypeVar, cast
from urllib.parse import quote

import msgspec

from retold.errors import Unreadable
from retold.model.events import Problem
from retold.model.value import Json, loads, well_formed

if TYPE_CHECKING:
    from retold.formats.database import Database

T = TypeVar("T")

MAX_LINE = 256 * 2**20
MAX_DOCUMENT = 2**30
MAX_RATIO = 1000
"""Of decompressed to compressed size, once past `MAX_LINE`. Real logs stay under 100."""
_MAX_RESCUE_FAILURES = 1000
SILENCE = 24 * 3600
"""Seconds without a write, after which another program is taken to have left its log."""

_OVERLAP = 256

Stamp = tuple[int, int, int]
"""Only good for comparing with an earlier one."""
Claims = Callable[[Json], bool]
"""Whether an object is a whole record of one format, and not a piece from inside one."""


class Misfit(msgspec.Struct):
    """Valid JSON that is not of the shape asked for. Only its format knows how bad that is."""

    value: Any
    cause: str


class Source:
    """What a format is given to read: a file, as JSON lines, a JSON document or a database."""

    def __init__(self, path: Path, session: str | None = None) -> None:
        self.path = path
        self.session = session
        """The id of the session that is wanted, where the file holds many."""
        self.name = printable_path(self.session_path)
        self._database: Database | None = None
        self._offset = self._number = 0
        self._end: tuple[int, bytes] | None = None
        """The inode, and the bytes before the offset, if the file can be read on from there."""

    @property
    def session_path(self) -> Path:
        if self.session is None:
            return self.path
        # An id may hold a slash, or be `..`.
        return self.path / re.sub(r"^\.", "%2E", quote(self.session, safe=":@+=,"))

    @property
    def stem(self) -> str:
        """What a session is called where its file gives it no id."""
        return Path(self.name).name.partition(".json")[0]

    @cached_property
    def live(self) -> bool:
        """Whether its writer may still add to it. A format that can tell for certain sets this."""
        return _is_recent(self.path)

    def missing(
        self, what: str, subagent: str | None = None, lost: bool = False, line: int | None = None
    ) -> Problem:
        """The problem that something is not there. If `lost`, calls or requests may be unseen."""
        return Problem("missing", what, self.name, line, lost, subagent=subagent)

    def open(self) -> IO[bytes]:
        """The file's bytes, decompressed if they are gzip or zstd."""
        file = self.path.open("rb", buffering=2**18)
        magic = file.peek(4)[:4]  # type: ignore[attr-defined]
        if not magic.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
            return file
        from retold.formats.compressed import decompressed

        limit = max(MAX_LINE, MAX_RATIO * self.path.stat().st_size)
        return decompressed(file, magic, limit, self.name)

    @cached_property
    def document(self) -> Any:
        """The whole file as one JSON value. Pretty-printed records in a row are a list."""
        data, size = bytearray(), self.path.stat().st_size
        with self.open() as file:
            while chunk := file.read(2**20):
                data += chunk
                if max(size, len(data)) > MAX_DOCUMENT:
                    raise Unreadable(f"{self.name}: one JSON document may be at most 1 GiB")
        try:
            text, seams = _SEAM.subn("\n},", data.decode("utf-8-sig"))
            return loads(f"[{text}]" if seams else text)
        except RecursionError:
            raise Unreadable(f"{self.name}: the JSON is nested too deeply to read") from None
        except json.JSONDecodeError as error:
            raise Unreadable(
                f"{self.name}:{error.lineno}: not valid JSON ({error.msg}). "
                "If the file was cut short, export it again."
            ) from None
        except ValueError as error:
            raise Unreadable(f"{self.name}: not JSON in UTF-8 ({error})") from None

    def lines(self) -> Iterator[bytes]:
        with self.open() as file:
            yield from lines_in(file)

    def query(self, sql: str, *parameters: object) -> list[Json]:
        """Rows of an SQLite database, by column. One reading's queries see it as of one moment."""
        from retold.formats.database import Database

        self._database = self._database or Database(self.path, self.name)
        return self._database.query(sql, parameters)

    def consistently(self, work: Callable[[], T]) -> T:
        """Do one reading. It is done again if a database changed under it."""
        for _ in range(3):
            try:
                result = work()
            finally:
                database, self._database = self._database, None
                is_sound = database is None or database.close()
            if is_sound:
                return result
        raise Unreadable(f"{self.name}: the database keeps changing while it is read")

    def records(self, lines: "LineDecoder[T]") -> Iterator[tuple[int, bytes, T | Misfit | Problem]]:
        """Each record with its line's number and its own JSON."""
        return self._decoded(lines, self.lines(), 0)

    def appended(
        self, lines: "LineDecoder[T]"
    ) -> Iterator[tuple[int, bytes, T | Misfit | Problem]]:
        """As `records`, but only those since this was last called."""
        self._number = yield from self._decoded(lines, self._new_lines(), self._number)

    def has_only_grown(self) -> bool:
        """Whether `appended` can go on: what it gave was whole lines, and they are still there."""
        with suppress(OSError), self.path.open("rb") as file:
            if self._end and self._end == _end_at(file, self._offset) and file.read(1):
                self.live = _is_recent(self.path)
                return True
        return False

    def _new_lines(self) -> Iterator[bytes]:
        self._end = None
        with self.open() as file:
            if not file.seekable():
                yield from lines_in(file)
                return
            file.seek(self._offset)
            yield from lines_in(file)
            self._offset = file.tell()
            if (end := _end_at(file, self._offset))[1].endswith(b"\n"):
                self._end = end

    def _decoded(
        self, decoder: "LineDecoder[T]", lines: Iterator[bytes], number: int
    ) -> Generator[tuple[int, bytes, T | Misfit | Problem], None, int]:
        decode, first = decoder.decode, number + 1
        try:
            lines = lines if number else self._one_on_a_line(lines)
            for number, line in enumerate(lines, first):
                try:
                    record = decode(line)
                except (ValueError, RecursionError):
                    salvaged = list(decoder.salvage(line, self.name, number))
                    if self._is_being_written(line, salvaged):
                        message = "the last line is not finished yet"
                        salvaged = [(line, Problem("unfinished", message, self.name, number))]
                    yield from ((number, text, found) for text, found in salvaged)
                else:
                    yield number, line, record
        except EOFError as error:
            message = f"the compressed data is damaged from here on ({error})"
            yield number + 1, b"", Problem("damaged", message, self.name, number + 1, lost=True)
        return number

    def _is_being_written(self, line: bytes, salvaged: list[tuple[bytes, Any]]) -> bool:
        """The unfinished last line of a live log is no damage: the rest of it is yet to come."""
        unfinished = line.startswith(b"{") and not line.endswith((b"\n", b"\r"))
        only_torn = [type(found) for _, found in salvaged] == [Problem]
        packed = self.path.suffix in (".gz", ".zst")
        return unfinished and only_torn and line is not TOO_LONG and self.live and not packed

    def _one_on_a_line(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        """Records that were saved as one array, or pretty-printed, are put back one on a line."""
        head = list(islice(lines, 1))
        start = b"".join(head)[:100].removeprefix(BOM_UTF8).strip()
        with suppress(Unreadable):
            if (start == b"{" or start.startswith(b"[")) and isinstance(self.document, list):
                return map(msgspec.json.encode, self.document)
        return chain(head, lines)


def file_stamp(path: str | bytes | Path) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of thousands of files is slow
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def leads_out(path: Path, folder: Path) -> bool:
    """Whether a link takes this path out of a folder, which may itself be reached through one."""
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_recent(path: Path) -> bool:
    # What a database's owner has just written is only in the file beside it.
    stamps = (file_stamp(file) for file in (path, f"{path}-wal"))
    return any(stamp and time.time() - stamp[1] / 1e9 < SILENCE for stamp in stamps)


def _end_at(file: IO[bytes], offset: int) -> tuple[int, bytes]:
    return os.fstat(file.fileno()).st_ino, file.read(offset - file.seek(max(0, offset - _OVERLAP)))


_SEAM = re.compile(r"\n\}(?=\s*\n\{)")
"""Where one pretty-printed object ends and the next begins. Valid JSON has no such place."""
TOO_LONG = b"{ a line past the limit"


def lines_in(file: IO[bytes]) -> Iterator[bytes]:
    """Each line with its newline. One past the limit comes as `TOO_LONG`."""
    for line in iter(partial(file.readline, MAX_LINE), b""):
        if len(line) == MAX_LINE and not line.endswith(b"\n"):
            line = TOO_LONG
            while (rest := file.readline(2**20)) and not rest.endswith(b"\n"):
                pass
        yield line


class LineDecoder(Generic[T]):
    """Decodes one format's lines, and gets what it can from those that fail."""

    def __init__(self, record: Any, claims: Claims) -> None:
        self.decode = cast(Callable[[bytes], T], msgspec.json.Decoder(record).decode)
        self._decode_loosely = msgspec.json.Decoder(record, strict=False).decode
        """Takes 12.0 and "12" for 12, as tools that rewrite JSON may leave them."""
        self.claims = claims

    def salvage(
        self, line: bytes, file: str, number: int
    ) -> Iterator[tuple[bytes, T | Misfit | Problem]]:
        def problem(message: str, lost: bool = False) -> tuple[bytes, Problem]:
            return line, Problem("damaged", message, file, number, lost)

        if line is TOO_LONG:
            yield problem(f"the line is over {MAX_LINE // 2**20} MiB; skipped", lost=True)
            return
        text = line.decode("utf-8-sig", errors="replace")
        if "\0" in text:
            yield problem("a run of NUL bytes, as a crash leaves behind; skipped", lost=True)
        if not (text := text.strip("\0 \t\r\n")):
            return
        try:
            values = [loads(text.removesuffix(","))]
        except RecursionError:
            yield problem("the JSON is nested too deeply; skipped", lost=True)
            return
        except ValueError:
            values, rest = self._rescue(text)
            if 0 < rest <= text.count("\r"):
                pass  # Whole records, in a file whose lines end in CR alone.
            elif rest == 0:
                yield problem(f"{len(values)} records share one line; all were read")
            elif values:
                yield problem("a torn record, with a whole one after it that was read", lost=True)
            elif text.startswith("{") or text.endswith("}") or '":' in text:
                yield problem("a torn record; skipped", lost=True)
            else:
                yield problem("not JSON; skipped")
        else:
            if "\ufffd" in text and text.count("\ufffd") > line.count("\ufffd".encode()):
                yield (
                    line,
                    Problem("repaired", "bytes that are not UTF-8 became U+FFFD", file, number),
                )
        for value in values:
            encoded = msgspec.json.encode(value)
            try:
                yield encoded, self._decode_loosely(encoded)
            except (ValueError, RecursionError) as error:
                yield encoded, Misfit(value, str(error))

    def _rescue(self, text: str) -> tuple[list[Json], int]:
        """The whole records in a line that is not JSON, and how many characters are left."""
        found, covered, failures = [], 0, 0
        start = text.find("{")
        while start >= 0 and failures < _MAX_RESCUE_FAILURES:
            try:
                value, end = _decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                end, failures = start + 1, failures + 1
            else:
                if self.claims(value) and text[end : end + 1] not in (",", "}", "]"):
                    found.append(loads(text[start:end]))
                    covered += end - start
            start = match.start() if (match := _OBJECT.search(text, end)) else -1
        return found, len(text) - covered


_decoder = json.JSONDecoder()
_OBJECT = re.compile(r'\{\s*"')


def whole_record(line: bytes) -> Any:
    """All of a line that was decoded in part. What that skipped need not be valid UTF-8."""
    return loads(line.decode(errors="replace"))


def printable_path(path: Path) -> str:
    """A file's name need not be UTF-8, but all that we write must be."""
    return well_formed(str(path))


def not_understood(record: Misfit, kind: object, file: str, line: int | None) -> Problem:
    """The problem for a misfit. `kind` is its record type if the format knows that, else None."""
    lost = holds_call(record.value)
    if kind is None:
        message = "a record of no known type; skipped"
        return Problem("unknown", message, file, line, lost, record.value)
    message = f"this {kind} record cannot be read ({record.cause}); skipped"
    return Problem("damaged", message, file, line, lost, record.value)


def holds_call(value: Any) -> bool:
    """Whether JSON that was not understood has a tool call in it, as any provider marks one."""
    return _CALL.search(msgspec.json.encode(value)) is not None


_CALL = re.compile(
    rb'"type":"[\w-]*(?:tool.?use|[_-]call)"|"(?:tool_?calls?|function_?call|tool_?use)":[\[{]+"',
    re.IGNORECASE,
)
