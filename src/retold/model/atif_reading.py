"""Lenient reading of ATIF: take whatever can be taken, and name each rule that is broken.

A document has no faults exactly when Harbor's own model accepts it.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec

from retold.errors import Unreadable
from retold.model import atif
from retold.model.value import json_text, moment

_KNOWN_VERSIONS = {f"ATIF-v1.{minor}" for minor in range(9)}
_AGENT_ONLY = ("model_name", "reasoning_effort", "reasoning_content", "tool_calls", "metrics")

_LOSES_CALLS = re.compile(
    r"\b(?:steps|tool_calls|subagent_trajectories)(?: has entries|: )"
    r"|tool_calls\[\d+\]\.(?:function_name|arguments)(?: is missing|: )"
    r"|(?:^|steps\[\d+\]\.)(?i:\w*(?:calls?|actions?|tool_?uses?|subagents?)) is not an ATIF field"
)
_CHILDREN: dict[str, type[atif.Node]] = {
    "agent": atif.Agent,
    "final_metrics": atif.FinalMetrics,
    "observation": atif.Observation,
    "metrics": atif.Metrics,
}
_LISTS: dict[str, type[atif.Node]] = {
    "steps": atif.Step,
    "subagent_trajectories": atif.Trajectory,
    "tool_calls": atif.ToolCall,
    "results": atif.Result,
    "subagent_trajectory_ref": atif.Ref,
    "message": atif.ContentPart,
    "content": atif.ContentPart,
}
# What stands in for a required field that is missing. For any other, that is "".
_FILLERS: dict[str, Any] = {
    "schema_version": atif.VERSION,
    "agent": atif.Agent("unknown", "unknown"),
    "step_id": 0,
    "steps": [],
    "results": [],
    "arguments": {},
}


def read(document: Any) -> tuple[atif.Trajectory, list[str]]:
    """A trajectory and its faults. Refuses only what is not ATIF version 1 at all."""
    trajectory, faults = parse(document)
    version = trajectory.schema_version
    if not f"{version.removeprefix('ATIF-').removeprefix('v')}.".startswith("1."):
        raise Unreadable(f"schema_version is {version!r}, and retold reads only ATIF-v1.x")
    return trajectory, [*faults, *_broken_rules(trajectory, "")]


def parse(document: Any) -> tuple[atif.Trajectory, list[str]]:
    """A trajectory of any version, and what had to be repaired to give it its types."""
    if not isinstance(document, dict) or not isinstance(document.get("steps"), list):
        raise Unreadable("not an ATIF trajectory: expected an object with a list of `steps`")
    faults: list[str] = []
    trajectory: atif.Trajectory = _repair(document, atif.Trajectory, "", faults)
    # Noted in the trajectory, since a transcript keeps no faults.
    if lost := [{"reason": fault} for fault in faults if _LOSES_CALLS.search(fault)]:
        noted = atif.marker(trajectory.extra)
        known = noted["gaps"] if isinstance(noted.get("gaps"), list) else []
        trajectory.extra = (trajectory.extra or {}) | {"retold": noted | {"gaps": known + lost}}
    return trajectory, faults


@cache
def _fields(node: type[atif.Node]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(node)}


def _repair(given: dict[str, Any], node: type[atif.Node], path: str, faults: list[str]) -> Any:
    try:
        return msgspec.convert(given, node, strict=False)
    except msgspec.ValidationError:
        pass
    fields, values = _fields(node), {}
    faults += [f"{path}{key} is not an ATIF field; left out" for key in given if key not in fields]
    for name, field in fields.items():
        if name in given:
            values[name] = _repair_field(given[name], field, f"{path}{name}", faults)
        elif field.required and name != "schema_version":
            faults.append(f"{path}{name} is missing")
        if field.required and values.get(name) is None:
            values[name] = _FILLERS.get(name, "")
    return node(**values)


def _repair_field(
    value: Any, field: msgspec.structs.FieldInfo, path: str, faults: list[str]
) -> Any:
    is_media = field.name == "source" and field.type is not str
    child = atif.MediaSource if is_media else _CHILDREN.get(field.name)
    if child and isinstance(value, dict):
        return _repair(value, child, f"{path}.", faults)
    is_text = field.name in ("message", "content")
    if (item := _LISTS.get(field.name)) and isinstance(value, list):
        objects = {index: entry for index, entry in enumerate(value) if isinstance(entry, dict)}
        if not is_text or sum("type" in entry for entry in objects.values()) == len(value):
            if len(objects) < len(value):
                faults.append(f"{path} has entries that are not objects; left out")
            return [_repair(entry, item, f"{path}[{n}].", faults) for n, entry in objects.items()]
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        keep = value is not None and (is_text or field.type in (str, str | None))
        faults.append(f"{path}: {error}; {'kept as JSON text' if keep else 'left out'}")
        return json_text(value) if keep else None


def _broken_rules(trajectory: atif.Trajectory, path: str) -> Iterator[str]:
    if trajectory.schema_version not in _KNOWN_VERSIONS:
        yield f"{path}schema_version {trajectory.schema_version!r} is not ATIF-v1.0 to ATIF-v1.8"
    if not trajectory.steps:
        yield f"{path}steps is empty"
    if any(step.step_id != number for number, step in enumerate(trajectory.steps, 1)):
        yield f"{path}steps: the ids do not run 1, 2, 3..."
    if trajectory.final_metrics and (trajectory.final_metrics.total_steps or 0) < 0:
        yield f"{path}final_metrics.total_steps is negative"
    for index, step in enumerate(trajectory.steps):
        for fault in _broken_in_step(step):
            yield f"{path}steps[{index}]: {fault}"
    seen: set[str | None] = {None}
    for index, child in enumerate(trajectory.subagent_trajectories or ()):
        here = f"{path}subagent_trajectories[{index}]."
        if child.trajectory_id in seen:
            yield f"{here}trajectory_id is missing or used twice"
        seen.add(child.trajectory_id)
        yield from _broken_rules(child, here)


def _broken_in_step(step: atif.Step) -> Iterator[str]:
    if step.source not in ("system", "user", "agent"):
        yield f"source {step.source!r} is not system, user or agent"
    if step.timestamp is not None and moment(step.timestamp) is None:
        yield f"timestamp {step.timestamp!r} is not ISO 8601"
    if step.source != "agent":
        for name in _AGENT_ONLY:
            if getattr(step, name) is not None:
                yield f"only an agent step may have {name}"
    elif step.llm_call_count == 0 and (step.metrics, step.reasoning_content) != (None, None):
        yield "a step with no model call has metrics or reasoning"
    if (step.llm_call_count or 0) < 0:
        yield "llm_call_count is negative"
    ids: set[str | None] = {None}
    for call in step.tool_calls or ():
        ids.add(call.tool_call_id)
        if not isinstance(call.arguments, dict):
            yield f"the arguments of {call.function_name} are not an object"
    yield from _broken_in_parts(step.message)
    for result in step.results:
        if result.source_call_id not in ids:
            yield f"source_call_id {result.source_call_id!r} names no call of this step"
        for ref in result.subagent_trajectory_ref or ():
            if ref.trajectory_id is None and ref.trajectory_path is None:
                yield "a subagent reference has neither trajectory_id nor trajectory_path"
        yield from _broken_in_parts(result.content)


def _broken_in_parts(content: atif.Content | None) -> Iterator[str]:
    for part in content if isinstance(content, list) else ():
        if part.type == "text":
            if part.text is None or part.source is not None:
                yield "a text part needs text and no source"
        elif part.text is not None or part.source is None:
            yield f"a part of type {part.type!r} needs a source and no text"
        elif atif.part_type(part.source.media_type) != part.type:
            yield f"a part of type {part.type!r} cannot hold {part.source.media_type}"
        elif (part.source.duration_sec or 0) < 0:
            yield "duration_sec is negative"
