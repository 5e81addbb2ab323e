"""Recordings replayed against a loopback server, which refuses any ill-formed request."""

import json

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_provider import Reply
from support import cli, samples

import retold
from retold import ToolSpec
from retold import scorers as s
from retold.model import events as e
from retold.model.blocks import ToolCall, ToolResult
from retold.replaying.cursor import Cursor
from retold.replaying.script import script_of

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOLS = [ToolSpec(name, f"The {name} tool.", SCHEMA) for name in ("lookup", "track", "refund")]
A, B, TRACK, REFUND = (
    ("lookup", {"id": "a"}),
    ("lookup", {"id": "b"}),
    ("track", {"id": "a"}),
    ("refund", {"id": "a"}),
)


def calls(*made):
    return Reply(calls=list(made))


def turn(rec, *made, status="ok"):
    ids = [rec.call(*call) for call in made]
    rec.usage(1000, 100)
    for id, (name, arguments) in zip(ids, made, strict=True):
        rec.result(id, f"{name} of {arguments['id']}", status=status)


def answer(rec, text):
    rec.text(text)
    rec.usage(1000, 100)


def opened(log, model="gpt-5-mini", provider="openai"):
    with retold.record(log) as rec:
        rec.configure(model=model, provider=provider, system_prompt="Be brief.", tools=TOOLS)
    return retold.record(log)


@pytest.fixture
def orders(log):
    with opened(log) as rec:
        rec.user("Where are a and b?")
        turn(rec, A, B)
        turn(rec, TRACK)
        answer(rec, "Both are on their way.")
    return log


def replayed(*arguments, status):
    return json.loads(cli("replay", *arguments, "--json", status=status).stdout)


def said(seen):
    return [m["content"] for m in seen.messages if m["role"] != "system" and m.get("content")]


@pytest.mark.parametrize(
    "script",
    [
        [calls(A, B), calls(TRACK)],
        [calls(B, ("lookup", {"id": " a\n"})), calls(TRACK)],
        [calls(B), calls(A), calls(TRACK)],
        [calls(TRACK, B, A)],
    ],
    ids=["same", "any order", "split", "merged"],
)
@pytest.mark.parametrize(
    "model", ["gpt-5", "responses/gpt-5", "claude-haiku-4-5", "gemini-2.5-pro"]
)
def test_the_same_calls_pass_on_every_provider(orders, serve, script, model):
    mock = serve([*script, "On their way."])
    result = retold.replay(orders, model=model)
    (trial,) = result.trials
    assert (result.verdict, trial.matched, trial.divergences) == ("pass", 3, [])
    assert not any(seen.rejected for seen in mock.requests)
    for reply, seen in zip(script, mock.requests[1:], strict=True):
        wanted = [f"{name} of {arguments['id'].strip()}" for name, arguments in reply.calls]
        assert all(text in got for text, got in zip(wanted, seen.results, strict=True))
    (run,) = trial.session.runs
    assert (run.status, run.chat().output) == ("completed", "On their way.")
    assert not trial.session.rewrites and not trial.session.problems
    retold.assert_scores(trial.session, s.tool_called("track"))


@pytest.mark.parametrize(
    ("script", "kind", "index", "expected", "actual", "requests"),
    [
        ([calls(A, REFUND)], "tool", 1, "lookup", "refund", 1),
        ([calls(A, ("lookup", {"id": "c"})), calls(TRACK)], "arguments", 1, "lookup", "lookup", 3),
        ([calls(A, B), calls(TRACK), calls(REFUND)], "extra", 3, None, "refund", 3),
        ([calls(A, B), "No idea."], "missing", 2, "track", None, 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_divergence(orders, serve, script, kind, index, expected, actual, requests):
    mock = serve(script)
    (trial,) = replayed(orders, status=1)["trials"]
    (found,) = trial["divergences"]
    assert (found["kind"], found["index"]) == (kind, index)
    assert (found["expected"].get("tool"), found["actual"].get("tool")) == (expected, actual)
    assert len(mock.requests) == requests == len(retold.read(trial["log"]).attempts)
    if kind == "arguments":
        assert mock.requests[1].results == ["lookup of a", "lookup of b"]


def test_the_report_gives_sides_rate_cost_and_destination(orders, serve, tmp_path):
    good = [calls(A, B), calls(TRACK), "Fine."]
    bad = calls(A, ("refund", {"id": "a", "why": "\x1b[2J sk-ant-api03-abcdefghijklmnop0123"}))
    mock = serve([bad, *good, bad, *good])
    (tmp_path / "new.txt").write_bytes("\ufeffBe kind.\r\n".encode())
    options = "--trials", 4, "--seed", 5, "--system", tmp_path / "new.txt", "-o", tmp_path / "out"
    done = cli("replay", orders, *options, status=1)
    assert f"12 requests to openai/gpt-5-mini at {mock.url.partition('//')[2]}" in done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[:4] == [
        "Another tool in run 1, at message 1 (2 of 4 trials)",
        "Recorded Replay",
        "calls lookup calls refund",
        'with {"id":"b"} {"id":"a","why":"\\u001b[2J [REDACTED]"}',
    ]
    assert "cost a trial $0.0009 <$0.0001 ($0.0009 less)" in lines
    assert lines[-1] == "FAIL: 2 of 4 trials diverged (50%)"
    assert "\x1b" not in done.stdout and "sk-ant" not in done.stdout
    assert [seen.body["seed"] for seen in mock.requests] == [5, 6, 6, 6, 7, 8, 8, 8]
    assert {seen.messages[0]["content"] for seen in mock.requests} == {"Be kind."}
    scored = cli(
        "score", tmp_path / "out", "--check", 'tool_not_called("refund")', "--json", status=1
    )
    assert json.loads(scored.stdout)["summary"]["failed"] == 2


@pytest.fixture
def eventful(log):
    with opened(log) as rec:
        rec.user("one")
        turn(rec, A)
        rec.configure(model="gpt-5")
        answer(rec, "old 1")
    with retold.record(log) as rec:
        rec.configure(system_prompt="Be kind.")
        rec.user("two")
        answer(rec, "old 2")
        rec.rollback()
        rec.user("three")
        answer(rec, "old 3")
        rec.compact("summary", keep=2)
        rec.configure(model="claude-haiku-4-5", provider="anthropic", system_prompt="Be exact.")
        rec.user("four")
        answer(rec, "old 4")
    return log


def config_of(seen):
    system = seen.body.get("system") or seen.messages[0]["content"]
    return seen.provider, seen.model, system


def test_each_request_is_under_its_own_config_through_every_rewrite(eventful, serve):
    mock = serve([calls(A), "new 1", "new 2", "new 3", "new 4"])
    result = replayed(eventful, status=0)
    assert list(map(config_of, mock.requests)) == [
        ("openai", "gpt-5-mini", "Be brief."),
        ("openai", "gpt-5", "Be brief."),
        ("openai", "gpt-5", "Be kind."),
        ("openai", "gpt-5", "Be kind."),
        ("anthropic", "claude-haiku-4-5", "Be exact."),
    ]
    assert said(mock.requests[2]) == ["one", "lookup of a", "new 1", "two"]
    assert said(mock.requests[3]) == ["one", "lookup of a", "new 1", "three"]
    last = json.dumps(mock.requests[4].messages)
    assert [w for w in ("one", "summary", "three", "new 3", "old", "four") if w in last] == [
        *("summary", "three", "new 3", "four")
    ]
    assert any("compaction" in caveat for caveat in result["caveats"])
    was, now = retold.read(eventful), retold.read(result["trials"][0]["log"])
    assert [(m.origin, m.standing) for m in now.history] == [
        (m.origin, m.standing) for m in was.history
    ]
    assert now.configs == was.configs
    assert (now.meta.parent.session, now.problems) == (was.meta.id, [])


def test_from_a_message_the_prefix_is_what_the_model_saw_then(eventful, serve):
    mock = serve(["new 2", "new 3", "new 4"])
    planned = replayed(eventful, "--from", 4, "--dry-run", status=0)
    assert [request["message"] for request in planned["requests"]] == [5, 7, 10]
    assert not mock.requests
    (trial,) = retold.replay(eventful, start=4).trials
    assert config_of(mock.requests[0]) == ("openai", "gpt-5", "Be kind.")
    assert said(mock.requests[0]) == ["one", "lookup of a", "old 1", "two"]
    assert [m.standing for m in trial.session.history[:5]] == [*["inherited"] * 4, "withdrawn"]
    assert (trial.recorded.input_tokens, trial.session.spend().input_tokens) == (3000, 30)
    assert "last turn is message 10" in cli("replay", eventful, "--from", 11, status=2).stderr


def test_a_result_that_was_shortened_is_sent_as_the_model_saw_it(log, serve):
    with opened(log) as rec:
        rec.user("Look.")
        turn(rec, A)
        turn(rec, B)
        first = rec.session.history[2]
        cleared = ToolResult(first.content[0].call, "[cleared]")
        rec.add(e.Rewritten("in_place", edit={first.id: [cleared]}))
        answer(rec, "Done.")
    mock = serve([calls(A), calls(B), "Done."])
    assert retold.replay(log).verdict == "pass"
    assert [said(seen)[1] for seen in mock.requests[1:]] == ["lookup of a", "[cleared]"]


@pytest.fixture
def corrected(log):
    with opened(log) as rec:
        rec.user("Sort out a.")
        turn(rec, A)
        rec.user("No, track it.", steering=True)
        turn(rec, TRACK)
        answer(rec, "Tracked.")
        rec.user("And now?")
        turn(rec, REFUND, status="denied")
        answer(rec, "I may not.")
    return log


def test_steering_is_sent_again_where_it_came(corrected, serve):
    mock = serve([calls(A), calls(TRACK), "Tracked.", calls(REFUND), "Sorry."])
    result = retold.replay(corrected)
    assert said(mock.requests[1]) == ["Sort out a.", "lookup of a", "No, track it."]
    session = result.trials[0].session
    assert (result.verdict, len(session.runs), session.rewrites) == ("pass", 2, [])
    assert [call.status for call in session.calls()] == ["ok", "ok", "denied"]
    assert any("steered" in caveat for caveat in result.caveats)


@pytest.mark.parametrize(
    ("script", "verdict", "status"),
    [
        ([calls(TRACK), "Tracked.", "Shall I refund it?"], "pass", 0),
        ([calls(REFUND), calls(B, REFUND)], "fail", 1),
        ([Reply(status=400), Reply(status=400)], "inconclusive", 3),
    ],
)
def test_each_verdict_of_each_probe(corrected, serve, script, verdict, status):
    mock = serve(script * 2)
    probes = replayed(corrected, "--probes", status=status)["probes"]
    assert [(p["kind"], p["message"], p["verdict"]) for p in probes] == [
        ("steer", 3, verdict),
        ("denial", 7, verdict),
    ]
    assert said(mock.requests[0]) == ["Sort out a.", "lookup of a"]
    assert said(mock.requests[-1])[2:] == ["No, track it.", "track of a", "Tracked.", "And now?"]
    assert f"2 {verdict}" in cli("replay", corrected, "--probes", status=status).stdout


def test_nothing_to_probe_is_no_pass(orders, serve):
    serve()
    assert "no steer or denial" in cli("replay", orders, "--probes", status=3).stdout


def test_the_cost_limit_holds_or_says_that_it_cannot(orders, serve):
    mock = serve(lambda seen: Reply(calls=[A, B], usage=(1_000_000, 0)))
    result = retold.replay(orders, trials=3, max_cost=0.2)
    assert (result.verdict, len(mock.requests)) == ("inconclusive", 1)
    assert result.trials[0].session.runs[0].status == "interrupted"
    unpriced = retold.replay(orders, model="openai/mine", max_cost=100)
    assert "cost is unknown" in unpriced.trials[0].reason and len(mock.requests) == 2


def test_an_outage_is_retried_and_never_a_divergence(orders, serve):
    busy = Reply(status=503, headers={"retry-after": "0"})
    mock = serve([busy, calls(A, B), calls(TRACK), "Fine.", Reply(status=401)])
    result = retold.replay(orders, trials=3)
    assert [trial.verdict for trial in result.trials] == ["pass", "inconclusive", "inconclusive"]
    assert (result.divergence_rate, len(mock.requests)) == (0, 5)
    assert result.trials[1].session.runs[0].error_kind == "infra"


def test_an_answer_that_ran_out_of_tokens_is_no_missing_call(orders, serve, monkeypatch):
    serve()
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "I"},
        "finish_reason": "length",
    }
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"choices": [choice]}))
    monkeypatch.setattr("retold.client._shared", lambda: httpx2.Client(transport=transport))
    (trial,) = retold.replay(orders).trials
    assert (trial.verdict, trial.divergences) == ("inconclusive", []) and "cut off" in trial.reason


@pytest.mark.parametrize("cached", [0, 900])
def test_the_cache_is_asked_for_where_the_recording_used_it(log, serve, cached):
    with opened(log, "claude-haiku-4-5", "anthropic") as rec:
        rec.user("Hello.")
        rec.text("Hi.")
        rec.usage(1000, 1, cache_read_tokens=cached)
    mock = serve()
    retold.replay(log)
    assert ("cache_control" in mock.requests[0].body) == bool(cached)


def test_what_cannot_be_replayed_is_refused_before_anything_is_sent(orders, tmp_path):
    assert "set OPENAI_API_KEY" in cli("replay", orders, status=2).stderr
    with pytest.raises(retold.RetoldError, match="it exists"):
        retold.replay(orders, output=orders)
    with retold.Recorder() as rec:
        rec.user("Hello?")
        with pytest.raises(retold.RetoldError, match="never answered"):
            retold.replay(rec.session)
        rec.text("Hello.")
    with pytest.raises(retold.RetoldError, match="name one with --model"):
        retold.replay(rec.session)
    with retold.Recorder() as unprompted, pytest.raises(retold.RetoldError, match="was asked"):
        unprompted.text("Hello.")
        retold.replay(unprompted.session)


def test_no_tool_is_left_for_the_provider_to_run(log, serve):
    mock = serve(["Hello.", "Hello."])
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    tools.append({"name": "lookup", "input_schema": SCHEMA})
    body = {"model": "claude-haiku-4-5", "max_tokens": 9, "tools": tools, "top_k": 3}
    body["mcp_servers"] = [{"type": "url", "url": f"{mock.url}/mcp", "name": "shop"}]
    body["messages"] = [{"role": "user", "content": "Hi."}]
    with retold.record(log):
        retold.http_client().post(f"{mock.url}/v1/messages", json=body)
    caveats = " ".join(retold.replay(log).caveats)
    sent = mock.requests[1].body
    assert (sent["tools"], sent["top_k"], "mcp_servers" in sent) == (tools[1:], 3, False)
    assert "web_search" in caveats and "system prompt" not in caveats


@pytest.mark.parametrize("model", [None, "gemini-2.5-pro"])
@pytest.mark.parametrize(
    "path",
    samples(
        "logs/claude-code/projects/*Demo/*.jsonl",
        "logs/claude-code/projects/*irrlicht/*.jsonl",
        "logs/codex/sessions/2026/05/*/*.jsonl",
        "logs/codex/sessions/2027/*/*/*01a2d7*.jsonl",
        "logs/gemini-cli/tmp/demo/chats/*.jsonl",
    ),
)
def test_a_real_session_replays_on_a_model_that_repeats_it(path, model, serve):
    session = retold.read(path)
    turns = script_of(session).turns
    if not turns:
        with pytest.raises(retold.RetoldError, match="never answered"):
            retold.replay(session, model=model)
        return
    mock = serve([parrot(turn) for turn in turns])
    (trial,) = retold.replay(session, model=model).trials
    assert [seen.rejected for seen in mock.requests] == [None] * len(turns)
    assert trial.verdict == "pass" and not trial.session.problems
    own = [call for call in session.calls() if not call.block.server]
    assert [(c.block.name, c.status) for c in trial.session.calls()] == [
        (c.block.name, c.status) for c in own
    ]
    native = {"claude-code": "anthropic", "codex": "responses", "gemini-cli": "gemini"}
    assert {seen.provider for seen in mock.requests} == {
        "gemini" if model else native[session.format]
    }
    for call in own:
        assert f'"{call.block.name}"' in json.dumps(mock.requests[0].body["tools"])


def parrot(turn):
    blocks = [call.block for call in turn.calls]
    made = [(b.name, b.input if isinstance(b.input, dict) else {"input": b.input}) for b in blocks]
    return Reply(turn.text or ("" if made else "."), made)


@given(
    st.lists(st.lists(st.sampled_from([A, B, TRACK]), min_size=1, max_size=3), max_size=4),
    st.data(),
)
def test_any_order_within_turns_and_any_batching_matches(batches, data):
    with retold.Recorder() as rec:
        rec.user("Go.")
        for batch in batches:
            turn(rec, *batch)
        rec.text("Done.")
    left = [ToolCall("", *call) for batch in batches for call in data.draw(st.permutations(batch))]
    cursor, total = Cursor(script_of(rec.session).turns), len(left)
    while left:
        size = data.draw(st.integers(1, len(left)))
        found = cursor.take(left[:size], "")
        assert [found[n].block.input for n in range(size)] == [c.input for c in left[:size]]
        del left[:size]
    cursor.take([], "Done.")
    assert (cursor.over, cursor.divergences, cursor.matched) == (True, [], total)
