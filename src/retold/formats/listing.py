"""The files under some folders that may be logs. Paths are bytes here: there can be very many."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from retold.home import cache_folder

_ENDINGS = tuple(
    kind + packed for kind in (b".jsonl", b".json", b".har") for packed in (b"", b".gz", b".zst")
)
_NEVER_LOGS = frozenset({b".git", b".venv", b"node_modules", b"tool-results"})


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
            elif name.lower().endswith(_ENDINGS) and _may_be_log(entry):
                found.append(entry.path)
    return sorted(found)


def _may_be_log(entry: os.DirEntry[bytes]) -> bool:
    """Opening a pipe would wait for ever. A broken link is listed, so that it is reported."""
    if entry.name.endswith(b".meta.json"):
        return False
    return entry.is_file() or not Path(os.fsdecode(entry.path)).exists()
