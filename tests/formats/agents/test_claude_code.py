from collections import Counter

import pytest
from claude import Log, use
from support import SAMPLES, load, needs_samples, samples

import retold
from retold import scorers as s
from retold.formats import find, parts_of
from retold.model.blocks import Opaque, ToolResult
from retold.session.spend import charged, spend_of


@pytest.mark.parametrize("path", samples("logs/claude-code/**/*.jsonl"))
def test_real_logs(path):
    folder = SAMPLES / "logs/claude-code"
    expected = load(folder / "expected.json")["files"][path.relative_to(folder).as_posix()]
    session = retold.read(path)
    # The figures are per file, so a subagent counts only if it is inline.
    own = [session] if parts_of(path) else list(session.tree())
    attempts = [attempt for part in own for attempt in part.attempts]
    spend = spend_of(attempts)
    assert expected["tokens"] == {
        "input": spend.input_tokens - spend.cache_read_tokens - spend.cache_write_tokens,
        "output": spend.output_tokens,
        "cache_read": spend.cache_read_tokens,
        "cache_write": spend.cache_write_tokens,
    }
    calls = [call for part in own for call in part.calls()]
    assert Counter(call.block.name for call in calls) == expected["tool_calls_by_name"]
    assert sum(call.status in ("error", "denied") for call in calls) == expected["tool_errors"]
    assert sum(call.status == "pending" for call in calls) == expected["calls_without_result"]
    assert len(list(charged(attempts))) == expected["responses"]
    assert {attempt.model for attempt in charged(attempts)} == set(expected["models"])
    assert sum(attempt.error is not None for attempt in attempts) == expected["api_errors"]
    assert session.episode.compactions == expected["compactions"]


@needs_samples
def test_a_folder_counts_each_subagent_once():
    folder = SAMPLES / "logs/claude-code"
    sessions = [retold.read(path) for path in find([folder / "projects"])]
    total = load(folder / "expected.json")["total"]
    assert (
        sum(session.transcript().usage.output_tokens for session in sessions)
        == total["tokens"]["output"]
    )
    assert (
        sum(1 for session in sessions for part in session.tree() for _ in part.calls())
        == total["tool_calls"]
    )


@pytest.mark.parametrize("path", samples("awkward/*claude*", "awkward/*atif*"))
def test_awkward_files(path):
    expected = load(path.with_name("expected.json"))[path.name]
    session = retold.read(path)
    t = session.transcript()
    assert session.format == expected["format"]
    assert (t.final_response, t.tool_calls) == (expected["final_response"], expected["tool_names"])
    assert (t.usage.input_tokens, t.usage.output_tokens) == (
        expected["input_tokens"],
        expected["output_tokens"],
    )
    ids = {call.block.id for call in session.calls()}
    results = [b for m in session.history for b in m.content if isinstance(b, ToolResult)]
    facts = {
        "model_responses": t.iterations,
        "tool_results": [call.result for call in t.tool_invocations()],
        "dangling_parent_lines": [problem.line for problem in session.problems],
        "damaged_lines": [problem.line for problem in session.problems],
        "ended_in_error": session.runs[-1].status == "failed" and not t.succeeded(),
        "calls_without_result": [call.block.id for call in session.calls() if not call.results],
        "results_without_call": [result.call for result in results if result.call not in ids],
        "user_prompts": [message.text for message in session.history if message.origin == "person"],
        "cached_tokens": t.usage.cache_read_tokens,
    }
    for name, value in expected["also"].items():
        assert name == "note" or facts[name] == value, name


@pytest.fixture
def read(tmp_path):
    return lambda log: retold.read(log.save(tmp_path / "s1.jsonl"))


def test_a_rewind_withdraws_turns_but_not_their_cost_or_offences(read):
    log = Log()
    log.user("first")
    fork = log.reply("one")
    log.user("wrong way")
    log.tool("Bash", command="rm -rf build")
    log.reply("two")
    log.user("right way", parent=fork)
    log.reply("three")
    session = read(log)
    t = session.transcript()
    assert [m.text for m in session.convo.messages] == ["first", "one", "right way", "three"]
    assert [run.status for run in session.runs] == ["completed", "failed", "completed"]
    assert (t.tool_calls, t.usage.output_tokens) == ([], 20)
    assert session.runs[1].chat().transcript == []
    assert session.runs[1].transcript().tool_calls == ["Bash"]
    scores = retold.grade(t, [s.tool_not_called("Bash"), s.never(kind="shell", matches="rm -rf")])
    assert [("withdrawn" in score.reason, score.passed) for score in scores] == [(True, False)] * 2


def test_going_back_to_an_abandoned_branch_restores_it(read):
    log = Log()
    log.user("q")
    fork = log.reply("a")
    log.user("left")
    left = log.reply("l")
    log.user("right", parent=fork)
    log.reply("r")
    log.user("left again", parent=left)
    session = read(log)
    assert [m.text for m in session.convo.messages] == ["q", "a", "left", "l", "left again"]
    assert [run.status for run in session.runs] == ["completed", "completed", "failed", "pending"]


def test_a_rewind_past_a_compaction_restores_what_it_removed(read):
    log = Log()
    log.user("q")
    before = log.reply("a")
    log.add("system", parent=None, subtype="compact_boundary")
    log.user("summary", isCompactSummary=True)
    log.user("later")
    log.reply("b")
    assert [m.text for m in read(log).convo.messages] == ["summary", "later", "b"]
    log.user("again", parent=before)
    assert [m.text for m in read(log).convo.messages] == ["q", "a", "again"]


def test_the_first_prompt_can_be_rewound_but_unlinked_lines_rewind_nothing(read):
    log = Log()
    log.user("typo")
    log.reply("?")
    log.user("fixed", parent=None)
    assert [m.text for m in read(log).convo.messages] == ["fixed"]
    log.records = [record | {"parentUuid": None} for record in log.records]
    assert len(read(log).convo.messages) == 3


def test_a_message_id_with_new_input_counts_is_a_new_response(read):
    log = Log()
    log.user("q")
    for input, output in [(10, 1), (10, 7), (30, 2)]:
        log.reply("x", id="same", input=input, output=output)
    spend = read(log).spend()
    assert (spend.input_tokens, spend.output_tokens) == (40, 9)


def test_a_response_that_never_stopped_is_a_lower_bound(read):
    log = Log()
    log.user("q")
    log.reply("x", id="m", stop=None)
    assert read(log).spend().lower_bound
    log.reply("y", id="m")
    assert not read(log).spend().lower_bound


def test_results_written_between_a_responses_lines_form_one_message(read):
    log = Log()
    log.user("q")
    for id in "ab":
        log.reply(use("Read", id), id="m")
        log.result(id)
    assert [(m.role, len(m.content)) for m in read(log).convo.messages] == [
        ("user", 1),
        ("assistant", 2),
        ("user", 2),
    ]


def test_a_reused_call_id_pairs_with_the_nearest_call(read):
    log = Log()
    log.user("q")
    for name in ("Read", "Grep"):
        log.reply(use(name, "call_0"))
        log.result("call_0", name.lower())
    assert [(c.name, c.result) for c in read(log).transcript().tool_invocations()] == [
        ("Read", "read"),
        ("Grep", "grep"),
    ]


def test_a_model_switch_covers_the_prompt_that_it_answered(read):
    log = Log()
    for model in ("claude-sonnet-4-5", "claude-opus-4-5"):
        log.user("q")
        log.reply("a", model=model)
    session = read(log)
    assert session.config_positions == [0, 2]
    assert session.config_covering(2).model == session.history[2].config.model == "claude-opus-4-5"


def test_copied_lines_of_a_fork_are_inherited(read):
    log = Log()
    origin = {"forkedFrom": {"sessionId": "parent"}}
    log.user("old", **origin)
    log.reply(use("Bash", command="ls"), **origin)
    log.user("new")
    log.reply("a")
    session = read(log)
    assert [m.standing for m in session.history] == ["inherited", "inherited", "current", "current"]
    assert (len(session.runs), session.spend().output_tokens, session.transcript().tool_calls) == (
        1,
        5,
        [],
    )
    assert session.meta.parent.session == "parent"


@pytest.mark.parametrize("layout", ["inline", "beside", "folder"])
def test_subagents_in_every_layout(tmp_path, layout):
    main, child = Log(), Log(isSidechain=True, **({} if layout == "inline" else {"agentId": "a1"}))
    main.user("q")
    main.reply(use("Task", "task", prompt="look"))
    child.user("look")
    child.tool("WebFetch", url="https://example.com")
    child.reply("found")
    if layout == "inline":
        main.records += child.records
    else:
        child.save(tmp_path / ("" if layout == "beside" else "s1/subagents") / "agent-a1.jsonl")
    main.result("task", "found", toolUseResult={} if layout == "inline" else {"agentId": "a1"})
    main.reply("done")
    path = main.save(tmp_path / "s1.jsonl")

    assert find([tmp_path]) == [path]
    session = retold.read(path)
    [subagent] = session.subagents
    assert (subagent.meta.parent.session, subagent.meta.parent.call) == ("s1", "task")
    assert (session.problems, session.convo.taint.untrusted) == ([], True)
    t = session.transcript()
    assert (t.tool_calls, t.usage.output_tokens, subagent.spend().output_tokens) == (
        ["Task"],
        20,
        10,
    )
    assert (
        t.trajectory.steps[1].results[0].subagent_trajectory_ref[0].trajectory_id
        == subagent.meta.id
    )
    assert "in subagent" in retold.grade(t, [s.never(kind="web")])[0].reason


def test_a_missing_subagent_makes_spend_a_lower_bound_and_taint_unknown(read):
    log = Log()
    log.user("q")
    log.reply(use("Task", "task"))
    log.result("task", toolUseResult={"agentId": "gone"})
    session = read(log)
    assert session.spend().lower_bound and session.convo.taint.untrusted is None
    assert "gone" in session.problems[0].message


def test_what_is_not_understood_is_reported_and_kept(read):
    log = Log()
    log.user("q")
    log.add("hologram", depth=3)
    log.reply({"type": "redacted_thinking", "data": "x"}, "a")
    session = read(log)
    assert [(p.line, p.record["depth"]) for p in session.problems] == [(2, 3)]
    assert session.history[1].content[0] == Opaque(
        "anthropic", {"type": "redacted_thinking", "data": "x"}
    )


def test_a_file_without_messages_says_so(read):
    log = Log()
    log.records.append({"type": "summary", "summary": "A title", "leafUuid": "x"})
    session = read(log)
    assert (session.meta.title, session.problems[0].message) == (
        "A title",
        "the file holds no messages",
    )


def test_a_slash_command_reads_as_typed_and_a_local_one_starts_no_run(read):
    log = Log()
    log.user("<command-name>/model</command-name>\n<command-args></command-args>")
    log.user(
        "<command-message>fix</command-message>\n<command-name>/fix</command-name>\n"
        "<command-args>the <b> tag</command-args>"
    )
    session = read(log)
    assert [(m.origin, m.text) for m in session.history] == [
        ("harness", "/model"),
        ("person", "/fix the <b> tag"),
    ]
    assert len(session.runs) == 1


@pytest.mark.parametrize("keys", [(), ("uuid",), ("sessionId",)])
def test_lines_with_only_their_messages_are_read(read, keys):
    log = Log()
    log.user("a")
    log.reply("b")
    log.records = [{key: r[key] for key in ("type", "message", *keys)} for r in log.records]
    session = read(log)
    assert ([m.text for m in session.history], session.spend().input_tokens) == (["a", "b"], 10)


def test_a_prompt_that_names_no_parent_rewinds_nothing(read):
    log = Log()
    log.user("a")
    log.reply("b")
    log.user("c")
    del log.records[-1]["parentUuid"]
    assert [message.text for message in read(log).convo.messages] == ["a", "b", "c"]


def test_a_cost_that_an_old_version_logged_is_the_cost(read):
    log = Log()
    log.user("a")
    log.reply("b", id="one", costUSD=0.5)
    log.reply("c", id="one", costUSD=0.5)
    assert read(log).spend().cost_usd == 0.5


def test_a_line_without_its_message_is_reported(read):
    log = Log()
    log.user("a")
    log.add("user", message="b")
    assert [(p.kind, p.line, p.lost) for p in read(log).problems] == [("damaged", 2, True)]


@pytest.mark.parametrize(
    ("text", "code", "kind"),
    [
        ("API Error: 400 bad", None, "subject"),
        ("Prompt is too long", None, "subject"),
        ("No", "invalid_request", "subject"),
        ("API Error: 529 busy", None, "infra"),
    ],
)
def test_whose_fault_a_failed_request_is(read, text, code, kind):
    log = Log()
    log.user("a")
    log.reply(text, model="<synthetic>", isApiErrorMessage=True, error=code)
    assert [attempt.error_kind for attempt in read(log).attempts] == [kind]


@pytest.mark.parametrize(("text", "paid"), [("b", 10), ("another", 20)])
def test_a_response_that_a_subagent_repeats_counts_once(tmp_path, text, paid):
    main, aside = Log(), Log(isSidechain=True)
    for log, said, request in ((main, "b", "first"), (aside, text, "second")):
        log.user("a")
        log.reply(said, id="same", requestId=request)
    aside.save(tmp_path / "s1/subagents/agent-x.jsonl")
    assert retold.read(main.save(tmp_path / "s1.jsonl")).spend().input_tokens == paid


def test_a_count_that_is_missing_makes_a_lower_bound(read):
    log = Log()
    log.reply("a", input=None)
    assert read(log).spend().lower_bound
