"""A subscriber's frames as Server-Sent Events."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace
from sse_starlette import EventSourceResponse

from retold.chat.following import Subscriber
from retold.errors import Unreadable
from retold.session.frames import Frame, Stale

HEARTBEAT = 15
MAX_WRITE = 2**16
"""Bytes. This, or one larger frame, is all that is copied for a subscriber who stops reading."""

_encode = msgspec.json.Encoder().encode


def wire(frame: Frame) -> bytes:
    data = b"{}" if type(frame) is Stale else _encode(replace(frame, id=""))
    return _event(frame.id, frame.kind, data)


def _event(cursor: str, kind: str, data: bytes = b"{}") -> bytes:
    return b"id: %s\nevent: %s\ndata: %s\n\n" % (cursor.encode(), kind.encode(), data)


class _Shutdown(asyncio.Event):
    """The response sets it when the server stops. No task has to wait for it."""

    def __init__(self, subscriber: Subscriber[bytes]) -> None:
        super().__init__()
        self._subscriber = subscriber

    def set(self) -> None:
        super().set()
        self._subscriber.interrupt()


def response(subscriber: Subscriber[bytes], expires: float, new: bool) -> EventSourceResponse:
    """Stream until the server shuts down or the token expires, and then ask for a reconnect.

    A `new` subscriber is one that came without a cursor.
    """
    shutdown: Any = _Shutdown(subscriber)
    return EventSourceResponse(
        _body(subscriber, expires, new, shutdown),
        # Proxies that compress would hold frames back.
        headers={"Cache-Control": "no-store, no-transform"},
        # Its own heartbeat is one more task for each subscriber. With a crowd, the objects of
        # such tasks are what makes the garbage collector's pauses long.
        ping=0,
        shutdown_event=shutdown,
        shutdown_grace_period=1,
    )


async def _body(
    subscriber: Subscriber[bytes], expires: float, new: bool, shutdown: asyncio.Event
) -> AsyncIterator[bytes]:
    if new and subscriber.at_tip:
        # Without a cursor, it would miss a run that came and went while it was cut off.
        yield _event(subscriber.cursor, "cursor")
    while not shutdown.is_set() and (left := expires - time.time()) > 0:
        timer = asyncio.get_running_loop().call_later(min(HEARTBEAT, left), subscriber.interrupt)
        try:
            while batch := await subscriber.batch():
                for chunk in _chunks(batch):
                    yield chunk
        except Unreadable as error:
            logging.getLogger("retold").error("%s", error)
            return
        finally:
            timer.cancel()
        yield b": heartbeat\n\n"
    yield _event(subscriber.cursor, "reconnect")


def _chunks(frames: list[bytes]) -> Iterator[bytes]:
    if len(frames) == 1 or sum(map(len, frames)) <= MAX_WRITE:
        yield b"".join(frames)
    else:
        yield from _chunks(frames[: len(frames) // 2])
        yield from _chunks(frames[len(frames) // 2 :])
