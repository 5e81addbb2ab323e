"""An eval's cases, each with its scores above its whole transcript, and secrets masked."""

from retold.errors import Unreadable
from retold.evals.reading.results import Case, Result
from retold.evals.reading.saved import SavedEval
from retold.model.secrets import Masker
from retold.reports import words
from retold.reports.html.markup import Child, Html, el, fold_out, table
from retold.reports.html.page import byline
from retold.reports.html.rows import badge, rows
from retold.reports.html.session import problems
from retold.reports.html.values import fields
from retold.scoring.score import Score, verdict
from retold.session.fold import fold
from retold.session.masking import masked

MAX_CASES = 2000
MAX_BYTES = 50 * 2**20
"""Of the cases in one page. Past either, a browser would struggle to open it."""


class Cases:
    """Draws cases for one page, and keeps count of the secrets and of the room that is left."""

    def __init__(self) -> None:
        self.masker = Masker()
        self._count = self._bytes = 0

    @property
    def full(self) -> bool:
        return self._count >= MAX_CASES or self._bytes >= MAX_BYTES

    @property
    def note(self) -> str:
        return f"{words.plural(self.masker.count, 'secret')} masked"

    def draw(
        self, saved: SavedEval, result: Result, id: str, side: str = "", by: Score | None = None
    ) -> Html:
        """`by` is the one score to sum it up with, in place of its verdict."""
        # First, since a reason may quote a secret without the name that gives it away.
        record = self._record(saved, result.case, id)
        shown = self.masker.value(result)
        status, gist = shown.verdict, shown.reason
        if by:
            status, gist = verdict([by]), shown.scores[result.scores.index(by)].reason
        summary = (
            badge(status),
            el("b", f"{side} {shown.case.key}".strip()),
            el("span.gist", words.one_line(gist, 200)),
        )
        scores = zip(self.masker.value(saved.checks(result.case)), shown.scores, strict=False)
        lines = [_score(check, score) for check, score in scores]
        body = (
            lines and table(["Check", "", "Value", "Reason"], lines, "table.scores"),
            fields({"error": shown.error}) if shown.error else None,
            fields(shown.metrics),
            byline(_figures(shown)),
            record,
        )
        details = fold_out("line.case", summary, body)
        html = el("div.entry", details, id=id, data_status=status)
        self._count, self._bytes = self._count + 1, self._bytes + len(html)
        return html

    def _record(self, saved: SavedEval, case: Case, id: str) -> Child:
        try:
            sample = self.masker.value(saved.sample(case))
            session = fold(masked(saved.session(case).events, self.masker))
        except Unreadable as error:
            return el("p.problems", self.masker.text(str(error)))
        expected = {} if sample.expected is None else {"expected": sample.expected}
        transcript = el("div.transcript", (row.html() for row in rows(session, f"{id}/")))
        return fields({"input": sample.prompt} | expected), problems(session.problems), transcript


def _score(check: str, score: Score) -> list[Html | str]:
    return [
        el("code", check),
        badge(verdict([score])),
        "" if score.na else f"{score.value:.3g}",
        score.reason,
    ]


def _figures(result: Result) -> list[str | None]:
    return [
        words.tokens(result.spend),
        words.cost(result.spend),
        f"judges: {words.cost(result.judge_spend)}" if result.judge_spend.reported else None,
        None if result.duration_ms is None else words.duration(result.duration_ms),
        words.plural(result.attempts, "attempt") if result.attempts > 1 else None,
    ]
