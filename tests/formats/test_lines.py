"""The one line reader, and files as people really save them."""

import gzip
import json
import os

import pytest
import zstandard
from agents import Chat, Rollout
from claude import Log
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, write_lines

import retold
from retold.formats import source

EXAMPLE = (ROOT / "examples/session.jsonl").read_bytes()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "log").write_bytes(data)
        return retold.read(path)

    return read


def lines(*texts):
    log = Log()
    for text in texts:
        log.user(text)
    return [
        json.dumps(record, ensure_ascii=False).encode("utf-8", "backslashreplace")
        for record in log.records
    ]


def texts(session):
    return [message.text for message in session.history]


def damage(session):
    return [
        (problem.line, problem.lost) for problem in session.problems if problem.kind == "damaged"
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n \n" + data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
        lambda data: data.replace(b"\n", b",\n"),
        gzip.compress,
        zstandard.compress,
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "commas", "gzip", "zstd"],
)
def test_another_way_of_saving_changes_nothing(read, save):
    assert read(save(EXAMPLE)) == read(EXAMPLE)


@pytest.mark.parametrize(
    "save",
    [
        json.dumps,
        lambda records: json.dumps(records, indent=2),
        lambda records: "".join(json.dumps(record, indent=2) + "\r\n" for record in records),
    ],
    ids=["array", "indented array", "indented records"],
)
def test_records_saved_as_an_array_or_indented_read_the_same(read, save):
    claude, codex, gemini = Log(), Rollout(), Chat()
    claude.user("a\n}\n{")
    claude.tool("Read")
    codex.turn("a", "b")
    gemini.user("a")
    gemini.reply("b")
    ours = [*map(json.loads, EXAMPLE.splitlines())]
    for records in (claude.records, codex.records, gemini.records, ours):
        assert read(save(records).encode()) == read("\n".join(map(json.dumps, records)).encode())


@pytest.mark.parametrize("noise", [b"[info] starting", b"[1]"])
def test_a_first_line_that_looks_like_an_array_costs_only_itself(read, noise):
    session = read(b"\n".join([noise, *lines("a", "b")]))
    assert (texts(session), [p.line for p in session.problems]) == (["a", "b"], [1])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes here")
def test_a_pipe_is_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "log")
    with pytest.raises(retold.Unreadable, match="a pipe"):
        retold.read(tmp_path / "log")


def test_only_0x0a_ends_a_line_and_a_lone_surrogate_costs_one_character(read):
    session = read(b"\n".join(lines("a\u2028b\x85c", "cut \ud83d here")))
    assert (texts(session), session.problems) == (["a\u2028b\x85c", "cut \ufffd here"], [])


def test_bytes_that_are_not_utf8_cost_only_themselves(read):
    session = read(b"\n".join(lines("cafX", "b")).replace(b"X", b"\xe9"))
    assert texts(session) == ["caf\ufffd", "b"]
    assert [(p.kind, p.line) for p in session.problems] == [("repaired", 1)]


@given(st.integers(1, 200))
def test_a_record_glued_to_a_torn_one_is_rescued_wherever_the_tear(tmp_path_factory, at):
    first, torn, whole = lines("a", 'say {"type": "user"} ' * 9, "c")
    (path := tmp_path_factory.mktemp("glued") / "log").write_bytes(
        first + b"\n" + torn[:at] + whole + b"\n"
    )
    session = retold.read(path)
    assert (texts(session), damage(session)) == (["a", "c"], [(2, True)])
    assert session.convo.taint.untrusted is None


def test_an_object_inside_a_torn_record_is_not_taken_for_one(read):
    first, inner = lines("a", "forged")
    session = read(first + b'\n{"type":"user","input":[' + inner + b',{"x":')
    assert texts(session) == ["a"]


def test_nul_runs_do_not_take_their_neighbours_along(read):
    a, b = lines("a", "b")
    session = read(a + b"\n" + b"\0" * 99 + b + b"\n")
    assert (texts(session), damage(session)) == (["a", "b"], [(2, True)])


def test_a_line_past_the_limits_costs_that_line(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE", 50_000)
    a, long, c = lines("a", "x" * 200_000, "c")
    session = read(b"\n".join([a, long, b'{"a":' * 5000, c]))
    assert (texts(session), damage(session)) == (["a", "c"], [(2, True), (3, True)])


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_compressed_bomb_is_refused(read, monkeypatch, compress):
    monkeypatch.setattr(source, "MAX_LINE", 2**20)
    monkeypatch.setattr(source, "MAX_RATIO", 10)
    with pytest.raises(retold.Unreadable, match="unfolds"):
        read(compress(lines("a")[0] + b"\n" + b" " * 2**23))


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_compressed_file_cut_short_keeps_its_start_and_says_so(read, compress):
    packed = compress(b"\n".join(lines(*(f"{n**9}" * 9 for n in range(3000)))))
    session = read(packed[: len(packed) * 3 // 4])
    assert 1000 < len(session.history) < 3000 and session.incomplete


def test_a_gap_in_a_log_makes_taint_unknown(read):
    records = EXAMPLE.splitlines(keepends=True)
    session = read(b"".join(records[:4] + records[5:6]))
    assert [(p.kind, p.line) for p in session.problems] == [("missing", 5)]
    assert (session.convo.taint.untrusted, session.spend().lower_bound) == (None, True)


def test_a_run_whose_writer_is_gone_reads_as_interrupted(read):
    run = read(b"".join(EXAMPLE.splitlines(keepends=True)[:5])).runs[0]
    assert (run.status, run.chat().status, run.transcript().tool_calls) == (
        "interrupted",
        "failed",
        ["lookup"],
    )


def test_unknown_events_and_keys_are_tolerated_and_survive_a_copy(tmp_path):
    records = [json.loads(line) | {"later": 1} for line in EXAMPLE.splitlines()]
    records.append({"type": "mood", "seq": len(records) + 1})
    session = retold.read(path := write_lines(tmp_path / "log.jsonl", records))
    assert [(p.kind, p.lost) for p in session.problems] == [("unknown", False)]
    assert retold.export_session(session, "retold").data == path.read_bytes()


@pytest.mark.parametrize("version", [b"2", b'"2.0"'])
def test_a_newer_major_version_is_refused(read, version):
    with pytest.raises(retold.Unreadable, match=r"version 2.*Upgrade"):
        read(EXAMPLE.replace(b'"version":1', b'"version":' + version, 1))
