"""The reports on evals: a saved one, its cases, how one was graded, and two compared."""

from collections.abc import Callable, Iterator
from functools import partial
from heapq import nsmallest
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from retold.errors import Unreadable
from retold.evals.reading.results import Result
from retold.evals.reading.saved import SavedEval
from retold.evals.reading.summary import Figures, Summary, VariantSummary
from retold.reports import words
from retold.reports.document import (
    MAX_SESSIONS,
    Badge,
    Bullets,
    Cell,
    Column,
    Conclusion,
    Document,
    Element,
    Embedded,
    Heading,
    Hint,
    Interval,
    NamedValues,
    Note,
    Section,
    Styled,
    Table,
    Tile,
    figures,
)
from retold.reports.words import percent
from retold.scoring.score import Score, verdict

if TYPE_CHECKING:
    from retold.evals.reading.compare import Comparison, Flip, Measure, Side

LISTED = 20
_ALIKE = 5
_REASON = Column("Reason", limit=240)
_URGENCY = {"failed": 0, "na": 1, "passed": 2, "skipped": 3}


def eval_report(saved: SavedEval, origin: Path | None = None) -> Document:
    """`origin` is where its cases can be opened, if not in its own folder."""
    summary = saved.summary
    variants, finished = summary.variants, saved.planned - summary.not_run
    others = summary.failed + summary.na - summary.not_run
    listed = _not_passed(saved) if others else []
    ran = (result for result in saved.results() if result.verdict != "skipped")
    example = next(chain(listed, ran, saved.results()), None)
    cases: list[Element] = [_cases(listed)]
    if unlisted := others - len(listed):
        cases.append(Note(f"{unlisted:,} more did not pass; `retold report --to csv` lists all."))
    sections = [
        Section("Pass rates", [_rates(variants)]),
        Section("Checks", [_checks(variants)]),
        Section("Metrics", [_metrics(variants)]),
    ]
    of_logs = saved.manifest.of_logs
    if saved.planned - (summary.skipped if of_logs else 0) == 1 and example and example.scores:
        # One case has no rates to speak of, and room for every score.
        sections, cases = [], _grade(saved, example)
    notes = list(_notes(summary, of_logs))
    if saved.problems:
        notes.append(
            Bullets("Damage in the saved eval", words.problems(saved.problems), folded=True)
        )
    if example and example.log:
        notes.append(Hint("See a session", [words.show_command(example.log.path)]))
    elif example:
        notes.append(_see(origin or saved.folder, example.case.key))
    return Document(
        ", ".join(dict.fromkeys(v.variant.eval for v in variants)) or "Eval",
        [*sections, Section("Cases", cases, partial(_embedded_cases, saved), finished)],
        notes,
        Conclusion("Eval", summary.verdict, f"{summary.reason} ({_counts(summary)})"),
        _tiles(summary),
        saved.manifest.created_at,
    )


def _see(folder: Path | str, key: str) -> Hint:
    return Hint("See a case", [words.show_command(folder, key)])


def _counts(of: Summary) -> str:
    parts = [f"{of.passed:,} passed", f"{of.failed:,} failed"]
    if of.na:
        parts.append(f"{of.na:,} n/a ({of.not_run:,} not run)" if of.not_run else f"{of.na:,} n/a")
    if of.skipped:
        parts.append(f"{of.skipped:,} skipped")
    return ", ".join(parts)


def _tiles(summary: Summary) -> list[Tile]:
    judges = (
        f"judges {words.brief_cost(summary.judge_spend)}" if summary.judge_spend.reported else ""
    )
    return [
        Tile("Pass rate", percent(summary.pass_rate), f"of {summary.scored:,} scored"),
        Tile("Passed", f"{summary.passed:,}"),
        Tile("Failed", f"{summary.failed:,}"),
        Tile("N/A", f"{summary.na:,}", f"{summary.not_run:,} not run" if summary.not_run else ""),
        Tile("Skipped", f"{summary.skipped:,}"),
        Tile("Cost", words.brief_cost(summary.spend), judges),
    ]


def _rates(variants: list[VariantSummary]) -> Table:
    def row(v: VariantSummary) -> list[Cell]:
        interval: Cell = ""
        if v.interval and v.pass_rate is not None:
            interval = Interval(" to ".join(map(percent, v.interval)), v.pass_rate, *v.interval)
        repeated = v.trials > 1 and v.pass_all_k is not None
        return [
            v.variant.label,
            Styled(percent(v.pass_rate), "strong") if v.scored else "",
            interval,
            f"{v.passed:,}/{v.scored:,}" if v.scored or v.na else "skipped",
            v.na or "",
            *(percent(rate) if repeated else "" for rate in (v.pass_at_k, v.pass_all_k)),
            len(v.flaky) or "",
            words.brief_cost(v.spend) if priced and (v.scored or v.na) else "",
        ]

    priced = any(v.spend.cost_usd is not None for v in variants)
    counts = figures("Passed", "N/A", "pass@k", "pass^k", "Flaky", "Cost")
    return Table(["Eval", *figures("Rate"), "95% interval", *counts], list(map(row, variants)))


def _checks(variants: list[VariantSummary]) -> Table:
    counted = [(v, c) for v in variants if v.scored or v.na for c in v.checks]
    counted.sort(key=lambda pair: (-pair[1].failed, -pair[1].na))
    rows: list[list[Cell]] = [
        [Styled(c.check, "code"), v.variant.label, c.passed, c.failed, c.na] for v, c in counted
    ]
    listed = max(LISTED, sum(bool(c.failed or c.na) for _, c in counted))
    return Table(["Check", "Eval", *figures("Passed", "Failed", "N/A")], rows, listed=listed)


def _metrics(variants: list[VariantSummary]) -> Table:
    def row(name: str, v: VariantSummary, f: Figures, spell: Callable[[float], str]) -> list[Cell]:
        spread = f.mean, f.min, f.median, f.p95, f.max
        return [name, v.variant.label, f.count, *map(spell, spread)]

    rows = [row(name, v, f, _number) for v in variants for name, f in v.metrics.items()]
    rows.sort(key=lambda cells: str(cells[0]))
    rows += [row("duration", v, v.duration_ms, words.duration) for v in variants if v.duration_ms]
    return Table(["Metric", "Eval", *figures("Cases", "Mean", "Min", "Median", "p95", "Max")], rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _notes(summary: Summary, of_logs: bool) -> Iterator[Element]:
    for v in summary.variants:
        if v.skipped and not of_logs:
            yield Note(f"Skipped {v.variant.label}: {v.skip_reason}.")
        if v.flaky:
            yield Bullets(
                f"Flaky in {v.variant.label} ({v.trials} trials each)", v.flaky, folded=True
            )
        if v.scored and v.pass_all_k is None:
            yield Note(f"Too few trials of {v.variant.label} were scored for pass@k or pass^k.")
        for check in v.checks:
            if check.na and not check.passed + check.failed:
                yield Note(f"{check.check} gave no score in any case of {v.variant.label}.")
    if summary.retries:
        again = words.plural(summary.retries, "attempt")
        yield Note(f"{again} had to be made again. All cost counts.")
    if summary.not_run:
        yield Note(f"{summary.not_run:,} not run; `retold eval --resume` runs them.")
    subject = "Sessions" if of_logs else "Subject"
    for who, spend in (subject, summary.spend), ("Judges", summary.judge_spend):
        if spend.reported or spend.cost_usd is not None:
            yield Note(f"{who}: {words.tokens(spend)}; {words.cost(spend)}.")


def _not_passed(saved: SavedEval) -> list[Result]:
    """The first of them, with only a few for each reason, so that one fault hides no other."""
    if saved.manifest.of_logs:
        # They may not be saved, so no other report could list the rest.
        return [result for result in saved.results() if result.verdict in ("failed", "na")]
    found: dict[str, list[Result]] = {"failed": [], "na": []}
    for result in saved.results():
        if (kept := found.get(result.verdict)) is not None and len(kept) < LISTED:
            reason = result.reason
            if sum(each.reason == reason for each in kept) < _ALIKE:
                kept.append(result)
    failed, na = found.values()
    return failed[: LISTED - len(na[:_ALIKE])] + na[: max(_ALIKE, LISTED - len(failed))]


def cases_report(results: list[Result]) -> Document:
    return Document("Cases", [Section("", [_cases(results)])], verbatim=True)


def _cases(results: list[Result]) -> Table:
    rows: list[list[Cell]] = [[Badge(r.verdict), r.case.key, _reason(r)] for r in results]
    return Table(["", "Case", _REASON], rows)


def _reason(result: Result) -> str:
    return result.reason or ("" if result.verdict == "passed" else "it has no scorers")


def grade_report(saved: SavedEval, result: Result) -> Document:
    sections = [Section("", [*_grade(saved, result), _figures(result)])]
    conclusion = Conclusion("Case", result.verdict, result.case.key)
    return Document(result.case.key, sections, conclusion=conclusion, verbatim=True)


def _grade(saved: SavedEval, result: Result) -> list[Element]:
    def row(check: str, score: Score) -> list[Cell]:
        value = "" if score.na or not graded else f"{score.value:.3g}"
        return [Badge(verdict([score])), Styled(check, "code"), value, score.reason]

    graded = any(score.value != score.passed for score in result.scores if not score.na)
    rows = list(map(row, saved.checks(result.case), result.scores))
    scores = Table(["", "Check", *figures("Value"), "Reason"], rows)
    try:
        sample = saved.sample(result.case)
    except Unreadable as error:
        return [scores, Note(str(error), "warn")]
    stated = {"error": result.error, "input": sample.prompt or None, "expected": sample.expected}
    known = {name: value for name, value in stated.items() if value is not None}
    return [scores, NamedValues(known), NamedValues(result.metrics)]


def _figures(result: Result) -> Note:
    parts = [
        words.tokens(result.spend),
        words.cost(result.spend),
        f"judges: {words.cost(result.judge_spend)}" if result.judge_spend.reported else None,
        None if result.duration_ms is None else words.duration(result.duration_ms),
        f"after {result.attempts} attempts" if result.attempts > 1 else None,
    ]
    return Note(words.dotted(parts), "dim")


def _embedded_cases(saved: SavedEval) -> Iterator[Embedded]:
    """Passes come last, so a page that is full leaves those out first."""
    for result in nsmallest(MAX_SESSIONS, saved.results(), key=lambda r: _URGENCY[r.verdict]):
        case = result.case
        column = case.variant.suffix.removeprefix("@") or "Result"
        square = case.variant.eval, case.sample, column, case.number
        yield replace(_embedded(saved, result), square=square)


def _embedded(saved: SavedEval, result: Result) -> Embedded:
    case, elements, session = result.case, [*_grade(saved, result), _figures(result)], None
    try:
        session = saved.session(case)
    except Unreadable as error:
        if (note := Note(str(error), "warn")) not in elements:
            elements.append(note)
    id = f"case-{case.number}"
    return Embedded(id, result.verdict, case.key, _reason(result), elements, session)


def comparison_report(c: "Comparison") -> Document:
    sides = [_side("before", c.before), _side("after", c.after)]
    columns = figures("Rate", "Cases", "N/A", "Cost a case", "Mean time")
    sections = [
        Section(
            "Paired samples", [Table(["", "Eval", Column("Folder", minor=True), *columns], sides)]
        ),
        Section("What moved", [_measures(c)]),
        _flips("Regressed", "worse", c.regressed, c),
        _flips("Improved", "better", c.improved, c),
    ]
    notes: list[Element] = []
    if c.regressed or c.improved:
        notes.append(Note(f"{len(c.regressed):,} got worse and {len(c.improved):,} got better."))
    cost = "unknown"
    if c.cost_change is not None:
        about = "about " if c.before.spend.lower_bound or c.after.spend.lower_bound else ""
        sign, way = ("\u2212", "less") if c.cost_change < 0 else ("+", "more")
        amount = words.dollars(abs(c.cost_change))
        cost = about + sign + amount
        if c.cost_change and (before := c.before.cost_per_case):
            notes.append(
                Note(f"A case costs {about}{amount} {way} ({c.cost_change / before:+.0%}).")
            )
    notes += [Bullets(caption, names, folded=True) for caption, names in _left_out(c) if names]
    if c.regressed:
        notes.append(_see(c.after.folder, c.regressed[0].after.case.key))
    tiles = [
        Tile("Pass rate", f"{percent(c.before.pass_rate)} → {percent(c.after.pass_rate)}"),
        Tile("Regressed", f"{len(c.regressed):,}"),
        Tile("Improved", f"{len(c.improved):,}"),
        Tile("Cost a case", cost),
    ]
    paired = c.difference is not None
    return Document("Comparison", sections, notes, _conclusion(c), tiles if paired else [])


def _conclusion(c: "Comparison") -> Conclusion:
    """The verdict, with the measure that it rests on."""
    if c.reason:
        return Conclusion("Eval", c.verdict, c.reason)
    m = c.measures[0]
    where = f" in {m.variant}" if m.variant and len(c.after.variants) > 1 else ""
    bounds = " to ".join(f"{end * 100:+.1f}" for end in m.interval)
    reason = (
        f"{_points(m.difference)} points of {m.check or 'pass rate'}{where} "
        f"({c.level:.0%} interval {bounds}; {_p_value(m)}; "
        f"{words.plural(m.pairs, 'paired sample')})"
    )
    change = Interval(bounds, *((x + 1) / 2 for x in (m.difference, *m.interval)))
    return Conclusion("Eval", c.verdict, reason, change)


def _points(change: float) -> str:
    """Never +0.0 for what did change."""
    return f"{change * 100:+.1g}" if 0 < abs(change) < 0.0005 else f"{change * 100:+.1f}"


def _p_value(measure: "Measure") -> str:
    return "p < 0.001" if measure.p_value < 0.001 else f"p = {measure.p_value:.3f}"


def _side(name: str, side: "Side") -> list[Cell]:
    return [
        name,
        words.some(side.variants, 3),
        side.folder,
        percent(side.pass_rate),
        side.cases,
        side.na,
        words.brief_cost(replace(side.spend, cost_usd=side.cost_per_case)),
        "unknown" if side.mean_duration_ms is None else words.duration(side.mean_duration_ms),
    ]


def _measures(c: "Comparison") -> Table:
    """Those that moved. Where no verdict can be given, no measure shows one."""
    rows: list[list[Cell]] = [
        [
            Badge("undecided" if c.reason else m.verdict),
            m.variant or "all variants",
            m.check or "pass rate",
            *(f"{mean:.3g}" if m.check else percent(mean) for mean in (m.before, m.after)),
            _points(m.difference),
            m.fell,
            m.rose,
            _p_value(m),
        ]
        for m in c.measures
        if m.fell or m.rose
    ]
    columns = figures("Before", "After", "Points", "Fell", "Rose", "Test")
    return Table(["", "Eval", "Measure", *columns], rows, listed=LISTED)


def _flips(title: str, way: str, flips: "list[Flip]", c: "Comparison") -> Section:
    def row(flip: "Flip") -> list[Cell]:
        return [Badge(way), *_flip(flip), (flip.after if way == "worse" else flip.before).reason]

    rows = list(map(row, flips))
    table = Table(
        ["", "Sample", "Measure", *figures("Before", "After"), _REASON], rows, listed=LISTED
    )
    return Section(title, [table], partial(_both_sides, flips, c), 2 * len(flips))


def _flip(flip: "Flip") -> list[str]:
    """Its sample, its measure, and the trials that passed or else the mean, before and after."""
    named = [flip.sample + flip.after.case.variant.suffix, flip.check or "pass rate"]
    sides = flip.before, flip.after
    if all(side.value == side.passed / side.scored for side in sides):
        return named + [f"{side.passed}/{side.scored}" for side in sides]
    return named + [f"{side.value:.4g}" for side in sides]


def _both_sides(flips: "list[Flip]", c: "Comparison") -> Iterator[Embedded]:
    from retold.evals.reading.compare import places_of

    old, new = SavedEval(c.before.folder), SavedEval(c.after.folder)
    for flip in flips:
        sample, measure, before, after = _flip(flip)
        heading = Heading(sample, f"{measure}: {before} → {after}")
        for side, saved, trials in ("before", old, flip.before), ("after", new, flip.after):
            (result,) = saved.results([trials.case.number])
            shown = _embedded(saved, result)
            if flip.check:
                # It is summed up by the check that changed, in place of its verdict.
                score = result.scores[places_of(saved.checks(result.case))[flip.check]]
                shown = replace(shown, status=verdict([score]), gist=score.reason)
            id, name = f"{side}-{result.case.number}", f"{side.title()}: {shown.name}"
            yield replace(shown, id=id, name=name, heading=heading if saved is old else None)


def _left_out(c: "Comparison") -> Iterator[tuple[str, list[str]]]:
    """Each list of what could not be compared like for like, with its caption."""
    for name, side in ("before", c.before), ("after", c.after):
        yield f"Scored only {name}", side.unmatched
        yield f"Checked only {name}", side.unmatched_checks
        counted = (
            f"{check} ({words.plural(n, 'case')})" for check, n in side.applied_alone.items()
        )
        yield f"Applied only {name}", list(counted)
        yield f"Run only {name}", side.unmatched_variants
        if side.unmatched_trials:
            trials = words.plural(side.unmatched_trials, "trial")
            yield f"Tried only {name}", [f"{trials} of each sample"]
    yield "Left out, as the sample was edited", c.edited
    yield "Paired, though the check was edited", c.edited_checks
