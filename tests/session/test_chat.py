"""The fetched chat, rule by rule."""

import msgspec
from promptjuggler import PromptRun

from retold.model import events as e
from retold.model.blocks import Citation, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.usage import Usage
from retold.session.fold import fold

A, B = "https://a.example", "https://b.example"


def chat(*events):
    start = [
        e.Configured(Config(tool_specs=(ToolSpec("card", emit=True),))),
        e.Said("q", [Text("q")]),
    ]
    fetched = fold([*start, *events]).runs[-1].chat()
    assert PromptRun.from_json(msgspec.json.encode(fetched).decode()).status == fetched.status
    return msgspec.to_builtins(fetched)


def text(content, *citations):
    return {"type": "text", "content": content, "citations": list(citations)}


def tool(name, status, queries=(), citations=()):
    return {
        "type": "tool",
        "name": name,
        "status": status,
        "queries": list(queries),
        "citations": list(citations),
    }


def test_only_a_tool_or_data_separates_prose():
    cited = Text(
        "lo", (Citation(A), Citation(B, "B"), Citation(A, "later"), Citation(None, "a file"))
    )
    fetched = chat(
        e.Responded("1", [Text("Hel"), Reasoning("hm"), cited]),
        e.Responded(
            "2", [Text("."), ToolCall("c", "f", {"secret": 1}), ToolCall("d", "card", {"n": 1})]
        ),
        e.Returned("r", ToolResult("c", "private", "denied")),
        e.Responded("3", [Text(""), Text("Bye")]),
    )
    assert fetched["transcript"] == [
        text("Hello.", {"title": A, "url": A}, {"title": "B", "url": B}),
        tool("f", "error"),
        {"type": "data", "tool": "card", "payload": {"n": 1}},
        text("Bye"),
    ]
    assert (fetched["output"], fetched["emitted"]) == (
        "Hello.Bye",
        [{"tool": "card", "payload": {"n": 1}}],
    )


def test_data_sits_where_it_came_even_inside_streamed_text():
    fetched = chat(
        e.Responded("1", [Text("a")]),
        e.Delta("1", 0, "b"),
        e.Emitted("x", {}),
        e.Delta("1", 0, "c"),
    )
    assert [item.get("content") for item in fetched["transcript"]] == ["ab", None, "c"]


def test_only_the_built_in_search_shows_queries_and_citations():
    found = (Citation(A, "A"),)
    calls = [
        ToolCall("s", "web_search", {"query": "q"}, server=True),
        ToolCall("o", "web_search", {"query": "mine"}),
    ]
    fetched = chat(
        e.Responded("1", [*calls, ToolResult("s", citations=found)]),
        e.Returned("r", ToolResult("o", citations=found)),
    )
    assert fetched["transcript"] == [
        tool("web_search", "ok", ["q"], [{"title": "A", "url": A}]),
        tool("web_search", "ok"),
    ]


def test_a_pending_run_shows_its_part_and_a_finished_one_may_keep_a_pending_tool():
    call = e.Responded("1", [ToolCall("c", "f", {})])
    pending, finished = chat(call), chat(call, e.RunEnded("completed"))
    assert (pending["status"], pending["finishedAt"], pending["output"], pending["tokenUsage"]) == (
        "pending",
        None,
        None,
        None,
    )
    assert pending["transcript"] == finished["transcript"] == [tool("f", "pending")]


def test_a_retry_wipes_its_attempt_and_leaves_its_error():
    fetched = chat(
        e.Responded("1", [Text("par")], usage=Usage(5, 1)),
        e.Responded("1", error="overloaded", standing="withdrawn"),
        e.Responded("2", [Text("whole")], usage=Usage(9, 5, 2, 3, reasoning_tokens=1)),
    )
    assert (fetched["status"], fetched["output"], fetched["error"]) == (
        "completed",
        "whole",
        "overloaded",
    )
    assert fetched["tokenUsage"] == {
        "input": 9,
        "inputCached": 2,
        "inputCacheWrite": 3,
        "output": 5,
        "reasoning": 1,
        "total": 14,
    }


def test_a_failed_run_is_empty_but_keeps_its_usage():
    fetched = chat(
        e.Responded("1", [Text("a"), ToolCall("d", "card", {})], usage=Usage(9, 5)),
        e.Responded("2", error="down"),
    )
    assert (fetched["status"], fetched["output"], fetched["emitted"], fetched["transcript"]) == (
        "failed",
        None,
        [],
        [],
    )
    assert (fetched["error"], fetched["tokenUsage"]["total"]) == ("down", 14)
