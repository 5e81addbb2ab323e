from contextlib import ExitStack

import pytest
from mock_provider import MockProvider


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
