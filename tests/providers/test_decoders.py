import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_provider import Reply
from msgspec import json as fast
from provider_support import PATHS, decoded, events_of, responses_in, sse, streamed
from support import SAMPLES, needs_samples, samples

import retold
from retold.formats.log import line_of
from retold.model import events as e
from retold.model.blocks import Opaque, ToolCall
from retold.providers import PROVIDERS, provider_at
from retold.providers import decoder as splitting
from retold.providers.decoder import MAX_PROBLEMS
from retold.providers.failures import CUT_SHORT, Failure, classify, failure_of, retry_after
from retold.session.chat import chat_items
from retold.session.fold import fold

every_provider = pytest.mark.parametrize("provider", PATHS)
BUSY = Reply("One two three.", [("find", {"q": "x"}), ("add", {"n": 1})], "Hm, so.")


def items(session):
    return [
        (item.type, getattr(item, "name", None) or item.content, [c.url for c in item.citations])
        for item in chat_items(session.runs[-1])
    ]


def calls(session):
    return [(call.block.name, call.block.input) for call in session.calls()]


def chat(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def fragment(index, id=None, name=None, arguments=""):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def gemini(*parts, **more):
    return {"candidates": [{"content": {"parts": list(parts)}} | more]}


CHAT_END = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://h/v1/messages?beta=true", "anthropic"),
        ("/v1/projects/p/publishers/anthropic/models/claude:streamRawPredict", "anthropic"),
        ("/openai/deployments/d/chat/completions?api-version=1", "openai"),
        ("/v1/responses/", "responses"),
        ("/v1beta/models/g%3AstreamGenerateContent?alt=sse&key=k", "gemini"),
        ("/v1/messages/count_tokens", None),
        ("/v1/threads/t/messages", None),
        ("/v1/embeddings?next=/v1/responses", None),
    ],
)
def test_a_provider_is_known_by_its_path(url, name):
    assert provider_at(url) is PROVIDERS.get(name)


@every_provider
def test_streamed_text_is_written_once(provider):
    events, _ = events_of(provider, b"".join(streamed(provider, Reply("alpha beta gamma"))))
    log = b"".join(map(line_of, events))
    assert [log.count(word) for word in (b"alpha", b"beta", b"gamma")] == [1, 1, 1]


@every_provider
def test_each_piece_of_text_comes_out_with_its_chunk(provider):
    decoder, events = PROVIDERS[provider].decoder("a"), []
    for chunk in streamed(provider, Reply("alpha beta")):
        events += decoder.feed(chunk)
        if b'" beta"' in chunk:
            assert fold(events).history[0].text == "alpha beta"
    assert fold(events).attempts[0].usage.output_tokens == 5


@every_provider
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_line_endings_comments_and_a_byte_order_mark(provider, ending):
    data = b"".join(streamed(provider, BUSY))
    varied = b"\xef\xbb\xbf" + (b": hello\n\n" + data.replace(b"\r", b"")).replace(b"\n", ending)
    assert events_of(provider, varied, 1)[0] == events_of(provider, data)[0]
    assert events_of(provider, varied.rstrip())[0] == events_of(provider, data)[0]


@every_provider
def test_a_stream_cut_at_any_byte_keeps_what_came_and_says_so(provider):
    data = b"".join(streamed(provider, BUSY))
    marker = {"anthropic": b"message_stop", "openai": b'n": "tool_calls', "gemini": b"STOP"}
    end, shown = data.rindex(marker.get(provider, b"response.completed")), ""
    for cut in range(0, end, 3):
        session, decoder = decoded(provider, data[:cut])
        assert (decoder.failure, session.problems) == (CUT_SHORT, [])
        assert (session.runs[0].status, session.runs[0].error_kind) == ("failed", "infra")
        text = "".join(message.text for message in session.history)
        assert text.startswith(shown)
        usage = session.attempts[0].usage
        assert usage is None or usage.lower_bound == (usage.output_tokens < BUSY.usage[1])
        shown = text
    assert shown == BUSY.text


@pytest.mark.parametrize("provider", ["anthropic", "openai", "responses"])
def test_a_call_is_told_when_it_starts_and_keeps_cut_arguments(provider):
    chunks = streamed(provider, Reply(calls=[("find", {"q": "long enough"})]))
    half = next(n for n, chunk in enumerate(chunks) if b"lon" in chunk)
    decoder = PROVIDERS[provider].decoder("a")
    events = decoder.feed(b"".join(chunks[: half + 1]))
    assert calls(fold(events)) == [("find", None)]
    assert calls(fold(events + decoder.close())) == [("find", '{"q": "lon')]


def test_the_reason_for_closing_counts_only_before_the_end():
    stopped, chunks = Failure("stopped", "subject", False), streamed("openai", Reply("Hi there"))
    for taken, failure in ((2, stopped), (len(chunks), None)):
        decoder = PROVIDERS["openai"].decoder("a")
        decoder.feed(b"".join(chunks[:taken]))
        decoder.close(stopped)
        assert (decoder.failure, decoder.close()) == (failure, [])


@pytest.mark.parametrize(
    ("status", "types", "expected"),
    [
        *((status, [], ("infra", True)) for status in (408, 409, 429, 500, 503, 529)),
        *((status, [], ("infra", False)) for status in (307, 401, 402, 403)),
        *((status, [], ("subject", False)) for status in (400, 404, 413, 422)),
        (429, ["insufficient_quota"], ("infra", False)),
        (400, ["INVALID_ARGUMENT", "API_KEY_INVALID"], ("infra", False)),
        (200, ["overloaded_error"], ("infra", True)),
        (200, ["context_length_exceeded"], ("subject", False)),
        (200, [400], ("subject", False)),
        (None, ["never_heard_of"], ("infra", True)),
    ],
)
def test_whose_fault(status, types, expected):
    assert classify(status, *types) == expected


def test_an_errors_words_decide_nothing_and_hold_no_key():
    said = "rate limit overloaded timeout sk-proj-" + "A1" * 12
    failure = failure_of(400, {"error": {"message": said}})
    assert (failure.kind, failure.message[-10:]) == ("subject", "[REDACTED]")


def test_the_wait_that_is_asked_for():
    assert retry_after({"Retry-After": "3"}) == 3
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert retry_after({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}) == 0
    assert retry_after({"retry-after": "soon"}) is retry_after({"retry-after": "-1"}) is None
    assert failure_of(429, [{"error": {"details": [{"retryDelay": "3.5s"}]}}]).retry_after == 3.5


@every_provider
def test_a_gateways_page(provider):
    for status in (200, 502):
        session, decoder = decoded(provider, b"<html>\n<h1>Bad gateway</h1></html>", status)
        assert "Bad gateway" in session.runs[0].error
        assert decoder.failure.retryable


@every_provider
def test_an_error_in_the_stream_keeps_the_text_before_it(provider):
    data = b"".join(streamed(provider, Reply("So far", error="overloaded_error")))
    session, decoder = decoded(provider, data)
    assert (session.history[0].text, session.runs[0].status) == ("So far", "failed")
    assert decoder.failure.message.startswith("overloaded_error")


def test_anthropic_takes_a_block_back_and_falls_back_to_another_model():
    call = {"type": "tool_use", "id": "t", "name": "rm", "input": {}}
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    session, _ = decoded(
        "anthropic",
        sse(
            {
                "type": "message_start",
                "message": {"model": "a", "content": [{"type": "text", "text": "Hi"}]},
            },
            {"type": "content_block_start", "index": 1, "content_block": call},
            {"type": "content_block_delta", "index": 1, "delta": {"partial_json": '{"pa'}},
            {"type": "content_block_stop", "index": 1, "incomplete": True},
            {"type": "content_block_start", "index": 1, "content_block": fallback},
            {"type": "content_block_start", "index": 2, "content_block": {"type": "compaction"}},
            {
                "type": "content_block_delta",
                "index": 2,
                "delta": {"type": "compaction_delta", "content": "S"},
            },
            {"type": "something_new"},
            {"type": "something_new"},
            {"type": "message_delta", "delta": {"stop_reason": "compaction"}},
            {"type": "message_stop"},
        ),
    )
    assert (calls(session), session.history[0].text, session.attempts[0].model) == ([], "Hi", "b")
    assert session.history[0].content[-1] == Opaque(
        "anthropic", {"type": "compaction", "content": "S"}
    )
    assert [problem.kind for problem in session.problems] == ["unknown"]


def test_chat_calls_in_fragments():
    session, _ = decoded(
        "openai",
        sse(
            chat(
                tool_calls=[
                    fragment(0, "a", "f", '{"x"'),
                    fragment(1, "b", None),
                    fragment(0, arguments=":"),
                ]
            ),
            chat(tool_calls=[fragment(1, "b", "g", "{oops"), fragment(0, "a", "f", "1}")]),
            chat(tool_calls=[fragment(0, "c", "h")]),
            chat(tool_calls=[fragment(2, "", "i", "{}"), fragment(2, "", "j", '{"k": 1}')]),
            chat(tool_calls=[{"index": 3, "id": "d", "custom": {"name": "sql", "input": "1"}}]),
            CHAT_END,
        ),
    )
    expected = [
        ("f", {"x": 1}),
        ("g", "{oops"),
        ("h", {}),
        ("i", {}),
        ("j", {"k": 1}),
        ("sql", "1"),
    ]
    assert calls(session) == expected
    assert len({call.block.id for call in session.calls()}) == 6


def test_prose_after_a_call_is_a_new_block_and_other_choices_are_left():
    other = {"choices": [{"index": 1, "delta": {"content": "no"}}]}
    said = chat(content="A"), other, chat(tool_calls=[fragment(0, "a", "f")]), chat(content="B")
    session, _ = decoded("openai", sse(*said, CHAT_END))
    assert [item[1] for item in items(session)] == ["A", "f", "B"]
    assert "choice" in session.problems[0].message


def test_chat_citations_mark_the_conversation_untrusted():
    cited = {"type": "url_citation", "url_citation": {"url": "https://a", "title": "A"}}
    message = {"content": "So.", "annotations": [cited, cited]}
    session, _ = decoded("openai", json.dumps({"choices": [{"message": message}]}).encode())
    assert items(session) == [("text", "So.", ["https://a"])]
    assert session.convo.taint.untrusted


@pytest.mark.parametrize(
    ("total", "output", "lower_bound"), [(15, 5, False), (22, 12, False), (40, 5, True)]
)
def test_a_total_beyond_its_parts(total, output, lower_bound):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": 7}
    used = decoded("openai", sse(CHAT_END, {"usage": usage}))[0].attempts[0].usage
    assert (used.output_tokens, used.lower_bound) == (output, lower_bound)


def test_responses_items_overlap_and_some_are_never_done():
    first, second = (
        {"type": "function_call", "id": f"fc{n}", "call_id": f"c{n}", "name": "f"} for n in (1, 2)
    )
    refusal = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "refusal", "refusal": "I cannot."}],
    }
    output = [first | {"arguments": '{"n": 1}'}, second | {"arguments": '{"n": 2}'}, refusal]
    ended = {"output": output, "incomplete_details": {"reason": "max_output_tokens"}}
    session, decoder = decoded(
        "responses",
        sse(
            {"type": "response.output_item.added", "output_index": 0, "item": first},
            {"type": "response.output_item.added", "output_index": 1, "item": second},
            {
                "type": "response.function_call_arguments.delta",
                "output_index": 1,
                "delta": '{"n": 2}',
            },
            {"type": "response.output_item.done", "output_index": 1, "item": output[1]},
            {"type": "response.refusal.delta", "output_index": 2, "delta": "I can"},
            {"type": "response.incomplete", "response": ended},
        ),
    )
    assert calls(session) == [("f", {"n": 1}), ("f", {"n": 2})]
    assert (session.history[0].text, decoder.failure) == ("I cannot.", None)
    assert session.attempts[0].stop == "max_output_tokens"


def test_a_responses_call_that_has_only_its_call_id():
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    data = sse(
        {"type": "response.output_item.added", "item": item | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "item_id": "c", "delta": "{}"},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"output": [item]}},
    )
    assert calls(decoded("responses", data)[0]) == [("f", {})]


def test_responses_from_a_server_that_numbers_no_items():
    chunks = streamed("responses", BUSY)
    events = [
        json.loads(chunk.partition(b"data: ")[2]) | {"output_index": None} for chunk in chunks
    ]
    assert (
        decoded("responses", sse(*events))[0].history
        == decoded("responses", b"".join(chunks))[0].history
    )


@pytest.mark.parametrize(
    "event",
    [
        {"type": "error", "code": "server_error", "message": "Oh"},
        {
            "type": "response.failed",
            "response": {"error": {"code": "server_error", "message": "Oh"}},
        },
    ],
)
def test_responses_errors_that_the_sdk_does_not_raise(event):
    assert decoded("responses", sse(event))[0].runs[0].error == "server_error: Oh"


def test_a_failed_remote_call_fails_that_call_alone():
    item = {"type": "mcp_call", "id": "m", "name": "ask", "error": {"type": "http_error"}}
    session, _ = decoded(
        "responses", json.dumps({"status": "completed", "output": [item]}).encode()
    )
    assert [call.status for call in session.calls()] == ["error"]
    assert session.runs[0].status == "completed"


def test_gemini_blocks_a_prompt():
    session, decoder = decoded("gemini", b'{"promptFeedback": {"blockReason": "SAFETY"}}')
    assert (session.attempts[0].stop, session.runs[0].status, decoder.failure) == (
        "SAFETY",
        "completed",
        None,
    )


def test_gemini_sends_an_error_outside_the_stream():
    error = json.dumps(
        {"error": {"code": 503, "message": "Busy", "status": "UNAVAILABLE"}}, indent=2
    )
    session, _ = decoded("gemini", sse(gemini({"text": "So"})) + error.encode())
    assert (session.history[0].text, session.runs[0].error) == ("So", "UNAVAILABLE: Busy")


def test_gemini_streams_a_json_list():
    data = json.dumps([gemini({"text": "A"}), gemini({"text": "B"}, finishReason="STOP")], indent=1)
    assert decoded("gemini", data.encode())[0].runs[0].chat().output == "AB"
    session, decoder = decoded("gemini", data[:-20].encode())
    assert (session.history[0].text, decoder.failure) == ("A", CUT_SHORT)


def test_gemini_streams_nested_arguments():
    pieces = [
        {"jsonPath": "$.stops[0].name", "stringValue": "Par", "willContinue": True},
        {"jsonPath": "$.stops[0].name", "stringValue": "is"},
        {"jsonPath": "$.stops[1]['a.b']", "numberValue": 0},
        {"jsonPath": "$.late", "boolValue": False},
        {"jsonPath": "$.note", "nullValue": None},
    ]
    parts = [{"name": "go"}, *({"partialArgs": [piece]} for piece in pieces)]
    chunks = [gemini({"functionCall": part | {"willContinue": True}}) for part in parts]
    session, _ = decoded("gemini", sse(*chunks, gemini({"functionCall": {}}, finishReason="STOP")))
    assert calls(session) == [
        ("go", {"stops": [{"name": "Paris"}, {"a.b": 0}], "late": False, "note": None})
    ]


def test_gemini_runs_code_and_remote_tools_itself():
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "1/0"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "ZeroDivisionError"}},
        {"toolCall": {"toolType": "MCP", "id": "t", "args": {"q": 1}}},
        {"toolResponse": {"toolType": "MCP", "id": "t", "response": {"a": 2}}},
        {"text": "Done."},
    ]
    session, _ = decoded("gemini", sse(gemini(*parts, finishReason="STOP")))
    assert [(c.block.name, c.status) for c in session.calls()] == [
        ("code_execution", "error"),
        ("mcp", "unknown"),
    ]
    assert retold.messages_for(session, "gemini")[-1]["parts"] == parts


@pytest.mark.parametrize(
    "har",
    samples("providers/*-web-search*.har", "providers/gemini-*ground*", "providers/*search-parts*"),
)
def test_searches_have_queries_and_citations(har):
    session = retold.read(har)
    found = chat_items(session.runs[0])
    assert session.convo.taint.untrusted
    assert any(item.citations for item in found if item.type == "text")
    searches = [item for item in found if item.type == "tool"]
    if not har.name.startswith("chat"):
        assert {(item.name, item.status) for item in searches} == {("web_search", "ok")}
        assert searches[0].queries and searches[0].citations
    if har.name.startswith("gemini"):
        assert [item.type for item in found] == ["text", "tool"]


@needs_samples
def test_an_advisor_is_billed_beside_the_response_under_its_own_model():
    main, advisor = retold.read(SAMPLES / "providers/anthropic-advisor-stream.har").attempts
    assert (main.usage.input_tokens, advisor.usage.input_tokens) == (2411, 2543)
    assert advisor.aside and advisor.model != main.model


def test_half_a_character_and_a_damaged_event_cost_only_themselves():
    data = (
        sse(chat(content="a\ud83d")) + b'data: {"choices": [\n\n' + sse(chat(content="b"), CHAT_END)
    )
    session, decoder = decoded("openai", data)
    assert (session.history[0].text, decoder.failure) == ("a\ufffdb", None)
    assert [(p.lost, p.record) for p in session.problems] == [(True, '{"choices": [')]


@every_provider
def test_limits(provider, monkeypatch):
    deep = b"data: " + b'{"error":' * 100_000 + b"\n\n"
    assert decoded(provider, deep)[0].problems
    assert len(decoded(provider, b"data: x\n\n" * 1000)[0].problems) == MAX_PROBLEMS
    monkeypatch.setattr(splitting, "MAX_PENDING", 1000)
    for endless in (b"data: " + b"x" * 2000, b"data: x\n" * 2000, b"{" * 2000, b"x\n" * 2000):
        events, _ = events_of(provider, endless, 100)
        assert "is over" in fold(events).runs[0].error


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from(["", "x", "text", 1e300]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "id"]), inner)
    ),
    max_leaves=3,
)


def places(value):
    for key in (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def survives(provider, data):
    """Whatever came, the attempt has an end, and its events can be logged, read and shown."""
    events, decoder = events_of(provider, data)
    assert decoder.finished or decoder.failure
    session = fold(fast.decode(line_of(event), type=e.Event) for event in events)
    assert not [p for p in session.problems if "to amend" in p.message]
    assert all(type(call.block) is ToolCall and call.block.id for call in session.calls())
    session.runs[0].chat()
    for other in PATHS:
        retold.messages_for(session, other)
    return session


def mutated(data, events):
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.sampled_from(list(places(events))))
        holder[key] = data.draw(JSON)
    return sse(*events)


def events_in(body):
    lines = [line[5:] for line in body.split(b"\n") if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines or [body]]


@every_provider
@settings(max_examples=150)
@given(st.data())
def test_any_field_may_hold_anything(provider, data):
    survives(provider, mutated(data, events_in(b"".join(streamed(provider, BUSY)))))


@pytest.mark.parametrize("har", samples("providers/*.har"))
@settings(max_examples=8)
@given(st.data())
def test_any_field_of_recorded_traffic_may_hold_anything(har, data):
    provider, _, body = next(responses_in(har))
    events = events_in(body)
    survives(provider, mutated(data, events if len(events) < 30 else events[:20] + events[-10:]))


@every_provider
@settings(max_examples=100)
@given(st.integers(0, 4000), st.integers(0, 50), st.binary(max_size=8), st.integers(1, 40))
def test_damaged_bytes_decode_alike_at_any_chunking(provider, at, length, noise, size):
    data = b"".join(streamed(provider, BUSY))
    data = data[: at % len(data)] + noise + data[at % len(data) + length :]
    survives(provider, data)
    assert events_of(provider, data, size)[0] == events_of(provider, data)[0]


@every_provider
def test_text_is_never_lost_in_silence(provider):
    chunks = streamed(provider, BUSY)
    for n, chunk in enumerate(chunks):
        for damaged in (
            chunk.replace(b"data:", b"dat:"),
            chunk.replace(b'"', b"", 1),
            chunk.rstrip(),
        ):
            session = survives(provider, b"".join([*chunks[:n], damaged, *chunks[n + 1 :]]))
            said = session.history[0].text, calls(session)
            assert session.problems or session.runs[0].error or said == (BUSY.text, BUSY.calls)
