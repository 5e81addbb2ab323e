"""Gemini CLI's chats: one JSON document, or JSON lines that edit one."""

from collections.abc import Iterable
from pathlib import Path

from retold.formats.agents.gemini import layout
from retold.formats.helpers import folder_in
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model.events import Event


def _events(source: Source) -> Iterable[Event]:
    # Every listing imports this module, and most read no file.
    from retold.formats.agents.gemini.reader import Edits

    return Edits(source)


def _folders() -> list[Path]:
    return sorted(folder_in("GEMINI_CLI_HOME", Path.home()).glob(".gemini/tmp/*/chats"))


FORMAT = Format(
    "gemini-cli",
    _events,
    claims_line=layout.claims,
    claims_document=layout.claims,
    agent=True,
    folders=_folders,
    parts=layout.parts,
    owner=layout.owner,
)
