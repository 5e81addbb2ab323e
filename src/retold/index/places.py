"""Where logs are when nobody says: retold's own folder, and each agent's."""

import os
from pathlib import Path

from retold.home import data_folder


def default_folders() -> list[Path]:
    return [folder for folder in (data_folder(), *agent_folders()) if folder.is_dir()]


def agent_folders() -> list[Path]:
    """Only the folders of sessions: beside them are settings and credentials."""
    home = Path.home()
    config = _named("XDG_CONFIG_HOME", home / ".config")
    claude = [
        Path(name.strip()).expanduser()
        for name in os.environ.get("CLAUDE_CONFIG_DIR", "").split(",")
        if name.strip()
    ]
    codex = _named("CODEX_HOME", home / ".codex")
    folders = [
        *(folder / "projects" for folder in claude or (home / ".claude", config / "claude")),
        codex / "sessions",
        codex / "archived_sessions",
        *sorted(_named("GEMINI_CLI_HOME", home).glob(".gemini/tmp/*/chats")),
    ]
    return [folder for folder in folders if folder.is_dir()]


def archive_folder() -> Path:
    return data_folder() / "archive"


def _named(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()
