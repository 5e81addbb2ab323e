"""`record`, `playback` and `replay`."""

import os
import sys
from itertools import count
from pathlib import Path
from typing import Any

import click

from retold.cli.output import (
    BAD_INPUT,
    FAILED,
    INCONCLUSIVE,
    print_document,
    print_json,
    warn,
    warn_of,
)
from retold.cli.paths import file_of, path_of
from retold.errors import Unreadable

_LOGS_SHOWN = 10


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARG]...")
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    help="A folder, for one log per conversation; or one .jsonl log, which is resumed if it "
    "exists. By default, a folder under RETOLD_HOME.",
)
@click.pass_context
def record(ctx: click.Context, command: tuple[str, ...], output: str | None) -> None:
    """Record any program's model traffic.

    The program runs with the Anthropic, OpenAI and Gemini base URLs set to a proxy on
    this machine. Its signals and exit status are passed on.

    \b
    Example:
      retold record -o run.jsonl -- node agent.js
    """
    from retold.capture.command import record_command

    done = record_command(command, output)
    for message in dict.fromkeys(map(str, done.errors)):
        warn(f"retold: {message}")
    if len(done.logs) > _LOGS_SHOWN:
        place = os.path.dirname(str(done.logs[0]))  # noqa: PTH120 - it may be a URL
        warn(f"retold: recorded {len(done.logs):,} conversations in {place}")
    else:
        for log in done.logs:
            warn(f"retold: recorded {log}")
    if not done.logs and not done.errors:
        warn(
            "retold: the program asked no model, or does not take its address from "
            "ANTHROPIC_BASE_URL, OPENAI_BASE_URL or GOOGLE_GEMINI_BASE_URL"
        )
    ctx.exit(done.status or (BAD_INPUT if done.errors else 0))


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
    type=click.Path(),
    help="Record this run too: a .jsonl log, or a folder of them.",
)
def playback(
    path: str, command: tuple[str, ...], ignore: tuple[str, ...], output: str | None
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


_STATUSES = {"pass": 0, "fail": FAILED, "inconclusive": INCONCLUSIVE}


def _prompt(ctx: click.Context, param: click.Parameter, path: Path | None) -> str | None:
    try:
        return path.read_text("utf-8-sig").strip() if path else None
    except UnicodeDecodeError:
        raise Unreadable(f"{path}: it is not UTF-8. Save it as UTF-8.") from None


@click.command()
@click.argument("path")
@click.option(
    "-m", "--model", metavar="MODEL", help="In place of the recorded one, as openai/gpt-5."
)
@click.option(
    "--system",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_prompt,
    help="A system prompt in place of the recorded one.",
)
@click.option("--seed", type=int, metavar="N", help="The seed of the first trial.")
@click.option("--temperature", type=click.FloatRange(0), metavar="T", help="For every request.")
@click.option("--trials", type=click.IntRange(1), default=1, metavar="N", help="Times to replay.")
@click.option(
    "--from",
    "start",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Send the messages before this one as recorded, and generate only the rest.",
)
@click.option("--probes", is_flag=True, help="Try each steer and denial, without the person.")
@click.option(
    "--max-cost", type=click.FloatRange(0), metavar="USD", help="Send no request past this cost."
)
@click.option("-n", "--dry-run", is_flag=True, help="List the turns by number, and send nothing.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A folder for the trials' logs, or a .jsonl file for one. By default, in RETOLD_HOME.",
)
@click.option("--json", "as_json", is_flag=True, help="The result as one JSON document.")
def replay(
    path: str,
    trials: int,
    start: int,
    probes: bool,
    max_cost: float | None,
    dry_run: bool,
    output: Path | None,
    as_json: bool,
    **changes: Any,
) -> None:
    """Run a session again on a live model, with the tools' answers taken from the log.

    It sends the session's content to the model's provider. No tool runs. The exit status
    is 1 if the model's calls diverge from the recorded ones, or if a probe fails.

    \b
    Examples:
      retold replay run.jsonl --model openai/gpt-5-mini --trials 5 --max-cost 0.50
      retold replay run.jsonl --system new_prompt.txt --from 6
      retold replay run.jsonl --probes --dry-run
    """
    from retold.formats import read
    from retold.home import local_path
    from retold.recording.record import recordings_folder
    from retold.replaying.plan import Changes, plan_of
    from retold.replaying.replay import Replaying
    from retold.reports import replay as report

    session = read(file_of(path))
    warn_of(session.problems)
    plan = plan_of(session, Changes(**changes), start, probes)
    if dry_run:
        if as_json:
            print_json(report.plan_json(plan))
        else:
            print_document(report.plan_report(plan, trials))
        return
    replaying = Replaying(plan, trials, max_cost, local_path(output or recordings_folder()))
    for line in report.announcement(plan, trials, "Sending"):
        warn(line)
    planned, sent = trials * len(list(plan.requests)), count(1)

    def show_progress() -> None:
        click.echo(f"\rRequest {next(sent):,} of about {planned:,}", nl=False, err=True)

    live = sys.stderr.isatty()
    try:
        result = replaying.run(show_progress if live else None)
    finally:
        click.echo("\r\x1b[K\n" if live else "", nl=False, err=True)
    if as_json:
        print_json(report.replay_json(result))
    else:
        print_document(report.replay_report(result))
    raise SystemExit(_STATUSES[result.verdict])
