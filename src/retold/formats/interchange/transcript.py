"""A Transcript as events: one in a file, one that a subject returns, or one that is being scored.

What it says outranks what was recorded, and the recording fills in what it leaves empty. Nothing
that was recorded is removed, so a prohibition still sees every call.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.interchange.atif import events_of
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model import atif
from retold.model import events as e
from retold.model.blocks import Block, Text, ToolCall
from retold.model.transcript import Transcript
from retold.model.usage import Totals, Usage
from retold.session.fold import Fold, fold
from retold.session.session import Run, Session, Stretch
from retold.session.spend import COUNTS, Spend

Add = Callable[[e.Event], object]
"""Folds an event into the session at hand."""

_NO_REQUEST = {"atif": {"llm_call_count": 0}}


def claims(document: Any) -> bool:
    return isinstance(document, dict) and (
        isinstance(document.get("trajectory"), dict)
        or ("final_response" in document and document.keys() <= set(Transcript.__struct_fields__))
    )


def events(source: Source) -> Iterator[e.Event]:
    try:
        transcript = Transcript.from_json(source.document)
    except Unreadable as error:
        raise Unreadable(f"{source.name}: {error}") from None
    return iter(_folded(transcript, source.stem).events)


def session_of(transcript: Transcript) -> Stretch:
    """The session or run that a transcript was made from, or else the one that it tells of."""
    return vars(transcript).get("stretch") or _folded(transcript.project_trajectory(), "")


def _folded(transcript: Transcript, name: str) -> Session:
    folding = Fold()
    folding.feed(e.header(e.Meta(name, "unknown")))
    end = absorb(transcript, folding.session, folding.feed)
    if not transcript.pending:
        folding.feed(replace(end, status=end.status or "completed"))
    return folding.session


def absorb(
    given: Transcript,
    session: Session,
    add: Add,
    prompt: str | None = None,
    ended_at: datetime | None = None,
    one_turn: bool = False,
) -> e.RunEnded:
    """Add what a transcript tells to a session, and return the end that it gives the last run.

    It tells of the whole session, or with `one_turn` of the last run. `prompt` is said if neither
    has one. The end has a status only if the transcript has an error.
    """
    scope = session.runs[-1] if one_turn else session
    prefix = f"returned{len(session.events)}." if session.history or session.subagents else ""
    recorded, recorded_spend = scope.transcript(), scope.spend()
    answered = _has_answer(scope)
    trajectory = given.trajectory and _unrecorded(given.trajectory, scope, one_turn)
    told = fold(events_of(trajectory, session.meta.id) if trajectory else ())
    # The recording is the richer account, so it stands unless the calls tell another story.
    retells = trajectory is not None and (not answered or _calls(told) not in ([], _calls(scope)))
    if prompt is not None and not (_has_prompt(scope) or (retells and _has_prompt(told))):
        add(e.Said("prompt", [Text(prompt)]))
    for event in (
        _retold(told, session, scope, prefix) if retells else _missing(told, scope, prefix)
    ):
        add(replace(event, time=None) if one_turn and not event.subagent else event)

    whole = _filled(given, told.transcript(), recorded)
    for event in _outline(whole, scope, prefix):
        add(event)
    shown, earlier = scope.transcript(), session.stated or e.Stated()
    more_calls = whole.tool_calls_count - len(whole.tool_calls)
    if more_calls > 0 and not any("calls" in gap.hides for gap in told.gaps):
        add(e.Gap(f"{more_calls} of its calls are counted but not named", ("calls",)))
    # The prompt and the answer that were added are no steps of the subject's.
    more_steps = (told.stated or e.Stated()).more_steps if trajectory or answered else None
    if more_steps is not None:
        more_steps += (given if trajectory else recorded).step_count() - shown.step_count()
    stated = e.Stated(
        earlier.more_turns + (whole.iterations or int(one_turn)) - shown.iterations,
        earlier.more_calls + more_calls,
        None if one_turn or whole.tool_calls == shown.tool_calls else whole.tool_calls,
        0 if one_turn else more_steps,
        whole.timing.time_to_first_token_ms,
        [] if whole.output == shown.output else msgspec.to_builtins(whole.output),
        given.metadata,
        given.events,
    )
    add(stated)

    spent = _over(_spend_in(given), _over(told.spend(), recorded_spend))
    if not one_turn:
        took = _duration_ms(told, session, ended_at) if retells else None
        add(e.Totalled(_totals(spent, given.timing.duration_ms or took)))
    elif usage := _excess(spent, scope.spend()):
        # A total would have to cover the turns to come.
        add(e.Responded(f"{prefix}usage", usage=usage, aside=True))
    return _end(whole, told)


def _unrecorded(trajectory: atif.Trajectory, scope: Stretch, one_turn: bool) -> atif.Trajectory:
    """Without the prompt that is on record, or the earlier turns that it may repeat."""
    steps, totals = trajectory.steps, trajectory.final_metrics
    prompts = [at for at, step in enumerate(steps) if step.source == "user"]
    if not prompts or not _has_prompt(scope):
        return trajectory
    if not one_turn:
        return replace(trajectory, steps=steps[: prompts[0]] + steps[prompts[0] + 1 :])
    own = steps[prompts[-1] + 1 :]
    if len(prompts) > 1 and any(step.metrics for step in own):
        totals = None
    return replace(trajectory, steps=own, final_metrics=totals)


def _has_prompt(stretch: Stretch) -> bool:
    return any(message.origin == "person" for message in stretch.history)


def _has_answer(stretch: Stretch) -> bool:
    return any(message.origin == "model" for message in stretch.history)


def _calls(stretch: Stretch) -> list[tuple[str, Any]]:
    return [(call.block.name, call.block.input) for part in stretch.tree() for call in part.calls()]


def _missing(told: Session, scope: Stretch, prefix: str) -> Iterator[e.Event]:
    """What a trajectory adds to a recording of the same calls."""
    if told.events:
        # With no trajectory it is empty, and that is no gap in the recording.
        yield from told.all_gaps()
    for recorded, call in zip(list(scope.calls()), told.calls(), strict=False):
        for result in () if recorded.results else call.results:
            id = recorded.block.id
            yield e.Returned(prefix + id, replace(result, call=id))


def _retold(told: Session, session: Session, scope: Stretch, prefix: str) -> Iterator[e.Event]:
    """A trajectory's events in place of the recorded turns, under ids that are free."""
    is_new = not session.runs
    if recorded := [m.id for m in scope.history if m.origin in ("model", "tool")]:
        yield e.Rewritten("truncating", drop=recorded)
    elif scope is session:
        created_at = told.meta.created_at or session.meta.created_at
        yield e.header(replace(told.meta, title=session.meta.title, created_at=created_at))
    for event in told.events:
        match event:
            case e.Header(session=e.Meta(parent=e.Parent() as parent) as meta):
                is_ours = parent.session == told.meta.id
                parent = replace(
                    parent, session=session.meta.id if is_ours else prefix + parent.session
                )
                id, kept = prefix + meta.id, (meta.extra or {}).get("atif", {})
                extra = {"atif": kept | {"trajectory_id": id}}
                yield e.header(replace(meta, id=id, parent=parent, extra=extra), id)
            case _ if event.subagent:
                yield replace(event, subagent=prefix + event.subagent)
            case e.Said() | e.Responded() | e.Returned():
                yield replace(event, id=prefix + event.id)
            case e.Configured() | e.Tainted() | e.Gap() | e.Rewritten():
                yield event
            case e.RunStarted() if is_new:
                yield event


def _filled(given: Transcript, told: Transcript, recorded: Transcript) -> Transcript:
    """Each flat field as it was set by hand, or else as the steps or the recording give it."""
    projected = Transcript(trajectory=given.trajectory)

    def field(name: str) -> Any:
        if (own := getattr(given, name)) != getattr(projected, name):
            return own
        return getattr(told, name) or getattr(recorded, name)

    names = field("tool_calls")
    count = len(names) + told.tool_calls_count - len(told.tool_calls)
    first_token = given.timing.time_to_first_token_ms
    return Transcript(
        field("final_response"),
        field("iterations"),
        count if given.tool_calls_count == len(given.tool_calls) else given.tool_calls_count,
        timing=told.timing if first_token is None else given.timing,
        tool_calls=names,
        files=told.files | given.files,
        metrics=told.metrics | given.metrics,
        output=field("output"),
        error=given.error,
        error_kind=given.error_kind,
    )


def _outline(whole: Transcript, scope: Stretch, prefix: str) -> Iterator[e.Event]:
    """The calls that are known only by name, and the answer if the last message is not it."""
    known = Counter(name for name, _ in _calls(scope))
    calls: list[Block] = []
    for number, name in enumerate(whole.tool_calls, 1):
        known[name] -= 1
        if known[name] < 0:
            calls.append(ToolCall(f"{prefix}call-{number}", name, name_only=True))
    is_said = scope.transcript().final_response == whole.final_response
    last = scope.history[-1] if scope.history else None
    if calls and is_said and last and last.attempt and last.counts:
        yield e.Responded(last.id, calls)
        return
    if calls:
        yield e.Said(f"{prefix}calls", calls, "assistant", "model", extra=_NO_REQUEST)
    # Without even an empty answer, that of the turn before would be taken for this one's.
    is_silent = isinstance(scope, Run) and not (calls or _has_answer(scope))
    if is_silent or (whole.final_response and (calls or not is_said)):
        answer: list[Block] = [Text(whole.final_response)]
        yield e.Said(f"{prefix}answer", answer, "assistant", "model", extra=_NO_REQUEST)


def _spend_in(given: Transcript) -> Spend:
    """What its flat usage says, unless that was only projected. There, zero is no figure."""
    if (usage := given.usage) == Transcript(trajectory=given.trajectory).usage:
        return Spend()
    return Spend(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        cost_usd=usage.cost_usd or None,
        reported=bool(usage.total_tokens),
        lower_bound=bool(usage.input_tokens) != bool(usage.output_tokens),
    )


def _over(first: Spend, second: Spend) -> Spend:
    """The tokens and the cost, each from the first that has them."""
    tokens = first if first.reported else second
    if first.cost_usd is not None:
        tokens = tokens if tokens.reported else first
        return replace(tokens, cost_usd=first.cost_usd, unpriced=first.unpriced)
    more = tokens.input_tokens + tokens.output_tokens > second.input_tokens + second.output_tokens
    # The price of fewer tokens is not the price of these.
    unpriced = first.unpriced or (("unknown",) if more else second.unpriced)
    return replace(tokens, cost_usd=second.cost_usd, unpriced=unpriced)


def _duration_ms(told: Session, session: Session, ended_at: datetime | None) -> int | None:
    """The steps' own clocks say nothing of how long a subject took."""
    if ended_at and session.runs and (started_at := session.runs[0].started_at):
        return max(0, round((ended_at - started_at).total_seconds() * 1000))
    return told.duration_ms


def _totals(spent: Spend, duration_ms: int | None) -> Totals:
    counts = {name: getattr(spent, name) for name in COUNTS if spent.reported}
    return Totals(
        **counts,
        cost_usd=spent.cost_usd,
        duration_ms=duration_ms,
        lower_bound=spent.lower_bound,
        unpriced=spent.unpriced,
    )


def _excess(spent: Spend, counted: Spend) -> Usage | None:
    counts: dict[str, Any] = {
        name: max(0, getattr(spent, name) - getattr(counted, name)) for name in COUNTS
    }
    cost = max(0.0, (spent.cost_usd or 0.0) - (counted.cost_usd or 0.0)) or None
    if not (cost or any(counts.values())):
        return None
    return Usage(**counts, cost_usd=cost, lower_bound=spent.lower_bound or not spent.reported)


def _end(whole: Transcript, told: Session) -> e.RunEnded:
    noted = (told.runs[-1].end if told.runs else None) or e.RunEnded()
    end = e.RunEnded(stop_cause=noted.stop_cause, metrics=whole.metrics, files=whole.files)
    if whole.error is None:
        return end
    status = noted.status if noted.status in ("stopped", "interrupted") else "failed"
    return replace(end, status=status, error=whole.error, error_kind=whole.error_kind)


FORMAT = Format("transcript", events, claims_document=claims)
