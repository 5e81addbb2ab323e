"""Running evals, which ends in a saved eval."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retold.errors import RetoldError
from retold.evals.defining.command import Command
from retold.evals.defining.eval import Eval
from retold.evals.reading.layout import folder_of
from retold.evals.reading.results import VERSION, CaseVerdict, Gate, Manifest, Result
from retold.evals.reading.saved import SavedEval, decode_line
from retold.evals.running.inputs import Inputs, Uses, own_modules, programs, watching
from retold.evals.running.job import CaseOutcome, Engine, Job, Task, outcome_of
from retold.evals.running.plan import EvalPlan, cases_of, load_evals, plans_of
from retold.evals.running.pool import run_tasks
from retold.evals.running.schedule import Budget, Limits
from retold.evals.running.writer import EvalWriter, stamp, writing
from retold.home import data_folder, local_path

if TYPE_CHECKING:
    from retold.replaying.recordings import Recordings

FolderName = str | os.PathLike[str] | None


@dataclasses.dataclass
class Progress:
    """A run so far, as its `progress` callback sees it several times a second."""

    folder: Path
    planned: int
    earlier: Path | None = None
    """Where the eval that the folder held has been moved to."""
    verdicts: Counter[str] = dataclasses.field(default_factory=Counter)
    retries: int = 0
    cost_usd: float = 0.0


Watcher = Callable[[Progress], object]


def run_eval(
    evals: Eval | Sequence[Eval] | str | os.PathLike[str],
    output: FolderName = None,
    *,
    only: Sequence[str] = (),
    tags: Sequence[str] = (),
    resume: bool = False,
    min_pass: float = 1.0,
    max_na: float = 0,
    concurrency: int = 8,
    retries: int = 4,
    max_cost: float | None = None,
    cluster: str | None = None,
    record: FolderName = None,
    playback: FolderName = None,
    ignore: Sequence[str] = (),
    progress: Watcher | None = None,
    **settings: Any,
) -> SavedEval:
    """Run an eval, a list of them or every one in a Python file, and save it in `output`.

    `settings` replace fields of each eval, such as `models`, `trials` or `timeout`.
    `record` is a folder to keep each case's model traffic in, and `playback` one to answer it from.
    """
    if not 0 <= min_pass <= 1 or not max_na >= 0 or concurrency < 1:
        raise RetoldError("min_pass is from 0 to 1, max_na from 0, and concurrency from 1")
    with _recordings(record, playback, ignore, cluster) as recordings:
        file = Path(evals).expanduser().resolve() if isinstance(evals, str | os.PathLike) else None
        inputs = Inputs(file.parent if file else Path.cwd())
        with watching(inputs.root) as watch:
            listed, keyless = load_evals(file) if file else (_listed(evals), None)
            rebuild = partial(_from_file, file, settings) if file else None
            job = Job(_by_name(listed, settings), rebuild, recordings, inputs.root)
        inputs.add(own_modules() | watch.take() | _programs_of(job.evals.values()))
        plans = plans_of(list(job.evals.values()), _listed(only), _listed(tags), file)
        planned, gate = [plan.planned for plan in plans], Gate(min_pass, max_na)
        manifest = Manifest(
            "retold-eval", VERSION, datetime.now(UTC), planned, gate, str(file) if file else None
        )
        name = file.stem if file else planned[0].name
        folder = local_path(output) if output else _default_folder(name, resume)
        samples = {plan.planned.name: plan.samples for plan in plans}
        budget = None if max_cost is None else Budget(max_cost)
        with (
            engine(job, Limits(concurrency, retries, budget), cluster) as run,
            writing(folder, manifest, samples, resume, inputs) as writer,
        ):
            state = Progress(folder, writer.saved.planned, writer.earlier)
            tasks = _tasks(plans, state, writer, keyless)
            save(run(tasks), writer.append, state, progress, budget)
            if budget and budget.stop and state.verdicts.total() < state.planned:
                writer.stopped(budget.stop)
    return writer.saved


def _programs_of(evals: Iterable[Eval]) -> Uses:
    """A worker notes them too, but not if it is killed at the time limit."""
    commands = [eval.subject for eval in evals if isinstance(eval.subject, Command)]
    lines = [([*map(str, c.arguments)], None, {**os.environ, **c.env}) for c in commands]
    return {file: "read" for line in lines for file in programs(*line)}


@contextmanager
def _recordings(
    record: FolderName, playback: FolderName, ignore: Sequence[str], cluster: str | None
) -> "Iterator[Recordings | None]":
    if not (record or playback or ignore):
        yield None
        return
    from retold.replaying.playback import stand_in_keys
    from retold.replaying.recordings import recordings_in

    if cluster:
        raise RetoldError("a cluster's workers cannot reach this machine's recordings")
    # From before the eval's file is loaded, since that is where clients are built.
    with stand_in_keys() if playback else nullcontext():
        yield recordings_in(record, playback, ignore)


def engine(job: Job, limits: Limits, cluster: str | None) -> AbstractContextManager[Engine]:
    """What runs the tasks: this machine's workers, or a cluster's."""
    if cluster is None:
        return nullcontext(partial(run_tasks, job, limits))
    from retold.evals.running.cluster import cluster_engine

    return cluster_engine(cluster, job, limits)


def save(
    batches: Generator[list[CaseOutcome], None, None],
    append: Callable[[list[CaseOutcome]], None],
    state: Progress,
    progress: Watcher | None,
    budget: Budget | None = None,
) -> None:
    with closing(batches):
        for outcomes in chain([[]], batches):
            append(outcomes)
            for outcome in outcomes:
                state.cost_usd += outcome.cost_usd
                if budget:
                    budget.add(decode_line(outcome.line).result)
                if outcome.retry:
                    state.retries += 1
                else:
                    state.verdicts[outcome.verdict] += 1
            if progress:
                progress(state)


def _tasks(
    plans: list[EvalPlan], state: Progress, writer: EvalWriter, keyless: str | None
) -> Iterator[Task]:
    done = bytearray(state.planned)
    for result in writer.saved.results():
        if result.verdict in ("passed", "failed"):
            done[result.case.number] = True
            state.verdicts[result.verdict] += 1
    models = {variant.model for plan in plans for variant in plan.planned.variants}
    hindrances = {model: _hindrance(model, keyless) for model in models}
    for case, sample in cases_of(plans):
        if done[case.number]:
            continue
        if hindrance := hindrances[case.variant.model]:
            verdict, reason = hindrance
            writer.append([outcome_of(Result(case, verdict, error=reason, error_kind="infra"))])
            state.verdicts[verdict] += 1
        else:
            yield Task(case, sample)


def _hindrance(model: str | None, keyless: str | None) -> tuple[CaseVerdict, str] | None:
    """Why this model's cases are not run. `keyless` is the file's error for want of a key."""
    if model:
        from retold.client import missing_key

        # It raises for a name that only the subject understands.
        with suppress(RetoldError):
            variable = missing_key(model)
            return ("skipped", f"{variable} is not set") if variable else None
    return ("na", keyless) if keyless else None


def _from_file(file: Path, settings: Mapping[str, Any]) -> dict[str, Eval]:
    return _by_name(load_evals(file)[0], settings)


def _by_name(evals: Iterable[Eval], settings: Mapping[str, Any]) -> dict[str, Eval]:
    named: dict[str, Eval] = {}
    for eval in evals:
        if eval.name in named:
            raise RetoldError(f"two evals are named {eval.name}; give each its own name")
        named[eval.name] = _with(eval, settings)
    return named


def _with(eval: Eval, settings: Mapping[str, Any]) -> Eval:
    given = {name: value for name, value in settings.items() if value is not None}
    if "axes" in given:
        given["axes"] = {**eval.axes, **given["axes"]}
    return dataclasses.replace(eval, **given)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Eval) else list(given)


def _default_folder(name: str, resume: bool) -> Path:
    """A new one, or to resume the latest."""
    parent = data_folder() / "evals" / re.sub(r"[^\w-]", "_", name)[:100]
    if not resume:
        return parent / stamp(datetime.now(UTC))
    if earlier := [folder for folder in parent.glob("*") if folder_of(folder)]:
        return max(earlier)
    raise RetoldError(f"there is no earlier run of {name} to resume; name its folder with -o")
