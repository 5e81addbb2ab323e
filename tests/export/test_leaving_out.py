"""What an export was told to leave out is nowhere in its bytes, and the rest scores as before."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from typing import NamedTuple

import claude
import pytest
import zstandard
from agents import Chat, Rollout
from hypothesis import given, settings
from hypothesis import strategies as st
from mecha import META, Mecha, message, said, use
from strategies import sessions
from support import cli, samples, write_lines

import retold
from retold import scorers as s
from retold.export import TARGETS
from retold.formats import formats as known_formats
from retold.model import events as e
from retold.model.blocks import Citation, Media, Opaque, Text, ToolCall, ToolResult
from retold.session.fold import fold


class Turn(NamedTuple):
    """One run of a story. Each text is a word that names its run and its kind."""

    number: int
    tool: bool
    escape: bool
    """The person runs a command of their own."""
    subagent: bool
    compaction: bool

    def word(self, kind):
        return f"RUN{self.number}{kind}"

    @property
    def summary(self):
        return " ".join(f"RUN{n}PROMPT RUN{n}OUTPUT" for n in range(1, self.number + 1))


stories = st.lists(st.tuples(*[st.booleans()] * 4), min_size=2, max_size=3).map(
    lambda turns: [Turn(number, *turn) for number, turn in enumerate(turns, 1)]
)


def as_claude_code(story, folder):
    log = claude.Log()

    def subagent(id, prompt, answer):
        child = claude.Log(agentId=id, isSidechain=True, timestamp=log.records[-1]["timestamp"])
        child.user(prompt)
        child.reply(answer)
        child.save(folder / f"s1/subagents/agent-{id}.jsonl")

    for turn in story:
        word = turn.word
        log.user(word("PROMPT"))
        if turn.tool:
            log.tool("Bash", word("OUTPUT"), command=word("ARGUMENT"))
        if turn.subagent:
            log.reply(call := claude.use("Task", prompt=word("TASK")), stop="tool_use")
            subagent(f"a{turn.number}", word("TASK"), word("OUTPUTOFAGENT"))
            agent = {"agentId": f"a{turn.number}"}
            log.result(call["id"], word("OUTPUTOFAGENT"), toolUseResult=agent)
            log.user(f"<task-notification><result>{word('OUTPUTLATE')}</result>")
        log.reply(word("ANSWER"))
        if turn.escape:
            log.user("<bash-input>ls</bash-input>")
            log.user(f"<bash-stdout>{word('OUTPUTOFESCAPE')}</bash-stdout>")
            log.add("novelty", output=word("OUTPUTUNKNOWN"))
        if turn.compaction:
            subagent(f"acompact-{turn.number}", "Sum it up.", turn.summary)
            log.add("system", None, subtype="compact_boundary")
            log.user(turn.summary, isCompactSummary=True)
    log.records.append({"type": "summary", "summary": "RUN1PROMPT RUN2PROMPT"})
    return log.save(folder / "s1.jsonl")


def as_codex(story, folder):
    log = Rollout()
    for turn in story:
        word = turn.word
        log.prompt(word("PROMPT"))
        if turn.tool:
            log.tool("shell", word("OUTPUT"), command=word("ARGUMENT"))
        if turn.subagent:
            child = log.spawn(ms=1)
            child.turn("help", word("OUTPUTOFAGENT"))
            child.save(folder)
            log.message("user", f"<subagent_notification>{word('OUTPUTOFAGENT')}")
        log.answer(word("ANSWER"))
        if turn.escape:
            log.message("user", f"<user_shell_command>{word('OUTPUTOFESCAPE')}")
        if turn.compaction:
            kept = [f"RUN{n}PROMPT" for n in range(1, turn.number + 1)] + [turn.summary]
            history = [
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": t}]}
                for t in kept
            ]
            log.add("compacted", message=turn.summary, replacement_history=history)
    return log.save(folder)


def as_gemini(story, folder):
    chat = Chat(summary="RUN1PROMPT")
    for turn in story:
        word = turn.word
        chat.user(word("PROMPT"))
        if turn.tool:
            chat.tool(
                "run_shell_command", {"command": word("ARGUMENT")}, {"output": word("OUTPUT")}
            )
        if turn.subagent:
            child = Chat(kind="subagent")
            child.user(word("TASK"))
            child.tool("complete_task", {"result": word("OUTPUTOFAGENT")})
            child.save(folder, chat)
            result = {"output": word("OUTPUTOFAGENT")}
            chat.tool("invoke_agent", {"prompt": word("TASK")}, result, agentId=child.id)
        chat.reply(word("ANSWER"))
        if turn.escape:
            chat.user(
                "I ran the following shell command:\n```sh\nls\n```\n\n"
                f"This produced the following result:\n```\n{word('OUTPUTOFESCAPE')}\n```"
            )
    return chat.save(folder)


def as_mecha(story, folder):
    lines = [META | {"title": "RUN1PROMPT"}]
    for turn in story:
        word, id = turn.word, f"c{turn.number}"
        lines += [
            {"record": "config", "system_prompt": word("SYSTEM")},
            said("user", word("PROMPT")),
        ]
        if turn.tool:
            result = {"type": "tool_result", "tool_use_id": id, "content": word("OUTPUT")}
            lines += [said("assistant", use(id, "shell", command=word("ARGUMENT")))]
            lines += [said("user", result)]
        lines.append(said("assistant", word("ANSWER")))
        if turn.compaction:
            kept = [message("user", turn.summary)]
            lines.append({"record": "rewrite", "messages": kept})
        lines.append({"record": "taint", "private": turn.tool, "untrusted": False})
    return write_lines(folder / "s.jsonl", lines)


def as_retold(story, folder):
    with retold.record(folder / "s.jsonl", title="RUN1PROMPT") as rec:
        for turn in story:
            word = turn.word
            rec.user(word("PROMPT"))
            if turn.tool:
                rec.result(rec.call("shell", {"command": word("ARGUMENT")}), word("OUTPUT"))
                rec.data("card", {"shown": word("OUTPUTCARD")})
            if turn.subagent:
                call = rec.call("delegate", {"task": word("TASK")})
                with rec.subagent("helper", call=call) as sub:
                    sub.user(word("TASK"))
                    sub.text(word("OUTPUT"))
                    sub.text("OFAGENT")
                rec.result(call, word("OUTPUTOFAGENT"))
            rec.text(word("ANSWER"))
            if turn.compaction:
                rec.compact(turn.summary)
    return folder / "s.jsonl"


def chat_messages(story):
    for turn in story:
        word, id = turn.word, f"c{turn.number}"
        yield {"role": "user", "content": word("PROMPT")}
        if turn.tool:
            function = {"name": "shell", "arguments": json.dumps({"command": word("ARGUMENT")})}
            call = {"id": id, "type": "function", "function": function}
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": id, "content": word("OUTPUT")}
        yield {"role": "assistant", "content": word("ANSWER")}


def exchanges(story):
    """Each request's body, and the response's."""
    messages = list(chat_messages(story))
    for at, answer in enumerate(messages):
        if answer["role"] == "assistant":
            choice = {"message": answer, "finish_reason": "stop"}
            response = {"id": f"r{at}", "model": "m", "choices": [choice]}
            yield {"model": "m", "messages": messages[:at]}, response


def saved(folder, document):
    (folder / "s.json").write_text(json.dumps(document))
    return folder / "s.json"


def as_messages(story, folder):
    return saved(folder, list(chat_messages(story)))


def as_captured(story, folder):
    import httpx2

    answers = iter(response for _, response in exchanges(story))
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=next(answers)))
    with retold.record(folder / "s.jsonl"), retold.http_client(transport=transport) as http:
        for request, _ in exchanges(story):
            http.post("http://127.0.0.1/v1/chat/completions", json=request)
    return folder / "s.jsonl"


def as_har(story, folder):
    entries = [
        {
            "startedDateTime": f"2026-05-01T10:00:{at:02}Z",
            "request": {
                "method": "POST",
                "url": "http://127.0.0.1/v1/chat/completions",
                "postData": {"text": json.dumps(request)},
            },
            "response": {"status": 200, "content": {"text": json.dumps(response)}},
        }
        for at, (request, response) in enumerate(exchanges(story))
    ]
    return saved(folder, {"log": {"version": "1.2", "entries": entries}})


def trajectory(story):
    steps = []
    for turn in story:
        word, id = turn.word, f"c{turn.number}"
        steps.append({"source": "user", "message": word("PROMPT")})
        if turn.tool:
            copy = {"copy": turn.summary}
            call = {"tool_call_id": id, "function_name": "shell", "arguments": {}, "extra": copy}
            result = {"source_call_id": id, "content": word("OUTPUT"), "extra": copy}
            step = {"tool_calls": [call], "observation": {"results": [result]}, "extra": copy}
            steps.append({"source": "agent", "message": "", "metrics": {"extra": copy}} | step)
        steps.append({"source": "agent", "message": word("ANSWER")})
    everything = story[-1].summary
    return {
        "schema_version": "ATIF-v1.6",
        "session_id": "s",
        "agent": {"name": "a", "version": "1", "extra": {"log": everything}},
        "steps": [step | {"step_id": n} for n, step in enumerate(steps, 1)],
        "notes": everything,
    }


WRITERS = {
    "claude-code": as_claude_code,
    "codex": as_codex,
    "gemini-cli": as_gemini,
    "mecha": as_mecha,
    "retold": as_retold,
    "retold captured": as_captured,
    "messages": as_messages,
    "har": as_har,
    "atif": lambda story, folder: saved(folder, trajectory(story)),
    "transcript": lambda story, folder: saved(
        folder, {"final_response": "", "trajectory": trajectory(story)}
    ),
}


def words_in(data):
    """Also those inside base64 and zstd."""
    for packed in re.findall(rb"[A-Za-z0-9+/]{24,}={0,2}", data):
        with suppress(ValueError, zstandard.ZstdError):
            data += (raw := b64decode(packed))
            data += zstandard.decompress(raw)
    return {word.decode() for word in re.findall(rb"RUN\d[A-Z]+", data)}


def words_by_target(session, targets=TARGETS, **options):
    return {to: words_in(retold.export_session(session, to, **options).data) for to in targets}


def test_every_format_has_a_writer():
    assert {format.name for format in known_formats()} <= set(WRITERS)


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=12)
@given(stories)
def test_no_export_holds_what_was_left_out(tmp_path_factory, format, story):
    session = retold.read(WRITERS[format](story, tmp_path_factory.mktemp("story")))
    assert (session.format, len(session.runs)) == (format.split()[0], len(story))
    whole = words_by_target(session, ["retold"])["retold"]
    assert all(turn.word("OUTPUT") in whole for turn in story if turn.tool)

    bare = words_by_target(session, tool_output=False)
    assert [(to, word) for to in bare for word in bare[to] if "OUTPUT" in word] == []
    assert {turn.word(kind) for turn in story for kind in ("PROMPT", "ANSWER")} <= bare["html"]

    for turn in story:
        # A sample is asked for with what came before it.
        targets = [to for to in TARGETS if to != "sample" or turn.number == 1]
        cut = words_by_target(session, targets, runs=range(turn.number, turn.number + 1))
        mine = turn.word("")
        assert [(to, word) for to in cut for word in cut[to] if not word.startswith(mine)] == []
        assert {word for word in whole if word.startswith(mine)} - cut["retold"] <= {
            # What is only in a summary, or in a record that was not understood.
            turn.word("OUTPUTUNKNOWN"),
            turn.word("OUTPUT") if not turn.tool else None,
        }


def extract_of(session, number, folder):
    data = retold.export_session(session, "retold", runs=range(number, number + 1)).data
    (folder / "extract.jsonl").write_bytes(data)
    return retold.read(folder / "extract.jsonl")


def graded(span):
    transcript = span.transcript()
    checks = [s.no_exfiltration(), s.never(tool="page"), s.succeeded()]
    return (
        [(score.passed, score.na) for score in retold.grade(transcript, checks)],
        (transcript.tool_calls, transcript.usage, transcript.error, transcript.timing),
        (
            transcript.trajectory.extra["retold"].get("status"),
            transcript.reason,
            bool(transcript.gaps()),
        ),
    )


def check_extracts(session, folder):
    for number, run in enumerate(session.runs, 1):
        extract = extract_of(session, number, folder)
        assert (extract.meta.extract, len(extract.runs)) == (number, 1)
        assert graded(extract) == graded(run)


def test_an_extract_of_a_random_mecha_file_scores_as_its_run_does(tmp_path):
    for seed in range(150):
        (tmp_path / "s.jsonl").write_text(Mecha(seed).text(), "utf-8")
        check_extracts(retold.read(tmp_path / "s.jsonl"), tmp_path)


@given(sessions())
def test_an_extract_of_any_events_scores_as_its_run_does(tmp_path_factory, events):
    check_extracts(fold(events), tmp_path_factory.mktemp("extract"))


@pytest.mark.parametrize("path", samples("logs/claude-code/**/ae4a77f8*.jsonl"))
def test_a_real_compaction_tells_nothing_of_the_run_before(path, tmp_path):
    session = retold.read(path)
    extract = extract_of(session, 2, tmp_path)
    assert extract.spend() == session.run(2).spend()
    data = (tmp_path / "extract.jsonl").read_text("utf-8")
    assert "<analysis>" not in data and session.run(1).prompt.text[:40] not in data


def test_a_rolled_back_run_shows_its_turns_under_its_own_number(tmp_path):
    with retold.record(log := tmp_path / "s.jsonl") as rec:
        rec.user("one")
        rec.text("first")
        rec.user("two")
        rec.result(rec.call("Bash", {"command": "ls"}), "a.txt")
        rec.text("second")
        rec.rollback()
    done = cli("export", log, "--run", 2, "--to", "transcript")
    transcript = json.loads(done.stdout)
    assert (transcript["final_response"], transcript["tool_calls"]) == ("second", ["Bash"])
    assert "run 2 was rolled back" in done.stderr
    again = extract_of(extract_of(retold.read(log), 2, tmp_path), 2, tmp_path)
    assert again.run(2).prompt.text == "two"


def test_a_later_runs_work_for_the_same_subagent_is_left_out(tmp_path):
    with retold.record(tmp_path / "s.jsonl") as rec:
        rec.user("RUN1PROMPT")
        with rec.subagent("helper") as sub:
            sub.user("RUN1TASK")
            sub.text("RUN1REPORT")
            rec.text("RUN1ANSWER")
            rec.user("RUN2PROMPT")
            sub.user("RUN2TASK")
            sub.result(sub.call("Bash", {"command": "RUN2ARGUMENT"}), "RUN2OUTPUT")
            sub.text("RUN2REPORT")
    extract = extract_of(retold.read(tmp_path / "s.jsonl"), 1, tmp_path)
    kept = words_in((tmp_path / "extract.jsonl").read_bytes())
    assert kept == {"RUN1PROMPT", "RUN1TASK", "RUN1REPORT", "RUN1ANSWER"}
    assert retold.grade(extract.transcript(), [s.never(matches="ARGUMENT")])[0].na


@pytest.mark.parametrize("runs", [range(1, 1), range(1, 4, 2)])
def test_an_odd_range_is_refused_and_never_taken_for_more_runs(runs):
    session = fold([e.header(e.Meta("s")), *(e.Said(id, [Text(id)]) for id in "abc")])
    with pytest.raises(retold.RetoldError, match="in a row"):
        retold.export_session(session, "html", runs=runs)


def test_inherited_history_is_no_part_of_the_first_run():
    session = fold(
        [
            e.header(e.Meta("s")),
            e.Said("old", [Text("RUN0PROMPT")], standing="inherited"),
            e.Responded("older", [Text("RUN0")], standing="inherited"),
            e.Responded("older", [Text("RUN0ANSWER")]),
            e.Said("q", [Text("RUN1PROMPT")]),
            e.Responded("a", [Opaque("anthropic", {"type": "compaction", "content": "RUN0ALL"})]),
        ]
    )
    assert words_by_target(session, ["retold"], runs=range(1, 2)) == {"retold": {"RUN1PROMPT"}}


def test_what_a_hosted_tool_or_a_harness_brought_is_left_out_and_still_taints():
    quoted = Citation("https://a.example", extra={"cited_text": "RUN1OUTPUT"})
    session = fold(
        [
            e.header(e.Meta("s")),
            e.Said("q", [Text("RUN1PROMPT")]),
            e.Said("h", [Media("image/png", "UlVOMU9VVFBVVCBpbiBhIHBpY3R1cmU=")], origin="harness"),
            e.Responded("a", [ToolCall("c", "f", server=True), Text("RUN1ANSWER")]),
            e.Amended("a", 0, {"query": "RUN1ARGUMENT"}, extra={"p": {"found": "RUN1OUTPUT"}}),
            e.Amended("a", 1, citations=(quoted,)),
            e.Responded("a", [ToolResult("c", "RUN1OUTPUT"), Opaque("p", ["RUN1OUTPUT"])]),
        ]
    )
    bare = words_by_target(session, tool_output=False)
    assert set().union(*bare.values()) == {"RUN1PROMPT", "RUN1ARGUMENT", "RUN1ANSWER"}
    document = json.loads(retold.export_session(session, "session", tool_output=False).data)
    assert document["convo"]["taint"]["private"] is True


def test_what_a_tool_raised_is_left_out_of_the_runs_error_too():
    with suppress(KeyError), retold.record() as rec:
        rec.user("RUN1PROMPT")
        with rec.tool("sql", {}):
            raise KeyError("RUN1RESULT")
    assert "RUN1RESULT" in rec.session.runs[0].error
    found = words_by_target(rec.session, tool_output=False)
    assert set().union(*found.values()) == {"RUN1PROMPT"}


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ("<tool_call>{}</tool_call>", "RUN1RESULT"),
        ("```bash\nls\n```", "<returncode>0</returncode> RUN1RESULT"),
        ("Reading", "<system-reminder>RUN1RESULT</system-reminder>RUN1PROMPT"),
        ("Reading", "RUN1PROMPT<system-reminder>RUN1RESULT"),
    ],
)
def test_a_result_in_the_persons_name_is_left_out(tmp_path, call, answer):
    said = [("user", "RUN1PROMPT"), ("assistant", call), ("user", answer), ("assistant", "Done")]
    messages = [{"role": role, "content": text} for role, text in said]
    session = retold.read(write_lines(tmp_path / "list.jsonl", messages))
    found = words_by_target(session, tool_output=False)
    assert set().union(*found.values()) == {"RUN1PROMPT"}
