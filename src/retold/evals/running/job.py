"""One case, from its task to the line that is saved: run it or read it, then grade it."""

import dataclasses
import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable, Unrecognised
from retold.evals.defining.eval import Eval
from retold.evals.reading.results import NO_SPEND, Case, CaseRecord, Result, ScoredLog
from retold.evals.reading.saved import (
    decode_line,
    decode_record,
    decode_sample,
    session_in,
    shows_work,
    with_gap,
)
from retold.evals.running.inputs import Uses
from retold.evals.running.spool import Spool
from retold.formats import read
from retold.formats.log import line_of
from retold.formats.source import printable_path
from retold.model import events as e
from retold.model.blocks import Text
from retold.model.sample import Sample
from retold.model.transcript import FlatUsage, Transcript
from retold.model.value import Value
from retold.recording.plain import plain
from retold.scoring.judge import judge_log
from retold.scoring.score import Score, grade, verdict
from retold.session.fold import fold
from retold.session.session import Session
from retold.session.spend import Spend

if TYPE_CHECKING:
    from retold.providers.failures import Failure
    from retold.replaying.recordings import Recordings

_encode = msgspec.json.Encoder().encode
_decode_result = msgspec.json.Decoder(Result).decode
_NO_USAGE = FlatUsage()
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
    log: bytes | None = None
    """The path of a log, to grade that and run nothing."""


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


Engine = Callable[[Iterable[Task]], Generator[list[CaseOutcome], None, None]]
"""What runs tasks: this machine's workers, or a cluster's."""


@dataclasses.dataclass
class Job:
    """What a worker needs to answer any task."""

    evals: dict[str, Eval]
    rebuild: Callable[[], dict[str, Eval]] | None = None
    """Makes the evals again from their file, for a worker that cannot be sent them."""
    recordings: "Recordings | None" = None
    root: Path = dataclasses.field(default_factory=Path.cwd)
    """The folder of the evals' file."""
    resumable: bool = True
    """Whether the files that it uses are noted, which makes opening any file slower."""
    keeps_logs: bool = True
    """Whether the outcome of a case that is a log holds a copy of it."""
    gaps: dict[str, e.Gap] = dataclasses.field(default_factory=dict)
    """For a regrade: what the cases of an eval cannot show, which 0.1.0 did not record."""

    def timeout(self, task: Task) -> float:
        return self.evals[task.case.variant.eval].timeout

    def run(self, task: Task, spool: Spool) -> CaseOutcome:
        spool.begin(task.case.number)
        if task.log:
            return self.grade_log(task.case, task.log)
        if task.saved:
            return self._regrade(task.saved, decode_sample(task.sample))
        if self.recordings is None:
            return outcome_of(*self._attempt(task, spool))
        return outcome_of(*self._taped(self.recordings, task, spool))

    def _taped(self, recordings: "Recordings", task: Task, spool: Spool) -> Attempted:
        # As its key, but with the trial even where there is only one.
        with recordings.of(replace(task.case, trials=2).key) as recording:
            result, record, retry = self._attempt(task, spool)
        if stale := recording.staleness(result.verdict == "passed"):
            return Attempted(replace(result, **_unscored(str(stale)), stale=True), record)
        # An outage is not worth keeping, least of all in place of a good recording.
        if not recordings.playing and result.verdict != "na":
            recording.save(spool.lines)
        return Attempted(result, record, None if recordings.playing else retry)

    def _attempt(self, task: Task, spool: Spool) -> Attempted:
        from retold.evals.running.subjects import run_subject

        case, eval = task.case, self.evals[task.case.variant.eval]
        session, failure = run_subject(eval, case, decode_sample(task.sample), spool)
        spool.finish(record := _record(spool.lines))
        transcript = session.transcript()
        result = _result(case, session, transcript)
        # The subject may have changed its copy of the sample.
        result, judged = self._graded(result, decode_sample(task.sample), transcript)
        record = _record(spool.lines, judged) if judged else record
        return Attempted(result, record, _retry(transcript, failure))

    def grade_log(self, case: Case, path: bytes) -> CaseOutcome:
        result, transcript, session = _read_log(case, path)
        if not (session and transcript):
            return outcome_of(result)
        result, judged = self._graded(result, _sample_of(session), transcript)
        if not self.keeps_logs:
            return outcome_of(result)
        return outcome_of(result, _record(map(line_of, session.events), judged))

    def killed(
        self, task: Task, events: list[bytes], record: bytes | None, cause: str
    ) -> CaseOutcome:
        """For a case whose worker is gone. It runs in the runner, so no user's code may."""
        if task.log:
            result, record = Result(task.case, "na", log=ScoredLog(_name(task.log))), b"{}"
        elif task.saved:
            line = decode_line(task.saved)
            result, record = line.result, bytes(line.record)
        elif record:
            session = fold(decode_record(record).events)
            result = _result(task.case, session, session.transcript())
        else:
            so_far = decode_record(_record(events)).events
            session = fold(_cut_short(so_far, task, f"the subject {cause}"))
            result = replace(_result(task.case, session, session.transcript()), verdict="failed")
            return outcome_of(result, _encode(CaseRecord(session.events)))
        return outcome_of(replace(result, **_unscored(f"a scorer {cause}")), record)

    def _regrade(self, saved: bytes, sample: Sample) -> CaseOutcome:
        line = decode_line(saved)
        result, data = line.result, bytes(line.record)
        try:
            record = kept = decode_record(data)
        except ValueError as error:
            return outcome_of(replace(result, **_unscored(f"its record is damaged: {error}")), data)
        if result.stale or (result.log and not record.events):
            return outcome_of(result, data)
        if (gap := self.gaps.get(result.case.variant.eval)) and _lacks_gap(record):
            record = with_gap(record, gap)
        session = session_in(record, result.case, sample.prompt)
        if result.log:
            sample = _sample_of(session)
        elif not result.seen:
            result = replace(result, seen=shows_work(session.events))
        result, judged = self._graded(result, sample, session.transcript())
        if judged or record.judged or record is not kept:
            data = _encode(replace(record, judged=judged))
        return outcome_of(result, data)

    def _graded(
        self, result: Result, sample: Sample, transcript: Transcript
    ) -> tuple[Result, list[e.Event]]:
        """The result with its scores and verdict, and the log of its judges.

        How a log's session ended is for its checks to judge. A subject's error fails its case.
        """
        error = None if result.log else transcript.error
        if error is not None and transcript.errored_infra():
            return replace(result, **_unscored(error)), []
        judged: list[e.Event] = []
        judge_log.set(judged)
        scores = grade(transcript, self.evals[result.case.variant.eval].scorers, sample)
        graded = replace(
            result,
            verdict=verdict(scores) if error is None else "failed",
            scores=scores,
            error=error,
            error_kind="subject",
            judge_spend=fold(judged).spend() if judged else NO_SPEND,
        )
        return graded, judged


def with_log_inside(task: Task) -> Task:
    """For a worker that has none of our disk: the log is read here, and goes as a saved case."""
    assert task.log
    result, _, session = _read_log(task.case, task.log)
    record = _record(map(line_of, session.events if session else ()))
    return Task(task.case, task.sample, saved=outcome_of(result, record).line)


def _read_log(case: Case, path: bytes) -> tuple[Result, Transcript | None, Session | None]:
    """A log that cannot be read is N/A. A file that is no log is skipped."""
    try:
        session = read(os.fsdecode(path))
    except Unreadable as error:
        unread = Result(case, "na", [], str(error), "infra", log=ScoredLog(_name(path)))
        is_log = not isinstance(error, Unrecognised)
        return unread if is_log else replace(unread, verdict="skipped"), None, None
    log = ScoredLog(_name(path), session.meta.id, len(session.problems))
    transcript = session.transcript()
    return replace(_result(case, session, transcript), seen=True, log=log), transcript, session


def _name(path: bytes) -> str:
    return printable_path(Path(os.fsdecode(path)))


def _sample_of(session: Session) -> Sample:
    return Sample(session.meta.id, [run.prompt.text for run in session.runs if run.prompt])


def _record(lines: Iterable[bytes], judged: Sequence[e.Event] = ()) -> bytes:
    """A `CaseRecord`'s JSON, from the lines of its log as they were encoded."""
    events = b"".join(lines).replace(b"\n", b",")[:-1]
    return b'{"events":[%b]%b}' % (events, b',"judged":' + _encode(judged) if judged else b"")


def _result(case: Case, session: Session, transcript: Transcript) -> Result:
    """Its figures, before it is graded."""
    return Result(
        case,
        "na",
        error=transcript.error,
        spend=_spend(session, transcript),
        duration_ms=session.duration_ms,
        tool_calls=transcript.tool_calls_count or (None if session.all_gaps() else 0),
        metrics=transcript.metrics,
        seen=shows_work(session.events),
    )


def _spend(session: Session, transcript: Transcript) -> Spend:
    if transcript.usage == _NO_USAGE and not transcript.reports("input_tokens"):
        # A request that was answered cost something, though nobody said how much.
        answered = [r for part in session.tree() for r in part.attempts if r.stop or r.response_id]
        return Spend(lower_bound=True) if answered else NO_SPEND
    spent = session.spend()
    is_unnamed = spent.cost_usd is None and not spent.unpriced
    return replace(spent, unpriced=("unknown",)) if is_unnamed else spent


def _lacks_gap(record: CaseRecord) -> bool:
    """Whether it could be a `Command`'s from 0.1.0, which did not say what it could not show."""
    shown = shows_work(record.events) or (record.returned and record.returned.trajectory)
    return not shown and not fold(record.events).all_gaps()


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


def _cut_short(events: list[e.Event], task: Task, error: str) -> list[e.Event]:
    """A killed subject's log, with the end that it could not write."""
    events = events or [e.header(e.Meta(task.case.key))]
    more: list[e.Event] = [e.RunEnded("failed", error, stop_cause="killed")]
    if not any(type(event) is e.Said for event in events):
        more.insert(0, e.Said("prompt", [Text(decode_sample(task.sample).prompt)]))
    now = datetime.now(UTC)
    ending = [replace(event, seq=seq, time=now) for seq, event in enumerate(more, len(events) + 1)]
    return events + ending
