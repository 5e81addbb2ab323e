"""The chat API as an ASGI app: fetched runs, stream tokens and live streams.

Its paths and shapes are PromptJuggler's, so that service's clients work with it.
"""

import hmac
import inspect
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anyio
import msgspec
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from retold.chat import sse, tokens
from retold.chat.following import START, Feeds
from retold.chat.tail import unless_new
from retold.chat.threads import Folder, Threads
from retold.errors import RetoldError, Unreadable
from retold.formats import read
from retold.model.value import Json
from retold.session.frames import Failed, Frame
from retold.session.session import Run

Authorize = Callable[[Request, str], bool | Awaitable[bool]]

APOLOGY = "Sorry, something went wrong."


def asgi(
    folder: str | os.PathLike[str] | Threads,
    *,
    authorize: Authorize | None = None,
    key: str | None = None,
    origins: Collection[str] = (),
    public_url: str | None = None,
    token_seconds: float = 300,
    explain: Callable[[str], str] = lambda error: APOLOGY,
) -> Starlette:
    """An app that serves the log `folder/T.jsonl` as the thread `T`.

    It refuses everyone but those who send `key` as a bearer token, who may read every thread,
    and those for whom `authorize(request, thread)`, sync or async, is true.

    `origins` are the other sites whose pages may call it. `public_url` is where browsers reach
    it, if a request does not show that. `explain` gives what is sent for an error:
    by default an apology, since an exception's text may hold anything.
    """
    if key is not None and not key.strip():
        raise RetoldError("the key is empty. Pass a long random one, or None for no key.")
    if not 0 < token_seconds <= 86400:
        raise RetoldError(f"token_seconds is {token_seconds}: it must be above 0, up to 86400")
    threads = Folder(Path(folder)) if isinstance(folder, str | os.PathLike) else folder
    if key:
        secret = key.encode()
    elif authorize and isinstance(threads, Folder):
        secret = tokens.shared_secret(threads.path)
    else:
        secret = os.urandom(32)
    api = _Api(threads, authorize, key, secret, public_url, token_seconds, explain)
    sites = [site.rstrip("/") for site in ([origins] if isinstance(origins, str) else origins)]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=sites,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        # Otherwise any site could read a visitor's threads with the visitor's own cookies.
        allow_credentials="*" not in sites,
    )
    return Starlette(
        routes=[
            Route("/api/v1/promptruns/{run}", api.run),
            Route("/api/v1/threads/{thread}", api.thread),
            Route("/api/v1/threads/{thread}/stream-token", api.token, methods=["POST"]),
            Route("/stream/{thread}", api.stream),
        ],
        middleware=[cors] if sites else [],
        exception_handlers={HTTPException: _refusal, Unreadable: _refusal},
    )


@dataclass
class _Api:
    threads: Threads
    authorize: Authorize | None
    key: str | None
    secret: bytes
    public_url: str | None
    token_seconds: float
    explain: Callable[[str], str]

    def __post_init__(self) -> None:
        self.feeds = Feeds(self._wire)
        self.searches = anyio.CapacityLimiter(4)
        """Searches for a run wait for each other, and must not use up the host app's threads."""

    async def run(self, request: Request) -> Response:
        self._screen(request)
        id = request.path_params["run"]
        thread = await anyio.to_thread.run_sync(self.threads.thread_of, id, limiter=self.searches)
        if thread is not None:
            path = await self._admit(request, thread)
            for run in reversed(await run_in_threadpool(_runs, path)):
                if run.id == id:
                    return _json(await run_in_threadpool(self._fetched, run))
        raise HTTPException(404, "there is no such run")

    async def thread(self, request: Request) -> Response:
        thread, channels = request.path_params["thread"], request.query_params.getlist("channel")
        path = await self._admit(request, thread)

        def conversation() -> Response:
            runs = [
                self._fetched(run) | {"channel": run.channel, "input": _input(run)}
                for run in _runs(path)
                if not channels or run.channel in channels
            ]
            return _json({"id": thread, "runs": runs})

        return await run_in_threadpool(conversation)

    async def token(self, request: Request) -> Response:
        thread = request.path_params["thread"]
        await self._admit(request, thread)
        expires_ms = round((time.time() + self.token_seconds) * 1000)
        site = f"{request.url.scheme}://{request.url.netloc}"
        base = self.public_url or site + quote(request.scope.get("root_path", ""))
        return _json(
            {
                "token": tokens.issue(self.secret, thread, expires_ms),
                "expiresAt": datetime.fromtimestamp(expires_ms / 1000, UTC),
                "url": f"{base.rstrip('/')}/stream/{quote(thread, safe='')}",
            }
        )

    async def stream(self, request: Request) -> ASGIApp:
        thread, query = request.path_params["thread"], request.query_params
        expires = tokens.expiry(self.secret, thread, _bearer(request))
        if expires is None:
            raise HTTPException(401, "a stream token for this thread is needed")
        if expires <= time.time():
            raise HTTPException(401, "the stream token has expired")
        path, run = await self._log(thread), query.get("run")
        cursor = request.headers.get("last-event-id")
        start = cursor or (START if run == "first" else None)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            # The place is taken before the headers go out, so "connected" means nothing is missed.
            async with self.feeds.subscribe(path, start, run, query.getlist("channel")) as place:
                await sse.response(place, expires, not cursor)(scope, receive, send)

        return respond

    def _has_key(self, request: Request) -> bool:
        given = _bearer(request).encode("latin-1")
        return self.key is not None and hmac.compare_digest(given, self.key.encode())

    def _screen(self, request: Request) -> None:
        """Refuse, before any file is touched, a request that could read no thread."""
        if self.authorize is None and not self._has_key(request):
            needed = "the API key is missing or wrong"
            raise HTTPException(401, needed if self.key else "neither authorize nor key is set")

    async def _admit(self, request: Request, thread: str) -> Path:
        self._screen(request)
        path = await self._log(thread)
        if self.authorize and not self._has_key(request):
            # A plain function may well wait for a database.
            verdict = await run_in_threadpool(self.authorize, request, thread)
            if not (await verdict if inspect.isawaitable(verdict) else verdict):
                raise HTTPException(403, "you may not read this thread")
        return path

    async def _log(self, thread: str) -> Path:
        if (path := await run_in_threadpool(self.threads.log_of, thread)) is None:
            raise HTTPException(404, "there is no such thread")
        return path

    def _fetched(self, run: Run) -> Json:
        chat = run.chat()
        fetched: Json = msgspec.to_builtins(chat)
        if chat.error in (None, run.reason):
            return fetched
        return fetched | {"error": self.explain(chat.error or "")}

    def _wire(self, frame: Frame) -> bytes:
        if type(frame) is Failed:
            frame = replace(frame, message=self.explain(frame.message))
        return sse.wire(frame)


def _runs(path: Path) -> list[Run]:
    with unless_new(path):
        return read(path).runs
    return []


def _input(run: Run) -> str | None:
    return run.prompt.text if run.prompt else None


def _bearer(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _json(body: Any, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(msgspec.json.encode(body), status, headers, "application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        # The cause names a file, which is for the server's own log.
        logging.getLogger("retold").error("%s", error)
        return _json({"error": "the thread's log cannot be read"}, 500)
    response = _json({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    if error.status_code == 401:
        response.headers.setdefault("WWW-Authenticate", "Bearer")
    return response
