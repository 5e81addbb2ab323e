"""The viewer's routes. Each runs in a worker thread, since reading files blocks."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from retold.errors import RetoldError
from retold.render.html.markup import el
from retold.render.html.page import page
from retold.server.chat import asgi
from retold.server.threads import Files
from retold.server.viewer.address import Address
from retold.server.viewer.guard import guarded
from retold.server.viewer.listing import list_page
from retold.server.viewer.shelf import Shelf, key_of
from retold.server.viewer.watching import Watched

KEPT = 6
"""How many sessions stay in memory. A page whose session was dropped still follows it."""


def viewer(paths: Sequence[Path], token: str) -> ASGIApp:
    """The pages, and the chat API with the token as its key."""
    shelf, watched, start = Shelf(paths), lru_cache(KEPT)(Watched), Address(token)

    def file(request: Request) -> Path:
        if (path := shelf.file(request.path_params["name"])) is None:
            raise HTTPException(404, "There is no such session.")
        return path

    def home(request: Request) -> Response:
        return HTMLResponse(list_page(shelf, Address(token, request.query_params)))

    def session(request: Request) -> Response:
        path = file(request)
        changes = start.to(f"/changes/{key_of(str(path))}")
        return HTMLResponse(watched(path).page(start.to("/"), changes))

    def changes(request: Request) -> Response:
        body = watched(file(request)).changes(Address(token, request.query_params).number("since"))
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
        Mount("", asgi(Files(shelf.threads), key=token, explain=str)),
    ]
    errors = (HTTPException, RetoldError, OSError, RecursionError)
    return guarded(
        Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, refusal)), token
    )
