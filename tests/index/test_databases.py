"""A format from another package, whose sessions are rows of a database."""

import json
import re
import sqlite3
from contextlib import closing

import httpx2
import pytest
from browser import running
from support import RETOLD, cli

PLUG_IN = """
import os
from pathlib import Path

from retold.formats import Format
from retold.model.blocks import Text
from retold.model.events import Meta, Responded, Said, header
from retold.model.usage import Usage
from retold.model.value import moment


def note(what):
    with open(os.environ["JOTTER_READS"], "a") as reads:
        print(what, file=reads)


def sessions(source):
    note("list")
    rows = source.query("SELECT chat, count(*) AS turns FROM jottings GROUP BY chat")
    return {row["chat"]: row["turns"] for row in rows}


def events(source):
    note(source.session)
    yield header(Meta(source.session, agent="jotter", created_at=moment("2026-05-01")))
    for row in source.query("SELECT rowid, * FROM jottings WHERE chat = ?", source.session):
        yield Said(f"q{row['rowid']}", [Text(row["prompt"])])
        yield Responded(f"a{row['rowid']}", [Text("Noted")], usage=Usage(row["tokens"], 1))


FORMAT = Format(
    "jotter",
    events,
    claims_tables=lambda tables: "jottings" in tables,
    sessions=sessions,
    folders=lambda: [Path.home() / "jotter.db"],
    names=("jotter.db",),
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    (info := tmp_path / "site/jotter-1.dist-info").mkdir(parents=True)
    (info.parent / "jotter.py").write_text(PLUG_IN)
    (info / "entry_points.txt").write_text("[retold.formats]\njotter = jotter:FORMAT\n")
    monkeypatch.setenv("PYTHONPATH", str(info.parent))
    return lambda version: (info / "METADATA").write_text(f"Name: jotter\nVersion: {version}\n")


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The sessions that were read, and each listing of them, since it was last asked."""
    monkeypatch.setenv("JOTTER_READS", str(file := tmp_path / "reads"))

    def taken():
        names = sorted(file.read_text().split())
        file.write_text("")
        return names

    return taken


@pytest.fixture
def database(home, install, reads):
    install("1.0")
    change(
        path := home / "jotter.db",
        "CREATE TABLE jottings (chat, prompt, tokens);"
        "INSERT INTO jottings VALUES ('ab-1', 'Feed the otter', 10), ('cd-2', 'Dry it', 200)",
    )
    return path


def change(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def answer(*args):
    return json.loads(cli(*args, "--json").stdout)


def test_its_sessions_are_listed_searched_found_by_id_and_shown(database):
    listed = {one["id"]: one for one in answer("ls")["sessions"]}
    assert {id: one["input_tokens"] for id, one in listed.items()} == {"ab-1": 10, "cd-2": 200}
    assert [match["session"] for match in answer("search", "OTTER")["matches"]] == ["ab-1"]
    for name in ("cd", listed["cd-2"]["path"]):
        assert "Dry it" in cli("show", name).stdout
    assert answer("usage", database / "ab-1")["total"]["input_tokens"] == 10
    assert [one["session"] for one in answer("doctor", database)["sessions"]] == ["ab-1", "cd-2"]
    assert "holds 2 sessions" in cli("show", database, status=2).stderr
    assert "holds no session ef" in cli("ls", database / "ef", status=2).stderr


def test_the_viewer_lists_and_shows_them(database):
    with running([*RETOLD, "serve", database, "--port", "{port}", "--token", "t"]) as server:
        page = httpx2.get(f"{server.url}/?token=t").text
        links = re.findall(r'href="(/sessions/[^"]+)"', page)
        shown = [httpx2.get(server.url + link).text for link in links]
    assert sorted(("Feed the otter" in one, "Dry it" in one) for one in shown) == [
        (False, True),
        (True, False),
    ]


def test_only_a_changed_session_or_a_new_version_is_read_again(database, install, reads):
    def tokens():
        return answer("usage")["total"]["input_tokens"], reads()

    assert (tokens(), tokens()) == ((210, ["ab-1", "cd-2", "list"]), (210, []))
    change(database, "INSERT INTO jottings VALUES ('ab-1', 'Again', 3000)")
    assert tokens() == (3210, ["ab-1", "list"])
    change(database, "DELETE FROM jottings WHERE chat = 'cd-2'")
    assert tokens() == (3010, ["list"])
    install("1.1")
    assert tokens() == (3010, ["ab-1", "list"])


def test_its_sessions_are_archived_as_logs_that_outlive_it_and_count_once(database, home):
    def archived():
        return [file["outcome"] for file in answer("archive")["files"]]

    assert archived() == ["new", "new"]
    change(database, "INSERT INTO jottings VALUES ('ab-1', 'Again', 3000)")
    assert archived() == ["updated", "unchanged"]
    before = answer("usage")
    assert (before["total"]["input_tokens"], before["counted"]["sessions"]) == (3210, 2)
    database.unlink()
    assert answer("usage")["total"] == before["total"]
    assert "Feed the otter" in cli("show", "ab-1").stdout
    kept = sorted(path.name for path in (home / "retold/archive").rglob("*") if path.is_file())
    assert kept == ["ab-1.jsonl.zst", "cd-2.jsonl.zst"]
