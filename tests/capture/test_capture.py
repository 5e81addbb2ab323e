import asyncio
import gzip
import json
import random
import socket
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from mock_provider import Reply
from msgspec import json as fast
from msgspec.structs import replace

import retold
from retold.capture.clients import answered_by
from retold.capture.tape import Answer, Patch, Tape, canonical, patch_between, patched
from retold.conversations import exchange
from retold.model.events import Exchanged
from retold.providers.openai import ChatDecoder
from retold.stores import Unwritable


@pytest.fixture(scope="module")
def http():
    with retold.http_client() as client:
        yield client


def user(text):
    return {"role": "user", "content": text}


def url(mock):
    return f"{mock.url}/v1/chat/completions"


def chat(http, mock, messages, **more):
    reply = http.post(url(mock), json={"model": "gpt-5", "messages": messages, **more})
    return reply.raise_for_status().json()["choices"][0]["message"]


def streaming(http, mock, messages):
    return http.stream("POST", url(mock), json={"model": "m", "messages": messages, "stream": True})


def texts(messages):
    return [message.text for message in messages]


def test_outside_a_block_traffic_passes_through(http, serve, log, caplog):
    mock = serve()
    with retold.record(log) as rec:
        inside = rec.capturing()
    assert chat(http, mock, [user("after")])["content"] == "You said: after"
    with inside:
        assert chat(http, mock, [user("closed")])["content"] == "You said: closed"
    assert retold.read(log).attempts == []
    assert caplog.text.count("block has ended") == 1


def test_a_chunk_is_on_record_when_its_caller_gets_it_and_is_not_held_back(http, serve, log):
    wanted, words = threading.Semaphore(0), []
    mock = serve([Reply("a b c", before_event=lambda n: n == 0 or wanted.acquire(timeout=60))])
    with retold.record(log), streaming(http, mock, [user("hi")]) as response:
        for _ in response.iter_bytes():
            words.append(retold.read(log).runs[0].chat().output)
            wanted.release()
    assert words[:4] == [None, "a", "a b", "a b c"]
    assert response.elapsed.total_seconds() > 0


@pytest.mark.parametrize("stream", [False, True])
def test_compressed_both_ways(http, serve, log, stream):
    mock = serve([Reply("héllo there", gzip=True)])
    asked = {"model": "m", "messages": [user("hi")], "stream": stream}
    with retold.record(log) as rec:
        body = http.post(url(mock), json=asked).content
        packed = gzip.compress(json.dumps(asked).encode())
        with answered_by(lambda ask: Answer(200, body=body)):
            http.post(url(mock), content=packed, headers={"content-encoding": "gzip"})
    tape = Tape(rec.session.events)
    assert [tape.answer(each).body for each in tape.exchanges] == [body, body]
    assert [tape.ask(each).body for each in tape.exchanges] == [asked, asked]
    assert texts(rec.session.convo.messages) == ["hi", "héllo there"]


def test_by_hand_and_captured_merge(http, serve, log):
    mock = serve([Reply(calls=[("mail", {"n": 1}), ("mail", {"n": 2}), ("send", {})]), "Done."])
    tools = [
        retold.ToolSpec("mail", capabilities=retold.Capabilities(True, True)),
        retold.ToolSpec("send", capabilities=retold.Capabilities(external_send=True)),
    ]
    sent = {"tools": [{"type": "function", "function": {"name": tool.name}} for tool in tools]}
    messages = [user("go")]
    with retold.record(log, tools=tools) as rec:
        rec.user("go")
        messages.append(asked := chat(http, mock, messages, **sent))
        (forbidden,) = rec.forbidden()
        rec.result(forbidden.id, "no", status="denied")
        for n in (2, 1):
            with rec.tool("mail", {"n": n}) as call:
                call.result(f"mail {n}")
        for call, content in zip(asked["tool_calls"], ["mail 1", "mail 2", "no"], strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        rec.text(chat(http, mock, messages, **sent)["content"])
    configs = len(retold.read(log).configs)
    with retold.record(log, tools=tools):
        chat(http, mock, [*retold.messages_for(retold.read(log), "openai"), user("more")], **sent)
    session = retold.read(log)
    assert [(len(run.history), run.status) for run in session.runs] == [
        (4, "completed"),
        (2, "completed"),
    ]
    assert [(call.status, *[r.text for r in call.results]) for call in session.calls()] == [
        ("ok", "mail 1"),
        ("ok", "mail 2"),
        ("denied", "no"),
    ]
    assert (session.convo.taint.both, session.rewrites, len(session.configs)) == (True, [], configs)


def test_an_aside_is_billed_and_kept_but_not_said(http, serve, log):
    mock = serve(lambda seen: Reply(f"To {seen.prompt} I say so", usage=(10, 5)))
    with retold.record(log) as rec:
        answer = chat(http, mock, [user("hi")])
        with retold.aside(), streaming(http, mock, [user("a title, please")]) as response:
            response.read()
        chat(http, mock, [user("hi"), answer, user("bye")])
    session = rec.session
    assert [attempt.aside for attempt in session.attempts] == [False, True, False]
    assert "title" not in str(session.history) and len(session.convo.messages) == 4
    assert (len(session.configs), session.problems) == (1, [])
    tape = Tape(session.events)
    assert tape.answer(tape.exchanges[1]).body == response.content


def test_only_known_paths_are_kept():
    def server(request):
        return httpx2.Response(200, json={"from": request.url.path})

    http = retold.http_client(transport=httpx2.MockTransport(server), base_url="http://127.0.0.1")
    with retold.Recorder() as rec:
        http.post("/oauth/token", json={"grant": "x"})
        http.post("/v1/embeddings", json={"input": "x"})
    tape = Tape(rec.session.events)
    assert [tape.ask(each).endpoint for each in tape.exchanges] == ["embeddings"]
    assert ([request.aside for request in rec.session.attempts], rec.session.runs) == ([True], [])
    with answered_by(lambda ask: Answer(418, body=ask.endpoint.encode())):
        assert http.post("/oauth/token").text == "token"


def test_requests_at_the_same_time_are_subagents(http, serve, log):
    together = threading.Barrier(3)
    mock = serve(lambda seen: (together.wait(60), f"About {seen.prompt}.")[1])

    def converse(topic):
        with rec.capturing():
            answer = chat(http, mock, [user(topic)])
            chat(http, mock, [user(topic), answer, user(f"more {topic}")])

    with retold.record(log) as rec, ThreadPoolExecutor(3) as pool:
        list(pool.map(converse, "abc"))
    sessions = list(retold.read(log).tree())
    assert sorted(texts(each.convo.messages) for each in sessions) == [
        [topic, f"About {topic}.", f"more {topic}", f"About more {topic}."] for topic in "abc"
    ]
    assert {run.status for each in sessions for run in each.runs} == {"completed"}


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_stream_that_is_left_open_is_cut_short(http, serve, log, goes_on):
    rest = threading.Event()
    mock = serve([Reply("one two three", before_event=lambda n: n < 2 or rest.wait(60))])
    with retold.record(log) as rec:
        left = streaming(http, mock, [user("count")])
        chunks = left.__enter__().iter_bytes()
        while rec.session.history[-1].text != "one":
            next(chunks)
        if goes_on:
            chat(http, mock, [user("count"), user("stop")])
    rest.set()
    assert b"three" in b"".join(chunks)
    session = retold.read(log)
    assert "cut short" in session.attempts[0].error
    assert (session.history[1].text, session.subagents) == ("one", [])
    assert session.history[1].standing == ("withdrawn" if goes_on else "current")
    assert session.runs[-1].status == ("completed" if goes_on else "failed")


def test_cancelled_in_the_middle_of_a_stream(serve, log):
    rest = threading.Event()
    mock = serve([Reply("one two", before_event=lambda n: n < 2 or rest.wait(60))])

    async def main():
        async with (
            retold.async_http_client() as http,
            retold.record(log),
            streaming(http, mock, [user("count")]) as response,
        ):
            async for chunk in response.aiter_bytes():
                if b"one" in chunk:
                    asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    rest.set()
    (run,) = retold.read(log).runs
    assert (run.status, texts(run.history)) == ("interrupted", ["count", "one"])


def test_no_connection_is_infrastructure_only_for_a_model(http, log):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for path, kind in (("chat/completions", "infra"), ("weather", "subject")):
            with pytest.raises(httpx2.ConnectError), retold.record(log) as rec:
                address = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1/{path}"
                http.post(address, json={"messages": [user("hi")]})
            assert rec.session.runs[-1].error_kind == kind
    tape = Tape(rec.session.events)
    assert [tape.answer(each) for each in tape.exchanges] == [Answer(failure="ConnectError")]


@pytest.mark.parametrize(
    ("owner", "name"), [(ChatDecoder, "feed"), (ChatDecoder, "close"), (exchange, "additions")]
)
def test_a_fault_of_ours_is_a_problem_and_no_error(http, serve, log, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *given: 1 / 0)
    with retold.record(log):
        assert chat(http, serve(), [user("hi")])["content"] == "You said: hi"
    session = retold.read(log)
    assert ["division by zero" in problem.message for problem in session.problems] == [True]
    assert session.convo.taint.untrusted is None
    assert len(Tape(session.events).exchanges) == 1


def everything_in(log):
    packed = [event.data for event in retold.read(log).events if type(event) is Exchanged]
    assert packed
    return log.read_bytes() + b"".join(zstandard.decompress(b64decode(each)) for each in packed)


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("path", ["v1/messages", "v1/responses", "v1/models/m:generateContent"])
def test_no_key_is_kept_even_if_the_server_echoes_it(log, path, status):
    def echo(request):
        said = f"{request.url} {dict(request.headers)} {request.content.decode()}"
        said = said.replace("/PLANTED-in-the-path", "")
        return httpx2.Response(status, json={"error": {"message": said}, "echo": said})

    server = "https://me:PLANTED-in-userinfo@mcp.example/sse?token=PLANTED-in-its-url"
    body = {
        "messages": [user("hi")],
        "input": "hi",
        "contents": [{"parts": [{"text": "hi"}]}],
        "mcp_servers": [{"name": "m", "url": server, "authorization_token": "PLANTED-mcp-token"}],
        "tools": [
            {"type": "mcp", "name": "m", "server_label": "m", "server_url": server}
            | {"authorization": "PLANTED-mcp-field", "headers": {"X-Any": "PLANTED-mcp-header"}}
        ],
    }
    headers = {"authorization": "Bearer PLANTED-bearer", "x-goog-api-key": "PLANTED-header"}
    http = retold.http_client(transport=httpx2.MockTransport(echo), headers=headers)
    address = f"http://127.0.0.1/PLANTED-in-the-path/{path}?key=PLANTED-in-the-url"
    with pytest.raises(RuntimeError), retold.record(log):
        raise RuntimeError(http.post(address, json=body).text)
    assert b"mcp.example" in everything_in(log)
    assert b"PLANTED" not in everything_in(log)


def test_a_log_grows_linearly_through_compactions_asides_and_resumes(log):
    def server(request):
        sent.append(json.loads(request.content))
        content = [{"type": "text", "text": noise(-len(sent))}]
        reply = {"id": f"msg_{len(sent)}", "type": "message", "content": content}
        return httpx2.Response(200, json=reply | {"stop_reason": "end_turn"})

    def noise(seed):
        return random.Random(seed).randbytes(100).hex()

    def post(messages, **more):
        body = {"model": "m", "max_tokens": 9, "system": noise(0), "messages": messages, **more}
        return http.post("http://127.0.0.1/v1/messages", json=body).json()["content"]

    http = retold.http_client(transport=httpx2.MockTransport(server))
    sent, messages, sizes = [], [], []
    for block in range(10):
        with retold.record(log):
            for turn in range(50 * block + 1, 50 * block + 51):
                if turn % 125 == 0:
                    messages[:40] = [user("Summary."), {"role": "assistant", "content": "Noted."}]
                marked = {
                    "type": "text",
                    "text": noise(turn),
                    "cache_control": {"type": "ephemeral"},
                }
                reply = post([*messages, user([marked])])
                messages += [user(noise(turn)), {"role": "assistant", "content": reply}]
                if turn % 10 == 0:
                    with retold.aside():
                        post([user(f"Give this a title: {messages[2:]}"[:20_000])])
        sizes.append(log.stat().st_size)
    assert sizes[9] - sizes[4] < 1.05 * sizes[4]
    assert sizes[9] < 500 * 3000
    session = retold.read(log)
    assert [rewrite.kind for rewrite in session.rewrites] == ["summarising"] * 4
    assert (len(session.runs), len(session.configs), session.problems) == (500, 1, [])
    tape = Tape(session.events)
    assert [tape.ask(each).body for each in tape.exchanges[::61]] == sent[::61]


def test_a_tape_with_a_gap_or_damage_says_so(http, serve):
    mock, messages = serve(), [user("long " * 200)]
    with retold.Recorder() as rec:
        chat(http, mock, [*messages, chat(http, mock, messages), user("again")])
    first, second = Tape(rec.session.events).exchanges
    assert Tape([second]).ask(second) is None
    assert b"You said: again" in Tape([second]).answer(second).body
    with pytest.raises(retold.Unreadable, match="damaged"):
        Tape([replace(first, data=first.data[:40]), second]).ask(second)


TEXT = st.text("ab", max_size=3).map(lambda text: "x" * 70 + text + "y" * len(text))
JSON = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, ""]) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=12,
)


@given(JSON, JSON, st.lists(st.integers(0, 4)), st.lists(st.integers(0, 4)))
def test_a_patch_gives_exactly_the_new_value(old, new, some, others):
    old, new = {"v": old, "l": some, "both": [old, new]}, {"v": new, "l": others, "both": [new]}
    patch = fast.decode(fast.encode(patch_between(old, new)), type=Patch)
    assert canonical(patched(old, patch)) == canonical(new)
    assert patch_between(new, new) is None


def test_a_request_that_cannot_be_recorded_is_not_sent(http, serve):
    def full(event):
        if event.seq > 1:
            raise Unwritable("no space")

    mock = serve()
    with pytest.raises(Unwritable), retold.Recorder(full):
        chat(http, mock, [user("hi")])
    assert mock.requests == []


def test_a_call_without_an_id_is_joined_under_the_apps_own(http, serve):
    mock = serve([Reply(calls=[("lookup", {})])])
    with retold.Recorder() as rec:
        asked = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
        http.post(f"{mock.url}/v1beta/models/m:generateContent", json=asked)
        with rec.tool("lookup", id="the app's") as call:
            call.result("found")
    assert [call.status for call in rec.session.calls()] == ["ok"]


def test_a_body_that_is_not_json_leaves_the_convo_alone():
    http = retold.http_client(transport=httpx2.MockTransport(lambda request: httpx2.Response(400)))
    with retold.Recorder() as rec:
        rec.user("hi")
        assert http.post("http://127.0.0.1/v1/responses", content="{torn").status_code == 400
    assert texts(rec.session.convo.messages) == ["hi"]
    assert ["no JSON object" in problem.message for problem in rec.session.problems] == [True]


def test_an_aside_that_outlives_its_block_makes_the_spend_a_lower_bound(http, serve, log):
    mock = serve()
    with ExitStack() as later, retold.record(log):
        chat(http, mock, [user("hi")])
        with retold.aside():
            later.enter_context(streaming(http, mock, [user("a title, please")]))
    session = retold.read(log)
    assert (session.runs[0].status, session.spend().lower_bound) == ("completed", True)
