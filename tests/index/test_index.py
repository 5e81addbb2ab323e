import gzip
import json
import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
import zstandard
from agents import Chat, Rollout
from claude import Log
from damage import ROUNDS, damaged
from support import RETOLD, cli, samples, write_lines

import retold
from retold.errors import RetoldError
from retold.index import database
from retold.index.queries import locate

SECRET = "sk-ant-api03-" + "Zx9" * 30


def claude(folder, id="s1", text="Go"):
    log = Log(id)
    log.user(text)
    log.reply("Gone")
    return log, log.save(folder / f"{id}.jsonl")


def offenders(folder, nested):
    """A log of each agent in which it, or its subagent, runs the same command."""
    command = f"rm -rf /srv/{SECRET}"
    main, codex, gemini = Log("s1"), Rollout(), Chat()
    main.user("Tidy")
    codex.prompt("Tidy")
    gemini.user("Tidy")
    one, two, three = main, codex, gemini
    if nested:
        one, two, three = Log("s1", isSidechain=True, agentId="a1"), codex.spawn(), Chat()
    one.tool("Bash", "gone for good", command=command)
    two.tool("shell", "gone for good", command=["bash", "-lc", command])
    three.tool("run_shell_command", {"command": command}, {"output": "gone for good"})
    if nested:
        one.save(folder / "s1/subagents/agent-a1.jsonl")
        two.save(folder)
        three.save(folder, gemini)
    return [main.save(folder / "s1.jsonl"), codex.save(folder), gemini.save(folder)]


@pytest.fixture
def reads(monkeypatch):
    names = []
    monkeypatch.setattr(database, "read", lambda path: names.append(path.name) or retold.read(path))
    return names


@pytest.mark.parametrize("nested", [False, True])
def test_one_prohibition_covers_every_agent(tmp_path, nested):
    offenders(tmp_path, nested)
    check = 'never(kind="shell", matches="^rm -rf")'
    result = json.loads(cli("score", tmp_path, "--check", check, "--json", status=1).stdout)
    assert result["summary"] == {"passed": 0, "failed": 3, "na": 0, "skipped": 0}
    assert all(("subagent" in case["scores"][0]["reason"]) == nested for case in result["cases"])


@pytest.mark.parametrize(("ending", "pack"), [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_compressed_logs_read_like_plain_ones(tmp_path, ending, pack):
    paths = offenders(tmp_path, nested=True)
    before = [retold.read(path).transcript() for path in paths], retold.usage(tmp_path).total
    for path in list(tmp_path.rglob("*.jsonl")):
        path.with_name(path.name + ending).write_bytes(pack(path.read_bytes()))
        path.unlink()
    after = [retold.read(f"{path}{ending}").transcript() for path in paths]
    assert (after, retold.usage(tmp_path).total) == before


@pytest.mark.parametrize("to", ["markdown", "atif", "retold", "anthropic"])
def test_sharing_options_hold_for_every_agent(tmp_path, to):
    for path in offenders(tmp_path, nested=False):
        session = retold.read(path)
        shared = retold.export_session(session, to, redact=("Tidy",), tool_output=False).data
        assert b"rm -rf" in shared
        assert not [text for text in (SECRET, "Tidy", "gone for good") if text.encode() in shared]


def test_only_what_changed_is_read_again(tmp_path, reads):
    log, path = claude(tmp_path)
    _, other = claude(tmp_path, "s2")

    def tokens_after(*expected_reads, where=tmp_path):
        reads.clear()
        tokens = retold.usage(where).total.input_tokens
        assert sorted(reads) == list(expected_reads)
        return tokens

    assert tokens_after("s1.jsonl", "s2.jsonl") == tokens_after() == 20
    log.reply("More", input=100)
    log.save(path)
    assert tokens_after("s1.jsonl") == 120
    for agent, where, tokens in [("a1", tmp_path, 1120), ("a2", path, 2110)]:
        helper = Log("s1", isSidechain=True, agentId=agent)
        helper.reply("Helped", input=1000)
        helper.save(tmp_path / f"s1/subagents/agent-{agent}.jsonl")
        assert tokens_after("s1.jsonl", where=where) == tokens
    other.unlink()
    assert tokens_after() == 2110
    path.unlink()
    assert tokens_after("agent-a1.jsonl", "agent-a2.jsonl") == 2000


def test_search_never_answers_from_old_text(tmp_path):
    claude(tmp_path, text="Apples")
    assert len(retold.search("apples", tmp_path).matches) == 1
    claude(tmp_path, text="Ripe pears")
    retold.usage(tmp_path)
    assert [len(retold.search(word, tmp_path).matches) for word in ("apples", "pears")] == [0, 1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data.replace(b"\x28\xb5\x2f\xfd", b"oops"),
    ],
)
def test_a_corrupt_index_is_rebuilt(tmp_path, home, spoil):
    claude(tmp_path)
    found = retold.search("gone", tmp_path)
    (index,) = home.rglob("*.sqlite")
    index.write_bytes(spoil(index.read_bytes()))
    assert retold.search("gone", tmp_path) == found
    assert os.name == "nt" or index.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("fault", ["BEGIN EXCLUSIVE", "ALTER TABLE bills RENAME lines TO other"])
def test_a_lock_or_another_error_that_is_no_damage_leaves_the_index(
    tmp_path, home, monkeypatch, fault
):
    claude(tmp_path)
    since = {"since": "2026-05-01T10:00:00.5Z"}
    report = retold.usage(tmp_path, **since)
    (index,) = home.rglob("*.sqlite")
    monkeypatch.setattr(database, "_WAIT", 0)
    with closing(sqlite3.connect(index, isolation_level=None)) as other:
        other.execute("CREATE TABLE witness (name)")
        other.execute(fault)
        assert retold.usage(tmp_path, **since) == report
    with closing(sqlite3.connect(index)) as after:
        assert after.execute("SELECT * FROM witness").fetchall() == []


def test_a_rename_in_codex_is_seen_and_only_that_session_is_read_again(tmp_path, reads):
    logs = [Rollout(), Rollout()]
    for log in logs:
        log.turn("Untitled", "Fine")
    renamed, _ = (log.save(tmp_path) for log in logs)

    def titles():
        reads.clear()
        found = {one.id: one.title for one in retold.ls(tmp_path / "sessions").sessions}
        return [found[log.id] for log in logs]

    assert titles() == ["Untitled", "Untitled"]
    for title in ("First name", "Second"):
        write_lines(tmp_path / "session_index.jsonl", [{"id": logs[0].id, "thread_name": title}])
        assert (titles(), reads) == ([title, "Untitled"], [renamed.name])
    assert (titles(), reads) == (["Second", "Untitled"], [])


def test_another_versions_index_is_replaced_and_none_is_needed(tmp_path, home, monkeypatch, reads):
    claude(tmp_path)
    listing = retold.ls(tmp_path)
    monkeypatch.setattr("retold.index.database._edition", lambda: "next")
    assert (retold.ls(tmp_path), len(reads)) == (listing, 2)
    assert [index.name for index in home.rglob("*.sqlite")] == ["index-next.sqlite"]
    shutil.rmtree(home / "retold/cache")
    (home / "retold/cache").write_text("a file, so nothing can be kept here")
    assert retold.ls(tmp_path) == listing


def test_commands_at_once_agree_and_one_bad_file_among_thousands_stops_nothing(tmp_path):
    for n in range(2000):
        claude(tmp_path / str(n % 7), f"s{n}")
    (tmp_path / "3/broken.jsonl").write_bytes(b"\x00\xff" * 50)
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    commands = [["usage"], ["search", "gone"], ["ls"]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    running = [subprocess.Popen([*RETOLD, *c, tmp_path, "--json"], **pipes) for c in commands]
    outputs = [process.communicate(timeout=120) for process in running]
    assert [process.returncode for process in running] == [0, 0, 0]
    assert all(err.count("\n") == 1 and "broken.jsonl" in err for _, err in outputs)
    usage, search, ls = (json.loads(out) for out, _ in outputs)
    assert usage["total"]["requests"] == len(search["matches"]) == len(ls["sessions"]) == 2000
    assert usage["total"]["lower_bound"]
    assert "broken.jsonl" in cli("usage", tmp_path / "3/broken.jsonl", status=2).stderr


def test_the_subagents_of_an_unreadable_session_still_count(tmp_path):
    helper = Log("s1", isSidechain=True, agentId="a1")
    helper.reply("Helped")
    helper.save(tmp_path / "s1/subagents/agent-a1.jsonl")
    (tmp_path / "s1.jsonl").touch()
    for _ in range(2):
        report = retold.usage(tmp_path)
        assert (report.total.requests, len(report.skipped)) == (1, 1)


@pytest.mark.parametrize(
    "seed",
    samples(
        "awkward/[01][017]*", "logs/codex/**/*T17-07-[15][257]*", "logs/gemini-cli/tmp/demo/*/*"
    ),
)
def test_damaged_logs_cost_what_their_sessions_do(tmp_path, seed):
    for n in range(ROUNDS):
        (tmp_path / f"{n}.jsonl").write_bytes(damaged(seed.read_bytes(), random.Random(n)))
    listing = retold.ls(tmp_path)
    assert retold.search("e", tmp_path).skipped == retold.usage(tmp_path).skipped == listing.skipped
    for one in listing.sessions:
        assert one.input_tokens == retold.read(one.path).spend().input_tokens
    for one in listing.skipped:
        if "too large" not in one.reason:
            with pytest.raises(retold.Unreadable):
                retold.read(one.path)


def test_a_30_mb_line_reads(tmp_path):
    codex, gemini = Rollout(), Chat()
    codex.tool("exec_command", "x" * 30_000_000 + " the end", cmd="cat big")
    gemini.tool("read_file", {}, {"output": "x" * 30_000_000 + " the end"})
    for log in (codex, gemini):
        assert len(retold.search("the end", log.save(tmp_path)).matches) == 1


def test_with_no_path_each_agents_folder_is_used(tmp_path, home, monkeypatch):
    def fill(claude_home, codex_home, gemini_home):
        claude(claude_home / "projects/app")
        claude(claude_home / "backups", "not-a-session")
        Rollout().save(codex_home)
        Chat().save(gemini_home / ".gemini")

    assert "No sessions" in cli("ls").stderr
    fill(home / ".claude", home / ".codex", home)
    fill(tmp_path / "a", tmp_path / "b", tmp_path / "c")
    claude(home / "retold/recordings", "own")
    assert [str(home.resolve()) in s.path for s in retold.ls().sessions] == [True] * 4
    for name, folder in {
        "CLAUDE_CONFIG_DIR": "a",
        "CODEX_HOME": "b",
        "GEMINI_CLI_HOME": "c",
    }.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    listing = retold.ls()
    assert sorted(str(home.resolve()) in s.path for s in listing.sessions) == [False] * 3 + [True]
    assert listing.skipped == []


def test_an_id_or_its_start_stands_for_a_path(tmp_path, home):
    _, usual = claude(home / ".claude/projects/app", "abc-111")
    _, seen = claude(tmp_path, "abc-222", "Elsewhere")
    assert locate("abc") == usual.resolve()
    retold.ls(tmp_path)
    assert "Elsewhere" in cli("show", "abc-2").stdout
    assert "any of 2 sessions" in cli("show", "abc", status=2).stderr
    assert retold.usage("ABC-1").total.requests == 1
    seen.unlink()
    with pytest.raises(RetoldError, match="no session's id starts with it"):
        locate("abc-2")


def test_ls_shows_the_latest_first_with_ids_that_tell_them_apart(tmp_path):
    logs = [Rollout(), Rollout()]
    for day, log in enumerate(logs, 2):
        log.turn(f"=Day {day}", "Fine")
        log.records[-1]["timestamp"] = f"2026-05-0{day}T10:00:00Z"
        log.save(tmp_path)
    rows = [line.split() for line in cli("ls", tmp_path).stdout.splitlines()[1:]]
    assert [row[-1] for row in rows] == ["3", "2"]
    assert [retold.read(locate(row[0])).meta.id for row in rows] == [logs[1].id, logs[0].id]
    assert ",'=Day 3," in cli("ls", tmp_path, "--csv").stdout
