"""Dated rates, and the arithmetic that applies them."""

from datetime import UTC, datetime, time
from typing import Annotated, NamedTuple

import msgspec

from retold.model.usage import Usage
from retold.model.value import Value

MODALITIES = ("audio", "image", "video")

Dollars = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]


class AtLeast(float):
    """A cost that leaves out a surcharge whose rate is not known."""


class Terms(NamedTuple):
    """All that selects a request's rates, but for its date and size."""

    model: str
    host: str | None
    tier: str | None
    speed: str | None
    region: str | None


class ModalityRates(Value, frozen=True, forbid_unknown_fields=True):
    input: Dollars | None = None
    output: Dollars | None = None
    cache_read: Dollars | None = None


class Rates(Value, frozen=True):
    """US dollars per million tokens, for prompts of more than `above` tokens."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    reasoning: float
    per_search: float | None = None
    per_request: float = 0.0
    audio: ModalityRates = ModalityRates()
    image: ModalityRates = ModalityRates()
    video: ModalityRates = ModalityRates()


class Period(Value, frozen=True):
    sizes: list[Rates]
    """From the largest prompts down. Empty where no rate is known."""
    since: datetime | None = None
    hours: tuple[time, time] | None = None
    """A daily window in UTC, which may cross midnight."""
    premium: float | None = 1.0
    """What the request's region multiplies the price of tokens by, if that is known."""

    def covers(self, moment: datetime) -> bool:
        if self.hours is None:
            return self.since is None or moment >= self.since
        (start, end), now = self.hours, moment.astimezone(UTC).timetz()
        return start <= now < end if start <= end else not end <= now < start


def cost_of(periods: list[Period], moment: datetime, usage: Usage, requests: int) -> float | None:
    """The cost under the last period that covers `moment`.

    Rates follow the size of one request, so a sum of several goes by their mean.
    """
    for period in reversed(periods):
        if period.covers(moment):
            break
    else:
        return None
    if not period.sizes:
        return None
    for rates in period.sizes:
        if usage.input_tokens > rates.above * requests:
            break
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    per_million = (
        fresh * rates.input
        + usage.cache_read_tokens * rates.cache_read
        + (usage.cache_write_tokens - usage.cache_write_1h_tokens) * rates.cache_write
        + usage.cache_write_1h_tokens * rates.cache_write_1h
        + (usage.output_tokens - usage.reasoning_tokens) * rates.output
        + usage.reasoning_tokens * rates.reasoning
    )
    if usage.audio or usage.image or usage.video:
        if (more := _beyond_text(usage, rates)) is None:
            return None
        per_million += more
    cost = per_million / 1e6 * (period.premium or 1) + requests * rates.per_request
    if usage.web_searches:
        if rates.per_search is None:
            return AtLeast(cost)
        cost += usage.web_searches * rates.per_search
    return AtLeast(cost) if period.premium is None else cost


def unlike_text(usage: Usage) -> list[str]:
    """The modalities that need a rate of their own.

    Providers bill the pictures and video in a prompt as its text, unless they say otherwise.
    """
    return [
        name
        for name in MODALITIES
        if (used := getattr(usage, name))
        and (used.output_tokens or (name == "audio" and used.input_tokens))
    ]


def _beyond_text(usage: Usage, rates: Rates) -> float | None:
    """What the other modalities cost on top of as much text, per million."""
    total = 0.0
    for name in MODALITIES:
        if not (used := getattr(usage, name)):
            continue
        own: ModalityRates = getattr(rates, name)
        if own.input is not None:
            cached = own.input if own.cache_read is None else own.cache_read
            total += (used.input_tokens - used.cache_read_tokens) * (own.input - rates.input)
            total += used.cache_read_tokens * (cached - rates.cache_read)
        elif name == "audio" and used.input_tokens:
            return None
        if own.output is not None:
            total += used.output_tokens * (own.output - rates.output)
        elif used.output_tokens:
            return None
    return total
