"""How a session's runs went, in counters. The names and meanings are those of mecha's outcomes."""

from typing import Annotated, Any

import msgspec

from retold.model.tools import CLEAN, Taint
from retold.model.value import Json, Value

Count = Annotated[int, msgspec.Meta(ge=0)]


class EpisodeUsage(Value, frozen=True):
    """Unlike everywhere else, `input_tokens` here leaves out both cache counts."""

    input_tokens: Count
    output_tokens: Count
    cache_creation_input_tokens: Count
    cache_read_input_tokens: Count


class Episode(Value, frozen=True, omit_defaults=False):
    """How a stretch of work went, in counts."""

    turns: Count = 0
    usage: EpisodeUsage = EpisodeUsage(0, 0, 0, 0)
    usage_complete: bool = False
    stop_cause: str | None = None
    exhausted: bool = False
    ended_on_failed_call: bool = False
    tool_calls: Count = 0
    tool_errors: Count = 0
    tool_denied: Count = 0
    tool_staged: Count = 0
    malformed_tool_args: Count = 0
    blocked_sends: Count = 0
    compactions: Count = 0
    taint: Taint = CLEAN
    cost_usd: float | None = None
    context_overflows: Count | None = None
    boredom_notices: Count | None = None
    step_escalations_attempted: Count | None = None
    step_escalations_revised: Count | None = None
    checks_declared: Count | None = None
    checks_passed: Count | None = None
    homeostat: Json | None = None

    def then(self, later: "Episode") -> "Episode":
        """This episode followed by another. A counter that neither has stays absent."""
        folded: dict[str, Any] = {
            "usage": EpisodeUsage(
                *map(_sum, *map(msgspec.structs.astuple, (self.usage, later.usage)))
            ),
            "usage_complete": self.usage_complete and later.usage_complete,
            "stop_cause": later.stop_cause,
            "exhausted": later.exhausted,
            "ended_on_failed_call": later.ended_on_failed_call,
            "taint": self.taint.merge(later.taint),
            "homeostat": _conditions(self.homeostat, later.homeostat),
        }
        for name in self.__struct_fields__:
            if name not in folded:
                folded[name] = _sum(getattr(self, name), getattr(later, name))
        return Episode(**folded)


def _sum(a: Any, b: Any) -> Any:
    if isinstance(a, dict) and isinstance(b, dict):
        return {key: _sum(a.get(key), b.get(key)) for key in a | b}
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a + b
    return b if a is None else a


def _conditions(first: Json | None, later: Json | None) -> Json | None:
    """The machine as the first run found it, but with the backlog that all runs added."""
    if first is None or later is None:
        return later if first is None else first
    backlog = _sum(first.get("backlog_delta"), later.get("backlog_delta"))
    return first if backlog is None else first | {"backlog_delta": backlog}
