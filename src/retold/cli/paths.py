"""Which sessions a command is about: its paths and its filters."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from retold.cli.output import BAD_INPUT, print_bytes, print_json, progress, warn_of
from retold.errors import RetoldError
from retold.home import local_path

if TYPE_CHECKING:
    from retold.index.database import Skipped
    from retold.index.filters import FilterOptions


_FILTERS = {
    "since": ("WHEN", "From this day or time: 2026-03-01, today, 7d."),
    "until": ("WHEN", "Up to this time, or to the end of this day."),
    "project": ("TEXT", "Part of the working folder's path; . is this one."),
    "agent": ("TEXT", "Part of the agent's name: claude, codex, gemini."),
    "model": ("TEXT", "Part of a model's name."),
}


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets those that were given as one dict, `filters`."""

    @wraps(command)
    def gathered(**options: Any) -> None:
        filters = {name: value for name in _FILTERS if (value := options.pop(name))}
        command(**options, filters=filters)

    result: Callable[..., None] = gathered
    for name, (metavar, help) in reversed(_FILTERS.items()):
        result = click.option(f"--{name}", metavar=metavar, help=help)(result)
    return result


def answer_options(command: Callable[..., None]) -> Callable[..., None]:
    """`--json` and `--csv`, as `as_json` and `as_csv`."""
    as_csv = click.option("--csv", "as_csv", is_flag=True, help="The rows as CSV.")
    as_json = click.option("--json", "as_json", is_flag=True, help="One JSON document.")
    return as_json(as_csv(command))


def print_data(
    answer: object, rows: Sequence[Any], columns: Sequence[str], as_json: bool, as_csv: bool
) -> bool:
    """Print what was asked for in place of a table, if anything was."""
    if as_json and as_csv:
        raise RetoldError("choose one of --json and --csv")
    if as_json:
        print_json(answer)
    elif as_csv:
        from retold.reports.data import csv_text

        table = ([_cell(row, name) for name in columns] for row in rows)
        print_bytes(csv_text(columns, table).encode())
    return as_json or as_csv


def _cell(row: Any, name: str) -> object:
    value = getattr(row, name)
    if name.endswith("_tokens") and not row.reported:
        return None
    if isinstance(value, list | tuple):
        return " ".join(value)
    return value.isoformat() if hasattr(value, "isoformat") else value


def finish(paths: Sequence[str], skipped: "Sequence[Skipped]") -> None:
    """Report the files that were not read. Only one that was named is an error."""
    sys.stdout.flush()
    named = {os.path.realpath(path) for path in paths}
    warn_of([one.reason for one in skipped if one.is_log or one.path in named])
    if any(one.path in named for one in skipped):
        raise SystemExit(BAD_INPUT)


def nothing_found(paths: Sequence[str], filters: "FilterOptions") -> str:
    if filters:
        return "No session passes the filters."
    if paths:
        return f"No sessions in {', '.join(paths)}."
    return "No sessions in the usual folders of retold or of any agent. Name a path."


def files_of(given: Sequence[str], filters: "FilterOptions | None" = None) -> list[Path]:
    """Every session file that these arguments name. With none, those in the usual folders."""
    if filters or not given:
        from retold.index.queries import files_passing

        files = files_passing(given, filters or {}, progress)
    else:
        from retold.formats import find

        files = find(map(path_of, given))
    if not files:
        what = "sessions that pass the filters" if filters else "logs (.jsonl, .json, .har)"
        raise RetoldError(f"no {what} in {', '.join(given) or 'the usual folders'}")
    return files


def file_of(given: str) -> Path:
    """The one session that this argument names. Of a file with several, `read` names them."""
    if not (path := path_of(given)).is_dir():
        return path
    files = files_of([given])
    if len(files) > 1:
        raise RetoldError(f"{given} holds {len(files):,} files; name one of them")
    return files[0]


def path_of(given: str) -> Path:
    """A file, a folder or a session in a file; or else the path of the session with this id."""
    from retold import formats

    if given and formats.file_of(path := local_path(given)).exists():
        return path
    from retold.index.queries import locate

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
