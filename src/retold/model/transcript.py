"""The Transcript: a run as a scorer sees it, in the JSON shape that Mira defines.

A trajectory alone is enough. The flat fields are projected from it whenever a transcript is
built or parsed, and a field that the producer set is never overwritten.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import msgspec

from retold.errors import Unreadable
from retold.model import atif
from retold.model.episode import Count
from retold.model.events import ErrorKind, Gap
from retold.model.history import REASONS
from retold.model.value import Json, Value


class PartSource(Value, frozen=True):
    """Where a part's bytes are."""

    uri: str | None = None
    data: str | None = None
    """Base64."""

    def __post_init__(self) -> None:
        if (self.uri is None) == (self.data is None):
            raise ValueError("a source has exactly one of `uri` and `data`")


class BasePart(Value, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class TextPart(BasePart, frozen=True, tag="text"):
    """Text in an output or an attachment."""

    text: str


class ImagePart(BasePart, frozen=True, tag="image"):
    """An image in an output or an attachment."""

    media_type: str
    source: PartSource


class AudioPart(BasePart, frozen=True, tag="audio"):
    """Sound in an output or an attachment."""

    media_type: str
    source: PartSource


class FilePart(BasePart, frozen=True, tag="file"):
    """A file in an output or an attachment."""

    media_type: str
    source: PartSource
    name: str = ""


class JsonPart(BasePart, frozen=True, tag="json"):
    """A JSON value in an output or an attachment."""

    json: Any


OutputPart = TextPart | ImagePart | AudioPart | FilePart | JsonPart


class FlatUsage(Value, frozen=True):
    """Zero means unreported, unless the trajectory says otherwise: see `Transcript.reports`."""

    input_tokens: Count = 0
    output_tokens: Count = 0
    cost_usd: float = 0.0
    cache_read_tokens: Count = 0
    reasoning_tokens: Count = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Timing(Value, frozen=True):
    """How long a run took. A duration of zero may be unreported: see `Transcript.reports`."""

    duration_ms: Count = 0
    time_to_first_token_ms: Count | None = None


class Invocation(NamedTuple):
    """A tool call with its arguments and result, where those are known."""

    name: str
    arguments: Any = None
    result: str | None = None
    """The text of all its results, or None if it has none."""


_NO_USAGE = FlatUsage()
_NO_TIMING = Timing()


class Transcript(msgspec.Struct, omit_defaults=True, repr_omit_defaults=True, dict=True):
    """A run as a scorer sees it. `retold.session_of` gives the session behind it."""

    final_response: str = ""
    iterations: Count = 0
    tool_calls_count: Count = 0
    usage: FlatUsage = _NO_USAGE
    timing: Timing = _NO_TIMING
    tool_calls: list[str] = []
    files: dict[str, str] = {}
    trajectory: atif.Trajectory | None = None
    events: list[Any] = []
    """For debugging. It is independent of the trajectory and never scored."""
    metrics: dict[str, float] = {}
    output: list[OutputPart] = []
    metadata: Json = {}
    error: str | None = None
    error_kind: ErrorKind = "subject"

    def __post_init__(self) -> None:
        # Plain dicts are what people write by hand.
        if isinstance(self.usage, dict):
            self.usage = msgspec.convert(self.usage, FlatUsage)
        if isinstance(self.timing, dict):
            self.timing = msgspec.convert(self.timing, Timing)
        if self.output:
            self.output = msgspec.convert(self.output, list[OutputPart])
        if self.metrics:
            self.metrics = finite(self.metrics)
        self.project_trajectory()

    @classmethod
    def response(cls, text: str) -> Self:
        return cls(final_response=text)

    @classmethod
    def failed(cls, error: str) -> Self:
        """The subject's own failure, which counts against it."""
        return cls(error=error)

    @classmethod
    def infra_error(cls, error: str) -> Self:
        """A failure around the subject, which says nothing about it."""
        return cls(error=error, error_kind="infra")

    @classmethod
    def from_trajectory(cls, trajectory: atif.Trajectory | Json) -> Self:
        if not isinstance(trajectory, atif.Trajectory):
            trajectory, _ = atif.read(trajectory)
        return cls(trajectory=trajectory)

    @classmethod
    def from_json(cls, document: str | bytes | Json) -> Self:
        try:
            fields = document if isinstance(document, dict) else msgspec.json.decode(document)
            if isinstance(fields, dict) and isinstance(fields.get("trajectory"), dict):
                fields = fields | {"trajectory": atif.parse(fields["trajectory"])[0]}
            return msgspec.convert(fields, cls)
        except msgspec.DecodeError as error:
            raise Unreadable(f"not a transcript: {error}") from None

    def to_json(self) -> str:
        return msgspec.json.encode(self.to_document()).decode()

    def to_document(self) -> Json:
        """What `to_json` encodes. Mira writes some fields even at zero, and leaves out others."""
        document = {
            name: value
            for name, value in msgspec.structs.asdict(self).items()
            if value or name in ("final_response", "iterations", "tool_calls_count")
        }
        zeros = {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}
        document["usage"] = zeros | msgspec.to_builtins(self.usage)
        if self.timing == _NO_TIMING:
            del document["timing"]
        if self.error_kind == "subject":
            del document["error_kind"]
        if self.error is not None:
            document["error"] = self.error
        if self.metrics:
            document["metrics"] = finite(self.metrics)
        return document

    def project_trajectory(self) -> Self:
        """Fill each flat field that is still at its default. Copied steps are not counted."""
        if isinstance(self.trajectory, dict):
            self.trajectory, _ = atif.parse(self.trajectory)
        if self.trajectory is not None:
            steps = [step for step in self.trajectory.steps if not step.is_copied_context]
            turns = [step for step in steps if step.source == "agent"]
            if turns and not self.final_response:
                self.final_response = atif.text_of(turns[-1].message)
            if not self.tool_calls:
                self.tool_calls = [c.function_name for s in steps for c in s.tool_calls or ()]
            if not self.iterations:
                self.iterations = sum(step.llm_call_count != 0 for step in turns)
            if self.usage == _NO_USAGE:
                self.usage = _usage(self.trajectory.final_metrics or atif.FinalMetrics(), steps)
        self.tool_calls_count = self.tool_calls_count or len(self.tool_calls)
        return self

    def tool_invocations(self) -> list[Invocation]:
        """Each call with its arguments and result. Without a trajectory there are only names."""
        if self.trajectory is None:
            return [Invocation(name) for name in self.tool_calls]
        return [
            Invocation(
                call.function_name,
                None if atif.marker(call.extra).get("name_only") else call.arguments,
                "\n".join(atif.text_of(r.content) for r in results) if results else None,
            )
            for step, call, results in atif.joined_calls(self.trajectory.steps)
            if not step.is_copied_context
        ]

    def step_count(self) -> int:
        """Of any source, without the copied ones."""
        steps = self.trajectory.steps if self.trajectory else ()
        return sum(not step.is_copied_context for step in steps)

    def reports(self, figure: str) -> bool:
        """Whether `input_tokens`, `output_tokens`, `cost_usd` or `duration_ms` is known.

        A trajectory made by retold names what is not, so its zeros are true zeros.
        """
        value = getattr(self.timing if figure == "duration_ms" else self.usage, figure)
        noted = self._marker
        if figure == "cost_usd" and noted.get("unpriced") and self._cost_is_projected():
            return False
        if figure == "duration_ms":
            # Timing is never projected, so a trajectory that travelled alone has left it behind.
            return bool(value) or noted.get(figure) == 0
        return bool(value) or figure not in noted.get("unreported", (figure,))

    def _cost_is_projected(self) -> bool:
        totals = self.trajectory.final_metrics if self.trajectory else None
        return totals is not None and totals.total_cost_usd == self.usage.cost_usd

    def gaps(self) -> list[Gap]:
        """What may have happened unseen, in subagents too."""
        found = (
            [g for part in self.trajectory.tree() for g in atif.gaps(part)]
            if self.trajectory
            else []
        )
        unnamed = self.tool_calls_count - len(self.tool_calls)
        if unnamed > 0 and not any("calls" in gap.hides for gap in found):
            found.append(Gap(f"{unnamed} of its calls are counted but not named", ("calls",)))
        return found

    @property
    def _marker(self) -> Json:
        return atif.marker(self.trajectory.extra) if self.trajectory else {}

    @property
    def pending(self) -> bool:
        """Its last run has not ended."""
        return self.error is None and self._marker.get("status") == "pending"

    @property
    def reason(self) -> str | None:
        """The refusal, safety block or limit that cut its last run short, in words."""
        return REASONS.get(str(self._marker.get("stop_cause")))

    def succeeded(self) -> bool:
        """Its last run completed, and nothing cut it short."""
        return self.error is None and not self.pending and self.reason is None

    def errored_infra(self) -> bool:
        return self.error is not None and self.error_kind == "infra"

    def tools_used(self) -> list[str]:
        return list(dict.fromkeys(self.tool_calls))

    def output_modalities(self) -> list[str]:
        return list(dict.fromkeys(part.kind for part in self.output))

    def metric(self, name: str) -> float | None:
        return self.metrics.get(name)

    def record_metric(self, name: str, value: float) -> None:
        self.metrics.update(finite({name: value}))

    def with_metric(self, name: str, value: float) -> Self:
        return msgspec.structs.replace(self, metrics=self.metrics | finite({name: value}))

    def with_duration_ms(self, duration_ms: float) -> Self:
        timing = msgspec.structs.replace(self.timing, duration_ms=round(duration_ms))
        return msgspec.structs.replace(self, timing=timing)

    def with_output(self, parts: Iterable[OutputPart | Json]) -> Self:
        return msgspec.structs.replace(self, output=msgspec.convert(list(parts), list[OutputPart]))


def finite(metrics: dict[str, float]) -> dict[str, float]:
    """NaN and infinity would poison every mean, and JSON cannot hold them."""
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}


def _usage(totals: atif.FinalMetrics, steps: list[atif.Step]) -> FlatUsage:
    """The stated totals, and the sum over the steps for each one that is not stated."""
    metrics = [step.metrics for step in steps if step.metrics]
    if not metrics and totals == atif.FinalMetrics(total_steps=totals.total_steps):
        return _NO_USAGE

    def total(stated: Any, parts: Iterable[Any]) -> Any:
        return max(0, sum(filter(None, parts)) if stated is None else stated)

    # Reasoning is a part of the output, so it comes from wherever that does.
    reasoned = metrics if totals.total_completion_tokens is None else []
    return FlatUsage(
        total(totals.total_prompt_tokens, (m.prompt_tokens for m in metrics)),
        total(totals.total_completion_tokens, (m.completion_tokens for m in metrics)),
        float(total(totals.total_cost_usd, (m.cost_usd for m in metrics))),
        total(totals.total_cached_tokens, (m.cached_tokens for m in metrics)),
        total(
            atif.reasoning_tokens(totals.extra), (atif.reasoning_tokens(m.extra) for m in reasoned)
        ),
    )
