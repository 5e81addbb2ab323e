"""The Agent Trajectory Interchange Format (Harbor RFC 0001), v1.0 to v1.8, and its lenient reading.

The types are wide enough to hold invalid files. `read` takes whatever can be taken, and names each
rule that is broken: a document has no faults exactly when Harbor's own model accepts it.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec

from retold.errors import Unreadable
from retold.model.events import Gap
from retold.model.value import Json, json_text, moment

VERSION = "ATIF-v1.8"


class Node(
    msgspec.Struct,
    omit_defaults=True,
    repr_omit_defaults=True,
    gc=False,
    forbid_unknown_fields=True,
):
    pass


class MediaSource(Node):
    """Where an attachment is."""

    media_type: str
    path: str
    duration_sec: float | None = None


class ContentPart(Node):
    """Text or an attachment in a message."""

    type: str
    text: str | None = None
    source: MediaSource | None = None


Content = str | list[ContentPart]


class ToolCall(Node):
    """A call that a step made."""

    tool_call_id: str
    function_name: str
    arguments: Any
    extra: Json | None = None


class Ref(Node):
    """Names a subagent's trajectory."""

    trajectory_id: str | None = None
    trajectory_path: str | None = None
    session_id: str | None = None
    extra: Json | None = None


class Result(Node):
    """What one call returned."""

    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[Ref] | None = None
    extra: Json | None = None


class Observation(Node):
    """What a step's calls returned."""

    results: list[Result]


class Metrics(Node):
    """The tokens and cost of one step."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    extra: Json | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class FinalMetrics(Node):
    """The totals of a trajectory."""

    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_cost_usd: float | None = None
    total_steps: int | None = None
    extra: Json | None = None


class Step(Node):
    """One message, with a model's calls and what they returned."""

    step_id: int
    source: str
    message: Content
    timestamp: str | None = None
    model_name: str | None = None
    reasoning_effort: str | float | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: Json | None = None

    @property
    def results(self) -> list[Result]:
        return self.observation.results if self.observation else []


class Agent(Node):
    """The program that made a trajectory."""

    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[Json] | None = None
    extra: Json | None = None


class Trajectory(Node, kw_only=True):
    """One agent's steps, in the Agent Trajectory Interchange Format."""

    schema_version: str
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: Agent
    steps: list[Step]
    notes: str | None = None
    final_metrics: FinalMetrics | None = None
    continued_trajectory_ref: str | None = None
    extra: Json | None = None
    subagent_trajectories: list["Trajectory"] | None = None

    def tree(self) -> Iterator["Trajectory"]:
        yield self
        for child in self.subagent_trajectories or ():
            yield from child.tree()


def text_of(content: Content | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in content if part.text is not None)
    return content or ""


def marker(extra: Json | None) -> Json:
    """What retold noted under `extra.retold`, where ATIF has no field for it."""
    noted = extra.get("retold") if extra else None
    return noted if isinstance(noted, dict) else {}


def gaps(trajectory: Trajectory) -> list[Gap]:
    """What one trajectory may not show: as retold noted it, or as another producer's steps tell."""
    noted = marker(trajectory.extra)
    try:
        found = msgspec.convert(noted["gaps"], list[Gap]) if "gaps" in noted else []
    except msgspec.ValidationError:
        found = [Gap("the trajectory's own account of its gaps cannot be read")]
    if noted.get("incomplete") and not found:
        found.append(Gap("the log that this came from had lost records"))
    return found if "taint" in noted else found + _evident_gaps(trajectory)


def _evident_gaps(trajectory: Trajectory) -> list[Gap]:
    held = {child.trajectory_id for child in trajectory.subagent_trajectories or ()}
    found = [
        Gap(f"subagent {ref.trajectory_path or ref.trajectory_id or ref.session_id} is not in it")
        for step in trajectory.steps
        if not step.is_copied_context
        for result in step.results
        for ref in result.subagent_trajectory_ref or ()
        if ref.trajectory_id is None or ref.trajectory_id not in held
    ]
    turns = [step for step in trajectory.steps if step.source == "agent"]
    if any(step.results for step in turns) and not any(step.tool_calls for step in turns):
        found.append(Gap("it has observations, but none of the calls that made them", ("calls",)))
    if rest := trajectory.continued_trajectory_ref:
        found.append(Gap(f"the trajectory goes on in {rest}"))
    return found


def reasoning_tokens(extra: Json | None) -> int | None:
    """ATIF has no field for them, and each producer has its own key."""
    for key in ("reasoning_tokens", "reasoning_output_tokens", "thoughts_tokens"):
        if (count := count_in(extra, key)) is not None:
            return count
    return None


def count_in(extra: Json | None, key: str) -> int | None:
    count = extra.get(key) if extra else None
    return count if type(count) is int and count >= 0 else None


Joined = tuple[Step, ToolCall, list[Result]]


def joined_calls(steps: list[Step]) -> list[Joined]:
    """Every call with its results, in order.

    A result with an id joins the nearest call that has it, also from a later step. Where no
    result of a step has an id, they join by position if the counts match, and a lone result
    belongs to each call of the step.
    """
    joined: list[Joined] = []
    nearest: dict[str, list[Joined]] = {}
    for step in steps:
        made: list[Joined] = [(step, call, []) for call in step.tool_calls or ()]
        joined += made
        for _, call, _ in made:
            nearest[call.tool_call_id] = []
        for entry in made:
            nearest[entry[1].tool_call_id].append(entry)
        results = step.results
        if any(result.source_call_id is not None for result in results):
            for result in results:
                if result.source_call_id is not None and (
                    twins := nearest.get(result.source_call_id)
                ):
                    (twins.pop(0) if len(twins) > 1 else twins[0])[2].append(result)
        elif len(results) in (1, len(made)):
            for index, entry in enumerate(made):
                entry[2].append(results[index % len(results)])
    return joined


IMAGE_TYPES = frozenset(f"image/{name}" for name in ("jpeg", "png", "gif", "webp"))
AUDIO_TYPES = frozenset(
    f"audio/{name}" for name in ("wav", "mpeg", "mp4", "aac", "ogg", "flac", "webm", "aiff")
)
_AUDIO_ALIASES = {"mp3": "mpeg", "mpga": "mpeg", "wave": "wav", "vnd.wave": "wav", "m4a": "mp4"}


def part_type(media_type: str) -> str | None:
    """`image` or `audio`, if ATIF can carry this media type."""
    if media_type in IMAGE_TYPES:
        return "image"
    family, _, name = media_type.strip().lower().partition("/")
    if name in ("x-mpeg", "x-wav", "x-m4a", "x-aac", "x-flac", "x-aiff"):
        name = name[2:]
    return "audio" if f"{family}/{_AUDIO_ALIASES.get(name, name)}" in AUDIO_TYPES else None


_KNOWN_VERSIONS = {f"ATIF-v1.{minor}" for minor in range(9)}
_AGENT_ONLY = ("model_name", "reasoning_effort", "reasoning_content", "tool_calls", "metrics")

_LOSES_CALLS = re.compile(
    r"\b(?:steps|tool_calls|subagent_trajectories)(?: has entries|: )"
    r"|tool_calls\[\d+\]\.(?:function_name|arguments)(?: is missing|: )"
    r"|(?:^|steps\[\d+\]\.)(?i:\w*(?:calls?|actions?|tool_?uses?|subagents?)) is not an ATIF field"
)
_CHILDREN: dict[str, type[Node]] = {
    "agent": Agent,
    "final_metrics": FinalMetrics,
    "observation": Observation,
    "metrics": Metrics,
}
_LISTS: dict[str, type[Node]] = {
    "steps": Step,
    "subagent_trajectories": Trajectory,
    "tool_calls": ToolCall,
    "results": Result,
    "subagent_trajectory_ref": Ref,
    "message": ContentPart,
    "content": ContentPart,
}
# What stands in for a required field that is missing. For any other, that is "".
_FILLERS: dict[str, Any] = {
    "schema_version": VERSION,
    "agent": Agent("unknown", "unknown"),
    "step_id": 0,
    "steps": [],
    "results": [],
    "arguments": {},
}


def read(document: Any) -> tuple[Trajectory, list[str]]:
    """A trajectory and its faults. Refuses only what is not ATIF version 1 at all."""
    trajectory, faults = parse(document)
    version = trajectory.schema_version
    if not f"{version.removeprefix('ATIF-').removeprefix('v')}.".startswith("1."):
        raise Unreadable(f"schema_version is {version!r}, and retold reads only ATIF-v1.x")
    return trajectory, [*faults, *_broken_rules(trajectory, "")]


def parse(document: Any) -> tuple[Trajectory, list[str]]:
    """A trajectory of any version, and what had to be repaired to give it its types."""
    if not isinstance(document, dict) or not isinstance(document.get("steps"), list):
        raise Unreadable("not an ATIF trajectory: expected an object with a list of `steps`")
    faults: list[str] = []
    trajectory: Trajectory = _repair(document, Trajectory, "", faults)
    # Noted in the trajectory, since a transcript keeps no faults.
    if lost := [{"reason": fault} for fault in faults if _LOSES_CALLS.search(fault)]:
        noted = marker(trajectory.extra)
        known = noted["gaps"] if isinstance(noted.get("gaps"), list) else []
        trajectory.extra = (trajectory.extra or {}) | {"retold": noted | {"gaps": known + lost}}
    return trajectory, faults


@cache
def _fields(node: type[Node]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(node)}


def _repair(given: dict[str, Any], node: type[Node], path: str, faults: list[str]) -> Any:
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
    child = MediaSource if is_media else _CHILDREN.get(field.name)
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


def _broken_rules(trajectory: Trajectory, path: str) -> Iterator[str]:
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


def _broken_in_step(step: Step) -> Iterator[str]:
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


def _broken_in_parts(content: Content | None) -> Iterator[str]:
    for part in content if isinstance(content, list) else ():
        if part.type == "text":
            if part.text is None or part.source is not None:
                yield "a text part needs text and no source"
        elif part.text is not None or part.source is None:
            yield f"a part of type {part.type!r} needs a source and no text"
        elif part_type(part.source.media_type) != part.type:
            yield f"a part of type {part.type!r} cannot hold {part.source.media_type}"
        elif (part.source.duration_sec or 0) < 0:
            yield "duration_sec is negative"
