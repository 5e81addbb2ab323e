"""Logs as format version 1 wrote them. They must open, whole, for ever: never regenerate them."""

import json
from typing import get_args

import pytest
from support import ROOT, load

import retold
from retold.model.events import Event

GOLDEN = ROOT / "tests/golden"
LOGS = [GOLDEN / "by_hand.jsonl", GOLDEN / "captured.jsonl"]


def views(path):
    session = retold.read(path)
    return {
        to: json.loads(retold.export_session(session, to).data)
        for to in ("chat", "transcript", "session")
    }


def as_much_as(now, then):
    """`now` without the keys that later releases have added."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_much_as(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_much_as, now, then))
    return now


def converse(base_url):
    """The program that made `captured.jsonl`. It uses no SDK, whose requests would change."""
    messages = [{"role": "user", "content": "Where is order 17?"}]
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]
    asked = {"model": "local", "messages": messages, "tools": tools}
    with retold.http_client(base_url=base_url, headers={"authorization": "Bearer none"}) as http:
        message = http.post("chat/completions", json=asked).json()["choices"][0]["message"]
        messages += (
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "shipped"},
        )
        stream = http.post("chat/completions", json=asked | {"stream": True}).text
    chunks = [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for c in chunks for choice in c["choices"])


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.stem)
def test_the_views_are_what_they_were(path):
    then = load(path.with_suffix(".views.json"))
    assert as_much_as(views(path), then) == then


def test_the_logs_hold_every_event_of_version_1():
    assert {type(event) for path in LOGS for event in retold.read(path).events} == set(
        get_args(Event)[:16]
    )


def test_the_facts_of_the_log_made_by_hand():
    session = retold.read(LOGS[0])
    t, spend = session.transcript(), session.spend()
    assert [run.status for run in session.runs] == ["completed", "failed", "failed"]
    assert (t.tool_calls, t.errored_infra()) == (["lookup", "delegate", "page", "card"], True)
    assert (spend.input_tokens, spend.output_tokens, spend.cost_usd) == (240, 14, 0.4375)
    assert [m.text for m in session.convo.messages] == [
        "Order 17 has shipped.",
        "It has shipped — Friday.\u2028🚚",
        "Thanks!",
        "You're welcome.",
    ]


def test_a_golden_log_resumes(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(LOGS[0].read_bytes())
    with retold.record(path) as rec:
        rec.user("One more thing.")
    session = retold.read(path)
    assert (len(session.runs), session.convo.taint.both) == (4, True)


def test_a_golden_log_plays_back():
    with retold.playback(LOGS[1]):
        assert converse("http://127.0.0.1/v1") == "It has shipped."
