"""`retold.asgi` behind a real server, reading what a real recorder writes."""

import asyncio
import gzip
import json
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from uuid import uuid4

import httpx2
import pytest
from browser import PATIENCE, running, serving, until
from fastapi import FastAPI
from streams import (
    KEY,
    THREAD,
    View,
    as_live,
    bearer,
    grant,
    plain,
    server_command,
    subscribed,
    up_to,
)
from support import write_lines

import retold
from retold.chat import sse
from retold.session.frames import frames as frames_of
from retold.stores.folder import Files

PRIVATE = "for-the-backend-only"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def log(folder):
    return folder / f"{THREAD}.jsonl"


@pytest.fixture
def url(folder):
    with serving(retold.asgi(folder, key=KEY)) as url:
        yield url


def get(url, **options):
    return httpx2.get(url, **{"headers": bearer(KEY), "timeout": PATIENCE} | options)


def answer(log, prompt="Where is it?", **options):
    with retold.record(log, **options) as rec:
        rec.user(prompt)
        rec.reasoning(PRIVATE)
        rec.text("One moment.")
        rec.result(rec.call("lookup", {"order": PRIVATE}, id=PRIVATE), PRIVATE)
        rec.text("It has ")
        rec.text("shipped.")
        rec.data("card", {"n": 17})
        rec.usage(9, 5)
        return rec.run_id


def runs_in(frames):
    return list(dict.fromkeys(frame["runId"] for frame in frames if "runId" in frame))


def test_a_subscriber_who_is_there_before_the_log_sees_what_a_fetch_gives(url, log):
    view = View()
    with subscribed(url) as stream:
        run = answer(log)
        frames = up_to(stream, "done")
    for frame in frames:
        view.apply(frame)
    fetched = get(f"{url}/api/v1/promptruns/{run}").json()
    assert fetched == plain(retold.read(log).runs[0].chat())
    assert view.transcript(run) == as_live(fetched["transcript"])
    assert [item["type"] for item in fetched["transcript"]] == ["text", "tool", "text", "data"]
    assert PRIVATE not in json.dumps([frames, get(f"{url}/api/v1/threads/{THREAD}").json()])


def test_a_conversation_has_each_runs_input(url, log):
    thread = f"{url}/api/v1/threads/{THREAD}"
    assert get(thread).json() == {"id": THREAD, "runs": []}
    first, second = answer(log, "One?"), answer(log, "Two?", channel="side")
    assert [(run["id"], run["input"], run["channel"]) for run in get(thread).json()["runs"]] == [
        (first, "One?", "default"),
        (second, "Two?", "side"),
    ]
    assert [run["id"] for run in get(f"{thread}?channel=side").json()["runs"]] == [second]


def test_promptjugglers_python_client_parses_every_kind_of_run(url, log):
    from promptjuggler import PromptJuggler

    client = PromptJuggler(KEY, base_url=url)
    completed = client.get_prompt_run(answer(log))
    assert (completed.status, completed.output) == ("completed", "One moment.It has shipped.")
    assert (len(completed.transcript), completed.token_usage.total) == (4, 14)
    with retold.record(log) as rec:
        run = rec.run_id
        rec.text("Half")
        assert client.get_prompt_run(run).status == "pending"
        rec.end_run(ValueError("no stock"))
    failed = client.get_prompt_run(run)
    assert (failed.status, failed.transcript) == ("failed", [])
    assert failed.error == "Sorry, something went wrong."
    assert client.create_stream_token(THREAD).url == f"{url}/stream/{THREAD}"


def test_every_cursor_resumes_exactly_on_another_server(url, folder, log):
    answer(log), answer(log)
    with subscribed(url, run="first") as stream:
        frames = up_to(stream, "done") + up_to(stream, "done")
    with serving(retold.asgi(folder, key=KEY)) as other:
        for place, frame in enumerate(frames[:-1], 1):
            with subscribed(other, after=frame["id"], run="first") as stream:
                assert [next(stream) for _ in frames[place:]] == frames[place:]


def test_a_new_subscriber_starts_at_the_open_run_or_at_the_one_it_names(url, log):
    _, second = answer(log), answer(log)
    with retold.record(log) as rec:
        rec.text("Under way")
        with subscribed(url) as stream:
            assert [frame["kind"] for frame in up_to(stream, "token")] == ["reset", "token"]
        with subscribed(url, run=second) as stream:
            assert runs_in(up_to(stream, "done") + up_to(stream, "token")) == [second, rec.run_id]


def test_a_subscriber_cut_off_before_its_first_frame_misses_no_run(url, log):
    answer(log)
    with subscribed(url) as stream:
        cursor = next(stream)["id"]
    missed = answer(log)
    with subscribed(url, after=cursor) as stream:
        assert runs_in(up_to(stream, "done")) == [missed]


def test_channels_filter(url, log):
    runs = [answer(log, channel=channel) for channel in ("a", "b", "c")]
    with subscribed(url, run="first", channel=["a", "c"]) as stream:
        assert runs_in(up_to(stream, "done") + up_to(stream, "done")) == runs[::2]


@pytest.mark.parametrize("cursor", ["nonsense", "7", "1-0.1.0", "-1"])
def test_an_unknown_cursor_gets_stale_with_a_good_one_and_a_replay(url, log, cursor):
    run = answer(log)
    with subscribed(url, after=cursor) as stream:
        stale, *replay = up_to(stream, "done")
    assert stale == {"id": stale["id"], "kind": "stale"}
    assert (replay[0]["kind"], runs_in(replay)) == ("reset", [run])
    with subscribed(url, after=stale["id"]) as stream:
        assert up_to(stream, "done") == replay


@pytest.mark.parametrize("in_place", [True, False])
def test_a_log_that_is_replaced_goes_stale(url, log, tmp_path, in_place):
    other = tmp_path / "other.jsonl"
    answer(log)
    run = answer(other, "A longer question than the first")
    with subscribed(url, run="first") as stream:
        up_to(stream, "done")
        log.write_bytes(other.read_bytes()) if in_place else other.replace(log)
        frames = up_to(stream, "done")
    assert (frames[0]["kind"], runs_in(frames)) == ("stale", [run])


WRITER = """
import sys, retold
with retold.record(sys.argv[1]) as rec:
    rec.text("Half")
    rec.call("lookup", {})
    input()
"""


@pytest.mark.parametrize("torn", [b"", b'{"type":"delta","mess'])
def test_a_killed_writer_is_a_failure_whose_cursor_outlives_the_resume(url, log, torn):
    with subscribed(url) as stream:
        with subprocess.Popen([sys.executable, "-c", WRITER, log], stdin=subprocess.PIPE) as writer:
            up_to(stream, "tool_start")
            with log.open("ab") as file:
                file.write(torn)
            writer.kill()
        stopped, failure = up_to(stream, "failure")
        assert (stopped["status"], failure["code"]) == ("error", "interrupted")
        fetched = get(f"{url}/api/v1/promptruns/{failure['runId']}").json()
        assert (fetched["status"], fetched["error"]) == ("failed", failure["message"])
        run = answer(log)
        following = up_to(stream, "done")
    assert (following[0]["kind"], runs_in(following)) == ("reset", [run])
    with subscribed(url, after=stopped["id"]) as stream:
        assert up_to(stream, "done") == [failure, *following]


def test_nobody_is_let_in_by_default(folder, log):
    run = answer(log)
    paths = [f"api/v1/promptruns/{run}", f"api/v1/threads/{THREAD}", f"stream/{THREAD}"]
    for app in (retold.asgi(folder), retold.asgi(folder, key="another")):
        with serving(app) as url:
            for headers in ({}, bearer(KEY), bearer("None"), {"Authorization": b"Bearer \xe9"}):
                answers = [get(f"{url}/{path}", headers=headers) for path in paths]
                answers.append(httpx2.post(f"{url}/{paths[1]}/stream-token", headers=headers))
                assert {(a.status_code, *a.json()) for a in answers} == {(401, "error")}
    with pytest.raises(retold.RetoldError, match="the key is empty"):
        retold.asgi(folder, key="")


def owns(request, thread):
    return request.headers.get("x-user") == thread


async def owns_later(request, thread):
    return owns(request, thread)


@pytest.mark.parametrize("authorize", [owns, owns_later])
def test_authorize_decides_for_each_thread_and_every_worker_takes_the_token(folder, authorize):
    runs = {user: answer(folder / f"{user}.jsonl") for user in ("one", "two")}
    headers = {"x-user": "one"}
    apps = [retold.asgi(folder, authorize=authorize) for _ in range(2)]
    with serving(apps[0]) as url, serving(apps[1]) as other:
        for user, status in (("two", 403), ("one", 200)):
            for path in (f"promptruns/{runs[user]}", f"threads/{user}"):
                assert get(f"{url}/api/v1/{path}", headers=headers).status_code == status
            granted = httpx2.post(f"{url}/api/v1/threads/{user}/stream-token", headers=headers)
            assert granted.status_code == status
        token = bearer(granted.json()["token"])
        assert httpx2.head(f"{other}/stream/one", headers=token).status_code == 200


def test_a_token_opens_its_own_stream_and_nothing_else(url, log):
    run, token = answer(log), grant(url)["token"]
    for path in (f"stream/{uuid4()}", f"api/v1/promptruns/{run}", f"api/v1/threads/{THREAD}"):
        assert get(f"{url}/{path}", headers=bearer(token)).status_code == 401
    assert get(f"{url}/stream/{THREAD}", headers=bearer(f"9{token}")).status_code == 401


def test_a_stream_ends_with_its_token_which_is_then_refused(folder, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT", 0.05)
    with serving(retold.asgi(folder, key=KEY, token_seconds=1)) as url:

        def listen():
            token = bearer(grant(url)["token"])
            heard = get(f"{url}/stream/{THREAD}", headers=token)
            return "\n: " in heard.text and (token, heard.text)

        token, heard = until(listen)
        assert "id: 0\nevent: reconnect\ndata: {}\n\n" in heard
        until(lambda: time.time() > int(token["Authorization"][7:].split(".")[0]) / 1000)
        refused = get(f"{url}/stream/{THREAD}", headers=token)
    assert (refused.status_code, refused.json()) == (401, {"error": "the stream token has expired"})


def test_no_id_reaches_a_file_outside_the_folder(url, folder, tmp_path):
    outside = tmp_path / "outside.jsonl"
    run = answer(outside)
    answer(folder / "inside.jsonl")
    (folder / "link.jsonl").symlink_to(outside)
    absolute = str(tmp_path / "outside").replace("/", "%2F")
    for id in ("..%2Foutside", "%2E%2E%5Coutside", absolute, "link", "a%00", "a%0A", "x" * 300):
        assert get(f"{url}/api/v1/threads/{id}").status_code == 404
        assert get(f"{url}/api/v1/promptruns/{id}").status_code == 404
        granted = httpx2.post(f"{url}/api/v1/threads/{id}/stream-token", headers=bearer(KEY))
        assert granted.status_code == 404
    assert get(f"{url}/api/v1/promptruns/{run}").status_code == 404


def test_a_run_is_found_among_other_files_as_logs_grow_and_move(url, folder, log):
    def status(run):
        return get(f"{url}/api/v1/promptruns/{run}").status_code

    first, later = answer(log), str(uuid4())
    (folder / "junk.jsonl").write_text("not a log\n")
    with retold.record(folder / "quoting.jsonl") as rec:
        rec.call("lookup", {"run": later})
    assert (status(first), status(later)) == (200, 404)
    answer(log, run_id=later)
    assert status(later) == 200
    log.rename(folder / "moved.jsonl")
    assert status(first) == 200


def test_an_unreadable_log_is_an_error_that_names_no_file(url, log, caplog):
    write_lines(log, [{"type": "header", "format": "retold", "version": 2, "session": {"id": "s"}}])
    for refused in (
        get(f"{url}/api/v1/threads/{THREAD}"),
        get(f"{url}/stream/{THREAD}", headers=bearer(grant(url)["token"])),
    ):
        assert refused.status_code == 500
        assert refused.json() == {"error": "the thread's log cannot be read"}
    assert "Upgrade retold" in caplog.text


def test_explain_rewords_errors_live_and_fetched(folder, log):
    with retold.record(log) as rec:
        rec.end_run(ValueError(PRIVATE))
    with serving(retold.asgi(folder, key=KEY, explain=lambda error: "Sorry.")) as url:
        with subscribed(url, run="first") as stream:
            assert up_to(stream, "failure")[-1]["message"] == "Sorry."
        assert get(f"{url}/api/v1/threads/{THREAD}").json()["runs"][0]["error"] == "Sorry."


def test_the_streams_url_is_right_under_a_prefix_and_behind_a_proxy(folder, log):
    app = FastAPI()
    app.mount("/chat", retold.asgi(folder, key=KEY))
    app.mount("/fixed", retold.asgi(folder, key=KEY, public_url="https://shop.example/x/"))
    run = answer(log)
    with serving(app) as url:
        with subscribed(f"{url}/chat", run=run) as stream:
            assert runs_in(up_to(stream, "done")) == [run]
        assert grant(f"{url}/fixed")["url"] == f"https://shop.example/x/stream/{THREAD}"
    forwarded = bearer(KEY) | {"Host": "shop.example", "X-Forwarded-Proto": "https"}
    with serving(app, root_path="/v2") as url:
        granted = httpx2.post(f"{url}/chat/api/v1/threads/t/stream-token", headers=forwarded)
    assert granted.json()["url"] == "https://shop.example/v2/chat/stream/t"


def test_only_the_named_origins_pass_a_preflight(folder):
    def preflight(origin):
        asked = {"Method": "GET", "Headers": "authorization,last-event-id"}
        headers = {f"Access-Control-Request-{name}": value for name, value in asked.items()}
        return httpx2.options(f"{url}/stream/t", headers=headers | {"Origin": origin})

    with serving(retold.asgi(folder, key=KEY, origins=["https://shop.example"])) as url:
        allowed = preflight("https://shop.example").raise_for_status()
        assert allowed.headers["access-control-allow-headers"] == "authorization,last-event-id"
        assert preflight("https://other.example").status_code == 400


def test_shutdown_asks_subscribers_to_reconnect(folder, log):
    answer(log)
    with running(server_command(folder), stderr=subprocess.PIPE) as server:
        with subscribed(server.url, run="first") as stream:
            done = up_to(stream, "done")[-1]
            server.terminate()
            assert list(stream) == [{"id": done["id"], "kind": "reconnect"}]
        assert server.communicate(timeout=PATIENCE)[1] == b""


def test_subscribers_who_stop_reading_cost_little_and_delay_nobody(url, log):
    with retold.record(log) as rec:
        for _ in range(1000):
            rec.text("x" * 10_000)
    request = f"GET /stream/{THREAD}?run=first HTTP/1.1\r\nHost: a\r\n"
    request += f"Authorization: Bearer {grant(url)['token']}\r\n\r\n"
    stalled = [socket.socket() for _ in range(10)]
    with subscribed(url) as stream:
        tracemalloc.start()
        try:
            for connection in stalled:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                connection.connect(("127.0.0.1", httpx2.URL(url).port))
                connection.sendall(request.encode())
                assert connection.recv(12) == b"HTTP/1.1 200"
            with subscribed(url, run="first") as reader:
                assert sum(1 for _ in iter(lambda: next(reader)["kind"], "done")) == 1001
            held = tracemalloc.get_traced_memory()[0]
            run = answer(log)
            assert runs_in(up_to(stream, "done")) == [run]
        finally:
            tracemalloc.stop()
            for connection in stalled:
                connection.close()
    assert held < 5_000_000, "between them they are owed 100 MB"


def test_another_programs_file_is_followed_as_it_grows(tmp_path):
    def line(role, n, text):
        message = {"id": f"m{n}", "role": role, "content": [{"type": "text", "text": text}]}
        ids = {"uuid": f"u{n}", "parentUuid": f"u{n - 1}" if n else None, "sessionId": "s"}
        return {"type": role, "message": message, **ids}

    lines = [line(("user", "assistant")[n % 2], n, f"Text {n}") for n in range(4)]
    path = write_lines(tmp_path / "s.jsonl", lines[:2])
    with (
        serving(retold.asgi(Files(lambda: {"s": path}), key=KEY)) as url,
        subscribed(url, "s", run="first") as stream,
    ):
        token = up_to(stream, "token")[-1]
        with path.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines[2:])
        frames = up_to(stream, "token")
        assert get(f"{url}/api/v1/promptruns/{token['runId']}").json()["output"] == "Text 1"
    assert [frame["kind"] for frame in frames] == ["done", "reset", "token"]
    assert frames[-1]["text"] == "Text 3"


def test_python_follows_a_recorder_in_its_own_loop(log):
    async def main():
        async with aclosing(retold.follow(log)) as frames:
            waiting = asyncio.ensure_future(anext(frames))
            async with retold.record(log) as rec:
                rec.text("Hi")
                assert (await waiting).kind == "reset"
                assert (await anext(frames)).text == "Hi"
            assert (await anext(frames)).kind == "done"
        await asyncio.sleep(0)
        assert len(asyncio.all_tasks()) <= 2, "nothing but this task and its time limit is left"

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\n" + text.replace(b"\n", b"\n\n"),
        bytes.strip,
        gzip.compress,
    ],
    ids=["bom-crlf", "cr", "blank-lines", "no-last-newline", "gzip"],
)
def test_a_log_gives_the_same_frames_however_it_was_saved(url, log, saved):
    run = answer(log)
    clean = [frame.id for frame in frames_of(retold.read(log).events)]
    log.write_bytes(saved(log.read_bytes()))
    with subscribed(url, run="first") as stream:
        assert [frame["id"] for frame in up_to(stream, "done")] == clean
    assert get(f"{url}/api/v1/promptruns/{run}").json()["status"] == "completed"


def test_recording_and_following_go_on_while_tools_hold_all_of_the_loops_threads(log):
    async def chat():
        async with retold.record(log) as rec:
            rec.text("Hi")
        async with aclosing(retold.follow(log)) as frames:
            return [(await anext(frames)).kind for _ in range(3)]

    async def main():
        loop, finished = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, finished.wait)
        try:
            return await asyncio.wait_for(chat(), PATIENCE)
        finally:
            finished.set()

    assert asyncio.run(main()) == ["reset", "token", "done"]


def test_a_line_past_the_limit_costs_a_follower_that_line_alone(url, log, monkeypatch):
    monkeypatch.setattr("retold.formats.source.MAX_LINE", 2000)
    with subscribed(url) as stream, retold.record(log) as rec:
        for text in ("Before", "x" * 5000, " after"):
            rec.text(text)
        run = rec.run_id
        rec.end_run()
        frames = up_to(stream, "done")
    assert [frame["text"] for frame in frames if "text" in frame] == ["Before", " after"]
    assert get(f"{url}/api/v1/promptruns/{run}").json()["output"] == "Before after"


def test_a_requests_body_is_never_waited_for(url):
    head = (
        f"POST /api/v1/threads/{THREAD}/stream-token HTTP/1.1\r\nHost: a\r\n"
        f"Authorization: Bearer {KEY}\r\nContent-Length: {2**40}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx2.URL(url).port), PATIENCE) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
