"""An eval's cases, each with its scores above its whole transcript, and secrets masked."""

from retold.evals.results import Result
from retold.evals.saved import SavedEval
from retold.model.secrets import Masker
from retold.render import words
from retold.render.html.markup import Html, el, fold_out, table
from retold.render.html.page import byline
from retold.render.html.rows import badge, rows
from retold.render.html.session import problems
from retold.render.html.values import fields
from retold.scoring.score import Score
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

    def draw(self, saved: SavedEval, result: Result, id: str, side: str = "") -> Html:
        case, shown = result.case, self.masker.value(result)
        sample = self.masker.value(saved.sample(case))
        session = fold(masked(saved.session(case).events, self.masker))
        stated = {"input": sample.prompt, "expected": sample.expected, "error": shown.error}
        scores = zip(self.masker.value(saved.checks(case)), shown.scores, strict=False)
        summary = (
            badge(shown.verdict),
            el("b", f"{side} {shown.case.key}".strip()),
            el("span.gist", words.one_line(shown.reason or sample.prompt, 200)),
        )
        body = (
            table(
                ["Check", "", "Value", "Reason"], [_score(*pair) for pair in scores], "table.scores"
            )
            if shown.scores
            else None,
            fields(
                {name: value for name, value in stated.items() if value is not None} | shown.metrics
            ),
            byline(_figures(shown)),
            problems(session.problems),
            el("div.transcript", (row.html() for row in rows(session, f"{id}/"))),
        )
        html = el(
            "div.entry", fold_out("line.case", summary, body), id=id, data_status=shown.verdict
        )
        self._count, self._bytes = self._count + 1, self._bytes + len(html)
        return html


def _score(check: str, score: Score) -> list[Html | str]:
    verdict = "na" if score.na else "passed" if score.passed else "failed"
    return [
        el("code", check),
        badge(verdict),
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
