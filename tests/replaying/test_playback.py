"""Agents on the official SDKs, recorded and then played back with the server gone."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import openai
import pytest
import sdk_agents
from hypothesis import given
from hypothesis import strategies as st
from mock_provider import Reply
from playback_support import addresses, online, say
from support import ROOT, cli

import retold
from retold.capture.tape import canonical
from retold.replaying.player import differences

__all__ = ["addresses"]


def client_for(mode):
    return retold.async_http_client() if mode == "async" else retold.http_client()


def views(session):
    transcript = session.transcript()
    return (
        [(m.id, m.origin, m.content, m.config) for m in session.history],
        [(run.chat().output, run.chat().transcript) for run in session.runs],
        (transcript.final_response, transcript.tool_calls, transcript.usage),
        retold.messages_for(session, "anthropic"),
    )


@pytest.mark.parametrize("way", sdk_agents.WAYS, ids="-".join)
def test_every_sdk_is_played_back_to_the_same_views(way, log):
    provider, mode, delivery = way

    def ask(question):
        agent = sdk_agents.AGENTS[provider]
        return asyncio.run(agent(question, mode == "async", delivery != "whole", client_for(mode)))

    with online(), retold.record(log):
        answer = ask("Where is my blue parcel?")
    with retold.playback(log) as player, retold.Recorder() as again:
        assert ask("Where is my blue parcel?") == answer
    assert views(again.session) == views(retold.read(log)) and player.unused == 0
    assert not [name for name in os.environ if name.endswith("_API_KEY")]

    with pytest.raises(retold.StaleRecording) as stale, retold.playback(log):
        ask("Where is my green parcel?")
    _, recorded, now = str(stale.value).splitlines()
    assert "request 1 differs at" in str(stale.value)
    assert "my blue parcel" in recorded and "my green parcel" in now


def test_a_program_is_played_back_through_the_proxy(tmp_path):
    program = ("--", sys.executable, sdk_agents.__file__)
    with online():
        recorded = cli("record", "-o", tmp_path / "logs", *program)
    played = cli("playback", tmp_path / "logs", "-o", tmp_path / "again", *program)
    assert played.stdout == recorded.stdout and "retold:" not in played.stderr
    before, after = (
        {s.title: views(s) for s in map(retold.read, (tmp_path / name).glob("*.jsonl"))}
        for name in ("logs", "again")
    )
    assert before == after and len(before) == 17


ASK = """
import json, os, sys, urllib.request
body = json.dumps({"model": "gpt-5", "messages": [{"role": "user", "content": sys.argv[1]}]})
try:
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode())
except OSError:
    pass
sys.exit(int(sys.argv[2]))
"""


def test_the_exit_status_tells_of_a_difference_that_the_program_swallowed(log):
    def program(text, status=0):
        return "--", sys.executable, "-c", ASK, text, status

    with online([]) as mock:
        cli("record", "-o", log, *program("Today is 2026-01-02. Be kind."))
        changed = cli("playback", log, *program("Today is 2026-01-02. Be curt."), status=1)
        assert len(mock.requests) == 1
    assert "differs at messages[0].content\n" in changed.stderr and "Be curt." in changed.stderr
    later = program("Today is 2027-11-12. Be kind.", 7)
    cli("playback", log, "--ignore", r"\d{4}-\d\d-\d\d", *later, status=7)
    silent = cli("playback", log, "--", sys.executable, "-c", "", status=1)
    assert "no request came" in silent.stderr
    assert "bad pattern" in cli("playback", log, "--ignore", "(", *later, status=2).stderr
    by_hand = cli("playback", ROOT / "examples/session.jsonl", *later, status=2)
    assert "no provider's bytes" in by_hand.stderr


def test_threads_find_their_own_answers_and_nothing_goes_out(log):
    questions = [f"question {n}" for n in range(12)]
    with online([]) as mock:
        client = openai.OpenAI(http_client=retold.http_client())
        with retold.record(log):
            answers = [say(question, client) for question in questions]
        with retold.playback(log), ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda q: say(q, client), questions[::-1])) == answers[::-1]
        stale = pytest.raises(retold.StaleRecording, match="recorded: 'question 7'")
        with stale, retold.playback(log), ThreadPoolExecutor() as pool:
            pool.submit(say, "question 7?", client)
        assert len(mock.requests) == 12
        assert say("live again", client) == "You said: live again"


def test_each_answer_is_given_once_in_order_and_a_retry_does_not_wait(log):
    def ask():
        client = anthropic.Anthropic(http_client=retold.http_client())
        messages = [{"role": "user", "content": "Roll a die."}]
        reply = client.messages.with_raw_response.create(model="m", max_tokens=9, messages=messages)
        return reply.parse().content[0].text, reply.retries_taken

    busy = Reply(status=529, headers={"retry-after-ms": "1"})
    with online([busy, "four", "two"]), retold.record(log):
        rolls = [ask(), ask()]
    with pytest.raises(retold.StaleRecording, match="more often"), retold.playback(log):
        assert [ask(), ask()] == rolls == [("four", 1), ("two", 0)]
        with suppress(anthropic.BadRequestError):
            ask()


def test_a_block_that_no_request_reached_is_an_error(log):
    with online([]), retold.record(log):
        say("hi")
    with pytest.raises(retold.StaleRecording, match="http_client"), retold.playback(log):
        pass


def test_a_difference_shows_its_place_and_hides_secrets(log):
    long = "word " * 500 + "sk-ant-api03-abcdefghijklmnop0123 \x1b[2J{} end"
    with online([]), retold.record(log):
        say(long.format("old"), seed=1)
    for text, more, shown in [
        (long.format("new"), {"seed": 1}, r"now: +'…word .*\[REDACTED\] \\x1b\[2Jnew end'"),
        (long.format("old"), {}, r"differs at seed\n  recorded: 1\n  now: +\(nothing\)"),
    ]:
        with pytest.raises(retold.StaleRecording, match=shown), retold.playback(log):
            say(text, **more)


def test_the_public_names_stay_functions_whatever_was_imported():
    code = (
        "import importlib, pkgutil, retold\n"
        "for found in pkgutil.walk_packages(retold.__path__, 'retold.'):\n"
        "    if 'replay' in found.name or 'playback' in found.name:\n"
        "        importlib.import_module(found.name)\n"
        "assert callable(retold.replay) and callable(retold.playback)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


JSON = st.recursive(
    st.sampled_from([None, True, 1, 1.0, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
)


@given(JSON, JSON)
def test_values_differ_exactly_where_their_fingerprints_would(old, new):
    found = list(differences(old, new))
    assert bool(found) == (canonical(old) != canonical(new))
    assert all(each.size > 0 and str(each).count("\n") == 2 for each in found)
    assert not list(differences(old, json.loads(json.dumps(old))))
