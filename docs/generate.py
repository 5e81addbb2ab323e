"""Write the generated docs: `uv run python docs/generate.py`."""

import json
from pathlib import Path

import click

from retold.cli import cli
from retold.formats import log


def command_reference() -> str:
    root = click.Context(cli, info_name="retold", terminal_width=92, **cli.context_settings)
    sections = [f"# Commands\n\nGenerated from `--help`.\n\n```text\n{root.get_help()}\n```\n"]
    for name in cli.list_commands(root):
        context = click.Context(cli.get_command(root, name), root, name)
        sections.append(f"## retold {name}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    docs = Path(__file__).parent
    (docs / "log.schema.json").write_text(json.dumps(log.schema(), indent=1) + "\n", "utf-8")
    (docs / "commands.md").write_text(command_reference(), "utf-8")
