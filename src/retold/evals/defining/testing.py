"""An assertion for tests, which takes scorers and explains a failure."""

from retold.model.sample import Sample
from retold.model.secrets import Masker
from retold.model.transcript import Transcript
from retold.recording.record import Recorder
from retold.scoring.score import Score, Scorer, grade, label_of, quoted, verdict
from retold.session.session import Stretch

_CALLS_SHOWN = 20


def assert_scores(
    subject: Recorder | Stretch | Transcript | str, *scorers: Scorer, sample: Sample | None = None
) -> list[Score]:
    """Fails unless the recording, session, run, transcript or answer passes as an eval's would."""
    __tracebackhide__ = True
    if not scorers or not all(map(callable, scorers)):
        raise TypeError("assert_scores takes one or more scorers: assert_scores(rec, a, b)")
    if isinstance(subject, Recorder):
        subject = subject.session
    if isinstance(subject, str):
        subject = Transcript.response(subject)
    transcript = subject if isinstance(subject, Transcript) else subject.transcript()
    scores = grade(transcript, scorers, sample)
    if verdict(scores) == "passed" and transcript.error is None:
        return scores
    lines = [f"{sum(score.passed for score in scores)} of {len(scores)} checks passed"]
    lines += [
        f"  {'n/a ' if score.na else 'pass' if score.passed else 'FAIL'}  {label_of(scorer)}"
        + ("" if score.passed else f": {score.reason}")
        for scorer, score in zip(scorers, scores, strict=True)
    ]
    raise AssertionError(Masker().text("\n".join([*lines, *_what_happened(transcript)])))


def _what_happened(transcript: Transcript) -> list[str]:
    calls = transcript.tool_invocations()
    lines = [
        f"  {number}. {call.name}({quoted(call.arguments)}) -> {quoted(call.result)}"
        for number, call in enumerate(calls[:_CALLS_SHOWN], 1)
    ]
    if len(calls) > _CALLS_SHOWN:
        lines.append(f"  and {len(calls) - _CALLS_SHOWN} more")
    lines.append(f"Answer: {quoted(transcript.final_response, 500)}")
    if not transcript.succeeded():
        lines.append(f"Error ({transcript.error_kind}): {transcript.error}")
    return ["Tool calls:" if calls else "No tool was called.", *lines]
