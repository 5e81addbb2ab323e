"""What one model request used, in the same terms for every provider."""

import msgspec

from retold.model.value import Json, Value

_TERMS = ("tier", "speed", "region", "host", "audio", "image", "video")
_STANDARD = frozenset(
    {
        *("", "standard", "standard_only", "default", "auto", "on_demand", "unspecified"),
        *("global", "not_available"),
    }
)


class Modality(Value, frozen=True):
    """How many of a request's tokens were of one kind other than text."""

    input_tokens: int = 0
    """Cache reads are part of it."""
    output_tokens: int = 0
    cache_read_tokens: int = 0


class Usage(Value, frozen=True):
    """What one request used, and the terms that set its price."""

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
    tier: str | None = None
    """The service tier, such as `priority`, `flex` or `batch`, unless it was the standard one."""
    speed: str | None = None
    """Such as `fast`, unless it was the standard one."""
    region: str | None = None
    """Where the request was bound to run, if that can cost more than running anywhere."""
    host: str | None = None
    """Who served it: a server's name, as `api.groq.com`, or a provider's, as `aws`."""
    audio: Modality | None = None
    image: Modality | None = None
    video: Modality | None = None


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


def unless_standard(word: object) -> str | None:
    """A provider's word for a tier, a speed or a region, as `Usage` holds it."""
    if not isinstance(word, str) or word in _STANDARD or (word := word.lower()) in _STANDARD:
        return None
    return word


def terms_of(usage: Usage) -> Json:
    """What its price depends on beside its counts, for a format that has no fields for that."""
    given: Json = msgspec.to_builtins(usage)
    return {name: given[name] for name in _TERMS if name in given}


def with_terms(usage: Usage, terms: Json) -> Usage:
    known = {name: terms[name] for name in _TERMS if name in terms}
    try:
        return msgspec.convert(msgspec.to_builtins(usage) | known, Usage) if known else usage
    except msgspec.ValidationError:
        return usage
