from typing import TYPE_CHECKING

import click

from retold.cli.filters import answer_options, filter_options, finish, nothing_found, print_data
from retold.cli.output import progress, warn

if TYPE_CHECKING:
    from retold.catalog.filters import Given


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@answer_options
@filter_options
def ls(paths: tuple[str, ...], as_json: bool, as_csv: bool, filters: "Given") -> None:
    """List sessions, the latest first.

    With no PATH, those of retold, Claude Code, Codex and Gemini CLI. Any command takes
    a session's id, or the start of it, in place of a path.

    \b
    Example:
      retold ls --since 7d --project billing
    """
    from retold.catalog import queries
    from retold.catalog.results import Listed

    listing = queries.ls(*paths, progress=progress, **filters)
    if not print_data(listing, listing.sessions, Listed.__struct_fields__, as_json, as_csv):
        from retold.render.figures import print_sessions

        if listing.sessions:
            print_sessions(listing.sessions)
        else:
            warn(nothing_found(paths, filters))
    finish(paths, listing.skipped)
