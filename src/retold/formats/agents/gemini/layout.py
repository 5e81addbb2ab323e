"""The marks of Gemini CLI's records, and its subagents: in a folder named by their parent's id."""

import contextlib
import re
from pathlib import Path
from typing import Any

from retold.errors import Unreadable
from retold.formats.helpers import descendants
from retold.formats.source import Source, leads_out

KINDS = ("user", "gemini", "info", "error", "warning")
_HEAD = {"sessionId", "startTime", "lastUpdated", "kind", "summary", "messages"}
_ID = re.compile(rb'"sessionId":\s*"([\w-]+)"')


def claims(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    if len(record) == 1:
        return not record.keys().isdisjoint(("$set", "$rewindTo", "$patch"))
    if "sessionId" in record:
        given = record.get("messages")
        said = [m for m in given if isinstance(m, dict)] if isinstance(given, list) else []
        # Early Qwen Code wrote the same document, with replies under its own name.
        return all(message.get("type") != "qwen" for message in said) and (
            "projectHash" in record
            or ("startTime" in record and record.keys() <= _HEAD)
            or any(message.get("type") in KINDS for message in said)
        )
    return record.get("type") in KINDS and {"id", "timestamp", "content"} <= record.keys()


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
