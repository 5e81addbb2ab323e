"""Time whole processes, each with an empty home and, where Linux allows it, only loopback."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

RETOLD = str(Path(sys.executable).with_name("retold"))
PROGRAMS = Path(__file__).parent / "programs"


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float
    """Of the process and of the workers that it waited for."""
    peak_mb: float
    """Of its largest single process."""
    output: str = ""


@dataclass(frozen=True)
class Command:
    """It runs in an empty home folder. `prepare` may fill that first, and is not timed."""

    argv: list
    env: dict = field(default_factory=dict)
    prepare: Callable[[Path], object] = lambda home: None
    answer: Callable[[Path, str], object] = lambda home, output: None
    """What it found, from its home and its stdout, to compare with the other side's."""
    statuses: tuple = (0,)


def isolate() -> bool:
    """Start this program again in a network namespace that has nothing but loopback."""
    if os.environ.get("RETOLD_BENCH_ISOLATED"):
        return True
    enter = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*enter, "true"], capture_output=True).returncode
    ):
        return False
    sys.stdout.flush()
    os.execvpe("unshare", [*enter, *sys.orig_argv], os.environ | {"RETOLD_BENCH_ISOLATED": "1"})


def environment(home: Path, extra: dict) -> dict:
    own = {
        "HOME": home,
        "RETOLD_HOME": home / "retold",
        "TZ": "UTC",
        "LANG": "C.UTF-8",
        "DO_NOT_TRACK": 1,
    }
    return {
        name: str(value) for name, value in ({"PATH": os.environ["PATH"]} | own | extra).items()
    }


# A child's peak memory starts at its parent's, so the parent must be a small one.
LAUNCHER = """
import os, signal, sys, time
started = time.perf_counter()
child = os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ)
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm(90)
_, status, used = os.wait4(child, 0)
figures = time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss
print(os.waitstatus_to_exitcode(status), *figures, file=open(sys.argv[1], "w"))
"""


def run(argv: list, home: Path, env: dict | None = None, statuses: tuple = (0,)) -> Timing:
    with tempfile.TemporaryFile() as out, tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", LAUNCHER, figures.name, *map(str, argv)],
            cwd=home,
            env=environment(home, env or {}),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=subprocess.PIPE,
        )
        status, *measured = map(float, figures.read().split() or ["nan"])
        if status not in statuses:
            raise SystemExit(f"{argv} ended with {status}:\n{done.stderr.decode()[-3000:]}")
        wall, cpu, peak = measured
        out.seek(0)
        megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
        return Timing(wall, cpu, megabytes, out.read(2**26).decode(errors="replace"))


def once(command: Command) -> tuple[Timing, object]:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        command.prepare(home)
        timing = run(command.argv, home, command.env, command.statuses)
        return timing, command.answer(home, timing.output)


def side_by_side(commands: list[Command], repeats: int, expected: object = None) -> list[Timing]:
    """Each command's median. They take turns, so that a busy moment hurts them alike."""
    timings = [[] for _ in commands]
    for _ in range(repeats):
        for command, kept in zip(commands, timings, strict=True):
            timing, answer = once(command)
            if answer != expected:
                raise SystemExit(f"{command.argv} answered {answer}, not {expected}")
            kept.append(timing)
    return [
        Timing(
            *(
                statistics.median(getattr(t, name) for t in kept)
                for name in ("wall", "cpu", "peak_mb")
            )
        )
        for kept in timings
    ]
