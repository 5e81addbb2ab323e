"""However sessions are copied, `usage` gives what `spend()` does for the originals."""

import json
import random
from datetime import datetime

import pytest
from agents import Rollout
from claude import Log, use
from msgspec.structs import asdict

import retold
from retold.export.archive import archive
from retold.formats import find
from retold.index.counting import oldest_first, own_lines
from retold.index.database import with_index
from retold.index.filters import filters_of
from retold.session.spend import COUNTS, Spend, billed, sum_of, total

MODELS = ["claude-sonnet-4-5", "claude-haiku-4-5", "home-made"]


def time_at(turn):
    return f"2026-05-01T10:{turn * 7:02}:00Z"


def claude(rng, folder, name, turns):
    """With a subagent, replies cut short, and a session that was resumed from it."""
    log, helper = Log(name), Log(name, isSidechain=True, agentId="a1")
    log.user("Go")
    for turn in range(turns):
        rng.choice([log, log, helper]).reply(
            use("Read", f"{name}-{turn}"),
            id=f"{name}-{turn}",
            input=rng.randrange(1, 999),
            output=rng.randrange(1, 99),
            model=rng.choice(MODELS),
            stop=rng.choice(["tool_use"] * 9 + [None]),
            timestamp=time_at(turn),
        )
    if helper.records:
        helper.save(folder / name / "subagents/agent-a1.jsonl")
    path = log.save(folder / f"{name}.jsonl")
    (folder / f"resumed-{name}.jsonl").write_text(
        path.read_text().replace(f'"{name}"', f'"resumed-{name}"')
    )
    return [path]


def atif(rng, folder, name, turns):
    stated = {"total_prompt_tokens": 1000 * turns, "total_cost_usd": 0.7 * turns}
    stated = {key: value for key, value in stated.items() if rng.random() < 0.7}
    steps = [
        {
            "step_id": turn + 1,
            "source": "agent",
            "message": f"Step {turn}",
            "timestamp": time_at(turn),
            "model_name": rng.choice(MODELS),
            "metrics": rng.choice([None, {"prompt_tokens": 50, "completion_tokens": 5}]),
        }
        for turn in range(turns)
    ]
    trajectory = {"schema_version": "ATIF-v1.6", "session_id": name, "steps": steps}
    trajectory |= {"agent": {"name": "harness", "version": "1"}, "final_metrics": stated}
    (path := folder / f"{name}.json").write_text(json.dumps(trajectory))
    return [path]


def forked(rng, folder):
    parent = Rollout()
    parent.turn("Go", "Gone")
    fork = Rollout(50, forked_from_id=parent.id)
    fork.records += parent.records
    for _ in range(rng.randrange(3)):
        rng.choice([parent, fork]).turn("Again", "Done")
    return [parent.save(folder), fork.save(folder)]


def originals(rng, folder):
    """Each is archived twice, at random, as it grows."""
    (logs := folder / "logs").mkdir()
    paths = forked(rng, logs)
    writers = [(rng.choice([claude, atif]), f"s{n}", rng.random()) for n in range(4)]
    for turns in sorted(rng.choices(range(1, 8), k=3)):
        if rng.random() < 0.8:
            list(archive(find([logs]), folder / "archive"))
        grown = [write(random.Random(seed), logs, name, turns) for write, name, seed in writers]
    return [retold.read(path) for path in (*paths, *(path for (path,) in grown))]


def assert_same(found, expected):
    fields = {name: getattr(found, name) for name in Spend.__struct_fields__}
    assert fields == asdict(expected) | {"cost_usd": pytest.approx(expected.cost_usd)}


@pytest.mark.parametrize("seed", range(25))
def test_usage_is_spend_under_forks_archives_stated_totals_and_filters(tmp_path, seed):
    rng = random.Random(seed)
    sessions = originals(rng, tmp_path)
    whole = total([session.spend() for session in sessions])
    for by in ("day", "model", "session"):
        report = retold.usage(tmp_path, by=by)
        assert_same(report.total, whole)
        assert_same(total(report.rows), whole)
    for agent in ("claude-code", "codex", "harness"):
        own = [session.spend() for session in sessions if session.meta.agent == agent]
        assert_same(retold.usage(tmp_path, agent=agent).total, total(own))

    cut, model = time_at(rng.randrange(7)), rng.choice(MODELS)
    lines = [line for session in sessions for line in billed(session)]
    later = [one for one in lines if one.model == model and one.time >= datetime.fromisoformat(cut)]
    assert_same(retold.usage(tmp_path, since=cut, model=model).total, sum_of(later))
    halves = retold.usage(tmp_path, until=cut).total + retold.usage(tmp_path, since=cut).total
    assert [getattr(halves, name) for name in COUNTS] == [getattr(whole, name) for name in COUNTS]


@pytest.mark.parametrize("seed", range(5))
def test_one_row_for_each_request_adds_up_to_usage(tmp_path, seed):
    originals(random.Random(seed), tmp_path)
    bills, copies = with_index(
        lambda index: own_lines(
            oldest_first(index.refreshed([tmp_path])[0]), index.bill, filters_of()
        )
    )
    lines, report = [line for bill in bills for line in bill], retold.usage(tmp_path)
    assert_same(report.total, sum_of(lines))
    assert sum(line.requests for line in lines) == report.total.requests
    assert copies == report.counted.copies
