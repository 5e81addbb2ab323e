"""A recording for an eval or a test holds no known secret, and is played back whole or fails."""

import asyncio
import json
import os
import subprocess
import sys
from base64 import b64decode

import pytest
import sdk_agents
import zstandard
from mock_provider import MockProvider
from playback_support import addresses, online, say
from support import cli

import retold
from retold import Eval, Sample
from retold import scorers as s
from retold.model.secrets import MASK
from retold.replaying.recordings import masked_in

__all__ = ["addresses"]

BODY = "".join(["m8Kd", "3Wq7", "Ty1z", "Pc6r"])
KEY = "-".join(["sk", "ant", "api03", BODY * 2])


def everything_in(folder):
    data = b""
    for file in folder.glob("*.jsonl"):
        for line in file.read_bytes().splitlines():
            event = json.loads(line)
            data += line
            if event["type"] == "exchange":
                data += zstandard.decompress(b64decode(event["data"]))
    return data.decode()


def verdict(subject, prompt, **options):
    checks = [s.contains("on its way")]
    return retold.run_eval(
        Eval("e", subject, [Sample("1", prompt)], checks), **options
    ).summary.verdict


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
@pytest.mark.parametrize("provider", sdk_agents.AGENTS)
def test_a_key_in_a_message_is_not_recorded_and_the_case_plays_back(provider, delivery, tmp_path):
    def subject(sample, cx):
        agent = sdk_agents.AGENTS[provider]
        return asyncio.run(agent(sample.prompt, False, delivery != "whole", retold.http_client()))

    # The model repeats it in a call, whose arguments are streamed in halves, and in its answer.
    with online():
        assert verdict(subject, f"{KEY} please", record=tmp_path) == "passed"
    recorded = everything_in(tmp_path)
    assert not any(BODY[at : at + 4] in recorded for at in (0, 4, 8, 12)) and MASK in recorded
    assert masked_in(tmp_path) == 1
    assert retold.read(next(tmp_path.glob("*.jsonl"))).problems == []
    assert verdict(subject, f"{KEY} please", playback=tmp_path) == "passed"
    assert verdict(subject, f"{KEY} at once please", playback=tmp_path) == "inconclusive"


def test_a_value_is_masked_in_a_request_before_the_one_that_names_it(tmp_path):
    def subject(sample, cx):
        say(f"Try {BODY}.")
        return say(f'password = "{BODY}", passphrase = "open the gate"')

    with online(["No.", "It is on its way."]):
        assert verdict(subject, "go", record=tmp_path) == "passed"
    assert BODY not in everything_in(tmp_path) and "the gate" not in everything_in(tmp_path)
    assert verdict(subject, "go", playback=tmp_path) == "passed"


EVAL = f"""
import openai, retold
client = openai.OpenAI(http_client=retold.http_client())

def ask(*_):
    messages = [{{"role": "user", "content": "Is {KEY} valid?"}}]
    return client.chat.completions.create(model="m", messages=messages).choices[0].message.content

e = retold.Eval("e", ask, [retold.Sample("1", "q")], [retold.scorers.contains("valid")])

def test_it(recorder):
    assert "valid" in ask()
"""


def test_the_command_and_the_fixture_say_how_many_were_masked(tmp_path):
    (tmp_path / "test_it.py").write_text(EVAL)
    with MockProvider() as mock:
        options = {"cwd": tmp_path, "env": os.environ | mock.env}
        done = cli("eval", "test_it.py", "--record", "evals", **options)
        assert "evals: 1 secret masked" in done.stderr
        command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'base'}"]
        done = subprocess.run([*command, "--retold-record=tests"], capture_output=True, **options)
        assert b"1 secret masked" in done.stdout
        cli("eval", "test_it.py", "--playback", "evals", **options)
        subprocess.run([*command, "--retold-playback=tests"], check=True, **options)
        assert len(mock.requests) == 2
    assert BODY not in everything_in(tmp_path / "evals") + everything_in(tmp_path / "tests")


@pytest.fixture
def logs(tmp_path):
    """Two that begin alike, and a third."""
    with online([]):
        for name, prompts in {"a": "123", "b": "14", "c": "5"}.items():
            with retold.record(tmp_path / f"{name}.jsonl"):
                for prompt in prompts:
                    say(prompt)
    return tmp_path


@pytest.mark.parametrize(("prompts", "left"), [("1", "2 of 3"), ("512", "1 of 3")])
def test_a_log_that_was_begun_must_be_finished(logs, prompts, left):
    with pytest.raises(retold.StaleRecording, match=left), retold.playback(logs):
        list(map(say, prompts))


@pytest.mark.parametrize("prompts", ["5", "123", "14", "141235"])
def test_a_log_that_was_not_begun_need_not_be_played(logs, prompts):
    with retold.playback(logs) as player:
        list(map(say, prompts))
    assert player.unused == 6 - len(prompts)


def test_the_command_fails_when_a_program_stops_early(logs):
    program = (
        "import openai; openai.OpenAI().chat.completions.create("
        "model='gpt-5-mini', messages=[{'role': 'user', 'content': '1'}])"
    )
    done = cli("playback", logs / "a.jsonl", "--", sys.executable, "-c", program, status=1)
    assert "2 of 3 recorded requests were not made" in done.stderr
