"""What many tests need: the command line as a real process, and the outside samples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
SAMPLES = Path(os.environ["RETOLD_SAMPLES"]) if os.environ.get("RETOLD_SAMPLES") else None
RETOLD = [sys.executable, "-m", "retold"]

needs_samples = pytest.mark.samples


def samples(*patterns):
    """The sample files that match, as parameters. Without the samples, one that skips."""
    if SAMPLES is None:
        return [pytest.param(None, marks=needs_samples)]
    found = [path for pattern in patterns for path in sorted(SAMPLES.glob(pattern))]
    assert found, f"no sample matches {patterns}"
    return [pytest.param(path, id=path.name, marks=needs_samples) for path in found]


def vectors(name):
    """The `cases` of a sample JSON file, as parameters."""
    if SAMPLES is None:
        return [pytest.param(None, marks=needs_samples)]
    cases = load(SAMPLES / name)["cases"]
    return [pytest.param(case, id=case.get("name"), marks=needs_samples) for case in cases]


def load(path):
    return json.loads(path.read_text("utf-8"))


def cli(*args, status=0, timeout=120, **options):
    """Run `retold`, and insist on its exit status and on no traceback."""
    done = subprocess.run(
        [*RETOLD, *map(str, args)],
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path
