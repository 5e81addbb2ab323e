import json

import pytest
from anthropic.types.beta import BetaMessageParam
from google.genai.types import Content
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from provider_rules import fault_in
from provider_support import PATHS
from pydantic import TypeAdapter
from support import cli, samples

import retold
from retold.errors import RetoldError, Unreadable
from retold.model import events as e
from retold.model.blocks import Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.providers import PROVIDERS
from retold.providers.outgoing import INTERRUPTED, outgoing, request_body
from retold.session.fold import fold

every_provider = pytest.mark.parametrize("provider", PATHS)
PICTURE = Media("image/png", "aGk=")


@pytest.fixture(scope="module")
def check():
    """Against the providers' rules, and against their SDKs' own types."""
    types = {
        "anthropic": TypeAdapter(BetaMessageParam),
        "openai": TypeAdapter(ChatCompletionMessageParam),
        "responses": TypeAdapter(ResponseInputItemParam),
    }

    def drain(value):
        # Pydantic checks an `Iterable` only as it is read.
        if not isinstance(value, str) and hasattr(value, "__iter__"):
            for item in value.values() if isinstance(value, dict) else value:
                drain(item)

    def check(session):
        for provider in PATHS:
            messages = retold.messages_for(session, provider)
            assert not messages or fault_in(provider, messages) is None
            for message in messages:
                if provider == "gemini":
                    Content.model_validate_json(json.dumps(message))
                else:
                    drain(types[provider].validate_python(message))

    return check


def session_of(*turns):
    """Each turn is a role and its blocks."""
    origins = {"user": "person", "assistant": "model", "system": "harness"}
    return fold(
        e.Said(str(n), blocks, role, origins[role]) for n, (role, *blocks) in enumerate(turns)
    )


@pytest.mark.parametrize("path", samples("**/*.jsonl", "**/*.har", "**/*.json"))
def test_every_sample_of_every_format_can_be_sent(path, check):
    try:
        session = retold.read(path)
    except Unreadable:
        assert path.suffix != ".har"
        return
    for part in session.tree():
        check(part)


def test_each_repair_is_made_and_reported():
    session = session_of(
        (
            "assistant",
            Reasoning("unsigned"),
            ToolCall("a.1", "mcp.find", raw="{oops"),
            ToolCall("b", "f", {}),
        ),
        ("user", Text("half \ud83d"), ToolResult("nobody", "x")),
        (
            "assistant",
            Reasoning("signed", "sig", "anthropic"),
            Reasoning("other", "sig", "gemini"),
            Text("So"),
        ),
        ("user", ToolResult("b", "", "denied")),
    )
    before = repr(session.convo.messages)
    messages, repairs = outgoing(session, "anthropic")
    id = messages[1]["content"][0]["id"]
    assert [message["content"] for message in messages[1:]] == [
        [
            {"type": "tool_use", "id": id, "name": "mcp_find", "input": {"input": "{oops"}},
            {"type": "tool_use", "id": "b", "name": "f", "input": {}},
        ],
        [
            {"type": "tool_result", "tool_use_id": id, "content": INTERRUPTED, "is_error": True},
            {"type": "tool_result", "tool_use_id": "b", "content": "denied", "is_error": True},
            {"type": "text", "text": "half \ufffd"},
        ],
        [
            {"type": "thinking", "thinking": "signed", "signature": "sig"},
            {"type": "text", "text": "So"},
        ],
    ]
    words = ["unsigned", "call id", "tool name", "arguments", "no result", "speaks first"]
    words += ["no call", "another provider", "late"]
    assert len(repairs) == len(words)
    assert all(word in str(repair) for word, repair in zip(words, repairs, strict=True))
    assert repr(session.convo.messages) == before


@every_provider
def test_a_picture_in_a_result_reaches_the_model(provider, check):
    session = session_of(
        ("user", Text("Look")),
        ("assistant", ToolCall("a", "screenshot", {})),
        ("user", ToolResult("a", [Text("Here"), PICTURE])),
    )
    check(session)
    assert json.dumps(retold.messages_for(session, provider)).count(PICTURE.data) == 1


BLOCKS = st.sampled_from(
    [
        *(Text(text) for text in ("a", "b ", " ", "", "\ud83d")),
        *(Reasoning("r", signature, name) for signature in (None, "c2ln") for name in PATHS),
        *(
            ToolCall(id, "f", {}, server=server)
            for id in ("1", "2", "")
            for server in (False, True)
        ),
        *(ToolCall("x" * 50, "a b", [1]), ToolCall("1", "", raw="{")),
        *(ToolResult(id, "r") for id in ("1", "2", "", None)),
        *(ToolResult("1", "", "error"), ToolResult("2", [Text(""), PICTURE, Opaque("x", 1)])),
        *(PICTURE, Media("audio/wav", "aGk="), Media("image/png", uri="a.png"), Opaque("x", {})),
    ]
)
TURNS = st.tuples(
    st.sampled_from(["user", "assistant", "assistant", "system"]), st.lists(BLOCKS, max_size=4)
)


@settings(max_examples=400)
@given(turns=st.lists(TURNS, max_size=6))
def test_any_convo_can_be_sent(turns, check):
    check(session_of(*((role, *blocks) for role, blocks in turns)))


@every_provider
def test_a_body_reads_back_as_its_config(provider):
    spec = ToolSpec("f", "Does.", {"type": "object", "properties": {"headers": {"type": "string"}}})
    config = Config("m", provider, "Be brief.", (spec,), temperature=0.0, max_tokens=9)
    foreign = ToolSpec("search", extra={"other": {"tool": {"type": "search"}}})
    sent = Config("m", "other", "Be brief.", (spec, foreign), None, 0.0, None, 9, settings={"x": 1})
    body = request_body(provider, sent, [e.Said("", [Text("q")])])
    read = PROVIDERS[provider].request(json.dumps(body), PATHS[provider]).config
    assert read.tool_specs[0].parameters == spec.parameters
    assert (read.tools, read.settings) == (["f"], {})
    assert request_body(provider, read, []) == request_body(provider, config, [])


def test_an_unknown_provider():
    with pytest.raises(RetoldError, match="choose one of anthropic, openai"):
        retold.messages_for(session_of(), "claude")


def test_export_reports_repairs(tmp_path):
    call = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": [call]}]
    path = tmp_path / "list.json"
    path.write_text(json.dumps({"system": "S", "messages": messages}))
    done = cli("export", path, "--to", "openai")
    assert [m["role"] for m in json.loads(done.stdout)] == ["system", "user", "assistant", "tool"]
    assert "message 1: the call to f (t) has no result" in done.stderr


@every_provider
@pytest.mark.parametrize("odd", [None, 1.5, "x", [], [1], {"type": 1}, {"type": "text"}])
def test_what_was_kept_of_a_provider_may_be_of_any_shape(provider, odd):
    kinds = ("code_interpreter_call", "code_execution_tool_result")
    extra = {provider: {"type": kinds[provider == "anthropic"], "json": True}}
    opaque = Opaque(provider, odd)
    ran = [ToolCall("s", "run", odd, server=True, extra=extra), ToolResult("s", "{", extra=extra)]
    thought = Reasoning("", "signed", provider, {provider: {"reasoning_details": odd}})
    messages = [
        e.Said("1", [opaque]),
        e.Said("2", [Text("Question")]),
        e.Said("3", [thought, *ran, opaque, ToolCall("c", "f", {})], "assistant", "model"),
        e.Said("4", [ToolResult("c", [opaque, Text("Result")], extra=extra)]),
    ]
    settings = dict.fromkeys(("output_config", "reasoning", "generationConfig"), odd)
    written = json.dumps(
        request_body(provider, Config("m", settings={provider: settings}), messages)
    )
    assert "Question" in written and "Result" in written
