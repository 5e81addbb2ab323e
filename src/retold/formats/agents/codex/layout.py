"""The marks of Codex's files, and how they find each other: by thread id, in a day's folder."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from retold.errors import Unreadable
from retold.formats.helpers import JSONL, descendants, objects
from retold.formats.source import Source, Stamp, file_stamp, leads_out
from retold.model.value import Json, Shape

ENVELOPES = frozenset(
    {"session_meta", "response_item", "event_msg", "turn_context", "compacted"}
    | {"token_usage_record", "world_state"}
    | {"inter_agent_communication", "inter_agent_communication_metadata"}
)
_START = rb'"name":\s*"spawn_agent"|"type":\s*"(?:EnteredReviewMode|entered_review_mode)"'
_NAMED = rb'(?:\\"agent_id\\":\s*\\|"(?:agent_|new_)?thread_id":\s*)"([\w-]+)'
_TIME = rb'"timestamp":\s*"(\d{4}-\d\d-\d\d)'
_DAY = re.compile(r"\d{4}/\d\d/\d\d$")
_REVERTED = re.compile(r"rollout-[\d-]{10}T[\d-]{8}-([\da-f-]{36})_([\da-f-]{36})\.jsonl")
_NEIGHBOURS = 200
"""How many files may be opened in search of a thread that no file is named after."""
_SEARCH_LASTS = 5
"""Seconds for which a search of the days' folders holds, unless the latest of them changes."""


class HistoryBase(Shape):
    thread_id: str
    end_ordinal_exclusive: int


class Opening(Shape):
    """A file's first record, which says whose it is."""

    id: str
    timestamp: Any = None
    cwd: str | None = None
    cli_version: str | None = None
    model_provider: str | None = None
    source: Any = None
    git: Any = None
    base_instructions: Any = None
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    agent_path: str | None = None
    history_mode: Any = None
    history_base: HistoryBase | None = None
    subagent_history_start_ordinal: int | None = None

    @property
    def spawned_by(self) -> str | None:
        match self.source:
            case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
                return parent
        return self.parent_thread_id

    @property
    def task_name(self) -> str | None:
        """What the call that started it named it."""
        match self.source:
            case {"subagent": {"thread_spawn": {"agent_path": str(path)}}}:
                return path.rpartition("/")[2]
        return self.agent_path and self.agent_path.rpartition("/")[2]

    @property
    def role(self) -> str:
        """Codex starts subagents of its own, as for a `review`. A call's are `thread_spawn`."""
        match self.source:
            case {"subagent": str(role)} | {"subagent": {"other": str(role)}}:
                return role
        return "thread_spawn"


def claims(record: Json) -> bool:
    kind = record.get("type")
    if kind is None:
        return record.get("record_type") == "state" or _is_legacy_opening(record)
    return isinstance(kind, str) and kind in ENVELOPES and isinstance(record.get("payload"), dict)


def _is_legacy_opening(record: Json) -> bool:
    return {"id", "timestamp"} <= record.keys() <= {"id", "timestamp", "instructions", "git"}


def owner(path: Path) -> str | None:
    """How the name ends of this thread's first file, or else of the thread's that spawned it."""
    if not path.name.startswith("rollout-"):
        return None
    opening = opening_in(path)
    first = rollouts(path)[0] if _REVERTED.match(path.name) else path
    if first.name != path.name:
        return first.name.partition(".")[0]
    return opening.spawned_by if opening else None


def parts(path: Path) -> list[Path]:
    return descendants(path, _parts) if path.name.startswith("rollout-") else []


def _parts(path: Path) -> dict[str, Path]:
    own = rollouts(path)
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
    files = (tree.with_name(f"session_index{ending}") for ending in JSONL)
    return [file for file in files if file.is_file() and not leads_out(file, tree.parent)]


def title(thread: str, near: Path) -> str | None:
    return next((_titles(file, file_stamp(file)).get(thread) for file in _title_files(near)), None)


def rollouts(path: Path) -> list[Path]:
    """The files of this one's thread, in order. Each revert starts another."""
    opening = opening_in(path)
    if opening is None or (opening.history_mode != "paginated" and not opening.history_base):
        return [path]
    thread = opening.id
    folders = _revert_folders(path, thread)
    found = {id: file for at in folders for id, file in _listing(at).reverts.get(thread, ())}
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
    return _opening(path, file_stamp(path))


@lru_cache(maxsize=64)
def _opening(path: Path, stamp: Stamp | None) -> Opening | None:
    for record in islice(objects(path, claims), 3):
        if record.get("type") in ("session_meta", None):
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(record.get("payload", record), Opening)
    return None


@lru_cache(maxsize=64)
def _spawns(path: Path, size: int) -> tuple[tuple[datetime, ...], tuple[str, ...]]:
    """The day of each call or review that starts a subagent, and the ids that follow."""
    days, ids = [], []
    with contextlib.suppress(OSError, EOFError, Unreadable):
        for line in Source(path).lines():
            marked = b'"spawn_agent"' in line or b'Mode"' in line or b'_mode"' in line
            if marked and re.search(_START, line):
                day = re.search(_TIME, line)
                with contextlib.suppress(ValueError):
                    days.append(datetime.fromisoformat(day[1].decode()) if day else datetime.now())
            elif days:
                ids += re.findall(_NAMED, line)
    return tuple(days), tuple(id.decode() for id in dict.fromkeys(ids))


@lru_cache(maxsize=4)
def _titles(index: Path, stamp: Stamp | None) -> dict[str, str]:
    found = {}
    for entry in objects(index, lambda record: "thread_name" in record):
        match entry:
            case {"id": str(thread), "thread_name": str(name)}:
                found[thread] = name
    return found


def _named(near: Path, thread: str) -> Path | None:
    day = created(thread)
    files = _files(near, (day,) if day else (), thread)
    return next((file for file in files if is_inside(file, near)), None)


def _neighbours(path: Path, days: tuple[datetime, ...]) -> list[Path]:
    """Names begin with the time, so those that sort just after a file's come first."""
    files = sorted(_files(path, days), key=lambda file: (file.name < path.name, file.name))
    return [file for file in files[:_NEIGHBOURS] if is_inside(file, path)]


@lru_cache(maxsize=64)
def _tree_above(here: Path) -> Path | None:
    if here.name == "archived_sessions":
        return here.with_name("sessions")
    return here.parents[2] if _DAY.search(here.as_posix()) and here.parents[2].name else None


def _tree(near: Path) -> Path | None:
    """The `sessions` folder of the Codex home that this file is in."""
    return _tree_above(near.absolute().parent)


def _files(near: Path, days: tuple[datetime, ...], ending: str = "") -> Iterator[Path]:
    """Those beside this one, and those of these days in any time zone."""
    folders = [near.absolute().parent]
    if tree := _tree(near):
        around = (day + timedelta(shift) for day in days for shift in (0, -1, 1))
        folders += [tree / f"{day:%Y/%m/%d}" for day in around]
        folders.append(tree.with_name("archived_sessions"))
    for folder in dict.fromkeys(folders):
        names = _listing(folder).names
        yield from (folder / name for name in names if name.partition(".")[0].endswith(ending))


def _revert_folders(near: Path, thread: str) -> list[Path | str]:
    """There may be a folder for each day of years, so threads share their searches."""
    here = near.absolute().parent
    if (tree := _tree(near)) is None:
        return [here]
    latest = str(tree)
    for _ in ("year", "month", "day"):
        latest += "".join(f"/{name}" for name in _listing(latest).numbers[-1:])
    state = (latest, file_stamp(latest), time.monotonic() // _SEARCH_LASTS)
    month = f"{start - timedelta(1):%Y/%m}" if (start := created(thread)) else ""
    return [*_search(tree, month, state).get(thread, ()), tree.with_name("archived_sessions"), here]


@lru_cache(maxsize=64)
def _search(tree: Path, month: str, state: object) -> dict[str, list[str]]:
    """By thread, the folders from this month on that hold its reverts."""
    days = [""]
    for _ in ("year", "month", "day"):
        below = (f"{day}{name}/" for day in days for name in _listing(f"{tree}/{day}").numbers)
        days = [day for day in below if day >= month[: len(day)]]
    found: dict[str, list[str]] = {}
    for folder in (f"{tree}/{day}" for day in days):
        for thread in _listing(folder).reverts:
            found.setdefault(thread, []).append(folder)
    return found


class _Listing(NamedTuple):
    names: list[str]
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
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    # Opening a pipe would wait for ever.
    names = [
        entry.name
        for entry in entries
        if entry.name.endswith(JSONL) and (entry.is_file() or not Path(entry).is_fifo())
    ]
    reverts: dict[str, list[tuple[str, Path]]] = {}
    for name in names:
        if named := _REVERTED.match(name):
            reverts.setdefault(named[1], []).append((named[2], Path(folder, name)))
    return _Listing(names, reverts, [entry.name for entry in entries if entry.name.isdigit()])
