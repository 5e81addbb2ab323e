"""The price of one request, from the user's own prices or else from genai-prices. Offline."""

import zlib
from collections.abc import Callable
from datetime import UTC, datetime

from retold.model.usage import Usage, unless_standard
from retold.pricing import published, user
from retold.pricing.rates import Period, Terms, cost_of, unlike_text

Pricer = Callable[[str | None, datetime | None, Usage, int], float | None]
"""`(model, time, usage, requests)` to US dollars, or to None where the price is unknown.

A cost that lacks only a surcharge is an `AtLeast`."""


def edition() -> str:
    """Changes whenever a price may have, for those who keep what they have priced."""
    return f"{published.edition()}-{zlib.crc32(user.content())}"


def pricer() -> Pricer:
    """A pricer for the user's price file as it is when a price is first needed."""
    content: bytes | None = None
    known: dict[object, tuple[list[Period], Terms]] = {}

    def price(
        model: str | None, time: datetime | None, usage: Usage, requests: int
    ) -> float | None:
        nonlocal content
        if usage.cost_usd is not None or not model:
            return usage.cost_usd
        key = (model, usage.host, usage.tier, usage.speed, usage.region)
        if (found := known.get(key)) is None:
            content = user.content() if content is None else content
            # A recording by hand may spell out the standard.
            terms = Terms(model, usage.host, *map(unless_standard, key[2:]))
            found = known[key] = user.periods(content, terms), terms
        (own, terms), time = found, time or datetime.now(UTC)
        cost = cost_of(own, time, usage, requests) if own else None
        return cost_of(published.periods(terms), time, usage, requests) if cost is None else cost

    return price


def unpriced_name(model: str | None, usage: Usage) -> str:
    """The model, with whatever else a price for this request would have to cover."""
    terms = [f"{name} {word}" for name in ("tier", "speed") if (word := getattr(usage, name))]
    named = ", ".join(terms + unlike_text(usage))
    return f"{model} ({named})" if model and named else model or "unknown"
