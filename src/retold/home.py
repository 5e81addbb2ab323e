"""Where retold keeps its own files: under `RETOLD_HOME`, else in the platform's folders."""

import os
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


def write_private(path: Path, data: bytes) -> None:
    """Replace `path` in one step with an owner-only file, so a crash leaves the old or the new."""
    if path.exists() and not path.is_file():
        # A pipe or a device such as /dev/null must be written to, and never replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
