"""HTTP clients that record model traffic to the recorder whose `with` block they are called in."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, cast

import httpx2

from retold.providers import PROVIDERS, is_compaction
from retold.providers.unread import is_unread
from retold.recording.asking import Asking, asking
from retold.recording.by_hand import Recorder
from retold.recording.context import current, setting
from retold.recording.conversations import OneConversation, Router
from retold.recording.exchange import Exchange
from retold.recording.streams import played, tapped
from retold.recording.tape import Answerer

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


class Client(httpx2.Client):
    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        response = self.relay(request, _router(), _aside.get(), current_answerer(), **options)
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
        with _passing(request, _router(), _aside.get(), current_answerer()) as (exchange, response):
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
        if recorder.closed:
            logging.getLogger("retold").warning(
                "a request is not recorded, since its `retold.record` block has ended: "
                "await the task inside the block"
            )
        elif recorder.router is None:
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
    exchange = _begin(router, request, asked, aside) if router else None
    try:
        yield exchange, played(answerer(asked.ask), request) if answerer else None
    except BaseException as error:
        if exchange:
            exchange.finish(error)
        raise


def _begin(router: Router, request: httpx2.Request, asked: Asking, aside: bool) -> Exchange | None:
    if is_compaction(asked.url):
        return router.begin(asked._replace(provider=PROVIDERS["responses"]), aside=True)
    if asked.kept or is_unread(request.method, asked.url, _content(request)):
        return router.begin(asked, aside)
    return None


def _content(request: httpx2.Request) -> bytes:
    try:
        return request.content
    except httpx2.RequestNotRead:
        return b""
