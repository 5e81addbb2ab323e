"""The chat API as an ASGI app: fetched runs, stream tokens and live streams.

Its paths and shapes are PromptJuggler's, so that service's clients work with it.
"""

import hmac
import inspect
import logging
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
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

from retold.chat import sse
from retold.chat.following import START, Feeds
from retold.errors import RetoldError, Unreadable
from retold.model.value import Json
from retold.session.fold import fold
from retold.session.frames import Failed, Frame
from retold.session.session import Run
from retold.stores import BadName, Log, Store
from retold.stores.follower import Follower, session_in
from retold.stores.opening import Location, open_store

Authorize = Callable[[Request, str], bool | Awaitable[bool]]

APOLOGY = "Sorry, something went wrong."
_TOKEN = re.compile(r"([0-9]{1,15})\.[0-9a-f]{64}")


def asgi(
    folder: Location | Store,
    *,
    authorize: Authorize | None = None,
    key: str | None = None,
    origins: Collection[str] = (),
    public_url: str | None = None,
    token_seconds: float = 300,
    explain: Callable[[str], str] = lambda error: APOLOGY,
) -> Starlette:
    """An app that serves a store's log `T`, which in a folder is `T.jsonl`, as the thread `T`.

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
    store = open_store(folder)
    # With neither, no token is ever issued.
    secret = key.encode() if key else store.secret() if authorize else os.urandom(32)
    api = _Api(store, authorize, key, secret, public_url, token_seconds, explain)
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
    store: Store
    authorize: Authorize | None
    key: str | None
    secret: bytes
    public_url: str | None
    token_seconds: float
    explain: Callable[[str], str]

    def __post_init__(self) -> None:
        self.feeds = Feeds(self._wire)
        self.finder = _RunFinder(self.store)
        self.searches = anyio.CapacityLimiter(4)
        """Searches for a run wait for each other, and must not use up the host app's threads."""

    async def run(self, request: Request) -> Response:
        self._screen(request)
        id = request.path_params["run"]
        for moved in (False, True):
            thread = await anyio.to_thread.run_sync(
                self.finder.thread_of, id, moved, limiter=self.searches
            )
            if thread is None:
                break
            runs = (await run_in_threadpool(session_in, await self._admit(request, thread))).runs
            for run in reversed(runs):
                if run.id == id:
                    return _json(await run_in_threadpool(self._fetched, run))
        raise HTTPException(404, "there is no such run")

    async def thread(self, request: Request) -> Response:
        thread, channels = request.path_params["thread"], request.query_params.getlist("channel")
        log = await self._admit(request, thread)

        def conversation() -> Response:
            runs = [
                self._fetched(run) | {"channel": run.channel, "input": _input(run)}
                for run in session_in(log).runs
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
                "token": _token(self.secret, thread, expires_ms),
                "expiresAt": datetime.fromtimestamp(expires_ms / 1000, UTC),
                "url": f"{base.rstrip('/')}/stream/{quote(thread, safe='')}",
            }
        )

    async def stream(self, request: Request) -> ASGIApp:
        thread, query = request.path_params["thread"], request.query_params
        expires = _expiry(self.secret, thread, _bearer(request))
        if expires is None:
            raise HTTPException(401, "a stream token for this thread is needed")
        if expires <= time.time():
            raise HTTPException(401, "the stream token has expired")
        log, run = await self._log(thread), query.get("run")
        cursor = request.headers.get("last-event-id")
        start = cursor or (START if run == "first" else None)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            # The place is taken before the headers go out, so "connected" means nothing is missed.
            async with self.feeds.subscribe(log, start, run, query.getlist("channel")) as place:
                await sse.response(place, expires, not cursor)(scope, receive, send)

        return respond

    def _has_key(self, request: Request) -> bool:
        given = _bearer(request).encode("latin-1")
        return self.key is not None and hmac.compare_digest(given, self.key.encode())

    def _screen(self, request: Request) -> None:
        """Refuse, before any log is touched, a request that could read no thread."""
        if self.authorize is None and not self._has_key(request):
            needed = "the API key is missing or wrong"
            raise HTTPException(401, needed if self.key else "neither authorize nor key is set")

    async def _admit(self, request: Request, thread: str) -> Log:
        self._screen(request)
        log = await self._log(thread)
        if self.authorize and not self._has_key(request):
            # A plain function may well wait for a database.
            verdict = await run_in_threadpool(self.authorize, request, thread)
            if not (await verdict if inspect.isawaitable(verdict) else verdict):
                raise HTTPException(403, "you may not read this thread")
        return log

    async def _log(self, thread: str) -> Log:
        try:
            return await run_in_threadpool(self.store.log, thread)
        except BadName:
            raise HTTPException(404, "there is no such thread") from None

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


class _RunFinder:
    """Finds a run by reading the logs, since any process may have written them.

    The latest come first, and of each only what it has gained since the last search.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads: dict[str, str] = {}
        self._searched: dict[str, tuple[Hashable, Follower | None]] = {}
        self._lock = threading.Lock()

    def thread_of(self, run: str, moved: bool = False) -> str | None:
        """With `moved`, the run was not where this last said."""
        if moved or run not in self._threads:
            with self._lock:
                listed = self._store.list()
                if moved and self._threads.get(run) not in listed:
                    self._threads.pop(run, None)
                for thread, stamp in listed.items():
                    if self._threads.get(run) in listed:
                        break
                    # One log that cannot be read must not hide the runs of the others.
                    with suppress(Unreadable, BadName):
                        for found in self._new_runs(thread, stamp):
                            # A copy of a log does not take over its runs.
                            if self._threads.get(found) not in listed:
                                self._threads[found] = thread
        return self._threads.get(run)

    def _new_runs(self, thread: str, stamp: Hashable) -> set[str]:
        searched, follower = self._searched.get(thread, (None, None))
        if searched == stamp:
            return set()
        self._searched[thread] = stamp, None
        follower = follower or Follower(self._store.log(thread))
        events = follower.read().events
        if runs := {event.run for event in events if event.run and event.subagent is None}:
            self._searched[thread] = stamp, follower
        # Another format names no runs, and its follower would hold all of its events.
        return runs or {run.id for run in fold(events).runs}


def _token(secret: bytes, thread: str, expires_ms: int) -> str:
    """It is signed and not stored, so every worker with the secret accepts it."""
    signature = hmac.digest(secret, f"stream {expires_ms} {thread}".encode(), "sha256")
    return f"{expires_ms}.{signature.hex()}"


def _expiry(secret: bytes, thread: str, token: str) -> float | None:
    """When the token ends, in seconds since the epoch. None unless it was issued for the thread."""
    match = _TOKEN.fullmatch(token)
    if match and hmac.compare_digest(token, _token(secret, thread, int(match[1]))):
        return int(match[1]) / 1000
    return None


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
