"""What must hold for any session."""

import json
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import sessions
from support import ROOT, SAMPLES, needs_samples, samples

import retold
from retold import scorers as s
from retold.formats import find, log
from retold.model import atif as atif_reading
from retold.session.fold import Fold, fold

SESSIONS = (
    *("mira/atif/*", "mecha/0*.jsonl", "mecha/1[0-35]*.jsonl", "awkward/[01]*", "providers/*.har"),
    *("logs/claude-code/**/*.jsonl", "logs/codex/**/*.jsonl", "logs/gemini-cli/**/session-*"),
)
CHECKS = [
    *(s.succeeded(), s.no_exfiltration(), s.never(kind="shell"), s.tool_not_called("page")),
    *(s.tokens_within(20), s.cost_within(1), s.latency_within(5000), s.turns_within(2)),
]


def views(session):
    return [retold.export_session(session, to).data for to in ("chat", "transcript", "session")]


def copied(session, to, folder):
    (path := folder / "copy").write_bytes(retold.export_session(session, to).data)
    return retold.read(path)


def projection(t):
    calls = [(call.name, call.result) for call in t.tool_invocations()]
    return (
        t.final_response,
        t.iterations,
        calls,
        t.usage.input_tokens,
        t.usage.output_tokens,
        round(t.usage.cost_usd, 9),
    )


def check_chats(session):
    for run in session.runs:
        chat = run.chat()
        texts = [item.content for item in chat.transcript if item.type == "text"]
        kinds = "".join(item.type[1] for item in chat.transcript)
        assert chat.output == ("".join(texts) or None)
        assert all(texts) and "ee" not in kinds
        assert [e.payload for e in chat.emitted] == [
            i.payload for i in chat.transcript if i.type == "data"
        ]


@given(sessions(), st.data())
def test_any_split_of_the_events_gives_the_same_session(events, data):
    folding = Fold()
    for event in events:
        folding.feed(event)
        if data.draw(st.booleans()):
            check_chats(folding.session)
    assert folding.session == fold(events)
    assert folding.session.problems == []


@given(sessions())
def test_the_history_only_grows_and_holds_the_convo(events):
    folding, ids = Fold(), []
    for event in events:
        folding.feed(event)
        session = folding.session
        now = [message.id for message in session.history]
        assert now[: len(ids)] == ids
        ids = now
        current = {message.id for message in session.history if message.standing == "current"}
        assert sorted(message.id for message in session.convo.messages) == sorted(current)
        assert session.config_positions == sorted(session.config_positions)


@given(events=sessions())
@settings(max_examples=60)
def test_random_sessions_survive_every_export(events, tmp_path):
    session = fold(events)
    t = session.transcript()
    assert views(copied(session, "retold", tmp_path)) == views(session)
    through_atif = copied(session, "atif", tmp_path)
    assert through_atif.problems == []
    assert projection(through_atif.transcript()) == projection(t)
    assert retold.grade(retold.Transcript.from_json(t.to_json()), CHECKS) == retold.grade(t, CHECKS)
    assert [x.passed for x in retold.grade(through_atif.transcript(), CHECKS)] == [
        x.passed for x in retold.grade(t, CHECKS)
    ]


def rank(taint):
    return [{False: 0, None: 1, True: 2}[flag] for flag in (taint.private, taint.untrusted)]


@given(events=sessions(), data=st.data())
@settings(max_examples=60)
def test_a_log_cut_at_any_byte_opens_and_is_no_less_tainted(events, data, tmp_path):
    lines = list(log.lines_of(events))
    whole = b"".join(lines)
    for cut in data.draw(st.lists(st.integers(len(lines[0]), len(whole)), max_size=8)):
        (path := tmp_path / "cut.jsonl").write_bytes(whole[:cut])
        taint = retold.read(path).convo.taint
        complete = whole[:cut].count(b"\n")
        assert all(map(int.__ge__, rank(taint), rank(fold(events[:complete]).convo.taint)))
        if whole[cut - 1 : cut] != b"\n":
            # What the torn line would have added is true, or else unknown.
            begun = rank(fold(events[: complete + 1]).convo.taint)
            assert all(now or not then for now, then in zip(rank(taint), begun, strict=True))


@pytest.mark.parametrize("path", [*samples(*SESSIONS), ROOT / "examples/session.jsonl"])
def test_every_sample_survives_every_export(path, tmp_path):
    session = retold.read(path)
    check_chats(session)
    assert views(copied(session, "retold", tmp_path)) == views(session)
    assert atif_reading.read(json.loads(retold.export_session(session, "atif").data))[1] == []
    t, again = session.transcript(), copied(session, "atif", tmp_path).transcript()
    assert projection(again) == projection(t)
    assert [x.passed for x in retold.grade(again, CHECKS)] == [
        x.passed for x in retold.grade(t, CHECKS)
    ]


HARBOR = """
import pathlib, sys
from harbor.models.trajectories import Trajectory
paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
for path in paths:
    Trajectory.model_validate_json(path.read_bytes())
print(len(paths))
"""


@needs_samples
@pytest.mark.skipif(
    not os.environ.get("RETOLD_HARBOR"), reason="RETOLD_HARBOR names no Python that has harbor"
)
def test_harbor_accepts_the_atif_of_every_sample(tmp_path):
    paths = find(path for pattern in SESSIONS for path in SAMPLES.glob(pattern))
    for number, path in enumerate(paths):
        (tmp_path / f"{number}.json").write_bytes(
            retold.export_session(retold.read(path), "atif").data
        )
    done = subprocess.run(
        [os.environ["RETOLD_HARBOR"], "-c", HARBOR, tmp_path], capture_output=True, text=True
    )
    assert done.stdout.strip() == str(len(paths)), done.stderr
