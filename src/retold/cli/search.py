import sys
from typing import TYPE_CHECKING

import click

from retold.cli.filters import answer_options, filter_options, finish, print_data
from retold.cli.output import progress, warn

if TYPE_CHECKING:
    from retold.catalog.filters import Given


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("text")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@answer_options
@filter_options
def search(
    text: str, paths: tuple[str, ...], as_json: bool, as_csv: bool, filters: "Given"
) -> None:
    """Find text in prompts, answers, reasoning, tool calls and results.

    TEXT is taken as it is typed, in any letter case, and may be part of a word.

    \b
    Example:
      retold search "rm -rf" --agent codex
    """
    from retold.catalog import queries
    from retold.catalog.results import Match

    found = queries.search(text, *paths, progress=progress, **filters)
    if not print_data(found, found.matches, Match.__struct_fields__, as_json, as_csv):
        from retold.render.figures import print_matches
        from retold.render.words import plural

        print_matches(found.matches)
        count, sessions = len(found.matches), len({match.path for match in found.matches})
        sys.stdout.flush()
        warn(f"{count:,} match{'es' * (count != 1)} in {plural(sessions, 'session')}")
    finish(paths, found.skipped)
