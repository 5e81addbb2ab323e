"""The viewer's addresses. All that a page shows is in its address, so any view can be linked to.

A request names a session by a key, and never by a path.
"""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypeVar, cast
from urllib.parse import quote, urlencode

from retold.formats import file_of
from retold.index import queries
from retold.index.filters import FilterOptions
from retold.index.queries import Listed, Listing, Match, UsageReport

T = TypeVar("T", Listed, Match)


def key_of(path: str) -> str:
    """Sessions of different files can share an id, so a link names the file."""
    return sha256(path.encode()).hexdigest()[:16]


class Sessions:
    def __init__(self, paths: Sequence[Path]) -> None:
        """With no paths, it holds what is in the usual folders."""
        self._roots = [path.resolve() for path in paths]
        self._files: dict[str, Path] = {}
        self._refused = False

    def listing(self, filters: FilterOptions) -> Listing:
        found = queries.ls(*self._roots, **filters)
        return Listing(self._admitted(found.sessions), found.skipped)

    def search(self, text: str, filters: FilterOptions) -> list[Match]:
        return self._admitted(queries.search(text, *self._roots, **filters).matches)

    def usage(self, by: str, filters: FilterOptions) -> UsageReport:
        """Of the sessions that a listing has admitted. Whole folders are quicker to ask about."""
        paths = [Path(one.path) for one in self.listing({}).sessions] if self._refused else []
        return queries.usage(*paths or self._roots, by=by, **filters)

    def threads(self) -> dict[str, Path]:
        """By session id and, as `retold.asgi` names them, by file name. The latest wins."""
        files = [(one.id, Path(one.path)) for one in reversed(self.listing({}).sessions)]
        return {path.stem: path for _, path in files} | dict(files)

    def file(self, name: str) -> Path | None:
        """The file with this key, or else of the session with this id or its unique start."""
        if name not in self._files:
            threads = self.threads()
            begun = {path for id, path in threads.items() if id.startswith(name)}
            if name in threads or len(begun) == 1:
                return threads.get(name) or begun.pop()
        path = self._files.get(name)
        return path if path and self._is_inside(path) else None

    def _admitted(self, found: list[T]) -> list[T]:
        paths = {one.path for one in found}
        inside = {path for path in paths if self._is_inside(Path(path))}
        self._refused |= inside != paths
        self._files.update((key_of(path), Path(path)) for path in inside)
        return [one for one in found if one.path in inside]

    def _is_inside(self, path: Path) -> bool:
        """A link in a folder that was named could lead out of it."""
        if not self._roots or not (file := file_of(path)).is_symlink():
            return True
        return any(map(Path(os.path.realpath(file)).is_relative_to, self._roots))


class Address(NamedTuple):
    token: str
    query: Mapping[str, str] = {}

    @property
    def filters(self) -> FilterOptions:
        return cast(
            FilterOptions,
            {name: self.get(name) for name in FilterOptions.__annotations__ if self.get(name)},
        )

    def get(self, name: str) -> str:
        return self.query.get(name, "")

    def number(self, name: str) -> int:
        text = self.get(name)
        return int(text) if text.isdecimal() and len(text) < 30 else 0

    def to(self, path: str, **query: str) -> str:
        given = {name: value for name, value in query.items() if value}
        return f"{quote(path)}?{urlencode(given | {'token': self.token})}"

    def changed(self, **query: str) -> str:
        """The list as it is now, from its first page, but for these."""
        kept = {name: self.get(name) for name in ("q", "sort", *FilterOptions.__annotations__)}
        return self.to("/", **kept | query)

    def session(self, path: str, find: str = "") -> str:
        return self.to(f"/sessions/{key_of(path)}", find=find)
