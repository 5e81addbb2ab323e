"""Gemini CLI keeps a session's subagents in a folder of `chats` that is named by its id."""

import contextlib
import re
from pathlib import Path

from retold.errors import Unreadable
from retold.formats.agents.faults import descendants
from retold.formats.source import Source, leads_out

_ID = re.compile(rb'"sessionId":\s*"([\w-]+)"')


def owner(path: Path) -> str | None:
    """As much of the parent's id as its file's name ends with."""
    path = path.absolute()
    if path.parent.parent.name != "chats":
        return None
    folder = path.parent.name
    return folder if any(path.parent.parent.glob(f"*/{folder}.json*")) else folder[:8]


def parts(path: Path) -> list[Path]:
    return descendants(path, children) if "chats" in path.absolute().parts[-3:-1] else []


def children(path: Path) -> dict[str, Path]:
    """By id."""
    chats, files = _files(path)
    return {id_of(file): file for file in files if not leads_out(file, chats) and file.is_file()}


def links_out(path: Path) -> list[Path]:
    """What would be its subagents' files, but for a link that leads out of `chats`."""
    chats, files = _files(path)
    return [file for file in files if leads_out(file, chats)]


def id_of(subagent: Path) -> str:
    return subagent.name.partition(".")[0]


def _files(path: Path) -> tuple[Path, list[Path]]:
    path = path.absolute()
    chats = path.parent.parent if path.parent.parent.name == "chats" else path.parent
    with contextlib.suppress(OSError, EOFError, Unreadable), Source(path).open() as file:
        if (id := _ID.search(file.read(1024))) and (folder := chats / id[1].decode()).is_dir():
            return chats, [folder] if leads_out(folder, chats) else sorted(folder.glob("*.json*"))
    return chats, []
