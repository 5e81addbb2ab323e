"""The files under some folders that may be logs. Paths are bytes here: there can be very many."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from retold.home import cache_folder

_ENDINGS = tuple(
    kind + packed for kind in (b".jsonl", b".json", b".har") for packed in (b"", b".gz", b".zst")
)
_NEVER_LOGS = frozenset({b".git", b".venv", b"node_modules", b"tool-results"})
_BESIDE_LOGS = re.compile(rb"\.meta\.json(\.|$)|^session_index\.jsonl")
_SUBAGENT = re.compile(r"/agent-[^/]+$|/chats/[^/]+/[^/]+$")


def listing(paths: Iterable[Path]) -> Iterator[bytes]:
    """Files that are named are listed whatever their names, and so is a folder that cannot be."""
    cache = os.fsencode(cache_folder().resolve())
    for path in paths:
        if path.is_dir():
            yield from _under(os.fsencode(path), cache)
        else:
            yield os.fsencode(path)


def descendants(path: Path, children: Callable[[Path], dict[str, Path]]) -> list[Path]:
    """The files of a session's subagents, and of theirs."""
    found = [path.absolute()]
    for parent in found:
        found += [child for child in children(parent).values() if child not in found]
    return found[1:]


def leads_out(path: Path, folder: Path) -> bool:
    """Whether a link takes this path out of a folder, which may itself be reached through one."""
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _under(root: bytes, cache: bytes) -> list[bytes]:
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
            if entry.is_dir(follow_symlinks=False):
                if name not in _NEVER_LOGS and entry.path != cache:
                    folders.append(entry.path)
            elif name.lower().endswith(_ENDINGS) and _may_be_log(entry, root):
                found.append(entry.path)
    return sorted(found)


def _may_be_log(entry: os.DirEntry[bytes], root: bytes) -> bool:
    """Opening a pipe would wait for ever. A broken link is listed, so that it is reported."""
    if _BESIDE_LOGS.search(entry.name):
        return False
    if entry.name.startswith(b"journal.") and b"subagents" in entry.path:
        return False
    if not entry.is_symlink():
        return entry.is_file()
    link = Path(os.fsdecode(entry.path))
    if not link.is_file():
        return not link.exists()
    # Its session refuses such a subagent, so it must not come back as a session of its own.
    return not (leads_out(link, Path(os.fsdecode(root))) and _is_subagent(link))


def _is_subagent(path: Path) -> bool:
    from retold.formats.agents.codex.layout import owner

    if path.name.startswith("rollout-"):
        return owner(path) is not None
    return bool(_SUBAGENT.search(path.absolute().as_posix()))
