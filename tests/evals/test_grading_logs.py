"""Scoring logs is an eval with no subject."""

import json
import textwrap

import pytest
from mock_provider import MockProvider
from support import cli

import retold
from retold import SavedEval

ANSWERED = "contains('yes')"


@pytest.fixture
def logs(tmp_path):
    """Three that say yes, of which one then failed, and one that says no."""
    for number, answer in enumerate(["yes", "yes", "yes", "no"]):
        with retold.record(tmp_path / "logs" / f"{number}.jsonl") as rec:
            rec.user(f"private question {number}")
            rec.text(answer)
            if number == 2:
                rec.end_run(retold.InfraError("down"))
    (tmp_path / "logs" / "other.json").write_text("[1]")
    return tmp_path / "logs"


def score(*arguments, **options):
    return json.loads(cli("score", *arguments, "--json", **options).stdout)


def checks_file(folder, source):
    (path := folder / "checks.py").write_text(textwrap.dedent(source))
    return path


def test_only_the_checks_are_judged_and_a_file_that_is_no_log_is_skipped(logs):
    found = score(logs, "-c", ANSWERED, "-c", "tool_not_called('refund')", status=1)
    assert found["summary"] == {"passed": 3, "failed": 1, "na": 0, "skipped": 1}
    assert found["checks"] == [ANSWERED, "tool_not_called('refund')"]
    assert found["cases"][2] | {"scores": []} == {
        "path": str(logs / "2.jsonl"),
        "session": retold.read(logs / "2.jsonl").meta.id,
        "verdict": "passed",
        "passed": True,
        "scores": [],
        "problems": 0,
        "error": None,
    }


def test_the_gate_takes_a_pass_rate_and_some_that_cannot_be_read(logs):
    cli("score", logs, "-c", ANSWERED, "--min-pass", "75%")
    cli("score", logs, "-c", ANSWERED, "--min-pass", "76%", status=1)
    (logs / "headless.jsonl").write_text('{"record": "taint"}\n')
    cli("score", logs, "-c", ANSWERED, status=1)
    cli("score", logs, "-c", "non_empty()", status=3)
    cli("score", logs, "-c", "non_empty()", "--max-na", "1")
    cli("score", logs / "0.jsonl", logs / "other.json", "-c", ANSWERED, status=2)


def test_what_is_saved_opens_as_any_eval_when_the_logs_are_gone(logs, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    cli("score", logs, "-c", ANSWERED, "-o", a, status=1)
    moved = logs.rename(tmp_path / "moved")
    cli("score", moved, "-c", ANSWERED, "-o", b, status=1)
    assert "3.jsonl" in cli("report", a).stdout
    assert "private question 3" in cli("show", a, "--case", "3.jsonl").stdout
    assert json.loads(cli("compare", a, b, "--json").stdout)["before"]["pass_rate"] == 0.75
    own = checks_file(tmp_path, "def asked(sample, t): return 'private' in sample.prompt")
    cli("score", a, "--checks", own, "-o", tmp_path / "c")
    verdicts = [result.verdict for result in SavedEval(tmp_path / "c").results()]
    assert verdicts == ["passed"] * 4 + ["skipped"]


def test_reports_need_no_saved_eval(logs, tmp_path):
    reports = [tmp_path / f"r.{suffix}" for suffix in ("html", "xml", "md", "csv", "json", "jsonl")]
    cli("score", logs, "-c", ANSWERED, *(f"--report={path}" for path in reports), status=1)
    assert all("3.jsonl" in path.read_text("utf-8") for path in reports)
    assert "private question 3" in reports[0].read_text("utf-8")
    assert f"retold show {logs / '3.jsonl'}" in reports[1].read_text("utf-8").replace("'", "")


def test_without_an_output_no_text_of_a_log_is_written(logs, tmp_path, home):
    (scratch := tmp_path / "scratch").mkdir()
    own = checks_file(
        tmp_path,
        f"""
        from pathlib import Path
        from retold import Score

        def nothing_copied(sample, t):
            files = [f for f in Path({str(scratch)!r}).rglob("*") if f.is_file()]
            return Score(not any(b"private" in f.read_bytes() for f in files), sample.prompt)
        """,
    )
    cli("score", logs, "--checks", own, env={"TMPDIR": str(scratch)})
    assert not [*scratch.iterdir(), *home.rglob("cases.jsonl")]


def test_scorers_that_wait_do_so_together(logs, tmp_path):
    own = checks_file(
        tmp_path,
        """
        import asyncio
        from pathlib import Path

        async def meets_the_others(sample, t):
            here = Path(__file__).parent
            (here / f"{sample.id}.waiting").touch()
            for _ in range(600):
                if len(list(here.glob("*.waiting"))) == 4:
                    return True
                await asyncio.sleep(0.05)
            return False
        """,
    )
    assert score(logs, "--checks", own)["summary"]["passed"] == 4


def test_a_judges_cost_is_reported(logs):
    arguments = logs, "-c", "judge('fine', 'openai/gpt-5')"
    with MockProvider(["GRADE: PASS"] * 8) as mock:
        spend = score(*arguments, env=mock.env)["judge_spend"]
        assert "Judges: " in cli("score", *arguments, env=mock.env).stdout
    assert spend["input_tokens"] == 40 and spend["cost_usd"] > 0


def test_a_scorer_that_crashes_costs_one_log(logs, tmp_path):
    own = checks_file(
        tmp_path, "import os\ndef fine(sample, t): return t.final_response == 'yes' or os._exit(9)"
    )
    found = score(logs, "--checks", own, status=3)
    assert found["summary"] == {"passed": 3, "failed": 0, "na": 1, "skipped": 1}
    assert "a scorer crashed" in found["cases"][3]["error"]


def test_a_single_session_shows_every_score(logs):
    for number in "123":
        (logs / f"{number}.jsonl").unlink()
    shown = cli("score", logs, "-c", ANSWERED, "-c", "succeeded()").stdout
    assert "got an answer with 'yes'" in shown and "no error" in shown
