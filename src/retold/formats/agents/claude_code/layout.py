"""The marks of Claude Code's lines, and where it keeps a session's subagents."""

import contextlib
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from retold.errors import Unreadable
from retold.formats.helpers import JSONL, objects
from retold.formats.source import Source, leads_out
from retold.model.value import Json

TREE = frozenset({"user", "assistant", "system", "attachment", "progress"})
SPOKEN = ("user", "assistant")
TITLES = ("summary", "ai-title", "custom-title")
"""From the weakest to the strongest."""
BOOKKEEPING = frozenset(
    {
        *("file-history-snapshot", "queue-operation", "permission-mode", "mode", "last-prompt"),
        *("atis-latch", "agent-name", "agent-color", "agent-setting", "tag", "pr-link"),
        *("attribution-snapshot", "worktree-state", "task-summary"),
    }
)
_SYSTEM = (
    *("compact_boundary", "microcompact_boundary", "api_error", "turn_duration"),
    *("stop_hook_summary", "local_command", "informational", "bridge_status", "away_summary"),
)


def claims(record: Json) -> bool:
    """Qwen Code's lines have the same envelope, so that alone is no mark."""
    kind, message = record.get("type"), record.get("message")
    if kind in SPOKEN:
        keys = message.keys() if isinstance(message, dict) else set()
        return bool(keys & {"content", "usage"}) and "parts" not in keys
    if kind == "system" and (record.get("subtype") not in _SYSTEM or "systemPayload" in record):
        return False
    return is_whole(record)


def is_whole(record: Json) -> bool:
    """Progress lines nest copies of messages, but those lack the keys asked for here."""
    kind = record.get("type")
    if not isinstance(kind, str):
        return False
    if kind in TREE:
        return "parentUuid" in record or ("sessionId" in record and "uuid" in record)
    keys = ("sessionId", "leafUuid", "messageId")
    return (kind in BOOKKEEPING or kind in TITLES) and any(key in record for key in keys)


class Subagents(NamedTuple):
    """What a session's folder holds of its subagents, by their ids."""

    logs: dict[str, Path]
    notes: dict[str, Path]
    """The `.meta.json` files."""
    workflows: dict[str, list[Path]]
    """The files of each run of a workflow, by the run's id."""
    outside: list[Path]
    """Links that lead out of the folder, and are not followed."""


def stem(path: Path) -> str:
    return path.name.partition(".jsonl")[0]


def agent_id(path: Path) -> str | None:
    """The id of the subagent whose log or notes this is, going by its name."""
    name = stem(path).partition(".meta.json")[0]
    return name.removeprefix("agent-") if name.startswith("agent-") else None


def subagents(path: Path) -> Subagents:
    found = Subagents({}, {}, {}, [])
    if agent_id(path) is not None:
        return found
    beside = _beside(path.parent, path.parent.stat().st_mtime_ns).get(stem(path), [])
    for file in (*_kept(path, "subagents", found.outside), *beside):
        if file.parent.parent.name == "workflows":
            found.workflows.setdefault(file.parent.name, []).append(file)
        if (agent := agent_id(file)) is None:
            continue
        if file.name.endswith(JSONL):
            found.logs[agent] = file
        elif ".meta.json" in file.name:
            found.notes[agent] = file
    return found


def parts(path: Path) -> list[Path]:
    """The logs of this session's subagents."""
    return list(subagents(path).logs.values())


def attachments(path: Path) -> list[Path]:
    """This session's files that are no logs: long tool outputs, notes on subagents, workflows."""
    folders = ("subagents", "tool-results", "workflows")
    files = (file for name in folders for file in _kept(path, name, []))
    return [file for file in files if agent_id(file) is None or not file.name.endswith(JSONL)]


def owner(path: Path) -> str | None:
    """The id of the session that this file is a subagent of, going by its name and place."""
    if agent_id(path) is None:
        return None
    for folder in path.parents:
        if folder.name == "subagents":
            return folder.parent.name
    beside = _beside(path.parent, path.parent.stat().st_mtime_ns)
    return next((session for session, paths in beside.items() if path in paths), "")


def call_noted(notes: Path) -> str | None:
    """The id of the call that started a subagent, which later versions note."""
    with contextlib.suppress(OSError, EOFError, Unreadable):
        match Source(notes).document:
            case {"toolUseId": str(call)}:
                return call
    return None


def agents_of(workflow: list[Path]) -> list[str]:
    """The subagents that left a file in a workflow's folder, or that its journal names."""
    agents = [agent for file in workflow if (agent := agent_id(file))]
    for journal in (file for file in workflow if stem(file) == "journal"):
        named = (entry.get("agentId") for entry in objects(journal, lambda r: "agentId" in r))
        agents += [agent for agent in named if agent and isinstance(agent, str)]
    return list(dict.fromkeys(agents))


def _kept(session: Path, name: str, outside: list[Path]) -> Iterator[Path]:
    """The files under one of a session's folders. Links that lead out are put in `outside`."""
    top = session.parent / stem(session) / name
    if not top.is_dir():
        return
    if leads_out(top, session.parent):
        outside.append(top)
        return
    for folder, folders, files in os.walk(top):
        folders.sort()
        for path in (Path(folder, entry) for entry in (*sorted(files), *folders)):
            if path.is_symlink() and leads_out(path, session.parent):
                outside.append(path)
            elif path.is_file():
                yield path


@lru_cache(maxsize=256)
def _beside(folder: Path, changed: int) -> dict[str | None, list[Path]]:
    """Such a file names its session only inside, so each is opened, once for the whole folder."""
    found: dict[str | None, list[Path]] = {}
    for path in sorted(folder.glob("agent-*.jsonl*")):
        if path.is_file() and not leads_out(path, folder):
            named = (line.get("sessionId") for line in objects(path, is_whole))
            found.setdefault(next(map(str, filter(None, named)), None), []).append(path)
    return found
