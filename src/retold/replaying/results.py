"""What came of a replay."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from retold.replaying.cursor import Divergence
from retold.replaying.plan import Scene
from retold.replaying.script import Turn
from retold.session.session import Session
from retold.session.spend import Spend, spend_of

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, slots=True)
class Trial:
    verdict: Verdict
    reason: str
    divergences: list[Divergence]
    """Those of arguments in order, and last the structural one that ended it, if any did."""
    matched: int
    """How many calls were the recorded ones."""
    session: Session
    """The replay itself, to show or score."""
    turns: list[Turn]
    """The recorded ones that it reached."""

    @property
    def recorded(self) -> Spend:
        """What the recording spent on those."""
        return spend_of(attempt for turn in self.turns for attempt in turn.attempts)

    @property
    def path(self) -> Path | None:
        return self.session.path

    @property
    def cost_change(self) -> float | None:
        """In USD. None unless both costs are wholly known."""
        now, was = self.session.spend(), self.recorded
        if now.cost_usd is None or was.cost_usd is None or now.unpriced or was.unpriced:
            return None
        return now.cost_usd - was.cost_usd


@dataclass(frozen=True, slots=True)
class Probe:
    """The trials at one steer or denial."""

    scene: Scene
    trials: list[Trial]

    @property
    def kind(self) -> str:
        return self.scene.kind

    @property
    def message(self) -> int:
        """The index in the history of the first turn that was generated anew."""
        return self.scene.turns[0].index

    @property
    def verdict(self) -> Verdict:
        return _worst(self.trials)


@dataclass(frozen=True, slots=True)
class Replay:
    trials: list[Trial]
    """Those of the probes too."""
    probes: list[Probe]
    caveats: list[str]
    """What makes the comparison approximate."""

    @property
    def verdict(self) -> Verdict:
        return _worst(self.trials)

    @property
    def divergence_rate(self) -> float | None:
        """The share that failed, of the trials that came to a verdict."""
        return _mean(t.verdict == "fail" for t in self.trials if t.verdict != "inconclusive")

    @property
    def spend(self) -> Spend:
        return sum((trial.session.spend() for trial in self.trials), Spend())

    @property
    def cost_change(self) -> float | None:
        """The mean for a trial, in USD."""
        changes = (trial.cost_change for trial in self.trials)
        return _mean(change for change in changes if change is not None)


def _mean(values: Iterable[float]) -> float | None:
    found = list(values)
    return fmean(found) if found else None


def _worst(trials: list[Trial]) -> Verdict:
    verdicts = {trial.verdict for trial in trials}
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"
