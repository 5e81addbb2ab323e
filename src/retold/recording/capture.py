"""HTTP clients that record model traffic to the recorder whose `with` block they are called in."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, cast

import httpx2

from retold.recording.asking import asking
from retold.recording.by_hand import Recorder
from retold.recording.context import current, setting
from retold.recording.conversations import OneConversation, Router
from retold.recording.exchange import Exchange
from retold.recording.tape import Answer, Answerer

_aside = ContextVar("retold_aside", default=False)
_answerer: ContextVar[Answerer | None] = ContextVar("retold_answerer", default=None)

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


def answered_by(answerer: Answerer) -> AbstractContextManager[None]:
    """In this block the clients send nothing, to any address. They are still recorded."""
    return setting(_answerer, answerer)


class Client(httpx2.Client):
    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        response = self.relay(request, _router(), _aside.get(), _answerer.get(), **options)
        if not stream:
            try:
                response.read()
            finally:
                response.close()
        return response

    def relay(
        self,
        request: httpx2.Request,
        router: Router | None,
        aside: bool,
        answerer: Answerer | None,
        **options: Any,
    ) -> httpx2.Response:
        """As `send` with `stream`, and with nothing taken from the context."""
        with _passing(request, router, aside, answerer) as (exchange, response):
            return _tapped(response or super().send(request, stream=True, **options), exchange)


class AsyncClient(httpx2.AsyncClient):
    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        with _passing(request, _router(), _aside.get(), _answerer.get()) as (exchange, response):
            response = response or await super().send(request, stream=True, **options)
            response = _tapped(response, exchange)
        if not stream:
            try:
                await response.aread()
            finally:
                if not response.is_closed:
                    await response.aclose()
        return response


def _router() -> Router | None:
    recorder = cast(Recorder | None, current.get())
    if recorder is None:
        return None
    with recorder.lock:
        if recorder.router is None and not recorder.closed:
            recorder.router = OneConversation(recorder)
        return cast(Router | None, recorder.router)


@contextmanager
def _passing(
    request: httpx2.Request, router: Router | None, aside: bool, answerer: Answerer | None
) -> Iterator[tuple[Exchange | None, httpx2.Response | None]]:
    """Record the request and any failure to get a response. A response is the answerer's."""
    if not (router or answerer):
        yield None, None
        return
    asked = asking(request)
    exchange = router.begin(asked, aside) if router and asked.kept else None
    try:
        yield exchange, _response(answerer(asked.ask), request) if answerer else None
    except BaseException as error:
        if exchange:
            exchange.finish(error)
        raise


def _tapped(response: httpx2.Response, exchange: Exchange | None) -> httpx2.Response:
    if exchange is None:
        return response
    exchange.respond(response.status_code, response.headers)
    if response.is_closed:
        # A mock transport or an event hook has read it already.
        exchange.feed(response.content)
        exchange.finish(whole=True)
    else:
        response.stream = _Tap(response, exchange)
    return response


class _Tap(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A response's body. Each chunk goes on as it comes, as soon as it is on record."""

    def __init__(self, response: httpx2.Response, exchange: Exchange) -> None:
        self._exchange = exchange
        self._stream: Any = response.stream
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

    def __iter__(self) -> Iterator[bytes]:
        with self._reading() as feed:
            for chunk in self._encoded.iter_bytes() if self._encoded else self._stream:
                feed(chunk)
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading() as feed:
            async for chunk in self._encoded.aiter_bytes() if self._encoded else self._stream:
                feed(chunk)
                yield chunk

    def close(self) -> None:
        try:
            (self._encoded or self._stream).close()
        finally:
            self._exchange.finish()

    async def aclose(self) -> None:
        try:
            await (self._encoded or self._stream).aclose()
        finally:
            self._exchange.finish()

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            yield self._exchange.feed
        except BaseException as error:
            self._exchange.finish(error)
            raise
        self._exchange.finish(whole=True)


def _response(answer: Answer, request: httpx2.Request) -> httpx2.Response:
    if answer.status is None:
        raise _failure(answer, request)
    body = _Played(answer, request)
    response = httpx2.Response(answer.status, headers=answer.headers, stream=body, request=request)
    response.elapsed = timedelta()
    return response


def _failure(answer: Answer, request: httpx2.Request) -> Exception:
    kind = getattr(httpx2, answer.failure or "", None)
    if not (isinstance(kind, type) and issubclass(kind, httpx2.RequestError)):
        kind = httpx2.ReadError
    return kind("as it was when recorded", request=request)


class _Played(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, answer: Answer, request: httpx2.Request) -> None:
        self._answer, self._request = answer, request

    def __iter__(self) -> Iterator[bytes]:
        yield self._answer.body
        if self._answer.failure:
            raise _failure(self._answer, self._request)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
