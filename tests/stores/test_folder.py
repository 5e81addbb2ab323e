"""What only files can get wrong, and what is no store at all."""

import asyncio
import os
import sys

import pytest
from support import cli

import retold
from retold.stores import BadName

URL = "postgresql://ada:hunter2@127.0.0.1:1/logs"


def say(store, name):
    with retold.record(name, store=store) as rec:
        rec.user("Hi")


def test_a_name_in_a_folder_is_the_log_at_its_path(tmp_path):
    say(tmp_path, "a.b")
    with retold.record(tmp_path / "a.b.jsonl") as rec:
        rec.user("Again")
    session = retold.read("a.b", store=tmp_path)
    assert (session.path, session.events) == (tmp_path / "a.b.jsonl", rec.session.events)


def test_the_latest_written_is_listed_first_and_nothing_but_logs(tmp_path):
    store = retold.open_store(tmp_path)
    for name, written in (("a", 2), ("b", 3), ("c", 1)):
        say(store, name)
        os.utime(tmp_path / f"{name}.jsonl", (written, written))
    (tmp_path / "notes.txt").touch()
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "a.jsonl")
    assert list(store.list()) == ["b", "a", "c"]
    with pytest.raises(BadName, match="a link"):
        store.log("link")


def test_deleting_leaves_no_lock_or_draft(tmp_path):
    store = retold.open_store(tmp_path)
    say(store, "a")
    (tmp_path / ".a.jsonl.new").write_text("what a crash left")
    store.log("a").delete()
    store.log("never-written").delete()
    retold.open_store(tmp_path / "never-made").log("a").delete()
    assert list(tmp_path.iterdir()) == []


def test_another_programs_file_is_not_deleted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"role":"user","content":"hi"}\n')
    with pytest.raises(retold.Unreadable, match="not a retold log, so it is not deleted"):
        retold.open_store(tmp_path).log("a").delete()
    assert list(tmp_path.iterdir()) == [tmp_path / "a.jsonl"]


@pytest.mark.parametrize("url", [URL, "s3://bucket/run.jsonl"])
@pytest.mark.parametrize(
    "use",
    [
        retold.open_store,
        retold.record,
        retold.read,
        retold.asgi,
        retold.playback,
        lambda url: retold.record("a", store=url),
        lambda url: asyncio.run(anext(retold.follow(url))),
    ],
)
def test_a_url_is_refused_and_not_repeated(use, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(retold.RetoldError) as refused:
        use(url)
    scheme = url.partition(":")[0]
    assert str(refused.value) == f"{scheme}://...: retold has no store at such a URL. Name a path."
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [
        ["record", "-o", URL, "--", sys.executable, "-c", "open('ran', 'w')"],
        ["record", "-o", f"{URL}.jsonl", "--", sys.executable, "-c", "open('ran', 'w')"],
        ["export", "a.jsonl", "--to", "retold", "-o", URL],
        ["score", "a.jsonl", "-c", "succeeded()", "-o", URL],
        ["show", URL],
        ["ls", URL],
        ["serve", URL],
    ],
)
def test_a_command_refuses_a_url(command, tmp_path):
    say(tmp_path, "a")
    before = list(tmp_path.iterdir())
    said = cli(*command, status=2, cwd=tmp_path).stderr
    assert ("no store at such a URL" in said, "hunter2" in said) == (True, False)
    assert list(tmp_path.iterdir()) == before
