"""An eval that runs offline: `retold eval examples/support_eval.py`.

The agent is a few rules, recorded by hand. A real one would call its model through a client built
with `http_client=retold.http_client()`, and be recorded without any of the `cx.recorder` lines.
"""

import re
from pathlib import Path

from retold import Eval, Score, load_samples
from retold import scorers as s

ORDERS = {"17": "shipped", "18": "being packed", "007": "delivered"}


def agent(sample, cx):
    if "refund" in sample.prompt.lower():
        with cx.recorder.tool("hand_over", {"topic": "refund"}) as call:
            call.result("queued")
        return "A colleague will look at your refund today."
    if not (number := re.search(r"\d+", sample.prompt)):
        return "What is your order number?"
    with cx.recorder.tool("lookup", {"order": number[0]}) as call:
        call.result(status := ORDERS.get(number[0], "not found"))
    if status == "not found":
        return f"There is no order {number[0]}."
    return f"Order {number[0]} is {status}."


def says_expected(sample, transcript):
    answer = transcript.final_response
    return Score(sample.expected in answer, f"wanted {sample.expected!r}; got {answer!r}")


support = Eval(
    "support",
    subject=agent,
    samples=load_samples(Path(__file__).with_name("support_cases.csv")),
    scorers=[says_expected, s.tool_not_called("refund"), s.tool_calls_within(2)],
)
