"""From evals to the cases to run, in order: eval, sample, model, axes, trial."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from retold.errors import RetoldError
from retold.evals.defining.eval import Eval
from retold.evals.reading.results import Case, Planned, Variant
from retold.evals.reading.saved import MAX_CASES, decode_sample
from retold.evals.running.digests import check_digests, code_digest, setup_digest
from retold.model.sample import Sample
from retold.model.value import Value
from retold.recording.faults import lacks_key
from retold.scoring.checks import run_file
from retold.scoring.score import label_of


class EvalPlan(Value, frozen=True):
    planned: Planned
    samples: dict[str, bytes]
    """As JSON, by id. Each case decodes its own copy, which is also what a regrade will see."""


def evals_among(names: dict[str, Any]) -> list[Eval]:
    """The evals that a file defines, alone or in a list."""
    listed = (value if isinstance(value, list | tuple) else [value] for value in names.values())
    return list({found: None for group in listed for found in group if isinstance(found, Eval)})


def defined_in(path: Path) -> tuple[dict[str, Any], str | None]:
    """A file's names. If it builds a client whose key is not set: those with a dummy, and why."""
    try:
        return run_file(path), None
    except RetoldError as error:
        if not (error.__context__ and lacks_key(error.__context__)):
            raise
        from retold.replaying.playback import stand_in_keys

        with stand_in_keys():
            return run_file(path), str(error)


def load_evals(path: Path) -> tuple[list[Eval], str | None]:
    names, keyless = defined_in(path)
    if not (evals := evals_among(names)):
        raise RetoldError(f"{path} defines no eval. Give one a name: `support = Eval(...)`.")
    return evals, keyless


def plans_of(
    evals: Sequence[Eval], only: Sequence[str], tags: Sequence[str], file: Path | None
) -> list[EvalPlan]:
    names = [eval.name for eval in evals]
    plans = [plan for eval in evals if (plan := _plan(eval, only, tags, file)).samples]
    if not plans:
        options = [*(f"--only {name}" for name in only), *(f"--tag {tag}" for tag in tags)]
        cause = f"no sample matches {' '.join(options)}" if options else "there are no samples"
        raise RetoldError(f"nothing to run: {cause} (the evals are {', '.join(names) or 'none'})")
    if (cases := sum(plan.planned.cases for plan in plans)) > MAX_CASES:
        raise RetoldError(f"{cases:,} cases are planned, and one run may have {MAX_CASES:,}")
    return plans


def cases_of(plans: Sequence[EvalPlan]) -> Iterator[tuple[Case, bytes]]:
    number = 0
    for plan in plans:
        variants, trials, base = plan.planned.variants, plan.planned.trials, plan.planned.seed
        for id, sample in plan.samples.items():
            for variant in variants:
                for trial in range(trials):
                    seed = None if base is None else (base + trial) % 2**64
                    yield Case(number, variant, id, trial, trials, seed), sample
                    number += 1


def _plan(eval: Eval, only: Sequence[str], tags: Sequence[str], file: Path | None) -> EvalPlan:
    samples: dict[str, bytes] = {}
    places: dict[str, int] = {}
    digest = sha256()
    for place, given in enumerate(eval.samples, 1):
        try:
            sample = _checked(given)
        except (TypeError, ValueError, RecursionError) as error:
            raise RetoldError(f"eval {eval.name}: sample {place} is not valid: {error}") from None
        if (first := places.setdefault(sample.id, place)) != place:
            raise RetoldError(
                f"eval {eval.name}: samples {first} and {place} both have the id {sample.id!r}"
            )
        if _selected(eval.name, sample, only, tags):
            samples[sample.id] = _encode(sample)
            digest.update(samples[sample.id])
    variants = [
        Variant(eval.name, model, dict(zip(eval.axes, values, strict=True)))
        for model in list[Any](eval.models) or [None]
        for values in product(*eval.axes.values())
    ]
    checks = list(map(label_of, eval.scorers))
    planned = Planned(
        *(eval.name, checks, variants, len(samples), eval.trials, eval.seed),
        samples_digest=digest.hexdigest(),
        code_digest=code_digest(eval, file),
        check_digests=check_digests(eval),
        setup_digest=setup_digest(eval),
    )
    return EvalPlan(planned, samples)


def _builtin(value: Any) -> Any:
    """For pydantic's models and NumPy's numbers."""
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} cannot be saved as JSON")


_encode = msgspec.json.Encoder(enc_hook=_builtin).encode


def _checked(given: Any) -> Sample:
    """Constructors check nothing. A number will do as an id."""
    if isinstance(given, Sample) and not isinstance(given.id, str):
        given = msgspec.structs.replace(given, id=str(given.id))
    return decode_sample(_encode(given))


def _selected(eval: str, sample: Sample, only: Sequence[str], tags: Sequence[str]) -> bool:
    if tags and not _folded(tags) & _folded(sample.tags):
        return False
    return not only or any(
        name == pattern or fnmatchcase(name, pattern)
        for name in (eval, sample.id, f"{eval}/{sample.id}")
        for pattern in only
    )


def _folded(tags: Sequence[str]) -> set[str]:
    """A sheet's tags are typed by hand."""
    return {tag.strip().casefold() for tag in tags}
