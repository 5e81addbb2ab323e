import sys
from typing import TYPE_CHECKING

import click

from retold.cli.evals import case_option, cases_in, saved_among
from retold.cli.output import print_bytes, print_json, warn, warn_of
from retold.cli.paths import file_of

if TYPE_CHECKING:
    from retold.evals.results import Result
    from retold.evals.saved import SavedEval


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
    from retold.render import terminal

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
        print_bytes(
            export_session(
                session, "session", runs=range(number, number + 1) if only else None
            ).data
        )
    else:
        lines = terminal.lines(session, terminal.Details(tools, reasoning), only)
        if sys.stdout.isatty():
            terminal.print_styled(lines)
        else:
            sys.stdout.writelines(terminal.plain(lines))
        if saved:
            from retold.render.eval_cases import print_grade

            print_grade(saved, cases[0])
    sys.stdout.flush()
    warn_of(session.problems)


def _list_cases(saved: "SavedEval", cases: "list[Result]", as_json: bool) -> None:
    from retold.render.eval_cases import print_cases
    from retold.render.eval_words import show_command

    if as_json:
        print_json({"cases": [{"key": r.case.key, "verdict": r.verdict} for r in cases]})
    elif cases:
        print_cases(cases)
        warn(f"See one: {show_command(saved.folder, cases[0].case)}")
    else:
        warn(f"no case of {saved.folder} has finished")
