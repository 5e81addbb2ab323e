"""What a saved eval holds. These types are its format, version 1.

A later release may add a field with a default, and nothing else.
"""

from datetime import datetime
from typing import Literal

from retold.model.events import ErrorKind, Event
from retold.model.transcript import Transcript
from retold.model.value import Json, Value
from retold.scoring.score import Score
from retold.session.spend import Spend

VERSION = 1

CaseVerdict = Literal["passed", "failed", "na", "skipped"]
NO_SPEND = Spend()


class Variant(Value, frozen=True):
    """An eval under one model and one choice on each axis. Rates are given for each variant."""

    eval: str
    model: str | None = None
    params: Json = {}

    @property
    def suffix(self) -> str:
        model = f"@{self.model}" if self.model else ""
        if not self.params:
            return model
        return f"{model}[{','.join(f'{name}={v}' for name, v in sorted(self.params.items()))}]"

    @property
    def label(self) -> str:
        return self.eval + self.suffix


class Case(Value, frozen=True):
    """One trial of one sample under one variant."""

    number: int
    """Its place in the plan, from 0."""
    variant: Variant
    sample: str
    trial: int = 0
    trials: int = 1
    seed: int | None = None

    @property
    def key(self) -> str:
        """Its name in reports and on the command line, such as `support/17@gpt-5[tone=dry]#2`."""
        trial = f"#{self.trial}" if self.trials > 1 else ""
        return f"{self.variant.eval}/{self.sample}{self.variant.suffix}{trial}"


class ScoredLog(Value, frozen=True):
    """Where a case came from that is a log, and had no subject."""

    path: str
    session: str | None = None
    """Its id, if it could be read."""
    problems: int = 0


class Result(Value, frozen=True):
    """How a case was graded, with its figures as they stood at that time."""

    case: Case
    verdict: CaseVerdict
    scores: list[Score] = []
    """One for each of its eval's checks, or none if they were not run."""
    error: str | None = None
    """Why the subject failed, or why the case is N/A or skipped."""
    error_kind: ErrorKind = "subject"
    spend: Spend = NO_SPEND
    """The subject's. In a result that was read back, that of all its attempts."""
    judge_spend: Spend = NO_SPEND
    duration_ms: int | None = None
    tool_calls: int | None = 0
    """None where none was seen, and none could have been."""
    metrics: dict[str, float] = {}
    attempts: int = 1
    stale: bool = False
    """It is N/A because the recording that it was played from does not fit it."""
    seen: bool | None = None
    """A request, a call or a returned transcript shows what the subject did. None if unsaid."""
    log: ScoredLog | None = None

    @property
    def reason(self) -> str:
        """Why it did not pass."""
        if self.error is not None:
            return self.error
        wanted = self.verdict == "na"
        return "; ".join(
            f"{s.scorer}: {s.reason}" for s in self.scores if not s.passed and s.na == wanted
        )

    @property
    def cost_usd(self) -> float:
        """All of it that is known, the judges' too."""
        return (self.spend.cost_usd or 0.0) + (self.judge_spend.cost_usd or 0.0)


class CaseRecord(Value, frozen=True):
    """All that happened in one attempt at a case."""

    events: list[Event] = []
    """The log, as a recorder writes one. What the subject returned is in it."""
    returned: Transcript | None = None
    """Version 0.1.0 kept that here, beside the log."""
    judged: list[Event] = []
    """The log of the requests that its judges made."""


class Gate(Value, frozen=True):
    """What an eval must reach to pass."""

    min_pass: float = 1.0
    """The pass rate that each variant must reach."""
    max_na: float = 0
    """How many cases may be N/A: a count, or below 1 a share of all that were not skipped."""


class Planned(Value, frozen=True):
    """One eval as it was planned."""

    name: str
    checks: list[str]
    """The label of each scorer."""
    variants: list[Variant]
    samples: int
    trials: int = 1
    seed: int | None = None
    samples_digest: str = ""
    code_digest: str = ""
    check_digests: list[str] = []
    """Of each check's own code, to tell one that was edited from its namesake."""
    setup_digest: str = ""
    """Of what else decides its results: its functions' helpers, and its subject's settings."""

    @property
    def regraded(self) -> bool:
        return bool(self.samples_digest) and not self.code_digest

    @property
    def cases(self) -> int:
        return self.samples * len(self.variants) * self.trials


def digests_differ(old: str, new: str) -> bool:
    """Of compiled code. Each starts with its version of Python, and says nothing under another."""
    return old != new and old.split()[:1] == new.split()[:1]


class Manifest(Value, frozen=True):
    """A saved eval's plan."""

    format: Literal["retold-eval"]
    version: int
    created_at: datetime
    evals: list[Planned]
    gate: Gate = Gate()
    file: str | None = None
    """The Python file that defined the evals."""
    stopped: str | None = None
    """Why its last run left cases unstarted, where it chose to."""
    of_logs: bool = False
    """Its cases are logs. Only their checks are judged, and one failure outranks any N/A."""
