"""PromptJuggler's own browser client, run by Node against a server in another process."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from browser import PATIENCE, free_port, running, serving
from streams import KEY, THREAD, as_live, bearer, server_command, up_to
from support import SAMPLES, needs_samples

import retold
from retold.chat.api import APOLOGY
from retold.formats.log import lines_of
from retold.model import events as e
from retold.model.blocks import Citation, Text

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (HERE / "node_modules").exists()),
    reason="needs Node, and `npm install` in tests/chat",
)


@contextmanager
def client(url, *threads, query=""):
    """What the client reports, one dict at a time. A gap fails the test."""

    def reports():
        for report in map(json.loads, node.stdout):
            assert report["kind"] != "gap" and not report.get("gapped"), report
            yield report

    command = ["node", HERE / "client.js", url, KEY, query, *threads]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as node:
        watchdog = threading.Timer(3 * PATIENCE, node.kill)
        watchdog.start()
        try:
            yield reports()
        finally:
            watchdog.cancel()
            node.kill()


def showing(reports, text):
    """The reports up to the first transcript that ends in this text."""
    seen = []
    while not (seen and seen[-1]["transcript"][-1:] == [text_item(text)]):
        seen += up_to(reports, "transcript")
    return seen


def text_item(text):
    return {"type": "text", "content": text, "citations": []}


def fetch(url, run):
    return httpx2.get(f"{url}/api/v1/promptruns/{run}", headers=bearer(KEY)).json()


def test_it_follows_a_retry_a_reconnect_a_restart_and_a_failure(tmp_path):
    log, port, command = tmp_path / f"{THREAD}.jsonl", free_port(), server_command(tmp_path)
    with client(f"http://127.0.0.1:{port}", THREAD) as reports, retold.record(log) as rec:
        with running(command, port):
            up_to(reports, "connected")
            rec.user("Where is it?")
            rec.text("One moment.")
            rec.result(rec.call("lookup", {}), "shipped")
            rec.add(e.Responded("first", [Text("It is lo")]))
            showing(reports, "It is lo")
            rec.add(e.Responded("first", error="overloaded", standing="withdrawn"))
            rec.add(e.Responded("second", [Text("It ", (Citation("https://shop.example"),))]))
            showing(reports, "It ")
        assert up_to(reports, "disconnected")[-1]["reason"] == "server handoff"
        rec.add(e.Delta("second", 0, "has "))
        with running(command, port) as server:
            seen = showing(reports, "It has ")
            server.kill()
        rec.add(e.Delta("second", 0, "shipped."))
        rec.data("card", {"n": 17})
        rec.end_run()
        with running(command, port) as server:
            *_, last, done = seen = seen + up_to(reports, "done")
            fetched = fetch(server.url, done["runId"])
            assert last["transcript"] == as_live(fetched["transcript"])
            assert fetched["output"] == "One moment.It has shipped."
            assert fetched["transcript"][2]["citations"] and fetched["error"] == APOLOGY
            assert "stale" not in [report["kind"] for report in seen]

            rec.text("Half")
            rec.end_run(ValueError("no stock"))
            *_, last, failure = up_to(reports, "failure")
            assert last["transcript"] == [text_item("Half")]
            assert failure["message"] == fetch(server.url, failure["runId"])["error"]


@needs_samples
def test_it_holds_the_fetched_run_for_all_recorded_traffic(tmp_path):
    threads, awaited = [], set()
    for path in sorted(SAMPLES.glob("providers/*.har")):
        session = retold.read(path)
        (tmp_path / f"{path.stem}.jsonl").write_bytes(b"".join(lines_of(session.events)))
        with retold.record(tmp_path / f"{path.stem}.jsonl") as rec:
            awaited.add(rec.run_id)
        threads.append(path.stem)
    live = {}
    with (
        serving(retold.asgi(tmp_path, key=KEY)) as url,
        client(url, *threads, query="?run=first") as reports,
        httpx2.Client(headers=bearer(KEY)) as http,
    ):
        while awaited:
            report = next(reports)
            if report["kind"] == "transcript":
                live[report["thread"], report["runId"]] = report["transcript"]
            elif report["kind"] == "done":
                awaited.discard(report["runId"])
        compared = 0
        for thread in threads:
            for run in http.get(f"{url}/api/v1/threads/{thread}").json()["runs"]:
                if run["status"] == "completed":
                    assert live.get((thread, run["id"]), []) == as_live(run["transcript"])
                    compared += bool(run["transcript"])
    assert compared >= len(threads) // 2
