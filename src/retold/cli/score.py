from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from retold.cli.evals import (
    STATUSES,
    cluster_option,
    gate_options,
    saved_among,
    watching,
    write_report,
)
from retold.cli.filters import filter_options
from retold.cli.output import (
    BAD_INPUT,
    FAILED,
    INCONCLUSIVE,
    exiting,
    print_json,
    progress,
    warn,
    warn_of,
)
from retold.cli.paths import files_of
from retold.errors import RetoldError

if TYPE_CHECKING:
    from retold.catalog.filters import Given
    from retold.evals.saved import SavedEval
    from retold.scoring.logs import Checks, Graded

_VERDICTS = {"passed": ("pass", "green"), "failed": ("FAIL", "bold red"), "na": ("n/a", "yellow")}


class Score(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from retold import scorers

        with formatter.section("Scorers"):
            formatter.write_text(", ".join(scorers.__all__))


@click.command(cls=Score)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option(
    "-c", "--check", "expressions", multiple=True, metavar="EXPR", help="A built-in scorer."
)
@click.option(
    "--checks",
    "files",
    multiple=True,
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own scorers.",
)
@filter_options
@cluster_option
@gate_options
@click.option("-o", "--output", metavar="DIR", help="Keep a regraded eval here.")
@click.option("--json", "as_json", is_flag=True, help="The result as one JSON document.")
def score(
    paths: tuple[str, ...],
    expressions: tuple[str, ...],
    files: tuple[Path, ...],
    filters: "Given",
    cluster: str | None,
    output: str | None,
    as_json: bool,
    **gate: float | None,
) -> None:
    """Grade sessions against checks, or regrade a saved eval.

    With no checks, a saved eval is graded by the scorers that its file has now.

    \b
    Examples:
      retold score run.jsonl --check 'tool_called("lookup")'
      retold score logs/ --check 'never(kind="shell", matches="rm -rf")'
      retold score results -o regraded
    """
    from retold.scoring.logs import Checks

    checks = Checks(expressions, files)
    limits = {name: value for name, value in gate.items() if value is not None}
    if saved := saved_among(paths):
        if filters:
            raise RetoldError(f"--{next(iter(filters))} picks among logs, not in a saved eval")
        _regrade(saved, checks, limits, cluster, output, as_json)
    elif limits or output:
        raise RetoldError("--min-pass, --max-na and -o are for a saved eval")
    elif checks == Checks():
        raise RetoldError("""nothing to check: add --check 'succeeded()' or --checks FILE.py""")
    else:
        _score_logs(paths, filters, checks, cluster, as_json)


def _regrade(
    saved: "SavedEval",
    checks: "Checks",
    limits: dict[str, float],
    cluster: str | None,
    output: str | None,
    as_json: bool,
) -> None:
    from tempfile import TemporaryDirectory

    from msgspec.structs import replace

    from retold.evals.regrade import own_checks, regrade

    if not checks.expressions and not checks.files:
        checks = own_checks(saved)
        warn(f"grading with the scorers in {checks.files[0]}")
    gate = replace(saved.manifest.gate, **limits)
    with TemporaryDirectory() as scratch:
        with watching() as watch:
            new = regrade(saved, checks, Path(output or scratch), gate, cluster, watch)
        with exiting(STATUSES[new.summary.verdict]):
            origin = None if output else saved.folder
            write_report(new, "json" if as_json else "text", origin=origin)


def _score_logs(
    paths: tuple[str, ...],
    filters: "Given",
    checks: "Checks",
    cluster: str | None,
    as_json: bool,
) -> None:
    from retold.scoring.logs import grade_files, scorers_of
    from retold.scoring.score import label_of

    labels = [label_of(scorer) for scorer in scorers_of(checks)]
    found = files_of(paths, filters)
    if cluster:
        from retold.evals.cluster import grade_files_on

        graded = grade_files_on(cluster, found, checks)
    else:
        graded = grade_files(found, checks)
    results = sorted(progress(graded, len(found), "Scoring"), key=lambda r: r.path)
    errors = [result.error for result in results if result.error]
    named = [
        result.error for result in results if result.error and Path(result.path) in map(Path, paths)
    ]
    if len(errors) == len(results):
        raise RetoldError(
            errors[0]
            if len(errors) == 1
            else f"none of {len(errors):,} files can be read; {errors[0]}"
        )

    counts = Counter[str](result.verdict for result in results)
    summary = {verdict: counts[verdict] for verdict in ("passed", "failed", "na", "skipped")}
    warn_of(errors)
    warn_of(
        [
            f"{result.path}: {result.problems:,} problem(s) in the log"
            for result in results
            if result.problems
        ]
    )
    with exiting(
        FAILED if counts["failed"] else BAD_INPUT if named else INCONCLUSIVE if counts["na"] else 0
    ):
        if as_json:
            print_json({"summary": summary, "checks": labels, "cases": list(map(_case, results))})
        else:
            _print(results, labels)
            shown = {name: count for name, count in summary.items() if count or name == "failed"}
            print(", ".join(f"{n:,} {name.replace('na', 'n/a')}" for name, n in shown.items()))


def _case(result: "Graded") -> dict[str, object]:
    return {
        "path": result.path,
        "session": result.session,
        "verdict": result.verdict,
        "passed": result.verdict == "passed",
        "scores": [score.to_document() for score in result.scores],
        "problems": result.problems,
        "error": result.error,
    }


def _print(results: list["Graded"], labels: list[str]) -> None:
    """For one session, every score. For many, each score that did not pass, then the counts."""
    from retold.render.table import print_table
    from retold.scoring.score import verdict

    graded = [result for result in results if result.scores]
    if len(graded) == 1:
        scores = zip(labels, graded[0].scores, strict=True)
        print_table(
            ["", "Check", "Reason"],
            [[_VERDICTS[verdict([s])], label, s.reason] for label, s in scores],
        )
    else:
        if rows := [
            [_VERDICTS[verdict([s])], result.session or result.path, label, s.reason]
            for result in graded
            for label, s in zip(labels, result.scores, strict=True)
            if not s.passed
        ]:
            print_table(["", "Session", "Check", "Reason"], rows)  # type: ignore[arg-type]
            print()
        tallies = [
            Counter[str](verdict([r.scores[at]]) for r in graded) for at in range(len(labels))
        ]
        print_table(
            ["Check", "Passed", "Failed", "N/A"],
            [
                [label, *(f"{t[v]:,}" for v in _VERDICTS)]
                for label, t in zip(labels, tallies, strict=True)
            ],
            right=("Passed", "Failed", "N/A"),
        )
    print()
