import sys

import click

from retold.cli.output import print_bytes, warn_of
from retold.cli.paths import file_of


@click.command()
@click.argument("path")
@click.option("--run", type=int, metavar="N", help="Only this run, counted from 1; -1 is the last.")
@click.option("-t", "--tools", is_flag=True, help="Arguments, results and subagents in full.")
@click.option("-r", "--reasoning", is_flag=True, help="The model's reasoning too.")
@click.option("--json", "as_json", is_flag=True, help="The session as one JSON document.")
def show(path: str, run: int | None, tools: bool, reasoning: bool, as_json: bool) -> None:
    """Show a session in the terminal.

    \b
    Example:
      retold show run.jsonl --run 2 --tools
    """
    from retold.formats import read
    from retold.render import terminal

    session = read(file_of(path))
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
    sys.stdout.flush()
    warn_of(session.problems)
