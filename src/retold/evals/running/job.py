"""One attempt at one case, from its task to the line that is saved. Workers run this."""

import dataclasses
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.evals.defining.command import STDOUT_GAP, Command
from retold.evals.defining.eval import Eval
from retold.evals.reading.record import (
    CaseRecord,
    encoded,
    has_gap,
    saw_work,
    spend_in,
    transcript_of,
)
from retold.evals.reading.results import NO_SPEND, Case, Result
from retold.evals.reading.saved import CaseLine, decode_line, decode_record, decode_sample
from retold.evals.running.inputs import Uses
from retold.evals.running.spool import Spool
from retold.evals.running.subjects import awaited, run_subject
from retold.model import events as e
from retold.model.blocks import Text
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.model.value import Value
from retold.recording.plain import plain
from retold.scoring.judge import judge_log
from retold.scoring.score import Check, Score, Scorer, grade, name_of, verdict
from retold.session.fold import fold

if TYPE_CHECKING:
    from retold.providers.failures import Failure
    from retold.replaying.recordings import Recordings

_encode = msgspec.json.Encoder().encode
_decode_result = msgspec.json.Decoder(Result).decode
_KEYS_OR_BILLING = re.compile(
    r"HTTP 40[123]|api[ _-]?key|unauthori[sz]ed|authentication|billing|insufficient_quota"
    r"|credit balance",
    re.IGNORECASE,
)
_THROTTLED = re.compile(r"(?i)HTTP (429|503|529)|rate[ _-]?limit|too many requests|overloaded")


class Task(Value, frozen=True, array_like=True):
    case: Case
    sample: bytes
    attempt: int = 0
    saved: bytes | None = None
    """The line of a saved case, to grade it again and not run it."""


class Retry(Value, frozen=True):
    """The attempt ended in an infrastructure error that may pass."""

    after: float | None = None
    """The seconds that the provider asked for."""
    throttled: bool = False


class CaseOutcome(Value, frozen=True, array_like=True):
    number: int
    line: bytes
    verdict: str
    cost_usd: float = 0.0
    retry: Retry | None = None
    uses: Uses | None = None
    """The files that its worker had not used before."""


class Attempted(NamedTuple):
    result: Result
    record: bytes
    retry: Retry | None = None


def outcome_of(result: Result, record: bytes = b"{}", retry: Retry | None = None) -> CaseOutcome:
    try:
        _decode_result(data := _encode(result))
    except (TypeError, ValueError):
        # A scorer may have put anything in its Score.
        data = _encode(replace(result, scores=list(map(_plain_score, result.scores))))
    line = b'{"result":%b,"record":%b}\n' % (data, record)
    return CaseOutcome(result.case.number, line, result.verdict, result.cost_usd, retry)


def _plain_score(score: Score) -> Score:
    reason, scorer = (str(plain(text)) for text in (score.reason, score.scorer))
    flags = score.na, score.verified, score.by_absence
    return Score(bool(score.passed), reason, float(score.value), scorer, *map(bool, flags))


@dataclasses.dataclass
class Job:
    """What a worker needs to answer any task."""

    evals: dict[str, Eval]
    rebuild: Callable[[], dict[str, Eval]] | None = None
    """Makes the evals again from their file, for a worker that cannot be sent them."""
    recordings: "Recordings | None" = None
    root: Path = dataclasses.field(default_factory=Path.cwd)
    """The folder of the evals' file."""

    def timeout(self, task: Task) -> float:
        return self.evals[task.case.variant.eval].timeout

    def run(self, task: Task, spool: Spool) -> CaseOutcome:
        spool.begin(task.case.number)
        if task.saved:
            return self._regrade(decode_line(task.saved), decode_sample(task.sample))
        if self.recordings is None:
            return outcome_of(*self._attempt(task, spool))
        return outcome_of(*self._taped(self.recordings, task, spool))

    def _taped(self, recordings: "Recordings", task: Task, spool: Spool) -> Attempted:
        # As its key, but with the trial even where there is only one.
        with recordings.taping(replace(task.case, trials=2).key) as taping:
            result, record, retry = self._attempt(task, spool)
        if stale := taping.staleness(result.verdict == "passed"):
            return Attempted(replace(result, **_unscored(str(stale)), stale=True), record)
        # An outage is not worth keeping, least of all in place of a good recording.
        if not recordings.playing and result.verdict != "na":
            taping.save(spool.lines)
        return Attempted(result, record, None if recordings.playing else retry)

    def _attempt(self, task: Task, spool: Spool) -> Attempted:
        case, sample = task.case, decode_sample(task.sample)
        attempt = run_subject(self.evals[case.variant.eval], case, sample, spool)
        spool.finish(record := encoded(spool.lines, attempt.returned_json))
        transcript = transcript_of(attempt.record, attempt.session)
        # The subject may have changed its copy of the sample.
        sample = decode_sample(task.sample)
        result, judged = self._graded(_result(case, attempt.record, transcript), sample, transcript)
        if judged:
            record = encoded(spool.lines, attempt.returned_json, judged)
        return Attempted(result, record, _retry(transcript, attempt.failure))

    def killed(
        self, task: Task, events: list[bytes], record: bytes | None, cause: str
    ) -> CaseOutcome:
        """For a case whose worker is gone. It runs in the runner, so no user's code may."""
        if task.saved:
            line = decode_line(task.saved)
            result, record = line.result, bytes(line.record)
        elif record:
            finished = decode_record(record)
            result = _result(task.case, finished, transcript_of(finished))
        else:
            ended = _cut_short(decode_record(encoded(events)).events, task, f"the subject {cause}")
            result = replace(_result(task.case, ended, transcript_of(ended)), verdict="failed")
            return outcome_of(result, _encode(ended))
        return outcome_of(replace(result, **_unscored(f"a scorer {cause}")), record)

    def _regrade(self, line: CaseLine, sample: Sample) -> CaseOutcome:
        try:
            record = decode_record(line.record)
        except ValueError as error:
            damaged = replace(line.result, **_unscored(f"its record is damaged: {error}"))
            return outcome_of(damaged, bytes(line.record))
        if line.result.stale:
            return outcome_of(line.result, bytes(line.record))
        result, changed = replace(line.result, seen=saw_work(record)), bool(record.judged)
        subject = self.evals[result.case.variant.eval].subject
        if _shows_only_stdout(subject) and _lacks_gap(record):
            events = [*record.events[:-1], STDOUT_GAP, *record.events[-1:]]
            record, changed = replace(record, events=events), True
        result, judged = self._graded(result, sample, transcript_of(record))
        changed = changed or bool(judged)
        data = _encode(replace(record, judged=judged)) if changed else bytes(line.record)
        return outcome_of(result, data)

    def _graded(
        self, result: Result, sample: Sample, transcript: Transcript
    ) -> tuple[Result, list[e.Event]]:
        """The result with its scores and verdict, and the log of its judges."""
        if transcript.errored_infra():
            return replace(result, **_unscored(str(transcript.error))), []
        judged: list[e.Event] = []
        judge_log.set(judged)
        scores = grade(transcript, self._scorers[result.case.variant.eval], sample)
        graded = replace(
            result,
            verdict=verdict(scores) if transcript.error is None else "failed",
            scores=scores,
            error=transcript.error,
            error_kind="subject",
            judge_spend=fold(judged).spend() if judged else NO_SPEND,
        )
        return graded, judged

    @cached_property
    def _scorers(self) -> dict[str, list[Scorer]]:
        return {name: list(map(_blocking, eval.scorers)) for name, eval in self.evals.items()}


def _result(case: Case, record: CaseRecord, transcript: Transcript) -> Result:
    """Its figures, before it is graded."""
    return Result(
        case,
        "na",
        error=transcript.error,
        spend=spend_in(record, transcript),
        duration_ms=transcript.timing.duration_ms if transcript.reports("duration_ms") else None,
        tool_calls=transcript.tool_calls_count or (None if has_gap(record.events) else 0),
        metrics=transcript.metrics,
        seen=saw_work(record),
    )


def _shows_only_stdout(subject: object) -> bool:
    return isinstance(subject, Command) and subject.result == "stdout"


def _lacks_gap(record: CaseRecord) -> bool:
    """Whether it could be a `Command`'s from 0.1.0, which did not say what it could not show."""
    returned = record.returned
    shown = saw_work(replace(record, returned=None)) or (returned and returned.trajectory)
    return not shown and not has_gap(record.events)


def _retry(transcript: Transcript, failure: "Failure | None") -> Retry | None:
    if not transcript.errored_infra():
        return None
    if failure and (failure.status or failure.retry_after or not failure.retryable):
        throttled = failure.status in (429, 503, 529)
        return Retry(failure.retry_after, throttled) if failure.retryable else None
    # Only words are left. They never make an error infrastructure, but may make it hopeless.
    error = str(transcript.error)
    return None if _KEYS_OR_BILLING.search(error) else Retry(None, bool(_THROTTLED.search(error)))


def _unscored(error: str) -> dict[str, Any]:
    return {"verdict": "na", "scores": [], "error": error, "error_kind": "infra"}


def _cut_short(events: list[e.Event], task: Task, error: str) -> CaseRecord:
    """A killed subject's log, with the end that it could not write."""
    events = events or [e.header(e.Meta(task.case.key))]
    more: list[e.Event] = [e.RunEnded("failed", error, stop_cause="killed")]
    if not any(type(event) is e.Said for event in events):
        more.insert(0, e.Said("prompt", [Text(decode_sample(task.sample).prompt)]))
    now = datetime.now(UTC)
    ending = [replace(event, seq=seq, time=now) for seq, event in enumerate(more, len(events) + 1)]
    return CaseRecord(events + ending)


def _blocking(scorer: Scorer) -> Scorer:
    if isinstance(scorer, Check):
        return scorer

    def score(sample: Sample, transcript: Transcript) -> Any:
        return awaited(scorer(sample, transcript))

    score.__name__ = name_of(scorer)
    return score
