"""A session's page, kept in step with its file. Only what has changed is drawn and sent again."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

from retold.chat.tail import Stamp, Tail, stamp_of
from retold.errors import Unreadable
from retold.formats import parts_of
from retold.model.events import Event
from retold.model.value import Json
from retold.reports.html.markup import Html
from retold.reports.html.session import PageRow, assembled, overview, rows
from retold.session.fold import Fold
from retold.session.frames import Frame


class _Part(NamedTuple):
    source: PageRow | Html
    html: Html
    revision: int
    """When it last changed."""


class _Folding:
    """Follows a tail for the whole session, and not for the chat's frames."""

    open = True
    """Between runs too, so that a last line with no newline is read once its writer has gone."""

    def __init__(self) -> None:
        self.fold = Fold()

    def feed(self, event: Event) -> list[Frame]:
        self.fold.feed(event)
        return []

    def finish(self) -> list[Frame]:
        return []


class Watched:
    """A revision is a time, so one that a page got from an earlier `Watched` is simply old."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._tail: Tail | None = None
        self._subagents: list[Stamp | None] = []
        self._parts: dict[str, _Part] = {}
        self._order: list[str] = []
        self._revision = self._reordered = self._drawn = 0
        self._rest_until = 0.0

    def page(self, home: str, changes: str) -> Html:
        with self._lock:
            self._refresh()
            html = {id: part.html for id, part in self._parts.items()}
            shown = [html[id] for id in self._order]
            live = f"{changes}&since={self._revision}"
            return assembled(self._folding.fold.session, html, shown, home, live)

    def changes(self, since: int) -> Json:
        """The parts that differ from that revision's, and the rows' order if that does."""
        with self._lock:
            if time.monotonic() >= self._rest_until:
                self._refresh()
            changed = {id: p.html.decode() for id, p in self._parts.items() if p.revision > since}
            order = self._order if self._reordered > since else None
            return {"revision": str(self._revision), "parts": changed, "order": order}

    def _start(self) -> _Folding:
        self._folding, self._drawn = _Folding(), -1
        return self._folding

    def _refresh(self) -> None:
        if not self._path.exists():
            raise Unreadable(f"{self._path}: the file is gone")
        began = time.monotonic()
        tail, self._tail = self._tail, None
        subagents = [stamp_of(part) for part in parts_of(self._path)]
        if tail is None or subagents != self._subagents:
            tail, self._subagents = Tail(self._path, self._start), subagents
        if tail.due():
            tail.read()
        # Kept only now, so that after an error the file is read from its start.
        self._tail = tail
        if (events := len(self._folding.fold.session.events)) != self._drawn:
            self._draw()
            self._drawn = events
        # However large and busy the file, following it takes at most half of a core.
        self._rest_until = 2 * time.monotonic() - began

    def _draw(self) -> None:
        session = self._folding.fold.session
        revision = max(time.time_ns(), self._revision + 1)
        shown = {row.id: row for row in rows(session)}
        sources: dict[str, PageRow | Html] = {**overview(session), **shown}
        parts = {}
        for id, source in sources.items():
            old = self._parts.get(id)
            if old is not None and old.source == source:
                # The new source is kept, so that an earlier reading of the file can be freed.
                parts[id] = _Part(source, old.html, old.revision)
            else:
                html = source if isinstance(source, bytes) else source.html()
                parts[id], self._revision = _Part(source, html, revision), revision
        if list(shown) != self._order:
            self._order, self._reordered, self._revision = list(shown), revision, revision
        self._parts = parts
