import json
import textwrap

import pytest
from support import cli

HEAD = """\
import os, sys, time
from pathlib import Path
import retold
from retold import Command, Eval, InfraError, Sample, Score, Transcript, scorers as s

def samples(*ids):
    return [Sample(str(id), f"question {id}", "yes") for id in ids]

def note(text):
    with open(Path(__file__).with_name("notes"), "a") as file:
        file.write(f"{text}\\n")
"""


class Bench:
    """An eval file in a scratch folder, and the command line on it."""

    def __init__(self, folder):
        self.folder, self.file, self.out = folder, folder / "my_eval.py", folder / "out"

    def write(self, source):
        self.file.write_text(HEAD + textwrap.dedent(source), "utf-8")

    def run(self, *options, status=0, **more):
        """The JSON result, with its cases by key."""
        done = cli("eval", self.file, "-o", self.out, "--json", *options, status=status, **more)
        found = json.loads(done.stdout)
        return found["summary"], {case["key"]: case for case in found["cases"]}

    def refused(self, *options):
        return cli("eval", self.file, "-o", self.out, *options, status=2).stderr

    @property
    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
