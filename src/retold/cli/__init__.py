"""The command line. A command parses, calls the library once and prints.

Command modules import only click at the top, so that `--help` is instant.
"""

import io
import sys
from importlib import import_module
from typing import Any

import click

from retold.cli.output import BAD_INPUT, drop_stdout, warn
from retold.errors import RetoldError

COMMANDS = {
    name: module
    for module, names in {
        "sessions": "show export",
        "logs": "ls search usage archive doctor serve",
        "recording": "record playback replay",
        "evals": "score eval report compare",
    }.items()
    for name in names.split()
}
"""The module of each command, which is the function of its name."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        return getattr(import_module(f"retold.cli.{COMMANDS[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            drop_stdout()
            ctx.exit(0)
        except KeyboardInterrupt:
            ctx.exit(130)
        except RetoldError as error:
            warn(f"retold: {error}")
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            warn(f"retold: {where}{error.strerror or error}")
        except RecursionError:
            warn("retold: the input is nested too deeply to process")
        except EOFError as error:
            # Click would take it for the end of a person's input, and exit with 1.
            warn(_crash(error))
        ctx.exit(BAD_INPUT)


def _crash(error: Exception) -> str:
    from pathlib import Path
    from traceback import extract_tb

    package = Path(__file__).parents[1]
    frames = [(Path(frame.filename), frame.lineno) for frame in extract_tb(error.__traceback__)]
    file, line = next(frame for frame in reversed(frames) if frame[0].is_relative_to(package))
    where = f"{file.relative_to(package.parent).as_posix()}:{line}"
    return f"retold: internal error at {where}: {type(error).__name__}: {error}"


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="retold")
def cli() -> None:
    """Record an LLM agent's run once; show it, score it, replay it.

    \b
    Example:
      retold show run.jsonl

    \b
    Exit status: 0 fine, 1 a check failed, 2 bad usage, unreadable input
    or an internal error, 3 inconclusive.
    """


def main() -> None:
    from retold.processes import collect_rarely

    collect_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        cli(prog_name="retold")
    except Exception as error:
        # Python would exit with 1, which says that a check failed.
        warn(_crash(error))
        sys.exit(BAD_INPUT)
