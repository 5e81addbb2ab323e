from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from retold.cli.evals import (
    STATUSES,
    cluster_option,
    format_of,
    gate_options,
    watching,
    write_report,
)
from retold.cli.output import exiting, warn, warn_of
from retold.cli.playback import ignore_option

if TYPE_CHECKING:
    from retold.evals.runner import Progress


def _names(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name for text in given for part in text.split(",") if (name := part.strip())]


def _axes(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    import json
    import re

    axes: dict[str, list[Any]] = {}
    for text in given:
        name, _, values = text.partition("=")
        if not name or not values:
            raise click.BadParameter("write it as NAME=VALUE, or NAME=A,B for several")
        axes.setdefault(name.strip(), []).extend(
            json.loads(value)
            if re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", value)
            else value
            for value in _names(ctx, param, (values,))
        )
    return axes


@click.command()
@click.argument("file", metavar="FILE.py", type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--output", metavar="DIR", help="Where to save it. By default, in RETOLD_HOME.")
@click.option("--resume", is_flag=True, help="Run only what the saved eval lacks or has as N/A.")
@click.option(
    "-m", "--model", "models", multiple=True, metavar="MODEL", callback=_names, help="For cx.model."
)
@click.option(
    "--axis", "axes", multiple=True, metavar="NAME=A,B", callback=_axes, help="For cx.params."
)
@click.option("--trials", type=click.IntRange(1), metavar="N", help="Times to run each sample.")
@click.option("--seed", type=int, metavar="N", help="The seed of the first trial.")
@click.option(
    "-k",
    "--only",
    multiple=True,
    metavar="NAME",
    help="An eval, a sample or EVAL/SAMPLE; * is any.",
)
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only samples with this tag.")
@gate_options
@click.option(
    "-j",
    "--concurrency",
    type=click.IntRange(1, 500),
    default=8,
    metavar="N",
    help="Cases at once; 8 by default.",
)
@click.option("--timeout", type=float, metavar="SECONDS", help="The time limit of each case.")
@click.option(
    "--retries",
    type=click.IntRange(0),
    default=4,
    metavar="N",
    help="After an infrastructure error; 4 by default.",
)
@click.option(
    "--max-cost", type=click.FloatRange(0), metavar="USD", help="Start no case past this cost."
)
@click.option(
    "--record", metavar="DIR", help="Keep each case's model traffic here, for --playback."
)
@click.option(
    "--playback", metavar="DIR", help="Answer the models' requests from here, with no key."
)
@ignore_option
@cluster_option
@click.option(
    "--report",
    "reports",
    multiple=True,
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a report: .md, .xml (JUnit), .html, .csv, .json or .jsonl.",
)
@click.option("--json", "as_json", is_flag=True, help="The result as one JSON document.")
def eval(file: str, reports: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Run every Eval in a Python file, and give a verdict.

    \b
    Examples:
      retold eval support_eval.py -o results
      retold eval support_eval.py --model gpt-5-mini --min-pass 90% --report pr.md
      retold eval support_eval.py --playback recordings
    """
    from retold.evals.runner import run_eval

    formats = {path: format_of(path) for path in reports}
    given = {name: value for name, value in options.items() if value not in (None, [], {})}
    folders: set[Path] = set()
    try:
        with watching() as watch:

            def progress(state: "Progress") -> None:
                folders.add(state.folder)
                watch(state)

            saved = run_eval(file, progress=progress, **given)
    except KeyboardInterrupt:
        warn_of([f"stopped. To go on, add: --resume -o {folder}" for folder in folders])
        raise
    for path, to in formats.items():
        write_report(saved, to, path)
    summary = saved.summary
    if saved.manifest.stopped:
        warn(saved.manifest.stopped)
    elif options["max_cost"] is not None:
        spend = summary.spend + summary.judge_spend
        if spend.unpriced or spend.lower_bound or spend.cost_usd is None:
            warn("--max-cost could not be held to: some of the cost is unknown")
    if folder := options["record"]:
        from retold.render.words import plural
        from retold.replaying.recordings import masked_in

        warn(f"{folder}: {plural(masked_in(Path(folder).expanduser()), 'secret')} masked")
    if summary.scored and (recordings := options["record"] or options["playback"]):
        from retold.replaying.recordings import holds_traffic

        if not holds_traffic(Path(recordings).expanduser()):
            warn(
                f"{recordings} holds no model traffic. An SDK without `retold.http_client()` "
                "is not recorded, and stays live under --playback."
            )
    with exiting(STATUSES[summary.verdict]):
        write_report(saved, "json" if as_json else "text")
