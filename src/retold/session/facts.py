"""What the fold leaves of a session and its runs. The views are functions of these alone."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Literal

from retold.model.config import Config
from retold.model.episode import Episode, EpisodeUsage
from retold.model.events import ErrorKind, Event, Gap, Meta, Problem, RunEnded, Stated
from retold.model.history import (
    BY_TEXT,
    PAUSES,
    REASONS,
    Call,
    Datum,
    Message,
    Request,
    Rewrite,
    cause_of,
    uses_tool_by_text,
)
from retold.model.tools import CLEAN, Taint
from retold.model.usage import Totals

RunStatus = Literal["pending", "completed", "failed", "stopped", "interrupted"]


@dataclass(slots=True)
class Convo:
    """The messages that the model would be sent now, and all that has been read to get there."""

    messages: list[Message] = field(default_factory=list)
    taint: Taint = CLEAN


@dataclass(slots=True)
class TaintTimeline:
    """The taint as it grew along the convo."""

    checkpoints: list[tuple[int, Taint]] = field(default_factory=list)
    """Each is a count of convo messages, and the taint once those had been written."""

    def covering(self, index: int) -> Taint | None:
        """The taint at the end of this message's run. None is unknown, and so not clean."""
        found = bisect_right(self.checkpoints, index, key=lambda checkpoint: checkpoint[0])
        return self.checkpoints[found][1] if index >= 0 and found < len(self.checkpoints) else None


@dataclass(slots=True, repr=False)
class StretchFacts:
    meta: Meta
    history: list[Message] = field(default_factory=list)
    attempts: list[Request] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    subagents: Sequence["SessionFacts"] = field(default_factory=list)
    totals: Totals | None = None
    stated: Stated | None = None
    gaps: list[Gap] = field(default_factory=list)
    """What may have happened in it unseen. Its subagents have their own."""

    @property
    def incomplete(self) -> bool:
        """Whether requests of its own may be missing."""
        return bool(self.gaps) and any("requests" in gap.hides for gap in self.gaps)

    def all_gaps(self) -> list[Gap]:
        """Its own and its subagents'. With none, whatever is not here did not happen."""
        return [*self.own_gaps(), *(gap for each in self.subagents for gap in each.all_gaps())]

    def own_gaps(self) -> list[Gap]:
        """`gaps`, and else any that shows only once all of it has been read."""
        if any(self.calls()) or any("calls" in gap.hides for gap in self.gaps):
            return self.gaps
        if isinstance(self, SessionFacts) and not (self.runs or self.history or self.meta.parent):
            return [*self.gaps, Gap("nothing was recorded")]
        by_text = any(uses_tool_by_text(message.role, message.content) for message in self.history)
        return [*self.gaps, BY_TEXT] if by_text else self.gaps

    def calls(self) -> Iterator[Call]:
        """Its own calls in order, those of withdrawn turns too, since they really ran."""
        for message in self.history:
            if message.calls and message.origin == "model" and message.standing != "inherited":
                yield from message.calls


@dataclass(slots=True, repr=False, kw_only=True)
class RunFacts(StretchFacts):
    id: str
    channel: str = "default"
    prompt: Message | None = None
    data: list[Datum] = field(default_factory=list)
    taint: Taint = CLEAN
    started_at: datetime | None = None
    last_active_at: datetime | None = None
    first_token_at: datetime | None = None
    declared: bool = False
    """Its start was recorded, so it goes on until its end is."""
    end: RunEnded | None = None
    over: bool = False
    """It has ended, or a later run has begun."""
    rolled_back: bool = False
    clock_stepped: bool = False
    """Its times run back to before its start, so they give no duration."""

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.status}, {len(self.history)} messages>"

    @property
    def status(self) -> RunStatus:
        if self.end and self.end.status:
            return self.end.status
        if self.declared and not self.over:
            return "pending"
        if self.rolled_back or self._failed_attempt():
            return "failed"
        if self.end:
            return "stopped" if self.end.stop_cause == "interrupted" else "completed"
        if self.waiting:
            # The person went on to another prompt, and this one never got its answer.
            return "stopped" if self.over else "pending"
        return "completed"

    @property
    def stop_cause(self) -> str | None:
        """Why it ended, where the source or the model's last response says."""
        if self.end and self.end.stop_cause not in (None, "completed"):
            return self.end.stop_cause
        last = self._last_attempt()
        cause = cause_of(last.stop) if last and self.status in ("completed", "failed") else None
        return cause or (self.end.stop_cause if self.end else None)

    @property
    def reason(self) -> str | None:
        """The refusal, safety block or limit that cut it short, in words."""
        return REASONS.get(self.stop_cause or "")

    @property
    def waiting(self) -> bool:
        """Whether the next word is the model's or a tool's."""
        for message in reversed(self.history):
            if message.counts and message.origin not in ("harness", "summary"):
                if message.role != "assistant" or (not self.over and _is_unfinished(message)):
                    return True
                return any(not (call.results or call.emit) for call in message.calls)
        return False

    @property
    def error(self) -> str | None:
        """Why it failed, or was stopped or interrupted."""
        status = self.status
        if status in ("pending", "completed"):
            return None
        if self.end and self.end.error is not None:
            return self.end.error
        if status != "failed":
            return f"the run was {status}" if self.end else "the next prompt came before its answer"
        if attempt := self._failed_attempt():
            return attempt.error
        return "the run was rolled back" if self.rolled_back else "the run failed"

    @property
    def error_kind(self) -> ErrorKind:
        if self.end and self.end.status:
            return self.end.error_kind
        attempt = self._failed_attempt()
        return (attempt and attempt.error_kind) or "subject"

    @property
    def duration_ms(self) -> int | None:
        return self.ms_until(self.last_active_at)

    def ms_until(self, time: datetime | None) -> int | None:
        if self.started_at is None or time is None or self.clock_stepped:
            return None
        return max(0, round((time - self.started_at).total_seconds() * 1000))

    def _last_attempt(self) -> Request | None:
        return next((attempt for attempt in reversed(self.attempts) if not attempt.aside), None)

    def _failed_attempt(self) -> Request | None:
        last = self._last_attempt()
        return last if last and last.error is not None else None


def _is_unfinished(answer: Message) -> bool:
    """Its provider has more to send, or nobody saw what it sent."""
    stop = answer.attempt and answer.attempt.stop
    return stop in PAUSES or (stop == "unknown" and not answer.content)


@dataclass(slots=True, repr=False)
class SessionFacts(StretchFacts):
    runs: Sequence[RunFacts] = field(default_factory=list)
    convo: Convo = field(default_factory=Convo)
    configs: list[Config] = field(default_factory=list)
    config_positions: list[int] = field(default_factory=list)
    """For each config, the index of the first convo message that it governs."""
    checkpoints: list[tuple[int, Taint]] = field(default_factory=list)
    outcomes: list[Episode] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those of its subagents too."""
    events: list[Event] = field(default_factory=list, compare=False)
    """All that was folded, the subagents' events too. Empty in a subagent."""
    path: Path | None = field(default=None, compare=False)
    format: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<Session {self.meta.id}: {len(self.runs)} runs, {len(self.history)} messages>"

    @property
    def first_run(self) -> int:
        """The number of its first run. An extract keeps the one that its run had."""
        return self.meta.extract or 1

    def config_covering(self, index: int) -> Config | None:
        """The last config at or before this convo message. Rewrites clamp the positions."""
        found = bisect_right(self.config_positions, index)
        return self.configs[found - 1] if found else None

    @property
    def taint_timeline(self) -> TaintTimeline:
        if self.meta.checkpointed:
            return TaintTimeline(self.checkpoints)
        # Each result carries its own taint, so even a run that never ended is covered.
        return TaintTimeline([*self.checkpoints, (len(self.convo.messages), self.convo.taint)])

    @property
    def episode(self) -> Episode | None:
        """The recorded outcomes folded into one; derived for a source that records none."""
        if self.outcomes or self.meta.checkpointed:
            return reduce(Episode.then, self.outcomes) if self.outcomes else None
        return _derived_episode(self)

    @property
    def duration_ms(self) -> int | None:
        """The time spent in runs, without the pauses between them."""
        if self.totals and self.totals.duration_ms is not None:
            return self.totals.duration_ms
        if any(run.clock_stepped for run in self.runs):
            return None
        known = [ms for run in self.runs if (ms := run.duration_ms) is not None]
        return sum(known) if known else None

    @property
    def title(self) -> str:
        """The recorded title, or else the first line of the first prompt."""
        prompts = (run.prompt.text.strip() for run in self.runs if run.prompt)
        return self.meta.title or next(filter(None, prompts), "").partition("\n")[0]


_STOP_CAUSES = {"completed": "completed", "stopped": "interrupted", "interrupted": "interrupted"}


def _derived_episode(session: SessionFacts) -> Episode | None:
    """For a source that records no outcomes, worked out from its history."""
    from retold.session.spend import charged, spend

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
        turns=sum(request.answered for request in charged(session.attempts)),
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
