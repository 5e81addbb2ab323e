"""From what people type to the files that they mean."""

from collections.abc import Sequence
from pathlib import Path

import click

from retold.errors import RetoldError


def files_of(given: Sequence[str]) -> list[Path]:
    """Every session file that these arguments name."""
    from retold.formats import find

    files = find(map(_path, given))
    if not files:
        raise RetoldError(f"no logs (.jsonl, .json, .har) in {', '.join(given)}")
    return files


def file_of(given: str) -> Path:
    """The one session file that this argument names."""
    files = files_of([given])
    if len(files) > 1:
        raise RetoldError(f"{given} holds {len(files):,} files; name one of them")
    return files[0]


def _path(given: str) -> Path:
    path = Path(given).expanduser()
    if not path.exists():
        raise RetoldError(f"{given}: no such file or folder")
    return path


def parse_runs(ctx: click.Context, param: click.Parameter, given: str | None) -> range | None:
    """`3`, `2-5`, or `2-` for all from the second on."""
    if given is None:
        return None
    first, dash, last = given.replace("..", "-").replace(":", "-").partition("-")
    try:
        runs = range(int(first), (int(last or 2**31) if dash else int(first)) + 1)
    except ValueError:
        runs = range(0)
    if not runs:
        raise click.BadParameter("give a run's number, from 1, or a range such as 2-5")
    return runs
