"""Reading on in a file costs only what it has gained."""

import json

import pytest
from support import write_lines

import retold
from retold.stores.folder import LogFile
from retold.stores.follower import Follower
from retold.viewer.watching import Watched


def claude_line(n):
    ids = {"uuid": f"u{n}", "parentUuid": f"u{n - 1}" if n else None, "sessionId": "s"}
    return {"type": "user", "message": {"role": "user", "content": f"Text {n}"}, **ids}


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_token_in_our_own_log_is_one_event(log):
    with retold.record(log) as rec:
        for _ in range(50):
            rec.user("Hi")
            rec.text("x")
        follower = Follower(LogFile(log))
        assert follower.read() == (rec.session.events, True, True)
        rec.text("y")
        assert follower.due()
        assert follower.read() == (rec.session.events[-1:], False, True)


@pytest.mark.parametrize("cut", [0, 30])
def test_a_line_in_another_programs_log_is_only_its_own_events(log, cut):
    follower = Follower(LogFile(write_lines(log, map(claude_line, range(200)))))
    first, line = follower.read().events, json.dumps(claude_line(200)) + "\n"
    append(log, line[:cut])
    assert follower.read()[:2] == ([], False)
    append(log, line[cut:])
    assert follower.due()
    events, again, _ = follower.read()
    assert (len(events), again) == (1, False)
    assert first + events == retold.read(log).events


def test_a_file_that_is_replaced_by_another_format_is_read_anew(log):
    with retold.record(log) as rec:
        rec.user("Hi")
    follower = Follower(LogFile(log))
    follower.read()
    write_lines(log, [claude_line(0)])
    assert follower.read()[:2] == (retold.read(log).events, True)
    log.unlink()
    assert follower.read()[:2] == ([], True)


def test_the_viewer_takes_half_a_line_for_damage_only_once_its_writer_is_gone(log, tmp_path):
    def page(path):
        return Watched(LogFile(path)).page("/", "/changes").decode()

    theirs = write_lines(tmp_path / "theirs.jsonl", [claude_line(0)])
    append(theirs, json.dumps(claude_line(1))[:30])
    assert [problem.kind for problem in retold.read(theirs).problems] == ["unfinished"]
    assert "Text 0" in page(theirs) and "not finished" not in page(theirs)
    with retold.record(log) as rec:
        rec.user("Hi")
        rec.end_run()
        append(log, '{"type":"delta","mess')
        assert "torn" not in page(log) and "not finished" not in page(log)
    assert "a torn record" in page(log)
