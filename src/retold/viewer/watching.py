"""A session's page, kept in step with its log. Only what has changed is drawn and sent again."""

import threading
import time
from typing import NamedTuple

from retold.errors import Unreadable
from retold.model.value import Json
from retold.reports.html.markup import Html
from retold.reports.html.session import PageRow, assembled, overview, rows
from retold.session.fold import Fold
from retold.stores import Log
from retold.stores.follower import Follower


class _Drawn(NamedTuple):
    source: PageRow | Html
    html: Html
    revision: int
    """When it last changed."""


class Watched:
    """A revision is a time, so one that a page got from an earlier `Watched` is simply old."""

    def __init__(self, log: Log) -> None:
        self._lock = threading.Lock()
        self._follower = Follower(log)
        self._fold = Fold()
        self._parts: dict[str, _Drawn] = {}
        self._order: list[str] = []
        self._revision = self._reordered = self._drawn = 0
        self._rest_until = 0.0

    def page(self, home: str, changes: str) -> Html:
        with self._lock:
            self._refresh()
            html = {id: part.html for id, part in self._parts.items()}
            shown = [html[id] for id in self._order]
            live = f"{changes}&since={self._revision}"
            return assembled(self._fold.session, html, shown, home, live)

    def changes(self, since: int) -> Json:
        """The parts that differ from that revision's, and the rows' order if that does."""
        with self._lock:
            if time.monotonic() >= self._rest_until:
                self._refresh()
            changed = {id: p.html.decode() for id, p in self._parts.items() if p.revision > since}
            order = self._order if self._reordered > since else None
            return {"revision": str(self._revision), "parts": changed, "order": order}

    def _refresh(self) -> None:
        began = time.monotonic()
        events, again, _ = self._follower.read()
        if again:
            self._fold, self._drawn = Fold(), 0
        for event in events:
            self._fold.feed(event)
        if not (count := len(self._fold.session.events)):
            raise Unreadable(f"{self._follower.log}: the file is gone, or empty")
        if count != self._drawn:
            self._draw()
            self._drawn = count
        # However large and busy the file, following it takes at most half of a core.
        self._rest_until = 2 * time.monotonic() - began

    def _draw(self) -> None:
        session = self._fold.session
        revision = max(time.time_ns(), self._revision + 1)
        shown = {row.id: row for row in rows(session)}
        sources: dict[str, PageRow | Html] = {**overview(session), **shown}
        parts = {}
        for id, source in sources.items():
            old = self._parts.get(id)
            if old is not None and old.source == source:
                # The new source is kept, so that an earlier reading of the file can be freed.
                parts[id] = _Drawn(source, old.html, old.revision)
            else:
                html = source if isinstance(source, bytes) else source.html()
                parts[id], self._revision = _Drawn(source, html, revision), revision
        if list(shown) != self._order:
            self._order, self._reordered, self._revision = list(shown), revision, revision
        self._parts = parts
