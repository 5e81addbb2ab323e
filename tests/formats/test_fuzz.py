"""Damaged input of every format: a session or a clear refusal, and never a traceback."""

import json
import random
import re
from contextlib import suppress

import pytest
from damage import ROUNDS, damaged
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, samples

import retold
from retold import scorers as s
from retold.export import TARGETS
from retold.model import atif as atif_reading
from retold.reports import terminal
from retold.scoring import checks

CHECKS = [
    s.no_exfiltration(),
    s.never(matches="rm"),
    s.cost_within(1),
    s.observation_contains("f", "x"),
]


SEEDS = samples(
    *("awkward/0[12678]*", "awkward/1*", "mecha/0[25]*l", "mecha/1[23]*l", "mira/atif/[ln]*"),
    *(
        "mira/atif/terminus2-v1.7.json",
        "logs/claude-code/**/727a*",
        "logs/gemini-cli/tmp/[1bd]*/*/*",
    ),
    *("providers/*-tool-loop.har", "providers/gemini-tool-loop-stream.har"),
)


@pytest.mark.parametrize(
    "path", [*SEEDS, ROOT / "examples/session.jsonl", "atif", "transcript", "openai"]
)
def test_damaged_files(path, tmp_path):
    if isinstance(path, str):
        data = retold.export_session(retold.read(ROOT / "examples/session.jsonl"), path).data
    else:
        data = path.read_bytes()
    for seed in range(ROUNDS):
        (file := tmp_path / "damaged").write_bytes(damaged(data, random.Random(seed)))
        try:
            session = retold.read(file)
        except retold.Unreadable:
            continue
        exports = {to: retold.export_session(session, to).data for to in set(TARGETS) - {"sample"}}
        with suppress(retold.RetoldError):  # No prompt may be left to make a sample of.
            retold.export_session(session, "sample")
        assert atif_reading.read(json.loads(exports["atif"]))[1] == []
        assert "".join(
            terminal.plain(terminal.lines(session, terminal.Details(True, True)))
        ).encode()
        unmade = [x.reason for x in retold.grade(session.transcript(), CHECKS) if x.na]
        assert [why for why in unmade if not re.search("may be|has not ended", why)] == []


WORDS = [
    *s.__all__,
    *"()[]{},:=-*.'\"\\\0",
    '"a"',
    '"("',
    "1",
    "1e999",
    "None",
    "not ",
    "lambda",
    "kind",
    "b''",
    "é",
]


@given(st.lists(st.sampled_from(WORDS), max_size=12).map("".join))
def test_any_check_expression_gives_a_scorer_or_a_clear_error(expression):
    try:
        assert callable(checks.parse(expression))
    except retold.RetoldError as error:
        assert str(error).startswith("bad check")
