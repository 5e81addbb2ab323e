"""Following logs. Each is read once for all its subscribers, who hold only a place in its frames.

The store is the only channel, so it makes no difference which process writes it.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from retold.session.frames import Done, Failed, Frame, Framer, Stale, pass_of
from retold.stores import Log, Store, off_loop
from retold.stores.follower import Follower
from retold.stores.opening import Location, log_at

T = TypeVar("T")

START = "0"
"""The cursor before a log's first frame."""
_MIN_PAUSE, _PAUSE_PER_SUBSCRIBER, _MAX_PAUSE = 0.02, 0.00004, 0.1
"""Seconds between looks at the logs. A write costs about the same however many frames it holds,
so a crowd is sent larger batches less often, which leaves the host app its share of the loop."""
_BATCH = 500


async def follow(
    path: Location,
    *,
    store: Location | Store | None = None,
    after: str = START,
    run: str | None = None,
    channels: Collection[str] = (),
) -> AsyncGenerator[Frame, None]:
    """A log's frames from its start, and then each new one, for as long as the caller listens.

    `after` is the `id` of a frame to resume from, and `run` the id of a run to start at. The log
    need not exist yet. With a `store`, `path` is its name there.
    """
    feeds = Feeds[Frame](lambda frame: frame)
    cursor = None if run is not None and after == START else after
    async with feeds.subscribe(log_at(path, store), cursor, run, channels) as subscriber:
        while batch := await subscriber.batch():
            for frame in batch:
                yield frame


class Feed(Generic[T]):
    """One log's frames so far, each in the form in which it is handed out."""

    def __init__(self, log: Log, encode: Callable[[Frame], T]) -> None:
        self.follower, self.encode = Follower(log), encode
        self._framer = Framer()
        self.subscribers: set[Subscriber[T]] = set()
        self.error: Exception | None = None
        self.reading = False
        self.nudge = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._clear()
        self.task = asyncio.create_task(self._pump())

    def _clear(self) -> None:
        self.entries: list[tuple[str | None, T]] = []
        self.cursors = [START]
        """For each place from 0 to the tip, the cursor that resumes there."""
        self.places = {START: 0}
        self.starts: dict[str, int] = {}
        """Where each run begins, by its id and by what its cursors share."""
        self.resting = 0
        """The place just after the last run that has ended."""

    async def catch_up(self) -> None:
        """Wait for a reading that starts now: a cursor may come from a worker that is ahead."""
        if self.error is None:
            self.nudge.set()
            await self._caught_up.wait()
        if self.error:
            raise self.error

    async def _pump(self) -> None:
        while self.error is None:
            await self.nudge.wait()
            caught_up, self._caught_up = self._caught_up, asyncio.Event()
            self.nudge.clear()
            self.reading = True
            try:
                self._add(*await off_loop(self._read))
            except Exception as error:
                self.error = error
                self._caught_up.set()
                self._wake()
            self.reading = False
            caught_up.set()

    def _read(self) -> tuple[list[tuple[Frame, T]], bool]:
        events, again, live = self.follower.read()
        if again:
            self._framer = Framer()
        frames = [frame for event in events for frame in self._framer.feed(event)]
        # Some sources never say that a run is over.
        if not live and (last := self._framer.finish()):
            frames += last
            self.follower.guessed = True
        return [(frame, self.encode(frame)) for frame in frames], again

    def _add(self, frames: list[tuple[Frame, T]], again: bool) -> None:
        # Or each who comes to wait for a log would wake all who are waiting.
        if replaced := again and self.entries:
            self._clear()
        for place, (frame, encoded) in enumerate(frames, len(self.entries)):
            if place == self.resting:
                self.starts[frame.run_id] = self.starts[pass_of(frame.id)] = place
            if isinstance(frame, Done | Failed):
                self.resting = place + 1
            self.entries.append((frame.channel, encoded))
            self.cursors.append(frame.id)
            self.places[frame.id] = place + 1
        if frames or replaced:
            self._wake()

    def _wake(self) -> None:
        for subscriber in self.subscribers:
            subscriber.wake.set()


class Subscriber(Generic[T]):
    def __init__(self, feed: Feed[T], cursor: str, channels: Collection[str]) -> None:
        self.cursor = cursor
        self.wake = asyncio.Event()
        self._feed = feed
        self._channels = frozenset([channels] if isinstance(channels, str) else channels)
        self._interrupted = False

    @property
    def at_tip(self) -> bool:
        return self.cursor == self._feed.cursors[-1]

    def interrupt(self) -> None:
        """Make the batch that is awaited now, or else the next, an empty one."""
        self._interrupted = True
        self.wake.set()

    async def batch(self) -> list[T]:
        """All that came since the last one, so a busy server writes less often."""
        if not self.at_tip:
            # Sending seldom blocks, so a long replay would keep everyone else waiting.
            await asyncio.sleep(0)
        while not self._interrupted:
            self.wake.clear()
            if self._feed.error:
                raise self._feed.error
            if self.at_tip:
                await self.wake.wait()
            elif batch := self._take():
                return batch
        self._interrupted = False
        return []

    def _take(self) -> list[T]:
        feed, wanted = self._feed, self._channels
        if (place := feed.places.get(self.cursor)) is None:
            self.cursor = feed.cursors[feed.starts.get(pass_of(self.cursor), 0)]
            return [feed.encode(Stale(id=self.cursor))]
        entries = feed.entries[place : place + _BATCH]
        self.cursor = feed.cursors[place + len(entries)]
        return [frame for channel, frame in entries if not wanted or channel in wanted]


class Feeds(Generic[T]):
    """The logs that somebody follows. A log's frames are dropped with its last subscriber."""

    def __init__(self, encode: Callable[[Frame], T]) -> None:
        self._encode = encode
        self._feeds: dict[Log, Feed[T]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def subscribe(
        self, log: Log, cursor: str | None, run: str | None, channels: Collection[str]
    ) -> AsyncIterator[Subscriber[T]]:
        """Start at the cursor, or else at the run, or else where no run is seen in part."""
        if (feed := self._feeds.get(log)) is None or feed.error:
            feed = self._feeds[log] = Feed(log, self._encode)
        if self._timer is None:
            self._poll()
        subscriber = Subscriber(feed, cursor or START, channels)
        feed.subscribers.add(subscriber)
        try:
            await feed.catch_up()
            if not cursor:
                subscriber.cursor = feed.cursors[feed.starts.get(run or "", feed.resting)]
            yield subscriber
        finally:
            feed.subscribers.remove(subscriber)
            if not feed.subscribers and self._feeds.get(log) is feed:
                self._feeds.pop(log).task.cancel()
            if not self._feeds and self._timer:
                self._timer.cancel()
                self._timer = None

    def _poll(self) -> None:
        for feed in self._feeds.values():
            if not feed.reading and feed.follower.due():
                feed.nudge.set()
        crowd = sum(len(feed.subscribers) for feed in self._feeds.values())
        pause = min(_MIN_PAUSE + _PAUSE_PER_SUBSCRIBER * crowd, _MAX_PAUSE)
        self._timer = asyncio.get_running_loop().call_later(pause, self._poll)
