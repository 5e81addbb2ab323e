"""HTTP clients that record model traffic to the recorder whose `with` block they are called in.

A body is read once: OpenAI's SDK iterates a second time to drain it, and must not start over.
"""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from inspect import isasyncgen
from typing import Any, Self, cast

import httpx2

from retold.capture.tape import Answer, Answerer
from retold.capture.traffic import Intercepted, LiveExchange, Traffic
from retold.recording.recorder import current, journal_of, setting

_aside = ContextVar("retold_aside", default=False)
_answerer: ContextVar[Answerer | None] = ContextVar("retold_answerer", default=None)
_answering: list[Answerer] = []
"""Those of all the blocks that are open in this process."""

# What the providers' SDKs give the clients that they make themselves.
_DEFAULTS: dict[str, Any] = {
    "timeout": httpx2.Timeout(600, connect=5),
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
    "follow_redirects": True,
}


def http_client(**options: Any) -> "Client":
    """An `httpx2.Client`, with its options, to build once and give to a provider's SDK."""
    return Client(**_DEFAULTS | options)


def async_http_client(**options: Any) -> "AsyncClient":
    """As `http_client`, for an async SDK."""
    return AsyncClient(**_DEFAULTS | options)


def aside() -> AbstractContextManager[None]:
    """Requests in this block are billed, but are no part of the chat: titles, guardrails."""
    return setting(_aside, True)


@contextmanager
def answered_by(answerer: Answerer) -> Iterator[None]:
    """While this block is open the clients send nothing, to any address. They still record."""
    _answering.append(answerer)
    try:
        with setting(_answerer, answerer):
            yield
    finally:
        _answering.remove(answerer)


def current_answerer() -> Answerer | None:
    """A thread inherits no block, and its requests must not go out, so it gets the latest."""
    return _answerer.get() or next(iter(_answering[-1:]), None)


class _Rebuildable:
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.built_with = options
        """Connections cannot be sent to an eval's worker, so it builds another from these."""


class Client(_Rebuildable, httpx2.Client):
    """An `httpx2.Client` that records what it sends to a model."""

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        response = self.relay(request, _traffic(), _aside.get(), current_answerer(), **options)
        if not stream:
            try:
                response.read()
            finally:
                response.close()
        return response

    def relay(
        self,
        request: httpx2.Request,
        traffic: Traffic | None,
        aside: bool,
        answerer: Answerer | None,
        **options: Any,
    ) -> httpx2.Response:
        """As `send` with `stream`, and with nothing taken from the context."""
        with _passing(request, traffic, aside, answerer) as (exchange, response):
            return tapped(response or super().send(request, stream=True, **options), exchange)


class AsyncClient(_Rebuildable, httpx2.AsyncClient):
    """An `httpx2.AsyncClient` that records what it sends to a model."""

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        with _passing(request, _traffic(), _aside.get(), current_answerer()) as (
            exchange,
            response,
        ):
            response = response or await super().send(request, stream=True, **options)
            response = tapped(response, exchange)
        if not stream:
            try:
                await response.aread()
            finally:
                if not response.is_closed:
                    await response.aclose()
        return response


def _traffic() -> Traffic | None:
    if (recorder := current.get()) is None:
        return None
    journal = journal_of(recorder)
    with journal.lock:
        if journal.closed:
            logging.getLogger("retold").warning(
                "a request is not recorded, since its `retold.record` block has ended: "
                "await the task inside the block"
            )
        elif journal.capture is None:
            journal.capture = Traffic.into(journal, block=True)
        return cast(Traffic | None, journal.capture)


@contextmanager
def _passing(
    request: httpx2.Request, traffic: Traffic | None, aside: bool, answerer: Answerer | None
) -> Iterator[tuple[LiveExchange | None, httpx2.Response | None]]:
    """Record the request and any failure to get a response. A response is the answerer's."""
    if not (traffic or answerer):
        yield None, None
        return
    intercepted = Intercepted(request, aside)
    exchange = traffic.begin(intercepted) if traffic else None
    try:
        yield exchange, played(answerer(intercepted.ask), request) if answerer else None
    except BaseException as error:
        if exchange:
            exchange.finish(error)
        raise


def tapped(response: httpx2.Response, exchange: LiveExchange | None) -> httpx2.Response:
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

    def __init__(self, response: httpx2.Response, exchange: LiveExchange) -> None:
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
