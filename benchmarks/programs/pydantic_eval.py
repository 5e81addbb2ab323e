"""The same cases in pydantic-evals: `separate`, `merged`, or `rescore FILE`."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator
from pydantic_evals.reporting import EvaluationReportAdapter

CHECKS = {
    "contains": lambda output: "shipped" in output["answer"],
    "tool_called": lambda output: any(call["name"] == "lookup" for call in output["calls"]),
    "tool_calls_within": lambda output: len(output["calls"]) <= 5,
}


@dataclass
class Checks(Evaluator):
    names: tuple

    def evaluate(self, ctx):
        return {name: CHECKS[name](ctx.output) for name in self.names}


async def agent(order):
    if mode == "rescore":
        return saved[order]
    tools = ("search", "lookup", "reply")
    calls = [{"name": t, "arguments": {"order": order}, "result": f"{t} done"} for t in tools]
    return {"answer": f"Order {order} has shipped.", "calls": calls}


mode = sys.argv[1]
if mode == "rescore":
    cases = json.loads(Path(sys.argv[2]).read_bytes())["cases"]
    saved = {case["inputs"]: case["output"] for case in cases}
dataset = Dataset(
    name="instant",
    cases=[Case(name=str(n), inputs=str(n)) for n in range(int(os.environ["CASES"]))],
    evaluators=[Checks(tuple(CHECKS))]
    if mode == "merged"
    else [Checks((name,)) for name in CHECKS],
)
report = dataset.evaluate_sync(agent, max_concurrency=32, progress=False)
if mode != "rescore":
    Path("report.json").write_bytes(EvaluationReportAdapter.dump_json(report))
print(
    sum([a.value for a in case.assertions.values()] == [True] * 3 for case in report.cases),
    "passed",
)
