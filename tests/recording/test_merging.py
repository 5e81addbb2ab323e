"""What an app records by hand beside what is captured: each fact once, and none lost."""

import pytest
from mock_provider import Reply
from openai import OpenAI

import retold
from retold import Capabilities, ToolSpec


@pytest.fixture
def asking(serve):
    """Start a provider with this script. Texts in capitals are the model's."""

    def start(*script):
        serve(script)
        client = OpenAI(http_client=http)

        def ask(*messages, **options):
            listed = [said(each) if isinstance(each, str) else each for each in messages]
            return client.chat.completions.create(model="gpt-5", messages=listed, **options)

        return ask

    with retold.http_client() as http:
        yield start


def said(text):
    return {"role": "assistant" if text.isupper() else "user", "content": text}


def turns(log):
    return [(run.prompt and run.prompt.text, run.chat().output) for run in retold.read(log).runs]


def test_an_exchange_told_again_afterwards_is_there_once_and_a_real_repeat_twice(asking, log):
    ask = asking("OK\n")
    with retold.record(log) as rec:
        ask("yes")
        rec.user("yes")
        rec.text("OK", citations=["https://example.com"])
        rec.user("yes")
        rec.text("OK")
    assert turns(log) == [("yes", "OK\n"), ("yes", "OK")]
    assert rec.session.runs[0].chat().transcript[0].citations[0].url == "https://example.com"


def test_a_captured_stream_that_is_passed_on_by_hand_is_there_once(asking, log):
    ask = asking(Reply("A A B", reasoning="let me think"))
    with retold.record(log) as rec:
        rec.user("q")
        for chunk in ask("q", stream=True):
            rec.reasoning(getattr(chunk.choices[0].delta, "reasoning_content", None))
            rec.text(chunk.choices[0].delta.content)
        rec.text(" B")
    assert turns(log) == [("q", "A A B B")]
    assert [[b.text for b in m.content] for m in rec.session.history[1:]] == [
        ["let me think", "A A B"],
        [" B"],
    ]


@pytest.mark.parametrize("stream", [False, True], ids=["reported", "unreported"])
def test_usage_told_by_hand_for_a_captured_request_counts_once(asking, log, stream):
    ask = asking(Reply("A", usage=(10, 5)))
    with retold.record(log) as rec:
        list(ask("q", stream=stream))
        rec.usage(10, 5, cost_usd=0.25)
        spend = rec.session.spend()
        assert (spend.input_tokens, spend.cost_usd, len(rec.session.attempts)) == (10, 0.25, 1)
        rec.usage(10, 5)
    assert retold.read(log).spend().input_tokens == 20


@pytest.mark.parametrize("history", [(), ("a", "A")])
def test_a_turn_by_hand_that_the_next_request_leaves_out_stands(asking, log, history):
    ask = asking(*history[1:], "C")
    with retold.record(log) as rec:
        if history:
            ask("a")
        rec.user("hello")
        rec.text("WELCOME")
        ask(*history, "c")
    assert turns(log)[-2:] == [("hello", "WELCOME"), ("c", "C")]


def test_a_prompt_that_was_never_sent_does_not_swallow_the_next_runs(asking, log):
    ask = asking("B")
    with retold.record(log) as rec:
        rec.user("a")
    with retold.record(log):
        ask("b")
    assert turns(log) == [("a", None), ("b", "B")]


def test_a_prompt_that_the_request_wraps_is_one_prompt_after_a_word_by_hand(asking, log):
    ask = asking("A")
    with retold.record(log) as rec:
        rec.user("why?")
        rec.text("Let me see. ")
        ask("Given this page: why?")
    assert turns(log) == [("why?", "Let me see. A")]


def test_a_tool_that_is_only_timed_gets_its_result_from_the_next_request(asking, log):
    ask = asking(Reply(calls=[("lookup", {})]), "DONE")
    with retold.record(log) as rec:
        message = ask("q").choices[0].message
        with rec.tool("lookup"):
            pass
        ask(
            "q", message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "x"}
        )
    session = retold.read(log)
    ((result,),) = [call.results for call in session.calls()]
    assert (result.text, result.duration_ms is None, session.rewrites) == ("x", False, [])


def test_the_guard_takes_calls_as_the_sdks_give_them(asking, log):
    from anthropic.types import ToolUseBlock
    from google.genai.types import FunctionCall

    ask = asking(Reply(calls=[("mail", {}), ("send", {})]))
    tools = [
        ToolSpec("mail", capabilities=Capabilities(private_data=True, untrusted_input=True)),
        ToolSpec("send", capabilities=Capabilities(external_send=True)),
    ]
    with retold.record(log, tools=tools) as rec:
        names = ("mail", "send")
        for calls in (
            ask("q").choices[0].message.tool_calls,
            [ToolUseBlock(type="tool_use", id="t", name=name, input={}) for name in names],
            [FunctionCall(name=name) for name in names],
        ):
            assert rec.forbidden(calls) == calls[1:]
        assert (rec.forbidden("send"), rec.forbidden("mail")) == (["send"], [])
        with pytest.raises(retold.RetoldError, match="names no tool"):
            rec.forbidden([17])
