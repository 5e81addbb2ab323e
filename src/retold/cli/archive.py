from collections import Counter
from pathlib import Path

import click

from retold.cli.output import BAD_INPUT, print_json, progress, warn_of
from retold.cli.paths import path_of

_OUTCOMES = ("new", "updated", "unchanged", "skipped", "failed")


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Another folder than retold's own, in which every command looks.",
)
@click.option("--json", "as_json", is_flag=True, help="One JSON document.")
def archive(paths: tuple[str, ...], output: Path | None, as_json: bool) -> None:
    """Keep compressed copies of sessions, safe from their agent's clean-up.

    Only what has changed is copied. With no PATH, the sessions of Claude Code, Codex and
    Gemini CLI.

    \b
    Example:
      retold archive
    """
    from retold.catalog import archive as keeping
    from retold.catalog.places import agent_folders, archive_folder
    from retold.render.words import plural

    folder = (output or archive_folder()).expanduser()
    sessions = keeping.sessions_to_keep([*map(path_of, paths)] or agent_folders(), folder)
    done = progress(keeping.archive(sessions, folder), len(sessions), "Archiving")
    kept = sorted({one.path: one for files in done for one in files}.values(), key=lambda k: k.path)
    counts = Counter[str](one.outcome for one in kept)
    if as_json:
        summary = {outcome: counts[outcome] for outcome in _OUTCOMES}
        print_json({"archive": str(folder), "summary": summary, "files": kept})
    else:
        size, stored = sum(k.size for k in kept) / 1e6, sum(k.stored for k in kept) / 1e6
        outcomes = "".join(f", {counts[name]:,} {name}" for name in _OUTCOMES if counts[name])
        print(f"{plural(len(kept), 'file')}{outcomes}")
        print(f"{size:,.1f} MB of logs take {stored:,.1f} MB in {folder}", flush=True)
    warn_of([one.error for one in kept if one.error])
    if counts["failed"] or (paths and kept and counts["skipped"] == len(kept)):
        raise SystemExit(BAD_INPUT)
