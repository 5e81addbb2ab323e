"""How a run ended, how long it took and what belongs to it, the same in every view."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from claude import Log, use
from starlette.testclient import TestClient
from support import cli, write_lines

import retold
from retold import scorers as s
from retold.model import events as e
from retold.model.blocks import Text, ToolCall
from retold.recording import journal
from retold.scoring.score import verdict
from retold.session.fold import fold
from retold.session.frames import frames

START = datetime(2026, 1, 1, tzinfo=UTC)


def succeeded(session):
    return verdict(retold.grade(session.transcript(), [s.succeeded()]))


def copies(session, folder):
    for to in ("retold", "atif", "transcript"):
        (path := folder / f"copy.{to}").write_bytes(retold.export_session(session, to).data)
        yield retold.read(path)


def asked(*events):
    return fold([e.header(e.Meta("s")), e.Said("q", [Text("Go")]), *events])


def fetched(folder, **options):
    client = TestClient(retold.asgi(folder, authorize=lambda request, thread: True, **options))
    return client.get("/api/v1/threads/t").json()["runs"]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (e.Responded("a", stop="refusal"), "the model refused"),
        (e.Responded("a", stop="SAFETY"), "a safety filter blocked"),
        (e.Responded("a", stop="content_filter"), "a safety filter blocked"),
        (e.Responded("a", stop="length"), "the limit on tokens"),
        (e.RunEnded("completed", stop_cause="max_turns"), "its limit on turns"),
    ],
)
def test_what_cut_a_run_short_is_in_every_view(tmp_path, ending, reason):
    session = asked(e.Responded("a", [Text("So far")]), ending)
    for each in (session, *copies(session, tmp_path)):
        chat = each.runs[-1].chat()
        assert (chat.status, chat.output, reason in chat.error) == ("completed", "So far", True)
        assert (succeeded(each), each.transcript().error) == ("failed", None)
    for to in ("html", "markdown"):
        assert reason in retold.export_session(session, to).data.decode()
    (tmp_path / "copy.retold").rename(path := tmp_path / "t.jsonl")
    assert reason in cli("show", path).stdout
    assert reason in fetched(tmp_path)[0]["error"]


def test_a_limit_that_the_agent_went_on_from_ends_nothing():
    session = asked(e.Responded("a", [Text("So")], stop="length"), e.Responded("b", stop="stop"))
    assert (session.runs[0].reason, succeeded(session)) == (None, "passed")


@pytest.mark.parametrize(
    ("cause", "status"), [("max_turns", "completed"), ("interrupted", "stopped")]
)
def test_mechas_stop_causes(tmp_path, cause, status):
    meta = {"id": "s", "created_at": "2026-01-01T00:00:00Z", "workspace": "/w"}
    records = [
        {"record": "meta", "provider": "p", "model": "m"} | meta,
        {"record": "message", "role": "user", "content": [{"type": "text", "text": "Go"}]},
        {"record": "outcome", "stop_cause": cause},
    ]
    session = retold.read(write_lines(tmp_path / "s.jsonl", records))
    assert (session.runs[0].status, session.runs[0].stop_cause) == (status, cause)
    assert succeeded(session) == "failed"


def test_a_stopped_run_keeps_its_text_and_has_not_succeeded(tmp_path):
    session = asked(e.Responded("a", [Text("So far")]), e.RunEnded("stopped"))
    for each in (session, *copies(session, tmp_path)):
        run = each.runs[0]
        assert (run.status, succeeded(each)) == ("stopped", "failed")
        assert (run.chat().status, run.chat().output) == ("completed", "So far")
    assert [frame.kind for frame in frames(session.events)] == ["reset", "token", "done"]


def test_a_run_that_the_next_prompt_overtook_did_not_complete():
    session = asked(e.Responded("a", [ToolCall("c", "slow", {})]), e.Said("q2", [Text("Well?")]))
    assert [run.status for run in session.runs] == ["stopped", "pending"]


def test_a_pending_run_is_not_judged_in_any_copy(tmp_path):
    rec = retold.Recorder()
    rec.user("Go")
    rec.text("So far")
    assert succeeded(rec.session) == "na"
    assert [succeeded(each) for each in copies(rec.session, tmp_path)] == ["failed", "na", "na"]


def test_another_programs_run_is_interrupted_after_a_day_of_silence(tmp_path):
    log = Log()
    log.user("Go")
    log.reply(use("Bash", command="make"), stop="tool_use")
    path = log.save(tmp_path / "s.jsonl")
    for hours, status, judged in [(23, "pending", "na"), (25, "interrupted", "failed")]:
        os.utime(path, (time.time() - hours * 3600,) * 2)
        session = retold.read(path)
        assert (session.runs[0].status, succeeded(session)) == (status, judged)


def test_an_exceptions_text_reaches_the_browser_only_if_the_app_asks(tmp_path):
    with pytest.raises(RuntimeError), retold.record(tmp_path / "t.jsonl") as rec:
        rec.user("Go")
        raise RuntimeError("no row in ledger_7")
    assert "ledger_7" not in json.dumps(runs := fetched(tmp_path))
    assert runs[0]["error"] == "Sorry, something went wrong."
    assert "ledger_7" in fetched(tmp_path, explain=str)[0]["error"]


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_clock_leaves_a_recorded_duration_true(monkeypatch, step):
    clocks = {"time": START.timestamp(), "monotonic": 50.0}
    for name in clocks:
        monkeypatch.setattr(journal, name, lambda name=name: clocks[name])
    with retold.Recorder() as rec:
        rec.user("Go")
        clocks.update(time=clocks["time"] + 2 + step, monotonic=52.0)
        rec.text("Done")
        rec.user("Again")
    first, second = rec.session.runs
    assert (first.duration_ms, second.started_at) == (2000, START + timedelta(seconds=2 + step))


def test_times_that_run_backwards_give_no_duration():
    session = fold(
        [
            e.Said("q", [Text("Go")], time=START),
            e.Responded("a", [Text("Done")], time=START - timedelta(hours=1)),
        ]
    )
    score = s.latency_within(100)(None, session.transcript())
    assert (session.duration_ms, score.passed, score.verified) == (None, False, False)


def test_a_subagent_that_is_read_last_belongs_to_the_run_that_started_it():
    def subagent(id, call=None, minutes=None):
        created = minutes and START + timedelta(minutes=minutes)
        return e.header(e.Meta(id, created_at=created, parent=e.Parent("s", call)), id)

    def run(number, *content):
        at = START + timedelta(minutes=10 * number)
        return e.Said(f"q{number}", [Text("Go")], time=at), e.Responded(f"a{number}", [*content])

    runs = [*run(0, ToolCall("c", "Task", {})), *run(1, Text("Yes")), *run(2, Text("Yes"))]
    session = fold([*runs, subagent("by call", "c", 25), subagent("by time", None, 15)])
    assert [[s.meta.id for s in run.subagents] for run in session.runs] == [
        ["by call"],
        ["by time"],
        [],
    ]

    session = fold([*runs, subagent("anywhere")])
    assert [(run.subagents, len(run.gaps)) for run in session.runs] == [([], 1)] * 3
    assert (len(session.subagents), session.all_gaps()) == (1, [])


def test_an_outage_of_geminis_interactions_api_reaches_the_app_as_it_is():
    from google import genai

    overloaded = httpx2.MockTransport(
        lambda request: httpx2.Response(503, json={"error": {"code": 503, "message": "busy"}})
    )
    options = {
        "base_url": "http://127.0.0.1",
        "httpx_client": httpx2.Client(transport=overloaded),
        "retry_options": {"attempts": 1},
    }
    client = genai.Client(api_key="none", http_options=options)
    with pytest.raises(Exception, match="busy"), retold.Recorder() as rec:
        client.interactions.create(model="gemini-2.5-flash", input="Hello")
    assert (rec.session.runs[0].status, rec.session.runs[0].error_kind) == ("failed", "infra")
