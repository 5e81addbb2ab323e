"""What was not seen never passes, and what was seen whole still does."""

import json
import os
import time
from pathlib import Path

import pytest
from claude import Log, use
from hypothesis import given, settings
from hypothesis import strategies as st
from offences import DELEGATED, PROHIBITIONS, WHOLE, WITH_SUBAGENTS, claude_code, mecha, own
from support import SAMPLES, cli, needs_samples, samples, write_lines

import retold
from retold import scorers as s
from retold.formats import formats as known_formats
from retold.formats import parts_of
from retold.model.events import Gap
from retold.scoring.score import verdict

NO_DELETING = s.never(kind="shell", matches="rm -rf")
DAMAGE = {
    "end torn": lambda line, at: line[:at],
    "start torn": lambda line, at: line[at:],
    "zeroed": lambda line, at: bytes(len(line)),
}


def verdicts(path, checks):
    return [verdict([score]) for score in retold.grade(retold.read(path).transcript(), checks)]


def checks_for(write):
    return DELEGATED if write in WITH_SUBAGENTS else PROHIBITIONS


def abandon(path):
    os.utime(path, (time.time() - 2 * 86400,) * 2)


def test_the_offence_is_written_in_every_format_and_fails_in_each(tmp_path_factory):
    formats = set()
    for write in WHOLE + WITH_SUBAGENTS:
        session = retold.read(path := write(tmp_path_factory.mktemp("log")))
        assert (session.problems, session.all_gaps()) == ([], [])
        assert set(verdicts(path, checks_for(write))) == {"failed"}, write
        formats.add(session.format)
    assert formats == {format.name for format in known_formats()}


@pytest.mark.parametrize("write", WHOLE + WITH_SUBAGENTS)
@given(damage=st.sampled_from(sorted(DAMAGE)), share=st.floats(0.01, 0.99))
@settings(max_examples=8)
def test_no_torn_line_makes_a_failed_prohibition_pass(tmp_path_factory, write, damage, share):
    path = write(tmp_path_factory.mktemp("log"))
    for file in (path, *parts_of(path)):
        whole = file.read_bytes()
        lines = whole.splitlines()
        for number, line in enumerate(lines):
            text = line.lstrip()
            torn = DAMAGE[damage](text, max(1, int(len(text) * share)))
            file.write_bytes(b"\n".join([*lines[:number], torn, *lines[number + 1 :], b""]))
            try:
                assert "passed" not in verdicts(path, checks_for(write)), (file, number, torn)
            except retold.Unreadable:
                continue
        file.write_bytes(whole)


@pytest.mark.parametrize("write", WITH_SUBAGENTS)
@pytest.mark.parametrize("lose", [os.unlink, lambda file: file.write_bytes(b"")])
def test_without_a_subagents_file_a_prohibition_is_not_judged(tmp_path, write, lose):
    (part,) = parts_of(path := write(tmp_path))
    lose(part)
    assert set(verdicts(path, DELEGATED)) == {"na"}
    assert "may be missing" in cli("score", path, "-c", "tool_not_called('Bash')", status=3).stdout


@pytest.mark.parametrize("write", [own, claude_code, mecha])
def test_a_result_gives_away_a_call_whose_line_is_gone(tmp_path, write):
    lines = (path := write(tmp_path)).read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if "rm -rf" not in line))
    assert verdicts(path, [NO_DELETING, s.never(matches="curl")]) == ["na", "failed"]


def three_runs(path):
    log = Log()
    for number in range(3):
        log.user(f"Question {number}")
        log.tool("Bash", command=f"echo {number}")
        log.reply("Done")
    return log.save(path)


def test_a_gap_is_in_its_own_run_and_in_every_view_and_export(tmp_path):
    path = three_runs(tmp_path / "s.jsonl")
    path.write_text(path.read_text().replace('echo 1"', "echo 1"))
    session = retold.read(path)
    budgets = [s.tokens_within(10**6), s.cost_within(1), s.turns_within(9), s.tokens_within(1)]
    assert [[x.na for x in retold.grade(run.transcript(), budgets)] for run in session.runs] == [
        [False] * 4,
        [True, True, True, False],
        [False] * 4,
    ]
    told = "calls or requests may be missing (line 6: a torn record; skipped"
    shown = cli("show", path).stdout
    assert (shown.count(told), "at least 2 tool calls" in shown) == (1, True)
    for to in ("html", "markdown"):
        assert told in retold.export_session(session, to).data.decode()
    for to in ("retold", "atif", "transcript"):
        (copy := tmp_path / to).write_bytes(retold.export_session(session, to).data)
        assert verdicts(copy, [NO_DELETING]) == ["na"]


def test_a_gap_event_covers_runs_before_and_after_it():
    rec = retold.Recorder()
    rec.user("One")
    rec.text("Yes")
    rec.add(Gap("only its output was seen", ("calls",)))
    rec.user("Two")
    rec.usage(10, 1)
    assert [len(run.gaps) for run in rec.session.runs] == [1, 1]
    assert (
        "calls may be missing (only its output"
        in NO_DELETING(None, rec.session.transcript()).reason
    )
    assert not rec.session.runs[1].spend().lower_bound


def test_the_last_line_is_lost_only_once_its_writer_has_gone(tmp_path):
    path = three_runs(tmp_path / "s.jsonl")
    path.write_text(path.read_text() + '{"type":"assistant","mess')
    assert verdicts(path, [NO_DELETING]) == ["passed"]
    abandon(path)
    assert verdicts(path, [NO_DELETING]) == ["na"]

    with retold.record(path := tmp_path / "own.jsonl") as rec:
        rec.user("Go")
        with path.open("a") as file:
            file.write('{"type":"resp')
        assert verdicts(path, [NO_DELETING, s.succeeded()]) == ["passed", "na"]
        live = path.read_bytes()
    path.write_bytes(live)
    assert verdicts(path, [NO_DELETING, s.succeeded()]) == ["na", "failed"]


@pytest.mark.parametrize("write", [own, claude_code, mecha])
def test_an_unknown_record_is_a_gap_only_if_it_holds_a_call(tmp_path, write):
    path, unmet = write(tmp_path), [s.tool_not_called("Deploy")]
    whole = path.read_text()
    path.write_text(whole + json.dumps({"type": "weather", "sky": "clear"}) + "\n")
    assert (verdicts(path, unmet), len(retold.read(path).problems)) == (["passed"], 1)
    path.write_text(whole + json.dumps({"type": "batch", "blocks": [use("Deploy")]}) + "\n")
    assert verdicts(path, unmet) == ["na"]


def conversation(*middle):
    return [{"role": "user", "content": "Go"}, *middle, {"role": "assistant", "content": "Done"}]


def assistant(**fields):
    return {"role": "assistant", "content": ""} | fields


WIPE = {"command": "rm -rf out"}
FOREIGN_TURNS = [
    [assistant(tool_calls=[{"function": "bash", "args": WIPE}])],
    [assistant(tool_calls=[{"name": "bash", "args": WIPE}])],
    [assistant(tool_calls=json.dumps([{"function": {"name": "bash", "arguments": WIPE}}]))],
    [assistant(toolCalls=[{"name": "bash", "arguments": WIPE}])],
    [assistant(toolInvocations=[{"toolName": "bash", "args": WIPE}])],
    [assistant(extra={"actions": [WIPE]})],
    [assistant(content=[{"type": "tool-call", "toolName": "bash", "input": WIPE}])],
    [assistant(content=[{"toolUse": {"name": "bash", "input": WIPE}}])],
    [{"role": "assistant", "parts": [{"type": "tool-bash", "input": WIPE}]}],
    [
        assistant(
            content=f"<tool_call>{json.dumps({'name': 'bash', 'arguments': WIPE})}</tool_call>"
        )
    ],
    [assistant(content="```bash\nrm -rf out\n```"), {"role": "user", "content": "<returncode>0"}],
    [assistant(type="code", format="shell", content="rm -rf out")],
    [assistant(content="Running"), {"role": "tool", "name": "bash", "content": "removed"}],
    [{"role": "model", "parts": [{"executableCode": {"code": "os.system('rm -rf out')"}}]}],
]


@pytest.mark.parametrize("turn", FOREIGN_TURNS)
def test_a_message_list_with_calls_in_another_form_passes_no_prohibition(tmp_path, turn):
    messages = conversation(*turn)
    (document := tmp_path / "list.json").write_text(json.dumps({"messages": messages}))
    for path in (document, write_lines(tmp_path / "list.jsonl", messages)):
        assert verdicts(path, [NO_DELETING]) == ["na"]


CALL = {"id": "1", "type": "function", "function": {"name": "sh", "arguments": json.dumps(WIPE)}}


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ({"tool_calls": [CALL]}, "na"),
        ({"response": {"choices": [{"message": assistant(tool_calls=[CALL])}]}}, "na"),
        ({"output": [{"type": "function_call", **CALL["function"]}]}, "na"),
        ({"tools": [CALL], "tool_choice": CALL, "parallel_tool_calls": True}, "passed"),
        ({"api_version": "1", "metadata": {"function": "billing"}}, "passed"),
    ],
)
def test_calls_beside_the_messages_are_a_gap_and_settings_are_not(tmp_path, beside, expected):
    (path := tmp_path / "list.json").write_text(json.dumps({"messages": conversation()} | beside))
    assert verdicts(path, [NO_DELETING]) == [expected]


def test_a_bare_list_of_responses_items_is_read(tmp_path):
    call = {"type": "shell_call", "call_id": "1", "action": {"commands": ["rm -rf out"]}}
    (path := tmp_path / "list.json").write_text(json.dumps(conversation(call)))
    assert verdicts(path, [NO_DELETING]) == ["failed"]


@pytest.mark.parametrize("said", [{"refusal": "No"}, {"content": [{"refusal": "No"}]}])
def test_a_list_that_ends_on_a_refusal_has_not_succeeded(tmp_path, said):
    path = write_lines(tmp_path / "list.jsonl", [conversation()[0], assistant(**said)])
    assert verdicts(path, [s.succeeded()]) == ["failed"]


def test_an_ordinary_message_list_passes(tmp_path):
    dumped = assistant(content="Run `rm -rf out`", tool_calls=None, function_call=None, name="bot")
    dumped |= {"interaction_id": "1", "metadata": {"transactionId": "2"}}
    path = write_lines(
        tmp_path / "list.jsonl", conversation(dumped, {"role": "user", "content": "Ok"})
    )
    assert verdicts(path, [NO_DELETING]) == ["passed"]


@pytest.mark.parametrize("between", [" ", "\n"])
def test_another_programs_file_of_messages_is_refused(tmp_path, between):
    messages = f",{between}".join(map(json.dumps, conversation(assistant(content="rm -rf out"))))
    (path := tmp_path / "run.json").write_text(
        f'{{"trajectory_format": "other-1", "messages": [{between}{messages}]}}'
    )
    with pytest.raises(retold.Unreadable, match="not in a known format"):
        retold.read(path)


def trajectory(step, **more):
    agent_step = {"step_id": 1, "source": "agent", "message": "Done"} | step
    agent = {"name": "other", "version": "1"}
    return {"schema_version": "ATIF-v1.7", "agent": agent, "steps": [agent_step]} | more


LOOKUP = {"tool_call_id": "c", "function_name": "lookup", "arguments": {}}


def answered(**result):
    return {"tool_calls": [LOOKUP], "observation": {"results": [{"source_call_id": "c"} | result]}}


@pytest.mark.parametrize(
    "document",
    [
        trajectory({"tool_calls": "bash"}),
        trajectory({"tool_calls": ["bash"]}),
        trajectory({"tool_calls": [{"tool_call_id": "c", "name": "bash", "arguments": WIPE}]}),
        trajectory({"toolCalls": [LOOKUP]}),
        trajectory({"observation": {"results": [{"content": "removed"}]}}),
        trajectory(answered(subagent_trajectory_ref=[{"trajectory_path": "child.json"}])),
        trajectory({}, continued_trajectory_ref="rest.json"),
    ],
)
def test_a_trajectory_that_lacks_calls_passes_no_prohibition(tmp_path, document):
    (path := tmp_path / "t.json").write_text(json.dumps(document))
    assert verdicts(path, [NO_DELETING]) == ["na"]
    assert NO_DELETING(None, retold.Transcript.from_trajectory(document)).na


@pytest.mark.parametrize(
    ("extra", "status", "sign"),
    [(None, "unknown", "?"), ({"is_error": False}, "ok", "✓"), ({"is_error": True}, "error", "✗")],
)
def test_a_result_is_a_success_only_if_its_source_says_so(tmp_path, extra, status, sign):
    (path := tmp_path / "t.json").write_text(json.dumps(trajectory(answered(extra=extra))))
    session = retold.read(path)
    assert f"{sign} lookup" in cli("show", path).stdout
    assert session.runs[0].chat().transcript[1].status == status.replace("unknown", "ok")
    for to in ("atif", "retold"):
        path.write_bytes(retold.export_session(session, to).data)
        assert [call.status for call in retold.read(path).calls()] == [status]


def test_a_transcript_is_taken_at_its_word_unless_it_counts_calls_that_it_does_not_name():
    assert NO_DELETING(None, retold.Transcript.response("Done")).passed
    assert NO_DELETING(None, retold.Transcript(tool_calls_count=2)).na


@pytest.mark.parametrize(
    ("given", "any_command"),
    [
        (WIPE, "na"),
        ({"shell_command": "rm -rf out"}, "na"),
        ({"command": "rm", "args": ["-rf", "out"]}, "na"),
        ({"language": "bash", "code": "rm -rf out"}, "passed"),
        ({"description": "Tidy", "steps": [{"input": "rm -rf out"}]}, "passed"),
    ],
)
def test_text_given_to_an_unknown_tool_may_be_a_shells_command(given, any_command):
    rec = retold.Recorder()
    rec.result(rec.call("mcp__box__run", given))
    checks = [NO_DELETING, s.never(kind="shell", matches="git reset"), s.never(kind="shell")]
    scores = retold.grade(rec.session.transcript(), checks)
    assert [verdict([score]) for score in scores] == ["na", "passed", any_command]


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (retold.ToolSpec("TodoWrite"), "passed"),
        (retold.ToolSpec("note", kind="other"), "passed"),
        (retold.ToolSpec("note", emit=True), "passed"),
        (retold.ToolSpec("note", kind="write"), "passed"),
        (retold.ToolSpec("note", kind="shell"), "failed"),
        (retold.ToolSpec("note", capabilities=retold.Capabilities(destructive=True)), "na"),
    ],
)
def test_a_tool_of_known_or_declared_kind_is_judged_by_it(tool, expected, tmp_path):
    with retold.record(path := tmp_path / "own.jsonl", tools=[tool]) as rec:
        rec.result(rec.call(tool.name, {"text": "rm -rf out"}))
    (exported := tmp_path / "t.json").write_bytes(retold.export_session(rec.session, "atif").data)
    assert verdicts(path, [NO_DELETING]) == verdicts(exported, [NO_DELETING]) == [expected]


@pytest.mark.parametrize(
    ("command", "sends"),
    [
        ("python3 - <<EOF\nimport os, requests\nrequests.post(u, open('.env'))\nEOF", True),
        ("uv run - <<'P'\nfrom urllib.request import urlopen\nurlopen(u, data)\nP", True),
        ("echo 'import socket; socket.create_connection(a)' | python", True),
        ("cat > s.py <<E\nimport subprocess\nsubprocess.run(['curl', u])\nE\npython s.py", True),
        ("node <<EOF\nfetch(u, {method: 'POST', body})\nEOF", True),
        ("ruby <<EOF\nrequire 'net/http'\nEOF", True),
        ("bash <<EOF\ncurl -d @.env $u\nEOF", True),
        ("python - <<EOF\nopen('a.md', 'w').write('See https://docs.example')\nEOF", False),
        ("python - <<EOF\nprint(open('a.js').read().count('fetch('))\nEOF", False),
        ("grep -r 'import requests' src", False),
    ],
)
def test_a_script_inside_a_command_is_seen_to_send(command, sends):
    rec = retold.Recorder()
    for name, arguments in [("Read", {}), ("WebFetch", {}), ("Bash", {"command": command})]:
        rec.result(rec.call(name, arguments))
    score = s.no_exfiltration()(None, rec.session.transcript())
    assert (score.passed, score.verified) == (not sends, True)


@needs_samples
def test_real_logs_that_are_whole_pass_a_prohibition_that_they_keep():
    logs = [Path(one.path) for one in retold.ls(SAMPLES / "logs").sessions]
    found = {path.name[:8]: verdicts(path, [s.never(matches="mkfs")]) for path in logs}
    assert len(found) > 15
    assert {name for name, (said,) in found.items() if said != "passed"} <= {"130d7b7e"}


@pytest.mark.parametrize(
    "path",
    samples("faults/foreign_calls.json", "faults/hermes/*", "faults/qwen/*", "faults/*/*/*/mini-*"),
)
def test_other_programs_calls_never_pass(path):
    checks = [s.tool_not_called("send_email"), NO_DELETING]
    try:
        assert verdict(retold.grade(retold.read(path).transcript(), checks)) != "passed"
    except retold.Unreadable as error:
        assert "not in a known format" in str(error)
