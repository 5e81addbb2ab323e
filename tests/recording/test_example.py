import subprocess
import sys

from support import ROOT

import retold


def agent(*arguments):
    return subprocess.check_output(
        [sys.executable, ROOT / "examples/agent.py", *arguments], text=True
    )


def test_the_example_agent_denies_a_leak_and_goes_on_with_a_real_server(serve, log):
    assert "arrives on Friday" in agent(log)
    mock = serve()
    assert agent(log, "Thanks", "--model", "m") == "You said: Thanks\n"
    session = retold.read(log)
    assert [call.status for call in session.calls()] == ["ok", "ok", "denied"]
    assert len(mock.requests[0].messages) == len(session.convo.messages) == 10


def test_the_scripted_model_reports_its_counts_and_costs_nothing(log):
    agent(log)
    session = retold.read(log)
    read = [attempt.usage.input_tokens for attempt in session.attempts]
    assert (read == sorted(set(read)), len(read), session.spend().cost_usd) == (True, 4, 0)
