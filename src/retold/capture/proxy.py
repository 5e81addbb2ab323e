"""A loopback proxy that puts any program's model traffic through the capturing client."""

import os
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

import httpx2

from retold.capture.clients import http_client
from retold.capture.tape import Answerer, refusal
from retold.capture.traffic import Traffic
from retold.client import SERVICES
from retold.errors import RetoldError

BASE_URLS = {service.base_variable: service.base for service in SERVICES.values()} | {
    # These have no default: they are redirected only where they are set.
    "OPENAI_API_BASE": "",
    "AZURE_OPENAI_ENDPOINT": "",
    "GOOGLE_VERTEX_BASE_URL": "",
}
MAX_REQUEST = 2**30
ASIDE_HEADER = "retold-aside"
_OF_ONE_HOP = frozenset(
    {
        *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer"),
        *("transfer-encoding", "upgrade", "expect", "host", "content-length", ASIDE_HEADER),
    }
)


class Proxy:
    """Serves within its `with` block. Give its `environment` to the program to be recorded.

    Requests go where `environ` sent them before, or to `answerer` if there is one. Without
    `traffic`, nothing is recorded.
    """

    def __init__(
        self,
        traffic: Traffic | None,
        environ: Mapping[str, str] = os.environ,
        answerer: Answerer | None = None,
    ) -> None:
        self.traffic, self.answerer = traffic, answerer
        self.errors: list[RetoldError] = []
        """Each was answered with status 400: a log that cannot be written, say."""
        self._environ = dict(environ)
        # Only the program that was given the address can send requests on through it.
        self._upstreams = {secrets.token_hex(12): named for named in _upstreams(environ)}

    def __enter__(self) -> Self:
        self.client = http_client(timeout=httpx2.Timeout(None, connect=30))
        self._server = _Server(("127.0.0.1", 0), _Relay)
        self._server.proxy = self
        self.host = f"127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        # Otherwise closing the client would look like the provider's fault.
        if self.traffic:
            self.traffic.cut_short()
        self.client.close()

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment, with the providers' base URLs pointing here."""
        environ = dict(self._environ)
        for token, (name, url) in self._upstreams.items():
            environ[name] = f"http://{self.host}/{token}{url.raw_path.decode()}".rstrip("/")
        if any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
            direct = environ.get("no_proxy") or environ.get("NO_PROXY")
            if direct != "*":
                environ["no_proxy"] = environ["NO_PROXY"] = f"{direct or ''},127.0.0.1".lstrip(",")
        return environ

    def target(self, path: str) -> httpx2.URL | None:
        token, _, rest = path[1:].partition("/")
        if token not in self._upstreams:
            return None
        return self._upstreams[token][1].copy_with(raw_path=f"/{rest}".encode())


def _upstreams(environ: Mapping[str, str]) -> Iterator[tuple[str, httpx2.URL]]:
    # Setting the newer name must not send to OpenAI what the older one sent elsewhere.
    defaults = dict(BASE_URLS)
    if older := environ.get("OPENAI_API_BASE"):
        defaults["OPENAI_BASE_URL"] = older
    for name, default in defaults.items():
        if text := (environ.get(name) or default).strip():
            try:
                url = httpx2.URL(text)
            except httpx2.InvalidURL:
                url = httpx2.URL()
            if url.scheme not in ("http", "https") or not url.host:
                raise RetoldError(f"{name} is not an http or https URL. Correct it, or unset it.")
            yield name, url


class _Server(ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = socket.SOMAXCONN
    proxy: Proxy


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        # The program may hang up at any moment, and its children may outlive the client.
        with suppress(OSError, RuntimeError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal belongs to the program."""

    def relay(self) -> None:
        proxy = self.server.proxy
        try:
            url, body = proxy.target(self.path), self._body()
        except (ValueError, httpx2.InvalidURL):
            return self._refuse(400, f"the request is malformed, or over {MAX_REQUEST >> 20} MiB")
        if url is None or self.headers["host"] != proxy.host:
            return self._refuse(404, "use the base URL from the environment as it is")
        if self.headers.get("upgrade", "").lower() == "websocket":
            return self._refuse(426, "WebSockets cannot be recorded: use HTTP")
        headers = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in self.headers.items()
            # The client asks for the encodings that it can undo, and passes on plain bytes.
            if name.lower() not in _OF_ONE_HOP and name.lower() != "accept-encoding"
        ]
        try:
            request = proxy.client.build_request(self.command, url, headers=headers, content=body)
            response = proxy.client.relay(
                request, proxy.traffic, ASIDE_HEADER in self.headers, proxy.answerer
            )
        except httpx2.HTTPError as error:
            return self._refuse(502, f"no answer from {url.host} ({type(error).__name__}: {error})")
        except RetoldError as error:
            proxy.errors.append(error)
            return self._refuse(400, str(error))
        with closing(response):
            self._pass_on(response)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = relay

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self._read(int(self.headers.get("content-length", 0)), MAX_REQUEST)
        body = bytearray()
        while size := int(self.rfile.readline(1024).partition(b";")[0], 16):
            body += self._read(size, MAX_REQUEST - len(body))
            self.rfile.readline(2)
        while self.rfile.readline(2**16).strip():
            pass
        return bytes(body)

    def _read(self, size: int, room: int) -> bytes:
        if not 0 <= size <= room or len(data := self.rfile.read(size)) < size:
            raise ValueError
        return data

    def _pass_on(self, response: httpx2.Response) -> None:
        self.send_response_only(response.status_code)
        for name, value in response.headers.raw:
            if name.decode().lower() not in (*_OF_ONE_HOP, "content-encoding"):
                self.send_header(name.decode(), value.decode("latin-1"))
        if self.command == "HEAD" or response.status_code in (204, 304):
            return self.end_headers()
        # With no length given, the program sees the end only once all of it is on record.
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        try:
            for chunk in response.iter_bytes():
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        except (httpx2.HTTPError, RetoldError) as error:
            # A response that broke off must break off for the program too.
            self.close_connection = True
            if isinstance(error, RetoldError):
                self.server.proxy.errors.append(error)

    def _refuse(self, status: int, message: str) -> None:
        body = refusal(status, message).body
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)
