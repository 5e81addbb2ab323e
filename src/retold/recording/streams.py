"""HTTP responses that are recorded as they are read, and those that come from a recording.

A body is read once: OpenAI's SDK iterates a second time to drain it, and must not start over.
"""

from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from inspect import isasyncgen
from typing import Any, Self

import httpx2

from retold.recording.exchange import Exchange
from retold.recording.tape import Answer


def tapped(response: httpx2.Response, exchange: Exchange | None) -> httpx2.Response:
    if exchange is None:
        return response
    exchange.respond(response.status_code, response.headers, str(response.request.url))
    if response.is_closed:
        # A mock transport or an event hook has read it already.
        exchange.feed(response.content)
        exchange.finish(whole=True)
    else:
        response.stream = _Tap(response, exchange)
    return response


class _Tap(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Each chunk goes on as it comes, as soon as it is on record."""

    def __init__(self, response: httpx2.Response, exchange: Exchange) -> None:
        self._exchange = exchange
        self._stream: Any = response.stream
        self._chunks: Any = None
        self._encoded: httpx2.Response | None = None
        if "content-encoding" in response.headers:
            # The body is decompressed once, here, and the caller's response says so.
            self._encoded = httpx2.Response(
                200, headers=response.headers.copy(), stream=self._stream, request=response.request
            )
            del response.headers["content-encoding"]
            response.headers.pop("content-length", None)

    @property
    def elapsed(self) -> object:
        """The response looks for this on its stream."""
        return getattr(self._stream, "elapsed", None)

    def __iter__(self) -> Self:
        if self._chunks is None:
            self._chunks = self._encoded.iter_bytes() if self._encoded else iter(self._stream)
        return self

    def __aiter__(self) -> Self:
        if self._chunks is None:
            self._chunks = self._encoded.aiter_bytes() if self._encoded else aiter(self._stream)
        return self

    def __next__(self) -> bytes:
        try:
            chunk: bytes = next(self._chunks)
        except BaseException as error:
            self._stopped(error)
            raise
        self._exchange.feed(chunk)
        return chunk

    async def __anext__(self) -> bytes:
        try:
            chunk: bytes = await anext(self._chunks)
        except BaseException as error:
            self._stopped(error)
            raise
        self._exchange.feed(chunk)
        return chunk

    def close(self) -> None:
        try:
            self._exchange.finish()
        finally:
            self._stream.close()

    async def aclose(self) -> None:
        try:
            self._exchange.finish()
        finally:
            # Another task may be waiting in it for a chunk.
            if isasyncgen(self._chunks) and not self._chunks.ag_running:
                await self._chunks.aclose()
            await self._stream.aclose()

    def _stopped(self, error: BaseException) -> None:
        whole = isinstance(error, StopIteration | StopAsyncIteration)
        self._exchange.finish(None if whole else error, whole)


def played(answer: Answer, request: httpx2.Request) -> httpx2.Response:
    """The response as it was, or the exception that came in its place."""
    if answer.status is None:
        raise _failure(answer, request)
    body = _Played(answer.body, _failure(answer, request) if answer.failure else None)
    response = httpx2.Response(answer.status, headers=answer.headers, stream=body, request=request)
    response.elapsed = timedelta()
    return response


def _failure(answer: Answer, request: httpx2.Request) -> Exception:
    kind = getattr(httpx2, answer.failure or "", None)
    if not (isinstance(kind, type) and issubclass(kind, httpx2.RequestError)):
        kind = httpx2.ReadError
    return kind("as it was when recorded", request=request)


class _Played(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, body: bytes, failure: Exception | None) -> None:
        self._chunks, self._failure = iter([body]), failure

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        if self._failure:
            raise self._failure

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
