"""The limit on what a run may cost. A cost that is unknown cannot be held to one."""

from collections import Counter

from retold.evals.results import Result

_ERRORS_EXCUSED = 4
"""A subject may fail before its first request, but one that always fails may be spending."""


class Budget:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._spent = 0.0
        self._unknown: str | None = None
        self._priced: set[str] = set()
        self._silent: dict[str, str] = {}
        """For each variant with no priced case so far, one that showed nothing at all."""
        self._errors = Counter[str]()

    @property
    def stop(self) -> str | None:
        """Why no other case may start, if none may."""
        if self._spent >= self.limit:
            return f"stopped at --max-cost {self.limit:g}"
        unknown = self._unknown or next(iter(self._silent.values()), None)
        return unknown and f"stopped, as --max-cost cannot be held to: {unknown}"

    def add(self, result: Result) -> None:
        self._spent += result.cost_usd
        variant, judges = result.case.variant.label, result.judge_spend
        silent = f"{result.case.key} reported no usage"
        if unpriced := (*result.spend.unpriced, *judges.unpriced):
            self._unknown = f"no price is known for {', '.join(dict.fromkeys(unpriced))}"
        elif judges.lower_bound and judges.cost_usd is None:
            self._unknown = f"the judge of {silent}"
        elif result.spend.cost_usd is not None:
            self._priced.add(variant)
            self._silent.pop(variant, None)
        elif result.error is not None:
            self._errors[variant] += result.error_kind == "subject"
            if self._errors[variant] > _ERRORS_EXCUSED and variant not in self._priced:
                self._silent.setdefault(variant, silent)
        elif result.spend.lower_bound:
            self._unknown = silent
        elif variant not in self._priced:
            # Beside cases that show their requests, one that shows none made none.
            self._silent.setdefault(variant, silent)
