"""HTTP clients that record model traffic to the recorder whose `with` block they are called in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, cast

import httpx2

from retold.recording.asking import asking
from retold.recording.by_hand import Recorder
from retold.recording.context import current, setting
from retold.recording.conversations import OneConversation, Router
from retold.recording.exchange import Exchange
from retold.recording.streams import played, tapped
from retold.recording.tape import Answerer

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
            return tapped(response or super().send(request, stream=True, **options), exchange)


class AsyncClient(httpx2.AsyncClient):
    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        with _passing(request, _router(), _aside.get(), _answerer.get()) as (exchange, response):
            response = response or await super().send(request, stream=True, **options)
            response = tapped(response, exchange)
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
        yield exchange, played(answerer(asked.ask), request) if answerer else None
    except BaseException as error:
        if exchange:
            exchange.finish(error)
        raise
