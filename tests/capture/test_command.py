"""`retold record`, and the proxy under it."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
from mock_provider import Reply
from support import RETOLD, cli

import retold
from retold.capture.command import Logs
from retold.capture.proxy import Proxy
from retold.capture.tape import Answer
from retold.capture.traffic import Traffic
from retold.conversations import router as conversations
from retold.recording.recorder import journal_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")

PRELUDE = """
import json, os, signal, sys, urllib.request
def ask(*texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    body = json.dumps({"model": "m", "messages": messages}).encode()
    reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
    return json.load(reply)["choices"][0]["message"]["content"]
"""


def program(code):
    return ["--", sys.executable, "-c", PRELUDE + code]


def convo(session):
    return [message.text for message in session.convo.messages]


def test_output_input_and_status_are_the_programs(serve, home):
    serve()
    done = cli("record", *program("print(ask(input())); sys.exit(7)"), input="hi", status=7)
    (log,) = (home / "retold" / "recordings").glob("*.jsonl")
    assert (done.stdout, done.stderr) == ("You said: hi\n", f"retold: recorded {log}\n")
    assert [run.status for run in retold.read(log).runs] == ["completed"]


def test_one_log_is_resumed_and_holds_other_conversations_as_subagents(serve, log):
    serve()
    cli("record", "-o", log, *program("ask('one', ask('one'), 'two')"))
    earlier = "'one', 'You said: one', 'two', 'You said: two'"
    cli("record", "-o", log, *program(f"ask({earlier}, 'three'); ask('unrelated')"))
    session = retold.read(log)
    assert [run.prompt.text for run in session.runs] == ["one", "two", "three"]
    assert [convo(each) for each in session.subagents] == [["unrelated", "You said: unrelated"]]


@pytest.mark.parametrize(
    ("reply", "error", "kind"),
    [
        (Reply(calls=[("lookup", {})]), "exited with status 1", "subject"),
        (Reply(status=503), "503", "infra"),
    ],
)
def test_a_program_that_fails_in_a_run(serve, log, reply, error, kind):
    serve([reply])
    code = "sys.tracebacklimit = 0; sys.stderr = None; ask('hi'); sys.exit(1)"
    cli("record", "-o", log, *program(code), status=1)
    (run,) = retold.read(log).runs
    assert (run.status, run.error_kind, error in run.error) == ("failed", kind, True)


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("handled", [False, True])
def test_signals_are_passed_on(serve, log, number, handled):
    serve([Reply(calls=[("lookup", {})])])
    handler = "lambda *_: os._exit(5)" if handled else "signal.SIG_DFL"
    code = f"signal.signal({number}, {handler}); ask('hi'); print(flush=True); input()"
    with subprocess.Popen(
        [*RETOLD, "record", "-o", log, *program(code)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == (5 if handled else 128 + number)
    assert retold.read(log).runs[0].end.status == ("failed" if handled else "interrupted")


def test_what_goes_wrong_before_the_program_starts(log, monkeypatch):
    assert "no such program" in cli("record", "-o", log, "--", "python x.py", status=2).stderr
    assert not log.exists()
    assert "asked no model" in cli("record", *program("")).stderr
    with retold.record(log):
        assert "another recorder" in cli("record", "-o", log, *program(""), status=2).stderr
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost:8080")
    assert "OPENAI_BASE_URL is not an http" in cli("record", *program(""), status=2).stderr


@contextmanager
def through(traffic, **options):
    """A client of the proxy, as the recorded program would make one."""
    with (
        Proxy(traffic, **options) as proxy,
        httpx2.Client(base_url=proxy.environment["OPENAI_BASE_URL"], timeout=60) as client,
    ):
        yield client


def ask(client, *texts, **options):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    reply = client.post("chat/completions", json={"model": "m", "messages": messages}, **options)
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("awake", [64, 2])
def test_conversations_with_the_same_answers_stay_apart(serve, tmp_path, monkeypatch, awake):
    monkeypatch.setattr(conversations, "AWAKE", awake)
    serve(lambda seen: "OK.")
    topics, logs = [f"topic {n // 2}" for n in range(12)], Logs(tmp_path)

    with through(logs.traffic) as client, ThreadPoolExecutor(12) as pool:
        for more in ([], ["OK.", "more"], ["OK.", "more", "OK.", "bye"]):
            list(pool.map(lambda topic, more=more: ask(client, topic, *more), topics))
    logs.close(None)
    sessions = [retold.read(log.path) for log in logs.written]
    assert sorted(map(convo, sessions)) == [[t, "OK.", "more", "OK.", "bye", "OK."] for t in topics]
    assert {(len(each.runs), len(each.history)) for each in sessions} == {(3, 6)}


def test_a_stream_is_passed_on_at_once_and_breaks_as_it_did(serve):
    got = threading.Event()
    mock = serve([Reply("a b c", before_event=lambda n: n < 2 or got.wait(60), cut=3, abort=True)])
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    with (
        retold.Recorder() as rec,
        through(Traffic.into(journal_of(rec))) as client,
        client.stream("POST", "chat/completions?v=1", json=body, headers={"x-own": "1"}) as reply,
        pytest.raises(httpx2.RemoteProtocolError),
    ):
        for chunk in reply.iter_bytes():
            if b'"a"' in chunk:
                assert convo(rec.session) == ["hi", "a"]
                got.set()
    assert (convo(rec.session), rec.session.runs[0].error_kind) == (["hi", "a b"], "infra")
    assert {name.lower(): value for name, value in mock.requests[0].headers.items()}["x-own"] == "1"


def test_an_aside_by_header_and_a_chunked_request(serve):
    mock = serve()
    pieces = [b'{"model": "m", "messages": [{"role": ', b'"user", "content": "hi"}]}']
    with retold.Recorder() as rec, through(Traffic.into(journal_of(rec))) as client:
        ask(client, "a title", headers={"Retold-Aside": "1"})
        client.post("chat/completions", content=iter(pieces))
    assert (convo(rec.session), rec.session.subagents) == (["hi", "You said: hi"], [])
    assert "retold-aside" not in map(str.lower, mock.requests[0].headers)


def test_only_the_given_address_is_served(serve):
    mock = serve()
    with through(None) as client:
        assert client.post("chat/completions", headers={"host": "example.com"}).status_code == 404
        assert client.post(client.base_url.copy_with(path="/v1/responses")).status_code == 404
        raw = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
        raw.request("POST", client.base_url.path, headers={"content-length": str(2**40)})
        assert raw.getresponse().status == 400
        raw.close()
    assert mock.requests == []


def test_a_provider_that_is_down_is_a_502():
    with socket.socket() as deaf, retold.Recorder() as rec:
        deaf.bind(("127.0.0.1", 0))
        environ = {"OPENAI_API_BASE": f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"}
        with through(Traffic.into(journal_of(rec)), environ=environ) as client:
            reply = client.post("responses", json={"input": "hi"})
    assert (reply.status_code, rec.session.runs[0].error_kind) == (502, "infra")
    assert "no answer from 127.0.0.1" in reply.text


def test_an_answerer_takes_the_networks_place(serve):
    mock = serve()
    with through(
        None, answerer=lambda ask: Answer(201, {"x": "y"}, ask.endpoint.encode())
    ) as client:
        reply = client.post("responses", json={"input": "hi"})
    assert (reply.status_code, reply.headers["x"], reply.text) == (201, "y", "responses")
    assert mock.requests == []


def test_the_program_reaches_the_proxy_past_its_own():
    with Proxy(None, {"http_proxy": "http://127.0.0.1:1", "no_proxy": "intranet"}) as proxy:
        assert proxy.environment["no_proxy"] == "intranet,127.0.0.1"


def test_questions_that_share_their_examples_are_not_one_conversation(serve, tmp_path):
    serve(lambda seen: "positive")
    logs = Logs(tmp_path)
    with through(logs.traffic) as client:
        for review in ("fine", "great", "superb"):
            ask(client, "lovely", "positive", review)
    logs.close(None)
    runs = [retold.read(log.path).runs for log in logs.written]
    assert [run.prompt.text for (run,) in runs] == ["fine", "great", "superb"]


def test_a_title_that_is_asked_for_first_is_not_the_session(serve, log):
    serve()
    cli("record", "-o", log, *program("ask('title'); ask('one', ask('one'), 'two')"))
    cli("record", "-o", log, *program("ask('one', 'You said: one', 'two', 'You said: two', '3')"))
    session = retold.read(log)
    assert [run.prompt.text for run in session.runs] == ["one", "two", "3"]
    assert session.problems == []
    assert [convo(each) for each in session.subagents] == [["title", "You said: title"]]
