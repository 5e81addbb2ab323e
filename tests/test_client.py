import pickle

import httpx2
import pytest
from mock_provider import MockProvider, Reply
from provider_support import PATHS

from retold.client import ModelError, ask, complete, missing_key, resolve
from retold.errors import RetoldError
from retold.model.blocks import Text, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.events import Said

every_provider = pytest.mark.parametrize("provider", PATHS)


@pytest.fixture
def mock(monkeypatch):
    with MockProvider() as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        yield mock


@every_provider
def test_a_tool_loop(provider, mock):
    mock.script += [Reply("Wait.", [("find", {"q": 1})], "Hm."), "Found."]
    config = Config(f"{provider}/m", system_prompt="Be brief.", tool_specs=(ToolSpec("find"),))
    messages = [Said("", [Text("q")])]
    reply = complete(config, messages)
    (call,) = reply.calls
    assert (reply.text, call.arguments, reply.usage.input_tokens) == ("Wait.", {"q": 1}, 10)
    messages += [Said("", reply.content, "assistant"), Said("", [ToolResult(call.id, "here")])]
    assert complete(config, messages).text == "Found."
    seen = mock.requests[-1]
    assert (seen.provider, seen.model) == (provider, "m")
    assert "here" in seen.results[0]
    assert any(value.endswith("mock-key") for value in seen.headers.values())


@every_provider
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply(status=429, headers={"retry-after": "7"}), ("infra", True, 7)),
        (Reply(status=401), ("infra", False, None)),
        (Reply(status=400), ("subject", False, None)),
        (Reply("Cut", cut=20), ("infra", True, None)),
        (Reply("Dropped", cut=20, abort=True), ("infra", True, None)),
    ],
)
def test_errors(provider, reply, expected, mock):
    mock.script.append(reply)
    with pytest.raises(ModelError) as raised:
        ask(f"{provider}/m", "q")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.kind, error.retryable, error.retry_after) == expected


@pytest.mark.parametrize("key", ["secret\nline", "secret…"])
def test_a_mistyped_key_is_not_repeated(key, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(ModelError, match="check OPENAI_BASE_URL and the key") as raised:
        ask("gpt-5", "q")
    assert "secret" not in str(raised.value)


def test_keys(monkeypatch):
    assert missing_key("claude-x") == "ANTHROPIC_API_KEY"
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert missing_key("gemini-x") is missing_key("openai/local") is None


def test_a_missing_key_stops_the_call(monkeypatch):
    monkeypatch.setattr("retold.client._shared", lambda: pytest.fail("a request was begun"))
    with pytest.raises(ModelError, match="set ANTHROPIC_API_KEY") as raised:
        ask("claude-x", "q")
    assert (raised.value.kind, raised.value.retryable) == ("infra", False)


def test_the_callers_own_client_needs_no_key():
    answer = httpx2.Response(200, json={"choices": [{"message": {"content": "Hi"}}]})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: answer))
    assert ask("gpt-5", "q", http=http).text == "Hi"


@pytest.mark.parametrize(
    ("model", "before", "expected"),
    [
        ("o3-mini", None, ("openai", "o3-mini")),
        ("google/gemini-3", None, ("gemini", "gemini-3")),
        ("openai/meta/llama", None, ("openai", "meta/llama")),
        ("gpt-5", "responses", ("responses", "gpt-5")),
        ("claude-x", "responses", ("anthropic", "claude-x")),
        ("llama", "openai", ("openai", "llama")),
    ],
)
def test_model_names(model, before, expected):
    assert resolve(model, before) == expected


def test_a_name_that_does_not_tell():
    with pytest.raises(RetoldError, match="openai/llama"):
        resolve("llama")
