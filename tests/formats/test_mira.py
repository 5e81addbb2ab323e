"""Mira's published vectors, and the edge cases where retold differs on purpose."""

import json
import re

import jsonschema
import pytest
from support import SAMPLES, load, needs_samples, samples, vectors

import retold
from retold import Sample, Score, Transcript, Unreadable, scorers
from retold.model import atif as atif_reading


def build(spec):
    arguments = {key: value for key, value in spec.items() if key != "kind"}
    match spec["kind"]:
        case "fixed":
            s = spec["score"]
            return lambda *_: Score(s["pass"], value=s["value"], na=s.get("na", False))
        case "not":
            return scorers.not_(build(spec["of"]))
        case "all_of" | "any_of":
            arguments["of"] = [build(child) for child in spec["of"]]
    return getattr(scorers, spec["kind"])(**arguments)


def check_scorer(case, file):
    expected = case.get("ours", case["expect"])
    if expected.get("raises"):
        with pytest.raises(re.error):
            build(case["scorer"])
        return
    transcript = Transcript.from_json(load(SAMPLES / file)["transcripts"][case["transcript"]])
    sample = Sample("1", "q", case.get("sample", {}).get("expected"))
    score = build(case["scorer"])(sample, transcript)
    assert (score.passed, score.na) == (expected["pass"], expected.get("na", False)), score
    assert score.value == pytest.approx(expected["value"], abs=1e-9)
    assert score.reason or case["scorer"]["kind"] == "not"
    validate(score.to_document(), "Score")


def validate(document, name):
    schema = load(SAMPLES / "mira/schema.json")
    jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]}).validate(
        document
    )


@pytest.mark.parametrize("case", vectors("mira/conformance/scorers.json"))
def test_scorer_conformance(case):
    check_scorer(case, "mira/conformance/scorers.json")


@pytest.mark.parametrize("case", vectors("mira/edges/scorers.json"))
def test_scorer_edges(case):
    check_scorer(case, "mira/edges/scorers.json")


@pytest.mark.parametrize("case", vectors("mira/conformance/trajectory.json"))
def test_trajectory_conformance(case):
    if case.get("rejects"):
        with pytest.raises(Unreadable, match="schema_version"):
            Transcript.from_trajectory(case["trajectory"])
        return
    t = Transcript.from_trajectory(case["trajectory"])
    assert Transcript.from_json(t.to_json()) == t
    for name, value in case["projection"].items():
        if name == "usage":
            assert {key: getattr(t.usage, key) for key in value} == pytest.approx(value)
        else:
            assert getattr(t, name) == value


def usage(input, output, cost=0.0):
    return {"usage": {"input_tokens": input, "output_tokens": output, "cost_usd": cost}}


# The vectors give these answers in prose.
OURS = {
    "usage needs cost_usd": {
        "final_response": "",
        "iterations": 0,
        "tool_calls_count": 0,
        **usage(1, 1),
    },
    "empty final_metrics hides step metrics": usage(10, 2),
    "partial final_metrics": usage(10, 2, 0.25),
    "copied context counts": {
        "iterations": 1,
        "tool_calls": None,
        "tool_calls_count": 0,
        **usage(1, 1),
    },
    "result joins": {},
    "names only": {"tool_calls_count": 3},
}
OUR_RESULTS = {"copied context counts": [], "result joins": ["first\nsecond", None, "late"]}


@pytest.mark.parametrize("case", vectors("mira/edges/transcripts.json"))
def test_transcript_edges(case):
    if case.get("rejects") and "ours" not in case:
        with pytest.raises(Unreadable):
            Transcript.from_json(json.dumps(case["input"]))
        return
    t = Transcript.from_json(json.dumps(case["input"]))
    written = json.loads(t.to_json())
    validate(written, "Transcript")
    written.pop("trajectory", None)
    expected = case.get("output", {}) | (OURS[case["name"]] if "ours" in case else {})
    assert written == {key: value for key, value in expected.items() if value is not None}

    calls = case.get("invocations", [])
    results = OUR_RESULTS.get(case["name"], [call["result"] for call in calls])
    assert [(i.name, i.arguments, i.result) for i in t.tool_invocations()] == [
        (call["name"], call["arguments"], result)
        for call, result in zip(calls, results, strict=False)
    ]


@pytest.mark.parametrize("case", vectors("mira/edges/atif_validation.json"))
def test_faults_are_exactly_harbors(case, tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps(case["trajectory"]))
    if case["name"] == "v2.0":
        with pytest.raises(Unreadable, match="schema_version"):
            retold.read(path)
        return
    session = retold.read(path)
    assert (not session.problems) == case["harbor_valid"], session.problems
    assert atif_reading.read(json.loads(retold.export_session(session, "atif").data))[1] == []


@pytest.mark.parametrize("path", samples("mira/atif/*.json"))
def test_real_trajectories_open_and_keep_their_projection(path):
    expected = load(SAMPLES / "mira/edges/atif_expected.json")[path.name]
    session = retold.read(path)
    assert (not session.problems) == expected["harbor_valid"]
    direct, folded = Transcript.from_trajectory(load(path)), session.transcript()
    for name in ("final_response", "iterations", "tool_calls", "usage"):
        assert getattr(folded, name) == getattr(direct, name)
    assert [i.result for i in folded.tool_invocations()] == [
        i.result for i in direct.tool_invocations()
    ]
    if output := expected.get("output"):
        copied_turns = int(path.name == "terminus2-v1.7.cont-1.json")
        assert folded.iterations == output["iterations"] - copied_turns
        assert folded.final_response == output["final_response"]
        assert folded.tool_calls == output.get("tool_calls", [])
        assert {key: getattr(folded.usage, key) for key in output["usage"]} == pytest.approx(
            output["usage"]
        )


@needs_samples
def test_results_without_ids_join_by_position():
    t = retold.read(SAMPLES / "mira/atif/terminus2-v1.6.json").transcript()
    assert [call.result is not None for call in t.tool_invocations()] == [True, True, True]


@pytest.mark.parametrize(
    "path",
    samples(
        "mira/atif/*",
        "mecha/0*.jsonl",
        "awkward/[01]*",
        "logs/claude-code/projects/*irrlicht/*.jsonl",
    ),
)
def test_transcripts_fit_miras_schema(path):
    validate(json.loads(retold.read(path).transcript().to_json()), "Transcript")
