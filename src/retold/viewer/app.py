"""The viewer's routes, who may use them, and running them on loopback.

Each route runs in a worker thread, since reading files blocks.
"""

import hmac
import os
import socket
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retold.chat.api import asgi
from retold.errors import RetoldError
from retold.reports.html.markup import el
from retold.reports.html.page import page, policy
from retold.stores.folder import Files, LogFile
from retold.viewer.address import Address, Sessions, key_of
from retold.viewer.listing import list_page
from retold.viewer.watching import Watched

KEPT = 6
"""How many sessions stay in memory. A page whose session was dropped still follows it."""


def viewer(paths: Sequence[Path], token: str) -> ASGIApp:
    """The pages, and the chat API with the token as its key."""
    served, watched, start = Sessions(paths), lru_cache(KEPT)(Watched), Address(token)

    def file(request: Request) -> Path:
        if (path := served.file(request.path_params["name"])) is None:
            raise HTTPException(404, "There is no such session.")
        return path

    def home(request: Request) -> Response:
        return HTMLResponse(list_page(served, Address(token, request.query_params)))

    def session(request: Request) -> Response:
        path = file(request)
        changes = start.to(f"/changes/{key_of(str(path))}")
        return HTMLResponse(watched(LogFile(path)).page(start.to("/"), changes))

    def changes(request: Request) -> Response:
        since = Address(token, request.query_params).number("since")
        body = watched(LogFile(file(request))).changes(since)
        return Response(msgspec.json.encode(body), media_type="application/json")

    def refusal(request: Request, error: Exception) -> Response:
        status, cause = 422, str(error)
        if isinstance(error, HTTPException):
            status, cause = error.status_code, error.detail
        back = el("a.button", "All sessions", href=start.to("/"))
        content = el("main", el("h1", "This cannot be shown"), el("p", cause), back)
        return HTMLResponse(page("retold", content, home=start.to("/")), status)

    routes = [
        Route("/", home),
        Route("/sessions/{name:path}", session),
        Route("/changes/{name:path}", changes),
        Mount("", asgi(Files(served.threads), key=token, explain=str)),
    ]
    errors = (HTTPException, RetoldError, OSError, RecursionError)
    return guarded(
        Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, refusal)), token
    )


_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_OWN_KEYS = ("/api/v1/", "/stream/")
"""The chat API checks bearer tokens itself."""


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    """The token stays in the address: a cookie would go to every other port of this machine."""
    headers = {
        "Content-Security-Policy": f"{policy(served=True)}; frame-ancestors 'none'",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }

    def admitted(request: HTTPConnection) -> ASGIApp:
        host = request.headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        # Another site can point its own name at this machine, but its pages then send that name.
        if (name if port.isdigit() else host) not in _LOOPBACK:
            return PlainTextResponse("The viewer answers only at 127.0.0.1 and localhost.", 400)
        given = request.query_params.get("token", "").encode()
        if request.scope["path"].startswith(_OWN_KEYS) or hmac.compare_digest(
            given, token.encode()
        ):
            return app
        refusal = "The token is missing or out of date. Open the address that retold serve printed."
        return PlainTextResponse(refusal, 401)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        chosen = app if scope["type"] == "lifespan" else admitted(HTTPConnection(scope))
        await chosen(scope, receive, send_with_headers)

    return guard


USUAL_PORT = 7386


def listener(port: int | None) -> socket.socket:
    """With no port named, the usual one, or any free one if that is taken."""
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listener(0)
        cause = os.strerror(error.errno or 0).lower()
        raise RetoldError(
            f"cannot listen on port {port}: {cause}. Choose another --port."
        ) from None


def run(app: ASGIApp, listening: socket.socket) -> None:
    # The access log would hold the token.
    config = uvicorn.Config(
        app, log_level="error", access_log=False, ws="none", timeout_graceful_shutdown=1
    )
    uvicorn.Server(config).run([listening])
