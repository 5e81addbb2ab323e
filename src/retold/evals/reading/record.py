"""A case's record: all that happened in one attempt, and the transcript that is scored.

The transcript is derived from the record alone, by the same code when a case is run and when it
is regraded, so the two cannot disagree.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import asdict, replace

from retold.evals.reading.results import NO_SPEND, Case
from retold.formats.interchange.transcript import events_of_transcript
from retold.model import atif
from retold.model import events as e
from retold.model.blocks import Text, ToolCall
from retold.model.sample import Sample
from retold.model.transcript import FlatUsage, Timing, Transcript
from retold.model.value import Value
from retold.session.fold import fold
from retold.session.session import Session
from retold.session.spend import Spend
from retold.session.trajectory import transcript as session_transcript

_UNSET = asdict(Transcript())
_PROJECTED = ("final_response", "tool_calls", "tool_calls_count", "iterations", "usage")


class CaseRecord(Value, frozen=True):
    events: list[e.Event] = []
    """The log, as a recorder writes one."""
    returned: Transcript | None = None
    """What the subject returned, if that was a transcript or a trajectory."""
    judged: list[e.Event] = []
    """The log of the requests that its judges made."""


def encoded(
    events: list[bytes], returned: bytes | None = None, judged: Sequence[e.Event] = ()
) -> bytes:
    """A record's JSON, from the lines of its log and its transcript as they were encoded."""
    parts = [b'{"events":[', b"".join(events).replace(b"\n", b",")[:-1], b"]"]
    if returned:
        parts += b',"returned":', returned
    if judged:
        parts += b',"judged":', msgspec.json.encode(judged)
    return b"".join([*parts, b"}"])


def without_projection(transcript: Transcript) -> dict[str, object]:
    """The fields to save. Those that its trajectory gives come back when it is read."""
    projected = Transcript(trajectory=transcript.trajectory)
    return {
        name: value
        for name, value in asdict(transcript).items()
        if value != _UNSET[name] and not (name in _PROJECTED and value == getattr(projected, name))
    }


def transcript_of(record: CaseRecord, session: Session | None = None) -> Transcript:
    """What the subject returned, with what it left unset filled in from the log.

    `session` is the fold of the record's events, for a caller that has it already.
    """
    returned = record.returned
    if returned is None:
        return session_transcript(session or fold(record.events))
    recorded = _ending(record.events)
    if _has_turns(record.events) or has_gap(record.events):
        recorded = session_transcript(session or fold(record.events))
    changes = {
        name: value
        for name in Transcript.__struct_fields__
        if (value := getattr(returned, name)) != _UNSET[name]
    }
    changes["metrics"] = recorded.metrics | returned.metrics
    changes["files"] = recorded.files | returned.files
    changes["timing"] = Timing(
        returned.timing.duration_ms or recorded.timing.duration_ms,
        returned.timing.time_to_first_token_ms or recorded.timing.time_to_first_token_ms,
    )
    if returned.error is not None:
        changes["error_kind"] = returned.error_kind
    if returned.tool_calls and not recorded.tool_calls and not returned.trajectory:
        # A trajectory without them would hide these calls from the prohibitions.
        changes["trajectory"] = None
    elif returned.trajectory and recorded.trajectory:
        changes["trajectory"] = _with_every_call(returned.trajectory, recorded.trajectory)
    return replace(recorded, **changes)


def _with_every_call(returned: atif.Trajectory, recorded: atif.Trajectory) -> atif.Trajectory:
    """Prohibitions must see a recorded call that the returned trajectory leaves out."""

    def calls(trajectory: atif.Trajectory) -> set[bytes]:
        made = (c for part in trajectory.tree() for s in part.steps for c in s.tool_calls or ())
        return {msgspec.json.encode([c.function_name, c.arguments], order="sorted") for c in made}

    if calls(recorded) <= calls(returned):
        return returned
    beside = [*(returned.subagent_trajectories or ()), replace(recorded, trajectory_id="recorded")]
    return replace(returned, subagent_trajectories=beside)


def _has_turns(events: list[e.Event]) -> bool:
    return any(type(event) is e.Responded for event in events)


def has_gap(events: list[e.Event]) -> bool:
    return any(
        type(event) is e.Gap or (type(event) is e.Problem and event.lost) for event in events
    )


def saw_work(record: CaseRecord) -> bool:
    """Whether there is more to go on than an answer, which is recorded as text alone."""
    return record.returned is not None or any(
        not event.aside
        and (_is_request(event) or any(type(block) is ToolCall for block in event.content))
        for event in record.events
        if type(event) is e.Responded
    )


def _is_request(event: e.Responded) -> bool:
    return bool(event.usage or event.response_id or event.stop or event.provider)


def _ending(events: list[e.Event]) -> Transcript:
    """What a log with no turns has to tell: how long it took, and how it ended."""
    end = next((event for event in reversed(events) if type(event) is e.RunEnded), None)
    if end is None:
        return Transcript()
    start = events[0].time
    # Never 0, which here would mean that nobody measured it.
    ms = max(1, round((end.time - start).total_seconds() * 1000)) if start and end.time else 0
    return Transcript(
        timing=Timing(ms),
        files=end.files,
        metrics=end.metrics,
        error=end.error,
        error_kind=end.error_kind,
    )


def session_of(record: CaseRecord, case: Case, sample: Sample) -> Session:
    """The case as a session, to show or export."""
    returned, events = record.returned, record.events
    if returned is None:
        return fold(events or [e.header(e.Meta(case.key))])
    if returned.trajectory:
        return fold(_retold(transcript_of(record), case, sample))
    if not _has_turns(events):
        gaps = [event for event in events if type(event) is e.Gap]
        return fold(
            [*_retold(replace(transcript_of(record), trajectory=None), case, sample), *gaps]
        )
    session = fold(events)
    if returned.final_response in ("", session_transcript(session).final_response):
        return session
    # The subject made its answer out of what the model said, and the answer is what was graded.
    answer = e.Said("returned", [Text(returned.final_response)], "assistant", "model")
    return fold([*events[:-1], answer, events[-1]])


def _retold(transcript: Transcript, case: Case, sample: Sample) -> Iterator[e.Event]:
    steps = transcript.trajectory.steps if transcript.trajectory else ()
    events = events_of_transcript(transcript, case.key)
    opening = next(events)
    assert type(opening) is e.Header
    yield e.header(replace(opening.session, title=case.key))
    if not any(step.source == "user" for step in steps):
        yield e.Said("prompt", [Text(sample.prompt)])
    yield from events


def spend_in(record: CaseRecord, transcript: Transcript) -> Spend:
    usage, trajectory = transcript.usage, transcript.trajectory
    if usage == FlatUsage() and not transcript.reports("input_tokens"):
        answers = (event for event in record.events if type(event) is e.Responded)
        # A request that was answered cost something, though nobody said how much.
        unreported = any(answer.stop or answer.response_id for answer in answers)
        return Spend(lower_bound=True) if unreported else NO_SPEND
    noted = atif.marker(trajectory.extra) if trajectory else {}
    priced = bool(usage.cost_usd) or transcript.reports("cost_usd")
    totals = trajectory.final_metrics if trajectory else None
    return Spend(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        atif.count_in(totals.extra if totals else None, "cache_creation_input_tokens") or 0,
        usage.reasoning_tokens,
        cost_usd=usage.cost_usd if priced else None,
        reported=transcript.reports("input_tokens") or transcript.reports("output_tokens"),
        lower_bound=bool(noted.get("lower_bound")),
        unpriced=() if transcript.reports("cost_usd") else (*noted.get("unpriced", ["unknown"]),),
    )
