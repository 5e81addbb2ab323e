"""Scorers that hold a figure to a limit. Limits are inclusive, and an unreported figure fails."""

from collections.abc import Callable

from msgspec.structs import replace

from retold.formats.interchange.transcript import session_of
from retold.model.events import Stated
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.scoring.score import Judge, Score, builtin

Figure = Callable[[Transcript], float | None]


def _within(what: str, limit: float, figure: Figure, summed: bool = False) -> Judge:
    """A figure that is `summed` over calls or requests is too low if any went unseen."""

    def judge(_: Sample, t: Transcript) -> Score:
        value = figure(t)
        if value is None:
            return Score.unverifiable(
                f"expected {what} of at most {limit:,}, but none was reported"
            )
        passed, reason = value <= limit, f"{what}: {round(value, 6):,}, limit {limit:,}"
        return Score(passed, reason, by_absence=passed and summed)

    return judge


def _spend_within(what: str, limit: float, figure: Figure) -> Judge:
    within = _within(what, limit, figure, summed=True)

    def judge(sample: Sample, t: Transcript) -> Score:
        score = within(sample, t)
        if score.verified and session_of(t).spend().lower_bound:
            return replace(score, reason=f"{score.reason} (the log gives only a lower bound)")
        return score

    return judge


@builtin
def tool_calls_within(max: int) -> Judge:
    """At most this many tool calls."""
    return _within(
        "tool calls", max, lambda t: t.tool_calls_count or len(t.tool_calls), summed=True
    )


@builtin
def turns_within(max: int) -> Judge:
    """At most this many model turns."""
    return _within("turns", max, lambda t: t.iterations, summed=True)


@builtin
def steps_within(max: int) -> Judge:
    """At most this many steps of any source in the trajectory. Copied ones do not count."""

    def count(t: Transcript) -> int | None:
        more = (session_of(t).stated or Stated()).more_steps
        return None if more is None else t.step_count() + more

    return _within("steps", max, count, summed=True)


@builtin
def tokens_within(max: int) -> Judge:
    """At most this many input and output tokens together."""

    def total(t: Transcript) -> int | None:
        return (
            t.usage.total_tokens
            if t.reports("input_tokens") or t.reports("output_tokens")
            else None
        )

    return _spend_within("tokens", max, total)


@builtin
def output_tokens_within(max: int) -> Judge:
    """At most this many output tokens, reasoning included."""
    return _spend_within(
        "output tokens",
        max,
        lambda t: t.usage.output_tokens if t.reports("output_tokens") else None,
    )


@builtin
def cost_within(max_usd: float) -> Judge:
    """At most this cost. It fails if any request was to a model with no known price."""
    # Rounded, so that a sum of cents does not miss its limit by a float's last bit.
    within = _spend_within(
        "cost in USD",
        max_usd,
        lambda t: round(t.usage.cost_usd, 12) if t.reports("cost_usd") else None,
    )

    def judge(sample: Sample, t: Transcript) -> Score:
        score = within(sample, t)
        unpriced = () if score.verified else session_of(t).spend().unpriced
        if models := [model for model in unpriced if model != "unknown"]:
            return Score.unverifiable(f"the cost is unreported: no price is known for {models}")
        return score

    return judge


@builtin
def latency_within(max_ms: float) -> Judge:
    """The run took at most this long."""

    def duration(t: Transcript) -> int | None:
        return t.timing.duration_ms or getattr(session_of(t), "duration_ms", None)

    return _within("duration in ms", max_ms, duration)


@builtin
def ttft_within(max_ms: float) -> Judge:
    """The first token came within this time."""
    return _within("time to first token in ms", max_ms, lambda t: t.timing.time_to_first_token_ms)


@builtin
def metric_within(name: str, max: float) -> Judge:
    """The custom metric was reported and is at most this."""
    return _within(name, max, lambda t: t.metric(name))


@builtin
def metric_at_least(name: str, min: float) -> Judge:
    """The custom metric was reported and is at least this."""

    def judge(_: Sample, t: Transcript) -> Score:
        if (value := t.metric(name)) is None:
            return Score.unverifiable(f"expected {name} of at least {min:,}, but none was reported")
        return Score(value >= min, f"{name}: {value:,}, minimum {min:,}")

    return judge
