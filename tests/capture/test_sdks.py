"""The official SDKs, through the shared clients and through the proxy."""

import asyncio
import json
import sys
import threading

import anthropic
import openai
import pytest
import sdk_agents
from google import genai
from mock_provider import Reply
from sdk_agents import shop
from support import cli

import retold
from retold.capture.clients import answered_by
from retold.capture.tape import Tape
from retold.recording.faults import failure_behind


def check(session, question):
    (run,) = session.runs
    assert (run.status, run.prompt.text, session.problems) == ("completed", question, [])
    assert [message.origin for message in session.history] == ["person", "model", "tool", "model"]
    assert session.history == session.convo.messages and not session.rewrites
    (call,) = session.calls()
    assert (call.block.name, call.block.arguments) == ("lookup", {"order": question})
    assert f"{question} has shipped" in call.results[0].text
    assert run.chat().output == f"Order {question} is on its way."
    (config,) = session.configs
    assert (config.system_prompt, config.tools) == ("Be brief.", ["lookup"])
    assert config.provider == question.partition("-")[0]
    spend = session.spend()
    assert (spend.input_tokens, spend.output_tokens, spend.lower_bound) == (30, 10, False)


def client_for(mode):
    return retold.async_http_client() if mode == "async" else retold.http_client()


@pytest.mark.parametrize("way", sdk_agents.WAYS, ids="-".join)
def test_through_the_client_and_back_from_the_tape(serve, log, way):
    mock = serve(shop)
    with retold.record(log):
        answer = sdk_agents.ask(*way, client_for(way[1]))
    session = retold.read(log)
    check(session, "-".join(way))
    assert answer == session.runs[0].chat().output

    tape = Tape(session.events)
    assert [tape.ask(each).body for each in tape.exchanges] == [seen.body for seen in mock.requests]
    answers = {each.fingerprint: tape.answer(each) for each in tape.exchanges}
    with answered_by(lambda ask: answers[ask.fingerprint]), retold.Recorder() as again:
        assert sdk_agents.ask(*way, client_for(way[1])) == answer
    check(again.session, "-".join(way))
    assert len(mock.requests) == 2


def test_pydantic_ai_through_the_client(serve, log):
    serve(shop)
    with retold.record(log):
        sdk_agents.ask_pydantic_ai(retold.async_http_client())
    check(retold.read(log), "openai-pydantic-ai")


def test_all_at_once_through_the_proxy(serve, tmp_path):
    serve(shop)
    done = cli("record", "-o", tmp_path / "logs", "--", sys.executable, sdk_agents.__file__)
    questions = [*map("-".join, sdk_agents.WAYS), "openai-pydantic-ai"]
    assert json.loads(done.stdout) == [f"Order {each} is on its way." for each in questions]
    assert f"recorded 17 conversations in {tmp_path / 'logs'}" in done.stderr
    sessions = {s.title: s for s in map(retold.read, (tmp_path / "logs").glob("*.jsonl"))}
    assert sorted(sessions) == sorted(questions)
    for question, session in sessions.items():
        check(session, question)


def test_200_conversations_on_one_client(serve, tmp_path):
    together = threading.Barrier(200)

    def all_in_flight(seen):
        together.wait(120)
        return shop(seen)

    async def converse(question, http):
        async with retold.record(tmp_path / f"{question}.jsonl"):
            await sdk_agents.on_openai(question, True, True, http)

    async def main():
        async with retold.async_http_client() as http:
            await asyncio.gather(*(converse(f"openai-{n}", http) for n in range(200)))

    serve(all_in_flight)
    asyncio.run(main())
    for n in range(200):
        check(retold.read(tmp_path / f"openai-{n}.jsonl"), f"openai-{n}")


HI = [{"role": "user", "content": "hi"}]


def test_a_retry_by_the_sdk_is_no_second_prompt(serve, log):
    soon = {"retry-after-ms": "1"}
    serve([Reply(status=529, headers=soon), Reply("half", cut=20, abort=True), "Hello."])
    client = anthropic.Anthropic(http_client=retold.http_client())
    with retold.record(log):
        client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=HI)
    session = retold.read(log)
    assert [attempt.error_kind for attempt in session.attempts] == ["infra", "infra", None]
    assert [message.text for message in session.convo.messages] == ["hi", "Hello."]
    assert [run.status for run in session.runs] == ["completed"]

    tape = Tape(session.events)
    answers = [tape.answer(each) for each in tape.exchanges]
    assert [(a.status, a.failure) for a in answers] == [
        (529, None),
        (200, "RemoteProtocolError"),
        (200, None),
    ]
    with answered_by(lambda ask: answers.pop(0)):
        reply = client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=HI)
    assert (reply.content[0].text, answers) == ("Hello.", [])


def fail_on_anthropic(http):
    client = anthropic.Anthropic(http_client=http, max_retries=0)
    list(client.messages.create(model="m", max_tokens=9, messages=HI, stream=True))


def fail_on_openai(http):
    client = openai.OpenAI(http_client=http, max_retries=0)
    list(client.chat.completions.create(model="m", messages=HI, stream=True))


def fail_on_gemini(http):
    client = genai.Client(http_options={"httpx_client": http})
    list(client.models.generate_content_stream(model="m", contents="hi"))


@pytest.mark.parametrize("ask", [fail_on_anthropic, fail_on_openai, fail_on_gemini])
@pytest.mark.parametrize(
    ("reply", "kind", "retryable"),
    [
        (Reply(status=429, headers={"retry-after": "7"}), "infra", True),
        (Reply(status=401), "infra", False),
        (Reply(status=400), "subject", False),
        (Reply("so far", error="overloaded_error"), "infra", True),
        (Reply("one two three", cut=2, abort=True), "infra", True),
    ],
    ids=["429", "401", "400", "in the stream", "dropped"],
)
def test_an_sdks_exception_ends_the_run_by_its_kind(serve, log, ask, reply, kind, retryable):
    serve([reply])
    with pytest.raises(RuntimeError) as raised, retold.record(log):
        try:
            ask(retold.http_client())
        except Exception as error:
            raise RuntimeError("the agent gave up") from error
    (run,) = retold.read(log).runs
    assert (run.status, run.error_kind, run.attempts[0].error_kind) == ("failed", kind, kind)
    failure = failure_behind(raised.value)
    assert (failure.retryable, failure.retry_after) == (retryable, 7 if reply.headers else None)
