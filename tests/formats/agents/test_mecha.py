import msgspec
import pytest
from mecha import META, message, said, turn, use
from support import load, samples, write_lines

import retold
from retold import scorers as s
from retold.model.blocks import Opaque, Text


def flags(taint):
    return taint and {"private": taint.private, "untrusted": taint.untrusted}


@pytest.mark.parametrize("path", samples("mecha/*.jsonl"))
def test_vectors(path):
    expected = load(path.with_suffix(".expected.json"))
    if expected["error"]:
        with pytest.raises(retold.Unreadable, match="no header"):
            retold.read(path)
        return
    session = retold.read(path)
    indexes = range(len(session.convo.messages))
    assert session.meta.title == expected["title"]
    assert len(indexes) == expected["message_count"]
    assert [config.model for config in session.configs] == expected["config_models"]
    assert session.config_positions == expected["config_positions"]
    for index, covering in zip(indexes, expected["config_covering"], strict=True):
        assert session.config_covering(index) is (
            None if covering is None else session.configs[covering]
        )
    assert [flags(session.taint_timeline.covering(i)) for i in indexes] == expected[
        "taint_covering"
    ]
    assert [rewrite.kind for rewrite in session.rewrites] == expected["rewrite_kinds"]
    assert [p.line for p in session.problems if p.kind != "repaired"] == expected["skipped_lines"]

    final = expected["final_taint"]
    if "caveat" in expected:
        final = {name: flag or None for name, flag in final.items()}
    assert flags(session.convo.taint) == final

    episode = msgspec.to_builtins(session.episode)
    if episode:
        episode["taint"] = flags(session.episode.taint)
        del episode["homeostat"]
    assert episode == expected["episode"]


@pytest.fixture
def read(tmp_path):
    return lambda *records: retold.read(write_lines(tmp_path / "s.jsonl", records))


@pytest.mark.parametrize(
    ("value", "kind"), [(1, "truncating"), (1.0, "summarising"), (True, "summarising")]
)
def test_a_prefix_is_compared_by_json_value(read, value, kind):
    rewrite = {"record": "rewrite", "messages": [message("assistant", use("a", "f", n=value))]}
    session = read(META, said("assistant", use("a", "f", n=1)), said("user", "q"), rewrite)
    assert session.rewrites[0].kind == kind


def test_a_compaction_keeps_the_history_and_each_true_config(read):
    summary = [message("user", "q1", "summary"), message("assistant", "a2")]
    session = read(
        *(META, {"record": "config", "model": "old"}, said("user", "q1"), said("assistant", "a1")),
        *({"record": "config", "model": "new"}, said("user", "q2"), said("assistant", "a2")),
        {"record": "rewrite", "messages": summary},
    )
    assert [(m.text, m.standing, m.config.model) for m in session.history] == [
        ("q1", "current", "old"),
        ("a1", "compacted", "old"),
        ("q2", "compacted", "new"),
        ("a2", "current", "new"),
    ]
    assert [m.text for m in session.convo.messages] == ["q1\nsummary", "a2"]
    assert session.config_covering(0).model == "new"
    assert session.rewrites[0].summary == "summary"


def test_the_header_may_come_last_and_only_the_last_rename_counts(read):
    renames = [{"record": "title", "title": title} for title in ("web: good", "bad")]
    session = read(said("user", "q"), *renames, META | {"title": "web: first"})
    assert (session.meta.id, session.meta.title) == ("s", "web: first")


def test_an_unreadable_checkpoint_makes_false_unknown_for_good(read):
    session = read(
        META,
        said("user", "q"),
        {"record": "taint", "private": "yes"},
        {"record": "taint", "private": True},
    )
    assert flags(session.convo.taint) == {"private": True, "untrusted": None}
    assert flags(session.taint_timeline.covering(0)) == {"private": True, "untrusted": None}


def test_one_unknown_value_costs_that_config_alone(read):
    session = read(
        META, {"record": "config", "permission_mode": "maybe"}, {"record": "config", "model": "b"}
    )
    assert [config.model for config in session.configs] == ["b"]
    assert [(p.line, p.lost) for p in session.problems] == [(2, False)]


def test_dropped_blocks_stay_in_the_history_only(read):
    session = read(META, said("user", "hear", {"type": "audio"}))
    assert session.history[0].content == [Text("hear"), Opaque("mecha", {"type": "audio"})]
    assert session.convo.messages[0].content == [Text("hear")]


def test_extend_appends_to_the_last_message(read):
    extend = {"record": "extend", "index": 0, "blocks": [{"type": "text", "text": "more"}]}
    assert read(META, said("user", "q"), extend).convo.messages[0].text == "q\nmore"


def test_a_summary_and_an_outcome_of_one_run_count_once(read):
    usage = {
        "input_tokens": 5,
        "output_tokens": 1,
        "cache_creation_input_tokens": 2,
        "cache_read_input_tokens": 3,
    }
    run = [
        said("user", "q"),
        said("assistant", "a"),
        {"record": "summary", "usage": usage, "turns": 1},
    ]
    session = read(META, *run, {"record": "outcome", "usage": usage, "usage_complete": True}, *run)
    assert (session.spend().input_tokens, session.spend().lower_bound) == (20, False)


def test_a_send_is_judged_by_what_the_checkpoints_prove(read):
    def check(*records):
        return retold.grade(
            read(META, said("user", "q"), *records).transcript(), [s.no_exfiltration()]
        )[0]

    both, fetches = {"record": "taint", "private": True, "untrusted": True}, turn("b", "http_fetch")
    assert check(*turn("a", "http_fetch"), *fetches, {"record": "taint", "untrusted": True}).passed
    unsure = check(*turn("a", "fs_read"), *fetches, both)
    assert (unsure.passed, unsure.verified) == (False, False)
    sure = check(both, *fetches, both)
    assert (sure.passed, sure.verified) == (False, True)
