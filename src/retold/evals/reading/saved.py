"""A saved eval: a folder with `eval.json`, `samples.jsonl` and `cases.jsonl`.

The first two are written whole before any case runs. Each attempt at a case is then appended to
the third as one line, so a crash costs at most the line that was being written. The last line of
a case is its result; the earlier ones still count towards its cost.
"""

import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from retold.errors import RetoldError, Unreadable
from retold.evals.reading.layout import CASES, MANIFEST, SAMPLES, folder_of
from retold.evals.reading.results import VERSION, Case, CaseRecord, Manifest, Result
from retold.evals.reading.summary import Summary, summarise
from retold.formats.interchange.transcript import absorb
from retold.formats.source import Source
from retold.home import local_path
from retold.model.blocks import ToolCall
from retold.model.events import Event, Gap, Meta, Problem, Responded, RunEnded, Stated, header
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.model.value import Value
from retold.session.fold import Fold, fold
from retold.session.session import Session

MAX_CASES = 10_000_000
_UNRECORDED = Gap("no case of its eval showed a request or a call")


class CaseLine(Value, frozen=True):
    result: Result
    record: msgspec.Raw
    """A `CaseRecord`. It is the bulk of the line, and most readers pass over it."""


class SampleLine(Value, frozen=True):
    eval: str
    sample: msgspec.Raw


class _Named(Value, frozen=True):
    id: str


decode_line = msgspec.json.Decoder(CaseLine).decode
decode_record = msgspec.json.Decoder(CaseRecord).decode
decode_sample = msgspec.json.Decoder(Sample).decode
_decode_sample_line = msgspec.json.Decoder(SampleLine).decode
_decode_named = msgspec.json.Decoder(_Named).decode


class SavedEval:
    """Reads results from the disk as they are asked for, so its size costs no memory."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if (folder := folder_of(local_path(path))) is None:
            raise Unreadable(f"{path}: not a saved eval, which is a folder with {MANIFEST} in it")
        self.folder = folder
        self.manifest = manifest_in(folder)
        self.planned = sum(planned.cases for planned in self.manifest.evals)
        if not 0 <= self.planned <= MAX_CASES:
            raise Unreadable(f"{folder}: a saved eval may have at most {MAX_CASES:,} cases")
        self.problems: list[Problem] = []
        self._offsets = array("q", [-1]) * self.planned
        self._earlier: dict[int, list[int]] = {}
        self._end = 0
        self._unrecorded: dict[str, bool] = {}
        self._index()

    def __repr__(self) -> str:
        s = self.summary
        counts = f"{s.passed} passed, {s.failed} failed, {s.na} N/A, {s.skipped} skipped"
        return f"<SavedEval {self.folder}: {s.verdict}; {counts}>"

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.manifest, self.results(), self.is_unrecorded)

    def results(self, numbers: Iterable[int] | None = None) -> Iterator[Result]:
        """The result of each case that has one, in the order of the plan or of `numbers`."""
        return (result for result, _ in self.lines(numbers))

    def lines(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[Result, msgspec.Raw]]:
        """Each result, with its record still encoded."""
        with self._open() as file:
            for number in range(self.planned) if numbers is None else numbers:
                if (offset := self._offsets[number]) >= 0:
                    line = _line_at(file, offset)
                    result = line.result
                    for earlier in self._earlier.get(number, ()):
                        result = _after(_line_at(file, earlier).result, result)
                    yield result, line.record

    def find(self, name: str) -> list[Result]:
        """The cases with this key, or else of this sample, or else whose key contains it."""
        found = [result for result in self.results() if name in result.case.key]
        if not found:
            keys = [result.case.key for result, _ in zip(self.results(), range(2000), strict=False)]
            close = get_close_matches(name, keys, 1, 0.3)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise RetoldError(f"{self.folder} has no case {name!r}{hint}")
        return [r for r in found if name == r.case.key] or (
            [r for r in found if name in (r.case.sample, f"{r.case.variant.eval}/{r.case.sample}")]
            or found
        )

    def sample(self, case: Case) -> Sample:
        return decode_sample(self.sample_json(case))

    def sample_json(self, case: Case) -> bytes:
        try:
            return self.samples[case.variant.eval][case.sample]
        except KeyError:
            raise Unreadable(f"{self.folder / SAMPLES}: {case.key} has no sample") from None

    def record(self, case: Case) -> CaseRecord:
        """Of its last attempt."""
        with self._open() as file:
            try:
                return decode_record(_line_at(file, self._offsets[case.number]).record)
            except ValueError as error:
                raise Unreadable(f"{self.folder}: {case.key} cannot be read: {error}") from None

    def transcript(self, case: Case) -> Transcript:
        """As its scorers saw it, and with the gap that `session` may add."""
        return self.session(case).transcript()

    def session(self, case: Case) -> Session:
        """What was scored, and what every view and export of the case is made from."""
        record = self.record(case)
        if not _is_seen(record) and self.is_unrecorded(case.variant.eval):
            # Away from its eval, nothing else would keep it from passing every prohibition.
            record = with_gap(record, _UNRECORDED)
        return session_in(record, case, self.sample(case).prompt)

    def is_unrecorded(self, eval: str) -> bool:
        """Whether no case shows what the subject did, as when its client is not being recorded.

        Such a subject keeps every prohibition, whatever it does. One case alone cannot tell.
        """
        if eval not in self._unrecorded:
            self._unrecorded[eval] = not self.manifest.of_logs and not self._any_seen(eval)
        return self._unrecorded[eval]

    def _any_seen(self, eval: str) -> bool:
        for result, record in self.lines():
            # The results of 0.1.0 do not say, so their records must.
            with suppress(ValueError):
                if result.case.variant.eval == eval and (
                    _is_seen(decode_record(record)) if result.seen is None else result.seen
                ):
                    return True
        return False

    def checks(self, case: Case) -> list[str]:
        """The labels that go with its result's scores."""
        return next(p.checks for p in self.manifest.evals if p.name == case.variant.eval)

    def note(self, number: int, length: int) -> None:
        """The next line of the file is an attempt at this case."""
        if (before := self._offsets[number]) >= 0:
            self._earlier.setdefault(number, []).append(before)
        self._offsets[number] = self._end
        self._end += length

    def _open(self) -> IO[bytes]:
        return (self.folder / CASES).open("rb", buffering=2**14)

    def _index(self) -> None:
        known = [variant for planned in self.manifest.evals for variant in planned.variants]
        with self._open() as file:
            for at, line in enumerate(file, 1):
                try:
                    case = decode_line(line).result.case
                    if not 0 <= case.number < self.planned or case.variant not in known:
                        raise ValueError("it is not in the plan")
                except (ValueError, RecursionError) as error:
                    if line.strip():
                        message = f"a case that cannot be read ({error}); skipped"
                        self.problems.append(Problem("damaged", message, file.name, at))
                    self._end += len(line)
                else:
                    self.note(case.number, len(line))

    @cached_property
    def samples(self) -> dict[str, dict[str, bytes]]:
        """As JSON, by eval and id."""
        found: dict[str, dict[str, bytes]] = {}
        with (self.folder / SAMPLES).open("rb") as file:
            for at, text in enumerate(file, 1):
                try:
                    line = _decode_sample_line(text)
                    found.setdefault(line.eval, {})[_decode_named(line.sample).id] = bytes(
                        line.sample
                    )
                except ValueError as error:
                    message = f"a sample that cannot be read ({error}); skipped"
                    self.problems.append(Problem("damaged", message, file.name, at))
        return found


def session_in(record: CaseRecord, case: Case, prompt: str) -> Session:
    """A transcript that 0.1.0 kept beside the log goes into it now, as a subject's does."""
    events = record.events or [header(Meta(case.key))]
    if record.returned is None:
        return fold(events)
    ends = [event for event in events if type(event) is RunEnded and not event.subagent]
    end, folding = ends[-1] if ends else RunEnded("completed"), Fold()
    for event in events:
        if event is not end:
            folding.feed(event)
    told = absorb(record.returned, folding.session, folding.feed, prompt, end.time)
    metrics, files = end.metrics | told.metrics, end.files | told.files
    cause = told.stop_cause or end.stop_cause
    outcome = told if told.status else end
    folding.feed(replace(outcome, time=end.time, stop_cause=cause, metrics=metrics, files=files))
    return folding.session


def shows_work(events: list[Event]) -> bool:
    """Whether there is more to go on than an answer, which is recorded as text alone."""
    for event in events:
        if type(event) is Stated:
            return True
        if type(event) is Responded and not event.aside:
            is_request = event.usage or event.response_id or event.stop or event.provider
            if is_request or ToolCall in map(type, event.content):
                return True
    return False


def _is_seen(record: CaseRecord) -> bool:
    return record.returned is not None or shows_work(record.events)


def with_gap(record: CaseRecord, gap: Gap) -> CaseRecord:
    """Unless it has one already, or has no log at all."""
    if not record.events or Gap in map(type, record.events):
        return record
    return replace(record, events=[*record.events[:-1], gap, record.events[-1]])


def _line_at(file: IO[bytes], offset: int) -> CaseLine:
    file.seek(offset)
    return decode_line(file.readline())


def _after(earlier: Result, result: Result) -> Result:
    return replace(
        result,
        spend=earlier.spend + result.spend,
        judge_spend=earlier.judge_spend + result.judge_spend,
        attempts=result.attempts + (0 if earlier.verdict == "skipped" else earlier.attempts),
    )


def manifest_in(folder: Path) -> Manifest:
    document = Source(path := folder / MANIFEST).document
    if not isinstance(document, dict) or document.get("format") != "retold-eval":
        raise Unreadable(f"{path}: not the manifest of a saved eval")
    if document.get("version") != VERSION:
        raise Unreadable(
            f"{path}: this eval has format version {document.get('version')}, and this retold "
            f"reads version {VERSION}. Upgrade retold to open it."
        )
    try:
        return msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        raise Unreadable(f"{path}: damaged: {error}") from None
