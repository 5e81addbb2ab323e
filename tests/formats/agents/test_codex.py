import json

import pytest
from agents import Rollout, check_figures, replies, served, texts
from support import load, samples, write_lines

import retold
from retold.formats import find
from retold.formats.agents.codex import layout


@pytest.mark.parametrize("path", samples("logs/codex/sessions/**/*.jsonl"))
def test_real_logs(path):
    session = retold.read(path)
    expected = check_figures(session, "codex")
    assert session.episode.compactions == expected["compactions"]
    assert sum(not call.results for call in session.calls()) == expected["calls_without_result"]
    assert session.spend().reported == expected["usage_recorded"]
    assert (session.meta.parent and session.meta.parent.session) == expected["forked_from"]
    assert not [run for run in session.runs if run.prompt.text.startswith(("<", "# AGENTS"))]


@pytest.mark.parametrize("path", samples("logs/codex/ground-truth/*.json"))
def test_scripted_runs(path):
    truth = load(path)
    sessions = [retold.read(path.parent.parent / file) for file in truth["files"]]
    found, expected = list(replies(sessions)), list(served(truth))
    if truth["cli_version"] == "0.29.0":
        expected = [reply | {"model": None, "usage": None} for reply in expected]
    assert sorted(map(json.dumps, found)) == sorted(map(json.dumps, expected))
    failing = [call for call in sessions[0].calls() if "missing.txt" in str(call.block.input)]
    assert [call.status for call in failing] == ["error"]


@pytest.mark.parametrize("path", samples("logs/codex/sessions/2027/01/02/*17-07-10-*"))
def test_a_real_parent_has_its_subagent_its_failure_and_not_its_fork(path):
    session = retold.read(path)
    (child,) = session.subagents
    assert (child.meta.parent.call, child.transcript().final_response) == (
        "call_12_0",
        "Child done.",
    )
    assert (session.runs[4].status, session.runs[4].error_kind) == ("failed", "subject")
    assert session.runs[5].end.stop_cause == "interrupted"
    assert [call.status for call in session.runs[5].calls()] == ["error"]
    assert session.config_covering(len(session.convo.messages) - 1).model == "gpt-5.4-mini"
    assert session.configs[0].system_prompt.startswith("You are")


@pytest.mark.parametrize("path", samples("awkward/*codex*"))
def test_awkward_files(path):
    expected = load(path.with_name("expected.json"))[path.name]
    session = retold.read(path)
    t = session.transcript()
    assert (session.format, session.problems) == (expected["format"], [])
    assert (t.final_response, t.tool_calls) == (expected["final_response"], expected["tool_names"])
    assert t.usage.input_tokens == expected["input_tokens"]
    assert t.usage.output_tokens == expected["output_tokens"]
    both = retold.usage(*path.parent.glob("08*")).total
    facts = {
        "user_prompts": texts(m for m in session.history if m.origin == "person"),
        "assistant_texts": len(texts(m for m in session.history if m.origin == "model")),
        "session_id": session.meta.id,
        "compactions": session.episode.compactions,
        "total_with_08a": {"input_tokens": both.input_tokens, "output_tokens": both.output_tokens},
    }
    for name, value in expected.get("also", {}).items():
        assert facts[name] == value, name


@pytest.mark.parametrize("form", ["item", "event", "item event", "event item"])
def test_a_message_counts_once_however_it_is_written(tmp_path, form):
    log = Rollout()
    for role, text in [("user", "Again"), ("assistant", "Yes")] * 2:
        for way in form.split():
            if way == "item":
                log.message(role, text)
            else:
                log.event("user_message" if role == "user" else "agent_message", message=text)
        if role == "assistant":
            log.count()
    session = retold.read(log.save(tmp_path))
    assert texts(session.history) == ["Again", "Yes"] * 2
    assert [run.spend().input_tokens for run in session.runs] == [100, 100]
    assert not session.spend().lower_bound


def test_a_typed_prompt_may_look_injected(tmp_path):
    log = Rollout()
    log.message("user", "<goal_context>injected</goal_context>")
    log.turn("<my_task>typed</my_task>", "Done")
    assert [run.prompt.text for run in retold.read(log.save(tmp_path)).runs] == [
        "<my_task>typed</my_task>"
    ]


def test_steering_starts_no_run(tmp_path):
    log = Rollout()
    log.prompt("Build")
    log.tool("exec_command", cmd="make")
    log.message("user", "Quietly")
    log.answer("Built")
    assert len(retold.read(log.save(tmp_path)).runs) == 1


def test_a_rollback_withdraws_turns_but_not_their_spend(tmp_path):
    log = Rollout()
    log.turn("One", "1")
    log.prompt("Two")
    log.tool("exec_command", cmd="ls")
    log.answer("2")
    log.turn("Three", "3")
    log.event("thread_rolled_back", num_turns=2)
    log.turn("Four", "4")
    session = retold.read(log.save(tmp_path))
    assert [m.text for m in session.convo.messages] == ["One", "1", "Four", "4"]
    assert [run.status for run in session.runs] == ["completed", "failed", "failed", "completed"]
    assert (session.spend().input_tokens, session.transcript().tool_calls) == (500, [])
    assert (session.convo.taint.private, session.convo.taint.inferred) == (True, True)


def test_compaction_replaces_the_convo_and_adds_no_prompt(tmp_path):
    log = Rollout()
    log.turn("One", "1")
    log.event("task_started")
    log.message("assistant", "The gist")
    log.count(700)
    kept = [{"type": "message", "role": "user", "content": t} for t in ("One", "So far:\nThe gist")]
    log.add("compacted", message="So far:\nThe gist", replacement_history=kept)
    log.event("task_complete")
    session = retold.read(log.save(tmp_path))
    convo = [(m.origin, m.text) for m in session.convo.messages]
    assert convo == [("person", "One"), ("summary", "So far:\nThe gist")]
    assert (session.transcript().final_response, session.spend().input_tokens) == ("1", 800)
    assert len(session.runs) == 1


@pytest.mark.parametrize("record_first", [True, False])
def test_a_usage_record_and_its_count_are_one_response(tmp_path, record_first):
    log = Rollout()
    log.prompt("Go")
    log.message("assistant", "Gone")
    usage = {"input_tokens": 100, "output_tokens": 10}
    log.add("token_usage_record", response_id="r1", usage=usage)
    log.count()
    if not record_first:
        log.records[-2:] = log.records[:-3:-1]
    (attempt,) = retold.read(log.save(tmp_path)).attempts
    assert (attempt.response_id, attempt.usage.input_tokens) == ("r1", 100)


@pytest.mark.parametrize(
    ("output", "status"),
    [
        ("Chunk ID: 1\nWall time: 1 seconds\nProcess exited with code 2\nOutput:\n", "error"),
        ("Wall time: 1\nProcess exited with code 0\nOutput:\nProcess exited with code 1", "ok"),
        ("Exit code: 127\nWall time: 0 seconds\nOutput:\n", "error"),
        ('{"output":"no","metadata":{"exit_code":1,"duration_seconds":0.1}}', "error"),
        ('{"output":"yes","metadata":{"exit_code":0,"duration_seconds":0.1}}', "ok"),
        ("exec command rejected by user", "denied"),
    ],
)
def test_a_result_says_how_it_went_in_its_text(tmp_path, output, status):
    log = Rollout()
    log.prompt("Go")
    log.tool("exec_command", output, cmd="x")
    assert [call.status for call in retold.read(log.save(tmp_path)).calls()] == [status]


def test_a_late_event_fails_a_call_and_a_search_taints(tmp_path):
    log = Rollout()
    log.prompt("Go")
    log.event("patch_apply_end", call_id=log.tool("apply_patch"), success=False)
    log.item("web_search_call", status="completed", action={"type": "search", "query": "tides"})
    log.answer("Found")
    session = retold.read(log.save(tmp_path))
    calls = [(call.profile.kind, call.status) for call in session.calls()]
    assert calls == [("write", "error"), ("web", "ok")]
    assert session.convo.taint.untrusted is True


def test_a_fork_by_copy_pays_only_for_its_own_turns(tmp_path):
    parent = Rollout()
    parent.turn("One", "1")
    fork = Rollout(50, forked_from_id=parent.id)
    fork.records, fork.total = fork.records + parent.records, parent.total.copy()
    fork.turn("Two", "2")
    session = retold.read(fork.save(tmp_path))
    assert [m.standing for m in session.history] == ["inherited"] * 2 + ["current"] * 2
    assert (session.spend().input_tokens, session.meta.parent.fork) == (100, True)


def test_a_fork_by_reference_takes_its_history_from_its_parents_file(tmp_path):
    parent = Rollout()
    parent.prompt("One")
    parent.tool("exec_command", cmd="cat notes")
    parent.answer("1")
    base = {"thread_id": parent.id, "end_ordinal_exclusive": len(parent.records)}
    fork = Rollout(10**9, forked_from_id=parent.id, history_base=base)
    fork.total = parent.total.copy()
    fork.records.append(parent.records[-2])
    fork.turn("Other", "2")
    parent.turn("Later", "3")
    alone = retold.read(path := fork.save(tmp_path, "2026/05/12"))
    assert (alone.convo.taint.private, len(alone.problems)) == (None, 1)
    parent.save(tmp_path)
    session = retold.read(path)
    assert texts(session.convo.messages) == ["One", "1", "Other", "2"]
    assert (session.convo.taint.private, session.problems) == (True, [])
    assert session.spend() == alone.spend()
    assert session.spend().input_tokens == 100


def test_subagents_are_found_across_days_without_opening_other_files(tmp_path, monkeypatch):
    parent = Rollout()
    parent.prompt("Go")
    child = parent.spawn(ms=86_400_000)
    child.prompt("Help")
    grandchild = child.spawn()
    grandchild.turn("Help more", "Helped")
    path = parent.save(tmp_path)
    own = {path, child.save(tmp_path, "2026/05/02"), grandchild.save(tmp_path, "2026/05/02")}
    others = [Rollout().save(tmp_path) for _ in range(5)]
    opened, opening_in = set(), layout.opening_in
    monkeypatch.setattr(layout, "opening_in", lambda file: opened.add(file) or opening_in(file))
    session = retold.read(path)
    assert [span.meta.id for span in session.tree()] == [parent.id, child.id, grandchild.id]
    assert (session.spend().input_tokens, opened) == (300, own)
    assert set(find([tmp_path])) == {path, *others}


def test_a_missing_subagent_makes_spend_a_lower_bound(tmp_path):
    log = Rollout()
    log.prompt("Go")
    child = log.spawn()
    session = retold.read(log.save(tmp_path))
    assert child.id in session.problems[0].message
    assert session.spend().lower_bound


def test_a_subagent_whose_id_the_parent_never_logs_is_found(tmp_path):
    parent = Rollout()
    parent.prompt("Go")
    child = parent.spawn()
    parent.records[-1]["payload"]["output"] = '{"task_name": "/root/help"}'
    child.turn("Help", "Helped")
    child.save(tmp_path)
    assert [s.meta.id for s in retold.read(parent.save(tmp_path)).subagents] == [child.id]
    assert len(find([tmp_path])) == 1


def test_damage_and_unknown_records_cost_only_their_lines(tmp_path):
    log = Rollout()
    log.add("weather", sky="clear")
    log.item("hologram_call")
    log.turn("One", "1")
    path = write_lines(tmp_path / "log.jsonl", log.records)
    lines = path.read_bytes().splitlines(keepends=True)
    lines[5] = b'{"timestamp":"2026' + lines[5]
    path.write_bytes(b"".join(lines))
    session = retold.read(path)
    assert [(p.kind, p.line) for p in session.problems] == [
        ("unknown", 2),
        ("unknown", 3),
        ("damaged", 6),
    ]
    assert texts(session.history) == ["One", "1"]


def test_a_legacy_header_needs_only_its_id_and_time(tmp_path):
    header = {"id": "old", "timestamp": "2025-08-01T10:00:00Z"}
    prompt = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    session = retold.read(write_lines(tmp_path / "log", [header, prompt]))
    assert (session.format, session.meta.id, texts(session.history)) == ("codex", "old", ["a"])


def test_a_long_prompt_that_opens_like_a_tag_is_a_prompt(tmp_path):
    rollout = Rollout()
    rollout.turn("<" + "a_" * 100_000, "b")
    assert retold.read(rollout.save(tmp_path)).history[0].origin == "person"
