"""Some facts come late: whose file a subagent's is, or that queued words were logged again.

So the reader's events are held until the last line, and revised before anyone sees them.
"""

from collections.abc import Iterable, Iterator

from retold.model.events import Event


class Revisions:
    def __init__(self) -> None:
        self._instead: dict[int, tuple[Event, ...]] = {}
        """By identity, since equal events can stand in several places."""

    def replace(self, event: Event, *instead: Event) -> None:
        self._instead[id(event)] = instead

    def applied(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if id(event) in self._instead:
                yield from self.applied(self._instead[id(event)])
            else:
                yield event
