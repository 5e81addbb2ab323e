"""From what people type to the files that they mean."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from retold.cli.output import progress
from retold.errors import RetoldError

if TYPE_CHECKING:
    from retold.catalog.filters import Given


def files_of(given: Sequence[str], filters: "Given | None" = None) -> list[Path]:
    """Every session file that these arguments name. With none, those in the usual folders."""
    if filters or not given:
        from retold.catalog.queries import files_passing

        files = files_passing(given, filters or {}, progress)
    else:
        from retold.formats import find

        files = find(map(path_of, given))
    if not files:
        what = "sessions that pass the filters" if filters else "logs (.jsonl, .json, .har)"
        raise RetoldError(f"no {what} in {', '.join(given) or 'the usual folders'}")
    return files


def file_of(given: str) -> Path:
    """The one session file that this argument names."""
    files = files_of([given])
    if len(files) > 1:
        raise RetoldError(f"{given} holds {len(files):,} files; name one of them")
    return files[0]


def path_of(given: str) -> Path:
    """A file or folder, or the file of the session with this id."""
    if given and (path := Path(given).expanduser()).exists():
        return path
    from retold.catalog.queries import locate

    return locate(given, progress)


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
