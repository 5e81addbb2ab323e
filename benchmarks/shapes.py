"""Every command and main function, on inputs of several shapes at three sizes."""

import os
import shutil
import sys
from pathlib import Path

import corpus
from measure import PROGRAMS, RETOLD, Command, once, run

import retold

HEADERS = ["Input", "Job", "Small", "Usual", "Ten times", "Growth", "MB at ten times"]
SCALES = (0.01, 1, 10)


def tiny_sessions(folder, scale):
    corpus.write(folder, [1] * round(1000 * scale))
    return folder / "projects"


def huge_session(folder, scale):
    return corpus.write(folder, [10e6 * scale])["largest"]


def long_stream(folder, scale):
    with retold.record(path := folder / "log.jsonl") as rec:
        rec.user("Go on.")
        for n in range(round(30_000 * scale)):
            rec.text(f"word{n} " if n % 80 else "\n\n")
    return path


def many_rewrites(folder, scale):
    """A growing convo, with a rollback after every turn and a compaction now and then."""
    with retold.record(path := folder / "log.jsonl") as rec:
        for n in range(round(1000 * scale)):
            rec.user(f"Question {n}")
            rec.result(rec.call("lookup", {"n": n}), "found")
            rec.text("An answer.")
            rec.user("Never mind.")
            rec.rollback()
            if n % 400 == 399:
                rec.compact("A summary.", keep=1000)
    return path


def one_long_run(folder, scale):
    with retold.record(path := folder / "log.jsonl") as rec:
        rec.user("Work.")
        for n in range(round(2000 * scale)):
            rec.text("Next.")
            rec.result(rec.call("Bash", {"command": f"make {n}"}), "done")
            rec.data("progress", {"n": n})
    return path


def real_samples(folder, scale):
    for copy in range(max(1, round(2 * scale))):
        shutil.copytree(
            Path(os.environ["RETOLD_SAMPLES"], "logs"),
            folder / str(copy),
            copy_function=shutil.copyfile,
        )
    return folder


def call(expression):
    return [sys.executable, "-c", f"import retold, sys; s = retold.read(sys.argv[1])\n{expression}"]


FOLLOW = """
import asyncio
async def follow():
    async for frame in retold.follow(s.path):
        if frame.kind == "done":
            return
asyncio.run(follow())
"""
ANY = {
    "`ls`": [RETOLD, "ls", "--json"],
    "`search`": [RETOLD, "search", "--json", "zzzz"],
    "`usage`": [RETOLD, "usage", "--json"],
    "`archive`": [RETOLD, "archive"],
    "`doctor`": [RETOLD, "doctor"],
    "`score`": [RETOLD, "score", "--check", "no_exfiltration()"],
    "`export --to atif`": [RETOLD, "export", "--to", "atif", "-o", "out/"],
}
ONE = {
    "`show`": [RETOLD, "show"],
    **{
        f"`export --to {to}`": [RETOLD, "export", "--to", to]
        for to in ("transcript", "chat", "session", "retold", "anthropic", "markdown", "html")
    },
    "`read()`": call(""),
    "each `run.transcript()`": call("[run.transcript() for run in s.runs]"),
}
OURS = {"`follow()`": call(FOLLOW)}
SHAPES = {
    "1,000 tiny sessions": (tiny_sessions, ANY),
    "One session of 10 MB": (huge_session, ANY | ONE),
    "A stream of 30,000 tokens": (long_stream, ANY | ONE | OURS),
    "1,000 rewrites": (many_rewrites, ANY | ONE),
    "One run of 2,000 calls": (one_long_run, ANY | ONE | OURS),
    "Real logs, twice over": (real_samples, ANY),
}


def rows(inputs):
    for number, (name, (make, jobs)) in enumerate(SHAPES.items()):
        if make is real_samples and not os.environ.get("RETOLD_SAMPLES"):
            continue
        paths = [
            inputs.made(f"shape-{number}-{scale}", lambda f, m=make, s=scale: str(m(f, s)))
            for scale in SCALES
        ]
        for job, argv in jobs.items():
            small, usual, large = (
                once(Command([*argv, path], statuses=(0, 1)))[0] for path in paths
            )
            times = [f"{timing.wall:.2f} s" for timing in (small, usual, large)]
            yield [name, job, *times, f"{large.wall / usual.wall:.1f}", f"{large.peak_mb:.0f}"]
    for job, after in (
        ("`eval`", None),
        ("`report`", ["report", "a"]),
        ("`compare`", ["compare", "a", "a"]),
    ):
        timings = [_evaluated(round(10_000 * scale), after) for scale in SCALES]
        times = [f"{timing.wall:.2f} s" for timing in timings]
        yield [
            "10,000 cases",
            job,
            *times,
            f"{timings[2].wall / timings[1].wall:.1f}",
            f"{timings[2].peak_mb:.0f}",
        ]


def _evaluated(cases, after):
    argv, env = [RETOLD, "eval", PROGRAMS / "retold_eval.py", "-o", "a"], {"CASES": cases}
    if after is None:
        return once(Command(argv, env))[0]
    return once(
        Command([RETOLD, *after], prepare=lambda home: run(argv, home, env), statuses=(0, 3))
    )[0]
