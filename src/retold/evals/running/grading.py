"""Evals with no subject: grading logs, and grading a saved eval again. Neither is changed.

One small log is graded in this process, so what it takes to run many is imported where it is used.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
from msgspec.structs import replace

from retold.errors import RetoldError
from retold.evals.defining.eval import Eval
from retold.evals.reading.results import VERSION, Case, Gate, Manifest, Planned, Result, Variant
from retold.evals.reading.saved import CaseLine, SavedEval, decode_line
from retold.evals.running.job import CaseOutcome, Job, Task, outcome_of, with_log_inside
from retold.formats import read
from retold.model.sample import Sample
from retold.model.value import Value, well_formed
from retold.scoring import checks
from retold.scoring.score import label_of
from retold.session.fold import fold
from retold.session.session import Session

if TYPE_CHECKING:
    from retold.evals.running.runner import Watcher
    from retold.evals.running.writer import EvalWriter

_LOGS = Variant("logs")


class Checks(Value, frozen=True):
    """Checks as they were given, which unlike the scorers themselves can go to any worker."""

    expressions: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()


def grade_logs(
    paths: Sequence[Path],
    given: Checks,
    gate: Gate,
    output: Path | None = None,
    cluster: str | None = None,
    progress: "Watcher | None" = None,
) -> SavedEval:
    """Each log is a case. Without `output`, nothing is written."""
    rebuild = partial(_log_grader, given)
    job = Job(rebuild(), rebuild, resumable=False, keeps_logs=output is not None)
    grader, paths = job.evals[_LOGS.eval], sorted(paths, key=str)
    samples = {name: msgspec.json.encode(Sample(name, [])) for name in _names(paths)}
    planned = Planned(grader.name, list(map(label_of, grader.scorers)), [_LOGS], len(paths))
    manifest = Manifest("retold-eval", VERSION, datetime.now(UTC), [planned], gate, of_logs=True)
    tasks = (
        Task(Case(number, _LOGS, name), sample, log=os.fsencode(paths[number]))
        for number, (name, sample) in enumerate(samples.items())
    )
    unsaved = _Unsaved(manifest, samples, paths)
    if len(paths) == 1 and not (output or cluster):
        unsaved.append([job.grade_log(next(tasks).case, os.fsencode(paths[0]))])
        return unsaved
    from retold.evals.running.runner import Progress, engine, save
    from retold.evals.running.schedule import Limits
    from retold.evals.running.writer import writing
    from retold.processes import cores

    # More workers than cores help only where a scorer waits, and each holds a whole session.
    waits = cluster or checks.may_wait(grader.scorers)
    limits = Limits(max(cores(), Limits().concurrency) if waits else cores())
    with engine(job, limits, cluster) as run:
        outcomes = run(map(with_log_inside, tasks) if cluster else tasks)
        if output is None:
            save(outcomes, unsaved.append, Progress(Path(), len(paths)), progress)
            return unsaved
        with writing(output, _graded_by(job, manifest), unsaved.samples) as writer:
            save(outcomes, writer.append, Progress(output, len(paths), writer.earlier), progress)
    return writer.saved


def _log_grader(given: Checks) -> dict[str, Eval]:
    scorers = list(map(checks.parse, given.expressions))
    for file in given.files:
        scorers += checks.among(checks.run_file(file), file)
    return {_LOGS.eval: Eval(_LOGS.eval, _not_run, [], scorers)}


def _names(paths: Sequence[Path]) -> list[str]:
    """Below the folder that they share, so that a comparison pairs the logs of two folders."""
    whole = [path.absolute().parts for path in paths]
    # What the first and the last in order share, all do.
    shared = len(list(takewhile(bool, map(str.__eq__, min(whole)[:-1], max(whole)[:-1]))))
    names = [well_formed("/".join(parts[shared:])) for parts in whole]
    if len(set(names)) < len(names):
        return [f"{name}~{number}" for number, name in enumerate(names, 1)]
    return names


class _Unsaved(SavedEval):
    """Results in memory. A report that shows a case reads its log again."""

    def __init__(
        self, manifest: Manifest, samples: dict[str, bytes], paths: Sequence[Path]
    ) -> None:
        self.folder, self.manifest, self.planned, self.problems = Path(), manifest, len(paths), []
        self.samples, self._paths = {_LOGS.eval: samples}, paths
        self._results: dict[int, Result] = {}

    def append(self, outcomes: Sequence[CaseOutcome]) -> None:
        for outcome in outcomes:
            self._results[outcome.number] = decode_line(outcome.line).result

    def results(self, numbers: Iterable[int] | None = None) -> Iterator[Result]:
        return map(self._results.__getitem__, sorted(self._results) if numbers is None else numbers)

    def session(self, case: Case) -> Session:
        log = self._results[case.number].log
        return read(self._paths[case.number]) if log and log.session is not None else fold([])


def regrade(
    saved: SavedEval,
    given: Checks,
    output: Path,
    gate: Gate | None = None,
    cluster: str | None = None,
    progress: "Watcher | None" = None,
) -> SavedEval:
    """A file among the checks that defines evals gives each saved eval its namesake's scorers."""
    from retold.evals.defining.command import STDOUT_GAP, Command
    from retold.evals.running.runner import Progress, engine, save
    from retold.evals.running.schedule import Limits
    from retold.evals.running.writer import writing

    if saved.folder.resolve() == output.resolve():
        raise RetoldError(f"{output} is the eval to regrade. Choose another folder for the result.")
    rebuild = partial(_graders, [planned.name for planned in saved.manifest.evals], given)
    job = Job(rebuild(), rebuild, resumable=False)
    for name, grader in job.evals.items():
        if isinstance(grader.subject, Command) and grader.subject.result == "stdout":
            job.gaps[name] = STDOUT_GAP
    manifest = _graded_by(job, replace(saved.manifest, gate=gate or saved.manifest.gate))
    with engine(job, Limits(), cluster) as run, writing(output, manifest, saved.samples) as writer:
        state = Progress(output, saved.planned, writer.earlier)
        save(run(_tasks(saved, writer)), writer.append, state, progress)
    return writer.saved


def _graded_by(job: Job, manifest: Manifest) -> Manifest:
    """With no digest of code, it is never resumed under other scorers."""
    from retold.evals.running.digests import check_digests

    def replanned(old: Planned) -> Planned:
        grader = job.evals[old.name]
        labels = list(map(label_of, grader.scorers))
        return replace(old, checks=labels, code_digest="", check_digests=check_digests(grader))

    return replace(manifest, evals=list(map(replanned, manifest.evals)))


def own_checks(saved: SavedEval) -> Checks:
    """The file that the eval was run from. Code that came with the folder is never run."""
    file = Path(saved.manifest.file or "")
    if (
        file.is_file()
        and file == file.resolve()
        and not file.is_relative_to(saved.folder.resolve())
    ):
        return Checks(files=(file,))
    raise RetoldError(
        f"nothing to check {saved.folder} with: add --checks and the eval's file, or --check EXPR"
    )


def _tasks(saved: SavedEval, writer: "EvalWriter") -> Iterator[Task]:
    for result, record in saved.lines():
        if result.verdict == "skipped":
            writer.append([outcome_of(result)])
        else:
            line = msgspec.json.encode(CaseLine(replace(result, scores=[]), record))
            yield Task(result.case, saved.sample_json(result.case), saved=line)


def _graders(names: list[str], given: Checks) -> dict[str, Eval]:
    from retold.evals.defining.command import Command
    from retold.evals.running.plan import defined_in, evals_among

    shared = list(map(checks.parse, given.expressions))
    own: dict[str, Eval] = {}
    for file in given.files:
        defined = defined_in(file)[0]
        if evals := evals_among(defined):
            own |= {eval.name: eval for eval in evals}
        else:
            shared += checks.among(defined, file)
    if own and (missing := [name for name in names if name not in own]):
        raise RetoldError(f"the saved eval is {missing[0]}, and the file has only {', '.join(own)}")

    def grader(name: str) -> Eval:
        eval = own.get(name) or Eval(name, _not_run, [])
        # A `Command` stays, not to be run, but as it tells what its cases cannot show.
        subject = eval.subject if isinstance(eval.subject, Command) else _not_run
        return Eval(name, subject, [], [*eval.scorers, *shared], timeout=eval.timeout)

    return {name: grader(name) for name in names}


def _not_run(*arguments: object) -> NoReturn:
    raise AssertionError("grading runs no subject")
