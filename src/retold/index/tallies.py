"""Requests, priced and added up by model and quarter of an hour.

Every time zone's days begin on a quarter, so the same tallies serve wherever they are read.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from retold.index.requests import Billed
from retold.model.value import Value
from retold.pricing import pricer, unpriced_name
from retold.pricing.rates import AtLeast
from retold.session.spend import COUNTS, Spend, added

QUARTER = 900


class Tally(Value, frozen=True, array_like=True):
    start: int
    model: str | None
    requests: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost_usd: float | None
    unpriced: tuple[str, ...]
    reported: bool
    without_usage: int
    unfinished: int
    surcharged: bool
    """The cost leaves out a surcharge."""


class Figures(Value, frozen=True, kw_only=True, omit_defaults=False):
    """What was spent, with the meanings that `Spend` gives these names."""

    requests: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    tool_calls: int
    cost_usd: float | None
    reported: bool
    lower_bound: bool
    unpriced: tuple[str, ...]

    @property
    def spend(self) -> Spend:
        return Spend(**{name: getattr(self, name) for name in Spend.__struct_fields__})


def time_of(request: Billed, undated: float) -> float:
    return request.time.timestamp() if request.time else undated


def tallies_of(requests: Iterable[Billed], undated: float) -> list[Tally]:
    groups: defaultdict[tuple[float, str | None], list[Billed]] = defaultdict(list)
    for request in requests:
        groups[time_of(request, undated) // QUARTER, request.model].append(request)
    price, tallies = pricer(), []
    for (quarter, model), group in groups.items():
        usages = [request.usage for request in group if request.usage]
        prices = [
            (price(model, r.time, r.usage, r.requests) if r.billed else r.usage.cost_usd, r.usage)
            for r in group
            if r.usage and (r.billed or r.usage.cost_usd is not None)
        ]
        costs = [cost for cost, _ in prices if cost is not None]
        unpriced = {unpriced_name(model, usage) for cost, usage in prices if cost is None}
        unpriced.update(*[request.unpriced for request in group])
        total = added(usages)
        tallies.append(
            Tally(
                int(quarter) * QUARTER,
                model,
                sum([request.requests for request in group]),
                sum([request.calls for request in group]),
                **{name: getattr(total, name) for name in COUNTS},
                cost_usd=sum(costs) if costs else None,
                unpriced=tuple(sorted(unpriced)),
                reported=bool(total.input_tokens or total.output_tokens)
                or any(request.usage and request.requests for request in group),
                without_usage=sum([r.billed for r in group if not r.usage]),
                unfinished=sum([usage.lower_bound for usage in usages]),
                surcharged=AtLeast in map(type, costs),
            )
        )
    return tallies


def figures_of(tallies: list[Tally], incomplete: bool) -> dict[str, Any]:
    """The fields of `Figures`."""
    costs = [tally.cost_usd for tally in tallies if tally.cost_usd is not None]
    return {
        "requests": sum([tally.requests for tally in tallies]),
        "input_tokens": sum([tally.input_tokens for tally in tallies]),
        "cache_read_tokens": sum([tally.cache_read_tokens for tally in tallies]),
        "cache_write_tokens": sum([tally.cache_write_tokens for tally in tallies]),
        "output_tokens": sum([tally.output_tokens for tally in tallies]),
        "reasoning_tokens": sum([tally.reasoning_tokens for tally in tallies]),
        "tool_calls": sum([tally.tool_calls for tally in tallies]),
        "cost_usd": round(sum(costs), 10) if costs else None,
        "reported": any(tally.reported for tally in tallies),
        "lower_bound": incomplete
        or any(t.without_usage or t.unfinished or t.surcharged for t in tallies),
        "unpriced": tuple(sorted({name for tally in tallies for name in tally.unpriced})),
    }
