"""`retold eval` as a real process, against subjects that go wrong in each way."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import RETOLD, ROOT, cli

from retold import SavedEval

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and modes")


def counts(summary):
    return [summary[name] for name in ("passed", "failed", "na", "skipped")]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_example_passes_and_is_saved_in_the_home_folder(home):
    done = cli("eval", ROOT / "examples/support_eval.py")
    assert "PASSED" in done.stdout and "6/6" in done.stdout and "61% to 100%" in done.stdout
    (folder,) = (home / "retold/evals/support_eval").iterdir()
    assert str(folder) in done.stdout
    if sys.platform != "win32":
        assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_each_fault_of_a_subject_costs_its_own_case_alone(bench):
    bench.write("""
        print("noise at import")
        def agent(sample, cx):
            note(sample.id)
            print("noise")
            cx.recorder.result(cx.recorder.call("lookup", {"id": sample.id}), "x" * 99999)
            match sample.id:
                case "raises": raise KeyError("boom")
                case "line": raise ValueError("bad quota on line 1429: rate limit")
                case "exits": os._exit(0)
                case "sys": sys.exit(0)
                case "odd": return 3.5
                case "failed": return Transcript("yes", error="")
                case "nan":
                    cx.recorder.metric("depth", float("nan"))
                    usage = {"input_tokens": 1, "cost_usd": float("nan")}
                    return Transcript("yes", usage=usage, metrics={"x": float("inf"), "y": 2})
            return "yes"
        ids = [*range(40), *"raises line exits sys odd failed nan".split(), *range(40, 80)]
        e = Eval("e", agent, samples(*ids), [s.contains("yes"), s.tool_called("lookup")])
    """)
    summary, cases = bench.run(status=1)
    assert counts(summary) == [81, 6, 0, 0]
    assert len(bench.notes) == len(set(bench.notes)) == 87
    assert cases["e/raises"]["error"].startswith("KeyError: 'boom' (my_eval.py:")
    assert cases["e/line"]["error_kind"] == "subject"
    assert cases["e/exits"]["error"] == "the subject crashed the process (exit 0)"
    assert cases["e/exits"]["tool_calls"] == 1
    assert "returned float" in cases["e/odd"]["error"]
    assert (cases["e/nan"]["metrics"], cases["e/nan"]["cost_usd"]) == ({"y": 2}, None)


def test_a_time_limit_ends_any_hang_and_keeps_the_partial_log(bench):
    bench.write("""
        import re, subprocess
        async def agent(sample, cx):
            cx.recorder.call("lookup", {"id": 17})
            if sample.id == "sleeps":
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                note(child.pid)
                time.sleep(600)
            if sample.id == "spins":
                re.match("(a+)+$", "a" * 80 + "b")
            return "yes"
        def slow(sample, transcript):
            return sample.id != "scorer" or time.sleep(600)
        e = Eval("e", agent, samples(1, 2, 3, "sleeps", "spins", "scorer", 4, 5), [slow])
    """)
    summary, cases = bench.run("--timeout", 2, status=3)
    assert counts(summary) == [5, 2, 1, 0]
    assert cases["e/spins"]["error"] == "the subject passed the time limit of 2 s"
    assert cases["e/scorer"]["error"] == "a scorer passed the time limit of 2 s"
    until(lambda: gone(int(bench.notes[0])))
    shown = cli("show", bench.out, "--case", "sleeps").stdout
    assert all(part in shown for part in ("question sleeps", "lookup", "time limit"))
    regraded = cli("score", bench.out, "-c", "contains('yes')", "--max-na", 1, "--json", status=1)
    assert counts(json.loads(regraded.stdout)["summary"]) == [6, 2, 0, 0]


def test_scores_that_say_nothing_are_not_applicable(bench):
    bench.write("""
        async def check(sample, transcript):
            if sample.id == "odd":
                return Score(1, ValueError("x"))
            return {"nan": float("nan"), "half": 0.5}[sample.id]
        e = Eval("e", lambda sample, cx: "yes", samples("nan", "half", "raises", "odd"), [check])
    """)
    summary, cases = bench.run(status=3)
    assert counts(summary) == [2, 0, 2, 0]
    assert "KeyError" in cases["e/raises"]["scores"][0]["reason"]
    cli("score", bench.out, "--max-na", "50%")
    cli("score", bench.out, "--max-na", "1", status=3)


def test_any_scorer_that_returns_an_awaitable_is_awaited(bench):
    bench.write("""
        class Strict:
            async def __call__(self, sample, t):
                return False
        checks = [Strict(), lambda sample, t: Strict()(sample, t)]
        e = Eval("e", lambda sample, cx: "yes", samples(1), [s.non_empty(), *checks])
    """)
    _, cases = bench.run(status=1)
    found = [(score["scorer"], score["reason"]) for score in cases["e/1"]["scores"][1:]]
    assert found == [("Strict", "returned False"), ("<lambda>", "returned False")]


def test_the_matrix_is_crossed_selected_and_seeded(bench):
    bench.write("""
        def agent(sample, cx):
            note([sample.id, cx.model, cx.params["t"], cx.trial, cx.seed])
            return "yes"
        tagged = [Sample("a", "?", tags=["x"]), Sample("b", "?"), Sample("ab", "?", tags=["x"])]
        evals = [Eval(n, agent, tagged, [s.non_empty()], axes={"t": [9]}) for n in ("e", "f")]
    """)
    summary, cases = bench.run(
        *("-m", "local,gpt-5", "--axis", "t=0.5,hot", "--trials", 2, "--seed", 7),
        *("--tag", "X", "--only", "e/?"),
    )
    assert counts(summary) == [4, 0, 0, 4]
    assert sorted(bench.notes) == sorted(
        str(["a", "local", t, n, 7 + n]) for t in (0.5, "hot") for n in (0, 1)
    )
    assert cases["e/a@gpt-5[t=hot]#1"]["error"] == "OPENAI_API_KEY is not set"
    assert "Skipped e@gpt-5[t=hot]: OPENAI_API_KEY" in cli("report", bench.out).stdout


def test_an_eval_that_scores_nothing_never_passes(bench):
    bench.write("e = Eval('e', lambda sample, cx: 'yes', samples(1), [s.non_empty()])")
    assert "no sample matches --tag nope" in bench.refused("--tag", "nope")
    assert "0.9 or 90%" in bench.refused("--min-pass", "90")
    assert not bench.out.exists()
    summary, _ = bench.run("--model", "claude-haiku-4-5", "--max-na", "100%", status=3)
    assert counts(summary) == [0, 0, 0, 1] and summary["pass_rate"] is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "defines no eval"),
        ("e = Eval('e', print, samples(1, 2, 1))", "samples 1 and 3 both have the id '1'"),
        ("e = Eval('e', print, samples(1), [s.non_empty])", "write non_empty(...)"),
        ("e = Eval('e', print, [Sample('1', '?', object())])", "sample 1 is not valid"),
    ],
)
def test_a_bad_eval_is_refused(bench, source, message):
    bench.write(source)
    assert message in bench.refused()


def test_max_cost_stops_the_run_and_resume_finishes_it(bench):
    bench.write("""
        def agent(sample, cx):
            note(sample.id)
            return Transcript("yes", usage={"cost_usd": 1.0})
        e = Eval("e", agent, samples(*range(10)), [s.non_empty()])
    """)
    summary, _ = bench.run("--max-cost", 2.5, "-j", 1, status=3)
    assert (counts(summary), summary["not_run"]) == ([3, 0, 7, 0], 7)
    assert "the trials of e changed" in bench.refused("--resume", "--trials", 2)
    summary, _ = bench.run("--resume")
    assert summary["spend"]["cost_usd"] == len(bench.notes) == 10
    bench.file.write_text(bench.file.read_text().replace('"yes", usage', '"no", usage'))
    assert "the code of e changed" in bench.refused("--resume")


@posix
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_killed_eval_resumes_with_nothing_lost_or_repeated(bench, how):
    bench.write("""
        def agent(sample, cx):
            if int(sample.id) >= 30 and not os.environ.get("GO_ON"):
                note(f"stuck {os.getpid()} {cx.scratch}")
                time.sleep(600)
            note(sample.id)
            return "yes" if sample.id != "3" else "no"
        e = Eval("e", agent, samples(*range(60)), [s.contains("yes")])
    """)
    lines = bench.out / "cases.jsonl"
    with subprocess.Popen([*RETOLD, "eval", bench.file, "-o", bench.out, "-j", "1"]) as process:
        try:
            until(lambda: len(bench.notes) == 31 and lines.read_bytes().count(b"\n") == 30)
            assert "another eval is writing" in bench.refused("--resume")
        finally:
            process.send_signal(getattr(signal, how))
    _, worker, scratch = bench.notes[-1].split(maxsplit=2)
    until(lambda: gone(int(worker)) and not os.path.lexists(scratch))
    with lines.open("ab") as file:
        file.write(b'{"result":{"case":{"num')
    assert "30 not run" in cli("report", bench.out).stdout
    summary, _ = bench.run("--resume", status=1, env=os.environ | {"GO_ON": "1"})
    assert counts(summary) == [59, 1, 0, 0]
    assert sorted(int(note) for note in bench.notes if note.isdigit()) == list(range(60))
    assert [problem.line for problem in SavedEval(bench.out).problems] == [31]


def test_concurrency_is_reached_and_not_passed(bench):
    bench.write("""
        def agent(sample, cx):
            note("+")
            while Path(__file__).with_name("notes").read_text().count("+") < 5:
                time.sleep(0.01)
            note("-")
            return "yes"
        e = Eval("e", agent, samples(*range(20)), [s.non_empty()], timeout=60)
    """)
    bench.run("-j", 5)
    notes = bench.notes
    assert max(notes[:n].count("+") - notes[:n].count("-") for n in range(len(notes))) == 5


def test_running_again_into_a_folder_keeps_the_eval_that_was_there(bench):
    bench.write("e = Eval('e', lambda sample, cx: 'yes', samples(1, 2), [s.non_empty()])")
    bench.run()
    done = cli("eval", bench.file, "-o", bench.out, "-k", 1)
    (earlier,) = (bench.out / "earlier").iterdir()
    assert str(earlier) in done.stderr
    assert [SavedEval(folder).summary.passed for folder in (earlier, bench.out)] == [2, 1]
    for _ in range(3):
        cli("score", bench.out, "-o", bench.folder / "new")
    assert len(list((bench.folder / "new" / "earlier").iterdir())) == 2
    assert "another folder" in cli("score", bench.out, "-o", bench.out, status=2).stderr


def test_files_that_are_no_saved_eval_are_left_alone(bench):
    bench.write("e = Eval('e', lambda sample, cx: 'yes', samples(1), [s.non_empty()])")
    bench.out.mkdir()
    for name in ("cases.jsonl", "eval.json"):
        (bench.out / name).write_text("{}")
        assert name in bench.refused()
    assert [path.read_text() for path in bench.out.glob("[a-z]*")] == ["{}"] * 2


@pytest.mark.parametrize("given", ["Where is it?", ["Hello.", "Where is it?"]])
def test_subjects_and_scorers_get_the_input_as_it_was_given(bench, given):
    bench.write(f"""
        def same(sample, t):
            return repr(sample.input) == t.final_response == {repr(given)!r}
        e = Eval("e", lambda sample, cx: repr(sample.input), [Sample("1", {given!r})], [same])
    """)
    bench.run()
