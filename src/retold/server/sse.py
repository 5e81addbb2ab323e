"""A subscriber's frames as Server-Sent Events."""

import logging
from collections.abc import AsyncIterator, Iterator

import anyio
import msgspec
from msgspec.structs import replace
from sse_starlette import EventSourceResponse

from retold.errors import Unreadable
from retold.server.following import Subscriber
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


def response(subscriber: Subscriber[bytes], seconds: float, new: bool) -> EventSourceResponse:
    """Stream until the server shuts down or the seconds are up, and then ask for a reconnect.

    A `new` subscriber is one that came without a cursor.
    """
    shutdown = anyio.Event()

    async def stop_in_time() -> None:
        with anyio.move_on_after(seconds):
            await shutdown.wait()
        subscriber.stop()

    async def body() -> AsyncIterator[bytes]:
        if new and subscriber.at_tip:
            # Without a cursor, it would miss a run that came and went while it was cut off.
            yield _event(subscriber.cursor, "cursor")
        try:
            while batch := await subscriber.batch():
                for chunk in _chunks(batch):
                    yield chunk
        except Unreadable as error:
            logging.getLogger("retold").error("%s", error)
            return
        yield _event(subscriber.cursor, "reconnect")

    return EventSourceResponse(
        body(),
        # Proxies that compress would hold frames back.
        headers={"Cache-Control": "no-store, no-transform"},
        ping=HEARTBEAT,
        sep="\n",
        data_sender_callable=stop_in_time,
        shutdown_event=shutdown,
        shutdown_grace_period=1,
    )


def _chunks(frames: list[bytes]) -> Iterator[bytes]:
    if len(frames) == 1 or sum(map(len, frames)) <= MAX_WRITE:
        yield b"".join(frames)
    else:
        yield from _chunks(frames[: len(frames) // 2])
        yield from _chunks(frames[len(frames) // 2 :])
