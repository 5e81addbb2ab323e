"""Codex CLI's rollouts, legacy and current, with their subagents and what a fork inherits."""

from collections.abc import Iterable
from pathlib import Path

from retold.formats.agents.codex import layout
from retold.formats.helpers import folder_in
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model.events import Event


def _events(source: Source) -> Iterable[Event]:
    # Every listing imports this module, and most read no file.
    from retold.formats.agents.codex.reader import CodexReader

    return CodexReader(source, None, set())


def _folders() -> list[Path]:
    home = folder_in("CODEX_HOME", Path.home() / ".codex")
    return [home / "sessions", home / "archived_sessions"]


FORMAT = Format(
    "codex",
    _events,
    claims_line=layout.claims,
    agent=True,
    folders=_folders,
    ignores=("session_index.jsonl*",),
    parts=layout.parts,
    owner=layout.owner,
    attachments=layout.attachments,
    borrowed=layout.borrowed,
)
