"""Where Claude Code keeps a session's subagents: beside it, or in a folder named after it."""

import contextlib
from functools import lru_cache
from pathlib import Path

from retold.errors import Unreadable
from retold.formats.claude_code.records import LINES, Line
from retold.formats.source import Source

_ENDINGS = (".jsonl", ".jsonl.gz", ".jsonl.zst")


def stem(path: Path) -> str:
    return path.name.partition(".jsonl")[0]


def agent_id(path: Path) -> str | None:
    """The id of the subagent whose file this is, going by its name."""
    return stem(path).removeprefix("agent-") if path.name.startswith("agent-") else None


def parts(path: Path) -> list[Path]:
    """The files of this session's subagents."""
    if agent_id(path) is not None:
        return []
    folder = path.parent / stem(path) / "subagents"
    nested = sorted(folder.rglob("agent-*")) if folder.is_dir() else []
    beside = _beside(path.parent, path.parent.stat().st_mtime_ns).get(stem(path), [])
    return [part for part in (*nested, *beside) if part.name.endswith(_ENDINGS)]


def owner(path: Path) -> str | None:
    """The id of the session that this file is a subagent of, going by its name and place."""
    if agent_id(path) is None:
        return None
    for folder in path.parents:
        if folder.name == "subagents":
            return folder.parent.name
    beside = _beside(path.parent, path.parent.stat().st_mtime_ns)
    return next((session for session, paths in beside.items() if path in paths), None)


@lru_cache(maxsize=256)
def _beside(folder: Path, changed: int) -> dict[str | None, list[Path]]:
    """Such a file names its session only inside, so each is opened, once for the whole folder."""
    found: dict[str | None, list[Path]] = {}
    for path in sorted(folder.glob("agent-*.jsonl*")):
        with contextlib.suppress(OSError, Unreadable):
            lines = (line for _, _, line in Source(path).records(LINES) if isinstance(line, Line))
            session = next((line.session_id for line in lines if line.session_id), None)
            found.setdefault(session, []).append(path)
    return found
