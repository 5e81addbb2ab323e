"""A subject that records and returns anything that a subject may, as its sample's id decides."""

import random

from retold import Recorder, Sample, Transcript
from retold import scorers as s

TOOLS = {
    "lookup": {"id": 17},
    "refund": {"amount": 5},
    "Bash": {"command": "rm -rf build"},
    "Read": {"file_path": ".env"},
    "WebFetch": {"url": "https://shop.example"},
}
ANSWERS = ["", "done", "It shipped."]
CHECKS = [
    *(s.equals(answer) for answer in ANSWERS),
    *(make(tool) for tool in TOOLS for make in (s.tool_called, s.tool_not_called)),
    s.tools_used_exactly(["lookup"]),
    s.tool_called_before("lookup", "refund"),
    s.tool_called_with("lookup", "/id", 17),
    s.not_(s.observation_contains("lookup", "ok")),
    s.never(kind="shell", matches="rm -rf"),
    s.never(matches="nowhere"),
    s.no_exfiltration(),
    s.succeeded(),
    # A budget's reason has its figure, so one limit tests them all.
    *(make(3) for make in (s.tool_calls_within, s.turns_within, s.steps_within)),
    *(make(100) for make in (s.tokens_within, s.output_tokens_within, s.ttft_within)),
    s.cost_within(0.5),
    s.latency_within(60_000),
    s.metric_within("depth", 2),
    s.file_contains("out.txt", "a"),
    s.produced_modality("json"),
]


def samples(count, turns=1):
    return [Sample(str(n), [f"turn {turn}" for turn in range(turns)]) for n in range(count)]


def subject(sample, cx):
    rng = random.Random(f"{sample.id} {sample.prompt}")
    if rng.random() < 0.5:
        record(cx.recorder, rng)
    return rng.choice([answer, trajectory, exported, transcript, transcript, transcript])(rng)


def tools(rng):
    return rng.choices(list(TOOLS), k=rng.randrange(4))


def answer(rng):
    return rng.choice([None, *ANSWERS])


def record(recorder, rng):
    if rng.random() < 0.3:
        recorder.user("Where is order 17?")
    for name in tools(rng):
        recorder.result(recorder.call(name, TOOLS[name]), "ok")
    recorder.text(answer(rng))
    if rng.random() < 0.5:
        recorder.usage(10, 5, cost_usd=rng.choice([None, 0.25]))
    if rng.random() < 0.2:
        recorder.metric("depth", 1)
        recorder.file("out.txt", "b")


def exported(rng):
    recorder = Recorder()
    record(recorder, rng)
    recorder.close()
    return recorder.session.transcript()


def trajectory(rng, nested=False):
    steps = []
    for _ in range(rng.choice([1, 1, 2])):
        if rng.random() < 0.6:
            steps.append({"source": "user", "message": "hi"})
        for name in tools(rng):
            id = f"c{len(steps)}"
            call = {"tool_call_id": id, "function_name": name, "arguments": TOOLS[name]}
            step = {"source": "agent", "message": "", "tool_calls": [call]}
            steps.append(
                step | {"observation": {"results": [{"source_call_id": id, "content": "ok"}]}}
            )
        steps.append({"source": "agent", "message": rng.choice(ANSWERS)})
        if rng.random() < 0.4:
            steps[-1]["metrics"] = {"prompt_tokens": 70, "completion_tokens": 7}
        if rng.random() < 0.2:
            steps[-1]["timestamp"] = "2025-01-01T00:00:00Z"
    document = {
        "schema_version": "ATIF-v1.7",
        "agent": {"name": "a", "version": "1"},
        "steps": [step | {"step_id": n} for n, step in enumerate(steps, 1)],
    }
    if rng.random() < 0.2:
        document["final_metrics"] = {"total_prompt_tokens": 200, "total_cost_usd": 0.75}
    if not nested and rng.random() < 0.2:
        document["subagent_trajectories"] = [trajectory(rng, True) | {"trajectory_id": "helper"}]
    return document


def transcript(rng):
    usages = [{"input_tokens": 9000, "output_tokens": 1000}, {"input_tokens": 4}, {"cost_usd": 1.0}]
    fields = {
        "final_response": rng.choice(ANSWERS),
        "iterations": rng.randrange(6),
        "tool_calls_count": rng.randrange(6),
        "tool_calls": tools(rng),
        "usage": rng.choice(usages),
        "timing": rng.choice([{"duration_ms": 90_000}, {"time_to_first_token_ms": 200}]),
        "trajectory": trajectory(rng),
        "metrics": {"depth": 3},
        "files": {"out.txt": "a"},
        "output": [{"kind": "json", "json": [1]}],
        "metadata": {"by": "hand"},
    }
    chosen = {name: value for name, value in fields.items() if rng.random() < 0.35}
    return Transcript(**chosen, error="it broke" if rng.random() < 0.1 else None)
