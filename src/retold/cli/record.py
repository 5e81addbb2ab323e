from pathlib import Path

import click

from retold.cli.output import BAD_INPUT, warn

_LOGS_SHOWN = 10


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARG]...")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A folder, for one log per conversation; or one .jsonl log, which is resumed if it "
    "exists. By default, a folder under RETOLD_HOME.",
)
@click.pass_context
def record(ctx: click.Context, command: tuple[str, ...], output: Path | None) -> None:
    """Record any program's model traffic.

    The program runs with the Anthropic, OpenAI and Gemini base URLs set to a proxy on
    this machine. Its signals and exit status are passed on.

    \b
    Example:
      retold record -o run.jsonl -- node agent.js
    """
    from retold.recording.command import record_command

    done = record_command(command, output)
    for message in dict.fromkeys(map(str, done.errors)):
        warn(f"retold: {message}")
    if len(done.logs) > _LOGS_SHOWN:
        warn(f"retold: recorded {len(done.logs):,} conversations in {done.logs[0].parent}")
    else:
        for log in done.logs:
            warn(f"retold: recorded {log}")
    if not done.logs and not done.errors:
        warn(
            "retold: the program asked no model, or does not take its address from "
            "ANTHROPIC_BASE_URL, OPENAI_BASE_URL or GOOGLE_GEMINI_BASE_URL"
        )
    ctx.exit(done.status or (BAD_INPUT if done.errors else 0))
