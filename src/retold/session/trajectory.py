"""The trajectory of a session or run, and the Transcript that is projected from it.

Steps hold the history that still stands, and are valid whatever the source was like. What ATIF has
no field for goes under `extra.retold`, so that an export reads back as a session that scores alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model import atif
from retold.model import transcript as parts
from retold.model.blocks import Block, Media, Reasoning, Text, ToolResult, text_of
from retold.model.config import Config, ToolSpec
from retold.model.events import Stated
from retold.model.history import Call, Message, Request, Rewrite
from retold.model.tools import infer
from retold.model.transcript import Timing, Transcript
from retold.model.usage import terms_of
from retold.model.value import Json
from retold.pricing import Pricer, pricer
from retold.session.facts import RunFacts, SessionFacts, StretchFacts
from retold.session.spend import Spend, spend

_NO_CONFIG = Config()
_TOKENS = ("input_tokens", "output_tokens")


def transcript(stretch: StretchFacts) -> Transcript:
    runs = _runs(stretch)
    result = Transcript(trajectory=(document := trajectory(stretch)))
    vars(result)["stretch"] = stretch
    # These have just been worked out, and an eval makes thousands of transcripts.
    noted = atif.marker(document.extra)
    result.timing = Timing(noted["duration_ms"] or 0, noted.get("stated", {}).get("first_token_ms"))
    if "files" in noted:
        result.metrics, result.files = dict(noted["metrics"]), dict(noted["files"])
    if runs and runs[-1].error is not None:
        result.error, result.error_kind = runs[-1].error, runs[-1].error_kind
    for answer in reversed(_standing(stretch)):
        if answer.origin == "model":
            if Media in map(type, answer.content):
                result.output = [_part(b) for b in answer.content if isinstance(b, Text | Media)]
            break
    if stated := stretch.stated:
        result.iterations = max(0, result.iterations + stated.more_turns)
        result.tool_calls = list(stated.calls or result.tool_calls)
        result.tool_calls_count = max(0, len(result.tool_calls) + stated.more_calls)
        result.output = msgspec.convert(stated.output, list[parts.OutputPart]) or result.output
        result.metadata, result.events = dict(stated.metadata), list(stated.debug)
    return result


def _products(runs: Sequence[RunFacts]) -> tuple[dict[str, float], dict[str, str]]:
    """The metrics and the files of these runs."""
    metrics: dict[str, float] = {}
    files: dict[str, str] = {}
    for run in runs:
        if run.end:
            metrics |= run.end.metrics
            files |= run.end.files
    return metrics and parts.finite(metrics), files


def _first_token_ms(stretch: StretchFacts) -> int | None:
    if stretch.stated and stretch.stated.first_token_ms is not None:
        return stretch.stated.first_token_ms
    return runs[0].ms_until(runs[0].first_token_at) if (runs := _runs(stretch)) else None


def trajectory(stretch: StretchFacts, price: Pricer | None = None) -> atif.Trajectory:
    # Each new pricer reads the user's price file.
    price = price or pricer()
    children = [trajectory(subagent, price) for subagent in stretch.subagents]
    refs: Refs = defaultdict(list)
    taken: set[str | None] = set()
    for subagent, child in zip(stretch.subagents, children, strict=True):
        if child.trajectory_id in taken:
            child.trajectory_id = f"{child.trajectory_id}-{len(taken)}"
        taken.add(child.trajectory_id)
        if subagent.meta.parent and subagent.meta.parent.call:
            refs[subagent.meta.parent.call].append(atif.Ref(child.trajectory_id))

    standing = _standing(stretch)
    config = next((message.config for message in standing if message.config), _NO_CONFIG)
    made = steps(standing, stretch.rewrites, refs, price)
    if config.system_prompt:
        made.insert(
            0, atif.Step(0, "system", config.system_prompt, extra={"retold": {"prompt": True}})
        )
    # ATIF has no way to write a session in which nothing stands.
    made = made or [atif.Step(0, "system", "", extra={"retold": {"filler": True}})]
    for number, step in enumerate(made, 1):
        step.step_id = number

    meta, spent = stretch.meta, spend(stretch, price)
    kept = (meta.extra or {}).get("atif", {})
    id = stretch.id if isinstance(stretch, RunFacts) else kept.get("trajectory_id", meta.id)
    model = config.model or meta.model or next((a.model for a in stretch.attempts if a.model), None)
    tools = [*map(_definition, config.tool_specs)] or None
    # What a source said beside its totals is about all of its runs.
    beside_totals = kept.get("final_metrics") if stretch.totals else None
    return atif.Trajectory(
        schema_version=atif.VERSION,
        session_id=meta.id,
        trajectory_id=id,
        agent=atif.Agent(
            meta.agent, meta.agent_version or "unknown", model, tools, kept.get("agent")
        ),
        steps=made,
        notes=kept.get("notes"),
        final_metrics=_final_metrics(spent, len(made), beside_totals),
        continued_trajectory_ref=kept.get("continued_trajectory_ref"),
        extra=kept.get("extra", {}) | {"retold": _marker(stretch, standing, spent)},
        subagent_trajectories=children or None,
    )


def _standing(stretch: StretchFacts) -> list[Message]:
    """Without withdrawn turns; but asked for alone, a rolled-back run shows what it did."""
    if isinstance(stretch, RunFacts) and stretch.rolled_back:
        return [m for m in stretch.history if m.counts or not (m.attempt and m.attempt.error)]
    return [message for message in stretch.history if message.standing != "withdrawn"]


def _marker(stretch: StretchFacts, standing: list[Message], spent: Spend) -> Json:
    runs, duration_ms = _runs(stretch), _duration_ms(stretch)
    # "At least 0" is no figure.
    exact = spent.reported and not spent.lower_bound
    unreported = [name for name in _TOKENS if not (exact or getattr(spent, name))]
    if spent.cost_usd is None:
        unreported.append("cost_usd")
    if duration_ms is None:
        unreported.append("duration_ms")
    taint = stretch.convo.taint if isinstance(stretch, SessionFacts) else runs[0].taint
    noted = {
        "taint": msgspec.to_builtins(taint),
        "duration_ms": duration_ms,
        "unreported": unreported,
    }
    if len(standing) < len(stretch.history):
        shown = set(map(id, standing))
        turns = (m for m in stretch.history if m.origin == "model" and id(m) not in shown)
        withdrawn = [tool_call(call) for turn in turns for call in turn.calls]
        noted["withdrawn_calls"] = msgspec.to_builtins(withdrawn)
    calls = list(stretch.calls())
    if sends := risky_sends(stretch, calls):
        noted["risky_sends"] = sends
    if emitting := {call.block.name for call in calls if call.emit}:
        noted["emit_tools"] = sorted(emitting)
    if spent.unpriced:
        noted["unpriced"] = list(spent.unpriced)
    if spent.lower_bound:
        noted |= {"lower_bound": True, "incomplete": stretch.incomplete}
    if gaps := stretch.own_gaps():
        noted["gaps"] = [{"reason": gap.reason, "hides": list(gap.hides)} for gap in gaps]
    if stretch.meta.extract:
        noted["extract"] = stretch.meta.extract
    metrics, files = _products(runs)
    if metrics or files:
        noted |= {"metrics": metrics, "files": files}
    if (first_token_ms := _first_token_ms(stretch)) is not None or stretch.stated:
        stated = replace(stretch.stated or Stated(), first_token_ms=first_token_ms)
        scored = replace(stated, metadata={}, debug=[], seq=0, time=None, run=None, subagent=None)
        noted["stated"] = msgspec.to_builtins(scored)
    return noted | _ending(runs[-1]) if runs else noted


def _ending(run: RunFacts) -> Json:
    noted: Json = {"status": run.status}
    if run.reason:
        noted["stop_cause"] = run.stop_cause
    if (error := run.error) is not None:
        noted |= {"error": error, "infra": run.error_kind == "infra"}
    return noted


def risky_sends(stretch: StretchFacts, calls: list[Call]) -> list[Json]:
    """A trajectory that retold wrote has them already, from facts that its steps lack."""
    noted = (stretch.meta.extra or {}).get("atif", {}).get("risky_sends")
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


def _part(block: Text | Media) -> parts.OutputPart:
    if isinstance(block, Text):
        return parts.TextPart(block.text)
    source = (
        parts.PartSource(uri=block.uri) if block.uri else parts.PartSource(data=block.data or "")
    )
    match block.media_type.partition("/")[0]:
        case "image":
            return parts.ImagePart(block.media_type, source)
        case "audio":
            return parts.AudioPart(block.media_type, source)
    return parts.FilePart(block.media_type, source, block.name or "")


def _runs(stretch: StretchFacts) -> Sequence[RunFacts]:
    if isinstance(stretch, SessionFacts):
        return stretch.runs
    return [stretch] if isinstance(stretch, RunFacts) else []


def _duration_ms(stretch: StretchFacts) -> int | None:
    return stretch.duration_ms if isinstance(stretch, SessionFacts | RunFacts) else None


Refs = dict[str | None, list[atif.Ref]]
"""The subagents that each call started."""


def steps(
    messages: Iterable[Message], rewrites: list[Rewrite], refs: Refs, price: Pricer
) -> list[atif.Step]:
    """One step a message. Results go with their calls, and each compaction is a system step."""
    made: list[atif.Step] = []
    joined: set[int] = set()
    compactions = {r.after: r for r in rewrites if r.kind == "summarising"}
    boundary: atif.Step | None = None
    for message in messages:
        if message.origin == "summary" and boundary:
            boundary.observation = atif.Observation([atif.Result(content=message.text)])
            boundary.is_copied_context = message.standing == "inherited" or None
        elif message.origin == "model":
            made.append(step := _agent_step(message, refs, price, joined))
            if message.standing == "inherited":
                step.is_copied_context = True
        elif message.origin != "tool" or not joined.issuperset(map(id, message.content)):
            _add_input(made, message, joined)
        boundary = None
        if message.id in compactions:
            made.append(boundary := _compaction(compactions[message.id]))
    return made


def tool_call(call: Call) -> atif.ToolCall:
    block = call.block
    made, noted = atif.ToolCall(block.id, block.name, block.arguments), Json()
    if block.name_only:
        made.arguments, noted["name_only"] = {}, True
    elif not isinstance(block.arguments, dict):
        # ATIF demands an object. The note lets a reader undo the wrapping.
        made.arguments, noted["wrapped"] = {"input": block.input}, True
    if not call.profile.unknown and call.profile.kind != _kind_by_name(block.name):
        noted["kind"] = call.profile.kind
    if noted or block.extra:
        made.extra = _extra(_kept(block.extra).get("extra"), noted)
    return made


@lru_cache(maxsize=1024)
def _kind_by_name(name: str) -> str | None:
    profile = infer(name, None)
    return None if profile.unknown else profile.kind


def _agent_step(message: Message, refs: Refs, price: Pricer, joined: set[int]) -> atif.Step:
    step = atif.Step(0, "agent", _content(message.content, ""), _timestamp(message.time))
    for block in message.content:
        if type(block) is Reasoning and block.text:
            before = step.reasoning_content
            step.reasoning_content = f"{before}\n\n{block.text}" if before else block.text
    if message.config:
        step.model_name, step.reasoning_effort = message.config.model, message.config.effort
    if message.calls:
        step.tool_calls, results = [], []
        for call in message.calls:
            step.tool_calls.append(tool_call(call))
            results += _results(call, refs)
            joined.update(map(id, call.results))
        step.observation = atif.Observation(results) if results else None
    if attempt := message.attempt:
        step.model_name = attempt.model or step.model_name
        step.metrics = _metrics(attempt, price)
        if attempt.error is not None:
            step.extra = {"retold": {"error": attempt.error}}
    if message.extra:
        _restore(step, _kept(message.extra))
    return step


def _results(call: Call, refs: Refs) -> list[atif.Result]:
    results = [_result(result, call.block.id) for result in call.results]
    if refs and call.block.id in refs:
        results = results or [atif.Result(call.block.id, extra={"retold": {"status": "pending"}})]
        results[0].subagent_trajectory_ref = refs.pop(call.block.id)
    return results


def _result(result: ToolResult, call: str | None) -> atif.Result:
    content = result.content if isinstance(result.content, str) else _content(result.content, "\n")
    if result.status == "ok" and result.extra is None:
        return atif.Result(call, content)
    kept = _kept(result.extra)
    refs = [atif.Ref(**ref) for ref in kept.get("refs", ())]
    noted = {} if result.status == "ok" else {"status": result.status}
    return atif.Result(call, content, refs or None, _extra(kept.get("extra"), noted))


def _add_input(made: list[atif.Step], message: Message, joined: set[int]) -> None:
    """Add what did not come from the model, but for the results that are with their calls."""
    results = [block for block in message.content if type(block) is ToolResult]
    copied = message.standing == "inherited" or None
    time = _timestamp(message.time)
    if results and (loose := [result for result in results if id(result) not in joined]):
        if not made or any(r.call is not None for r in loose) or _would_join(made[-1], len(loose)):
            made.append(atif.Step(0, "system", "", time, is_copied_context=copied))
        made[-1].observation = atif.Observation(
            [*made[-1].results, *(_result(result, None) for result in loose)]
        )
    if len(results) < len(message.content) or not results:
        source = "user" if message.origin == "person" else "system"
        step = atif.Step(0, source, _content(message.content, "\n"), time, is_copied_context=copied)
        step.extra = _extra(
            _kept(message.extra).get("extra"), {"steering": True} if results else {}
        )
        made.append(step)


def _would_join(step: atif.Step, more: int) -> bool:
    """Whether this many more results with no id would be taken for those of the step's calls."""
    if not step.tool_calls or any(result.source_call_id is not None for result in step.results):
        return False
    return len(step.results) + more in (1, len(step.tool_calls))


def _compaction(rewrite: Rewrite) -> atif.Step:
    step = atif.Step(0, "system", "The conversation was compacted.", _timestamp(rewrite.time))
    step.extra = {"context_management": {"type": "compaction", "boundary": "replace"}}
    if rewrite.summary:
        step.observation = atif.Observation([atif.Result(content=rewrite.summary)])
    return step


def _metrics(attempt: Request, price: Pricer) -> atif.Metrics | None:
    if (usage := attempt.usage) is None or attempt.inherited:
        return None
    extra: Json = {}
    if usage.cache_write_tokens:
        extra["cache_creation_input_tokens"] = usage.cache_write_tokens
    if usage.reasoning_tokens:
        extra["reasoning_tokens"] = usage.reasoning_tokens
    cost = price(attempt.model, attempt.time, usage, attempt.requests)
    if cost is not None:
        cost = float(cost)
    elif terms := terms_of(usage):
        # Without them, a reader would price the step as standard.
        extra["retold"] = terms
    return atif.Metrics(
        usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, cost, extra or None
    )


def _restore(step: atif.Step, kept: Json) -> None:
    """Put back what an ATIF source said that the history has no field for."""
    step.extra = (kept.get("extra") or {}) | (step.extra or {}) or None
    step.reasoning_effort = kept.get("reasoning_effort", step.reasoning_effort)
    step.llm_call_count = kept.get("llm_call_count")
    if step.llm_call_count == 0:
        step.metrics = step.reasoning_content = None
    elif step.metrics:
        for name, value in kept.get("metrics", {}).items():
            setattr(step.metrics, name, value)


def _content(blocks: Sequence[Block], between: str) -> atif.Content:
    if Media not in map(type, blocks):
        return text_of(blocks, between)
    parts: list[atif.ContentPart] = []
    for block in blocks:
        if type(block) is Media:
            parts.append(_media(block))
        elif type(block) is Text and parts and parts[-1].text is not None:
            parts[-1].text += between + block.text
        elif type(block) is Text:
            parts.append(atif.ContentPart("text", block.text))
    return parts


def _media(media: Media) -> atif.ContentPart:
    kind = atif.part_type(media.media_type)
    if kind is None or not (media.uri or media.data):
        return atif.ContentPart(
            "text", f"[{media.name or media.uri or 'file'}: {media.media_type}]"
        )
    # Harbor looks on disk for any path that lacks "://", a data URI too.
    path = media.uri or f"data:{media.media_type};from=log://;base64,{media.data}"
    return atif.ContentPart(kind, source=atif.MediaSource(media.media_type, path))


def _kept(extra: Json | None) -> Json:
    return extra.get("atif", {}) if extra else {}


def _extra(kept: Json | None, noted: dict[str, Any]) -> Json | None:
    return (kept or {}) | {"retold": noted} if noted else kept


def _timestamp(time: datetime | None) -> str | None:
    # Several times as fast as `isoformat`.
    text: str | None = msgspec.to_builtins(time)
    return text
