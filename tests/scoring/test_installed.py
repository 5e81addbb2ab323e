"""Scorers from another package, found by entry point."""

import json

import pytest
from support import cli

import retold

MODULE = """
def words_within(limit):
    return lambda sample, transcript: len(transcript.final_response.split()) <= limit

async def polite(sample, transcript):
    return "please" in transcript.final_response
"""
POINTS = """[retold.scorers]
words_within = house_rules:words_within
polite = house_rules:polite
contains = house_rules:polite
broken = house_rules:missing
"""


@pytest.fixture
def score(tmp_path):
    (info := tmp_path / "site" / "house_rules-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: house-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(POINTS)
    (info.parent / "house_rules.py").write_text(MODULE)
    for name in "ab":
        with retold.record(tmp_path / "logs" / f"{name}.jsonl") as rec:
            rec.user("hi")
            rec.text("wait here please")
    env = {"PYTHONPATH": str(info.parent)}
    return lambda *given, **options: cli("score", tmp_path / "logs", *given, env=env, **options)


def test_they_work_in_expressions_and_take_no_built_ins_place(score):
    checks = ["words_within(3)", "not words_within(limit=2)", "polite", "contains('gone')"]
    found = json.loads(score(*(f"-c{check}" for check in checks), "--json", status=1).stdout)
    assert found["checks"][:3] == ["words_within(3)", "not_(words_within(limit=2))", "polite()"]
    assert [(one["scorer"], one["pass"]) for one in found["cases"][0]["scores"]] == [
        ("words_within", True),
        ("not(words_within)", True),
        ("polite", True),
        ("contains", False),
    ]


def test_they_are_listed_and_suggested(score):
    assert "broken, polite, words_within" in " ".join(score("--help").stdout.split())
    assert "did you mean polite?" in score("-c", "polit", status=2).stderr


def test_one_that_cannot_be_built_says_why(score):
    assert "house_rules:missing raised AttributeError" in score("-c", "broken", status=2).stderr
    assert "missing 1 required" in score("-c", "words_within()", status=2).stderr
