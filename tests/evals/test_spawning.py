"""Evals as on macOS and Windows, where a worker inherits nothing."""

import json
import os
import subprocess
import sys
import time

import pytest
from mock_provider import Reply

from retold import Eval, Sample, run_eval
from retold import scorers as s

SHAPES = """
import functools, pydantic

class Answer(pydantic.BaseModel):
    text: str

@functools.lru_cache
def shout(text, times=2):
    return shout(text + "!", times - 1) if times else text.upper()
"""
APP = f"""{SHAPES}
import openai, retold

client = openai.AsyncOpenAI(http_client=retold.async_http_client())

async def answer(prompt):
    messages = [{{"role": "user", "content": prompt}}]
    reply = await client.chat.completions.create(model="gpt-4o", messages=messages)
    return Answer(text=shout(reply.choices[0].message.content)).text
"""
EVAL = """
from retold import Eval, Sample, run_eval, scorers as s

def recorded(sample, transcript):
    return transcript.usage.input_tokens > 0

async def subject(sample, cx):
    assert client.api_key
    return await answer(sample.prompt)

e = Eval("e", subject, [Sample("1", "Where is it?")], [s.contains("SHIPPED!!"), recorded])
"""
RUN = "assert run_eval(e, concurrency=1).summary.passed == 1"
IMPORT = "from myapp import answer, client\n"


@pytest.fixture(autouse=True)
def spawn(monkeypatch):
    monkeypatch.setenv("RETOLD_START_METHOD", "spawn")


def python(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("app", [IMPORT, APP], ids=["imported", "inline"])
@pytest.mark.parametrize("way", ["script", "notebook", "pytest", "file"])
def test_a_shared_client_a_cache_and_a_model_reach_the_worker(tmp_path, serve, app, way):
    serve([Reply("shipped")])
    (tmp_path / "myapp.py").write_text(APP)
    (file := tmp_path / "tests" / "test_it.py").parent.mkdir()
    if way == "pytest":
        file.write_text(f"{app}{EVAL}\ndef test_it(): {RUN}")
        python(tmp_path, "-m", "pytest", "--import-mode=importlib")
    elif way == "notebook":
        python(tmp_path, "-c", app + EVAL + RUN)
    elif way == "script":
        (tmp_path / "run.py").write_text(app + EVAL + RUN)
        python(tmp_path, "run.py")
    else:
        (tmp_path / "run.py").write_text(app + EVAL)
        printed = python(tmp_path, "-m", "retold", "eval", "run.py", "--json")
        assert json.loads(printed)["summary"]["passed"] == 1


def test_code_that_can_be_copied_keeps_what_was_changed_after_its_import(tmp_path):
    (tmp_path / "myapp.py").write_text(
        f"{SHAPES}\nWORD = 'old'\ncached = functools.cache(lambda: WORD)"
    )
    cell = """
import myapp
from retold import Eval, Sample, run_eval, scorers as s
myapp.WORD = "new"
subject = lambda sample, cx: myapp.Answer(text=myapp.shout(myapp.cached())).text
e = Eval("e", subject, [Sample("1", "?")], [s.contains("NEW!!")])
"""
    python(tmp_path, "-c", cell + RUN)


def test_behind_a_launcher_a_hang_and_a_crash_are_blamed_alone(launcher):
    def subject(sample, cx):
        if sample.id == "hangs":
            time.sleep(300)
        return os._exit(7) if sample.id == "crashes" else "yes"

    samples = [Sample(id, "?") for id in ("first", "hangs", "crashes", "last")]
    saved = run_eval(Eval("e", subject, samples, [s.equals("yes")], timeout=3), concurrency=1)
    assert [(result.verdict, result.error) for result in saved.results()] == [
        ("passed", None),
        ("failed", "the subject passed the time limit of 3 s"),
        ("failed", "the subject crashed the process (exit 7)"),
        ("passed", None),
    ]
