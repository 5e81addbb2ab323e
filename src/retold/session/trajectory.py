"""The trajectory of a session or run, and the Transcript that is projected from it.

Steps hold the history that still stands. What a scorer needs beyond that goes under
`extra.retold`, so that a saved transcript scores as the session does.
"""

from collections import defaultdict

import msgspec

from retold.model import atif, parts
from retold.model.blocks import Media, Text
from retold.model.config import Config, ToolSpec
from retold.model.history import Call, Message
from retold.model.transcript import Timing, Transcript
from retold.model.value import Json
from retold.pricing import pricer
from retold.session.session import Run, Session, Span
from retold.session.spend import Spend, spend
from retold.session.steps import Refs, steps, tool_call

_NO_CONFIG = Config()
_TOKENS = ("input_tokens", "output_tokens")


def transcript(span: Span) -> Transcript:
    runs = _runs(span)
    result = Transcript(trajectory=(document := trajectory(span)))
    first_token = runs[0].ms_until(runs[0].first_token_at) if runs else None
    result.timing = Timing(atif.marker(document.extra)["duration_ms"] or 0, first_token)
    for run in runs:
        if run.end:
            result.files |= run.end.files
            for name, value in run.end.metrics.items():
                result.record_metric(name, value)
    if runs and runs[-1].error is not None:
        result.error, result.error_kind = runs[-1].error, runs[-1].error_kind
    for answer in reversed(_standing(span)):
        if answer.origin == "model":
            if Media in map(type, answer.content):
                result.output = [_part(b) for b in answer.content if isinstance(b, Text | Media)]
            break
    return result


def trajectory(span: Span) -> atif.Trajectory:
    return _trajectory(span)[0]


def _trajectory(span: Span) -> tuple[atif.Trajectory, Spend]:
    children = [_trajectory(subagent) for subagent in span.subagents]
    spent = spend(span, [child_spent for _, child_spent in children])
    refs: Refs = defaultdict(list)
    taken: set[str | None] = set()
    for subagent, (child, _) in zip(span.subagents, children, strict=True):
        if child.trajectory_id in taken:
            child.trajectory_id = f"{child.trajectory_id}-{len(taken)}"
        taken.add(child.trajectory_id)
        if subagent.meta.parent and subagent.meta.parent.call:
            refs[subagent.meta.parent.call].append(atif.Ref(child.trajectory_id))

    standing = _standing(span)
    config = next((message.config for message in standing if message.config), _NO_CONFIG)
    made = steps(standing, span.rewrites, refs, pricer())
    if config.system_prompt:
        made.insert(
            0, atif.Step(0, "system", config.system_prompt, extra={"retold": {"prompt": True}})
        )
    # ATIF has no way to write a session in which nothing stands.
    made = made or [atif.Step(0, "system", "", extra={"retold": {"filler": True}})]
    for number, step in enumerate(made, 1):
        step.step_id = number

    meta = span.meta
    kept = (meta.extra or {}).get("atif", {})
    model = config.model or meta.model or next((a.model for a in span.attempts if a.model), None)
    tools = [*map(_definition, config.tool_specs)] or None
    # What a source said beside its totals is about all of its runs.
    beside_totals = kept.get("final_metrics") if span.totals else None
    document = atif.Trajectory(
        schema_version=atif.VERSION,
        session_id=meta.id,
        trajectory_id=span.id if isinstance(span, Run) else kept.get("trajectory_id", meta.id),
        agent=atif.Agent(
            meta.agent, meta.agent_version or "unknown", model, tools, kept.get("agent")
        ),
        steps=made,
        notes=kept.get("notes"),
        final_metrics=_final_metrics(spent, len(made), beside_totals),
        continued_trajectory_ref=kept.get("continued_trajectory_ref"),
        extra=kept.get("extra", {}) | {"retold": _marker(span, standing, spent)},
        subagent_trajectories=[child for child, _ in children] or None,
    )
    return document, spent


def _standing(span: Span) -> list[Message]:
    """Without withdrawn turns; but asked for alone, a rolled-back run shows what it did."""
    if isinstance(span, Run) and span.rolled_back:
        return [m for m in span.history if m.counts or not (m.attempt and m.attempt.error)]
    return [message for message in span.history if message.standing != "withdrawn"]


def _marker(span: Span, standing: list[Message], spent: Spend) -> Json:
    runs, duration_ms = _runs(span), _duration_ms(span)
    # "At least 0" is no figure.
    exact = spent.reported and not spent.lower_bound
    unreported = [name for name in _TOKENS if not (exact or getattr(spent, name))]
    unreported += ["cost_usd"] * (spent.cost_usd is None) + ["duration_ms"] * (duration_ms is None)
    taint = span.convo.taint if isinstance(span, Session) else runs[0].taint
    noted = {
        "taint": msgspec.to_builtins(taint),
        "duration_ms": duration_ms,
        "unreported": unreported,
    }
    if len(standing) < len(span.history):
        shown = set(map(id, standing))
        turns = (m for m in span.history if m.origin == "model" and id(m) not in shown)
        withdrawn = [tool_call(call) for turn in turns for call in turn.calls]
        noted["withdrawn_calls"] = msgspec.to_builtins(withdrawn)
    calls = list(span.calls())
    if sends := _risky_sends(span, calls):
        noted["risky_sends"] = sends
    if emitting := {call.block.name for call in calls if call.emit}:
        noted["emit_tools"] = sorted(emitting)
    if spent.unpriced:
        noted["unpriced"] = list(spent.unpriced)
    if spent.lower_bound:
        noted |= {"lower_bound": True, "incomplete": span.incomplete}
    if span.gaps:
        noted["gaps"] = [{"reason": gap.reason, "hides": list(gap.hides)} for gap in span.gaps]
    if span.meta.extract:
        noted["extract"] = span.meta.extract
    return noted | _ending(runs[-1]) if runs else noted


def _ending(run: Run) -> Json:
    noted: Json = {"status": run.status}
    if run.reason:
        noted["stop_cause"] = run.stop_cause
    if (error := run.error) is not None:
        noted |= {"error": error, "infra": run.error_kind == "infra"}
    return noted


def _risky_sends(span: Span, calls: list[Call]) -> list[Json]:
    """A trajectory that retold wrote has them already, from facts that its steps lack."""
    noted = (span.meta.extra or {}).get("atif", {}).get("risky_sends")
    if noted is None:
        return [_send(call) for call in calls if _is_risky(call)]
    ids = {call.block.id for call in calls}
    return [send for send in noted if send["call"] in ids]


def _is_risky(call: Call) -> bool:
    """Whether it may have sent data out after both kinds of content were read."""
    return (
        call.profile.sends is not False and call.taint.both is not False and call.status != "denied"
    )


def _send(call: Call) -> Json:
    taint = call.taint
    return {
        "call": call.block.id,
        "name": call.block.name,
        "certain": bool(call.profile.sends and taint.both),
        "private_cause": taint.private_cause,
        "untrusted_cause": taint.untrusted_cause,
    }


def _final_metrics(spent: Spend, step_count: int, kept: Json | None) -> atif.FinalMetrics:
    totals = atif.FinalMetrics(total_cost_usd=spent.cost_usd, total_steps=step_count)
    if spent.reported:
        totals.total_prompt_tokens = spent.input_tokens
        totals.total_completion_tokens = spent.output_tokens
    if spent.reported or spent.cache_read_tokens:
        totals.total_cached_tokens = spent.cache_read_tokens
    extra = dict(kept or ())
    if spent.cache_write_tokens:
        extra["cache_creation_input_tokens"] = spent.cache_write_tokens
    if spent.reasoning_tokens:
        extra["reasoning_tokens"] = spent.reasoning_tokens
    totals.extra = extra or None
    return totals


def _definition(spec: ToolSpec) -> Json:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _part(block: Text | Media) -> parts.Part:
    if isinstance(block, Text):
        return parts.TextPart(block.text)
    source = parts.Source(uri=block.uri) if block.uri else parts.Source(data=block.data or "")
    match block.media_type.partition("/")[0]:
        case "image":
            return parts.ImagePart(block.media_type, source)
        case "audio":
            return parts.AudioPart(block.media_type, source)
    return parts.FilePart(block.media_type, source, block.name or "")


def _runs(span: Span) -> list[Run]:
    return span.runs if isinstance(span, Session) else [span] if isinstance(span, Run) else []


def _duration_ms(span: Span) -> int | None:
    return span.duration_ms if isinstance(span, Session | Run) else None
