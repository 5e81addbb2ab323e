"""Dated rates, and the arithmetic that applies them."""

from datetime import UTC, datetime, time

from retold.model.usage import Usage
from retold.model.value import Value


class Rates(Value, frozen=True):
    """US dollars per million tokens, for prompts of more than `above` tokens."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    reasoning: float
    per_search: float = 0.0
    per_request: float = 0.0


class Period(Value, frozen=True):
    tiers: list[Rates]
    """From the largest prompts down."""
    since: datetime | None = None
    hours: tuple[time, time] | None = None
    """A daily window in UTC, which may cross midnight."""

    def covers(self, moment: datetime) -> bool:
        if self.hours is None:
            return self.since is None or moment >= self.since
        (start, end), now = self.hours, moment.astimezone(UTC).timetz()
        return start <= now < end if start <= end else not end <= now < start


def cost_of(periods: list[Period], moment: datetime, usage: Usage, requests: int) -> float | None:
    """The cost under the last period that covers `moment`.

    The tier follows the size of one request, so a sum of several goes by their mean.
    """
    for period in reversed(periods):
        if period.covers(moment):
            break
    else:
        return None
    for rates in period.tiers:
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
    return per_million / 1e6 + usage.web_searches * rates.per_search + requests * rates.per_request
