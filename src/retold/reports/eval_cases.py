"""A saved eval's cases in the terminal: a list of them, or how one was graded."""

from retold.evals.reading.results import Result
from retold.evals.reading.saved import SavedEval
from retold.model.value import json_text
from retold.reports.eval_report import styled
from retold.reports.eval_words import VERDICTS
from retold.reports.table import Cell, print_table
from retold.reports.words import one_line
from retold.scoring.score import verdict


def print_cases(results: list[Result]) -> None:
    print_table(
        ["", "Case", "Reason"],
        [[styled(VERDICTS[r.verdict]), r.case.key, one_line(r.reason)] for r in results],
    )


def print_grade(saved: SavedEval, result: Result) -> None:
    expected = saved.sample(result.case).expected
    notes = [result.error, f"after {result.attempts} attempts" * (result.attempts > 1)]
    notes.append("" if expected is None else f"expected {one_line(json_text(expected), 200)}")
    rows: list[list[Cell]] = [
        [styled(VERDICTS[verdict([score])]), label, score.reason]
        for label, score in zip(saved.checks(result.case), result.scores, strict=False)
    ]
    rows.append([styled(VERDICTS[result.verdict]), result.case.key, "; ".join(filter(None, notes))])
    print()
    print_table(["", "Check", "Reason"], rows)
