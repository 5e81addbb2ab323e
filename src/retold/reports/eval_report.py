"""An eval or a comparison for people to read, laid out once for the terminal and for Markdown."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from retold.evals.reading.compare import Comparison, Flip
from retold.evals.reading.results import Result
from retold.evals.reading.saved import SavedEval
from retold.evals.reading.summary import Summary, VariantSummary
from retold.model.secrets import Masker
from retold.reports import words
from retold.reports.eval_words import (
    MEASURE_HEADERS,
    VERDICTS,
    cost_per_case,
    counts,
    flip_figures,
    headline,
    interval,
    left_out,
    measure_rows,
    percent,
    roughly,
    show_command,
    some,
)
from retold.reports.inert import inert
from retold.reports.table import Cell, print_table

LISTED = 20
_ALIKE = 5
_STYLES = {
    **dict.fromkeys(("pass", "passed", "better"), "green"),
    **dict.fromkeys(("FAIL", "failed", "worse"), "bold red"),
    **dict.fromkeys(("n/a", "inconclusive", "undecided"), "yellow"),
}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    figures: int = 0
    """How many of the last columns are aligned to the right."""


class Report(NamedTuple):
    verdict: str
    """Its first word is the verdict itself."""
    tables: list[Table]
    notes: list[str]
    command: str | None
    """How to look at a case."""


def eval_report(saved: SavedEval, origin: Path | None = None) -> Report:
    """`origin` is where its cases can be opened, if not in its own folder."""
    summary = saved.summary
    others = summary.failed + summary.na - summary.not_run
    listed = _not_passed(saved) if others else []
    cases = [[VERDICTS[r.verdict], r.case.key, r.reason or "it has no scorers"] for r in listed]
    notes = [*_notes(summary)]
    if unlisted := others - len(listed):
        notes.insert(0, f"{unlisted:,} more did not pass; `retold report --to csv` lists all.")
    tables = [Table(["", "Case", "Reason"], cases), *_tables(summary.variants)]
    verdict = f"{summary.verdict}: {summary.reason} ({counts(summary)})"
    example = next(iter(listed or saved.results()), None)
    command = show_command(origin or saved.folder, example.case) if example else None
    return _masked(Report(verdict, tables, notes, command))


def _not_passed(saved: SavedEval) -> list[Result]:
    """The first of them, with only a few for each reason, so that one fault hides no other."""
    found: dict[str, list[Result]] = {"failed": [], "na": []}
    for result in saved.results():
        if (kept := found.get(result.verdict)) is not None and len(kept) < LISTED:
            reason = result.reason
            kept += [result] * (sum(each.reason == reason for each in kept) < _ALIKE)
    failed, na = found.values()
    return failed[: LISTED - len(na[:_ALIKE])] + na[: max(_ALIKE, LISTED - len(failed))]


def _tables(variants: list[VariantSummary]) -> Iterator[Table]:
    yield Table(
        ["Eval", "Check", "Passed", "Failed", "N/A"],
        [
            [
                v.variant.label,
                check.check,
                *(f"{n:,}" for n in (check.passed, check.failed, check.na)),
            ]
            for v in variants
            for check in v.checks
            if check.failed or check.na
        ],
        3,
    )
    yield Table(
        ["Eval", "Metric", "Cases", "Mean", "Min", "Median", "p95", "Max"],
        [
            [v.variant.label, name, f"{f.count:,}"]
            + [f"{n:,.6g}" for n in (f.mean, f.min, f.median, f.p95, f.max)]
            for v in variants
            for name, f in v.metrics.items()
        ],
        6,
    )
    rows = [_row(variant) for variant in variants]
    headers = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    yield Table(headers, [[row[name] for name in headers] for row in rows], len(headers) - 1)


def _row(v: VariantSummary) -> dict[str, str]:
    """A column that is empty throughout is left out."""
    repeated, took = v.trials > 1 and v.pass_all_k is not None, v.duration_ms
    cost = v.spend.cost_usd
    partial = v.spend.lower_bound or v.spend.unpriced
    return {
        "Eval": v.variant.label,
        "Passed": f"{v.passed:,}/{v.scored:,}" if v.scored or v.na else "skipped",
        "N/A": f"{v.na:,}" if v.na else "",
        "Rate": percent(v.pass_rate) if v.scored else "",
        "95% interval": interval(v),
        "pass@k": percent(v.pass_at_k) if repeated else "",
        "pass^k": percent(v.pass_all_k) if repeated else "",
        "Cost": "" if cost is None else "≥ " * bool(partial) + words.dollars(cost),
        "Median": words.duration(took.median) if took else "",
        "p95": words.duration(took.p95) if took else "",
    }


def _notes(summary: Summary) -> Iterator[str]:
    for v in summary.variants:
        if v.skipped:
            yield f"Skipped {v.variant.label}: {v.skip_reason}."
        if v.flaky:
            yield f"Flaky in {v.variant.label} ({v.trials} trials each): {some(v.flaky)}."
        if v.scored and v.pass_all_k is None:
            yield f"Too few trials of {v.variant.label} were scored for pass@k or pass^k."
        for check in v.checks:
            if check.na and not check.passed + check.failed:
                yield f"{check.check} gave no score in any case of {v.variant.label}."
    if summary.retries:
        yield f"{words.plural(summary.retries, 'attempt')} had to be made again. All cost counts."
    if summary.not_run:
        yield f"{summary.not_run:,} not run; `retold eval --resume` runs them."
    for who, spend in ("Subject", summary.spend), ("Judges", summary.judge_spend):
        if spend.reported or spend.cost_usd is not None:
            yield f"{who}: {words.tokens(spend)}; {words.cost(spend)}."


def comparison_report(c: Comparison) -> Report:
    sides = {"before": c.before, "after": c.after}
    rows = [
        [
            name,
            some(side.variants, 3),
            percent(side.pass_rate),
            f"{side.na:,}",
            cost_per_case(side),
            "unknown" if side.mean_duration_ms is None else words.duration(side.mean_duration_ms),
        ]
        for name, side in sides.items()
    ]
    flips = [_flip("worse", flip) for flip in c.regressed[:LISTED]]
    flips += [_flip("better", flip) for flip in c.improved[:LISTED]]
    measures, notes = measure_rows(c), []
    if flips:
        notes.append(f"{len(c.regressed):,} got worse and {len(c.improved):,} got better.")
    if len(measures) > LISTED:
        notes.append(f"{len(measures) - LISTED:,} more measures moved; `--json` lists all.")
    if c.cost_change and (before := c.before.cost_per_case):
        way = "more" if c.cost_change > 0 else "less"
        amount = words.dollars(abs(c.cost_change))
        notes.append(f"A case costs {roughly(c)}{amount} {way} ({c.cost_change / before:+.0%}).")
    notes += [f"{caption}: {some(names)}." for caption, names in left_out(c) if names]
    tables = [
        Table(["", "Sample", "Measure", "Before", "After", "Reason"], flips),
        Table(MEASURE_HEADERS, measures[:LISTED], 6),
        Table(["", "Eval", "Rate", "N/A", "Cost a case", "Mean time"], rows, 4),
    ]
    command = show_command(c.after.folder, c.regressed[0].after.case) if c.regressed else None
    return _masked(Report(headline(c), tables, notes, command))


def _flip(way: str, flip: Flip) -> list[str]:
    name = flip.sample + flip.after.case.variant.suffix
    lower = flip.after if way == "worse" else flip.before
    return [way, name, flip.check or "pass rate", *flip_figures(flip), lower.reason]


def _masked(report: Report) -> Report:
    masker = Masker()

    # All at once, so that a secret which is found in one place is masked in the others.
    verdict, notes, command, cells = masker.value(
        (report.verdict, report.notes, report.command, [table.rows for table in report.tables])
    )
    tables = [
        table._replace(rows=[[words.one_line(cell, 240) for cell in row] for row in rows])
        for table, rows in zip(report.tables, cells, strict=True)
        if rows
    ]
    if masker.count:
        notes = [*notes, f"{words.plural(masker.count, 'secret')} masked."]
    return Report(verdict, tables, notes, command)


def styled(word: str) -> Cell:
    return word, _STYLES.get(word, "")


def print_report(report: Report) -> None:
    """The verdict comes last, where a terminal leaves the eye."""
    for headers, rows, figures in report.tables:
        cells = [[styled(first) if not headers[0] else first, *rest] for first, *rest in rows]
        print_table(headers, cells, headers[len(headers) - figures :])
        print()
    command = [f"See a case: {report.command}"] * bool(report.command)
    word, _, rest = report.verdict.partition(":")
    for line in (*report.notes, *command, f"{word.upper()}:{rest}"):
        print(inert(line).replace("\n", " "))


def markdown_report(report: Report) -> str:
    """For a pull request: the verdict first, then from the general to the particular."""
    from retold.reports.markdown import fenced, literal

    def row(cells: list[str]) -> str:
        return f"| {' | '.join(map(literal, cells))} |"

    word, _, rest = report.verdict.partition(": ")
    paragraphs = [f"### Eval {word}", literal(rest)]
    for headers, rows, figures in reversed(report.tables):
        rule = "|" + " --- |" * (len(headers) - figures) + " ---: |" * figures
        paragraphs.append("\n".join([row(headers), rule, *map(row, rows)]))
    paragraphs.append("\n".join(f"- {literal(note.replace('`', ''))}" for note in report.notes))
    paragraphs += [fenced(report.command, "sh")] if report.command else []
    return "\n\n".join(filter(None, paragraphs)) + "\n"
