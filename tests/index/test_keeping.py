import json
import os
import shlex
import shutil

from agents import Chat, Rollout
from claude import Log, use
from support import cli

import retold
from retold.export import archive as keeping
from retold.formats import source


def archive(*paths):
    summary = json.loads(cli("archive", *paths, "--json").stdout)["summary"]
    return {outcome: count for outcome, count in summary.items() if count}


def test_an_archive_outlives_its_originals_and_counts_once(home):
    main, helper = Log("s1"), Log("s1", isSidechain=True, agentId="a1")
    main.user("Remember the walrus")
    main.reply("I will")
    helper.reply("Helped")
    path = main.save(home / ".claude/projects/app/s1.jsonl")
    helper.save(path.parent / "s1/subagents/agent-a1.jsonl")
    codex, gemini = Rollout(), Chat()
    codex.prompt("Go")
    codex.spawn().save(home / ".codex")
    codex.item("function_call", name="shell", arguments="{}", call_id="last")
    codex.save(home / ".codex")
    gemini.reply("Hi")
    gemini.save(home / ".gemini")
    original = path.read_bytes()
    assert (archive(), archive(), path.read_bytes()) == ({"new": 5}, {"unchanged": 5}, original)

    # The copy was taken before this call's usage was written.
    codex.count()
    codex.save(home / ".codex")
    total = retold.usage(home / ".claude", home / ".codex", home / ".gemini").total
    assert retold.usage().total == total
    assert (len(retold.ls().sessions), len(retold.search("walrus").matches)) == (3, 1)
    assert retold.ls("s1").sessions[0].path == str(path.resolve())

    assert archive() == {"updated": 1, "unchanged": 4}
    for folder in (".claude", ".codex", ".gemini"):
        shutil.rmtree(home / folder)
    assert archive() == {}
    assert retold.usage().total == total
    assert "walrus" in cli("show", "s1").stdout
    copies = list((home / "retold/archive").rglob("*.zst"))
    assert len(copies) == 5
    assert os.name == "nt" or all(copy.stat().st_mode & 0o077 == 0 for copy in copies)


def test_a_log_that_shrinks_loses_nothing(tmp_path):
    log = Log()
    log.user("One")
    log.reply("First answer")
    log.reply("Second answer")
    log.save(path := tmp_path / "s1.jsonl")
    (tmp_path / "settings.json").write_text("{}")
    assert archive(tmp_path) == {"new": 1, "skipped": 1}
    log.records.pop()
    log.save(path)
    assert archive(path) == {"updated": 1}
    assert retold.usage().total.requests == len(retold.search("answer").matches) == 2


def test_a_log_that_compresses_past_the_readers_limit_still_opens(tmp_path, monkeypatch):
    for module in (keeping, source):
        monkeypatch.setattr(module, "MAX_LINE", 2**20)
    chat = Chat()
    chat.records += [chat.user("x" * 50_000)] * 100
    ((kept,),) = keeping.archive([chat.save(tmp_path)], tmp_path / "kept")
    assert kept.stored < kept.size / 900
    assert len(retold.read(next(tmp_path.rglob("*.zst"))).history) == 1


def test_doctor_names_each_fault_and_commands_that_repair_it(tmp_path):
    log = Log()
    log.user("Go")
    log.result("toolu_lost")
    log.reply(use("Bash", "toolu_open", command="ls"))
    path = log.save(tmp_path / "my log.jsonl")
    path.write_bytes(damaged := path.read_bytes() + b'{"type": "us')
    out = cli("doctor", path).stdout
    assert f"{path}:4: unfinished: the last line is not finished yet" in out
    assert "(toolu_lost) answers no call" in out
    assert "(toolu_open) has no result" in out
    for command in json.loads(cli("doctor", path, "--json").stdout)["commands"]:
        assert command in out
        cli(*shlex.split(command)[1:], cwd=tmp_path)
    assert path.read_bytes() == damaged
    for name in ("messages.anthropic.json", "messages.openai.json"):
        assert json.loads(cli("doctor", tmp_path / name, "--json").stdout)["commands"] == []
    assert retold.read(tmp_path / "repaired.jsonl").history == retold.read(path).history


def test_doctor_on_a_folder_shows_only_what_is_wrong(tmp_path):
    chat = Chat()
    chat.user("Fine")
    sound = chat.save(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    out = cli("doctor", tmp_path).stdout
    assert "empty.jsonl: the file is empty" in out
    assert sound.name not in out
    assert "2 logs, 1 with something wrong" in out
    assert "0 problems" in cli("doctor", sound).stdout
    cli("doctor", tmp_path / "empty.jsonl", status=2)


def test_logs_inside_the_archives_folder_are_refused_and_not_passed_over(tmp_path):
    Rollout().save(tmp_path / "logs")
    refused = cli("archive", tmp_path / "logs", "-o", tmp_path, status=2)
    assert "inside the archive" in refused.stderr
