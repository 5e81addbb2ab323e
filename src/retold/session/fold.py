"""The fold: events in, one `Session` out. It does no I/O and takes one event at a time.

A finished file, a growing file and a live stream all come through here, which is why their
views cannot disagree. An event that refers to nothing known becomes a problem, never an error.
"""

from collections.abc import Iterable

from retold.model import events as e
from retold.session.amendments import extend
from retold.session.session import Run, Session
from retold.session.thread import HANDLERS, Thread

MAX_DEPTH = 50
"""Of subagents within subagents. Deeper ones are kept, as children of the root."""


def fold(events: Iterable[e.Event]) -> Session:
    folding = Fold()
    for event in events:
        folding.feed(event)
    return folding.session


class Fold:
    """Folds a session's events, and hands each subagent's to a fold of its own."""

    def __init__(self) -> None:
        self._root = Thread(e.Meta(""), None)
        self._threads: dict[str | None, Thread] = {None: self._root}
        self._events = self._root.session.events
        self._growing: dict[tuple[Thread, str, int], list[str]] = {}

    @property
    def session(self) -> Session:
        """The session so far. It is the same object each time, and later events change it."""
        self._settle()
        return self._root.session

    def thread(self, subagent: str | None = None) -> Thread:
        """The state of the session or of one subagent, for looking things up by id."""
        self._settle()
        return self._threads[subagent]

    def run_of(self, subagent: str | None = None) -> Run | None:
        """The latest run. Unlike `thread`, it is cheap enough to call between deltas."""
        thread = self._threads.get(subagent)
        return thread.run if thread else None

    @property
    def run_count(self) -> int:
        return len(self._root.session.runs)

    def feed(self, event: e.Event) -> None:
        self._events.append(event)
        thread = self._threads.get(event.subagent) or self._spawn(event)
        if type(event) is e.Delta:
            # Joining on every delta would make a long stream quadratic.
            self._growing.setdefault((thread, event.message, event.index), []).append(event.text)
            thread.touch(event, token=True)
            return
        if self._growing:
            self._settle()
        HANDLERS[type(event)](thread, event)

    def _settle(self) -> None:
        for (thread, message, index), pieces in self._growing.items():
            extend(thread, message, index, "".join(pieces))
        self._growing.clear()

    def _spawn(self, event: e.Event) -> Thread:
        assert event.subagent is not None
        meta = event.session if type(event) is e.Header else e.Meta(event.subagent)
        parent = self._threads.get(meta.parent.session if meta.parent else None, self._root)
        thread = Thread(meta, parent if parent.depth < MAX_DEPTH else self._root)
        self._threads[event.subagent] = thread
        return thread
