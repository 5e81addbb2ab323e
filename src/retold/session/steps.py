"""A history as ATIF steps that are valid whatever the source was like."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from retold.model import atif
from retold.model.blocks import Block, Media, Reasoning, Text, ToolResult, text_of
from retold.model.history import Attempt, Call, Message, Rewrite
from retold.model.tools import infer
from retold.model.usage import terms_of
from retold.model.value import Json
from retold.pricing import Pricer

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
    if not isinstance(block.arguments, dict):
        # ATIF demands an object. The note lets a reader undo the wrapping.
        made.arguments, noted["wrapped"] = {"input": block.input}, True
    if call.profile.kind != _kind_by_name(block.name):
        noted["kind"] = call.profile.kind
    if noted or block.extra:
        made.extra = _extra(_kept(block.extra).get("extra"), noted)
    return made


@lru_cache(maxsize=1024)
def _kind_by_name(name: str) -> str:
    return infer(name, None).kind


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


def _metrics(attempt: Attempt, price: Pricer) -> atif.Metrics | None:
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
