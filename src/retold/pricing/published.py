"""A model's published rates, taken from genai-prices.

Importing that library takes longer than most commands do, and its arithmetic is slower than
reading a log. So it is asked once for each set of terms, and its answer is kept in the cache.
"""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from retold.home import cache_folder, write_private
from retold.pricing.rates import MODALITIES, ModalityRates, Period, Rates, Terms

_LAYOUT = 2
"""Raise it when the same data gives other periods."""
_EARLIEST = datetime(1971, 1, 1, tzinfo=UTC)
# The library knows these hosts by a path too, or by only one of their names.
_HOSTS = {
    r"api\.cloudflare\.com": "cloudflare",
    r".+\.(?:databricks\.com|azuredatabricks\.net)": "databricks",
    r".+\.api\.openai\.com": "openai",
    r"api\.together\.ai": "together",
}
_NO_REGIONAL_PRICES = r"gemini-[12]\.|claude-3|claude-(?:opus|sonnet)-4(?:-[01])?(?:$|@|-2025)"


@cache
def periods(terms: Terms) -> list[Period]:
    """Empty where there is no published price."""
    name = ",".join(quote(term or "", safe="") for term in terms)
    path = cache_folder() / f"prices-{edition()}" / f"{name}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=list[Period])
    found = _look_up(terms)
    with contextlib.suppress(OSError):
        write_private(path, msgspec.json.encode(found))
    return found


@cache
def edition() -> str:
    """Changes whenever the library's data does. Asking for its version costs 30 ms."""
    spec = find_spec("genai_prices")
    assert spec is not None and spec.origin is not None
    data = Path(spec.origin).with_name("data.py").stat()
    return f"{_LAYOUT}-{data.st_size}-{int(data.st_mtime)}"


def _look_up(terms: Terms) -> list[Period]:
    from genai_prices import Usage, calc_price

    for name, provider in _guesses(terms.model, terms.host):
        try:
            found = calc_price(Usage(), name, provider_id=provider)
        except LookupError:
            continue
        if not (context := _context(terms)):
            dated = _standard(found.model)
        elif any(model is found.model for model in found.provider.models):
            dated = _varied(found.model, context)
        else:
            # The host resells the model, and only its standard price is known to be the maker's.
            dated = []
        return [replace(period, premium=_premium(terms, found.provider.id)) for period in dated]
    return []


def _guesses(model: str, host: str | None) -> Iterator[tuple[str, str | None]]:
    """The names and providers to look a model up by, the surest first."""
    # Of a Vertex id, a Gemini path, or `vendor/name` as gateways write it.
    bare = model.rpartition("/")[2].partition("@")[0]
    if host and "." not in host:
        yield from [(model, host), (bare, host)]
    elif host and (provider := _provider_at(host)):
        # Another's price for the same model says nothing of this host's.
        yield from [(model, provider), (bare, provider)]
        return
    yield from [(model, None), (model, "litellm"), (model, "openrouter"), (model, "aws")]
    yield bare, None
    if bare.startswith("text-embedding-"):
        # The library does not tell their maker from their names.
        yield bare, "openai"


def _provider_at(host: str) -> str | None:
    from genai_prices.data import providers

    named = (id for pattern, id in _HOSTS.items() if re.fullmatch(pattern, host))
    listed = (each.id for each in providers if re.match(each.api_pattern, f"https://{host}/"))
    return next(named, None) or next(listed, None)


def _context(terms: Terms) -> dict[str, str]:
    tier = "processing" if terms.tier == "batch" else "service_tier"
    return {key: word for key, word in ((tier, terms.tier), ("speed", terms.speed)) if word}


def _premium(terms: Terms, provider: str) -> float | None:
    """The library has no regional prices but Bedrock's, where the model's id names the region."""
    if terms.region is None or re.search(_NO_REGIONAL_PRICES, terms.model):
        return 1.0
    # As Anthropic's page on data residency states it.
    return 1.1 if (provider, terms.region) == ("anthropic", "us") else None


def _standard(model: Any) -> list[Period]:
    if not isinstance(model.prices, list):
        return [Period(_sizes(model.prices))]
    # The library uses the first prices wherever no condition holds.
    return [Period(_sizes(model.prices[0].prices)), *map(_period, model.prices)]


def _period(dated: Any) -> Period:
    sizes, when = _sizes(dated.prices), dated.constraint
    if hasattr(when, "start_time"):
        return Period(sizes, hours=(when.start_time, when.end_time))
    return Period(sizes, _start(dated))


def _start(dated: Any) -> datetime:
    when = dated.constraint
    return datetime.combine(when.start_date, time(), UTC) if when else _EARLIEST


def _varied(model: Any, context: dict[str, str]) -> list[Period]:
    """The periods of a tier or a speed. Asked for one that it lacks, the library says standard."""
    variants = [v for v in model.price_variants or () if v.when.items() <= context.items()]
    dated = [*variants, *(model.prices if isinstance(model.prices, list) else ())]
    if any(hasattr(each.constraint, "start_time") for each in dated):
        return []
    starts = [[_start(variant) for variant in variants if key in variant.when] for key in context]
    if not all(starts):
        return []
    first = max(map(min, starts))

    def sizes(since: datetime) -> list[Rates]:
        # A tier's first date is the day that the library noted its rates. They are taken to have
        # held before, for as long as the standard ones did.
        if since < first and _sizes(model.get_prices(since)) != _sizes(model.get_prices(first)):
            return []
        return _sizes(model.get_prices(max(since, first), context))

    return [Period(sizes(since), since) for since in sorted({_EARLIEST, *map(_start, dated)})]


def _sizes(prices: Any) -> list[Rates]:
    given = {name: price for name, price in vars(prices).items() if price is not None}
    if given and not any(name.endswith(("_mtok", "requests_kcount")) for name in given):
        # It is billed by the hour, the page or the character, which no log counts.
        return []
    starts = {tier.start for price in given.values() for tier in getattr(price, "tiers", ())}
    return [_rates(given, above) for above in sorted(starts | {0}, reverse=True)]


def _rates(prices: dict[str, Any], above: int) -> Rates:
    def rate(*names: str) -> float | None:
        """The first of these that is priced: a unit with no price costs what its whole does."""
        price = next((prices[name] for name in names if name in prices), None)
        if price is not None and hasattr(price, "tiers"):
            price = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)][-1]
        return None if price is None else float(price)

    searches = rate("web_searches_kcount")
    return Rates(
        above,
        input=rate("input_mtok") or 0,
        output=rate("output_mtok") or 0,
        cache_read=rate("cache_read_mtok", "input_mtok") or 0,
        cache_write=rate("cache_write_mtok", "input_mtok") or 0,
        cache_write_1h=rate("cache_write_1h_mtok", "cache_write_mtok", "input_mtok") or 0,
        reasoning=rate("output_reasoning_mtok", "output_mtok") or 0,
        per_search=None if searches is None else searches / 1000,
        per_request=(rate("requests_kcount") or 0) / 1000,
        **{
            name: ModalityRates(
                rate(f"input_{name}_mtok"),
                rate(f"output_{name}_mtok"),
                rate(f"cache_{name}_read_mtok"),
            )
            for name in MODALITIES
        },
    )
