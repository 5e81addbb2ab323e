"""Who said what in a Claude Code log, how its runs end, and what they cost."""

import pytest
from agents import deleting, said
from claude import Log, use
from support import SAMPLES, needs_samples, samples, write_lines

import retold
from retold import scorers as s
from retold.formats import find, recognise
from retold.formats.source import Source


@pytest.fixture
def read(tmp_path):
    return lambda log: retold.read(log.save(tmp_path / "s1.jsonl"))


@pytest.fixture
def log():
    log = Log()
    log.user("Go")
    return log


def queue(log, operation, content=None, **fields):
    line = {"type": "queue-operation", "operation": operation, "sessionId": "s1"}
    log.records.append(line | ({"content": content} if content else {}) | fields)


def command(name, arguments=""):
    return f"<command-name>{name}</command-name>\n<command-args>{arguments}</command-args>"


@pytest.mark.parametrize("model", ["<synthetic>", "claude-sonnet-4-5"])
def test_esc_stops_the_run_and_the_answer_so_far_is_the_models(read, log, model):
    log.reply("Owls are", model=model, stop=None)
    log.user([{"type": "text", "text": "[Request interrupted by user]"}])
    (run,) = read(log).runs
    assert (run.status, run.transcript().final_response) == ("stopped", "Owls are")
    assert not retold.grade(run.transcript(), [s.succeeded()])[0].passed


def test_esc_during_a_local_command_stops_no_run(read, log):
    log.reply("Gone")
    log.user(command("/compact"))
    log.reply("No response requested.", model="<synthetic>")
    log.user("[Request interrupted by user]")
    (run,) = read(log).runs
    assert (run.status, run.transcript().final_response) == ("completed", "Gone")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stop": "refusal"}, "refusal"),
        ({"stop": "max_tokens"}, "max_tokens"),
        ({"stop": "refusal", "model": "<synthetic>", "isApiErrorMessage": True}, "refusal"),
        ({"isApiErrorMessage": True, "error": "max_output_tokens"}, "max_tokens"),
    ],
)
def test_a_refusal_or_a_limit_is_the_stop_cause(read, log, fields, cause):
    log.reply("No", **fields)
    assert read(log).runs[0].stop_cause == cause


def test_the_limit_on_turns_is_the_stop_cause(read, log):
    log.tool("Read")
    log.add("attachment", attachment={"type": "max_turns_reached"})
    assert read(log).runs[0].stop_cause == "max_turns"


@pytest.mark.parametrize("form", ["queue alone", "removed", "attached", "attached first"])
def test_words_typed_in_mid_turn_appear_once_and_start_no_run(read, log, form):
    log.reply(use("Bash", "b", command="make"))
    queue(log, "enqueue", "quietly")
    log.result("b")
    attachment = {"type": "queued_command", "prompt": "quietly"}
    if form == "attached first":
        log.add("attachment", attachment=attachment)
    if form != "queue alone":
        queue(log, "remove")
    if form == "attached":
        log.add("attachment", attachment=attachment)
    log.reply("Made")
    (run,) = read(log).runs
    assert said(run) == [("person", "Go"), ("person", "quietly"), ("model", "Made")]


@pytest.mark.parametrize("prompt", ["next", "next, with its paste"])
def test_words_that_wait_for_the_next_run_are_only_its_prompt(read, log, prompt):
    queue(log, "enqueue", "next")
    log.tool("Read")
    log.reply("Read")
    queue(log, "dequeue")
    log.user(prompt)
    log.reply("Done")
    assert [said(run) for run in read(log).runs] == [
        [("person", "Go"), ("model", "Read")],
        [("person", prompt), ("model", "Done")],
    ]


def test_the_same_words_again_are_kept_and_words_taken_back_are_not(read, log):
    for operation in ("remove", "popAll"):
        log.tool("Read")
        queue(log, "enqueue", "yes")
        queue(log, operation)
    log.reply("Read")
    log.user("yes")
    assert [text for _, text in said(read(log))] == ["Go", "yes", "Read", "yes"]


def test_words_that_were_never_sent_are_kept_without_a_run(read, log):
    log.reply("Gone")
    queue(log, "enqueue", "and then")
    session = read(log)
    assert (said(session)[-1], len(session.convo.messages)) == (("harness", "and then"), 2)
    assert [run.status for run in session.runs] == ["completed"]


@pytest.mark.parametrize("path", samples("logs/claude-code/**/062a8bdd*.jsonl"))
def test_real_words_that_are_only_in_the_queue(path):
    assert said(retold.read(path)).count(("person", "did we create any new unit tests?")) == 1


def test_local_command_lines_are_kept(read, log):
    log.reply("Gone")
    log.add("system", subtype="local_command", content=command("/model", "opus"))
    log.add("system", subtype="local_command", content="Set to opus")
    (run,) = read(log).runs
    assert said(run)[2:] == [("harness", "/model opus"), ("harness", "Set to opus")]


@pytest.mark.parametrize("name", ["/goal", "/plan"])
def test_a_command_that_the_model_answers_is_the_prompt_and_the_title(read, name):
    log = Log()
    log.user("<local-command-caveat>Ignore</local-command-caveat>", isMeta=True)
    log.user(command("/clear"))
    log.user(command(name, "ship it"))
    log.user("<local-command-stdout>Set</local-command-stdout>")
    log.user("A hook is active", isMeta=True)
    log.reply("Shipped")
    session = read(log)
    assert [run.prompt.text for run in session.runs] == [session.title] == [f"{name} ship it"]


@pytest.mark.parametrize("joined", [True, False])
def test_an_editors_context_is_apart_from_the_prompt_and_in_its_run(read, log, joined):
    log.reply("Gone")
    texts = ["<ide_selection>x = 1</ide_selection>", "Rename x"]
    log.user("\n".join(texts) if joined else [{"type": "text", "text": text} for text in texts])
    assert said(read(log).runs[1]) == [("person", texts[1]), ("harness", texts[0])]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("<bash-stdout>out</bash-stdout>", {}),
        ("\n<task-notification>out</task-notification>", {}),
        ("<system-reminder>Note</system-reminder>\n<task-notification>out", {}),
        ('<teammate-message teammate_id="b">out</teammate-message>', {}),
        ("out", {"origin": {"kind": "peer"}}),
    ],
)
def test_what_no_person_typed_is_the_harnesss(read, log, text, fields):
    log.tool("Read")
    log.add("attachment", attachment={"type": "queued_command", "prompt": text} | fields)
    log.reply("Gone")
    log.user(text, **fields)
    assert [origin for origin, _ in said(read(log))] == ["person", "harness", "model", "harness"]


def test_what_changes_the_bill_is_in_the_usage(read, log):
    turn = {"type": "compaction", "input_tokens": 700, "output_tokens": 70}
    terms = {"speed": "fast", "service_tier": "priority", "inference_geo": "us"}
    for text in "ab":
        log.reply(text, id="msg_bdrk_1")
        log.records[-1]["message"]["usage"] |= terms | {"iterations": [turn]}
    session = read(log)
    usage = session.attempts[0].usage
    assert (usage.speed, usage.tier, usage.region, usage.host) == ("fast", "priority", "us", "aws")
    assert (session.spend().input_tokens, session.spend().output_tokens) == (710, 75)


def test_an_unknown_block_or_an_absent_parent_is_a_gap_in_its_run(read, log):
    log.reply({"type": "shell_action", "line": "rm -rf out"}, "Gone")
    log.user("Two")
    log.reply(use("Bash", command="rm -rf out"))
    del log.records[-1]
    log.user("Three")
    log.add("progress", parent="never written")
    log.reply("3", parent="later")
    log.add("attachment", parent=log.records[-2]["uuid"], uuid="later")
    assert deleting(read(log)) == ["na", "na", "passed"]


def test_qwens_lines_are_not_taken_for_claude_codes(tmp_path):
    log = Log()
    log.add("user", message={"role": "user", "parts": [{"text": "Go"}]})
    log.add("system", subtype="ui_telemetry", systemPayload={})
    log.add("assistant", message={"role": "model", "parts": [{"functionCall": {"name": "x"}}]})
    early = {"sessionId": "s", "projectHash": "p", "messages": [{"type": "qwen", "content": "a"}]}
    for records in (log.records, [early]):
        with pytest.raises(retold.Unreadable):
            retold.read(write_lines(tmp_path / "chat.jsonl", records))


@needs_samples
def test_no_other_programs_log_is_claimed():
    claimed = set()
    for path in find([SAMPLES / "agents", SAMPLES / "faults/qwen"]):
        try:
            claimed.add(recognise(Source(path)).name)
        except retold.Unreadable:
            claimed.add("refused")
    assert claimed & {"claude-code", "codex", "gemini-cli", "refused"} == {"refused"}
