from pathlib import Path

import click

from retold.cli.output import FAILED, warn
from retold.cli.paths import path_of

ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="In playback, compare requests without the text that this regular expression matches.",
)


@click.command()
@click.argument("path")
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARG]...")
@ignore_option
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Record this run too: a .jsonl log, or a folder of them.",
)
def playback(
    path: str, command: tuple[str, ...], ignore: tuple[str, ...], output: Path | None
) -> None:
    """Run a program with the model's answers taken from a recording.

    PATH is a log, or a folder of logs, as `retold record` writes them. No key is needed
    and no request goes out. One that is not in the recording is refused, its first
    difference is shown, and the exit status is 1. So it is if the program makes only some
    of a log's requests. Otherwise it is the program's.

    \b
    Examples:
      retold playback run.jsonl -- node agent.js
      retold playback logs/ --ignore '\\d{4}-\\d\\d-\\d\\d' -- python agent.py
    """
    from retold.replaying.playback import play_command, player_for

    def show(error: Exception) -> None:
        for line in f"retold: {error}".split("\n"):
            warn(line)

    player = player_for(path_of(path), ignore, show)
    status = play_command(player, command, output)
    if player.errors:
        warn("retold: record it again, or name text that may change with --ignore PATTERN")
        raise SystemExit(FAILED)
    if not player.asked:
        warn("retold: no request came: the program asked no model, or ignores the base URLs")
        raise SystemExit(status or FAILED)
    if unfinished := player.unfinished():
        show(unfinished)
        raise SystemExit(status or FAILED)
    if player.unused:
        warn(
            f"retold: {player.unused:,} of the {player.recorded:,} recorded requests were not made"
        )
    raise SystemExit(status)
