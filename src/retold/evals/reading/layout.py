"""The files of a saved eval. Any command may ask whether a path is one, so this imports little."""

from pathlib import Path

MANIFEST, SAMPLES, CASES = "eval.json", "samples.jsonl", "cases.jsonl"
INPUTS = "inputs.jsonl"


def folder_of(path: Path) -> Path | None:
    """The saved eval that this path is, or is one of the files of."""
    folder = path.parent if path.name in (MANIFEST, SAMPLES, CASES, INPUTS) else path
    return folder if (folder / MANIFEST).is_file() and (folder / CASES).is_file() else None
