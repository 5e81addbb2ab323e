"""A check's digest changes with what decides its scores, and with nothing else."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from retold import Eval, Transcript
from retold.evals.running.digests import check_digests

HEAD = """
import dataclasses, datetime, functools, os, re, tempfile, threading, time, types, uuid
from retold import scorers as s
"""


def defined(source):
    exec(compile(HEAD + source, "checks.py", "exec"), names := {"__name__": "checks"})
    return names["check"]


def digest(check):
    return check_digests(Eval("e", print, [], [check]))


@pytest.mark.parametrize(
    "source",
    [
        "MAX_TOKENS = @\ncheck = lambda a, t: MAX_TOKENS",
        "MIN = @ / 7\ndef helper(): return MIN\ncheck = lambda a, t: helper()",
        "MIN = @\nhelper = functools.cache(lambda: MIN)\ncheck = lambda a, t: helper()",
        "check = (lambda n: lambda a, t: n)(@)",
        "def check(a, t, n=@): return n",
        "check = functools.partial(lambda a, t, n: n, n=@)",
        "WORDS = ['a', {'b': {'@'}}]\ncheck = lambda a, t: [w for w in WORDS]",
        "BAD = re.compile('@')\ncheck = lambda a, t: BAD.search('')",
        "N = @\ncheck = s.all_of('all', [lambda a, t: N])",
        "c = types.ModuleType('c'); c.__file__ = 'c.py'; c.N = @\ncheck = lambda a, t: c.N",
        "class C:\n  N = @\ncheck = lambda a, t: C.N",
        "class C:\n  def __init__(self, n): self.n = n\n"
        "  def __call__(self, a, t): return self.n\ncheck = C(@)",
        "@dataclasses.dataclass(slots=True)\nclass C:\n  n: int\n"
        "  def check(self, a, t): return self.n\ncheck = C(@).check",
    ],
)
def test_a_value_that_a_check_reads_is_part_of_it(source):
    a, b, c = (digest(defined(re.sub(r"@(?!\w)", n, source))) for n in "551")
    assert a == b != c


STATEFUL = """
CALLS, SEEN, CACHE, LOCK = 0, [], {"hits": 0}, threading.Lock()
WORDS, MARK, API_KEY = {"a", "b", "c", "d"}, object(), os.environ.get("PYTHONHASHSEED")
RUN = time.time(), time.perf_counter(), uuid.uuid4().hex, str(uuid.uuid4()), repr(MARK)
WHEN, PID = datetime.datetime.now().isoformat(), os.getpid()
settings = types.SimpleNamespace(least=1, model=os.getpid())

class Judge:
    def __init__(self):
        self.asked, self.answers = 0, {}
    def ask(self, text):
        self.asked += 1
        self.answers[text] = True

def counting(judge):
    count = 0
    def check(sample, t):
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 1
        SEEN.append(t.final_response)
        CACHE["hits"] += 1
        judge.ask(t.final_response)
        return all([LOCK, WORDS, MARK, API_KEY, RUN, WHEN, PID, settings.least])
    return check

check = counting(Judge())
"""


def test_what_a_check_keeps_track_of_is_no_part_of_it():
    before = digest(check := defined(STATEFUL))
    check(None, Transcript.response("done"))
    assert digest(check) == before


@pytest.mark.parametrize("seed", "12")
def test_a_check_is_the_same_in_another_process(seed):
    code = "import json, test_digests as t; print(json.dumps(t.digest(t.defined(t.STATEFUL))))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONHASHSEED": seed},
    )
    assert json.loads(printed) == digest(defined(STATEFUL))
