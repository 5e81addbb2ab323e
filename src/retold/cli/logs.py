"""`ls`, `search`, `usage`, `archive`, `doctor` and `serve`: the commands about many sessions."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from retold.cli.output import BAD_INPUT, print_document, print_json, progress, warn, warn_of
from retold.cli.paths import (
    answer_options,
    files_of,
    filter_options,
    finish,
    nothing_found,
    path_of,
    print_data,
)
from retold.errors import Unreadable

if TYPE_CHECKING:
    from retold.formats.diagnosis import Diagnosis
    from retold.index.filters import FilterOptions
    from retold.session.spend import Spend


_SPENT = (
    *("requests", "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"),
    *("reasoning_tokens", "tool_calls", "cost_usd", "reported", "lower_bound", "unpriced"),
)


def _columns(row: "type[Spend]") -> list[str]:
    """For CSV: what a row is about, and then what was spent."""
    return [*(name for name in row.__struct_fields__ if name not in _SPENT), *_SPENT]


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@answer_options
@filter_options
def ls(paths: tuple[str, ...], as_json: bool, as_csv: bool, filters: "FilterOptions") -> None:
    """List sessions, the latest first.

    With no PATH, those in the usual folders of retold and of each agent. Any command takes
    a session's id, or the start of it, in place of a path.

    \b
    Example:
      retold ls --since 7d --project billing
    """
    from retold.index import queries

    listing = queries.ls(*paths, progress=progress, **filters)
    if not print_data(listing, listing.sessions, _columns(queries.Listed), as_json, as_csv):
        from retold.reports.logs import listing_report

        if listing.sessions:
            print_document(listing_report(listing.sessions))
        else:
            warn(nothing_found(paths, filters))
    finish(paths, listing.skipped)


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("text")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@answer_options
@filter_options
def search(
    text: str, paths: tuple[str, ...], as_json: bool, as_csv: bool, filters: "FilterOptions"
) -> None:
    """Find text in prompts, answers, reasoning, tool calls and results.

    TEXT is taken as it is typed, in any letter case, and may be part of a word.

    \b
    Example:
      retold search "rm -rf" --agent codex
    """
    from retold.index import queries

    found = queries.search(text, *paths, progress=progress, **filters)
    if not print_data(found, found.matches, queries.Match.__struct_fields__, as_json, as_csv):
        from retold.reports.logs import search_report
        from retold.reports.words import plural

        print_document(search_report(found.matches))
        count, sessions = len(found.matches), len({match.path for match in found.matches})
        warn(f"{count:,} {'match' if count == 1 else 'matches'} in {plural(sessions, 'session')}")
    finish(paths, found.skipped)


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "--by",
    type=click.Choice(["day", "month", "model", "project", "agent", "session"], False),
    default="day",
    show_default=True,
    help="What a row is. Days are in local time.",
)
@answer_options
@filter_options
def usage(
    paths: tuple[str, ...], by: str, as_json: bool, as_csv: bool, filters: "FilterOptions"
) -> None:
    """Add up tokens and cost, counting each request once.

    \b
    Example:
      retold usage --since 2026-03 --by model
    """
    from retold.index import queries

    report = queries.usage(*paths, by=by, progress=progress, **filters)
    if not print_data(report, report.rows, _columns(queries.UsageRow), as_json, as_csv):
        from retold.reports.logs import usage_report

        if report.rows or report.counted.sessions:
            print_document(usage_report(report))
        else:
            warn(nothing_found(paths, filters))
    finish(paths, report.skipped)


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

    Only what has changed is copied. With no PATH, the sessions in each agent's usual folders.

    \b
    Example:
      retold archive
    """
    from retold.export import archive as keeping
    from retold.formats import agent_folders
    from retold.home import data_folder, local_path
    from retold.reports.words import plural

    folder = local_path(output or data_folder() / "archive")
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


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="One JSON document.")
def doctor(path: str, as_json: bool) -> None:
    """Say what is damaged in a log, and why a provider would reject its convo.

    The log is never changed. Of many sessions, those with something wrong are shown.

    \b
    Example:
      retold doctor run.jsonl
    """
    from retold.formats.diagnosis import diagnose
    from retold.parallel import each_file
    from retold.reports.logs import doctor_report

    files = files_of([str(root := path_of(path))])
    found = [one for _, one in progress(each_file(diagnose, files), len(files), "Reading")]
    if all(one.error for one in found):
        raise Unreadable(found[0].error)
    found = sorted((one for one in found if one.is_log), key=lambda one: one.path)
    many = files != [root]
    if as_json:
        print_json({"sessions": list(map(_document, found))} if many else _document(found[0]))
    else:
        print_document(doctor_report(found, many))


def _document(one: "Diagnosis") -> dict[str, object]:
    from msgspec.structs import asdict

    from retold.reports.logs import repair_commands

    return asdict(one) | {"commands": repair_commands(one)}


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH...]")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Any free one if it is 0.")
@click.option(
    "--token",
    envvar="RETOLD_TOKEN",
    show_envvar=True,
    help="Your own, so that links outlive a restart. By default it is random.",
)
@click.option("--open", "launch", is_flag=True, help="Open the viewer in your browser.")
def serve(paths: tuple[str, ...], port: int | None, token: str | None, launch: bool) -> None:
    """Browse sessions in a local viewer, and follow those that are running.

    It serves the chat API and its live streams too, with the token as their key.

    \b
    Examples:
      retold serve --open
      retold serve logs/ --port 8000
    """
    import secrets

    from retold.index.queries import ls, paths_of
    from retold.reports.words import plural
    from retold.viewer.address import Address
    from retold.viewer.app import listener, run, viewer

    roots = paths_of(paths, progress)
    with listener(port) as listening:
        # Indexed now, on all cores, so that the first page is quick.
        sessions = ls(*roots, progress=progress).sessions
        start = Address(token or secrets.token_urlsafe(24))
        is_one = len(sessions) == 1 and bool(roots) and not any(map(Path.is_dir, roots))
        place = start.session(sessions[0].path) if is_one else start.to("/")
        url = f"http://127.0.0.1:{listening.getsockname()[1]}{place}"
        app = viewer(roots, start.token)
        click.echo(url)
        warn(f"Serving {plural(len(sessions), 'session')}. Press Ctrl-C to stop.")
        if launch:
            click.launch(url)
        run(app, listening)
