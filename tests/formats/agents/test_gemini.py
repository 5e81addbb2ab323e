import json
import tracemalloc

import pytest
from agents import Chat, check_figures, replies, served, texts
from support import load, samples, write_lines

import retold
from retold.formats import find
from retold.formats.agents.gemini.reader import Edits
from retold.formats.source import Source


@pytest.mark.parametrize("path", samples("logs/gemini-cli/tmp/**/session-*"))
def test_real_logs(path):
    session = retold.read(path)
    expected = check_figures(session, "gemini-cli")
    assert sum(call.status == "error" for call in session.calls()) == expected["tool_errors"]
    assert all(len(call.results) == 1 for call in session.calls())
    assert not session.spend().lower_bound
    assert len(Edits(Source(path)).read_on().live) == expected["live_messages"]
    # What survives the edits is what a reader of the last state alone would count.
    if not session.episode.compactions:
        live = [m.attempt.usage.output_tokens for m in session.convo.messages if m.attempt]
        assert sum(live) == expected["wrong_answers"]["surviving_messages_only"]["output"]


@pytest.mark.parametrize("path", samples("logs/gemini-cli/ground-truth/*.json"))
def test_scripted_run(path):
    truth = load(path)
    session = retold.read(path.parent.parent / truth["files"][0])
    logged = [reply for reply in served(truth) if reply["text"] or reply["tool_calls"]]
    assert list(replies([session])) == logged
    assert [run.status for run in session.runs] == ["completed"] * 3 + ["failed"]
    assert [m.origin for m in session.convo.messages] == [
        *("harness", "summary", "harness", "person"),
        *("model", "tool", "model", "tool", "model"),
    ]
    assert session.transcript().final_response == "Done after compaction."
    assert session.meta.workspace.endswith("/demo")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_document_reads_like_its_lines(tmp_path, indent):
    chat = Chat()
    chat.user("List")
    chat.tool("list_directory", {"dir_path": "."})
    chat.reply("Empty")
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(chat.records[0] | {"messages": chat.records[1:]}, indent=indent))
    assert retold.read(path).history == retold.read(chat.save(tmp_path)).history != []


def test_edits_replace_rewind_and_reorder(tmp_path):
    chat = Chat()
    one, draft = chat.user("One"), chat.reply("Draft")
    chat.add(draft | {"content": "Second draft"})
    two = chat.user("Two")
    chat.tool("run_shell_command", {"command": "ls"})
    chat.add({"$rewindTo": two["id"]})
    three, last = chat.user("Three"), chat.reply("3")
    chat.add({"$patch": {"updates": [{"id": draft["id"], "content": [{"text": "1"}]}]}})
    chat.add({"$patch": {"orderIds": [m["id"] for m in (three, last, one, draft)]}})
    chat.add({"$set": {"summary": "Counting"}})
    session = retold.read(chat.save(tmp_path))
    assert [m.text for m in session.convo.messages] == ["Three", "3", "One", "1"]
    assert [run.status for run in session.runs] == ["completed", "failed", "completed"]
    assert (session.spend().input_tokens, session.spend().output_tokens) == (300, 30)
    assert (session.title, session.problems, session.convo.taint.private) == ("Counting", [], True)


@pytest.mark.parametrize("summary", ["<state_snapshot>So far</state_snapshot>", "So far"])
@pytest.mark.parametrize("edit", ["$set", "$patch"])
def test_compression_adds_no_prompts_calls_or_requests(tmp_path, edit, summary):
    chat = Chat()
    old = [chat.user("One"), chat.reply("1"), chat.user("Two"), chat.tool("glob", {})]
    call = old[-1]["toolCalls"][0]
    new = [
        chat.message("user", [{"text": summary}]),
        chat.message("gemini", [{"text": "Got it. Thanks for the additional context!"}]),
        chat.message("user", [{"text": "Two"}]),
        chat.message("gemini", [{"functionCall": {"id": call["id"], "name": "glob", "args": {}}}]),
        chat.message("user", call["result"]),
    ]
    if edit == "$set":
        chat.add({"$set": {"messages": new}})
    else:
        chat.records += [*new, {"$patch": {"removeIds": [m["id"] for m in old]}}]
    chat.reply("2")
    session = retold.read(chat.save(tmp_path))
    origins = ["summary", "harness", "person", "model", "tool", "model"]
    assert [m.origin for m in session.convo.messages] == origins
    assert [run.prompt.text for run in session.runs] == ["One", "Two"]
    assert (len(session.attempts), session.transcript().tool_calls) == (3, ["glob"])
    assert [m.standing for m in session.history[:3]] == ["compacted", "compacted", "current"]


def test_a_refused_call_did_not_run_and_an_api_error_fails_the_run(tmp_path):
    chat = Chat()
    chat.user("Read")
    refusal = {"error": "[Operation Cancelled] Reason: User denied execution."}
    chat.tool("read_file", {}, refusal, status="cancelled")
    chat.add(chat.message("error", "[API Error: got status 429]"))
    session = retold.read(chat.save(tmp_path))
    assert ([c.status for c in session.calls()], session.convo.taint.private) == (["denied"], False)
    assert (session.runs[0].status, session.runs[0].error_kind) == ("failed", "infra")


def test_subagents_are_read_with_their_parent(tmp_path):
    parent, child, grandchild = Chat(), Chat(kind="subagent"), Chat(kind="subagent")
    parent.user("Go")
    call = parent.tool("invoke_agent", {}, agentId=child.id)["toolCalls"][0]["id"]
    child.reply("Helping")
    grandchild.reply("Helped")
    path, own = parent.save(tmp_path), child.save(tmp_path, parent)
    grandchild.save(tmp_path, child)
    session = retold.read(path)
    assert [span.meta.id for span in session.tree()] == [parent.id, child.id, grandchild.id]
    assert (session.subagents[0].meta.parent.call, session.spend().input_tokens) == (call, 300)
    assert (find([tmp_path]), retold.read(own).meta.parent.session) == ([path], parent.id)


def test_a_bad_record_costs_only_itself(tmp_path):
    chat = Chat()
    chat.user("One")
    chat.add(chat.message("gemini", "Lost", tokens="many"))
    chat.add({"$teleport": 1})
    chat.reply("1")
    session = retold.read(chat.save(tmp_path))
    assert [(p.kind, p.line, p.lost) for p in session.problems] == [
        ("damaged", 3, True),
        ("unknown", 4, False),
    ]
    assert texts(session.history) == ["One", "1"]


def test_superseded_snapshots_are_not_held(tmp_path):
    chat = Chat()
    messages = [chat.user("Read"), chat.tool("read_file", {}, {"output": "x" * 500_000})]
    path = chat.save(tmp_path)
    with path.open("a") as file:
        for record in [{"$set": {"messages": messages}}, messages[1]] * 60:
            file.write(json.dumps(record) + "\n")
    retold.read(path)
    tracemalloc.start()
    session, peak = retold.read(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 8
    assert (len(session.history), session.spend().input_tokens) == (3, 100)


def test_a_patch_may_be_one_update_and_an_order_may_name_only_the_last(tmp_path):
    chat = Chat()
    a, b, c = chat.user("a"), chat.reply("b"), chat.user("c")
    chat.add({"$patch": {"id": a["id"], "content": "A"}})
    chat.add({"$patch": {"orderIds": [b["id"], c["id"]]}})
    assert texts(retold.read(chat.save(tmp_path)).convo.messages) == ["A", "b", "c"]


def test_text_beside_repeated_results_is_kept_once(tmp_path):
    chat = Chat()
    chat.user("a")
    result = chat.tool("read_file", {})["toolCalls"][0]["result"]
    result.append({"text": "the file"})
    chat.add(chat.message("user", [*result, {"text": "be brief"}]))
    session = retold.read(chat.save(tmp_path))
    assert (texts(session.history), len(session.runs)) == (["a", "be brief"], 1)


def test_a_header_needs_no_project(tmp_path):
    said = [{"id": "1", "type": "user", "content": "a"}]
    start = {"sessionId": "s", "startTime": "2026-05-01T10:00:00Z"}
    for records in ([{"sessionId": "s", "messages": said}], [start, *said]):
        session = retold.read(write_lines(tmp_path / "log", records))
        assert (session.format, texts(session.history)) == ("gemini-cli", ["a"])
