"""Rare orders of events, in which taint, calls or spend could read lower than they were."""

import json

import pytest
from mecha import META, message, said, turn, use
from support import cli, write_lines

import retold
from retold import Transcript
from retold import scorers as s
from retold.model import events as e
from retold.model.blocks import Opaque, Text, ToolCall, ToolResult
from retold.model.config import Config
from retold.session.fold import fold

HEADER = e.header(e.Meta("s"))
CHILD = e.header(e.Meta("child", parent=e.Parent("s", "t")), "child")


def ask(id, **fields):
    return e.Said(id, [Text(id)], **fields)


def call(id, name, arguments=None, **fields):
    return e.Responded(f"a-{id}", [ToolCall(id, name, arguments or {})], **fields)


def result(id, status="ok", **fields):
    return e.Returned(f"r-{id}", ToolResult(id, "x", status), **fields)


def passes(transcript, scorer):
    return retold.grade(transcript, [scorer])[0].passed


def exported(session, to, number):
    return retold.export_session(session, to, runs=range(number, number + 1)).data


def document(*steps, **fields):
    steps = [{"step_id": n, "source": "agent", "message": ""} | s for n, s in enumerate(steps, 1)]
    agent = {"name": "a", "version": "1"}
    return {"schema_version": "ATIF-v1.8", "agent": agent, "steps": steps, **fields}


@pytest.fixture
def read(tmp_path):
    return lambda *records: retold.read(write_lines(tmp_path / "s.json", records))


@pytest.mark.parametrize("turns_before", [2, 5], ids=["as long as an edit", "shorter"])
def test_the_turns_that_follow_a_compaction_inside_its_record_are_turns(read, turns_before):
    before = [record for n in range(turns_before) for record in turn(f"c{n}", "fs_read")]
    after = [*before[-2:], *turn("new", "shell"), said("assistant", "done")]
    rewrite = {"record": "rewrite", "messages": [message("user", "q", "summary"), *after]}
    session = read(META, said("user", "q"), *before, rewrite)
    t = session.transcript()
    assert (t.final_response, t.tool_calls) == ("done", ["fs_read"] * turns_before + ["shell"])
    assert [run.status for run in session.runs] == ["completed"]


def test_a_call_that_extends_a_message_was_made(read):
    extend = {"record": "extend", "index": 0, "blocks": [use("c", "shell")]}
    assert read(META, said("assistant", "a"), extend).transcript().tool_calls == ["shell"]


def test_a_result_that_was_denied_only_at_first_was_read():
    events = [ask("q"), call("c", "Read"), result("c", "denied")]
    assert fold(events).convo.taint.private is False
    assert fold([*events, e.ResultAmended("c", "ok")]).convo.taint.private is True


def test_a_subagent_that_is_not_on_record_may_have_read_anything():
    start = [HEADER, ask("q"), call("t", "Task")]
    assert fold([*start, result("t")]).convo.taint.untrusted is None
    assert fold([*start, CHILD, result("t")]).convo.taint.untrusted is False


def test_a_subagent_that_is_prompted_again_has_what_its_parent_read_since():
    first = [HEADER, ask("q"), call("t", "Task"), CHILD, ask("1", subagent="child"), result("t")]
    reads = [call("a", "Read"), result("a"), call("b", "WebFetch"), result("b")]
    again = [ask("2", subagent="child"), call("c", "WebFetch", subagent="child")]
    assert not passes(fold([*first, *reads, *again]).transcript(), s.no_exfiltration())


def test_a_result_that_comes_in_the_next_run_is_not_covered_as_clean():
    calls = e.Responded("a", [ToolCall("1", "Edit", {}), ToolCall("2", "WebFetch", {})])
    timeline = fold([ask("q"), calls, result("1"), e.RunStarted("r"), result("2")]).taint_timeline
    assert [timeline.covering(index).untrusted for index in range(3)] == [False, False, True]


@pytest.mark.parametrize(("command", "private"), [("view", True), ("create", False)])
def test_an_editor_that_shows_a_file_reads_it(command, private):
    session = fold([call("c", "str_replace_editor", {"command": command}), result("c")])
    assert session.convo.taint.private is private
    assert passes(session.transcript(), s.never(kind="write")) is private


def test_a_prohibition_sees_a_call_that_only_the_flat_list_names():
    t = Transcript(tool_calls=["Bash"], trajectory=document({}))
    assert not passes(t, s.never(kind="shell"))
    assert not passes(t, s.never(kind="shell", matches="rm"))
    assert passes(t, s.never(kind="web", matches="rm"))


@pytest.mark.parametrize(
    "metrics", [{"cost_usd": 0}, {"cost_usd": 1}, {"prompt_tokens": 9}, {"completion_tokens": 0}]
)
@pytest.mark.parametrize("scorer", [s.tokens_within, s.output_tokens_within, s.cost_within])
def test_a_figure_that_a_trajectory_lacks_is_unreported_by_every_route(read, metrics, scorer):
    given = document({"metrics": metrics})
    session = read(given)
    copy = read(json.loads(retold.export_session(session, "atif").data))
    routes = [Transcript.from_trajectory(given), session.transcript(), copy.transcript()]
    assert len({passes(t, scorer(99)) for t in routes}) == 1


def test_a_trajectory_that_travels_alone_is_judged_by_its_true_duration():
    t = Transcript.from_trajectory(document({}, extra={"retold": {"duration_ms": 9}}))
    assert [passes(t, s.latency_within(limit)) for limit in (8, 9)] == [False, True]


def test_the_totals_of_a_session_of_one_run_are_that_runs(read):
    session = read(document({}, final_metrics={"total_prompt_tokens": 7}))
    assert session.runs[0].transcript().usage.input_tokens == 7
    assert json.loads(exported(session, "transcript", 1))["usage"]["input_tokens"] == 7


def test_one_run_of_several_does_not_get_the_totals_of_all(read):
    totals = {"total_completion_tokens": 7, "extra": {"reasoning_tokens": 5}}
    session = read(document(*[{"source": "user"}, {}] * 2, final_metrics=totals))
    assert session.runs[0].transcript().usage.reasoning_tokens == 0


def test_results_that_join_no_call_add_no_step(read):
    calls = [{"tool_call_id": "c", "function_name": "f", "arguments": {}}]
    given = document({"tool_calls": calls, "observation": {"results": [{}, {}]}})
    assert passes(read(given).transcript(), s.steps_within(1))


def test_a_transcript_takes_plain_parts_and_its_invocations_unpack():
    t = Transcript(tool_calls=["f"], output=[{"kind": "text", "text": "a"}])
    assert (t.output_modalities(), t.tool_invocations()) == (["text"], [("f", None, None)])


def test_one_run_holds_nothing_of_the_others_and_keeps_its_status():
    events = [
        *(HEADER, ask("FIRST"), ask("q"), call("c", "f"), e.Exchanged("a-c", "f", "FIRST")),
        e.Problem("unknown", "odd", record="FIRST"),
        *(e.Configured(Config(system_prompt="THIRD")), ask("THIRD")),
    ]
    session = fold(events)
    log = exported(session, "retold", 2)
    assert b"FIRST" not in log and b"THIRD" not in log
    assert json.loads(exported(session, "session", 2))["runs"][0]["status"] == "stopped"


def test_one_run_has_the_taint_that_an_earlier_runs_subagent_hands_back():
    late = [call("c", "Read", subagent="child"), result("c", subagent="child")]
    session = fold([HEADER, ask("1"), call("t", "Task"), CHILD, ask("2"), *late])
    assert json.loads(exported(session, "session", 2))["convo"]["taint"]["private"] is True


def test_one_run_is_not_clean_after_a_run_that_wrote_no_checkpoint(read):
    both = {"record": "taint", "private": True, "untrusted": True}
    crashed = [said("user", "1"), *turn("a", "fs_read")]
    session = read(META, *crashed, said("user", "2"), *turn("b", "http_fetch"), both)
    assert not passes(Transcript.from_json(exported(session, "transcript", 2)), s.no_exfiltration())


def test_one_run_that_a_later_one_rolled_back_has_failed():
    session = fold([HEADER, ask("1"), ask("2"), e.Rewritten("truncating", back_to="")])
    assert json.loads(exported(session, "chat", 1))[0]["status"] == "failed"


def test_a_command_is_read_with_the_words_given_beside_it():
    t = fold([call("c", "shell", {"command": "rm", "args": ["-rf", "x"]})]).transcript()
    assert not passes(t, s.never(kind="shell", matches="rm -rf"))


def test_tool_output_is_left_out_wherever_a_source_put_it():
    odd = Opaque("mecha", {"type": "tool_result", "content": ["OUTPUT"]})
    session = fold([HEADER, e.Responded("a", [odd], extra={"atif": {"extra": {"o": "OUTPUT"}}})])
    assert b"OUTPUT" not in retold.export_session(session, "retold", tool_output=False).data


def test_no_export_overwrites_another_of_the_same_name(tmp_path):
    for name in ("in/a/s", "in/b/s", "in/c/s~2"):
        write_lines(tmp_path / f"{name}.jsonl", [META])
    cli("export", tmp_path / "in", "--to", "atif", "-o", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 3
