"""A model's published rates, taken from genai-prices.

Importing that library takes longer than most commands do, and its arithmetic is slower than
reading a log. So it is asked once for each model, and the answer is kept in the cache folder.
"""

import contextlib
from datetime import UTC, datetime, time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from retold.home import cache_folder, write_private
from retold.pricing.rates import Period, Rates


@cache
def periods(model: str) -> list[Period]:
    """Empty for a model that has no published price."""
    path = cache_folder() / f"prices-{edition()}" / f"{quote(model, safe='')}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=list[Period])
    found = _look_up(model)
    with contextlib.suppress(OSError):
        write_private(path, msgspec.json.encode(found))
    return found


@cache
def edition() -> str:
    """Changes whenever the library's data does. Asking for its version costs 30 ms."""
    spec = find_spec("genai_prices")
    assert spec is not None and spec.origin is not None
    data = Path(spec.origin).with_name("data.py").stat()
    return f"{data.st_size}-{int(data.st_mtime)}"


def _look_up(model: str) -> list[Period]:
    from genai_prices import Usage, calc_price

    # A bare name; `vendor/name` as gateways write it; a Bedrock id; a Vertex id or Gemini path.
    guesses = [(model, None), (model, "litellm"), (model, "openrouter"), (model, "aws")]
    for name, provider in [*guesses, (model.rpartition("/")[2].partition("@")[0], None)]:
        try:
            prices = calc_price(Usage(), name, provider_id=provider).model.prices
        except LookupError:
            continue
        if not isinstance(prices, list):
            return [Period(_tiers(prices))]
        # The library uses the first prices wherever no condition holds.
        return [Period(_tiers(prices[0].prices)), *map(_period, prices)]
    return []


def _period(dated: Any) -> Period:
    tiers, when = _tiers(dated.prices), dated.constraint
    if when is None:
        return Period(tiers)
    if hasattr(when, "start_date"):
        return Period(tiers, since=datetime.combine(when.start_date, time(), UTC))
    return Period(tiers, hours=(when.start_time, when.end_time))


def _tiers(prices: Any) -> list[Rates]:
    starts = {tier.start for price in vars(prices).values() for tier in getattr(price, "tiers", ())}
    return [_rates(prices, above) for above in sorted(starts | {0}, reverse=True)]


def _rates(prices: Any, above: int) -> Rates:
    def rate(*names: str) -> float:
        """The first of these that is priced: a unit with no price costs what its whole does."""
        price: Any = next((p for name in names if (p := getattr(prices, name)) is not None), 0)
        if hasattr(price, "tiers"):
            price = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)][-1]
        return float(price)

    return Rates(
        above,
        input=rate("input_mtok"),
        output=rate("output_mtok"),
        cache_read=rate("cache_read_mtok", "input_mtok"),
        cache_write=rate("cache_write_mtok", "input_mtok"),
        cache_write_1h=rate("cache_write_1h_mtok", "cache_write_mtok", "input_mtok"),
        reasoning=rate("output_reasoning_mtok", "output_mtok"),
        per_search=rate("web_searches_kcount") / 1000,
        per_request=rate("requests_kcount") / 1000,
    )
