"""Recording against a provider that is gone by the time of playback."""

import os
from contextlib import contextmanager

import openai
import pytest
from mock_provider import MockProvider
from sdk_agents import shop

import retold


@contextmanager
def online(script=shop):
    """Afterwards the server is gone and so are the keys, but its address stays."""
    with MockProvider(script) as mock, pytest.MonkeyPatch.context() as keys:
        for name, value in mock.env.items():
            (keys.setenv if "KEY" in name else os.environ.__setitem__)(name, value)
        yield mock


@pytest.fixture(autouse=True)
def addresses(monkeypatch):
    for name in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.setenv(name, "")


def say(text, client=None, **more):
    client = client or openai.OpenAI(http_client=retold.http_client())
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model="gpt-5-mini", messages=messages, **more)
    return reply.choices[0].message.content
