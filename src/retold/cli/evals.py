"""`eval`, `score`, `report` and `compare`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from retold.cli.output import (
    BAD_INPUT,
    FAILED,
    INCONCLUSIVE,
    exiting,
    print_bytes,
    print_document,
    print_json,
    warn,
    warn_of,
)
from retold.cli.paths import files_of, filter_options
from retold.cli.recording import ignore_option
from retold.errors import RetoldError
from retold.home import local_path, write_private

if TYPE_CHECKING:
    from retold.evals.reading.results import Result
    from retold.evals.reading.saved import SavedEval
    from retold.evals.running.runner import Progress, Watcher
    from retold.index.filters import FilterOptions
    from retold.reports.document import Document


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


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(options), command)


_FILE = click.Path(dir_okay=False, path_type=Path)
_grading_options = _options(
    click.option(
        "--min-pass",
        metavar="RATE",
        callback=_share,
        help="The pass rate to reach, such as 90%. By default all must pass.",
    ),
    click.option(
        "--max-na",
        metavar="N|N%",
        callback=_share,
        help="How many cases may be N/A. By default none may.",
    ),
    click.option("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler."),
    click.option(
        "--report",
        "reports",
        multiple=True,
        metavar="FILE",
        type=_FILE,
        callback=lambda ctx, param, paths: {path: format_of(path) for path in paths},
        help="Also write a report: .md, .xml (JUnit), .html, .csv, .json or .jsonl.",
    ),
    click.option("--json", "as_json", is_flag=True, help="The result as one JSON document."),
)
case_option = click.option(
    "--case", metavar="KEY", help="In a saved eval: a case's key, a sample's id, or part of a key."
)


def _format_options(*known: str) -> Callable[[F], F]:
    text = "By default, what the name of OUT says, or else text."
    return _options(
        click.option("--to", "--format", type=click.Choice(known, case_sensitive=False), help=text),
        click.option("-o", "--output", metavar="OUT", type=_FILE),
        click.option("--json", "as_json", is_flag=True, help="The same as --to json."),
    )


def format_of(output: Path, known: Iterable[str] = SUFFIXES.values()) -> str:
    endings = [suffix for suffix, name in SUFFIXES.items() if name in known]
    if output.suffix.lower() not in endings:
        raise RetoldError(f"{output}: a report's name must end in one of {' '.join(endings)}")
    return SUFFIXES[output.suffix.lower()]


def write_report(
    saved: "SavedEval", to: str, output: Path | None = None, origin: Path | None = None
) -> None:
    """To a file, or to stdout. `origin` is where the cases can be opened, if not in `saved`."""
    if to in ("text", "markdown", "html"):
        from retold.reports.evals import eval_report

        write_document(eval_report(saved, origin), to, output)
    else:
        from retold.model.secrets import Masker
        from retold.reports.data import DATA_REPORTS, json_report

        masker = Masker()
        write = partial(json_report, origin=origin) if to == "json" else DATA_REPORTS[to]
        emit(write(saved, masker), output)
        warn_of_secrets(masker.count)


def write_document(document: "Document", to: Any, output: Path | None) -> None:
    from retold.reports import draw

    if to == "text" and output is None:
        print_document(document)
    else:
        emit([draw(document, to).encode()], output)


def warn_of_secrets(count: int) -> None:
    from retold.reports.words import plural

    if count:
        warn(f"{plural(count, 'secret')} masked")


def emit(pieces: Iterable[bytes], output: Path | None) -> None:
    from retold.evals.reading.layout import folder_of

    if output is None:
        for piece in pieces:
            print_bytes(piece)
    elif folder_of(output):
        raise RetoldError(f"{output} is part of a saved eval. Choose another name for the report.")
    else:
        write_private(output, b"".join(pieces))


def saved_among(paths: Sequence[str]) -> "SavedEval | None":
    """The saved eval that the arguments name, if they name one."""
    from retold.evals.reading.layout import folder_of

    if not any(folder_of(Path(path).expanduser()) for path in paths):
        return None
    if len(paths) > 1:
        raise RetoldError("a saved eval is opened by itself: give no other path with it")
    return open_saved(paths[0])


def open_saved(path: str) -> "SavedEval":
    from retold.evals.reading.saved import SavedEval

    saved = SavedEval(path)
    warn_of(saved.problems)
    return saved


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
        if live:
            click.echo("\r\x1b[K", nl=False, err=True)


def _progress_line(state: "Progress", seconds: float, live: bool) -> str:
    from shutil import get_terminal_size

    from retold.reports.words import dollars, duration

    done, verdicts = state.verdicts.total(), state.verdicts
    figures = {"failed": verdicts["failed"], "n/a": verdicts["na"], "retried": state.retries}
    parts = [
        f"{done:,}/{state.planned:,} cases",
        *(f"{count:,} {name}" for name, count in figures.items() if count),
        *([dollars(state.cost_usd)] if state.cost_usd else []),
        duration(1000 * seconds),
    ]
    bar = ("━" * (20 * done // state.planned)).ljust(20, "┄")
    line = " · ".join(parts)
    return f"{bar} {line}"[: get_terminal_size().columns - 1] if live else line


def _names(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name for text in given for part in text.split(",") if (name := part.strip())]


def _axes(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    import json
    import re

    axes: dict[str, list[Any]] = {}
    for text in given:
        name, _, values = text.partition("=")
        if not name or not values:
            raise click.BadParameter("write it as NAME=VALUE, or NAME=A,B for several")
        axes.setdefault(name.strip(), []).extend(
            json.loads(value)
            if re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", value)
            else value
            for value in _names(ctx, param, (values,))
        )
    return axes


@click.command()
@click.argument("file", metavar="FILE.py", type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--output", metavar="DIR", help="Where to save it. By default, in RETOLD_HOME.")
@click.option("--resume", is_flag=True, help="Run only what the saved eval lacks or has as N/A.")
@click.option(
    "-m", "--model", "models", multiple=True, metavar="MODEL", callback=_names, help="For cx.model."
)
@click.option(
    "--axis", "axes", multiple=True, metavar="NAME=A,B", callback=_axes, help="For cx.params."
)
@click.option("--trials", type=click.IntRange(1), metavar="N", help="Times to run each sample.")
@click.option("--seed", type=int, metavar="N", help="The seed of the first trial.")
@click.option(
    "-k",
    "--only",
    multiple=True,
    metavar="NAME",
    help="An eval, a sample or EVAL/SAMPLE; * is any.",
)
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only samples with this tag.")
@click.option(
    "-j",
    "--concurrency",
    type=click.IntRange(1, 500),
    default=8,
    metavar="N",
    help="Cases at once; 8 by default.",
)
@click.option("--timeout", type=float, metavar="SECONDS", help="The time limit of each case.")
@click.option(
    "--retries",
    type=click.IntRange(0),
    default=4,
    metavar="N",
    help="After an infrastructure error; 4 by default.",
)
@click.option(
    "--max-cost", type=click.FloatRange(0), metavar="USD", help="Start no case past this cost."
)
@click.option(
    "--record", metavar="DIR", help="Keep each case's model traffic here, for --playback."
)
@click.option(
    "--playback", metavar="DIR", help="Answer the models' requests from here, with no key."
)
@ignore_option
@_grading_options
def eval(file: str, reports: dict[Path, str], as_json: bool, **options: Any) -> None:
    """Run every Eval in a Python file, and give a verdict.

    \b
    Examples:
      retold eval support_eval.py -o results
      retold eval support_eval.py --model gpt-5-mini --min-pass 90% --report pr.md
      retold eval support_eval.py --playback recordings
    """
    from retold.evals.running.runner import run_eval
    from retold.evals.running.writer import note_inputs
    from retold.formats.source import printable_path

    given = {name: value for name, value in options.items() if value not in (None, [], {})}
    folders: set[Path] = set()
    try:
        with watching() as watch:

            def progress(state: "Progress") -> None:
                folders.add(state.folder)
                watch(state)

            saved = run_eval(file, progress=progress, **given)
    except KeyboardInterrupt:
        warn_of([f"stopped. To go on, add: --resume -o {folder}" for folder in folders])
        raise
    if reports:
        # They may be in a folder that the eval lists, and are no reason to refuse a resume.
        note_inputs(saved.folder, {printable_path(path.absolute()): None for path in reports})
    summary = saved.summary
    if saved.manifest.stopped:
        warn(saved.manifest.stopped)
    elif options["max_cost"] is not None:
        spend = summary.spend + summary.judge_spend
        if spend.unpriced or spend.lower_bound or spend.cost_usd is None:
            warn("--max-cost could not be held to: some of the cost is unknown")
    if folder := options["record"]:
        from retold.replaying.recordings import masked_in
        from retold.reports.words import plural

        warn(f"{folder}: {plural(masked_in(Path(folder).expanduser()), 'secret')} masked")
    if summary.scored and (recordings := options["record"] or options["playback"]):
        from retold.replaying.recordings import holds_traffic

        if not holds_traffic(Path(recordings).expanduser()):
            warn(
                f"{recordings} holds no model traffic. An SDK without `retold.http_client()` "
                "is not recorded, and stays live under --playback."
            )
    _conclude(saved, reports, as_json)


def _conclude(
    saved: "SavedEval", reports: dict[Path, str], as_json: bool, origin: Path | None = None
) -> None:
    for path, to in reports.items():
        write_report(saved, to, path, origin)
    with exiting(STATUSES[saved.summary.verdict]):
        write_report(saved, "json" if as_json else "text", origin=origin)


class ScoreCommand(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from retold import scorers
        from retold.scoring.checks import installed

        with formatter.section("Scorers"):
            formatter.write_text(", ".join([*scorers.__all__, *sorted(installed())]))


@click.command(cls=ScoreCommand)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "-c", "--check", "expressions", multiple=True, metavar="EXPR", help="A scorer from those below."
)
@click.option(
    "--checks",
    "files",
    multiple=True,
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own scorers.",
)
@filter_options
@click.option("-o", "--output", metavar="DIR", help="Keep the result here, as a saved eval.")
@_grading_options
def score(
    paths: tuple[str, ...],
    expressions: tuple[str, ...],
    files: tuple[Path, ...],
    filters: "FilterOptions",
    cluster: str | None,
    output: str | None,
    reports: dict[Path, str],
    as_json: bool,
    **gate: float | None,
) -> None:
    """Grade sessions against checks, or regrade a saved eval.

    With no checks, a saved eval is graded by the scorers that its file has now.

    \b
    Examples:
      retold score run.jsonl --check 'tool_called("lookup")'
      retold score logs/ --check 'never(kind="shell", matches="rm -rf")'
      retold score logs/ --check 'succeeded()' --min-pass 90% --report week.html
      retold score results -o regraded
    """
    from msgspec.structs import replace

    from retold.evals.reading.results import Gate
    from retold.evals.running.grading import Checks, grade_logs, own_checks, regrade

    checks, folder = Checks(expressions, files), local_path(output) if output else None
    limits = {name: value for name, value in gate.items() if value is not None}
    if not (saved := saved_among(paths)):
        if checks == Checks():
            raise RetoldError("""nothing to check: add --check 'succeeded()' or --checks FILE.py""")
        found = files_of(paths, filters)
        with watching() as watch:
            graded = grade_logs(found, checks, Gate(**limits), folder, cluster, watch)
        return _conclude_logs(graded, paths, reports, as_json)
    from tempfile import TemporaryDirectory

    if filters:
        raise RetoldError(f"--{next(iter(filters))} picks among logs, not in a saved eval")
    if checks == Checks():
        checks = own_checks(saved)
        warn(f"grading with the scorers in {checks.files[0]}")
    with TemporaryDirectory() as scratch:
        with watching() as watch:
            new_gate = replace(saved.manifest.gate, **limits)
            graded = regrade(saved, checks, folder or Path(scratch), new_gate, cluster, watch)
        _conclude(graded, reports, as_json, None if folder else saved.folder)


def _conclude_logs(
    graded: "SavedEval", paths: Sequence[str], reports: dict[Path, str], as_json: bool
) -> None:
    logs = [(result, result.log) for result in graded.results() if result.log]
    unread = {log.path: result.error for result, log in logs if log.session is None}
    if len(errors := list(unread.values())) == len(logs):
        several = f"none of {len(errors):,} files can be read; " if len(errors) > 1 else ""
        raise RetoldError(f"{several}{errors[0]}")
    warn_of(errors)
    warn_of(
        [f"{log.path}: {log.problems:,} problem(s) in the log" for _, log in logs if log.problems]
    )
    for path, to in reports.items():
        write_report(graded, to, path)
    is_named = not {*map(Path, paths)}.isdisjoint(map(Path, unread))
    status = STATUSES[graded.summary.verdict]
    with exiting(BAD_INPUT if is_named and status != FAILED else status):
        if as_json:
            from retold.reports.data import logs_json

            print_json(logs_json(graded))
        else:
            write_report(graded, "text")


@click.command()
@click.argument("folder", metavar="DIR")
@_format_options(*SUFFIXES.values())
def report(folder: str, to: str | None, output: Path | None, as_json: bool) -> None:
    """Report on a saved eval, with known secrets masked.

    \b
    Examples:
      retold report results --to markdown
      retold report results -o junit.xml
    """
    to = "json" if as_json else to or (format_of(output) if output else "text")
    write_report(open_saved(folder), to, output)


FORMATS = ("text", "markdown", "json", "html")


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@_format_options(*FORMATS)
def compare(before: str, after: str, to: str | None, output: Path | None, as_json: bool) -> None:
    """Say whether saved eval B is better or worse than A.

    Worse exits with 1, and inconclusive with 3. DIR@MODEL picks one model of a
    saved eval that has several.

    \b
    Examples:
      retold compare main-results pr-results
      retold compare results@gpt-5-mini results@gpt-5
    """
    import msgspec

    from retold.evals.reading.compare import compare
    from retold.model.secrets import Masker
    from retold.reports.evals import comparison_report

    to = "json" if as_json else to or (format_of(output, FORMATS) if output else "text")
    (old, old_model), (new, new_model) = _side(before), _side(after)
    found = compare(open_saved(old), open_saved(new), (old_model, new_model))
    with exiting({"worse": FAILED, "inconclusive": INCONCLUSIVE}.get(found.verdict, 0)):
        if to != "json":
            write_document(comparison_report(found), to, output)
        else:
            masker = Masker()
            emit([msgspec.json.format(msgspec.json.encode(masker.value(found))), b"\n"], output)
            warn_of_secrets(masker.count)


def _side(given: str) -> tuple[str, str | None]:
    """Both a folder's name and a model's may have an @ in them."""
    cuts = [at for at in range(len(given), 0, -1) if given[at : at + 1] in ("", "@")]
    at = next((at for at in cuts if Path(given[:at]).expanduser().exists()), len(given))
    return given[:at], given[at + 1 :] or None
