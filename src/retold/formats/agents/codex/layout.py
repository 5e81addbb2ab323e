"""How Codex's files find each other: by the thread id in their names, in the folder of its day."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from retold.errors import Unreadable
from retold.formats.agents.codex.records import LINES, Line, Opening, opening_of
from retold.formats.agents.faults import descendants
from retold.formats.source import LineDecoder, Source, leads_out

_ENDINGS = (".jsonl", ".jsonl.gz", ".jsonl.zst")
_START = re.compile(
    rb'"name":\s*"spawn_agent"|"type":\s*"(?:EnteredReviewMode|entered_review_mode)"'
)
_NAMED = re.compile(rb'(?:\\"agent_id\\":\s*\\|"(?:agent_|new_)?thread_id":\s*)"([\w-]+)')
_TIME = re.compile(rb'"timestamp":\s*"(\d{4}-\d\d-\d\d)')
_DAY = re.compile(r"\d{4}/\d\d/\d\d$")
_REVERTED = re.compile(r"rollout-[\d-]{10}T[\d-]{8}-([\da-f-]{36})_([\da-f-]{36})\.jsonl")
_NEIGHBOURS = 200
"""How many files may be opened in search of a thread that no file is named after."""
_INDEX = LineDecoder[Any](Any, lambda record: "thread_name" in record)


def owner(path: Path) -> str | None:
    """How the name ends of this thread's first file, or else of the thread's that spawned it."""
    if not path.name.startswith("rollout-"):
        return None
    opening = opening_in(path)
    first = rollouts(path, opening)[0] if _REVERTED.match(path.name) else path
    if first.name != path.name:
        return first.name.partition(".")[0]
    return opening.spawned_by if opening else None


def parts(path: Path) -> list[Path]:
    return descendants(path, _parts) if path.name.startswith("rollout-") else []


def _parts(path: Path) -> dict[str, Path]:
    own = rollouts(path, opening_in(path))
    later = {file.name: file for file in own[own.index(path) + 1 :] if is_inside(file, path)}
    return later | children(path)


def attachments(path: Path) -> list[Path]:
    """The file that has the titles of all threads."""
    return _title_files(path) if path.name.startswith("rollout-") else []


def borrowed(path: Path) -> dict[Path, str | None]:
    """A rename writes only the file of titles."""
    tree = _tree(path) if path.name.startswith("rollout-") else None
    if tree is None or (opening := opening_in(path)) is None:
        return {}
    return {tree.with_name("session_index.jsonl"): title(opening.id, path)}


def _title_files(near: Path) -> list[Path]:
    if (tree := _tree(near)) is None:
        return []
    files = (tree.with_name(f"session_index{ending}") for ending in _ENDINGS)
    return [file for file in files if file.is_file() and not leads_out(file, tree.parent)]


def title(thread: str, near: Path) -> str | None:
    for index in _title_files(near):
        status = index.stat()
        return _titles(index, status.st_mtime_ns, status.st_size).get(thread)
    return None


def rollouts(path: Path, opening: Opening | None) -> list[Path]:
    """The files of this one's thread, in order. Each revert starts another."""
    if opening is None or (opening.history_mode != "paginated" and not opening.history_base):
        return [path]
    thread, folders = opening.id, _folders_since(path, created(opening.id))
    found = {
        rollout: file
        for folder in folders
        for rollout, file in _listing(folder).reverts.get(thread, ())
    }
    if _REVERTED.match(path.name) and (first := _named(path, thread)):
        found[thread] = first
    found[rollout_id(path, thread)] = path
    return [found[id] for id in sorted(found, key=lambda id: (id != thread, id))]


def rollout_id(path: Path, thread: str) -> str:
    """What other files call this one. A thread's first file has the thread's own id."""
    named = _REVERTED.match(path.name)
    return named[2] if named else thread


def children(path: Path) -> dict[str, Path]:
    """By id. A fork's copied history names its parent's subagents, so each file is asked."""
    if (own := opening_in(path)) is None:
        return {}

    def own_among(files: list[Path]) -> dict[str, Path]:
        openings = ((opening_in(file), file) for file in files if not _REVERTED.match(file.name))
        return {o.id: file for o, file in openings if o and o.spawned_by == own.id != o.id}

    days, ids = _spawns(path, path.stat().st_size)
    found = own_among([file for id in ids if id != own.id and (file := _named(path, id))])
    return own_among(_neighbours(path, days)) | found if len(found) < len(days) else found


def is_inside(file: Path, near: Path) -> bool:
    """Whether no link takes a file out of the folders that hold this session."""
    if (tree := _tree(near)) is None:
        return not leads_out(file, near.parent)
    home, real = tree.parent.resolve(), Path(os.path.realpath(file))
    own = near.absolute().parent
    own = own if own.name == "archived_sessions" else tree
    folders = (own.resolve(), home / tree.name, home / "archived_sessions", near.parent.resolve())
    return any(map(real.is_relative_to, folders))


def file_of(thread: str, near: Path) -> Path | None:
    if named := _named(near, thread):
        return named
    others = _neighbours(near, ())
    return next((file for file in others if (o := opening_in(file)) and o.id == thread), None)


def created(id: object) -> datetime | None:
    """The time that a UUID of version 7 starts with."""
    if not isinstance(id, str) or not re.fullmatch(r"0[\da-f]{7}-[\da-f]{4}-7[\da-f-]{21}", id):
        return None
    return datetime.fromtimestamp(int(id[:8] + id[9:13], 16) / 1000, UTC)


def opening_in(path: Path) -> Opening | None:
    with contextlib.suppress(OSError, Unreadable):
        for _, text, line in islice(Source(path).records(LINES), 3):
            if type(line) is Line and (opening := opening_of(line, text)):
                return opening
    return None


@lru_cache(maxsize=64)
def _spawns(path: Path, size: int) -> tuple[tuple[datetime, ...], tuple[str, ...]]:
    """The day of each call or review that starts a subagent, and the ids that follow."""
    days, ids = [], []
    with contextlib.suppress(OSError, EOFError, Unreadable):
        for line in Source(path).lines():
            marked = b'"spawn_agent"' in line or b'Mode"' in line or b'_mode"' in line
            if marked and _START.search(line):
                day = _TIME.search(line)
                with contextlib.suppress(ValueError):
                    days.append(datetime.fromisoformat(day[1].decode()) if day else datetime.now())
            elif days:
                ids += _NAMED.findall(line)
    return tuple(days), tuple(id.decode() for id in dict.fromkeys(ids))


@lru_cache(maxsize=4)
def _titles(index: Path, changed: int, size: int) -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError, Unreadable):
        for _, _, entry in Source(index).records(_INDEX):
            match entry:
                case {"id": str(thread), "thread_name": str(name)}:
                    found[thread] = name
    return found


def _named(near: Path, thread: str) -> Path | None:
    time = created(thread)
    files = _files(near, (time,) if time else ())
    named = (file for file in files if file.name.partition(".")[0].endswith(thread))
    return next((file for file in named if is_inside(file, near)), None)


def _neighbours(path: Path, days: tuple[datetime, ...]) -> list[Path]:
    """Names begin with the time, so those that sort just after a file's come first."""
    files = sorted(_files(path, days), key=lambda file: (file.name < path.name, file.name))
    return [file for file in files[:_NEIGHBOURS] if is_inside(file, path)]


def _tree(near: Path) -> Path | None:
    """The `sessions` folder of the Codex home that this file is in."""
    here = near.absolute().parent
    if here.name == "archived_sessions":
        return here.with_name("sessions")
    return here.parents[2] if _DAY.search(here.as_posix()) and here.parents[2].name else None


def _files(near: Path, days: tuple[datetime, ...]) -> Iterator[Path]:
    """Those beside this one, and those of these days in any time zone."""
    folders = [near.absolute().parent]
    if tree := _tree(near):
        around = (day + timedelta(shift) for day in days for shift in (0, -1, 1))
        folders += [tree / f"{day:%Y/%m/%d}" for day in around]
        folders.append(tree.with_name("archived_sessions"))
    for folder in dict.fromkeys(folders):
        yield from _listing(folder).files


def _folders_since(near: Path, time: datetime | None) -> list[str]:
    """As text: there may be one for each day of years, and every thread asks."""
    here = str(near.absolute().parent)
    if (tree := _tree(near)) is None:
        return [here]
    first = f"{time - timedelta(1):%Y/%m/%d}" if time else ""
    days = [""]
    for _ in ("year", "month", "day"):
        below = (f"{day}{name}/" for day in days for name in _listing(f"{tree}/{day}").numbers)
        days = [day for day in below if day >= first[: len(day)]]
    return [*(f"{tree}/{day}" for day in days), str(tree.with_name("archived_sessions")), here]


class _Listing(NamedTuple):
    files: list[Path]
    reverts: dict[str, list[tuple[str, Path]]]
    """By thread, the rollout id and the file of each of its reverts."""
    numbers: list[str]
    """The names of the years, months or days in it."""


def _listing(folder: Path | str) -> _Listing:
    try:
        return _listed(folder, os.stat(folder).st_mtime_ns)  # noqa: PTH116 - it may be text
    except OSError:
        return _Listing([], {}, [])


@lru_cache(maxsize=4096)
def _listed(folder: Path | str, changed: int) -> _Listing:
    entries = sorted(Path(folder).iterdir())
    files = [file for file in entries if file.name.endswith(_ENDINGS) and not file.is_fifo()]
    reverts: dict[str, list[tuple[str, Path]]] = {}
    for file in files:
        if named := _REVERTED.match(file.name):
            reverts.setdefault(named[1], []).append((named[2], file))
    return _Listing(files, reverts, [entry.name for entry in entries if entry.name.isdigit()])
