"""Claude Code's session logs, with subagents inline, beside the session or in its folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from retold.formats.agents.claude_code import layout
from retold.formats.helpers import folder_in
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model.events import Event


def _events(source: Source) -> Iterable[Event]:
    # Every listing imports this module, and most read no file.
    from retold.formats.agents.claude_code.reader import ClaudeReader

    return ClaudeReader(source)


def _folders() -> list[Path]:
    named = (name.strip() for name in os.environ.get("CLAUDE_CONFIG_DIR", "").split(","))
    usual = (
        Path.home() / ".claude",
        folder_in("XDG_CONFIG_HOME", Path.home() / ".config") / "claude",
    )
    homes = [Path(name).expanduser() for name in named if name] or usual
    return [home / "projects" for home in homes]


FORMAT = Format(
    "claude-code",
    _events,
    claims_line=layout.claims,
    agent=True,
    tools={"Workflow": "agent"},
    folders=_folders,
    ignores=("tool-results", "*.meta.json", "*.meta.json.*", "subagents/journal.*"),
    parts=layout.parts,
    owner=layout.owner,
    attachments=layout.attachments,
)
