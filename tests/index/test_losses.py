"""Nothing that was kept is lost in silence, and nothing that was deleted is kept."""

import json
import os
import random
import shutil
import sqlite3

import pytest
import zstandard
from claude import Log, use
from support import cli

import retold


def session_with_subagent(folder):
    main, helper, task = Log("s1"), Log("s1", isSidechain=True, agentId="a1"), use("Task")
    main.user("Count the walruses")
    main.reply(task, stop="tool_use")
    main.result(task["id"], toolUseResult={"agentId": "a1"})
    main.reply("There are nine")
    helper.user("Count")
    helper.reply("Nine on the floe")
    helper.save(folder / "s1/subagents/agent-a1.jsonl")
    return main.save(folder / "s1.jsonl")


def archive(*paths):
    summary = json.loads(cli("archive", *paths, "--json").stdout)["summary"]
    return {outcome: count for outcome, count in summary.items() if count}


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: bytes(len(data))])
def test_a_copy_that_lost_its_end_is_made_again(tmp_path, home, damage):
    path = session_with_subagent(tmp_path / "logs")
    archive(path)
    (copy,) = home.rglob("s1.jsonl.zst")
    status = copy.stat()
    copy.write_bytes(damage(copy.read_bytes()))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert archive(path) == {"updated": 1, "unchanged": 1}
    assert list(home.rglob("s1.jsonl.zst")) == [copy]
    assert retold.read(copy).transcript() == retold.read(path).transcript()


def test_an_edit_that_keeps_size_and_time_is_archived_with_the_session_before_it(tmp_path, home):
    path = session_with_subagent(tmp_path / "logs")
    archive(path)
    status = path.stat()
    path.write_text(path.read_text().replace("are nine", "are none"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert archive(path) == {"updated": 1, "unchanged": 1}
    kept = [retold.read(copy) for copy in home.rglob("s1.jsonl.zst")]
    assert sorted((s.transcript().final_response, len(s.subagents)) for s in kept) == [
        ("There are nine", 1),
        ("There are none", 1),
    ]


def test_the_archive_keeps_long_outputs_and_what_describes_a_subagent(tmp_path, home):
    path = session_with_subagent(tmp_path / "logs")
    files = {"s1/tool-results/long.txt": "tusks", "s1/subagents/agent-a1.meta.json": "{}"}
    for name, text in files.items():
        (file := path.parent / name).parent.mkdir(exist_ok=True)
        file.write_text(text)
    assert (archive(path), archive(path)) == ({"new": 4}, {"unchanged": 4})
    (copy,) = home.rglob("s1.jsonl.zst")
    assert {name: (copy.parent / name).read_text() for name in files} == files
    assert [one.id for one in retold.ls(home).sessions] == ["s1"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_a_copy_and_its_folders_are_on_the_disk_before_it_is_reported(tmp_path, monkeypatch):
    from retold.export import archive as keeping

    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    list(keeping.archive([session_with_subagent(tmp_path / "logs")], tmp_path / "kept"))
    made = [tmp_path, tmp_path / "kept", *(tmp_path / "kept").rglob("*")]
    assert {path.stat().st_ino for path in made} == synced


def test_zstd_that_is_cut_short_is_damage_and_never_a_whole_or_an_empty_log(tmp_path):
    log, rng = Log(), random.Random(1)
    for _ in range(300):
        log.user(rng.randbytes(500).hex())
        log.reply("Yes")
    packed = zstandard.compress(log.save(tmp_path / "s.jsonl").read_bytes())
    (path := tmp_path / "s.jsonl.zst").write_bytes(packed[: len(packed) // 2])
    session = retold.read(path)
    assert 0 < len(session.runs) < 300
    assert "compressed data is damaged" in session.gaps[0].reason
    path.write_bytes(packed[:500])
    with pytest.raises(retold.Unreadable, match="compressed data is damaged"):
        retold.read(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses to delete an open file")
@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_log_that_is_taken_from_its_writer_is_an_error(tmp_path, lose):
    path = tmp_path / "log.jsonl"
    with pytest.raises(retold.RetoldError, match="was deleted"), retold.record(path) as rec:
        rec.user("Go")
        lose(path)
        rec.text("Done")
    assert rec.session.runs[0].prompt.text == "Go"


def indexed(home):
    (index,) = home.rglob("index-*.sqlite")
    texts = [text for (text,) in sqlite3.connect(index).execute("SELECT text FROM texts")]
    return index.read_bytes(), texts


def test_a_deleted_folder_leaves_nothing_in_the_index(tmp_path, home):
    session_with_subagent(tmp_path / "gone")
    assert retold.search("walrus", tmp_path / "gone").matches
    whole, (text,) = indexed(home)
    assert b"walruses" in whole and text in whole
    shutil.rmtree(tmp_path / "gone")
    retold.ls()
    whole, texts = indexed(home)
    assert (texts, b"walruses" in whole, text in whole) == ([], False, False)


def test_text_that_was_taken_out_of_a_log_leaves_the_index(tmp_path, home):
    path = session_with_subagent(tmp_path)
    retold.search("walrus", path)
    path.write_text(path.read_text().replace("There are nine", ""))
    retold.usage(path)
    assert indexed(home)[1] == []
