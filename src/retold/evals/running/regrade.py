"""Grading a saved eval again. No subject runs, and the original is left as it is."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from retold.errors import RetoldError
from retold.evals.defining.command import Command
from retold.evals.defining.eval import Eval
from retold.evals.reading.results import Gate, Planned
from retold.evals.reading.saved import CaseLine, SavedEval
from retold.evals.running.digests import check_digests
from retold.evals.running.job import Job, Task, outcome_of
from retold.evals.running.plan import EvalPlan, defined_in, evals_among
from retold.evals.running.runner import Progress, Watcher, engine, save
from retold.evals.running.schedule import Limits
from retold.evals.running.writer import EvalWriter, writing
from retold.scoring import checks
from retold.scoring.logs import Checks
from retold.scoring.score import Scorer, label_of


def regrade(
    saved: SavedEval,
    given: Checks,
    output: Path,
    gate: Gate | None = None,
    cluster: str | None = None,
    progress: Watcher | None = None,
) -> SavedEval:
    """A file among the checks that defines evals gives each saved eval its namesake's scorers."""
    if saved.folder.resolve() == output.resolve():
        raise RetoldError(f"{output} is the eval to regrade. Choose another folder for the result.")
    rebuild = partial(_graders, [planned.name for planned in saved.manifest.evals], given)
    graders = rebuild()
    planned = [_replanned(old, graders[old.name]) for old in saved.manifest.evals]
    manifest = replace(saved.manifest, evals=planned, gate=gate or saved.manifest.gate)
    plans = [EvalPlan(one, saved.samples.get(one.name, {})) for one in planned]
    with (
        engine(Job(graders, rebuild), Limits(), cluster) as run,
        writing(output, manifest, plans) as writer,
    ):
        state = Progress(output, saved.planned, writer.earlier)
        save(run(_tasks(saved, writer)), writer, state, progress)
    return writer.saved


def _replanned(old: Planned, grader: Eval) -> Planned:
    """With no digest of code, a regraded eval is never resumed under other scorers."""
    labels = list(map(label_of, grader.scorers))
    return replace(old, checks=labels, code_digest="", check_digests=check_digests(grader))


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


def _tasks(saved: SavedEval, writer: EvalWriter) -> Iterator[Task]:
    for result, record in saved.lines():
        if result.verdict == "skipped":
            writer.append([outcome_of(result)])
        else:
            line = msgspec.json.encode(CaseLine(replace(result, scores=[]), record))
            yield Task(result.case, saved.sample_json(result.case), saved=line)


def _graders(names: list[str], given: Checks) -> dict[str, Eval]:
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
    return {
        name: _with_scorers(own[name], shared) if own else Eval(name, _not_run, [], shared)
        for name in names
    }


def _with_scorers(eval: Eval, more: list[Scorer]) -> Eval:
    """A `Command` stays, not to be run, but as it tells what its cases cannot show."""
    subject = eval.subject if isinstance(eval.subject, Command) else _not_run
    return Eval(eval.name, subject, [], [*eval.scorers, *more], timeout=eval.timeout)


def _not_run(*arguments: object) -> NoReturn:
    raise AssertionError("a regrade runs no subject")
