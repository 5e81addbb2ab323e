import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from browser import until
from claude import Log
from support import cli, is_gone

from retold import RetoldError, parallel
from retold.parallel import Pool, can_fork, each_file

SCRIPT = """
import pathlib, sys, threading, time
from retold import parallel
parallel.cores, parallel._WORTH_IT, parallel._BATCH = lambda: 2, 0, 1
print("started", flush=True)
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
print(sorted(found for _, found in parallel.each_file(str, [*map(pathlib.Path, "abc")])))
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Each is a batch of its own."""
    for name, value in {"cores": lambda: 2, "_WORTH_IT": 0, "_BATCH": 1}.items():
        monkeypatch.setattr(parallel, name, value)
    return [tmp_path / str(number) for number in range(20)]


def test_workers_do_not_run_a_script_that_has_no_main_guard_again(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, script], text=True, timeout=120)
    assert printed.splitlines() == ["started", "['a', 'b', 'c']"]


def test_each_file_gets_its_own_result_however_large(files):
    contents = {path: os.urandom(100_000 * number) for number, path in enumerate(files)}
    for path, content in contents.items():
        path.write_bytes(content)
    before = psutil.Process().children()
    assert dict(each_file(Path.read_bytes, files)) == contents
    assert psutil.Process().children() == before


def test_an_error_in_a_worker_is_raised_as_it_is(files):
    with pytest.raises(FileNotFoundError):
        list(each_file(Path.read_bytes, files))


def test_a_worker_that_dies_is_a_clear_error(files, monkeypatch):
    monkeypatch.setattr(parallel, "_size", int)
    with pytest.raises(RetoldError, match="worker process was killed"):
        list(each_file(signal.raise_signal, [signal.SIGKILL, signal.SIGTERM]))


def test_the_commands_for_many_files_miss_none(tmp_path):
    logs, count = tmp_path / "logs", parallel._WORTH_IT // parallel._FILE_OVERHEAD + 1
    for number in range(count):
        log = Log(f"s{number}")
        log.user(f"question {number}")
        log.reply("answered")
        log.save(logs / f"s{number}.jsonl")
    for command in "ls", "doctor":
        assert len(json.loads(cli(command, logs, "--json").stdout)["sessions"]) == count
    for command in ["export", "--to", "atif"], ["archive"]:
        cli(*command, logs, "-o", folder := tmp_path / command[0])
        assert len(list(folder.rglob("s*.json*"))) == count


def test_an_unknown_start_method_is_refused(monkeypatch):
    monkeypatch.setenv("RETOLD_START_METHOD", "forkserver")
    with pytest.raises(RetoldError, match="spawn or not set"):
        can_fork()


def next_message(pool):
    while True:
        ((_, messages),) = pool.receive(120)
        if messages != []:
            (message,) = messages
            return message


@pytest.mark.skipif(sys.platform != "linux", reason="a closure needs a fork")
def test_a_worker_may_answer_in_any_order_and_from_any_thread():
    def serve(parent):
        first, second = parent.receive(), parent.receive()
        threading.Thread(target=parent.send, args=[second]).start()
        parent.send(parent.receive() + first)
        parent.receive()

    with Pool(fork=True) as pool:
        worker = pool.start(serve)
        worker.send(b"a")
        worker.send(b"b")
        assert next_message(pool) == b"b"
        worker.send(b"c")
        assert next_message(pool) == b"ca"


HANGS = """
import os, pickle, subprocess, time
def serve(parent):
    parent.send(pickle.dumps((os.getpid(), subprocess.Popen(["sleep", "300"]).pid)))
    time.sleep(300)
"""


@pytest.mark.parametrize("ended", [True, False])
def test_a_worker_behind_a_launcher_is_known_by_its_own_id(launcher, tmp_path, monkeypatch, ended):
    (tmp_path / "hangs.py").write_text(HANGS)
    monkeypatch.syspath_prepend(tmp_path)
    from hangs import serve

    with Pool(fork=False) as pool:
        worker = pool.start(serve)
        pid, child = pickle.loads(next_message(pool))
        started = psutil.Process(pid).ppid()
        assert worker.pid == pid and started != os.getpid()
        if ended:
            pool.end(worker)
    until(lambda: all(map(is_gone, (started, pid, child))))


def test_a_python_that_cannot_start_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", os.devnull)
    with pytest.raises(RetoldError, match=r"could not start \(exit 1\)"), Pool(fork=False) as pool:
        pool.start(time.sleep)
