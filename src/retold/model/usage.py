"""What one model request used, in the same terms for every provider."""

from retold.model.value import Value


class Usage(Value, frozen=True):
    input_tokens: int = 0
    """The whole prompt: cache reads and cache writes are part of it."""
    output_tokens: int = 0
    """Reasoning is part of it."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    """The part of `cache_write_tokens` that lives an hour; the rest lives five minutes."""
    reasoning_tokens: int = 0
    web_searches: int = 0
    cost_usd: float | None = None
    """Only a cost that the source reported. Prices are applied when a total is asked for."""
    lower_bound: bool = False
    """The final counts were never written, so the true ones may be higher."""


class Totals(Value, frozen=True):
    """Totals that a source states for a whole session. Each one given replaces our own sum."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    duration_ms: int | None = None
    lower_bound: bool = False
    unpriced: tuple[str, ...] = ()
    """The models that `cost_usd` leaves out."""
