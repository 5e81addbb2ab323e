"""A real disk that is full or read-only: a small tmpfs, in a mount namespace of its own."""

import shutil
import subprocess
import sys

import pytest
from mock_provider import Reply

PRELUDE = """
import os, subprocess, pytest, retold
from pathlib import Path
def fill():
    with pytest.raises(OSError):
        Path("filler").write_bytes(bytes(2**20))
def refused(cause):
    return pytest.raises(retold.RetoldError, match=f"run.jsonl: the log cannot be written .{cause}")
def say(prompt):
    with retold.record("run.jsonl") as rec:
        rec.user(prompt)
        rec.text("ok")
def runs():
    session = retold.read("run.jsonl")
    assert session.problems == []
    return [run.status for run in session.runs]
"""


@pytest.fixture
def on_a_small_disk(tmp_path):
    mounted = 'mount -t tmpfs -o size=64k tmpfs "$0" && cd "$0" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs Linux with user namespaces")
    return lambda code: subprocess.run([*command, sys.executable, "-c", PRELUDE + code], check=True)


def test_a_new_log_on_a_full_disk_leaves_nothing_behind(on_a_small_disk):
    on_a_small_disk("""
fill()
with refused("No space"):
    say("one")
assert [name for name in os.listdir() if not name.endswith(".lock")] == ["filler"]
os.remove("filler")
say("two")
assert runs() == ["completed"]
""")


def test_a_disk_that_fills_during_a_stream(on_a_small_disk, serve):
    serve([Reply("word " * 2000)])
    on_a_small_disk("""
from openai import OpenAI
client, shown = OpenAI(http_client=retold.http_client()), ""
with refused("No space"), retold.record("run.jsonl"):
    fill()
    asked = {"model": "m", "messages": [{"role": "user", "content": "one"}], "stream": True}
    for chunk in client.chat.completions.create(**asked):
        shown += chunk.choices[0].delta.content or ""
assert retold.read("run.jsonl").history[-1].text.startswith(shown)
os.remove("filler")
say("two")
assert runs() in (["interrupted", "completed"], ["failed", "completed"])
""")


def test_a_read_only_folder_is_read_and_not_written(on_a_small_disk):
    on_a_small_disk("""
say("one")
subprocess.run(["mount", "-o", "remount,bind,ro", os.getcwd()], check=True)
with refused("Read-only"):
    say("two")
assert runs() == ["completed"]
with pytest.raises(retold.RetoldError, match="Make the folder writable, or pass key="):
    retold.asgi(".", authorize=bool)
""")


def test_a_live_run_is_pending_through_a_read_only_mount(on_a_small_disk):
    on_a_small_disk("""
os.mkdir("logs"), os.mkdir("view")
subprocess.run(["mount", "--bind", "-o", "ro", "logs", "view"], check=True)
with retold.record("logs/run.jsonl") as rec:
    rec.user("one")
    assert retold.read("view/run.jsonl").runs[0].status == "pending"
""")
