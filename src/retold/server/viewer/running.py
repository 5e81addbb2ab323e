"""Running the viewer on loopback."""

import os
import socket

import uvicorn
from starlette.types import ASGIApp

from retold.errors import RetoldError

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
