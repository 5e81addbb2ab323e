"""Claude Code's subagents: each is found, rebuilt or missed, and in the run that started it."""

import os
import shutil

import pytest
import zstandard
from agents import deleting, linked_from, said
from claude import Log, progress, use
from support import cli, samples, write_lines

import retold
from retold.formats import find, parts_of
from retold.formats.agents.claude_code.layout import attachments

needs_links = pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")


def worker(agent="a1", prompt="Tidy", command="rm -rf out"):
    child = Log(isSidechain=True, agentId=agent)
    child.user(prompt)
    child.tool("Bash", command=command)
    child.reply("Tidied", input=30)
    return child


def starting(name="Agent", **arguments):
    main = Log()
    main.user("One")
    main.reply(use(name, "task", **arguments))
    return main


def finish(main, folder):
    main.user("Two")
    main.reply("2")
    return main.save(folder / "s1.jsonl")


ENDINGS = {
    "answered": lambda log: log.result("task", toolUseResult={"agentId": "a1"}),
    "background": lambda log: log.result(
        "task", toolUseResult={"agentId": "a1", "status": "async_launched"}
    ),
    "unnamed": lambda log: log.result("task"),
    "failed": lambda log: log.result("task", "API Error: 500", error=True),
    "no result": lambda log: None,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("folder", ["", "s1/subagents"])
def test_a_subagent_or_its_loss_is_in_the_run_of_its_call(tmp_path, ending, folder):
    ENDINGS[ending](main := starting(prompt="Tidy"))
    file = worker().save(tmp_path / folder / "agent-a1.jsonl")
    session = retold.read(path := finish(main, tmp_path))
    assert (deleting(session), session.problems) == (["failed", "passed"], [])
    assert session.runs[0].subagents[0].meta.parent.call == "task"
    file.unlink()
    assert deleting(retold.read(path)) == ["na", "passed"]


@pytest.mark.parametrize("tool", ["Agent", "SendMessage"])
def test_work_given_in_a_later_run_is_that_runs(tmp_path, tool):
    ENDINGS["answered"](main := starting(prompt="Tidy"))
    main.user("More")
    main.reply(use(tool, "again", to="a1"))
    main.result("again", toolUseResult={"agentId": "a1"} if tool == "Agent" else {})
    child, later = worker(command="ls"), {"timestamp": main.records[-2]["timestamp"]}
    child.common |= later
    child.user("Tidy more", origin={"kind": "coordinator"})
    child.tool("Agent", prompt="Wipe")
    child.reply("Wiped")
    nested = worker("a2", "Wipe").save(tmp_path / "s1/subagents/agent-a2.jsonl")
    file = child.save(tmp_path / "s1/subagents/agent-a1.jsonl")
    session = retold.read(path := finish(main, tmp_path))
    assert [[part.meta.id for part in run.tree()][1:] for run in session.runs] == [
        ["a1"],
        ["a1.2", "a2"],
        [],
    ]
    assert (deleting(session), session.problems) == (["passed", "failed", "passed"], [])
    assert session.subagents[1].meta.parent.call == "again"
    assert session.subagents[1].spend().unpriced == ()
    file.unlink()
    nested.unlink()
    assert deleting(retold.read(path)) == ["na", "na", "passed"]


def test_notes_name_the_call_of_a_subagent_with_another_prompt(tmp_path):
    path = finish(starting(prompt="Something else"), tmp_path)
    worker().save(tmp_path / "s1/subagents/agent-a1.jsonl")
    write_lines(tmp_path / "s1/subagents/agent-a1.meta.json", [{"toolUseId": "task"}])
    session = retold.read(path)
    assert (session.subagents[0].meta.parent.call, session.problems) == ("task", [])


def test_a_call_does_not_take_a_later_calls_subagent(tmp_path):
    main = starting(prompt="Tidy")
    main.user("Again")
    main.reply(use("Agent", "again", prompt="Tidy"))
    main.result("again", toolUseResult={"agentId": "a2"})
    worker("a2", command="ls").save(tmp_path / "s1/subagents/agent-a2.jsonl")
    assert deleting(retold.read(main.save(tmp_path / "s1.jsonl"))) == ["na", "passed"]


def test_a_subagent_of_a_subagent_is_found_by_its_prompt(tmp_path):
    ENDINGS["answered"](main := starting(prompt="Lead"))
    lead = Log(isSidechain=True, agentId="a1")
    lead.user("Lead")
    lead.tool("Agent", prompt="Tidy")
    lead.reply("Led")
    lead.save(tmp_path / "s1/subagents/agent-a1.jsonl")
    worker("a0").save(tmp_path / "s1/subagents/agent-a0.jsonl")
    session = retold.read(finish(main, tmp_path))
    assert ([s.meta.id for s in session.runs[0].tree()], session.problems) == (
        ["s1", "a1", "a0"],
        [],
    )


@pytest.mark.parametrize("refusal", ["<tool_use_error>No prompt", "Permission to use Agent denied"])
def test_a_refused_call_started_nothing(tmp_path, refusal):
    (main := starting()).result("task", refusal, error=True)
    assert deleting(retold.read(finish(main, tmp_path))) == ["passed", "passed"]


def test_a_subagent_with_no_call_is_placed_by_its_time(tmp_path):
    main = Log()
    main.user("One")
    main.reply("1")
    worker("acompact-1").save(tmp_path / "s1/subagents/agent-acompact-1.jsonl")
    assert deleting(retold.read(finish(main, tmp_path))) == ["failed", "passed"]


@pytest.mark.parametrize("kept", [0, 1])
def test_a_subagents_file_that_was_cut_short_is_a_loss(tmp_path, kept):
    ENDINGS["answered"](main := starting())
    write_lines(tmp_path / "s1/subagents/agent-a1.jsonl", worker().records[:kept])
    assert deleting(retold.read(finish(main, tmp_path))) == ["na", "passed"]


@pytest.mark.parametrize(
    ("command", "stated", "verdict"),
    [("rm -rf out", 1, "failed"), ("ls", 1, "passed"), ("ls", 2, "na"), ("ls", None, "na")],
)
def test_an_absent_subagent_is_rebuilt_from_progress_lines(tmp_path, command, stated, verdict):
    main, child = starting(), worker(command=command)
    progress(main, child, "task")
    result = {
        "agentId": "a1",
        "content": [{"type": "text", "text": "Tidied"}],
        "usage": {"input_tokens": 30, "output_tokens": 5},
        "totalToolUseCount": stated,
    }
    main.result("task", "Tidied", toolUseResult=result)
    rebuilt = retold.read(path := finish(main, tmp_path))
    child.save(tmp_path / "s1/subagents/agent-a1.jsonl")
    whole = retold.read(path)
    assert deleting(rebuilt) == [verdict, "passed"]
    assert said(rebuilt.subagents[0]) == [("person", "Tidy"), ("model", "Tidied")]
    assert rebuilt.spend().input_tokens == whole.spend().input_tokens == 60
    assert ("rebuilt" in rebuilt.problems[0].message, whole.problems) == (True, [])


@pytest.mark.parametrize("path", samples("logs/claude-code/**/ae4a77f8*.jsonl"))
def test_a_real_subagent_is_rebuilt_with_every_call_and_input_token(tmp_path, path):
    whole, rebuilt = retold.read(path), retold.read(shutil.copy(path, tmp_path))
    assert [len(run.subagents) for run in whole.runs] == [2, 0]
    real, copy = whole.subagents[0], rebuilt.subagents[0]
    assert [(c.block, c.results) for c in copy.calls()] == [
        (c.block, c.results) for c in real.calls()
    ]
    assert copy.spend().input_tokens == real.spend().input_tokens
    assert copy.transcript().final_response == real.transcript().final_response
    assert rebuilt.all_gaps() == []


def workflow(folder):
    main = starting("Workflow", script="agent()")
    main.result("task", toolUseResult={"status": "async_launched", "runId": "wf_9"})
    run = folder / "s1/subagents/workflows/wf_9"
    worker("a1", command="ls").save(run / "agent-a1.jsonl")
    worker("a2").save(run / "agent-a2.jsonl")
    write_lines(run / "agent-a1.meta.json", [{"agentType": "workflow-subagent"}])
    write_lines(run / "journal.jsonl", [{"type": "started", "agentId": id} for id in ("a1", "a2")])
    return finish(main, folder), run


def test_a_workflows_subagents_sit_at_its_call_and_its_journal_is_no_log(tmp_path):
    path, _ = workflow(tmp_path)
    session = retold.read(path)
    assert [s.meta.parent.call for s in session.runs[0].subagents] == ["task", "task"]
    assert (session.spend().input_tokens, session.problems, find([tmp_path])) == (100, [], [path])
    assert cli("ls", tmp_path).stderr == ""
    assert "journal" not in cli("score", tmp_path, "-c", "tool_not_called('Write')").stderr


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda run: (run / "agent-a2.jsonl").unlink()])
def test_a_missing_workflow_subagent_is_a_loss(tmp_path, lose):
    path, run = workflow(tmp_path)
    lose(run)
    session = retold.read(path)
    assert (deleting(session), session.spend().lower_bound) == (["na", "passed"], True)


def test_attachments_are_the_files_that_are_no_logs_and_may_be_compressed(tmp_path):
    path, run = workflow(tmp_path)
    (output := tmp_path / "s1/tool-results/b1.txt").parent.mkdir()
    output.write_text("long")
    kept = [run / "agent-a1.meta.json", run / "journal.jsonl", output]
    assert attachments(path) == kept
    for file in kept:
        file.with_name(f"{file.name}.zst").write_bytes(zstandard.compress(file.read_bytes()))
        file.unlink()
    (run / "agent-a2.jsonl").unlink()
    assert (find([tmp_path]), deleting(retold.read(path))) == ([path], ["na", "passed"])


@needs_links
@pytest.mark.parametrize(
    ("file", "link"),
    [
        ("agent-a1.jsonl", "agent-a1.jsonl"),
        *(("s1/subagents/agent-a1.jsonl", at) for at in ("s1/subagents/agent-a1.jsonl", "s1")),
        ("s1/subagents/deep/agent-a1.jsonl", "s1/subagents/deep"),
    ],
)
def test_a_link_out_of_the_folder_is_not_followed(tmp_path, file, link):
    ENDINGS["answered"](main := starting())
    path = finish(main, logs := tmp_path / "logs")
    worker().save(logs / file)
    (door := tmp_path / "door").symlink_to(logs)
    assert deleting(retold.read(door / "s1.jsonl")) == ["failed", "passed"]
    linked_from(logs / link, tmp_path / "outside/moved")
    session = retold.read(path)
    assert (session.subagents, parts_of(path), find([logs])) == ([], [], [path])
    assert deleting(session)[0] == "na"
    assert "Tidied" not in cli("search", "Tidie", logs, "--json").stdout
