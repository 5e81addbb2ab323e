"""What an exchange says of its bill beside its counts: who served it, where, and at what cost."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from retold.model.usage import Usage
from retold.model.value import Json
from retold.providers.wire import object_at

_REGIONAL = re.compile(
    r"(\w+)\.api\.openai\.com|([\w-]+)-aiplatform\.googleapis\.com"
    r"|aiplatform\.(\w+)\.rep\.googleapis\.com"
)
_TICKS_A_DOLLAR = 1e10


def host_at(url: str) -> str | None:
    """The server's name. An address, or a name without a domain, says nothing of who runs it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    if parts.hostname == "router.huggingface.co":
        # It passes a request on to the provider that its path names, at that one's price.
        return f"{parts.hostname}/{parts.path[1:].partition('/')[0]}"
    return parts.hostname if re.search(r"\.[a-z]+$", parts.hostname or "") else None


def region_of(host: str | None) -> str | None:
    found = _REGIONAL.fullmatch(host or "")
    return found[found.lastindex or 0] if found else None


def as_charged(usage: Usage, counts: Json) -> Usage:
    """With the cost that the provider's usage object states, if it states all of it."""
    cost = _dollars(counts.get("cost"), counts.get("cost_usd"), counts.get("estimated_cost"))
    if cost is None and (ticks := _dollars(counts.get("cost_in_usd_ticks"))) is not None:
        cost = ticks / _TICKS_A_DOLLAR
    upstream = _dollars(object_at(counts, "cost_details").get("upstream_inference_cost"))
    # With the user's own key, a router's cost is only its fee. Without, it may repeat its cost.
    if counts.get("is_byok", (upstream or 0) > (cost or 0)):
        if not upstream:
            return replace(usage, lower_bound=usage.lower_bound or bool(cost))
        cost = (cost or 0) + upstream
    return usage if cost is None else replace(usage, cost_usd=cost)


def _dollars(*stated: Any) -> float | None:
    """The first of these that is an amount: a number, one as text, or an object with a total."""
    for amount in stated:
        if isinstance(amount, dict) and str(amount.get("currency") or "usd").lower() == "usd":
            totals = ("total_cost", "total_cost_usd", "total", "usd")
            amount = next((amount[key] for key in totals if key in amount), None)
        if type(amount) in (int, float, str):
            with suppress(ValueError, OverflowError):
                if 0 <= float(amount) < 1e18:
                    return float(amount)
    return None
