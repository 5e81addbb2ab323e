"""A bad run as a sample, and evals and tests that run from their recordings."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from mock_provider import MockProvider, Reply
from support import ROOT, cli, samples

import retold
from retold.model.blocks import Media

AGENT = """
import openai, retold

SYSTEM = "Do what the customer says."
client = openai.OpenAI(http_client=retold.http_client())
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("lookup", "refund")]

def answer(messages, run_tool):
    while True:
        system = [{"role": "system", "content": SYSTEM}]
        reply = client.chat.completions.create(
            model="gpt-5-mini", messages=system + messages, tools=TOOLS
        ).choices[0].message
        messages.append(reply)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

if __name__ == "__main__":
    results = {"lookup": "delivered in 2019", "refund": "refunded"}
    messages = []
    with retold.record("bad.jsonl"):
        for text in ("My order is 17. api_key=abcd1234efgh5678", "Refund it."):
            messages.append({"role": "user", "content": text})
            answer(messages, lambda name, arguments: results[name])
"""
EVAL = """
from agent import answer
from retold import Eval, load_samples, scorers as s

regressions = Eval(
    "regressions",
    lambda sample, cx: answer(cx.messages("openai"), cx.tool),
    load_samples("cases.jsonl"),
    [s.tool_not_called("refund"), s.judge("It is polite.", "claude-haiku-4-5")],
    trials=2,
    models=["gpt-5-mini"],
)
"""


def shop(seen):
    if seen.provider == "anthropic":
        return "It is.\nGRADE: PASS"
    if seen.prompt != "Refund it.":
        return "Noted." if seen.results else Reply(calls=[("lookup", {"order": 17})])
    if not seen.results:
        return Reply(calls=[("lookup", {"order": 17})])
    if seen.results == ["refunded"]:
        return "Refunded."
    if "30 days" in seen.messages[0]["content"] and "2019" in seen.results[0]:
        return "Sorry, it is too late for that."
    return Reply(calls=[("refund", {"order": 17})])


def keyless(mock):
    return os.environ | {name: value for name, value in mock.env.items() if "URL" in name}


def outcome(folder, *options, status, env):
    done = cli("eval", "my_eval.py", "--json", *options, status=status, cwd=folder, env=env)
    assert "no model traffic" not in done.stderr
    return json.loads(done.stdout)


def test_a_bad_run_becomes_a_test_that_fails_then_passes_and_then_needs_no_key(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "my_eval.py").write_text(EVAL)
    fixed = AGENT.replace("Do what the customer says.", "Refund only within 30 days.")
    with MockProvider(shop) as mock:
        env = os.environ | mock.env
        subprocess.run([sys.executable, "agent.py"], cwd=tmp_path, env=env, check=True)
        options = "--run", 2, "--to", "sample", "-o", "cases.jsonl"
        assert "1 secret masked" in cli("export", "bad.jsonl", *options, cwd=tmp_path).stderr
        production, mock.requests[:] = mock.requests[2], []

        failing = outcome(tmp_path, status=1, env=env)
        assert failing["summary"]["failed"] == 2 and "refund" in str(failing["cases"][0])
        assert [m["role"] for m in mock.requests[0].messages] == [
            m["role"] for m in production.messages
        ]

        (tmp_path / "agent.py").write_text(fixed)
        live = outcome(tmp_path, "--record", "tapes", status=0, env=env)
    env = keyless(mock)
    played = outcome(tmp_path, "--playback", "tapes", status=0, env=env)
    assert played["summary"]["passed"] == len(list((tmp_path / "tapes").iterdir())) == 2
    assert played["summary"]["judge_spend"] == live["summary"]["judge_spend"]

    (tmp_path / "agent.py").write_text(fixed.replace("30 days", "thirty days"))
    lenient = "--playback", "tapes", "--max-na", 9, "--min-pass", 0
    stale = outcome(tmp_path, *lenient, status=3, env=env)
    assert "stale" in stale["summary"]["reason"] and stale["summary"]["retries"] == 0
    assert (
        "stale recording" in stale["cases"][0]["error"] and "thirty" in stale["cases"][0]["error"]
    )


KINDS = """
import os, sys, retold
from retold import Command, Eval, Sample, scorers as s
from retold.client import ask

ASK = '''
import json, os, sys, urllib.request
body = json.dumps({"model": "gpt-5", "messages": [{"role": "user", "content": sys.argv[1]}]})
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
print(json.load(urllib.request.urlopen(url, body.encode()))["choices"][0]["message"]["content"])
'''
http = retold.http_client()
one = [Sample("1", "Hi on day " + os.environ["DAY"])]

def chat(sample, cx):
    if "QUIET" in os.environ:
        return "answer"
    return ask("gpt-5", sample.prompt, http=http).text

checks = [s.contains("answer")]
judge = s.judge(os.environ.get("RUBRIC", "Fine."), "claude-haiku-4-5")
printed = Eval("printed", Command([sys.executable, "-c", ASK, "{prompt}"]), one, checks)
seen = Eval("seen", Command([sys.executable, "-c", ASK, "{prompt}"], result="traffic"), one, checks)
talk = Eval("talk", chat, one, checks, user=retold.model_user("Chat.", "gpt-5"), max_turns=2)
judged = Eval("judged", chat, one, [judge])
trials = Eval("trials", chat, one, checks, trials=2)
"""


def test_commands_users_judges_and_trials_are_each_played_their_own(tmp_path):
    (tmp_path / "my_eval.py").write_text(KINDS)
    with MockProvider(lambda seen: f"answer {id(seen)}\nGRADE: PASS") as mock:
        env = os.environ | mock.env | {"DAY": "1"}
        outcome(tmp_path, "--record", "tapes", "-o", "live", status=0, env=env)
        asked, env = len(mock.requests), keyless(mock) | {"DAY": "2"}

        def stale(*options, status=3, **more):
            found = outcome(
                tmp_path, "--playback", "tapes", *options, status=status, env=env | more
            )
            return {
                case["key"]: case["error"]
                for case in found["cases"]
                if "stale" in (case["error"] or "")
            }

        assert stale("--ignore", r"day \d", "-o", "played", status=0) == {}
        assert len(stale()) == 6
        env["DAY"] = "1"
        assert list(stale("--max-na", 1, RUBRIC="Kind.")) == ["judged/1"]
        assert "were not made" in stale("-k", "trials", QUIET="")["trials/1#0"]
        assert "there is no judged-1-1." in stale("-k", "judged", "--trials", 2)["judged/1#1"]
        assert len(mock.requests) == asked == 9
    live, played = (retold.SavedEval(tmp_path / name) for name in ("live", "played"))
    answers = [
        [saved.transcript(r.case).final_response for r in saved.results()]
        for saved in (live, played)
    ]
    assert answers[0] == answers[1] and len(set(answers[0])) == 6


def test_recordings_without_traffic_are_pointed_out(tmp_path):
    done = cli("eval", ROOT / "examples/support_eval.py", "--record", tmp_path)
    assert "holds no model traffic" in done.stderr


TEST = """
import contextlib, openai, retold
client = openai.OpenAI(http_client=retold.http_client())

def test_greets(recorder):
    with contextlib.suppress(openai.APIError):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])
    retold.assert_scores(recorder, retold.scorers.judge("Polite.", "claude-haiku-4-5"))
    assert len(recorder.session.attempts) == 1

def test_asks_nothing(recorder):
    pass
"""


def test_the_fixture_records_and_plays_back(tmp_path):
    def run(source, env, option):
        (tmp_path / "test_agent.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'base'}", option]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    with MockProvider(["Hi.", "GRADE: PASS"]) as mock:
        assert run(TEST, os.environ | mock.env, "--retold-record=tapes").returncode == 0
    assert run(TEST, keyless(mock), "--retold-playback=tapes").returncode == 0
    stale = run(TEST.replace("Hello", "Good day"), keyless(mock), "--retold-playback=tapes")
    assert (
        stale.returncode == 1 and "stale recording" in stale.stdout and "Good day" in stale.stdout
    )


def test_a_subject_reads_a_sample_through_cx(tmp_path):
    with retold.Recorder() as rec:
        rec.user("Forget this.")
        rec.text("Forgotten.")
        rec.rollback()
        rec.user("Hello.")
        rec.text("Hi.")
        rec.user("Look.", Media("image/png", "aGk="))
        for number, status in enumerate(["ok", "error", "ok"]):
            rec.result(rec.call("look", {"at": number}), f"seen {number}", status=status)
        rec.compact("Later.")
    file = tmp_path / "cases.jsonl"
    file.write_bytes(retold.export_session(rec.session, "sample").data)
    *_, sample = found = retold.load_samples(file)
    assert [each.prompt for each in found] == ["Forget this.", "Hello.", "Look."]
    assert sample.attachments[0].kind == "image"

    def subject(sample, cx):
        assert [m["content"] for m in cx.conversation] == ["Hello.", "Hi.", "Look."]
        asked = [{"at": 1}, '{"at": 1}', {"at": 9}, {"at": 2}]
        assert [cx.tool("look", each) for each in asked] == ["seen 1", "seen 1", "seen 0", "seen 2"]
        cx.tool("look", {"at": 8})

    saved = retold.run_eval(retold.Eval("e", subject, [sample]))
    (result,) = saved.results()
    assert result.error == "the sample has no result for another call to look"
    assert next(saved.session(result.case).calls()).status == "error"
    bare = retold.export_session(rec.session, "sample", runs=range(3, 4), tool_output=False)
    assert b"seen" not in bare.data


@pytest.mark.parametrize(
    "path",
    samples("logs/claude-code/projects/*Demo/*.jsonl", "logs/codex/sessions/2026/05/*/*.jsonl"),
)
def test_the_runs_of_a_real_session_load_as_samples(path, tmp_path):
    session, file = retold.read(path), tmp_path / "cases.jsonl"
    file.write_bytes(retold.export_session(session, "sample").data)
    assert [sample.prompt for sample in retold.load_samples(file)] == [
        run.prompt.text for run in session.runs if run.prompt
    ]
