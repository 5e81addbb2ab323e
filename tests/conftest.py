"""Every test runs with a scratch home and no provider settings, so none can reach a real one."""

import os
import re
import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from mock_provider import MockProvider
from support import SAMPLES

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

INHERITED = re.compile(
    r"(ANTHROPIC|OPENAI|AZURE|GEMINI|GOOGLE|CLAUDE|CODEX|XDG)_|(?i:.*_proxy$)"
    r"|RETOLD_(?!SAMPLES|HARBOR|START_METHOD|TEST_)"
)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if INHERITED.match(name):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("RETOLD_HOME", str(folder / "retold"))
    return folder


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def serve(monkeypatch):
    """Start a provider with this script, and point every SDK at it."""

    def start(script=(), **options):
        mock = servers.enter_context(MockProvider(script, **options))
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        return mock

    with ExitStack() as servers:
        yield start


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """As in a Windows venv, `sys.executable` only starts the real Python, and waits for it."""
    if sys.platform != "win32":
        (script := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?')
        script.chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(script))


def pytest_collection_modifyitems(items):
    for item in items:
        if SAMPLES is None and item.get_closest_marker("samples"):
            item.add_marker(pytest.mark.skip(reason="RETOLD_SAMPLES is not set"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("RETOLD_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"no test may skip here: {report.longrepr}"
    return report
