"""The one writer of a saved eval."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO

import msgspec

from retold.errors import RetoldError
from retold.evals.reading.layout import CASES, INPUTS, MANIFEST, SAMPLES, folder_of
from retold.evals.reading.results import Manifest, Planned, digests_differ
from retold.evals.reading.saved import SampleLine, SavedEval, manifest_in
from retold.evals.running.inputs import Inputs
from retold.evals.running.job import CaseOutcome
from retold.home import write_private

_SYNC_SECONDS = 1.0
_NAMED = 5
_CHANGES = {
    "samples_digest": "samples",
    "variants": "models or axes",
    "trials": "trials",
    "seed": "seed",
    "checks": "scorers",
    "code_digest": "code",
}


class EvalWriter:
    def __init__(
        self, folder: Path, file: IO[bytes], earlier: Path | None, inputs: Inputs | None
    ) -> None:
        if file.tell():
            # A line that a crash tore must not swallow the next.
            file.seek(-1, os.SEEK_END)
            file.write(b"" if file.read(1) == b"\n" else b"\n")
            file.flush()
        self.saved = SavedEval(folder)
        """It is told of each line, so that it need not read them all again at the end."""
        self.earlier = earlier
        """Where the eval that the folder held has been moved to."""
        self._file, self._synced, self._inputs = file, time.monotonic(), inputs

    def append(self, outcomes: Sequence[CaseOutcome]) -> None:
        for outcome in outcomes:
            # First, so that no result is ever saved without what it depends on.
            if outcome.uses and self._inputs and (new := self._inputs.add(outcome.uses)):
                note_inputs(self.saved.folder, new)
        self._file.write(b"".join([outcome.line for outcome in outcomes]))
        self._file.flush()
        for outcome in outcomes:
            self.saved.note(outcome.number, len(outcome.line))
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def stopped(self, reason: str) -> None:
        self.saved.manifest = msgspec.structs.replace(self.saved.manifest, stopped=reason)
        _write_manifest(self.saved.folder, self.saved.manifest)


@contextmanager
def writing(
    folder: Path,
    manifest: Manifest,
    samples: dict[str, dict[str, bytes]],
    resume: bool = False,
    inputs: Inputs | None = None,
) -> Iterator[EvalWriter]:
    """Begin a saved eval or go on with one. `samples` are JSON, by eval and id."""
    from filelock import FileLock, Timeout

    if not resume:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    elif not folder_of(folder):
        raise RetoldError(f"{folder} holds no saved eval to resume")
    try:
        lock = FileLock(folder / ".lock", mode=0o600).acquire(timeout=1)
    except Timeout:
        raise RetoldError(f"another eval is writing to {folder}") from None
    with lock:
        earlier = None if resume else _set_aside(folder)
        if resume:
            saved = manifest_in(folder)
            _refuse_changes(folder, saved.evals, manifest.evals)
            if inputs:
                _refuse_changed_inputs(folder, inputs)
            manifest = msgspec.structs.replace(manifest, created_at=saved.created_at)
        else:
            _begin(folder, samples)
        if inputs:
            write_private(folder / INPUTS, msgspec.json.encode(inputs.digests) + b"\n")
        # Last, since it is what makes the folder a saved eval.
        _write_manifest(folder, manifest)
        with (folder / CASES).open("a+b") as file:
            try:
                yield EvalWriter(folder, file, earlier, inputs)
            finally:
                if inputs and (listings := inputs.list_again()):
                    note_inputs(folder, listings)
            os.fsync(file.fileno())


def note_inputs(folder: Path, digests: dict[str, str | None]) -> None:
    with (folder / INPUTS).open("ab") as file:
        file.write(msgspec.json.encode(digests) + b"\n")


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    write_private(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def _set_aside(folder: Path) -> Path | None:
    if not folder_of(folder):
        return None
    earlier = folder / "earlier" / stamp(manifest_in(folder).created_at)
    while earlier.exists():
        # A regrade has the time of its original.
        earlier = earlier.with_name(f"{earlier.name}+")
    earlier.mkdir(mode=0o700, parents=True)
    for name in (MANIFEST, CASES, SAMPLES, INPUTS):
        with suppress(FileNotFoundError):
            (folder / name).rename(earlier / name)
    return earlier


def stamp(moment: datetime) -> str:
    """A name for a folder, which sorts by time."""
    return f"{moment:%Y%m%d-%H%M%S-%f}"[:-3]


def _begin(folder: Path, samples: dict[str, dict[str, bytes]]) -> None:
    for name in (MANIFEST, CASES, SAMPLES, INPUTS):
        if (folder / name).exists():
            raise RetoldError(f"{folder} already holds {name}. Choose another folder.")
    lines, encoder = bytearray(), msgspec.json.Encoder()
    for eval, by_id in samples.items():
        for sample in by_id.values():
            encoder.encode_into(SampleLine(eval, msgspec.Raw(sample)), lines, -1)
            lines += b"\n"
    write_private(folder / SAMPLES, bytes(lines))
    write_private(folder / CASES, b"")


def _refuse_changes(folder: Path, before: list[Planned], now: list[Planned]) -> None:
    changed = ["the choice of evals"]
    if [planned.name for planned in before] == [planned.name for planned in now]:
        changed = [
            f"the {what} of {old.name}"
            for old, new in zip(before, now, strict=True)
            for field, what in _CHANGES.items()
            if getattr(old, field) != getattr(new, field)
        ] or [
            f"the helpers or settings of {old.name}"
            for old, new in zip(before, now, strict=True)
            if digests_differ(old.setup_digest, new.setup_digest)
        ]
    _refuse(folder, changed)


def _refuse_changed_inputs(folder: Path, inputs: Inputs) -> None:
    """The inputs take over the digests of the results that are kept."""
    saved = SavedEval(folder)
    if not any(result.verdict in ("passed", "failed") for result in saved.results()):
        return
    if not (folder / INPUTS).exists():
        return _refuse(folder, inputs.newer_than(saved.manifest.created_at.timestamp()))
    digests: dict[str, str | None] = {}
    for line in (folder / INPUTS).read_bytes().splitlines():
        # A line that a crash tore was for a result that was never saved.
        with suppress(ValueError):
            digests |= msgspec.json.decode(line, type=dict[str, str | None])
    _refuse(folder, inputs.changed(digests, folder))
    inputs.digests |= digests


def _refuse(folder: Path, changed: list[str]) -> None:
    if len(changed) > _NAMED:
        changed = [*changed[:_NAMED], f"{len(changed) - _NAMED:,} more"]
    if changed:
        raise RetoldError(
            f"cannot resume {folder}: {' and '.join(changed)} changed since it began. "
            "Give the same file and options as then, or start again in another folder."
        )
