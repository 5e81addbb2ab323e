"""Two evals compared, as one offline page, with both transcripts of each sample that changed."""

from collections.abc import Iterator

from retold.evals.reading.compare import Comparison, Flip, Side, places_of
from retold.evals.reading.saved import SavedEval
from retold.reports import words
from retold.reports.eval_words import (
    MEASURE_HEADERS,
    cost_per_case,
    flip_figures,
    headline,
    left_out,
    measure_rows,
    percent,
    roughly,
)
from retold.reports.html.cases import Cases
from retold.reports.html.chart import error_bar
from retold.reports.html.markup import Child, around, el, fold_out, table
from retold.reports.html.page import READING_CONTROLS, byline, page, tiles
from retold.reports.html.rows import badge


def comparison_page(comparison: Comparison) -> str:
    cases = Cases()
    before, after = cases.masker.value((comparison.before, comparison.after))
    verdict, measures, lists = cases.masker.value(
        (headline(comparison), measure_rows(comparison), list(left_out(comparison)))
    )
    changed = list(_changed(comparison, cases))
    main = around(
        "main",
        el("h1", "Comparison ", badge(comparison.verdict)),
        byline([verdict, cases.note]),
        _difference(comparison),
        _measures(measures),
        el("h2", "Paired samples"),
        table(
            ["", "Eval", "Variants", "Rate", "Cases", "N/A", "Cost a case", "Mean time"],
            [["Before", *_side(before)], ["After", *_side(after)]],
        ),
        (
            fold_out("problems", f"{caption} ({len(names):,})", ", ".join(names))
            for caption, names in lists
            if names
        ),
        around("div", changed, id="rows"),
    )
    return page("Comparison", main, controls=READING_CONTROLS).decode()


def _difference(c: Comparison) -> Child:
    if c.difference is None or c.interval is None:
        return None
    cost = "unknown"
    if c.cost_change is not None:
        sign = "\u2212" if c.cost_change < 0 else "+"
        cost = roughly(c) + sign + words.dollars(abs(c.cost_change))
    figures = [
        ("Pass rate", f"{percent(c.before.pass_rate)} → {percent(c.after.pass_rate)}", ""),
        ("Regressed", f"{len(c.regressed):,}", ""),
        ("Improved", f"{len(c.improved):,}", ""),
        ("Cost a case", cost, ""),
    ]
    if c.reason:
        return tiles(figures)
    axis = el(
        "div.axis", (el("span", end) for end in ("\u2212100: worse", "no change", "better: +100"))
    )
    leading = c.measures[0]
    drawing = error_bar(*((x + 1) / 2 for x in (leading.difference, *leading.interval)))
    return tiles(figures), el("figure.chart.difference", drawing, axis, data_status=c.verdict)


def _measures(rows: list[list[str]]) -> Child:
    lines: list[list[Child]] = [[badge(verdict), *rest] for verdict, *rest in rows]
    return (el("h2", "What moved"), table(MEASURE_HEADERS, lines)) if rows else None


def _side(side: Side) -> list[str]:
    ms = side.mean_duration_ms
    return [
        side.folder,
        ", ".join(side.variants),
        percent(side.pass_rate),
        f"{side.cases:,}",
        f"{side.na:,}",
        cost_per_case(side),
        "unknown" if ms is None else words.duration(ms),
    ]


def _changed(comparison: Comparison, cases: Cases) -> Iterator[Child]:
    old, new = SavedEval(comparison.before.folder), SavedEval(comparison.after.folder)

    def pair(flip: Flip) -> Iterator[Child]:
        name = flip.sample + flip.after.case.variant.suffix
        change = f" {flip.check or 'pass rate'}: {' → '.join(flip_figures(flip))}"
        yield el("h3", cases.masker.text(name), el("small", cases.masker.text(change)))
        for side, saved, trials in ("before", old, flip.before), ("after", new, flip.after):
            (result,) = saved.results([trials.case.number])
            by = (
                result.scores[places_of(saved.checks(result.case))[flip.check]]
                if flip.check
                else None
            )
            yield cases.draw(saved, result, f"{side}-{result.case.number}", f"{side.title()}:", by)

    for title, group in ("Regressed", comparison.regressed), ("Improved", comparison.improved):
        shown = [el("section.pair", pair(flip)) for flip in group if not cases.full]
        left = len(group) - len(shown)
        if group:
            yield (
                el("h2", title),
                shown,
                el("p.remark", f"{left:,} more are left out.") if left else None,
            )
