"""A real browser, and servers on free loopback ports for it to visit.

A test module takes the fixtures by name: `from browser import chromium, page  # noqa: F401`.
"""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

PATIENCE = 60
"""Seconds to wait for something that should happen at once, on a machine that may be loaded."""


@pytest.fixture(scope="module")
def chromium():
    # For one module only: Playwright keeps an event loop running, which breaks `asyncio.run`.
    playwright = pytest.importorskip("playwright.sync_api")
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if found is None:
        pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        browser = driver.chromium.launch(executable_path=found, args=[offline])
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A fresh page. `page.requested` lists its URLs, and an uncaught error fails the test."""
    with chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, errors = context.new_page(), []
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", errors.append)
        yield page
    assert not errors


def until(condition):
    """Wait for the condition, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "what the test waited for did not happen"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(app, port=0, **settings):
    """Run an ASGI app in a thread, and give its URL."""
    import uvicorn

    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=0.2, **settings)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            assert server.started, "the server did not start"
            yield url
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def running(command, port=None, **options):
    """Run a command with `{port}` filled in, and give the process once it listens there.

    The process has a `url`. Options go to `subprocess.Popen`.
    """
    port = port or free_port()
    words = [str(word).replace("{port}", str(port)) for word in command]
    with subprocess.Popen(words, **options) as process:
        try:
            until(lambda: process.poll() is not None or _listening(port))
            assert process.poll() is None, f"{words} exited with {process.returncode}"
            process.url = f"http://127.0.0.1:{port}"
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                process.kill()
                raise


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
