from typing import TYPE_CHECKING

import click

from retold.cli.filters import answer_options, filter_options, finish, nothing_found, print_data
from retold.cli.output import progress, warn

if TYPE_CHECKING:
    from retold.catalog.filters import Given


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--by",
    type=click.Choice(["day", "month", "model", "project", "agent", "session"], False),
    default="day",
    show_default=True,
    help="What a row is. Days are in local time.",
)
@answer_options
@filter_options
def usage(paths: tuple[str, ...], by: str, as_json: bool, as_csv: bool, filters: "Given") -> None:
    """Add up tokens and cost, counting each request once.

    \b
    Example:
      retold usage --since 2026-03 --by model
    """
    from retold.catalog import queries
    from retold.catalog.results import Row

    report = queries.usage(*paths, by=by, progress=progress, **filters)
    if not print_data(report, report.rows, Row.__struct_fields__, as_json, as_csv):
        from retold.render.figures import print_usage

        if report.rows or report.counted.sessions:
            print_usage(report)
        else:
            warn(nothing_found(paths, filters))
    finish(paths, report.skipped)
