"""Codex threads that span files: subagents, reviews and reverts. And how their turns go."""

import json
import os

import pytest
from agents import Rollout, deleting, linked_from, said, texts, uuid7
from support import samples, write_lines

import retold
from retold.formats import find, parts_of
from retold.model.blocks import Media


def mail(log, author, recipient, *content, wakes=False):
    log.add("inter_agent_communication_metadata", trigger_turn=wakes)
    log.item("agent_message", author=author, recipient=recipient, content=list(content))


def text(words):
    return {"type": "input_text", "text": words}


def helper_of(parent, source):
    return Rollout(parent.ms + 1000, source={"subagent": source}, parent_thread_id=parent.id)


def delegating(link):
    parent = Rollout()
    parent.item("additional_tools", role="developer", tools=[])
    parent.prompt("One")
    arguments = json.dumps({"task_name": "tidy"})
    parent.item("function_call", name="spawn_agent", arguments=arguments, call_id="c1")
    parent.count()
    child = helper_of(
        parent, {"thread_spawn": {"parent_thread_id": parent.id, "agent_path": "/root/tidy"}}
    )
    if link == "event":
        started = {"id": "c1", "kind": "started", "agent_thread_id": child.id}
        parent.event("item_completed", item={"type": "SubAgentActivity"} | started)
    if link != "no result":
        parent.item("function_call_output", call_id="c1", output='{"task_name":"/root/tidy"}')
        mail(parent, "/root/tidy", "/root", text("Tidied"))
        parent.answer("1")
    parent.turn("Two", "2")
    child.event("task_started")
    heading = text("Message Type: NEW_TASK\nTask name: /root/tidy\nSender: /root\nPayload:\n")
    task = {"type": "encrypted_content", "encrypted_content": "Tidy up"}
    mail(child, "/root", "/root/tidy", heading, task, wakes=True)
    child.tool("exec_command", cmd="rm -rf out")
    child.answer("Tidied")
    return parent, child


@pytest.mark.parametrize("link", ["event", "path", "no result"])
def test_a_subagent_or_its_loss_is_at_its_call(tmp_path, link):
    parent, child = delegating(link)
    path, file = parent.save(tmp_path), child.save(tmp_path)
    session = retold.read(path)
    (subagent,) = session.subagents
    assert (subagent.title, subagent.meta.parent.call, session.problems) == ("Tidy up", "c1", [])
    assert (deleting(session), find([tmp_path])) == (["failed", "passed"], [path])
    assert (("harness", "Tidied") in said(session)) == (link != "no result")
    file.unlink()
    assert deleting(retold.read(path)) == ["na", "passed"]


def test_a_spawn_that_failed_started_nothing(tmp_path):
    log = Rollout()
    log.prompt("Go")
    log.tool("spawn_agent", "collab spawn failed: agent thread limit reached")
    session = retold.read(log.save(tmp_path))
    assert ([call.status for call in session.calls()], session.all_gaps()) == (["error"], [])


def test_work_given_in_a_later_run_is_that_runs(tmp_path):
    parent, child = delegating("event")
    earlier = len(child.records)
    parent.prompt("Three")
    call = parent.tool("followup_task", "{}", target="tidy")
    parent.answer("3")
    child.event("task_started")
    mail(child, "/root", "/root/tidy", text("Once more"), wakes=True)
    child.tool("exec_command", cmd="rm -rf more")
    kept = [{"type": "message", "role": "user", "content": "So far"}]
    child.add("compacted", message="So far", replacement_history=kept)
    child.answer("Again")
    for record in child.records[earlier:]:
        record["timestamp"] = "2026-05-01T10:00:09Z"
    path, file = parent.save(tmp_path), child.save(tmp_path)
    session = retold.read(path)
    (later,) = session.runs[2].subagents
    assert (later.meta.id, later.meta.parent.call, later.title) == (
        f"{child.id}.2",
        call,
        "Once more",
    )
    assert (deleting(session), session.problems) == (["failed", "passed", "failed"], [])
    file.unlink()
    assert deleting(retold.read(path)) == ["na", "passed", "na"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_a_link_out_of_the_sessions_is_not_followed(tmp_path):
    parent, child = delegating("event")
    path, file = parent.save(tmp_path), child.save(tmp_path, "2026/05/02")
    linked_from(tmp_path / "sessions", tmp_path / "disk")
    assert deleting(retold.read(path)) == ["failed", "passed"]
    linked_from(file, tmp_path / "outside.jsonl")
    assert (deleting(retold.read(path)), parts_of(path)) == (["na", "passed"], [])
    assert find([tmp_path / "sessions"]) == [path]


@pytest.mark.parametrize("paginated", [True, False])
def test_a_review_is_a_run_with_a_subagent(tmp_path, paginated):
    parent = Rollout()
    parent.turn("One", "1")
    reviewer = helper_of(parent, "review")
    reviewer.prompt("Look it over")
    reviewer.tool("exec_command", cmd="rm -rf out")
    reviewer.answer("Fine")
    if paginated:
        parent.event(
            "item_completed", item={"type": "EnteredReviewMode", "user_facing_hint": "all"}
        )
        parent.event("task_started")
        asked = {"type": "UserMessage", "content": [text("Look it over")]}
        parent.event("item_completed", thread_id=reviewer.id, item=asked)
        parent.event("item_completed", item={"type": "ExitedReviewMode"})
    else:
        parent.event("entered_review_mode", user_facing_hint="all")
        parent.event("exited_review_mode")
    parent.message("user", "<user_action>Fine</user_action>")
    parent.message("assistant", "Fine")
    parent.event("agent_message", message="Fine")
    parent.event("task_complete")
    path, file = parent.save(tmp_path), reviewer.save(tmp_path)
    session = retold.read(path)
    assert [origin for origin, _ in said(session.runs[1])] == ["person", "harness", "model"]
    assert (session.spend().input_tokens, session.spend().lower_bound) == (300, False)
    assert (deleting(session), find([tmp_path])) == (["passed", "failed"], [path])
    file.unlink()
    assert deleting(retold.read(path)) == ["passed", "na"]


def reverted(root, thread, base, end, day):
    """The file that a revert starts, with one turn, and its rollout id."""
    log = Rollout(day * 86_400_000, id=thread, history_mode="paginated")
    if base:
        log.records[0]["payload"]["history_base"] = {
            "thread_id": base,
            "end_ordinal_exclusive": end,
        }
    log.turn(f"Day {day}", "Yes")
    name = f"2026/05/{day:02}/rollout-2026-05-{day:02}T10-00-00-{thread}_{log.id}.jsonl"
    records = [record | {"ordinal": end + at} for at, record in enumerate(log.records)]
    return write_lines(root / "sessions" / name, records), log.id


def test_a_reverted_thread_is_one_session_whichever_file_is_named(tmp_path):
    log = Rollout(history_mode="paginated")
    log.turn("One", "1")
    end = len(log.records)
    log.prompt("Two")
    log.tool("exec_command", cmd="rm -rf out")
    log.answer("2")
    first = log.save(tmp_path)
    assert [row.runs for row in retold.ls(tmp_path).sessions] == [2]
    second, id = reverted(tmp_path, log.id, log.id, end, 9)
    third, _ = reverted(tmp_path, log.id, id, end + 1, 20)
    names = [{"id": log.id, "thread_name": name} for name in ("Draft", "Mine")]
    write_lines(tmp_path / "session_index.jsonl", names)
    for path in (first, second, third):
        session = retold.read(path)
        assert texts(session.convo.messages) == ["One", "1", "Day 20", "Yes"]
        assert [run.rolled_back for run in session.runs] == [False, True, True, False]
        assert (session.title, session.spend().input_tokens, session.problems) == ("Mine", 500, [])
    assert [(row.title, row.runs) for row in retold.ls(tmp_path).sessions] == [("Mine", 4)]
    assert (find([tmp_path]), retold.usage(tmp_path).total.input_tokens) == ([first], 500)
    second.unlink()
    assert retold.read(first).incomplete
    first.unlink()
    assert deleting(retold.read(third)) == ["na"]


def test_a_revert_of_the_first_turn_has_no_base(tmp_path):
    log = Rollout(history_mode="paginated")
    log.turn("One", "1")
    path = log.save(tmp_path)
    reverted(tmp_path, log.id, None, 0, 2)
    assert texts(retold.read(path).convo.messages) == ["Day 2", "Yes"]


@pytest.mark.parametrize("path", samples("faults/codex-*", "faults/53_*"))
def test_real_threads_are_one_session_each_with_exact_tokens(path):
    tokens = {"codex-revert": 3000, "codex-review": 2000, "codex-subagent": 4000}
    (file,) = find([path])
    session = retold.read(file)
    assert (session.spend().input_tokens, session.problems) == (tokens.get(path.name, 3300), [])
    assert not session.spend().lower_bound


def test_esc_stops_the_run_and_keeps_the_answer_so_far(tmp_path):
    log = Rollout()
    log.prompt("Write")
    log.event("agent_message", message="Owls are")
    log.event("turn_aborted", reason="interrupted")
    (run,) = retold.read(log.save(tmp_path)).runs
    assert (run.status, said(run)[-1]) == ("stopped", ("model", "Owls are"))


def test_a_full_context_is_the_stop_cause(tmp_path):
    log = Rollout()
    log.prompt("Go")
    log.event("task_complete", error={"message": "No room", "info": "context_window_exceeded"})
    (run,) = retold.read(log.save(tmp_path)).runs
    assert (run.status, run.stop_cause) == ("failed", "context_window")


def test_a_status_that_the_log_does_not_give_is_unknown(tmp_path):
    log = Rollout()
    log.prompt("Go")
    log.tool("exec_command", "Wall time: 1 seconds\nProcess running with session ID 4")
    log.event("mcp_tool_call_end", call_id=log.tool("lookup"), result={"Ok": {}})
    log.event("exec_command_end", call_id=log.tool("shell", "Exit code: 2"), status="completed")
    statuses = [call.status for call in retold.read(log.save(tmp_path)).calls()]
    assert statuses == ["unknown", "ok", "error"]


def test_an_unknown_item_or_a_skipped_ordinal_is_a_gap_in_its_run(tmp_path):
    log = Rollout()
    for step in (lambda: log.add("weather"), lambda: log.item("teleport"), lambda: log.event("x")):
        log.prompt("Go")
        step()
        log.answer("Gone")
    numbered = [record | {"ordinal": at} for at, record in enumerate(log.records)]
    log.records = [record for record in numbered if record["payload"] != {"type": "x"}]
    assert deleting(retold.read(log.save(tmp_path))) == ["passed", "na", "na"]


def test_a_tier_holds_for_the_turns_after_it(tmp_path):
    log = Rollout(model_provider="azure")
    log.prompt("One")
    log.event("thread_settings_applied", thread_settings={"service_tier": "priority"})
    log.answer("1")
    log.turn("Two", "2")
    for tier in ("flex", "default"):
        log.event("thread_settings_applied", thread_settings={"service_tier": tier})
        log.turn("More", "More")
    usages = [attempt.usage for attempt in retold.read(log.save(tmp_path)).attempts]
    assert [usage.tier for usage in usages] == [None, "priority", "flex", None]
    assert {usage.host for usage in usages} == {"azure"}


def test_an_editors_context_and_a_shell_escape_are_the_harnesss(tmp_path):
    log, context = Rollout(), "# Context from my IDE setup:\n\n## My request for Codex:\n"
    escape = "<user_shell_command>ls</user_shell_command>"
    marks = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": ["user.shell"]}}
    log.item("message", role="user", content=[text(escape)], **marks)
    log.turn(f"{context}Rename x", "Done")
    session = retold.read(log.save(tmp_path))
    assert said(session)[:3] == [("harness", escape), ("person", "Rename x"), ("harness", context)]
    assert session.title == "Rename x"


@pytest.mark.parametrize("words", [[], [text("Look")]])
@pytest.mark.parametrize("inherited", [False, True])
def test_pictures_that_compactions_keep_are_held_once(tmp_path, words, inherited):
    log, kept = Rollout(subagent_history_start_ordinal=999 if inherited else None), []
    for number in range(6):
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,AAA{number % 3}"}
        kept.append({"type": "message", "role": "user", "content": [*words, picture]})
        log.item(**kept[-1])
        log.answer("Seen")
        summary = {"type": "compaction", "encrypted_content": uuid7()}
        log.add("compacted", message="", replacement_history=[*kept, summary])
    session = retold.read(log.save(tmp_path))
    for messages in (session.history, session.convo.messages):
        pictures = [b.data for m in messages for b in m.content if type(b) is Media]
        assert pictures == ["AAA0", "AAA1", "AAA2"] * 2
