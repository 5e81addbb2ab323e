"""The episode of a source that records no outcomes, worked out from its history."""

from dataclasses import replace

from retold.model.episode import Episode, EpisodeUsage
from retold.session.session import Session
from retold.session.spend import charged, spend

_STOP_CAUSES = {"completed": "completed", "stopped": "interrupted", "interrupted": "interrupted"}


def derived(session: Session) -> Episode | None:
    if not session.runs:
        return None
    calls = list(session.calls())
    statuses = [call.status for call in calls]
    own = spend(replace(session, subagents=[]))
    cached = own.cache_read_tokens + own.cache_write_tokens
    inherited = {message.id for message in session.history if message.standing == "inherited"}
    last = session.runs[-1]
    last_calls = list(last.calls())
    stop_cause = last.stop_cause or _STOP_CAUSES.get(last.status)
    return Episode(
        turns=sum(attempt.answered for attempt in charged(session.attempts)),
        usage=EpisodeUsage(
            max(0, own.input_tokens - cached),
            own.output_tokens,
            own.cache_write_tokens,
            own.cache_read_tokens,
        ),
        usage_complete=own.reported and not own.lower_bound,
        stop_cause=stop_cause,
        exhausted=stop_cause in ("max_turns", "output_token_budget", "cost_budget"),
        ended_on_failed_call=bool(last_calls) and last_calls[-1].status == "error",
        tool_calls=len(calls),
        tool_errors=statuses.count("error"),
        tool_denied=statuses.count("denied"),
        malformed_tool_args=sum((call.block.raw or "").startswith("{") for call in calls),
        blocked_sends=sum(
            call.status == "denied" and bool(call.profile.sends and call.taint.both)
            for call in calls
        ),
        compactions=sum(
            r.kind == "summarising" and r.after not in inherited for r in session.rewrites
        ),
        taint=session.convo.taint,
        cost_usd=None if own.unpriced else own.cost_usd,
    )
