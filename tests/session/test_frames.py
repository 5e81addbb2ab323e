"""Live equals fetched: after every event, for recorded traffic and for random runs."""

import asyncio
from contextlib import aclosing
from random import Random

import pytest
from filelock import FileLock
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from streams import View, as_live, plain
from support import samples

import retold
from retold.formats.log import lines_of, lock_path
from retold.model import events as e
from retold.model.blocks import Citation, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.session import frames as framing
from retold.session.chat import chat_items
from retold.session.fold import Fold, fold
from retold.session.frames import Framer, frames

OPENING = [
    e.header(e.Meta("s")),
    e.Configured(Config(tool_specs=[ToolSpec("card", emit=True)])),
    e.RunStarted("r0"),
]
PRIVATE = "private-"
WORDS = ["", "a", "bc ", "é\n\n", "\u2028"]
ARGUMENTS = [None, {"query": "q"}, {"n": 1}, {"n": True}, [1]]
STATUSES = ["ok", "error", "denied"]


def random_session(random):
    """Any events at all, in any order, with a lean towards those that a recorder writes."""
    pick = random.choice

    def pages():
        return tuple(Citation(pick(["u", "v", None])) for _ in range(pick([0, 1, 2])))

    def call():
        return f"{PRIVATE}{pick('abc')}"

    def result():
        return ToolResult(call(), PRIVATE, pick(STATUSES), citations=pages())

    def block():
        search = ToolCall(call(), "web_search", pick(ARGUMENTS), server=True)
        tools = [ToolCall(call(), "look", [PRIVATE]), ToolCall(call(), "card", pick(ARGUMENTS))]
        return pick(
            [*[Text(pick(WORDS), pages())] * 3, Reasoning(PRIVATE), search, *tools, result()]
        )

    events, said = list(OPENING), ["m0"]
    for n in range(1, random.randint(2, 50)):
        some, index = pick([said[-1], *said[-3:]]), random.randint(-1, 3)
        content = [block() for _ in range(random.randint(0, 3))]
        turns = [e.RunStarted(f"r{n}"), e.Said(f"u{n}", [Text(PRIVATE)]), e.RunEnded()]
        choices = [
            *[e.Responded(f"m{n}", content)] * 3,
            *[e.Responded(some, content)] * 2,
            *[e.Delta(some, pick([0, 1]), pick(WORDS))] * 3,
            *[e.Returned(f"t{n}", result())] * 2,
            *[e.Responded(said[-1], [block()])] * 3,
            e.Delta(some, index, pick(WORDS)),
            e.Responded(some, error="down", standing="withdrawn"),
            e.Amended(some, index, pick(ARGUMENTS), citations=pages()),
            e.Amended(some, index, block=block()),
            e.ResultAmended(call(), pick(STATUSES)),
            e.Emitted("chart", {"n": n}),
            e.Rewritten(pick(["truncating", "summarising"]), some),
            e.Responded(f"x{n}", [Text(PRIVATE)], subagent="child"),
            pick([*turns, e.RunEnded("completed"), e.RunEnded("failed", "down")]),
        ]
        events.append(pick(choices))
        if getattr(events[-1], "id", None) == f"m{n}":
            said.append(f"m{n}")
    return events


SESSIONS = st.integers().map(Random).map(random_session)


def assert_agree_throughout(events):
    framer, folding, view, cursors = Framer(), Fold(), View(), []
    for event in events:
        folding.feed(event)
        for frame in framer.feed(event):
            view.apply(frame)
            cursors.append(frame.id)
            if frame.kind == "done":
                run = next(r for r in folding.session.runs[::-1] if r.id == frame.run_id)
                assert run.chat().status == "completed"
                assert view.transcript(run.id) == as_live(run.chat().transcript)
        if framer.open:
            run = folding.session.runs[-1]
            assert repr(sorted_keys(view.transcript(run.id))) == repr(
                sorted_keys(as_live(chat_items(run)))
            )
    assert len(set(cursors)) == len(cursors)


def sorted_keys(items):
    """For comparing as text, since to Python 1 equals True."""
    return [sorted(item.items()) for item in items]


@settings(max_examples=500, phases=[Phase.generate])
@given(SESSIONS)
def test_a_client_holds_the_fetched_items_after_every_event(events):
    assert_agree_throughout(events)
    assert PRIVATE not in str(plain(list(frames(events))))


@settings(max_examples=60, phases=[Phase.generate])
@given(SESSIONS, st.data())
def test_random_disconnects_from_a_growing_log_lose_and_double_nothing(
    tmp_path_factory, events, data
):
    events = [*events, e.RunEnded("completed")]
    whole, expected = b"".join(lines_of(events)), list(frames(events))
    path = tmp_path_factory.mktemp("logs") / "log.jsonl"
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=4)))
    got = []

    async def listen(count):
        async with aclosing(retold.follow(path, after=got[-1].id if got else "0")) as stream:
            while len(got) < count:
                got.append(await asyncio.wait_for(anext(stream), 60))

    with FileLock(lock_path(path)), path.open("ab", buffering=0) as file:
        for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True):
            file.write(whole[start:end])
            framer = Framer()
            ready = sum(len(framer.feed(event)) for event in events[: whole[:end].count(b"\n")])
            asyncio.run(listen(data.draw(st.integers(len(got), ready))))
        asyncio.run(listen(len(expected)))
    assert got == expected


@pytest.mark.parametrize("path", samples("providers/*.har", "awkward/*.jsonl"))
def test_live_equals_fetched_for_recorded_traffic(path):
    session, view = retold.read(path), View()
    if len(session.events) < 1000:
        assert_agree_throughout(session.events)
    for frame in frames(session.events):
        view.apply(frame)
    assert list(view.segments) == [run.id for run in session.runs]
    for run in session.runs:
        chat = run.chat()
        if path.suffix == ".har":
            ends = {"completed": "done", "failed": "failure", "pending": None}
            assert view.outcomes.get(run.id) == ends[chat.status]
        if chat.status != "failed":
            assert view.transcript(run.id) == as_live(chat.transcript)


def outline(*events):
    return [
        (
            frame["kind"],
            *(frame[key] for key in ("segment", "seq", "text", "status") if key in frame),
        )
        for frame in plain(list(frames([*OPENING, *events])))
    ]


def test_a_retry_wipes_only_its_own_model_call():
    assert outline(
        e.Responded("a", [Text("One"), ToolCall("c", "look", {})]),
        e.Returned("t", ToolResult("c")),
        e.Responded("b", [Text("")]),
        e.Delta("b", 0, "Tw"),
        e.Responded("b", error="overloaded", standing="withdrawn"),
        e.Responded("c", [Text("Two")]),
        e.RunEnded("completed"),
    ) == [
        *[("reset", 0, 0), ("token", 0, 1, "One"), ("tool_start", 0, 2), ("tool_end", "ok")],
        *[("reset", 1, 0), ("token", 1, 1, "Tw"), ("reset", 1, 0), ("token", 1, 1, "Two")],
        ("done",),
    ]


def test_an_empty_run_opens_before_it_is_done():
    assert outline(e.RunEnded("completed")) == [("reset", 0, 0), ("done",)]


def test_no_tool_spins_after_a_failure():
    ending = outline(e.Responded("a", [ToolCall("c", "look", {})]), e.RunEnded("interrupted"))
    assert ending[-2:] == [("tool_end", "error"), ("failure",)]


@pytest.mark.parametrize(
    ("error", "public"),
    [
        ("overloaded", "overloaded"),
        (f"bad key sk-ant-{'a1' * 12}", "bad key [REDACTED]"),
        ("call toolu_0123 has no result", "call [REDACTED] has no result"),
        ('Traceback (most recent call last):\n  File "/srv/a.py"\nKeyError: 1\n', "KeyError: 1"),
        ("x" * 5000, "x" * 1000),
    ],
    ids=["plain", "key", "call", "traceback", "long"],
)
def test_an_error_is_made_fit_to_send_live_and_fetched(error, public):
    call = ToolCall("toolu_0123", "look", {})
    events = [*OPENING, e.Responded("a", [call]), e.RunEnded("failed", error)]
    assert list(frames(events))[-1].message == fold(events).runs[0].chat().error == public


def test_each_call_of_a_long_message_is_looked_at_a_few_times(monkeypatch):
    looked, item_of, calls = [], framing.item_of, range(300)
    monkeypatch.setattr(framing, "item_of", lambda call: looked.append(call) or item_of(call))
    sent = outline(
        *[e.Responded("a", [b]) for n in calls for b in (Text("x"), ToolCall(str(n), "look"))],
        *[e.Amended("a", 2 * n + 1, {"n": n}) for n in calls],
        *[e.Returned(f"t{n}", ToolResult(str(n))) for n in reversed(calls)],
        e.RunEnded("completed"),
    )
    assert sent.count(("tool_end", "ok")) == len(calls)
    assert len(looked) <= 5 * len(calls)
