"""Where retold keeps its own files: under `RETOLD_HOME`, else in the platform's folders."""

import os
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from retold.errors import RetoldError


def data_folder() -> Path:
    """For what cannot be rebuilt: recordings, the archive, the user's prices."""
    if home := os.environ.get("RETOLD_HOME"):
        return Path(home).expanduser()
    import platformdirs

    return platformdirs.user_data_path("retold", appauthor=False)


def cache_folder() -> Path:
    """For what may be deleted at any time."""
    if os.environ.get("RETOLD_HOME"):
        return data_folder() / "cache"
    import platformdirs

    return platformdirs.user_cache_path("retold", appauthor=False)


def local_path(given: str | os.PathLike[str]) -> Path:
    """A path that the user gave. Of a URL only the scheme is told: it may hold a password."""
    # `Path` makes one slash of two. A single letter is a drive on Windows.
    if url := re.match(r"[A-Za-z][\w+.:-]+:(?=[/\\])", os.fspath(given)):
        raise RetoldError(f"{url[0]}//...: retold has no store at such a URL. Name a path.")
    return Path(given).expanduser()


def write_private(
    path: Path, data: bytes, durable: bool = False, draft: Path | None = None
) -> None:
    """Replace `path` in one step with an owner-only file, so a crash leaves the old or the new.

    A `durable` one is on the disk when this returns, and so survives a loss of power too.
    `draft` is where it is written first, for a caller who must find what a crash left there.
    """
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/null must be written to, and never replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    made = list(takewhile(lambda folder: not folder.exists(), path.parents))
    for folder in reversed(made):
        folder.mkdir(mode=0o700, exist_ok=True)
    draft = draft or path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
        for new in (path, *made) if durable else ():
            sync_folder(new.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def sync_folder(folder: Path) -> None:
    """A new file's name is on the disk only once its folder is. Not every system can do this."""
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
