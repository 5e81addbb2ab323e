"""CASES instant cases, each with three recorded calls and three scorers."""

import os

from retold import Eval, Sample
from retold import scorers as s


def agent(sample, cx):
    for tool in ("search", "lookup", "reply"):
        cx.recorder.result(cx.recorder.call(tool, {"order": sample.id}), f"{tool} done")
    return f"Order {sample.id} has shipped."


instant = Eval(
    "instant",
    agent,
    [Sample(str(n), f"Where is order {n}?") for n in range(int(os.environ["CASES"]))],
    [s.contains("shipped"), s.tool_called("lookup"), s.tool_calls_within(5)],
)
