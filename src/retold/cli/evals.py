"""What the commands about evals share: the gate's options, progress, and writing reports."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from retold.cli.output import FAILED, INCONCLUSIVE, print_bytes, warn, warn_of
from retold.errors import RetoldError

if TYPE_CHECKING:
    from retold.evals.results import Result
    from retold.evals.runner import Progress, Watcher
    from retold.evals.saved import SavedEval

F = TypeVar("F", bound=Callable[..., Any])

SUFFIXES = {
    ".txt": "text",
    ".md": "markdown",
    ".json": "json",
    ".jsonl": "jsonl",
    ".csv": "csv",
    ".xml": "junit",
    ".html": "html",
}
STATUSES = {"passed": 0, "failed": FAILED, "inconclusive": INCONCLUSIVE}
_LOG_SECONDS = 30


def _share(ctx: click.Context, param: click.Parameter, given: str | None) -> float | None:
    if given is None:
        return None
    is_rate, in_percent = param.name == "min_pass", given.endswith("%")
    try:
        value = float(given.removesuffix("%")) / (100 if in_percent else 1)
    except ValueError:
        value = -1
    if not 0 <= value <= (1 if is_rate or in_percent else 2**53):
        raise click.BadParameter(f"write it as {'0.9 or 90%' if is_rate else '3 or 5%'}")
    # From 1 on, a limit on N/A cases is a count.
    return float(2**53) if in_percent and value == 1 and not is_rate else value


def gate_options(command: F) -> F:
    for name, metavar, text in (
        ("--max-na", "N|N%", "How many cases may be N/A. By default none may."),
        ("--min-pass", "RATE", "The pass rate to reach, such as 90%. By default all must pass."),
    ):
        command = click.option(name, metavar=metavar, callback=_share, help=text)(command)
    return command


cluster_option = click.option("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler.")


def format_of(output: Path, known: Iterable[str] = SUFFIXES.values()) -> str:
    endings = [suffix for suffix, name in SUFFIXES.items() if name in known]
    if output.suffix.lower() not in endings:
        raise RetoldError(f"{output}: a report's name must end in one of {' '.join(endings)}")
    return SUFFIXES[output.suffix.lower()]


def write_report(
    saved: "SavedEval", to: str, output: Path | None = None, origin: Path | None = None
) -> None:
    """To a file, or to stdout. `origin` is where the cases can be opened, if not in `saved`."""
    from retold.render.eval_report import eval_report, markdown_report, print_report

    if to == "text":
        with printing_to(output):
            print_report(eval_report(saved, origin))
    elif to == "markdown":
        emit([markdown_report(eval_report(saved)).encode()], output)
    elif to == "html":
        from retold.render.html import eval_page

        emit([eval_page(saved).encode()], output)
    else:
        from retold.model.secrets import Masker
        from retold.render.eval_data import DATA_REPORTS, json_report

        masker = Masker()
        emit(
            json_report(saved, masker, origin) if origin else DATA_REPORTS[to](saved, masker),
            output,
        )
        warn_of_secrets(masker.count)


def warn_of_secrets(count: int) -> None:
    from retold.render.words import plural

    if count:
        warn(f"{plural(count, 'secret')} masked")


@contextmanager
def printing_to(output: Path | None) -> Iterator[None]:
    from contextlib import redirect_stdout
    from io import StringIO

    if output is None:
        yield
        return
    with redirect_stdout(StringIO()) as text:
        yield
    emit([text.getvalue().encode()], output)


def emit(pieces: Iterable[bytes], output: Path | None) -> None:
    from retold.evals.layout import folder_of
    from retold.home import write_private

    if output is None:
        for piece in pieces:
            print_bytes(piece)
    elif folder_of(output):
        raise RetoldError(f"{output} is part of a saved eval. Choose another name for the report.")
    else:
        write_private(output, b"".join(pieces))


def saved_among(paths: Sequence[str]) -> "SavedEval | None":
    """The saved eval that the arguments name, if they name one."""
    from retold.evals.layout import folder_of

    if not any(folder_of(Path(path).expanduser()) for path in paths):
        return None
    if len(paths) > 1:
        raise RetoldError("a saved eval is opened by itself: give no other path with it")
    return open_saved(paths[0])


def open_saved(path: str) -> "SavedEval":
    from retold.evals.saved import SavedEval

    saved = SavedEval(path)
    warn_of(saved.problems)
    return saved


def case_option(command: F) -> F:
    text = "In a saved eval: a case's key, a sample's id, or part of a key."
    return click.option("--case", metavar="KEY", help=text)(command)


def cases_in(saved: "SavedEval | None", name: str | None) -> "list[Result]":
    """All of them, if none is named."""
    if saved is None and name is not None:
        raise RetoldError("--case picks from a saved eval, and this path is not one")
    return [] if saved is None else list(saved.results()) if name is None else saved.find(name)


@contextmanager
def watching() -> Iterator["Watcher"]:
    """A line that is redrawn on a terminal, and elsewhere a new one now and then."""
    from time import monotonic

    live = sys.stderr.isatty()
    began = shown = monotonic()

    def watch(state: "Progress") -> None:
        nonlocal shown
        if state.earlier:
            warn(f"the eval that was in {state.folder} is now in {state.earlier}")
            state.earlier = None
        if (now := monotonic()) - shown >= (0.1 if live else _LOG_SECONDS):
            shown, line = now, _progress_line(state, now - began, live)
            click.echo(f"\r{line}\x1b[K" if live else line, nl=not live, err=True)

    try:
        yield watch
    finally:
        click.echo("\r\x1b[K" * live, nl=False, err=True)


def _progress_line(state: "Progress", seconds: float, live: bool) -> str:
    from shutil import get_terminal_size

    from retold.render.words import dollars, duration

    done, verdicts = state.verdicts.total(), state.verdicts
    figures = {"failed": verdicts["failed"], "n/a": verdicts["na"], "retried": state.retries}
    parts = [
        f"{done:,}/{state.planned:,} cases",
        *(f"{count:,} {name}" for name, count in figures.items() if count),
        *[dollars(state.cost_usd)] * bool(state.cost_usd),
        duration(1000 * seconds),
    ]
    bar = ("━" * (20 * done // state.planned)).ljust(20, "┄")
    line = " · ".join(parts)
    return f"{bar} {line}"[: get_terminal_size().columns - 1] if live else line
