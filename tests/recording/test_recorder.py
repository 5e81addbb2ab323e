import asyncio
import dataclasses
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retold
from retold import Capabilities, ToolSpec
from retold.formats.log import line_of
from retold.model.blocks import Media
from retold.model.events import Delta


def read_back(rec):
    """The log as a reader finds it, which must be what the recorder had in hand."""
    session = retold.read(rec.session.path)
    assert session.events == rec.session.events
    return session


def texts(messages):
    return [message.text for message in messages]


def test_a_run_by_hand(log):
    with retold.record(log, title="Orders") as rec:
        rec.configure(model="claude-haiku-4-5", system_prompt="Be brief.", top_p=0.5)
        rec.user("Where is order 17?")
        rec.reasoning("Look ")
        rec.reasoning("it up.", signature="sig")
        rec.text("One moment.")
        with rec.tool("lookup", {"order": 17}) as call:
            call.result({"state": "shipped"})
        rec.usage(100, 20)
        rec.data("card", {"order": 17})
        rec.text("It ")
        rec.text("shipped.", citations=["https://example.com/17"])
        rec.usage(150, 5, cache_read_tokens=100)
        rec.metric("hops", 1)
        rec.file("answer.txt", b"shipped")
    session = read_back(rec)
    (run,) = session.runs
    chat, transcript = run.chat(), session.transcript()
    assert [item.type for item in chat.transcript] == ["text", "tool", "data", "text"]
    assert (chat.status, chat.output) == ("completed", "One moment.It shipped.")
    assert chat.transcript[-1].citations[0].url == "https://example.com/17"
    thought = session.history[1].content[0]
    assert (thought.text, thought.signature) == ("Look it up.", "sig")
    assert session.history[2].content[0].text == '{"state":"shipped"}'
    spend = session.spend()
    assert (spend.input_tokens, spend.output_tokens, spend.lower_bound) == (250, 25, False)
    assert spend.cost_usd > 0
    assert (transcript.metrics["hops"], transcript.files) == (1, {"answer.txt": "shipped"})
    assert session.config_covering(0).settings == {"top_p": 0.5}
    assert (session.title, session.problems) == ("Orders", [])
    assert [event.text for event in session.events if type(event) is Delta] == [
        "it up.",
        "shipped.",
    ]


def test_a_prompt_after_an_answer_starts_the_next_run(log):
    with retold.record(log, channel="side") as rec:
        rec.user("one")
        rec.user("and more")
        rec.text("first")
        rec.user("two")
        call = rec.call("lookup")
        rec.result(call, "found")
        rec.user("be quick", steering=True)
        rec.text("second")
        rec.user("three", steering=True)
    runs = read_back(rec).runs
    assert [run.prompt.text for run in runs] == ["one", "two", "three"]
    assert {(run.declared, run.status, run.channel) for run in runs} == {
        (True, "completed", "side")
    }
    assert len({UUID(run.id) for run in runs}) == 3


def test_a_runs_id_is_known_before_anything_is_said(log):
    chosen = uuid4()
    with retold.record(log, run_id=chosen) as rec:
        assert rec.run_id == str(chosen)
        assert [(run.id, run.status) for run in retold.read(log).runs] == [(str(chosen), "pending")]
        rec.user("hi")
    with retold.record(log) as rec:
        learnt = rec.run_id
        rec.user("again")
    assert [run.id for run in read_back(rec).runs] == [str(chosen), learnt]
    for bad, cause in ((chosen, "already has a run"), ("run-1", "must be a UUID")):
        with pytest.raises(retold.RetoldError, match=cause), retold.record(log, run_id=bad):
            pass


def test_where_a_log_goes_and_what_its_session_is_called(tmp_path, home):
    with retold.record(session_id="chat-1") as rec:
        pass
    assert rec.session.path == home / "retold" / "recordings" / "chat-1.jsonl"
    assert read_back(rec).runs == []
    thread = str(uuid4())
    with retold.record(tmp_path / "new" / f"{thread}.jsonl") as rec:
        assert rec.session.meta.id == thread
    with pytest.raises(retold.RetoldError, match="cannot name a file"):
        retold.record(session_id="../elsewhere")


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (ValueError("429 rate limit: connection timed out"), "failed", "subject"),
        (TimeoutError(), "failed", "subject"),
        (retold.InfraError("no sandbox"), "failed", "infra"),
        (KeyboardInterrupt(), "interrupted", "subject"),
        (SystemExit(0), "completed", "subject"),
        (SystemExit(1), "interrupted", "subject"),
    ],
)
def test_an_exception_ends_the_run_by_its_kind(log, error, status, kind):
    with pytest.raises(type(error)), retold.record(log) as rec:
        rec.user("hi")
        rec.text("partial")
        raise error
    (run,) = read_back(rec).runs
    assert (run.status, run.error_kind, texts(run.history)) == (status, kind, ["hi", "partial"])


def test_a_failing_tool_is_on_record_before_its_exception_is_caught(log):
    with retold.record(log) as rec:
        rec.user("hi")
        with pytest.raises(KeyError), rec.tool("lookup"):
            raise KeyError("17")
        ((result,),) = [call.results for call in retold.read(log).calls()]
        assert (result.status, result.text) == ("error", "KeyError: '17'")
        assert result.duration_ms is not None
    assert read_back(rec).runs[0].status == "completed"


def test_a_closed_recorder_refuses(log):
    with retold.record(log) as rec:
        pass
    with pytest.raises(retold.RetoldError, match="closed"):
        rec.user("late")


def test_async_and_cancelled(log):
    async def chat(started):
        async with retold.record(log) as rec:
            rec.user("hi")
            async with rec.tool("slow"):
                started.set()
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(chat(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        async with retold.record(log) as rec:
            rec.user("back")
        return rec

    session = read_back(asyncio.run(main()))
    assert [run.status for run in session.runs] == ["interrupted", "completed"]
    assert [call.status for call in session.calls()] == ["error"]


def test_tools_in_parallel_threads_are_one_batch(log):
    together = threading.Barrier(8)

    def work(n):
        with rec.tool("square", {"n": n}) as call:
            together.wait(60)
            call.result(n * n)

    with retold.record(log) as rec, ThreadPoolExecutor(8) as pool:
        rec.user("go")
        list(pool.map(work, range(64)))
    session = read_back(rec)
    answers = {call.block.arguments["n"]: call.results[0].text for call in session.calls()}
    assert answers == {n: str(n * n) for n in range(64)}
    convo = session.convo.messages
    for asked, answered in zip(convo[1::2], convo[2::2], strict=True):
        assert {block.id for block in asked.content} == {block.call for block in answered.content}


def test_subagents_share_the_log_and_their_taint_reaches_the_parent(log):
    browse = ToolSpec("browse", capabilities=Capabilities(untrusted_input=True))
    with retold.record(log, tools=[browse]) as rec:
        rec.user("research")
        with rec.tool("delegate") as call, rec.subagent("reader", call.id) as sub:
            sub.user("read it")
            sub.result(sub.call("browse"), "a page")
            sub.usage(10, 1)
            sub.subagent("forgotten").user("never closed")
    session = read_back(rec)
    (child,) = session.subagents
    assert (child.title, child.meta.parent.call) == ("reader", call.id)
    assert (child.runs[0].status, child.convo.taint.inferred) == ("completed", False)
    assert child.subagents[0].runs[0].end.status == "completed"
    assert session.convo.taint.untrusted is True
    assert session.spend().input_tokens == 10


def test_rollback_and_compaction_keep_history_and_taint(log):
    mail = ToolSpec("mail", capabilities=Capabilities(private_data=True))
    with retold.record(log, tools=[mail]) as rec:
        rec.user("one")
        rec.text("first")
        rec.user("two")
        secret = rec.call("mail")
        rec.result(secret, "secret")
        rec.rollback()
        assert texts(rec.session.convo.messages) == ["one", "first"]
        rec.user("three")
        rec.result(rec.call("mail"), "more")
        rec.compact("So far.", keep=1)
    session = read_back(rec)
    assert [run.status for run in session.runs] == ["completed", "failed", "completed"]
    assert [message.origin for message in session.convo.messages] == ["summary", "model", "tool"]
    assert len(session.history) == 9
    assert (session.convo.taint.private, session.convo.taint.private_cause) == (True, secret)


TOOLS = [
    ToolSpec("mail", capabilities=Capabilities(private_data=True)),
    ToolSpec("page", capabilities=Capabilities(untrusted_input=True)),
    ToolSpec("send", capabilities=Capabilities(external_send=True)),
    ToolSpec("add", capabilities=Capabilities()),
]


@pytest.mark.parametrize(
    ("read", "batch", "forbidden"),
    [
        ([], ["send"], []),
        (["mail"], ["send", "add"], []),
        (["mail", "page"], ["add", "send", "mail"], ["send"]),
        (["mail"], ["send", "page"], ["send"]),
        ([], ["mail", "page", "send"], ["send"]),
        (["undeclared"], ["send", "add"], ["send"]),
        ([], ["undeclared"], ["undeclared"]),
    ],
)
def test_the_trifecta_rule_across_a_resume(log, read, batch, forbidden):
    with retold.record(log, tools=TOOLS) as rec:
        for name in read:
            rec.result(rec.call(name), "failed", status="error")
    with retold.record(log) as rec:
        assert rec.forbidden(batch) == forbidden
        for name in batch:
            rec.call(name)
        assert [call.name for call in rec.forbidden()] == forbidden


def test_trust_by_result_and_by_hand():
    with retold.Recorder() as rec:
        rec.configure(tools=TOOLS)
        rec.result(rec.call("mail"), "not run", status="denied")
        rec.result(rec.call("page"), "our own page", untrusted=False)
        rec.taint(private=True)
        assert rec.forbidden(["send"]) == []
        rec.result(rec.call("add"), "from outside after all", untrusted=True)
        assert rec.forbidden(["send"]) == ["send"]


@dataclasses.dataclass
class Order:
    note: str
    when: datetime


class Model(pydantic.BaseModel):
    note: str


class Unprintable:
    def __str__(self):
        raise RuntimeError


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


CYCLE = {"name": "loop"}
CYCLE["self"] = CYCLE
WHEN = datetime(2027, 1, 2, tzinfo=UTC)
AWKWARD = [
    ("a\ud83db", "a\ufffdb"),
    (float("nan"), None),
    (b"\xff", "/w=="),
    (Decimal("1.10"), "1.10"),
    ({1: {2}, (3, 4): None}, {"1": [2], "(3, 4)": None}),
    (Order("\udc00", WHEN), {"note": "\ufffd", "when": "2027-01-02T00:00:00Z"}),
    (Model(note="n"), {"note": "n"}),
    (Unprintable(), "<Unprintable>"),
    (CYCLE, {"name": "loop", "self": "…"}),
]


@pytest.mark.parametrize(("value", "expected"), AWKWARD, ids=range(len(AWKWARD)))
def test_any_value_can_be_recorded(log, value, expected):
    with retold.record(log) as rec:
        rec.user(value)
        with rec.tool("t\ud800", {"v": value}) as call:
            call.result(value)
        rec.data("card", {"v": value})
        rec.configure(setting=value, system_prompt="\ud800")
    session = read_back(rec)
    assert session.problems == []
    assert next(session.calls()).block.arguments == {"v": expected}
    assert session.runs[0].chat().emitted[0].payload == {"v": expected}


def test_values_that_would_cost_a_line_do_not(log):
    with retold.record(log) as rec:
        rec.user("look", Media("image/png", b"png", name="\ud800"))
        rec.data("deep", nested(5000))
        rec.data("changed", payload := {"n": 1})
        payload["n"] = 2
        rec.metric("loss", float("nan"))
        with pytest.raises(retold.RetoldError, match="input_tokens"):
            rec.usage("many")
    session = read_back(rec)
    assert session.history[0].content[1].data == "cG5n"
    assert session.runs[0].data[1].payload == {"n": 1}
    assert [problem.message for problem in session.problems] == ["the metric loss is nan; left out"]


STEPS = {
    "user": lambda rec: rec.user("u"),
    "steer": lambda rec: rec.user("s", steering=True),
    "text": lambda rec: rec.text("t"),
    "reasoning": lambda rec: rec.reasoning("r"),
    "call": lambda rec: rec.call("mail"),
    "tool": lambda rec: rec.result(rec.call("page")),
    "data": lambda rec: rec.data("d", {}),
    "usage": lambda rec: rec.usage(1, 1),
    "end": lambda rec: rec.end_run(),
    "fail": lambda rec: rec.end_run(ValueError()),
    "rollback": lambda rec: rec.rollback(),
    "compact": lambda rec: rec.compact("c", keep=1),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=25))
def test_any_order_of_steps_gives_declared_runs_that_end(steps):
    lines = []
    with retold.Recorder(lambda event: lines.append(line_of(event))) as rec:
        for step in steps:
            STEPS[step](rec)
    session = rec.session
    assert session.problems == []
    assert all(run.declared and run.end.status for run in session.runs)
    assert [event.seq for event in session.events] == list(range(1, len(lines) + 1))
    assert session.spend().input_tokens == steps.count("usage")
    assert "".join(texts(session.history)).count("t") == steps.count("text")


def test_a_call_that_is_waiting_counts_for_one_asked_about_alone():
    with retold.Recorder() as rec:
        rec.configure(tools=TOOLS)
        rec.call("mail")
        rec.call("page")
        assert rec.forbidden(["send"]) == ["send"]


def test_a_new_run_does_not_take_over_an_old_runs_call(log):
    for prompt in ("one", "two"):
        with retold.record(log) as rec:
            rec.user(prompt)
            rec.text(None)
            rec.call("lookup", id="1")
    assert [(len(list(run.calls())), run.chat().output) for run in rec.session.runs] == [
        (1, None)
    ] * 2


def test_a_recorder_shows_only_what_is_documented():
    shown = [name for name in dir(retold.Recorder()) if not name.startswith("_")]
    manual = (Path(__file__).parents[2] / "docs" / "recording.md").read_text()
    assert [name for name in shown if not getattr(retold.Recorder, name).__doc__] == []
    assert [name for name in shown if not re.search(rf"[`. ]{name}[`(]", manual)] == []
