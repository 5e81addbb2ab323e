"""Grading session files, on all cores. Only the checks are judged, not how a session ended."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Literal

from retold.errors import Unreadable, Unrecognised
from retold.formats import read_transcript
from retold.formats.source import printable_path
from retold.model.sample import Sample
from retold.model.value import Value
from retold.parallel import each_file
from retold.scoring import checks
from retold.scoring.score import Score, Scorer, Verdict, grade, verdict


class Checks(Value, frozen=True):
    """Checks as they were given, which unlike the scorers themselves can go to any worker."""

    expressions: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()


class Graded(Value, frozen=True):
    path: str
    verdict: Verdict | Literal["skipped"]
    """A log that cannot be read is N/A. A file that is no log is skipped."""
    session: str | None = None
    title: str = ""
    scores: list[Score] = []
    problems: int = 0
    error: str | None = None


@cache
def scorers_of(given: Checks) -> list[Scorer]:
    return [
        *map(checks.parse, given.expressions),
        *(s for file in given.files for s in checks.load(file)),
    ]


def grade_files(paths: Sequence[Path], given: Checks) -> Iterator[Graded]:
    """In the order in which they finish."""
    scorers_of(given)
    return (graded for _, graded in each_file(partial(_grade_by, given), paths))


def _grade_by(given: Checks, path: Path) -> Graded:
    return grade_file(scorers_of(given), path)


def grade_file(scorers: Sequence[Scorer], path: Path) -> Graded:
    name = printable_path(path)
    try:
        transcript, session = read_transcript(path)
    except Unreadable as error:
        return Graded(
            name, "skipped" if isinstance(error, Unrecognised) else "na", error=str(error)
        )
    sample = Sample(session.meta.id, [run.prompt.text for run in session.runs if run.prompt])
    scores = grade(transcript, scorers, sample)
    return Graded(
        name, verdict(scores), session.meta.id, session.title, scores, len(session.problems)
    )
