"""A provider that fails, through its own SDK, and the schedule that backs off from it."""

import os
import time

import pytest
from mock_provider import MockProvider, Reply
from support import cli

from retold.evals.reading.results import Case, Variant
from retold.evals.running.job import CaseOutcome, Retry, Task
from retold.evals.running.schedule import Limits, Schedule

AGENT = """
    from anthropic import Anthropic
    client = Anthropic(http_client=retold.http_client(), max_retries=0)
    MODEL = "claude-haiku-4-5"
    def agent(sample, cx):
        messages = [{"role": "user", "content": f"Answer this: {sample.prompt}"}]
        try:
            reply = client.messages.create(model=MODEL, max_tokens=9, messages=messages)
        except Exception:
            if sample.id == "swallowed":
                return "Sorry."
            raise
        return reply.content[0].text
    ids = os.environ["IDS"].split()
    e = Eval("e", agent, samples(*ids), [s.contains("yes"), s.cost_within(0.05)])
"""
FAILURES = {
    "429": Reply(status=429, error="rate_limit_error", headers={"retry-after": "1"}),
    "500": Reply(status=500, error="api_error"),
    "swallowed": Reply(status=500, error="api_error", headers={"retry-after": "1"}),
    "401": Reply(status=401, error="authentication_error"),
    "400": Reply(status=400, error="invalid_request_error"),
}


def test_outages_are_retried_and_never_held_against_the_subject(bench):
    """`429` and `500` fail for ever at first, and for a while when the eval is resumed."""
    asked, patience = {id: [] for id in ("fine", *FAILURES)}, [99]

    def answer(seen):
        times = asked[id := seen.prompt.split()[-1]]
        times.append(time.monotonic())
        return FAILURES[id] if id in FAILURES and len(times) <= patience[0] else "yes"

    bench.write(AGENT)
    with MockProvider(answer) as mock:
        env = os.environ | mock.env | {"IDS": " ".join(asked)}
        summary, cases = bench.run("--retries", 1, "--min-pass", 0.5, status=3, env=env)
        assert {key[2:]: (case["verdict"], case["attempts"]) for key, case in cases.items()} == {
            "fine": ("passed", 1),
            "400": ("failed", 1),
            "401": ("na", 1),
            **dict.fromkeys(("429", "500", "swallowed"), ("na", 2)),
        }
        assert all(asked[id][1] - asked[id][0] >= 1 for id in ("429", "swallowed"))
        assert summary["pass_rate"] == 0.5

        patience[0] = 3
        summary, cases = bench.run("--resume", "--min-pass", 0.8, "--max-na", 1, env=env)
    assert [summary[name] for name in ("passed", "failed", "na")] == [4, 1, 1]
    assert [len(times) for times in asked.values()] == [1, 4, 4, 4, 2, 1]


def test_the_cost_of_a_retried_attempt_is_kept(bench):
    bench.write("""
        def agent(sample, cx):
            note("attempt")
            cx.recorder.usage(100, 10, cost_usd=0.25)
            if len(Path(__file__).with_name("notes").read_text().split()) == 1:
                raise InfraError("the sandbox did not start")
            return "yes"
        e = Eval("e", agent, samples(1), [s.cost_within(0.3)])
    """)
    summary, cases = bench.run()
    assert (summary["retries"], cases["e/1"]["cost_usd"], cases["e/1"]["input_tokens"]) == (
        1,
        0.5,
        200,
    )


def tasks(count):
    return [Task(Case(n, Variant("e"), str(n)), b"") for n in range(count)]


FINE = CaseOutcome(0, b"", "passed")


def test_a_rate_limit_pauses_all_and_halves_the_width_once():
    schedule = Schedule(tasks(100), Limits(8))
    for task in schedule.take(8, 0):
        schedule.settle(task, CaseOutcome(0, b"", "na", retry=Retry(30, throttled=True)), 0)
    assert schedule.width == 4 and schedule.take(8, 29.9) == []
    assert [(task.case.number, task.attempt) for task in schedule.take(8, 30)] == [(0, 1)]
    while taken := schedule.take(1, 31):
        schedule.settle(taken[0], FINE, 31)
    assert schedule.width == 8 and schedule.finished


@pytest.mark.parametrize("retry", [Retry(), Retry(throttled=True), Retry(86400, True)])
def test_a_lasting_outage_ends_soon_with_every_case_tried(retry):
    schedule, now, attempts, ended = Schedule(tasks(1000), Limits()), 0.0, 0, set()
    while not schedule.finished:
        taken = schedule.take(1, now)
        now += 0 if taken else 0.1
        for task in taken:
            attempts += 1
            if not schedule.settle(task, CaseOutcome(0, b"", "na", retry=retry), now).retry:
                ended.add(task.case.number)
    assert len(ended) == 1000 and attempts < 1200 and now < 600


KEYLESS = """
    URL, ASKED = os.environ["URL"], {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    def agent(sample, cx):
        if sample.id == "openai":
            from openai import OpenAI
            OpenAI(base_url=URL)
        if sample.id == "anthropic":
            from anthropic import Anthropic
            Anthropic(base_url=URL).messages.create(max_tokens=9, **ASKED)
        if sample.id == "google":
            from google import genai
            genai.Client(http_options={"base_url": URL})
        if sample.id == "variable":
            os.environ["OPENAI_API_KEY"]
        raise ValueError("Missing credentials")
    ids = "openai", "anthropic", "google", "variable", "words"
    e = Eval("e", agent, samples(*ids), [s.non_empty()])
"""


def test_an_sdk_without_its_key_is_not_the_subjects_failure(bench):
    bench.write(KEYLESS)
    with MockProvider() as mock:
        _, cases = bench.run("-j", 2, status=3, env=os.environ | {"URL": mock.url})
    found = [(case["verdict"], case["attempts"]) for case in cases.values()]
    assert (found, mock.requests) == ([("na", 1)] * 4 + [("failed", 1)], [])


def test_a_file_that_builds_its_client_at_import_loads_without_a_key(bench):
    bench.write("""
        key = os.environ["OPENAI_API_KEY"]
        e = Eval("e", lambda sample, cx: note("ran") or "yes", samples(1), [s.non_empty()])
    """)
    summary, _ = bench.run("--model", "gpt-5", status=3)
    assert summary["skipped"] == 1
    _, cases = bench.run(status=3)
    assert "OPENAI_API_KEY" in cases["e/1"]["error"] and not bench.notes
    bench.run("--resume", env=os.environ | {"OPENAI_API_KEY": "k"})
    cli("score", bench.out)
