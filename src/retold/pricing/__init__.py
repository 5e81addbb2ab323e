"""The price of one request, from the user's own prices or else from genai-prices. Offline."""

import os
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from retold.home import data_folder
from retold.model.usage import Usage
from retold.pricing import published, user
from retold.pricing.rates import Period, cost_of

Pricer = Callable[[str | None, datetime | None, Usage, int], float | None]
"""`(model, time, usage, requests)` to US dollars, or to None where the price is unknown."""


def price_file() -> Path:
    named = os.environ.get("RETOLD_PRICES")
    return Path(named).expanduser() if named else data_folder() / "prices.toml"


def edition() -> str:
    """Changes whenever a price may have, for those who keep what they have priced."""
    path = price_file()
    own = path.read_bytes() if path.exists() or "RETOLD_PRICES" in os.environ else b""
    return f"{published.edition()}-{zlib.crc32(own)}"


def pricer() -> Pricer:
    """A pricer for the user's price file as it is now."""
    path = price_file()
    try:
        changed = path.stat().st_mtime_ns
    except FileNotFoundError:
        if "RETOLD_PRICES" in os.environ:
            raise
        return _pricer(None, 0)
    return _pricer(path, changed)


@cache
def _pricer(path: Path | None, changed: int) -> Pricer:
    own = user.read(path) if path else []

    @cache
    def periods(model: str) -> tuple[list[Period], Callable[[], list[Period]]]:
        return user.periods(own, model), cache(lambda: published.periods(model))

    def price(
        model: str | None, time: datetime | None, usage: Usage, requests: int
    ) -> float | None:
        if usage.cost_usd is not None or not model:
            return usage.cost_usd
        time = time or datetime.now(UTC)
        own, others = periods(model)
        cost = cost_of(own, time, usage, requests) if own else None
        return cost_of(others(), time, usage, requests) if cost is None else cost

    return price
