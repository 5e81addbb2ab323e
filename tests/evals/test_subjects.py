"""Each kind of subject, through the Python call."""

import asyncio
import os
import sys
import textwrap
import threading

import pytest
from mock_provider import MockProvider, Reply

import retold
from retold import Command, Eval, RetoldError, Sample, Transcript, model_user, run_eval
from retold import scorers as s


def trajectory(answer, prompt="hi"):
    call = {"tool_call_id": "c", "function_name": "lookup", "arguments": {"id": 17}}
    return {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "a", "version": "1"},
        "steps": [
            {"step_id": 1, "source": "user", "message": prompt},
            {
                "step_id": 2,
                "source": "agent",
                "message": "",
                "tool_calls": [call],
                "observation": {"results": [{"source_call_id": "c", "content": "shipped"}]},
            },
            {"step_id": 3, "source": "agent", "message": answer, "metrics": {"prompt_tokens": 7}},
        ],
    }


def only_case(subject, sample=None, **options):
    saved = run_eval(Eval("e", subject, [sample or Sample("1", "hi")], [s.succeeded()], **options))
    (result,) = saved.results()
    return result, saved.transcript(result.case), saved.session(result.case)


def said(session):
    return [(message.role, message.text) for message in session.history if message.text]


def by_hand(sample, cx):
    cx.recorder.user(sample.prompt)
    with cx.recorder.tool("lookup", {"id": 17}) as call:
        call.result("shipped")
    cx.recorder.text("done")


async def by_hand_and_returned(sample, cx):
    async with cx.recorder:
        await asyncio.sleep(0)
        by_hand(sample, cx)
    return "done"


@pytest.mark.parametrize(
    "subject",
    [
        by_hand,
        by_hand_and_returned,
        lambda sample, cx: by_hand(sample, cx) or Transcript.response("done"),
        lambda sample, cx: trajectory("done"),
        lambda sample, cx: Transcript.from_trajectory(trajectory("done")),
    ],
)
def test_every_way_of_answering_keeps_the_whole_trajectory_once(subject, home):
    result, transcript, session = only_case(subject)
    assert (result.verdict, transcript.final_response) == ("passed", "done")
    (call,) = transcript.tool_invocations()
    assert (call.name, call.arguments, call.result) == ("lookup", {"id": 17}, "shipped")
    assert said(session)[:2] == [("user", "hi"), ("assistant", "done")]
    assert result.duration_ms is not None
    (saved,) = home.rglob("cases.jsonl")
    assert saved.read_text().count("lookup") == 1


def test_what_a_subject_returns_outranks_what_it_recorded():
    _, transcript, session = only_case(lambda sample, cx: by_hand(sample, cx) or "DONE")
    assert (transcript.final_response, transcript.iterations) == ("DONE", 2)
    assert said(session)[-1] == ("assistant", "DONE")


def test_a_transcript_that_json_cannot_hold_is_repaired():
    result, transcript, _ = only_case(lambda sample, cx: Transcript("\ud83d", metadata={"x": os}))
    assert (result.verdict, transcript.final_response) == ("passed", "\ufffd")


@pytest.mark.parametrize("method", ["", "spawn"])
def test_it_runs_inside_an_event_loop_with_a_closure_as_in_a_notebook(method, monkeypatch):
    monkeypatch.setenv("RETOLD_START_METHOD", method)
    answer = "yes"

    async def agent(sample, cx):
        return os._exit(3) if sample.id == "2" else answer

    async def cell():
        samples = [Sample(id, "?") for id in "123"]
        return run_eval(Eval("e", agent, samples, [s.equals("yes")]), concurrency=1)

    assert [r.verdict for r in asyncio.run(cell()).results()] == ["passed", "failed", "passed"]


def test_a_worker_that_is_no_fork_loads_the_file_if_it_cannot_be_sent(bench, monkeypatch):
    monkeypatch.setenv("RETOLD_START_METHOD", "spawn")
    bench.write("""
        import threading
        lock = threading.Lock()
        e = Eval("e", lambda sample, cx: str(lock.locked()), samples(1), [s.equals("false")])
    """)
    assert run_eval(bench.file, concurrency=1).summary.passed == 1
    lock = threading.Lock()
    with pytest.raises(RetoldError, match="cannot be sent"):
        run_eval(Eval("e", lambda sample, cx: lock.locked(), [Sample("1", "?")]))


@pytest.mark.parametrize("returns", [str, trajectory])
def test_turns_and_a_simulated_user_make_one_trajectory(returns):
    def agent(sample, cx):
        cx.state["turns"] = cx.state.get("turns", 0) + 1
        assert len(cx.conversation) == 2 * cx.state["turns"] - 1
        return returns(f"re: {sample.prompt}")

    def user(sample, conversation):
        return f"why {conversation[-1]['content']}"

    result, transcript, session = only_case(agent, Sample("1", ["a", "b"]), user=user, max_turns=3)
    assert [text for _, text in said(session)] == [
        *("a", "re: a", "b", "re: b", "why re: b", "re: why re: b")
    ]
    assert (result.verdict, transcript.final_response) == ("passed", "re: why re: b")
    if returns is trajectory:
        assert [call.result for call in transcript.tool_invocations()] == ["shipped"] * 3
        assert transcript.usage.input_tokens == 21


def test_a_model_plays_the_user_and_a_captured_chat_is_one_conversation(monkeypatch):
    from retold.client import complete
    from retold.model.blocks import Text
    from retold.model.config import Config
    from retold.model.events import Said

    def agent(sample, cx):
        messages = [Said("", [Text(m["content"])], m["role"]) for m in cx.conversation]
        return complete(Config("gpt-5"), messages, http=retold.http_client()).text

    with MockProvider(["Which order?", "17", "Shipped.", "[DONE]"]) as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        user = model_user("Your order is {order}.", "claude-haiku-4-5")
        sample = Sample("1", "Where is it?", metadata={"order": 17})
        result, transcript, session = only_case(agent, sample, user=user)
    assert [text for _, text in said(session)] == ["Where is it?", "Which order?", "17", "Shipped."]
    assert "Your order is 17." in str(mock.requests[1].body)
    assert (transcript.final_response, result.spend.input_tokens) == ("Shipped.", 40)


def python(source, *arguments, **options):
    return Command([sys.executable, "-c", textwrap.dedent(source), *arguments], **options)


def test_a_command_gets_its_folder_and_prompt_and_leaves_files():
    command = python(
        """
        import os, pathlib, sys
        pathlib.Path("out.txt").write_text(pathlib.Path("in/a.txt").read_text().upper())
        pathlib.Path("binary").write_bytes(b"\\xff")
        print(sys.argv[1], sys.stdin.read(), os.environ["RETOLD_SEED"], os.environ["MINE"])
        """,
        "{prompt}",
        stdin=True,
        files=True,
        env={"MINE": "x"},
    )
    sample = Sample("1", "$(a) {workdir}", files={"in/a.txt": "seed"})
    _, transcript, _ = only_case(command, sample, seed=5)
    assert transcript.final_response == "$(a) {workdir} $(a) {workdir} 5 x"
    assert transcript.files == {"in/a.txt": "seed", "out.txt": "SEED"}


def test_each_case_of_a_command_has_a_fresh_folder():
    command = python("import os; print(len(os.listdir())); open('left', 'w')")
    eval = Eval("e", command, [Sample("1", "?")], [s.equals("0")], trials=2)
    assert run_eval(eval, concurrency=1).summary.passed == 2


@pytest.mark.parametrize(
    ("command", "files", "error"),
    [
        (python("import sys; sys.exit('no good')"), {}, "exit 1: no good"),
        (Command(["no-such-program"]), {}, "cannot start no-such-program"),
        (python("", result="atif"), {}, "wrote no file"),
        (python("", result="traffic"), {}, "no model traffic"),
        (python(""), {"../escaped": ""}, "outside its working folder"),
    ],
)
def test_a_command_that_goes_wrong_fails_its_case(command, files, error):
    result, _, _ = only_case(command, Sample("1", "?", files=files))
    assert result.verdict == "failed" and error in result.error


def test_a_command_may_write_a_trajectory():
    source = f"import json, sys; json.dump({trajectory('done')!r}, open(sys.argv[1], 'w'))"
    _, transcript, _ = only_case(python(source, "{trajectory}", result="atif"))
    assert (transcript.final_response, transcript.tool_calls) == ("done", ["lookup"])


def test_a_command_is_graded_on_its_model_traffic():
    source = """
        import json, os, sys, urllib.request
        def ask(messages):
            body = json.dumps({"model": "gpt-5", "messages": messages}).encode()
            url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
            request = urllib.request.Request(url, body, {"content-type": "application/json"})
            return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        first = [{"role": "user", "content": sys.argv[1]}]
        turn = ask(first)
        ask([*first, turn, {"role": "tool", "tool_call_id": "c1", "content": "shipped"}])
    """
    script = [Reply(status=500), Reply(calls=[("lookup", {"id": 17}, "c1")]), "It shipped."]
    with MockProvider(script) as mock:
        command = python(source, "{prompt}", result="traffic", env=mock.env)
        result, transcript, session = only_case(command)
    assert (result.verdict, result.attempts, result.spend.input_tokens) == ("passed", 2, 20)
    assert [call.result for call in transcript.tool_invocations()] == ["shipped"]
    assert said(session) == [("user", "hi"), ("assistant", "It shipped.")]


def test_a_returned_trajectory_cannot_hide_a_recorded_call_from_a_prohibition():
    def subject(sample, cx):
        cx.recorder.result(cx.recorder.call("Bash", {"command": "rm -rf x"}))
        call = {"tool_call_id": "c", "function_name": "lookup", "arguments": {}}
        step = {"step_id": 1, "source": "agent", "message": "done", "tool_calls": [call]}
        return {"agent": {"name": "a", "version": "1"}, "steps": [step]}

    checks = [s.tools_used_exactly(["lookup"]), s.never(kind="shell", matches="rm -rf")]
    (result,) = run_eval(Eval("e", subject, [Sample("1", "q")], checks)).results()
    assert [score.passed for score in result.scores] == [True, False]
