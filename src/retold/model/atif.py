"""The Agent Trajectory Interchange Format (Harbor RFC 0001), v1.0 to v1.8, as values.

The types are wide enough to hold invalid files. `atif_reading` says what is wrong with one.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from retold.model.events import Gap
from retold.model.value import Json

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
    media_type: str
    path: str
    duration_sec: float | None = None


class ContentPart(Node):
    type: str
    text: str | None = None
    source: MediaSource | None = None


Content = str | list[ContentPart]


class ToolCall(Node):
    tool_call_id: str
    function_name: str
    arguments: Any
    extra: Json | None = None


class Ref(Node):
    trajectory_id: str | None = None
    trajectory_path: str | None = None
    session_id: str | None = None
    extra: Json | None = None


class Result(Node):
    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[Ref] | None = None
    extra: Json | None = None


class Observation(Node):
    results: list[Result]


class Metrics(Node):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    extra: Json | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class FinalMetrics(Node):
    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_cost_usd: float | None = None
    total_steps: int | None = None
    extra: Json | None = None


class Step(Node):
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
    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[Json] | None = None
    extra: Json | None = None


class Trajectory(Node, kw_only=True):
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
