"""Every `python` and `sh` example in the docs runs, and the generated pages are up to date."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from support import ROOT

from retold import scorers
from retold.formats import log

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

# One process a page, so that its Python examples share their names.
RUNNER = """
import json, subprocess, sys
names = {"__name__": "__main__"}
for number, (language, code) in enumerate(json.load(sys.stdin), 1):
    if language == "sh":
        subprocess.run(["bash", "-e", "-c", code], check=True, stdin=subprocess.DEVNULL)
    else:
        exec(compile(code, f"<example {number}>", "exec"), names)
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="the examples need bash")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    # The tests already run in the project's environment.
    examples = EXAMPLE.findall(page.read_text("utf-8").replace("uv run ", ""))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(examples),
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(
        r"^```.*?^```$|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE
    )
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_log_schema_is_current_and_fits_a_log():
    schema = json.loads((ROOT / "docs/log.schema.json").read_text("utf-8"))
    assert schema == json.loads(json.dumps(log.schema())), "run: uv run python docs/generate.py"
    validator = jsonschema.Draft202012Validator(schema)
    for line in (ROOT / "examples/session.jsonl").read_bytes().splitlines():
        validator.validate(json.loads(line))
    assert not validator.is_valid({"type": "message", "seq": 1})


def test_every_scorer_is_documented():
    page = (ROOT / "docs/scorers.md").read_text("utf-8")
    assert [name for name in scorers.__all__ if f"`{name}(" not in page] == []
