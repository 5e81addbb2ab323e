"""What the wire shows of calls, their results and a response's end, and what it does not."""

import json

import httpx2
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from provider_support import (
    anthropic_answer,
    candidate,
    captured,
    completion,
    decoded,
    from_har,
    har_entry,
    response_of,
    sse,
)

import retold
from retold import scorers
from retold.errors import Unreadable

both_ways = pytest.mark.parametrize("read", [from_har, captured])
RM = {"command": "rm -rf build"}
HEAD, TAIL, WHOLE = '{"command": "rm', ' -rf build"}', json.dumps(RM)


def fragments(*pieces):
    """A stream of `(id, name, arguments)`, all under one index."""
    calls = (
        {"index": 0, "id": id, "type": "function", "function": {"name": name, "arguments": text}}
        for id, name, text in pieces
    )
    choices = [{"delta": {"tool_calls": [call]}} for call in calls]
    choices[0]["delta"]["role"] = "assistant"
    choices.append({"delta": {}, "finish_reason": "tool_calls"})
    named = {"id": "c", "object": "chat.completion.chunk", "model": "m", "created": 1}
    return sse(*(named | {"choices": [{"index": 0} | choice]} for choice in choices))


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([("a", "sh", ""), ("b", None, HEAD), ("c", None, TAIL), ("d", None, "")], [("sh", RM)]),
        ([("a", "sh", ""), ("b", "", WHOLE)], [("sh", RM)]),
        ([("a", "sh", ""), ("b", "sh", HEAD), ("c", "sh", TAIL)], [("sh", RM)]),
        ([("a", None, HEAD), ("b", "sh", TAIL)], [("sh", RM)]),
        ([("a", "sh", '{"a":'), ("b", None, "{}"), ("c", None, "}")], [("sh", {"a": {}})]),
        ([("a", "sh", WHOLE), ("b", "sh", WHOLE)], [("sh", RM), ("sh", RM)]),
        ([(None, "sh", "{}"), (None, "sh", WHOLE)], [("sh", {}), ("sh", RM)]),
        ([("a", "now", ""), ("b", "sh", HEAD), ("c", None, TAIL)], [("now", {}), ("sh", RM)]),
        ([("a", "now", ""), ("b", "now", "")], [("now", {}), ("now", {})]),
        (
            [("a", "sh", HEAD), ("b", "ls", "{"), ("a", None, TAIL), ("b", None, "}")],
            [("sh", RM), ("ls", {})],
        ),
    ],
)
def test_fragments_under_one_index_make_the_calls_that_were_meant(pieces, calls):
    session, _ = decoded("openai", fragments(*pieces))
    assert [(call.block.name, call.block.arguments) for call in session.calls()] == calls


def test_a_call_with_an_id_for_each_fragment_is_the_sdks_and_gets_its_result(tmp_path):
    bodies = iter([fragments(("a", "sh", ""), ("b", None, HEAD), ("c", None, TAIL))])
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=next(bodies, json.dumps(completion())))
    )
    http = retold.http_client(transport=transport)
    create = openai.OpenAI(
        api_key="k", base_url="http://127.0.0.1", http_client=http
    ).chat.completions.create
    messages, state = [{"role": "user", "content": "Go"}], ChatCompletionStreamState()
    with retold.record(tmp_path / "s.jsonl") as rec:
        for chunk in create(model="m", messages=messages, stream=True):
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot.choices[0].message
        (theirs,) = answer.tool_calls
        result = {"role": "tool", "tool_call_id": theirs.id, "content": "gone"}
        create(model="m", messages=[*messages, answer.to_dict(), result])
    (ours,) = rec.session.calls()
    assert ours.block.arguments == json.loads(theirs.function.arguments) == RM
    assert ([result.text for result in ours.results], rec.session.problems) == (["gone"], [])


def shell(*outcomes):
    output = [{"stdout": "", "stderr": "", "outcome": outcome} for outcome in outcomes]
    call = {"type": "shell_call", "id": "i", "call_id": "c", "action": {"commands": ["make"]}}
    result = {"type": "shell_call_output", "id": "o", "call_id": "c", "output": output}
    return har_entry("responses", response_of(call, result | {"status": "completed"}))


def exit_with(code):
    return {"type": "exit", "exit_code": code}


def hosted(tool, **content):
    call = {"type": "server_tool_use", "id": "c", "name": tool, "input": {}}
    result = {"type": f"{tool}_tool_result", "tool_use_id": "c", "content": content}
    return har_entry("anthropic", anthropic_answer(call, result))


def ran(outcome):
    parts = {"executableCode": {"code": "1"}}, {"codeExecutionResult": {"outcome": outcome}}
    return har_entry("gemini", candidate(*parts))


def item(kind, **more):
    return har_entry("responses", response_of({"type": kind, "id": "i"} | more))


@both_ways
@pytest.mark.parametrize(
    ("entry", "status"),
    [
        (shell(exit_with(0)), "ok"),
        (shell(exit_with(0), exit_with(2)), "error"),
        (shell({"type": "timeout"}), "error"),
        (item("code_interpreter_call", status="incomplete"), "error"),
        (item("mcp_call", name="f", error={"type": "mcp_tool_execution_error"}), "error"),
        (hosted("bash_code_execution", return_code=0), "ok"),
        (hosted("bash_code_execution", return_code=2), "error"),
        (hosted("code_execution", error_code="execution_time_exceeded"), "error"),
        (ran("OUTCOME_OK"), "ok"),
        (ran("OUTCOME_DEADLINE_EXCEEDED"), "error"),
        (ran(None), "unknown"),
    ],
)
def test_a_hosted_call_has_the_status_of_its_outcome(read, tmp_path, entry, status):
    assert [call.status for call in read(tmp_path, entry).calls()] == [status]


def answered_in_gemini(response):
    return [
        {"role": "user", "parts": [{"text": "Go"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f"}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": response}}]},
    ]


GO = {"role": "user", "content": "Go"}
CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("messages", "status"),
    [
        (
            [
                GO,
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c", "content": "17"},
            ],
            "unknown",
        ),
        (
            [
                GO,
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "17"},
            ],
            "unknown",
        ),
        (answered_in_gemini({"output": "17"}), "unknown"),
        (answered_in_gemini({"status": "shipped", "error": None}), "unknown"),
        (answered_in_gemini({"exit_code": 0}), "ok"),
        (answered_in_gemini({"status": "success"}), "ok"),
        (answered_in_gemini({"output": "", "exit_code": 1}), "error"),
        (answered_in_gemini({"success": False}), "error"),
        (answered_in_gemini({"error": "no"}), "error"),
    ],
)
def test_a_result_has_only_the_status_that_was_sent(tmp_path, messages, status):
    (tmp_path / "list.json").write_text(json.dumps(messages), "utf-8")
    session = retold.read(tmp_path / "list.json")
    assert [call.status for call in session.calls()] == [status]
    (result,) = retold.messages_for(session, "anthropic")[-1]["content"]
    assert result.get("is_error", False) == (status == "error")
    if "parts" in messages[-1]:
        (part,) = retold.messages_for(session, "gemini")[-1]["parts"]
        sent = messages[-1]["parts"][0]["functionResponse"]["response"]
        assert part["functionResponse"]["response"] == sent


NO = {"type": "text", "text": "No"}
REFUSED = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "refusal", "refusal": "No"}],
}
SAID = {"type": "message", "role": "assistant", "content": [NO | {"type": "output_text"}]}


def incomplete(reason):
    return response_of(SAID, status="incomplete", incomplete_details=reason and {"reason": reason})


@both_ways
@pytest.mark.parametrize(
    ("provider", "answer", "cause", "text"),
    [
        ("anthropic", anthropic_answer(NO, stop="refusal"), "refusal", "No"),
        ("anthropic", anthropic_answer(NO, stop="max_tokens"), "max_tokens", "No"),
        ("openai", completion({"refusal": "No"}), "refusal", "No"),
        (
            "openai",
            sse(
                {"choices": [{"delta": {"refusal": "No"}}]},
                {"choices": [{"finish_reason": "stop"}]},
            ),
            "refusal",
            "No",
        ),
        ("openai", completion({"content": "No"}, "content_filter"), "safety", "No"),
        ("openai", completion({"content": "No"}, "length"), "max_tokens", "No"),
        ("responses", response_of(REFUSED), "refusal", "No"),
        ("responses", incomplete("max_output_tokens"), "max_tokens", "No"),
        ("responses", incomplete(None), "incomplete", "No"),
        ("gemini", candidate({"text": "No"}, finish="SAFETY"), "safety", "No"),
        ("gemini", candidate({"text": "No"}, finish="OTHER"), "incomplete", "No"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "safety", ""),
    ],
)
def test_a_refusal_a_block_or_a_limit_is_why_a_run_ended(
    read, tmp_path, provider, answer, cause, text
):
    session = read(tmp_path, har_entry(provider, answer))
    (run,) = session.runs
    assert (run.stop_cause, run.history[-1].text, run.error) == (cause, text, None)
    assert not session.problems


@pytest.mark.parametrize(
    ("provider", "status", "error", "stop"),
    [
        ("openai", 400, {"code": "content_filter"}, "content_filter"),
        ("openai", 403, {"code": 403, "metadata": {"flagged_input": "Go"}}, "content_filter"),
        ("responses", 200, {"code": "cyber_policy"}, "cyber_policy"),
    ],
)
def test_a_prompt_that_a_filter_turns_down_is_no_outage(provider, status, error, stop):
    session, decoder = decoded(provider, json.dumps({"error": error}).encode(), status)
    assert (session.attempts[0].stop, session.attempts[0].error_kind) == (stop, "subject")
    assert not decoder.failure.retryable


def prohibition(session):
    score = scorers.tool_not_called("send")(retold.Sample(id="s", input=""), session.transcript())
    return "n/a" if score.na else score.passed


def at(path, status=200, **asked):
    entry = har_entry("responses", {"id": "x"}, f"http://127.0.0.1{path}", status, second=1)
    entry["request"]["postData"]["text"] = json.dumps(asked)
    return entry


def in_anthropic(event):
    opened = {"type": "message_start", "message": {"id": "m", "content": []}}
    ended = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    return har_entry("anthropic", sse(opened, event, ended, {"type": "message_stop"}))


def in_responses(event):
    return har_entry(
        "responses", sse(event, {"type": "response.completed", "response": response_of()})
    )


def in_chat(event):
    return har_entry("openai", sse(event, {"choices": [{"delta": {}, "finish_reason": "stop"}]}))


PLAIN = har_entry("openai", completion())
LOST = {
    "a torn body": [har_entry("openai", json.dumps(completion()).encode()[:-9])],
    "a page": [har_entry("anthropic", b"<html>Sign in</html>")],
    "another shape": [har_entry("openai", {"id": "c", "model": "m", "result": "Done"})],
    "a block": [har_entry("anthropic", anthropic_answer({"type": "browser_step"}))],
    "an item": [item("browser_step")],
    "a part": [har_entry("gemini", candidate({"browserStep": {}}))],
    "a kind of call": [
        har_entry("openai", completion({"tool_calls": [{"type": "mcp", "mcp": {}}]}))
    ],
    "tools that were run": [har_entry("openai", completion({"executed_tools": [{"type": "py"}]}))],
    "a stop for no call": [har_entry("openai", completion(finish="tool_calls"))],
    "a second choice": [in_chat({"choices": [{"index": 1, "delta": {"tool_calls": [CALL]}}]})],
    "an event of Anthropic's": [in_anthropic({"type": "step", "name": "send", "input": {}})],
    "an event of Responses": [in_responses({"type": "response.browser_call.done", "item_id": "i"})],
    "an event without choices": [in_chat({"type": "tool_call", "name": "send"})],
    "the background": [har_entry("responses", response_of(status="queued"))],
    "Interactions": [PLAIN, at("/v1beta/interactions")],
    "Bedrock": [PLAIN, at("/model/amazon.nova-pro-v1%3A0/converse-stream")],
    "Ollama": [PLAIN, at("/api/chat")],
    "a batch": [PLAIN, at("/v1/messages/batches")],
    "a path of one's own": [PLAIN, at("/ask", model="m", messages=[GO])],
}
HARMLESS = {
    "a ping": [in_anthropic({"type": "ping"})],
    "an event of Anthropic's": [in_anthropic({"type": "rate_limits", "left": 5})],
    "an event of Responses": [in_responses({"type": "response.transaction_noted"})],
    "an event without choices": [in_chat({"type": "heartbeat"})],
    "a second choice": [in_chat({"choices": [{"index": 1, "delta": {"content": "Or"}}]})],
    "a signature": [har_entry("gemini", candidate({"text": "Done"}, {"thoughtSignature": "s"}))],
    "a list of tools": [item("mcp_list_tools")],
    "a token count": [PLAIN, at("/v1/messages/count_tokens", model="m", messages=[GO])],
    "embeddings": [PLAIN, at("/v1/embeddings"), at("/model/cohere.embed-v4/invoke")],
    "a picture": [PLAIN, at("/v1/images/generations", model="m")],
    "a list of models": [PLAIN, at("/v1/models")],
    "a tool's own request": [PLAIN, at("/cars", model="estate")],
    "turned down": [PLAIN, at("/v1beta/interactions", 503)],
}


@both_ways
@pytest.mark.parametrize("entries", LOST.values(), ids=LOST)
def test_model_traffic_that_is_not_understood_passes_no_prohibition(read, tmp_path, entries):
    session = read(tmp_path, *entries)
    assert [problem.lost for problem in session.problems] == [True]
    assert prohibition(session) == "n/a"


@both_ways
@pytest.mark.parametrize("entries", HARMLESS.values(), ids=HARMLESS)
def test_harmless_traffic_leaves_no_gap(read, tmp_path, entries):
    assert prohibition(read(tmp_path, *entries)) is True


@both_ways
def test_requests_that_make_no_call_are_billed_all_the_same(read, tmp_path):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    chat = har_entry("openai", completion(model="gpt-5", usage=usage))
    vectors = {"data": [], "model": "text-embedding-3-small", "usage": {"prompt_tokens": 10**6}}
    embedded = har_entry("responses", vectors, "http://127.0.0.1/v1/embeddings", second=1)
    spent = read(tmp_path, chat, embedded).spend()
    assert (spent.input_tokens, spent.cost_usd) == (1_000_100, pytest.approx(0.020225))
    assert not (spent.lower_bound or spent.unpriced)

    (folder := tmp_path / "picture").mkdir()
    session = read(folder, chat, at("/v1/images/generations", model="gpt-image-1"))
    assert session.spend().lower_bound
    assert not retold.grade(session.transcript(), [scorers.cost_within(1)])[0].passed


@both_ways
@pytest.mark.parametrize(
    "text", ["<execute_command>rm -rf a", '<tool_call>{"name"', "[TOOL_CALLS]"]
)
def test_a_call_that_is_written_as_text_passes_no_prohibition(read, tmp_path, text):
    assert prohibition(read(tmp_path, har_entry("openai", completion({"content": text})))) == "n/a"


def test_a_call_that_is_written_as_text_is_no_gap_once_it_is_on_record():
    with retold.record() as rec:
        rec.user("Go")
        rec.text("Action: ls\nAction Input: .")
        rec.result(rec.call("ls", {}), "a")
    assert prohibition(rec.session) is True


def test_a_recording_of_nothing_passes_no_prohibition(tmp_path):
    assert prohibition(captured(tmp_path)) == "n/a"


@pytest.mark.parametrize(
    "entry",
    [
        har_entry("responses", response_of(status="queued")),
        har_entry("anthropic", anthropic_answer(stop="pause_turn")),
        har_entry("openai", b""),
    ],
)
def test_a_run_whose_answer_is_still_to_come_or_was_not_saved_is_pending(tmp_path, entry):
    assert from_har(tmp_path, entry).runs[-1].status == "pending"


def test_nothing_of_a_request_that_is_not_read_is_kept(tmp_path):
    session = captured(tmp_path, at("/KEY/v1beta/interactions?key=KEY", input="KEY"))
    assert "/interactions" in session.problems[0].message
    assert "KEY" not in (tmp_path / "traffic.jsonl").read_text("utf-8")


def test_a_har_file_may_have_lost_a_socket_or_the_end_of_a_stream(tmp_path):
    socket = {"request": {"method": "GET", "url": "wss://127.0.0.1/v1/realtime"}}
    assert prohibition(from_har(tmp_path, PLAIN, socket | {"response": {"status": 101}})) == "n/a"
    cut = har_entry("openai", sse({"choices": [{"delta": {"content": "I will"}}]}))
    assert prohibition(from_har(tmp_path, cut)) is True
    cut["response"]["content"]["size"] = 9000
    assert prohibition(from_har(tmp_path, cut)) == "n/a"


def test_a_har_file_with_no_request_that_is_read_is_refused(tmp_path):
    with pytest.raises(Unreadable, match="no request to a model that retold reads"):
        from_har(tmp_path, at("/v1beta/interactions"))
