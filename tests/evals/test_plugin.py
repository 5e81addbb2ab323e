import re
import subprocess
import sys

import pytest

import retold
from retold import assert_scores
from retold import scorers as s

TEST = """
from retold import assert_scores, scorers as s

def test_agent(recorder):
    recorder.user("Where is order 17?")
    recorder.result(recorder.call("search", {"q": "17"}), "nothing")
    recorder.text("It shipped.")
    assert_scores(recorder, s.contains("shipped"), s.tool_called("lookup"))
"""


def test_a_failure_says_what_happened_and_where_its_log_is(tmp_path):
    (tmp_path / "test_agent.py").write_text(TEST)
    command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'base'}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "FAIL  tool_called('lookup'): expected a call of lookup; it called search" in done.stdout
    assert "1. search({'q': '17'}) -> 'nothing'" in done.stdout
    log = re.search(r"retold show '?(.*jsonl)", done.stdout)[1]
    assert retold.read(log).runs[0].chat().output == "It shipped."


def test_an_error_or_a_lack_of_scores_fails_the_assertion(recorder):
    recorder.text("yes")
    assert assert_scores(recorder, s.equals("yes"))[0].passed
    with pytest.raises(AssertionError, match="boom"):
        assert_scores(retold.Transcript("yes", error="boom"), s.equals("yes"))
    with pytest.raises(AssertionError, match="n/a"):
        assert_scores("yes", lambda sample, transcript: 1 / 0)
