"""From what a user names to a store, a log or its session."""

import os

from retold import formats
from retold.errors import Unreadable
from retold.home import local_path
from retold.session.session import Session
from retold.stores import Log, Store

Location = str | os.PathLike[str]


def open_store(location: Location | Store) -> Store:
    """The store in a folder, which is made with its first log. A URL is refused."""
    from retold.stores.folder import Folder

    return Folder(local_path(location)) if isinstance(location, str | os.PathLike) else location


def log_at(name: Location, store: Location | Store | None = None) -> Log:
    """The log of this name in a store, or else at this path."""
    from retold.stores.folder import LogFile

    return LogFile(local_path(name)) if store is None else open_store(store).log(str(name))


def read(path: Location, *, store: Location | Store | None = None) -> Session:
    """The session in a file of any supported format, or in the log of this name in a store.

    Where a file holds several, one is named as `state.db/<id>`.
    """
    if store is None:
        return formats.read(local_path(path))
    if (log := log_at(path, store)).path:
        return formats.read(log.path)
    from retold.stores.follower import session_in

    if not (session := session_in(log)).events:
        raise Unreadable(f"{log}: there is no such log")
    session.format = "retold"
    return session
