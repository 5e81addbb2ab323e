"""Stream tokens. They are signed and not stored, so every worker with the secret accepts them."""

import hmac
import os
import re
from pathlib import Path

from retold.errors import RetoldError
from retold.home import write_private

_TOKEN = re.compile(r"([0-9]{1,15})\.[0-9a-f]{64}")


def issue(secret: bytes, thread: str, expires_ms: int) -> str:
    signature = hmac.digest(secret, f"stream {expires_ms} {thread}".encode(), "sha256")
    return f"{expires_ms}.{signature.hex()}"


def expiry(secret: bytes, thread: str, token: str) -> float | None:
    """When the token ends, in seconds since the epoch. None unless it was issued for the thread."""
    match = _TOKEN.fullmatch(token)
    if match and hmac.compare_digest(token, issue(secret, thread, int(match[1]))):
        return int(match[1]) / 1000
    return None


def shared_secret(folder: Path) -> bytes:
    """A random secret that the first worker leaves in the folder for the others."""
    from filelock import FileLock

    path = folder / ".stream-secret"
    try:
        if not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(folder / ".stream-secret.lock"):
                if not path.exists():
                    write_private(path, os.urandom(32).hex().encode())
        secret = path.read_bytes()
    except OSError as error:
        raise RetoldError(
            f"{path}: {error.strerror}. Stream tokens are signed with this file. "
            "Make the folder writable, or pass key= to sign them with that."
        ) from None
    if len(secret) < 32:
        raise RetoldError(f"{path}: too short to sign stream tokens. Delete it to get a new one.")
    return secret
