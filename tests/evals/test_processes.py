"""Nothing that retold starts outlives it, fills its disk, or turns its exit status into a lie."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
from browser import until
from support import RETOLD, cli, is_gone

from retold import Command, Eval, Sample, run_eval
from retold import scorers as s

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sessions and adoption")


def result_of(script, **settings):
    command = Command(["sh", "-c", script])
    (result,) = run_eval(
        Eval("e", command, [Sample("1", "?")], [s.non_empty()], **settings)
    ).results()
    return result


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("setsid sleep 300 & echo $! > {pid}; wait", "failed"),
        ("(setsid sleep 300 & echo $! > {pid}); sleep 300", "failed"),
        ("setsid sleep 300 & echo $! | tee {pid}", "passed"),
    ],
)
def test_a_child_in_a_session_of_its_own_is_ended_too(tmp_path, script, verdict):
    pid = tmp_path / "pid"
    timeout = 3 if verdict == "failed" else 60
    assert result_of(script.format(pid=pid), timeout=timeout).verdict == verdict
    until(lambda: is_gone(pid.read_text()))


def test_a_command_is_ended_as_soon_as_it_has_printed_too_much(tmp_path):
    result = result_of(f"head -c 30000000 /dev/zero; touch {tmp_path}/finished")
    assert result.error == "the command printed over 16 MiB"
    assert not (tmp_path / "finished").exists()


def test_of_a_long_stderr_the_end_is_kept():
    result = result_of("yes | head -c 30000000 >&2; echo the cause >&2; exit 3")
    assert result.error.startswith("exit 3: y") and result.error.endswith("y\nthe cause")
    assert len(result.error) < 2100


@pytest.mark.parametrize(
    ("prompt", "error"), [("hello there", None), ("a & b", "cmd.exe would run part of an argument")]
)
def test_a_command_finds_a_batch_file_on_its_path_as_on_windows(
    tmp_path, monkeypatch, prompt, error
):
    (program := tmp_path / "agent.cmd").write_text('#!/bin/sh\necho "$1"')
    program.chmod(0o700)
    monkeypatch.setenv("PATHEXT", ".exe:.cmd")
    command = Command(["agent", "{prompt}"], env={"PATH": str(tmp_path)})

    def on_windows(sample, cx):
        winapi = SimpleNamespace(NeedCurrentDirectoryForExePath=lambda name: False)
        with patch.multiple(
            "shutil", sys=SimpleNamespace(platform="win32"), _winapi=winapi, create=True
        ):
            return command(sample, cx)

    (result,) = run_eval(Eval("e", on_windows, [Sample("1", prompt)], [s.equals(prompt)])).results()
    assert result.error.startswith(error) if error else result.verdict == "passed"


WORKERS = """
import os, pathlib, sys, threading, time
from retold import parallel
parallel.cores, parallel._WORTH_IT, parallel._BATCH = lambda: 2, 0, 1
parallel._size = int
if sys.argv[1] == "spawn":
    threading.Thread(target=time.sleep, args=[300], daemon=True).start()
results = parallel.each_file(time.sleep, [300, 301])
print("started", flush=True)
list(results)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_workers_of_a_killed_command_let_go_of_its_stdout(method):
    with subprocess.Popen(
        [sys.executable, "-c", WORKERS, method], stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"started\n"
        workers = psutil.Process(parent.pid).children()
        try:
            parent.send_signal(signal.SIGKILL)
            assert parent.communicate(timeout=60)[0] == b"" and len(workers) >= 2
        finally:
            for worker in workers:
                if worker.is_running():
                    worker.kill()


@pytest.mark.parametrize("error", ["KeyError", "EOFError"])
def test_a_crash_of_our_own_does_not_say_that_a_check_failed(error):
    script = (
        "import retold.cli, retold.cli.evals as report\n"
        f"def broken(path): raise {error}('a bug')\n"
        "report.open_saved = broken\n"
        "retold.cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", "x"], capture_output=True)
    assert done.returncode == 2
    assert done.stderr.startswith(b"retold: internal error at retold/cli/evals.py:")


def test_a_failed_gate_stays_failed_when_nobody_reads_the_report(bench):
    bench.write('e = Eval("e", lambda sample, cx: "no", samples(1), [s.contains("yes")])')
    cli("eval", bench.file, "-o", bench.out, status=1)
    reader, writer = os.pipe()
    os.close(reader)
    for command in ["eval", bench.file], ["score", bench.out]:
        assert subprocess.run([*RETOLD, *command], stdout=writer).returncode == 1
    os.close(writer)
