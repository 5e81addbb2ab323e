"""Where retold keeps its own files: under `RETOLD_HOME`, else in the platform's folders."""

import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path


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


def write_private(path: Path, data: bytes, durable: bool = False) -> None:
    """Replace `path` in one step with an owner-only file, so a crash leaves the old or the new.

    A `durable` one is on the disk when this returns, and so survives a loss of power too.
    """
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/null must be written to, and never replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    made = list(takewhile(lambda folder: not folder.exists(), path.parents))
    for folder in reversed(made):
        folder.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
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
