"""Scorers of what the agent answered and produced."""

import re
from typing import Any

import msgspec

from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.scoring.score import Judge, Score, builtin, quoted


def _about_answer(passed: bool, expected: str, t: Transcript) -> Score:
    if passed:
        return Score(True, f"got {expected}")
    return Score(False, f"expected {expected}; the answer was {quoted(t.final_response)}")


@builtin
def contains(needle: str) -> Judge:
    """The answer has this text, in this letter case."""
    expected = f"an answer with {quoted(needle)}"
    return lambda _, t: _about_answer(needle in t.final_response, expected, t)


@builtin
def not_contains(needle: str) -> Judge:
    """The answer lacks this text."""

    def judge(_: Sample, t: Transcript) -> Score:
        at = t.final_response.find(needle)
        if at < 0:
            return Score(True, f"got an answer without {quoted(needle)}")
        around = t.final_response[max(0, at - 40) : at + len(needle) + 40]
        return Score(False, f"expected an answer without {quoted(needle)}; it has {quoted(around)}")

    return judge


@builtin
def equals(expected: str) -> Judge:
    """The answer is this text, apart from letter case and white space at the ends."""
    wanted = expected.strip().casefold()
    return lambda _, t: _about_answer(
        t.final_response.strip().casefold() == wanted, quoted(expected), t
    )


@builtin
def matches_expected() -> Judge:
    """The answer is the sample's `expected`, apart from white space at the ends."""

    def judge(sample: Sample, t: Transcript) -> Score:
        if not isinstance(sample.expected, str):
            return Score.unverifiable(
                f"the sample's `expected` is {quoted(sample.expected)}, not text"
            )
        return _about_answer(
            t.final_response.strip() == sample.expected.strip(), quoted(sample.expected), t
        )

    return judge


@builtin
def regex(pattern: str | re.Pattern[str]) -> Judge:
    """The pattern is found somewhere in the answer."""
    compiled = re.compile(pattern)
    expected = f"a match for {quoted(compiled.pattern)}"
    return lambda _, t: _about_answer(compiled.search(t.final_response) is not None, expected, t)


@builtin
def non_empty() -> Judge:
    """The answer is more than white space."""
    return lambda _, t: _about_answer(bool(t.final_response.strip()), "some text", t)


_NOT_JSON = object()


def _json(t: Transcript) -> Any:
    try:
        return msgspec.json.decode(t.final_response.strip())
    except (ValueError, RecursionError):
        return _NOT_JSON


@builtin
def json_valid() -> Judge:
    """The answer is strict JSON: no code fence, no NaN."""
    return lambda _, t: _about_answer(_json(t) is not _NOT_JSON, "JSON", t)


@builtin
def json_field_equals(key: str, value: str) -> Judge:
    """The answer is a JSON object whose top-level `key` is this string."""

    def judge(_: Sample, t: Transcript) -> Score:
        found = _json(t)
        passed = isinstance(found, dict) and found.get(key) == value
        return _about_answer(passed, f"an object whose {quoted(key)} is {quoted(value)}", t)

    return judge


@builtin
def succeeded() -> Judge:
    """The run completed, with no error, refusal or limit. It is N/A until the run has ended."""

    def judge(_: Sample, t: Transcript) -> Score:
        if t.error is not None:
            return Score(False, f"expected no error; got {quoted(t.error)}")
        if t.pending:
            return Score.unmade("the run has not ended, as far as its log shows")
        return (
            Score(False, f"it was cut short: {t.reason}") if t.reason else Score(True, "no error")
        )

    return judge


def _no_file(path: str, t: Transcript) -> Score:
    return Score(False, f"expected a file {quoted(path)}; the files are {quoted(list(t.files))}")


@builtin
def file_exists(path: str) -> Judge:
    """The run left a file at exactly this path."""
    return lambda _, t: (
        Score(True, f"{quoted(path)} exists") if path in t.files else _no_file(path, t)
    )


@builtin
def file_contains(path: str, needle: str) -> Judge:
    """The run left this file, with this text in it."""

    def judge(_: Sample, t: Transcript) -> Score:
        if path not in t.files:
            return _no_file(path, t)
        if needle in t.files[path]:
            return Score(True, f"{quoted(path)} has {quoted(needle)}")
        return Score(
            False, f"expected {quoted(needle)} in {quoted(path)}; it holds {quoted(t.files[path])}"
        )

    return judge


@builtin
def produced_modality(modality: str) -> Judge:
    """The output has a part of this kind: text, image, audio, file or json."""

    def judge(_: Sample, t: Transcript) -> Score:
        kinds = t.output_modalities()
        return Score(modality in kinds, f"expected {modality} output; the parts are {kinds}")

    return judge
