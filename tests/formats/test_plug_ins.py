"""Formats from other packages, really installed, in real `retold` processes."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec

import httpx2
import pytest
from offences import claude_code
from support import RETOLD, ROOT, SAMPLES, cli, load, needs_samples, write_lines

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE sessions (id, source, model, cwd, parent_session_id, started_at);
CREATE TABLE messages (id INTEGER PRIMARY KEY, session_id, role, content, tool_call_id, tool_calls,
    timestamp, active DEFAULT 1);
CREATE TABLE messages_fts (content);
CREATE TABLE session_model_usage (session_id, model, api_call_count, input_tokens, output_tokens,
    cache_read_tokens, cache_write_tokens, reasoning_tokens, actual_cost_usd, cost_status,
    last_seen);
CREATE TABLE keys (key);
INSERT INTO keys VALUES ('a-key-of-another-table');
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    uv, target = shutil.which("uv"), tmp_path_factory.mktemp("packages")
    if not (uv or find_spec("pip")) or not find_spec("hatchling"):
        pytest.skip("installing the example takes uv or pip, and hatchling")
    pip = [sys.executable, "-m", "pip", "install"]
    installer = [uv, "pip", "install", "--offline", "--python", sys.executable] if uv else pip
    options = ["--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([*installer, *options, ROOT / "examples/retold-hermes"], check=True)
    return target


@pytest.fixture
def hermes(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    for name in ("HERMES_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)


class State:
    """Writes a Hermes database, and keeps it open as Hermes does."""

    def __init__(self, path):
        path.parent.mkdir()
        self.path, self.db = path, sqlite3.connect(path, isolation_level=None)
        self.db.executescript(SCHEMA)

    def put(self, table, **row):
        marks = ", ".join("?" for _ in row)
        self.db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()])

    def start(self, id, prompt, parent=None):
        self.id, source = id, "subagent" if parent else "cli"
        self.put("sessions", id=id, source=source, parent_session_id=parent, started_at=time.time())
        self.say("user", prompt)

    def say(self, role, content, **more):
        stamp = {"session_id": self.id, "timestamp": time.time()}
        self.put("messages", role=role, content=content, **stamp, **more)

    def tool(self, name, result, **arguments):
        call = {"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}
        self.say("assistant", "", tool_calls=json.dumps([call]))
        self.say("tool", result, tool_call_id=name)

    def finish(self, answer, requests, cost=0, status="unknown"):
        self.say("assistant", answer)
        row = (self.id, "a-model", requests, 100, 20, 50, 0, 5, cost, status, time.time())
        self.db.execute("INSERT INTO session_model_usage VALUES (?,?,?,?,?,?,?,?,?,?,?)", row)


@pytest.fixture
def state(hermes, home):
    state = State(home / ("hermes" if os.name == "nt" else ".hermes") / "state.db")
    with closing(state.db):
        state.start("build-1", "Check the build")
        state.tool("terminal", '{"output": "a pelican", "exit_code": 2}', command="make")
        state.tool("search_files", "plain words", pattern="x")
        state.finish("It fails", 3)
        state.start("tidy-2", "Get it tidied")
        state.tool("delegate_task", '{"status": "dispatched"}', goal="Tidy up")
        state.finish("Tidied", 2, 0.25, "actual")
        state.start("child-3", "Tidy up", parent="tidy-2")
        state.tool("execute_code", '{"exit_code": 0}', code="rm -rf build")
        state.finish("Done", 2, 0.5, "actual")
        yield state


def answer(*args, status=0):
    return json.loads(cli(*args, "--json", status=status).stdout)


def ids(*paths):
    return sorted(session["id"] for session in answer("ls", *paths)["sessions"])


def figures(path):
    program = """if True:
        import json, sys, msgspec, retold
        session = retold.read(sys.argv[1])
        calls = [call for part in session.tree() for call in part.calls()]
        print(json.dumps(msgspec.to_builtins(session.spend()) | {
            "calls": [[c.block.name, c.profile.kind, c.results[0].status] for c in calls],
            "prompts": [run.prompt.text for run in session.runs],
            "subagents": [[s.meta.id, s.meta.parent.call] for s in session.subagents],
            "gaps": len(session.all_gaps()),
            "problems": len(session.problems),
        }))"""
    return json.loads(subprocess.check_output([sys.executable, "-c", program, path]))


def test_a_session_has_its_calls_spend_and_subagents(state):
    build, tidy = figures(state.path / "build-1"), figures(state.path / "tidy-2")
    assert build["calls"] == [["terminal", "shell", "error"], ["search_files", "read", "unknown"]]
    assert (build["input_tokens"], build["output_tokens"], build["cost_usd"]) == (150, 20, None)
    assert (build["unpriced"], build["lower_bound"], build["gaps"]) == (["a-model"], False, 0)
    assert tidy["subagents"] == [["child-3", "delegate_task"]]
    assert (tidy["input_tokens"], tidy["cost_usd"], tidy["gaps"]) == (300, 0.75, 0)


def test_a_database_of_several_sessions_says_how_to_name_one(state):
    told = cli("show", state.path, status=2).stderr
    assert "build-1, tidy-2" in told and str(state.path / "<id>") in told
    assert "It fails" in cli("show", state.path / "build-1").stdout
    assert "Tidied" in cli("show", "tidy").stdout
    cli("show", state.path / "child-3", status=2)


def test_the_index_finds_it_and_sees_what_its_owner_writes(state):
    assert ids() == ids(state.path) == ids(state.path.parent) == ["build-1", "tidy-2"]
    assert [match["session"] for match in answer("search", "pelican")["matches"]] == ["build-1"]
    assert answer("usage")["total"]["input_tokens"] == 450
    state.say("user", "And the heron?")
    state.db.execute("BEGIN IMMEDIATE")
    state.start("unsaved-4", "A heron")
    assert [match["session"] for match in answer("search", "heron")["matches"]] == ["tidy-2"]


def test_it_is_scored_exported_and_examined(state, tmp_path):
    check = ("-c", 'never(kind="shell", matches="rm -rf")')
    cli("score", state.path / "build-1", *check)
    assert "rm -rf build" in cli("score", state.path, *check, status=1).stdout
    cli("export", state.path, "--to", "retold", "-o", tmp_path / "out")
    assert figures(tmp_path / "out/tidy-2.jsonl") == figures(state.path / "tidy-2")
    cli("doctor", state.path)


def test_an_archive_has_its_sessions_and_no_other_table(state, tmp_path):
    import zstandard

    cli("archive", "-o", kept := tmp_path / "kept")
    assert ids(kept) == ["build-1", "tidy-2"]
    for file in filter(os.path.isfile, kept.rglob("*")):
        with zstandard.open(file) as unpacked:
            assert b"another-table" not in unpacked.read()


def test_a_closed_database_is_left_as_it_was(state):
    state.db.close()
    before = state.path.read_bytes()
    assert ids() == ["build-1", "tidy-2"]
    assert (list(state.path.parent.iterdir()), state.path.read_bytes()) == ([state.path], before)


def test_the_viewer_lists_shows_and_follows_it(state):
    command = [*RETOLD, "serve", state.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = httpx2.URL(next(w for line in server.stdout for w in line.split() if "://" in w))
            assert "Check the build" in httpx2.get(url).text
            page = url.copy_with(path="/sessions/tidy-2")
            assert "rm -rf build" in httpx2.get(page).text
            state.say("assistant", "A late word")
            assert "A late word" in httpx2.get(page).text
        finally:
            server.terminate()


@needs_samples
def test_the_samples_give_their_expected_values(hermes):
    folder = SAMPLES / "agents/hermes"
    expected = load(folder / "expected.json")
    assert ids(folder) == sorted(expected)
    for id, wanted in expected.items():
        found = figures(folder / "state.db" / id)
        found |= {
            "tool_calls": len(found["calls"]),
            "failed_calls": [status for _, _, status in found["calls"]].count("error"),
            "prompts": len(found["prompts"]),
        }
        names = wanted.keys() - {"path", "case", "version", "server"}
        assert {name: found[name] for name in names} == {name: wanted[name] for name in names}
        lacks = wanted["server"]["input_tokens"] > wanted["input_tokens"]
        assert (found["lower_bound"], found["cost_usd"], found["problems"]) == (lacks, None, 0)


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("import absent_package", "cannot be loaded, and is left out: ModuleNotFoundError"),
        ("FORMAT = 1", "odd:FORMAT is not a retold.formats.Format"),
        ("FORMAT = Format('odd', list, parts=lambda path: 1 / 0)", "failed, so its files may be"),
    ],
)
def test_a_broken_plug_in_is_named_and_breaks_no_other_format(code, told, tmp_path, monkeypatch):
    plug_in(code, tmp_path, monkeypatch)
    done = cli("ls", claude_code(tmp_path))
    assert "Tidy up" in done.stdout
    assert "the format 'odd' of odd 1.0 " in done.stderr and told in done.stderr


def test_a_file_that_a_plug_in_fails_on_is_read_again_by_its_next_version(tmp_path, monkeypatch):
    (path := tmp_path / "own.jsonl").write_text('{"odd": 1}\n')
    code = "FORMAT = Format('odd', lambda source: {}, lambda line: 'odd' in line)"
    plug_in(code.format("1 / 0"), tmp_path, monkeypatch)
    assert "the format 'odd' failed: ZeroDivisionError" in cli("ls", path, status=2).stderr
    plug_in(code.format("[e.header(e.Meta('mended'))]"), tmp_path, monkeypatch, "1.1")
    assert ids(path) == ["mended"]


def test_the_format_in_the_manual_works(tmp_path, monkeypatch):
    manual = (ROOT / "docs/formats.md").read_text("utf-8").partition("## Writing a format")[2]
    plug_in(manual.split("```")[1].removeprefix("python"), tmp_path, monkeypatch)
    lines = [{"notes": 1, "who": who, "says": "Hello"} for who in ("user", "model", "cat")]
    found = figures(write_lines(tmp_path / "notes.jsonl", [*lines, 7]))
    assert (found["prompts"], found["problems"]) == (["Hello"], 2)


def plug_in(code, root, monkeypatch, version="1.0"):
    (info := root / version / f"odd-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: odd\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[retold.formats]\nodd = odd:FORMAT\n")
    imports = "from retold.formats import Format\nfrom retold import events as e\n"
    (info.parent / "odd.py").write_text(imports + code)
    monkeypatch.setenv("PYTHONPATH", str(info.parent))
