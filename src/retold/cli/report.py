from pathlib import Path

import click

from retold.cli.evals import SUFFIXES, format_of, open_saved, write_report


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--to",
    "--format",
    type=click.Choice(list(SUFFIXES.values()), case_sensitive=False),
    help="By default, what the name of OUT says, or else text.",
)
@click.option("-o", "--output", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="The same as --to json.")
def report(folder: str, to: str | None, output: Path | None, as_json: bool) -> None:
    """Report on a saved eval, with known secrets masked.

    \b
    Examples:
      retold report results --to markdown
      retold report results -o junit.xml
    """
    to = "json" if as_json else to or (format_of(output) if output else "text")
    write_report(open_saved(folder), to, output)
