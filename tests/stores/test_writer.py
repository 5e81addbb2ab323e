import json
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import cli, write_lines

import retold
from retold.formats.log import has_writer
from retold.stores import Unwritable

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and file modes")
MAIL = retold.ToolSpec("mail", capabilities=retold.Capabilities(private_data=True))


def say(log, prompt):
    with retold.record(log) as rec:
        rec.user(prompt)
        rec.text("ok")


def prompts(log):
    return [run.prompt.text for run in retold.read(log).runs if run.prompt]


@posix
@pytest.mark.parametrize("made_before", [False, True])
def test_only_the_owner_can_read_a_log(log, made_before):
    if made_before:
        log.touch(0o644)
    say(log, "hi")
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_a_second_writer_is_refused_and_harms_nothing(log):
    with retold.record(log) as rec:
        rec.user("first")
        with pytest.raises(retold.Busy, match="another recorder"):
            say(log, "second")
        code = f"import retold; retold.record({str(log)!r}).open()"
        assert b"Busy" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
        assert retold.read(log).runs[0].status == "pending"
    say(log, "third")
    assert prompts(log) == ["first", "third"]


def test_a_readers_probe_is_not_a_writer(log):
    say(log, "0")
    stop = threading.Event()

    def probe():
        while not stop.wait(0.001):
            has_writer(log)

    reader = threading.Thread(target=probe)
    reader.start()
    try:
        for n in range(1, 30):
            say(log, str(n))
    finally:
        stop.set()
        reader.join()
    assert prompts(log) == [str(n) for n in range(30)]


def test_a_log_cut_anywhere_resumes(log, tmp_path):
    with retold.record(tmp_path / "whole.jsonl", tools=[MAIL]) as rec:
        rec.user("héllo")
        rec.result(rec.call("mail"), "secret")
    whole = (tmp_path / "whole.jsonl").read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == 10]
    for cut in [
        0,
        5,
        whole.index("é".encode()) + 1,
        *(end + n for end in ends for n in (-9, 0, 1)),
    ]:
        log.write_bytes(whole[:cut])
        say(log, "again")
        session = retold.read(log)
        assert log.read_bytes().startswith(whole[:cut])
        assert (session.runs[-1].prompt.text, session.runs[-1].status) == ("again", "completed")
        assert "pending" not in [run.status for run in session.runs]
        torn = cut > 0 and cut not in ends and cut - 1 not in ends
        assert len(session.problems) == torn, (cut, session.problems)
        private = True if cut >= ends[-2] else None if torn else False
        assert session.convo.taint.private is private, cut


@pytest.mark.parametrize("content", ["notes\n", '{"role":"user","content":"hi"}\n', "{}", "\n\nx"])
def test_a_file_that_is_not_our_log_is_left_alone(log, content):
    log.write_text(content)
    with pytest.raises(retold.Unreadable, match="not a retold log"):
        say(log, "hi")
    assert log.read_text() == content
    assert not has_writer(log)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(Unwritable, match="not a file"):
        say(tmp_path, "hi")


def test_a_converted_log_goes_on_to_record_taint(log, tmp_path):
    source = write_lines(
        tmp_path / "mecha.jsonl",
        [
            {"record": "meta", "id": "s", "created_at": "2027-01-01T00:00:00Z"}
            | {"provider": "p", "model": "m", "workspace": "/"},
            {"record": "message", "role": "user", "content": [{"type": "text", "text": "hi"}]},
        ],
    )
    cli("export", source, "--to", "retold", "-o", log)
    with retold.record(log, tools=[MAIL]) as rec:
        rec.user("go on")
        rec.result(rec.call("mail"))
    session = retold.read(log)
    assert [run.status for run in session.runs] == ["interrupted", "completed"]
    assert (session.convo.taint.private, session.convo.taint.untrusted) == (True, None)


def test_syncs_are_grouped_and_a_runs_end_is_synced(log, monkeypatch):
    sizes, synced, fsync = [], threading.Event(), os.fsync

    def watched(fd):
        if os.path.samestat(os.fstat(fd), log.stat()):
            sizes.append(os.fstat(fd).st_size)
            synced.set()
        fsync(fd)

    monkeypatch.setattr(os, "fsync", watched)
    with retold.record(log) as rec:
        for _ in range(2000):
            rec.text("x")
        rec.end_run()
        while log.stat().st_size not in sizes:
            assert synced.wait(60)
            synced.clear()
        rec.text("y")
    assert sizes[-1] == log.stat().st_size
    assert len(sizes) < 100


FULL = """
import resource, signal, sys, retold
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
with retold.record(sys.argv[1]) as rec:
    rec.user("before")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))
    try:
        rec.text("x" * 5000)
    except retold.RetoldError as error:
        print(error)
    assert retold.read(sys.argv[1]).events == rec.session.events
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    rec.text("after")
"""


@posix
def test_a_write_that_does_not_fit_leaves_the_log_whole(log):
    said = subprocess.check_output([sys.executable, "-c", FULL, log], text=True)
    assert said.startswith(f"{log}: the log cannot be written (File too large)")
    session = retold.read(log)
    assert ([message.text for message in session.history], session.problems) == (
        ["before", "after"],
        [],
    )


@posix
def test_sigkill_at_random_moments(tmp_path):
    """`victims.py` forks a recorder for each line that it reads, which acknowledges each event."""
    chance = random.Random(3)
    script = Path(__file__).with_name("victims.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    acknowledged, interrupted, tainted = {}, 0, 0
    with subprocess.Popen([sys.executable, script], **pipes) as parent:
        for kill in range(220):
            log = tmp_path / f"{kill // 4}.jsonl"
            print(log, file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            lines = [parent.stdout.readline() for _ in range(chance.choice([0, 1, 5, 20]))]
            time.sleep(chance.random() / 300)
            os.kill(pid, signal.SIGKILL)
            lines += iter(parent.stdout.readline, "killed\n")
            acks = acknowledged.setdefault(log, [])
            acks += map(json.loads, lines)
            if not acks and not log.exists():
                continue
            session = retold.read(log)
            on_record = {event.seq: type(event).__name__ for event in session.events}
            assert all(on_record.get(seq) == kind for seq, kind, _ in acks)
            assert "pending" not in [run.status for run in session.runs]
            flags = [private for _, _, private in acks] + [session.convo.taint.private]
            assert flags == sorted(flags, key=[False, None, True].index)
            interrupted += bool(session.runs) and session.runs[-1].status == "interrupted"
            tainted += flags[-1] is True
    assert interrupted > 100 and 50 < tainted < 220
    for log in acknowledged:
        say(log, "last")
        assert prompts(log)[-1:] == ["last"]


@pytest.mark.parametrize("written", [False, True])
def test_ctrl_c_in_the_middle_of_a_write_loses_nothing(log, monkeypatch, written):
    write = os.write

    def interrupted(fd, line):
        monkeypatch.setattr(os, "write", write)
        os.write(fd, line[: len(line) * written])
        raise KeyboardInterrupt

    with retold.record(log, tools=[MAIL]) as rec:
        call = rec.call("mail")
        monkeypatch.setattr(os, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rec.text("shown")
        rec.result(call, "secret")
    session = retold.read(log)
    assert (session.history[0].text, session.convo.taint) == ("shown", rec.session.convo.taint)
    assert session.convo.taint.private is True


FORK = """
import os, sys, retold
with retold.record(sys.argv[1]) as rec:
    rec.user("parent")
    if os.fork() == 0:
        try:
            rec.text("child")
        except retold.Busy:
            os._exit(3)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    rec.text("done")
"""


@posix
def test_a_forked_child_is_a_second_writer(log):
    assert subprocess.check_output([sys.executable, "-c", FORK, log], text=True) == "3\n"
    assert [message.text for message in retold.read(log).history] == ["parent", "done"]
