"""How Codex's files find each other: by the thread id in their names, in the folder of its day."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path

from retold.errors import Unreadable
from retold.formats.codex.records import LINES, Line, Opening, opening_of
from retold.formats.listing import descendants
from retold.formats.source import Source

_ENDINGS = (".jsonl", ".jsonl.gz", ".jsonl.zst")
_SPAWN = re.compile(rb'"name":\s*"spawn_agent"')
_SPAWNED = re.compile(rb'\\"agent_id\\":\s*\\"([\w-]+)')
_TIME = re.compile(rb'"timestamp":\s*"(\d{4}-\d\d-\d\d)')
_NEIGHBOURS = 200
"""How many files may be opened in search of a thread that no file is named after."""


def owner(path: Path) -> str | None:
    """The id of the thread that spawned this file's."""
    opening = opening_in(path)
    return opening.spawned_by if opening else None


def parts(path: Path) -> list[Path]:
    return descendants(path, children)


def children(path: Path) -> dict[str, Path]:
    """By id. A fork's copied history names its parent's subagents, so each file is asked."""
    if (own := opening_in(path)) is None:
        return {}
    days, ids = _spawns(path, path.stat().st_size)
    files = [file for id in ids if (file := _named(path, id))]
    if len(files) < len(days):
        files += _neighbours(path, days)
    openings = ((opening_in(file), file) for file in files)
    return {o.id: file for o, file in openings if o and o.spawned_by == own.id != o.id}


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
    """The day of each call that starts a subagent, and the ids that came back."""
    days, ids = [], []
    with contextlib.suppress(OSError, EOFError, Unreadable):
        for line in Source(path).lines():
            if b'"spawn_agent"' in line and _SPAWN.search(line):
                day = _TIME.search(line)
                with contextlib.suppress(ValueError):
                    days.append(datetime.fromisoformat(day[1].decode()) if day else datetime.now())
            elif days and (spawned := _SPAWNED.search(line)):
                ids.append(spawned[1].decode())
    return tuple(days), tuple(dict.fromkeys(ids))


def _named(near: Path, thread: str) -> Path | None:
    time = created(thread)
    files = _files(near, (time,) if time else ())
    return next((file for file in files if file.name.partition(".")[0].endswith(thread)), None)


def _neighbours(path: Path, days: tuple[datetime, ...]) -> list[Path]:
    """Names begin with the time, so those that sort just after a file's come first."""
    files = sorted(_files(path, days), key=lambda file: (file.name < path.name, file.name))
    return files[:_NEIGHBOURS]


def _files(near: Path, days: tuple[datetime, ...]) -> Iterator[Path]:
    """Those beside this one, and those of these days in any time zone."""
    here = near.absolute().parent
    folders = [here]
    archived = here.name == "archived_sessions"
    if archived or (here.name.isdigit() and len(here.parents) > 2):
        tree = here.with_name("sessions") if archived else here.parents[2]
        around = (day + timedelta(shift) for day in days for shift in (0, -1, 1))
        folders += [tree / f"{day:%Y/%m/%d}" for day in around]
        folders.append(tree.parent / "archived_sessions")
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):
            yield from _listed(folder, folder.stat().st_mtime_ns)


@lru_cache(maxsize=64)
def _listed(folder: Path, changed: int) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.name.endswith(_ENDINGS))
