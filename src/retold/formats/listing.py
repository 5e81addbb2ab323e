"""Where sessions are, and whether they have changed. Paths may be bytes: there can be very many.

One session of a file that holds many is named as if the file were a folder: `state.db/<id>`.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache, lru_cache, partial
from pathlib import Path

from retold.errors import Unreadable
from retold.formats.registry import consult, program_formats, recognise
from retold.formats.source import Source, Stamp, file_stamp, leads_out
from retold.home import cache_folder

_ENDINGS = tuple(
    kind + packed for kind in (b".jsonl", b".json", b".har") for packed in (b"", b".gz", b".zst")
)
_NEVER_LOGS = frozenset({b".git", b".venv", b"node_modules"})
_ENDING = 8
"""Gemini CLI's names end with this much of an id."""


def agent_folders() -> list[Path]:
    """The usual folders of every format, where they exist."""
    return [path for format in program_formats() for path in format.folders() if path.exists()]


def find(paths: Iterable[Path]) -> list[Path]:
    """The paths that may each be a session: those named, and those in what is named.

    A file that is read as part of another's session, as a subagent's is, is not listed again.
    """
    listed = list(dict.fromkeys(listing(paths)))
    owned = owners(listed, listed)
    return [Path(os.fsdecode(file)) for file in listed if file not in owned]


def listing(
    paths: Iterable[Path], sessions: Callable[[Path], Iterable[Path] | None] | None = None
) -> Iterator[bytes]:
    """Files that are named are listed whatever their names, and so is a folder that cannot be.

    `sessions` stands in for `sessions_in`, for a caller that remembers its answers.
    """
    cache, opened = os.fsencode(cache_folder().resolve()), partial(_opened, sessions or sessions_in)
    for path in paths:
        root = os.fsencode(path)
        yield from _under(root, cache, opened) if path.is_dir() else opened(root)


def sessions_in(file: Path) -> dict[Path, Stamp] | None:
    """None unless its format keeps many sessions in a file."""
    if not any(format.sessions for format in program_formats()) or not file.is_file():
        return None
    return _sessions_in(file, *database_stamps(file))


def database_stamps(file: Path) -> tuple[Stamp | None, Stamp | None]:
    """What a database's owner has just written is only in the file beside it."""
    return file_stamp(file), file_stamp(f"{os.path.realpath(file)}-wal")


@lru_cache(maxsize=16)
def _sessions_in(file: Path, *stamps: Stamp | None) -> dict[Path, Stamp] | None:
    format = recognise(source := Source(file))
    if (sessions := format.sessions) is None:
        return None
    found = consult(source, format, lambda: dict(sessions(source)))
    return {
        Source(file, str(id)).session_path: (0, 0, zlib.crc32(ascii(state).encode()))
        for id, state in found.items()
    }


def stamp_of(path: bytes | Path) -> Stamp | None:
    """Changes whenever this file, or this session of a file, does. None if there is none."""
    if stamp := file_stamp(path):
        return stamp
    path = Path(os.fsdecode(path))
    try:
        return (sessions_in(path.parent) or {}).get(path)
    except Unreadable:
        return None


def exists(path: Path) -> bool:
    """Whether it is a file, a folder or a session in a file."""
    return stamp_of(path) is not None


def file_of(path: Path) -> Path:
    """The file that holds this session."""
    return path.parent if path.parent.is_file() else path


def parts_of(path: Path) -> list[Path]:
    """The other logs of this file's session, going by their names and places."""
    return [p for format in program_formats() for p in format.parts(path)] if path.is_file() else []


def attachments_of(path: Path) -> list[Path]:
    """The files that belong to this file's session and are no logs, such as long tool outputs."""
    return [file for format in program_formats() for file in format.attachments(path)]


def borrowed_by(path: Path) -> dict[Path, object]:
    """What this file's session takes from each file that it shares with others."""
    return {file: v for format in program_formats() for file, v in format.borrowed(path).items()}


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
        for format in program_formats():
            if ending := format.owner(path):
                for other in by_ending().get(os.fsencode(ending)[-_ENDING:], ()):
                    if other != file and path.absolute() in parts(other):
                        # Files that each claim the other are both read.
                        return seen[0] if other in seen else outermost(other, (*seen, other))
        return file

    return {file: top for file in files if (top := outermost(file, (file,))) != file}


def _opened(sessions_in: Callable[[Path], Iterable[Path] | None], file: bytes) -> list[bytes]:
    """Its sessions, or else itself. One that cannot be read is listed, so that it is reported."""
    try:
        sessions = sessions_in(Path(os.fsdecode(file)))
    except Unreadable:
        return [file]
    return [file] if sessions is None else list(map(os.fsencode, sessions))


def _under(root: bytes, cache: bytes, opened: Callable[[bytes], list[bytes]]) -> list[bytes]:
    is_named = _matcher(name for format in program_formats() for name in format.names)
    is_ignored = _matcher(name for format in program_formats() for name in format.ignores)
    found, folders = [], [root]
    for folder in folders:
        try:
            entries = list(os.scandir(folder))
        except FileNotFoundError:
            continue
        except OSError:
            found.append(folder)
            continue
        for entry in entries:
            name = entry.name
            if is_ignored(name, folder):
                continue
            if entry.is_dir(follow_symlinks=False):
                if name not in _NEVER_LOGS and entry.path != cache:
                    folders.append(entry.path)
            elif is_named(name, folder):
                found += opened(entry.path) if _may_be_log(entry, root) else ()
            elif name.lower().endswith(_ENDINGS) and _may_be_log(entry, root):
                found.append(entry.path)
    return sorted(found)


def _matcher(patterns: Iterable[str]) -> Callable[[bytes, bytes], bool]:
    """A test of a name and its folder. Nearly all fail it on one search for fixed text."""
    split = [os.fsencode(pattern).rpartition(b"/") for pattern in patterns]
    fixed = (name.partition(b"[")[0].replace(b"?", b"*").split(b"*") for _, _, name in split)
    may_match = re.compile(b"|".join(re.escape(max(texts, key=len)) for texts in fixed)).search

    def matches(name: bytes, folder: bytes) -> bool:
        return bool(split and may_match(name)) and any(
            fnmatchcase(name, pattern) and (not above or above in folder.split(os.sep.encode()))
            for above, _, pattern in split
        )

    return matches


def _may_be_log(entry: os.DirEntry[bytes], root: bytes) -> bool:
    """Opening a pipe would wait for ever. A broken link is listed, so that it is reported."""
    if not entry.is_symlink():
        return entry.is_file()
    link = Path(os.fsdecode(entry.path))
    if not link.is_file():
        return not link.exists()
    # Its session refuses such a subagent, so it must not come back as a session of its own.
    return not leads_out(link, Path(os.fsdecode(root))) or all(
        format.owner(link) is None for format in program_formats()
    )
