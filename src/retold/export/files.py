"""Exporting many sessions into a folder, on all cores, with one session in memory on each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from retold.errors import RetoldError
from retold.export import TARGETS, Options, exported
from retold.formats import parts_of, read
from retold.home import write_private


class Written(NamedTuple):
    source: Path
    output: Path | None
    notes: list[str]
    problems: int = 0
    error: str | None = None


def export_files(
    paths: Sequence[Path], to: str, folder: Path, options: Options
) -> Iterator[Written]:
    """Each output is named after its source. They come in the order in which they finish."""
    from retold.parallel import each_file

    names, seen = {}, Counter[str]()
    for path in paths:
        name = stem = _stem(path)
        while seen[name.lower()]:
            seen[stem.lower()] += 1
            name = f"{stem}~{seen[stem.lower()]}"
        seen[name.lower()] += 1
        names[path] = folder / f"{name}{TARGETS[to].suffix}"
    refuse_to_overwrite(list(names.values()), paths)
    # Only the few names that had to be changed go to the workers.
    renamed = {path: output for path, output in names.items() if "~" in output.name}
    return (
        written for _, written in each_file(partial(_export, to, folder, renamed, options), paths)
    )


def refuse_to_overwrite(outputs: Sequence[Path], sources: Sequence[Path]) -> None:
    if existing := {_inode(output): output for output in outputs if output.exists()}:
        for source in (
            file for path in sources if path.exists() for file in (path, *parts_of(path))
        ):
            if clash := existing.get(_inode(source)):
                raise RetoldError(f"{clash} is one of the files being read. Choose another -o.")


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _export(
    to: str, folder: Path, renamed: dict[Path, Path], options: Options, path: Path
) -> Written:
    try:
        session = read(path)
        data, notes = exported(session, to, options)
    except RetoldError as error:
        return Written(path, None, [], error=str(error))
    output = renamed.get(path) or folder / f"{_stem(path)}{TARGETS[to].suffix}"
    write_private(output, data)
    return Written(path, output, notes, len(session.problems))


def _stem(path: Path) -> str:
    return path.name.partition(".json")[0].removesuffix(".har")
