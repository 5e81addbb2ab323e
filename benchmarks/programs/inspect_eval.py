"""The same cases in Inspect, with a solver that appends canned messages."""

import os

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageTool, ModelOutput
from inspect_ai.scorer import Score, accuracy, includes, scorer
from inspect_ai.solver import solver
from inspect_ai.tool import ToolCall


@solver
def canned():
    async def solve(state, generate):
        for tool in ("search", "lookup", "reply"):
            call = ToolCall(tool, tool, {"order": state.sample_id})
            state.messages.append(ChatMessageAssistant(content="", tool_calls=[call]))
            state.messages.append(
                ChatMessageTool(content=f"{tool} done", tool_call_id=tool, function=tool)
            )
        state.output = ModelOutput.from_content(
            "mockllm/model", f"Order {state.sample_id} has shipped."
        )
        state.messages.append(state.output.message)
        return state

    return solve


@scorer(metrics=[accuracy()])
def of_calls(check):
    async def score(state, target):
        calls = [c.function for m in state.messages for c in getattr(m, "tool_calls", None) or ()]
        return Score(value="lookup" in calls if check == "called" else len(calls) <= 5)

    return score


samples = [
    Sample(f"Where is order {n}?", target="shipped", id=str(n))
    for n in range(int(os.environ["CASES"]))
]
task = inspect_ai.Task(
    samples, solver=canned(), scorer=[includes(), of_calls("called"), of_calls("within")]
)
[log] = inspect_ai.eval(task, model="mockllm/model", display="none", log_dir="logs")
rate = min(score.metrics["accuracy"].value for score in log.results.scores)
print(round(rate * log.results.completed_samples), "passed")
