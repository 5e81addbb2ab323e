"""The viewer's addresses. All that a page shows is in its address, so any view can be linked to."""

from collections.abc import Mapping
from typing import NamedTuple, cast
from urllib.parse import quote, urlencode

from retold.catalog.filters import Given
from retold.server.viewer.shelf import key_of


class Address(NamedTuple):
    token: str
    query: Mapping[str, str] = {}

    @property
    def filters(self) -> Given:
        return cast(
            Given, {name: self.get(name) for name in Given.__annotations__ if self.get(name)}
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
        kept = {name: self.get(name) for name in ("q", "sort", *Given.__annotations__)}
        return self.to("/", **kept | query)

    def session(self, path: str, find: str = "") -> str:
        return self.to(f"/sessions/{key_of(path)}", find=find)
