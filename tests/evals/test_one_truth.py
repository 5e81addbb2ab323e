"""Whatever a subject records and returns, its case is one session, and scores alike everywhere."""

import json

import pytest
from any_subject import CHECKS, samples, subject
from support import cli

import retold
from retold import Eval, Sample, SavedEval, Transcript, run_eval
from retold import scorers as s
from retold.export import Options
from retold.export.cases import exported_case

NO_RM = s.never(kind="shell", matches="rm -rf")


def exports(saved, result, folder):
    """The case as each export that can be read back gives it."""
    for to in ("retold", "atif", "transcript"):
        (path := folder / f"case.{to}").write_bytes(
            exported_case(saved, result, to, Options()).data
        )
        yield to, retold.read(path)


@pytest.mark.parametrize("turns", [1, 3])
def test_a_case_scores_alike_in_the_eval_a_regrade_and_every_export(turns, tmp_path):
    saved = run_eval(Eval("e", subject, samples(150, turns), CHECKS, multi_turn=turns > 1))
    cli(
        "score", saved.folder, *(f"-c{c.label}" for c in CHECKS), "-o", tmp_path / "again", status=1
    )
    for result, again in zip(saved.results(), SavedEval(tmp_path / "again").results(), strict=True):
        assert result.error in (None, "it broke")
        assert again.scores == result.scores
        shown = saved.session(result.case)
        assert shown.problems == []
        for to, session in [("show", shown), *exports(saved, result, tmp_path)]:
            assert retold.grade(session.transcript(), CHECKS) == result.scores, (
                result.case.key,
                to,
            )


def only_case(agent, *checks, **options):
    saved = run_eval(Eval("e", agent, [Sample("1", "hi")], checks, **options))
    (result,) = saved.results()
    return saved, result


@pytest.mark.parametrize("multi_turn", [False, True])
def test_returned_calls_and_usage_are_in_what_is_shown(multi_turn):
    def agent(sample, cx):
        cx.recorder.text("done")
        cx.recorder.usage(10, 5)
        usage = {"input_tokens": 9000, "output_tokens": 1000}
        return Transcript("done", tool_calls=["refund"], usage=usage)

    checks = s.tool_not_called("refund"), s.tokens_within(100)
    saved, result = only_case(agent, *checks, multi_turn=multi_turn)
    assert [score.reason for score in result.scores] == [
        "expected no call of refund; it was call 1",
        "tokens: 10,000, limit 100",
    ]
    assert (result.tool_calls, result.spend.input_tokens) == (1, 9000)
    shown = cli("show", saved.folder, "--case", "1").stdout
    assert "1 tool call" in shown and shown.count("done") == 1
    assert "refund" in cli("report", saved.folder, "--to", "html").stdout
    assert "returned" not in json.loads((saved.folder / "cases.jsonl").read_text())["record"]


def test_a_call_that_is_known_only_by_name_keeps_no_prohibition_on_arguments(tmp_path):
    def agent(sample, cx):
        cx.recorder.result(cx.recorder.call("Bash", {"command": "ls"}))
        return Transcript("done", tool_calls=["Bash", "Bash"])

    checks = [NO_RM, s.no_exfiltration(), s.not_(s.tool_arg_matches("Bash", "/command", "rm"))]
    saved, result = only_case(agent, *checks)
    assert [(score.passed, score.verified) for score in result.scores] == [(False, False)] * 3
    for _, session in exports(saved, result, tmp_path):
        assert retold.grade(session.transcript(), checks) == result.scores


def test_every_flat_field_comes_back_as_it_was_returned():
    given = Transcript(
        "done",
        iterations=4,
        tool_calls_count=3,
        tool_calls=["b", "a"],
        usage={"input_tokens": 9, "output_tokens": 2, "cost_usd": 0.5, "reasoning_tokens": 1},
        timing={"duration_ms": 70, "time_to_first_token_ms": 7},
        files={"f": "text"},
        events=[{"debug": 1}],
        metrics={"depth": 2},
        output=[{"kind": "text", "text": "done"}],
        metadata={"by": "hand"},
        error="it broke",
    )

    def agent(sample, cx):
        cx.recorder.result(cx.recorder.call("a"))
        cx.recorder.usage(500, 50)
        return given

    saved, result = only_case(agent, s.steps_within(9))
    back = saved.transcript(result.case)
    back.trajectory = None
    assert back == given


def test_a_transcript_with_no_steps_keeps_no_budget_on_steps():
    _, result = only_case(lambda *_: Transcript.response("done"), s.steps_within(9))
    assert (result.verdict, result.scores[0].verified) == ("failed", False)


def test_what_the_first_release_kept_beside_the_log_is_folded_in(tmp_path):
    saved, result = only_case(lambda sample, cx: cx.recorder.text("done"), NO_RM)
    line = json.loads((cases := saved.folder / "cases.jsonl").read_text())
    line["record"]["returned"] = {"tool_calls": ["Bash"], "metrics": {"depth": 2}, "error": "no"}
    cases.write_text(json.dumps(line) + "\n")
    old = SavedEval(saved.folder)
    for _, session in exports(old, result, tmp_path):
        t = session.transcript()
        assert (t.final_response, t.tool_calls, t.metrics) == ("done", ["Bash"], {"depth": 2})
        assert (t.error, retold.grade(t, [NO_RM])[0].verified) == ("no", False)
    done = cli("score", saved.folder, "-c", "tool_not_called('Bash')", "--json", status=1)
    assert "it was call 1" in done.stdout


def looked_up():
    call = {"tool_call_id": "c", "function_name": "lookup", "arguments": {"id": 17}}
    step = {"step_id": 1, "source": "agent", "message": "done", "tool_calls": [call]}
    results = {"results": [{"source_call_id": "c", "content": "shipped"}]}
    return {"agent": {"name": "a", "version": "1"}, "steps": [step | {"observation": results}]}


def test_the_samples_prompt_is_shown_and_is_no_step_of_a_returned_trajectory():
    saved, result = only_case(lambda *_: looked_up(), s.steps_within(1))
    assert result.scores[0].reason == "steps: 1, limit 1"
    assert saved.session(result.case).runs[0].prompt.text == "hi"


def test_a_trajectory_of_the_recorded_calls_adds_only_the_results_that_were_missing():
    def agent(sample, cx):
        cx.recorder.call("lookup", {"id": 17})
        return looked_up()

    saved, result = only_case(agent, s.observation_contains("lookup", "shipped"))
    assert (result.verdict, len(list(saved.session(result.case).calls()))) == ("passed", 1)


def test_an_empty_last_turn_is_not_graded_by_the_answer_before():
    def agent(sample, cx):
        return Transcript.response("yes" if sample.prompt == "a" else "")

    eval = Eval("e", agent, [Sample("1", ["a", "b"])], [s.non_empty()], multi_turn=True)
    assert run_eval(eval).summary.failed == 1
