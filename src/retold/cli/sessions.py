"""`show` and `export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from retold.cli.evals import case_option, cases_in, emit, saved_among
from retold.cli.output import (
    BAD_INPUT,
    print_bytes,
    print_document,
    print_json,
    progress,
    warn,
    warn_of,
)
from retold.cli.paths import file_of, files_of, parse_runs
from retold.errors import RetoldError
from retold.home import local_path

if TYPE_CHECKING:
    from retold.evals.reading.results import Result
    from retold.evals.reading.saved import SavedEval
    from retold.export import Options


@click.command()
@click.argument("path")
@case_option
@click.option("--run", type=int, metavar="N", help="Only this run, counted from 1; -1 is the last.")
@click.option("-t", "--tools", is_flag=True, help="Arguments, results and subagents in full.")
@click.option("-r", "--reasoning", is_flag=True, help="The model's reasoning too.")
@click.option("--json", "as_json", is_flag=True, help="The session as one JSON document.")
def show(
    path: str, case: str | None, run: int | None, tools: bool, reasoning: bool, as_json: bool
) -> None:
    """Show a session, or a case of a saved eval, in the terminal.

    \b
    Examples:
      retold show run.jsonl --run 2 --tools
      retold show results --case support/17
    """
    from retold.formats import read
    from retold.reports import terminal

    saved = saved_among([path])
    cases = cases_in(saved, case)
    if saved and len(cases) != 1:
        _list_cases(saved, cases, as_json)
        return
    session = saved.session(cases[0].case) if saved else read(file_of(path))
    only = None if run is None else session.run(run)
    if as_json:
        from retold.export import export_session

        number = session.runs.index(only) + 1 if only else 0
        runs = range(number, number + 1) if only else None
        print_bytes(export_session(session, "session", runs=runs).data)
    else:
        lines = terminal.lines(session, terminal.Details(tools, reasoning), only)
        if sys.stdout.isatty():
            terminal.print_styled(lines)
        else:
            sys.stdout.writelines(terminal.plain(lines))
        if saved:
            from retold.reports.evals import grade_report

            print()
            print_document(grade_report(saved, cases[0]))
    sys.stdout.flush()
    warn_of(session.problems)


def _list_cases(saved: "SavedEval", cases: "list[Result]", as_json: bool) -> None:
    from retold.reports.evals import cases_report
    from retold.reports.words import show_command

    if as_json:
        print_json({"cases": [{"key": r.case.key, "verdict": r.verdict} for r in cases]})
    elif cases:
        print_document(cases_report(cases))
        warn(f"See one: {show_command(saved.folder, cases[0].case.key)}")
    else:
        warn(f"no case of {saved.folder} has finished")


FORMATS = (
    "transcript",
    "chat",
    "session",
    "atif",
    "retold",
    "anthropic",
    "openai",
    "sample",
    "markdown",
    "html",
)


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--to", required=True, type=click.Choice(FORMATS, case_sensitive=False))
@click.option("-o", "--output", metavar="OUT", help="A file, or a folder for many sessions.")
@case_option
@click.option(
    "--run", "--runs", "runs", metavar="N[-M]", callback=parse_runs, help="Only these runs."
)
@click.option(
    "--redact",
    metavar="[PATTERN]",
    multiple=True,
    is_flag=False,
    flag_value="",
    help="Mask known secrets, and matches of PATTERN. Formats for sharing always mask.",
)
@click.option("--no-tool-output", is_flag=True, help="Leave out what the tools returned.")
def export(
    paths: tuple[str, ...],
    to: str,
    output: str | None,
    case: str | None,
    runs: range | None,
    redact: tuple[str, ...],
    no_tool_output: bool,
) -> None:
    """Write sessions, or the cases of a saved eval, in another format.

    \b
    Examples:
      retold export run.jsonl --to markdown --run 2-3
      retold export run.jsonl --to sample --run 2 >> regressions.jsonl
      retold export logs/ --to atif -o trajectories/
      retold export results --case support/17 --to html -o case.html
    """
    from retold.export import Options, masker_for

    options = Options(runs, tuple(filter(None, redact)) if redact else None, not no_tool_output)
    masker_for(options.redact or ())
    saved = saved_among(paths)
    cases = [result for result in cases_in(saved, case) if result.verdict != "skipped"]
    files = [] if saved else files_of(paths)
    count = len(files) + len(cases)
    many = count > 1 or (case is None and any(Path(path).is_dir() for path in paths))
    in_folder = output and (many or output.endswith(("/", "\\")) or Path(output).is_dir())
    out = None if output in (None, "-") else local_path(str(output))
    if not count:
        raise RetoldError("no case was run, so there is nothing to export")
    if count > 1 and not (out and in_folder):
        options_to_add = "-o DIR or --case" if saved else "-o DIR"
        raise RetoldError(f"{count:,} sessions need a folder: add {options_to_add}")
    if saved:
        _cases(saved, cases, to, out, bool(in_folder), options)
    elif out and in_folder:
        _into_folder(files, to, out, options)
    else:
        _one(files[0], to, out, options)


def _cases(
    saved: "SavedEval",
    cases: "list[Result]",
    to: str,
    output: Path | None,
    in_folder: bool,
    options: "Options",
) -> None:
    from retold.export.cases import exported_case, file_names
    from retold.reports.words import plural

    if output is None or not in_folder:
        data, notes = exported_case(saved, cases[0], to, options)
        emit([data], output)
        warn_of(notes)
        return
    notes = []
    for result, name in progress(
        zip(cases, file_names(cases, to), strict=True), len(cases), "Exporting"
    ):
        data, more = exported_case(saved, result, to, options)
        emit([data], output / name)
        notes += [f"{output / name}: {note}" for note in more if not note.startswith("0 ")]
    warn_of(notes)
    warn(f"wrote {plural(len(cases), 'case')} to {output}")


def _one(path: Path, to: str, output: Path | None, options: "Options") -> None:
    from retold.export import exported
    from retold.export.files import refuse_to_overwrite
    from retold.formats import read
    from retold.home import write_private

    session = read(path)
    data, notes = exported(session, to, options)
    if output is None:
        print_bytes(data)
    else:
        refuse_to_overwrite([output], [path])
        write_private(output, data)
    warn_of(session.problems)
    for note in notes:
        warn(note)


def _into_folder(files: list[Path], to: str, folder: Path, options: "Options") -> None:
    from retold.export.files import export_files
    from retold.reports.words import plural

    results = sorted(progress(export_files(files, to, folder, options), len(files), "Exporting"))
    done = [result for result in results if result.output]
    warn_of([result.error for result in results if result.error])
    warn_of([f"{r.source}: {plural(r.problems, 'problem')}" for r in done if r.problems])
    warn_of([f"{r.output}: {note}" for r in done for note in r.notes if not note.startswith("0 ")])
    if not done:
        raise SystemExit(BAD_INPUT)
    left = len(results) - len(done)
    unread = f"; {plural(left, 'file')} not read" if left else ""
    warn(f"wrote {plural(len(done), 'session')} to {folder}{unread}")
