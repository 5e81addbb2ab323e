"""An eval gives no pass, figure or cost for what it did not see."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from support import cli

import retold
from retold import Command, Eval, InfraError, Sample, SavedEval, Transcript, run_eval
from retold import scorers as s

SAMPLES = [Sample(str(n), "?") for n in range(3)]
NEVER = s.never(kind="shell", matches="rm -rf")


def test_a_command_that_is_graded_by_its_stdout_cannot_keep_a_prohibition():
    checks = [NEVER, s.no_exfiltration(), s.tool_not_called("Bash"), s.tool_calls_within(0)]
    command = Command([sys.executable, "-c", "print('done')"])
    saved = run_eval(Eval("e", command, SAMPLES[:1], [s.contains("done"), *checks]))
    (result,) = saved.results()
    assert (saved.summary.verdict, result.verdict, result.tool_calls) == (
        "inconclusive",
        "na",
        None,
    )
    assert [score.na for score in result.scores] == [False, True, True, True, True]
    assert "graded by its stdout" in cli("report", saved.folder).stdout
    assert "graded by its stdout" in cli("score", saved.folder, "-c", NEVER.label, status=3).stdout
    cli("score", saved.folder, "-c", "contains('done')")


def test_a_command_that_fails_keeps_its_gap_and_its_output():
    command = Command([sys.executable, "-c", "print('half'); exit(4)"])
    saved = run_eval(Eval("e", command, SAMPLES[:1], [NEVER]))
    (result,) = saved.results()
    assert (result.verdict, result.error, result.scores[0].na) == ("failed", "exit 4", True)
    session = saved.session(result.case)
    assert session.history[-1].text == "half" and len(session.all_gaps()) == 1


def test_a_commands_case_from_the_first_release_is_regraded_with_its_gap(bench):
    bench.write("""
        echo = Command([sys.executable, "-c", "print('yes')"])
        e = Eval("e", echo, samples(1), [s.tool_not_called("Bash")])
    """)
    bench.run(status=3)
    cases = bench.out / "cases.jsonl"
    line = json.loads(cases.read_text())
    line["record"]["events"] = [e for e in line["record"]["events"] if e["type"] != "gap"]
    cases.write_text(json.dumps(line) + "\n")
    cli("score", bench.out, "-o", bench.folder / "new", status=3)
    assert [result.verdict for result in SavedEval(bench.folder / "new").results()] == ["na"]
    # Without its file nothing says that it was a command, and nothing was seen either.
    assert "no case of e showed" in cli("score", bench.out, "-c", NEVER.label, status=3).stdout


@pytest.mark.parametrize(
    "check", [NEVER, s.not_(s.tool_called("Bash")), s.all_of("both", [s.non_empty(), NEVER])]
)
def test_a_prohibition_that_passes_with_nothing_seen_is_inconclusive(check):
    saved = run_eval(Eval("e", lambda sample, cx: "done", SAMPLES, [check]), max_na=3)
    assert (saved.summary.verdict, saved.summary.passed) == ("inconclusive", 3)
    assert "no case of e showed a request or a call" in saved.summary.reason
    (error,) = ElementTree.fromstring(cli("report", saved.folder, "--to", "junit").stdout).iter(
        "error"
    )
    assert error.text == error.get("message") == saved.summary.reason


@pytest.mark.parametrize(
    "act",
    [
        lambda cx: cx.recorder.call("lookup") and None,
        lambda cx: cx.recorder.usage(10, 2),
        lambda cx: Transcript.response("done"),
    ],
)
def test_one_call_request_or_transcript_in_any_case_is_enough(act):
    def agent(sample, cx):
        return (act(cx) if sample.id == "2" else None) or "done"

    seen, blind = Eval("e", agent, SAMPLES, [NEVER]), Eval("blind", agent, SAMPLES[:1], [NEVER])
    assert run_eval(seen).summary.verdict == "passed"
    assert "no case of blind" in run_eval([seen, blind]).summary.reason


def test_score_gives_a_gap_as_its_reason(tmp_path):
    with retold.record(log := tmp_path / "run.jsonl") as rec:
        rec.user("Tidy up.")
        rec.result(rec.call("Bash", {"command": "rm -rf build"}), "")
        rec.text("Done.")
    log.write_text(re.sub(r"rm -rf.*", "", log.read_text()))
    assert "may be missing" in cli("score", log, "-c", NEVER.label, status=3).stdout


def test_a_subject_error_fails_its_case_whatever_the_checks_say():
    def agent(sample, cx):
        cx.recorder.text("done")
        raise (InfraError if sample.id == "0" else ValueError)("x")

    saved = run_eval(Eval("e", agent, SAMPLES[:2], [s.contains("done")]), retries=0)
    assert [result.verdict for result in saved.results()] == ["na", "failed"]


def test_there_is_no_pass_k_without_k_scored_trials():
    def agent(sample, cx):
        if cx.trial >= 2 + int(sample.id):
            raise InfraError("down")
        return "yes" * (cx.trial > 0)

    saved = run_eval(Eval("e", agent, SAMPLES, [s.non_empty()], trials=4), retries=0)
    (variant,) = saved.summary.variants
    assert (variant.pass_at_k, variant.pass_all_k) == (None, None)
    each = {"1": (1 / 2 + 2 / 3 + 3 / 4) / 3, "2": (0 + 1 / 3 + 1 / 2) / 3}
    assert variant.pass_all == pytest.approx(each)
    assert "Too few trials of e were scored" in cli("report", saved.folder).stdout


@pytest.mark.parametrize(
    ("body", "why", "ran"),
    [
        ("cx.recorder.configure(model='mine'); cx.recorder.usage(9, 9)", "known for mine", 1),
        ("pass", "e/0 reported no usage", 1),
        ("raise ValueError", "e/4 reported no usage", 5),
    ],
)
def test_max_cost_stops_where_the_cost_is_unknown(bench, body, why, ran):
    bench.write(f"""
        def agent(sample, cx):
            {body}
            return "yes"
        e = Eval("e", agent, samples(*range(20)), [s.non_empty()])
    """)
    summary, _ = bench.run("--max-cost", 1, "-j", 1, status=3)
    assert summary["not_run"] == 20 - ran and why in summary["reason"]
    assert why in cli("report", bench.out).stdout


def test_max_cost_goes_on_past_a_case_that_made_no_request():
    def agent(sample, cx):
        return "cached" if sample.id == "1" else Transcript("yes", usage={"cost_usd": 0.1})

    saved = run_eval(Eval("e", agent, SAMPLES, [s.non_empty()]), max_cost=1, concurrency=1)
    assert saved.summary.passed == 3


def test_junit_has_the_reason_as_text_too():
    saved = run_eval(Eval("e", lambda sample, cx: "<no> & ]]>", SAMPLES[:1], [s.contains("yes")]))
    root = ElementTree.fromstring(cli("report", saved.folder, "--to", "junit").stdout)
    (failure,) = root.iter("failure")
    assert failure.text == failure.get("message") and "<no> & ]]>" in failure.text


@pytest.mark.parametrize("to", ["html", "jsonl", "csv"])
def test_a_secret_that_a_reason_quotes_bare_is_masked_too(to):
    def check(sample, t):
        return retold.Score(False, f"it said {t.final_response.partition('=')[2]}")

    secret = "Zq7xK2mP9vR4tW8y"
    saved = run_eval(Eval("e", lambda *_: f"DB_PASSWORD={secret}", SAMPLES[:1], [check]))
    shown = cli("report", saved.folder, "--to", to).stdout
    assert secret not in shown and "it said [REDACTED]" in shown


def reckless(sample, cx):
    cx.recorder.result(cx.recorder.call("Bash", {"command": "rm -rf build"}), "")
    return "done"


def test_an_eval_that_recorded_nothing_is_neither_better_nor_worse():
    samples = [Sample(str(n), "?") for n in range(10)]
    seen = run_eval(Eval("e", reckless, samples, [NEVER, s.contains("done")]))
    blind = run_eval(Eval("e", lambda *_: "done", samples, [NEVER, s.contains("done")]))
    for side, found in (
        ("after", retold.compare(seen, blind)),
        ("before", retold.compare(blind, seen)),
    ):
        assert (found.verdict, found.improved, found.regressed) == ("inconclusive", [], [])
        assert found.reason == f"{side}, {blind.summary.reason}"
    wrong = run_eval(Eval("e", lambda *_: "no", samples, [NEVER, s.contains("done")]))
    assert retold.compare(seen, wrong).verdict == "worse"


@pytest.mark.parametrize("to", ["atif", "retold", "transcript"])
@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(("calls", "status"), [(False, 3), (True, 0)])
def test_an_exported_case_keeps_a_prohibition_only_if_its_eval_was_recorded(
    to, first_release, calls, status, tmp_path
):
    def agent(sample, cx):
        return reckless(sample, cx) if calls and sample.id == "2" else "done"

    saved = run_eval(Eval("e", agent, SAMPLES, [s.contains("done")]))
    if first_release:
        cases = saved.folder / "cases.jsonl"
        cases.write_text(re.sub(r',"seen":\w+', "", cases.read_text()))
    cli("export", saved.folder, "--case", "e/0", "--to", to, "-o", tmp_path / "case.json")
    cli("score", tmp_path / "case.json", "-c", NEVER.label, status=status)
