"""Another program's database is read as of one moment, and is never changed."""

import os
import sqlite3
from contextlib import closing

import pytest

import retold
from retold.formats import Source

COUNT = "SELECT count(*) AS notes FROM notes"


@pytest.fixture
def path(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "odd #name.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
    return path


def write(db):
    with db:
        db.execute("INSERT INTO notes VALUES ('a')")


def test_one_reading_does_not_see_what_its_owner_writes_meanwhile(path):
    source = Source(path)
    with closing(sqlite3.connect(path)) as owner:
        write(owner)
        seen = source.consistently(lambda: [source.query(COUNT), write(owner), source.query(COUNT)])
        assert seen == [[{"notes": 1}], None, [{"notes": 1}]]
        assert source.consistently(lambda: source.query(COUNT)) == [{"notes": 2}]


def test_a_closed_database_whose_owner_comes_and_goes_is_read_again(path):
    source, counts = Source(path), []
    os.utime(path, (0, 0))

    def reading():
        counts.append(source.query(COUNT)[0]["notes"])
        if len(counts) == 1:
            with closing(sqlite3.connect(path)) as owner:
                write(owner)
        return counts[-1]

    assert (source.consistently(reading), counts) == (1, [0, 1])


def test_a_format_cannot_write(path):
    source = Source(path)
    with pytest.raises(retold.Unreadable, match="readonly"):
        source.consistently(lambda: source.query("DROP TABLE notes"))


def test_an_unknown_or_damaged_database_is_refused(path):
    with pytest.raises(retold.Unreadable, match="a database in no known format"):
        retold.read(path)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(retold.Unreadable, match="the database cannot be read"):
        retold.read(path)


def test_no_id_leads_out_of_its_file(path):
    names = [Source(path, id).session_path.relative_to(path).parts for id in ("..", "a/b")]
    assert names == [("%2E.",), ("a%2Fb",)]
