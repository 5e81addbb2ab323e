"""A saved eval as one offline page: rates, checks, metrics, the grid and the cases."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from heapq import nsmallest

from retold.evals.reading.results import Result
from retold.evals.reading.saved import SavedEval
from retold.evals.reading.summary import Figures, Summary, VariantSummary
from retold.model.secrets import Masker
from retold.reports import words
from retold.reports.eval_words import interval, percent
from retold.reports.html.cases import MAX_CASES, Cases
from retold.reports.html.chart import error_bar
from retold.reports.html.markup import Child, Html, around, el, table
from retold.reports.html.page import READING_CONTROLS, brief_cost, byline, page, tiles
from retold.reports.html.rows import badge, when
from retold.reports.html.session import problems

_URGENCY = {"failed": 0, "na": 1, "passed": 2, "skipped": 3}


def eval_page(saved: SavedEval) -> str:
    cases = Cases()
    summary = cases.masker.value(saved.summary)
    drawn: list[tuple[Result, Html]] = []
    for result in nsmallest(MAX_CASES, saved.results(), key=lambda r: _URGENCY[r.verdict]):
        if not cases.full:
            drawn.append((result, cases.draw(saved, result, f"case-{result.case.number}")))
    title = ", ".join(dict.fromkeys(v.variant.eval for v in summary.variants)) or "Eval"
    left = saved.planned - summary.not_run - len(drawn)
    rest = f"Left out for room: {left:,} cases, passes first. See one: retold show DIR --case KEY"
    damage = problems(cases.masker.value(saved.problems))
    main = around(
        "main",
        el("h1", title, " ", badge(summary.verdict)),
        byline([summary.reason, when(saved.manifest.created_at), cases.note]),
        tiles(_totals(summary)),
        damage,
        _rates(summary.variants),
        el("h2", "Grid"),
        el("p.remark", rest) if left else None,
        _grids([result for result, _ in drawn], saved, cases.masker),
        _checks(summary.variants),
        _metrics(summary.variants),
        el("h2", "Cases"),
        around("div", [html for _, html in drawn], id="rows"),
    )
    return page(title, main, controls=READING_CONTROLS).decode()


def _totals(summary: Summary) -> list[tuple[str, str, str]]:
    judges = summary.judge_spend
    return [
        ("Pass rate", percent(summary.pass_rate), f"of {summary.scored:,} scored"),
        ("Passed", f"{summary.passed:,}", ""),
        ("Failed", f"{summary.failed:,}", ""),
        ("N/A", f"{summary.na:,}", f"{summary.not_run:,} not run" if summary.not_run else ""),
        ("Skipped", f"{summary.skipped:,}", ""),
        ("Cost", brief_cost(summary.spend), f"judges {brief_cost(judges)}" * judges.reported),
    ]


def _rates(variants: list[VariantSummary]) -> Child:
    repeated = any(v.trials > 1 for v in variants)

    def row(v: VariantSummary) -> list[Child]:
        drawing = v.interval and v.pass_rate is not None and error_bar(v.pass_rate, *v.interval)
        trials = [percent(v.pass_at_k), percent(v.pass_all_k), f"{len(v.flaky):,}"]
        return [
            v.variant.label,
            el("b", percent(v.pass_rate)),
            [drawing or None, el("small", interval(v) or v.skip_reason)],
            *(f"{count:,}" for count in (v.passed, v.failed, v.na)),
            *trials * repeated,
            brief_cost(v.spend),
        ]

    headers = ["Variant", "Rate", "95% interval", "Passed", "Failed", "N/A"]
    headers += [*["pass@k", "pass^k", "Flaky"] * repeated, "Cost"]
    return el("h2", "Pass rates"), table(headers, map(row, variants))


def _checks(variants: list[VariantSummary]) -> Child:
    counted = [(v, check) for v in variants for check in v.checks]
    counted.sort(key=lambda pair: (pair[0].variant.eval, pair[1].check))
    lines: list[list[Child]] = [
        [el("code", c.check), v.variant.label, *(f"{n:,}" for n in (c.passed, c.failed, c.na))]
        for v, c in counted
    ]
    headers = ["Check", "Variant", "Passed", "Failed", "N/A"]
    return (el("h2", "Checks"), table(headers, lines)) if lines else None


def _metrics(variants: list[VariantSummary]) -> Child:
    def row(v: VariantSummary, name: str, f: Figures) -> list[str]:
        numbers = f.mean, f.min, f.median, f.p95, f.max
        spelt = (f"{n:,.0f}" if 1000 <= abs(n) < 1e15 else f"{n:.4g}" for n in numbers)
        return [name, v.variant.label, f"{f.count:,}", *spelt]

    lines = sorted(
        row(v, name, figures)
        for v in variants
        for name, figures in [("duration (ms)", v.duration_ms), *v.metrics.items()]
        if figures
    )
    headers = ["Metric", "Variant", "Cases", "Mean", "Min", "Median", "p95", "Max"]
    return (el("h2", "Metrics"), table(headers, lines)) if lines else None


def _grids(results: list[Result], saved: SavedEval, masker: Masker) -> Iterator[Html]:
    """For each eval, its samples down and its variants across, with a square for each trial."""
    # What is masked here was counted with its case.
    text = copy(masker).value
    for planned in saved.manifest.evals:
        cells: defaultdict[str, defaultdict[str, list[Html]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for result in sorted(results, key=lambda result: result.case.number):
            if (case := result.case).variant.eval == planned.name:
                square = el(
                    "a.square",
                    href=f"#case-{case.number}",
                    data_status=result.verdict,
                    title=words.one_line(text(result).reason, 200) or result.verdict,
                )
                cells[case.sample][case.variant.label].append(square)
        headers = [text(v).suffix.removeprefix("@") or "Result" for v in planned.variants]
        lines: list[list[Child]] = [
            [text(sample), *(row[v.label] for v in planned.variants)]
            for sample, row in cells.items()
        ]
        yield table([text(planned.name), *headers], lines, "table.grid") if lines else b""
