"""What was spent. Every total says what it leaves out, so unknown is never shown as zero."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from retold.model.history import Request
from retold.model.usage import Usage
from retold.model.value import Value
from retold.pricing import pricer, unpriced_name
from retold.pricing.rates import AtLeast
from retold.session.session import Stretch

COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


class Spend(Value, frozen=True, omit_defaults=False):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    """Of the requests that could be priced. None if there are none."""
    reported: bool = False
    """Whether any usage was recorded. If not, the counts are unknown, not zero."""
    lower_bound: bool = False
    unpriced: tuple[str, ...] = ()
    """The models whose requests are missing from the cost, each with any tier or modality."""

    def __add__(self, other: "Spend") -> "Spend":
        costs = [cost for cost in (self.cost_usd, other.cost_usd) if cost is not None]
        return Spend(
            *(getattr(self, name) + getattr(other, name) for name in COUNTS),
            sum(costs) if costs else None,  # type: ignore[call-arg]
            self.reported or other.reported,
            self.lower_bound or other.lower_bound,
            tuple(sorted({*self.unpriced, *other.unpriced})),
        )


def billed(attempts: Iterable[Request]) -> Iterator[Request]:
    """Withdrawn and failed attempts cost money. Copies do not, nor does a refused request."""
    for attempt in attempts:
        began = attempt.usage or attempt.answered or attempt.stop
        if not attempt.inherited and (began or attempt.error is None):
            yield attempt


def added(usages: list[Usage]) -> Usage:
    """The counts of several requests together. It has no cost: each is priced alone."""
    return Usage(
        sum([usage.input_tokens for usage in usages]),
        sum([usage.output_tokens for usage in usages]),
        sum([usage.cache_read_tokens for usage in usages]),
        sum([usage.cache_write_tokens for usage in usages]),
        reasoning_tokens=sum([usage.reasoning_tokens for usage in usages]),
        lower_bound=any(usage.lower_bound for usage in usages),
    )


def spend_of(attempts: Iterable[Request]) -> Spend:
    price = pricer()
    usages, costs, unpriced, silent = [], [], set(), False
    for attempt in billed(attempts):
        if attempt.usage is None:
            silent = True
            continue
        usages.append(attempt.usage)
        cost = price(attempt.model, attempt.time, attempt.usage, attempt.requests)
        if cost is None:
            unpriced.add(unpriced_name(attempt.model, attempt.usage))
        else:
            costs.append(cost)
    if not usages:
        return Spend(lower_bound=silent)
    total = added(usages)
    return Spend(
        **{name: getattr(total, name) for name in COUNTS},
        cost_usd=sum(costs) if costs else None,
        reported=bool(total.input_tokens or total.output_tokens) or not total.lower_bound,
        lower_bound=silent or total.lower_bound or AtLeast in map(type, costs),
        unpriced=tuple(sorted(unpriced)),
    )


def spend(span: Stretch, subagents: Iterable[Spend] | None = None) -> Spend:
    """A span's own spend and its subagents', or else the totals that its source states."""
    parts = map(spend, span.subagents) if subagents is None else subagents
    total = sum(parts, spend_of(span.attempts))
    if span.incomplete:
        total = msgspec.structs.replace(total, lower_bound=True)
    if (totals := span.totals) is None:
        return total
    stated: dict[str, Any] = {
        name: count for name in COUNTS if (count := getattr(totals, name)) is not None
    }
    if totals.cost_usd is not None:
        stated |= {"cost_usd": totals.cost_usd, "unpriced": totals.unpriced}
    if totals.input_tokens or totals.output_tokens:
        stated |= {"reported": True, "lower_bound": totals.lower_bound or span.incomplete}
    elif totals.lower_bound:
        stated["lower_bound"] = True
    return msgspec.structs.replace(total, **stated)
