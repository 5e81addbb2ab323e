"""Two evals compared, as one offline page, with both transcripts of each sample that changed."""

from collections.abc import Iterator

from retold.evals.compare import Comparison, Flip, Side
from retold.evals.results import Result
from retold.evals.saved import SavedEval
from retold.render import words
from retold.render.eval_words import headline, percent
from retold.render.html.cases import MAX_CASES, Cases
from retold.render.html.chart import error_bar
from retold.render.html.markup import Child, around, el, fold_out, table
from retold.render.html.page import READING_CONTROLS, byline, page, tiles
from retold.render.html.rows import badge


def comparison_page(comparison: Comparison) -> str:
    cases = Cases()
    before, after = cases.masker.value((comparison.before, comparison.after))
    lists = {
        "scored before only": before.unmatched,
        "scored after only": after.unmatched,
        "edited between the two": cases.masker.value(comparison.edited),
    }
    changed = list(_changed(comparison, cases))
    main = around(
        "main",
        el("h1", "Comparison ", badge(comparison.verdict)),
        byline([headline(comparison), cases.note]),
        _difference(comparison),
        el("h2", "Paired samples"),
        table(
            ["", "Eval", "Variants", "Rate", "Cases", "N/A", "Cost a case", "Mean time"],
            [["Before", *_side(before)], ["After", *_side(after)]],
        ),
        (
            fold_out("problems", f"{words.plural(len(names), 'sample')} {what}", ", ".join(names))
            for what, names in lists.items()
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
        cost = ("\u2212" if c.cost_change < 0 else "+") + words.dollars(abs(c.cost_change))
    figures = [
        ("Pass rate", f"{percent(c.before.pass_rate)} → {percent(c.after.pass_rate)}", ""),
        ("Regressed", f"{len(c.regressed):,}", ""),
        ("Improved", f"{len(c.improved):,}", ""),
        ("Cost a case", cost, ""),
    ]
    axis = el(
        "div.axis", (el("span", end) for end in ("\u2212100: worse", "no change", "better: +100"))
    )
    drawing = error_bar(*((x + 1) / 2 for x in (c.difference, *c.interval)))
    return tiles(figures), el("figure.chart.difference", drawing, axis, data_status=c.verdict)


def _side(side: Side) -> list[str]:
    cost, ms = side.cost_per_case, side.mean_duration_ms
    return [
        side.folder,
        ", ".join(side.variants),
        percent(side.pass_rate),
        f"{side.cases:,}",
        f"{side.na:,}",
        "unknown" if cost is None else words.dollars(cost),
        "unknown" if ms is None else words.duration(ms),
    ]


def _changed(comparison: Comparison, cases: Cases) -> Iterator[Child]:
    flips = (comparison.regressed + comparison.improved)[:MAX_CASES]
    old, new = SavedEval(comparison.before.folder), SavedEval(comparison.after.folder)
    before = _results(old, {flip.before.case.number for flip in flips})
    after = _results(new, {flip.after.case.number for flip in flips})

    def pair(flip: Flip) -> Iterator[Child]:
        a, b = flip.before, flip.after
        change = f" {a.passed} of {a.scored} → {b.passed} of {b.scored} passed"
        yield el("h3", cases.masker.text(flip.sample), el("small", change))
        yield cases.draw(old, before[a.case.number], f"before-{a.case.number}", "Before:")
        yield cases.draw(new, after[b.case.number], f"after-{b.case.number}", "After:")

    for title, group in ("Regressed", comparison.regressed), ("Improved", comparison.improved):
        shown = [el("section.pair", pair(flip)) for flip in group if not cases.full]
        left = len(group) - len(shown)
        if group:
            yield (
                el("h2", title),
                shown,
                el("p.remark", f"{left:,} more are left out.") * (left > 0),
            )


def _results(saved: SavedEval, numbers: set[int]) -> dict[int, Result]:
    return {r.case.number: r for r in saved.results() if r.case.number in numbers}
