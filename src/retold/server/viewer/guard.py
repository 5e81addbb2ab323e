"""Who may talk to the viewer: a browser that came by a loopback name, with the token."""

import hmac

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retold.render.html.page import policy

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
