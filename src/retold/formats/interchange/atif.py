"""ATIF trajectories, v1.0 to v1.8. An invalid one opens too, with each fault as a problem."""

from collections.abc import Iterator
from typing import Any, Literal, get_args
from uuid import NAMESPACE_OID, uuid5

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model import atif
from retold.model import atif as atif_reading
from retold.model import events as e
from retold.model.blocks import Block, Media, Part, Reasoning, Status, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.tools import Kind, Taint
from retold.model.transcript import Transcript
from retold.model.usage import Totals, Usage, with_terms
from retold.model.value import Json, moment

_CACHE_WRITES = "cache_creation_input_tokens"
_AGENT = ("agent", "assistant")
_IN_USAGE = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")
_NOTHING = Usage(lower_bound=True)


def claims(document: Any) -> bool:
    return (
        isinstance(document, dict)
        and isinstance(document.get("steps"), list)
        and ("schema_version" in document or isinstance(document.get("agent"), dict))
    )


def events(source: Source) -> Iterator[e.Event]:
    try:
        trajectory, faults = atif_reading.read(source.document)
    except Unreadable as error:
        raise Unreadable(f"{source.name}: {error}") from None
    yield from events_of(trajectory, source.stem)
    for fault in faults:
        yield e.Problem("repaired", fault, source.name)


def events_of(trajectory: atif.Trajectory, name: str) -> Iterator[e.Event]:
    id = trajectory.session_id or trajectory.trajectory_id or name
    return _AtifReader(trajectory, id, None, {id}).read()


class _Send(msgspec.Struct):
    call: str
    name: str
    certain: bool
    private_cause: str | None
    untrusted_cause: str | None


class _Noted(msgspec.Struct):
    """What retold put beside the steps, if it wrote this file."""

    taint: Taint | None = None
    withdrawn_calls: list[atif.ToolCall] = []
    risky_sends: list[_Send] = []
    emit_tools: list[str] = []
    error: str | None = None
    infra: bool = False
    status: Literal["pending"] | e.Outcome | None = None
    stop_cause: str | None = None
    extract: int | None = None
    duration_ms: int | None = None
    lower_bound: bool = False
    unpriced: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    files: dict[str, str] = {}
    stated: e.Stated | None = None


class _AtifReader:
    def __init__(
        self, trajectory: atif.Trajectory, name: str, parent: e.Parent | None, taken: set[str]
    ) -> None:
        self.trajectory, self.id, self.parent, self.taken = trajectory, name, parent, taken
        self.children = list(trajectory.subagent_trajectories or ())
        self.gaps = atif.gaps(trajectory)
        try:
            self.noted = msgspec.convert(atif.marker(trajectory.extra), _Noted)
        except msgspec.ValidationError:
            self.noted = _Noted()
            self.gaps.append(e.Gap("what retold noted beside the steps cannot be read"))
        specs = _specs(trajectory.agent, self.noted.emit_tools)
        self.config = Config(trajectory.agent.model_name, tool_specs=specs)
        self.answers: dict[int, list[str | None]] = {}
        """The calls that each result belongs to."""
        for _, call, results in atif.joined_calls(trajectory.steps):
            for result in results:
                self.answers.setdefault(id(result), []).append(call.tool_call_id)

    def read(self) -> Iterator[e.Event]:
        subagent = self.id if self.parent else None
        for event in self._events():
            yield event if event.subagent else replace(event, subagent=subagent)

    def _events(self) -> Iterator[e.Event]:
        trajectory = self.trajectory
        yield e.header(self._meta())
        yield from self.gaps
        if self.noted.taint:
            # Only the taint at the end was noted, so that is what covers every message.
            yield e.Tainted(self.noted.taint)
        steps = [step for step in trajectory.steps if not atif.marker(step.extra).get("filler")]
        if steps and atif.marker(steps[0].extra).get("prompt"):
            self.config = replace(self.config, system_prompt=atif.text_of(steps.pop(0).message))
        if self.config != Config():
            yield e.Configured(self.config)
        last_prompt = next(filter(_is_prompt, reversed(steps)), steps[0] if steps else None)
        for number, step in enumerate(steps, 1):
            time = moment(step.timestamp)
            if step is last_prompt and self.noted.status == "pending":
                yield e.RunStarted(str(uuid5(NAMESPACE_OID, self.id)), time=time)
            for event in self._step(step, f"step-{number}"):
                yield event if event.subagent else replace(event, time=time)
        while self.children:
            yield from self._subagent(self.children[0], None)
        yield from self._ending()

    def _ending(self) -> Iterator[e.Event]:
        noted, stated = self.noted, self.trajectory.final_metrics
        if noted.withdrawn_calls:
            calls: list[Block] = [*map(_call, noted.withdrawn_calls)]
            yield e.Said("withdrawn", calls, "assistant", "model", "withdrawn")
        if noted.stated:
            yield noted.stated
        if (status := noted.status or ("failed" if noted.error else "pending")) != "pending":
            kind: e.ErrorKind = "infra" if noted.infra else "subject"
            yield e.RunEnded(
                status, noted.error, kind, noted.stop_cause, noted.metrics, noted.files
            )
        if stated or noted.duration_ms is not None:
            stated = stated or atif.FinalMetrics()
            # Reasoning is a part of the output, so it comes from wherever that does.
            no_reasoning = None if stated.total_completion_tokens is None else 0
            totals = Totals(
                _count(stated.total_prompt_tokens),
                _count(stated.total_completion_tokens),
                _count(stated.total_cached_tokens),
                atif.count_in(stated.extra, _CACHE_WRITES),
                atif.reasoning_tokens(stated.extra) or no_reasoning,
                self._figure(stated.total_cost_usd),
                noted.duration_ms,
                noted.lower_bound if noted.taint else self._lacks_a_count(),
                noted.unpriced,
            )
            yield e.Totalled(totals)

    def _lacks_a_count(self) -> bool:
        usage = Transcript(trajectory=self.trajectory).usage
        return not (usage.input_tokens and usage.output_tokens)

    def _meta(self) -> e.Meta:
        trajectory, agent = self.trajectory, self.trajectory.agent
        kept = _kept(
            trajectory_id=trajectory.trajectory_id,
            notes=trajectory.notes,
            continued_trajectory_ref=trajectory.continued_trajectory_ref,
            extra=_foreign(trajectory.extra),
            agent=agent.extra,
            risky_sends=msgspec.to_builtins(self.noted.risky_sends) if self.noted.taint else None,
            final_metrics=trajectory.final_metrics and trajectory.final_metrics.extra,
        )
        times = (moment(step.timestamp) for step in trajectory.steps)
        created = next(filter(None, times), None)
        return e.Meta(
            self.id,
            agent.name,
            agent.version,
            None,
            created,
            model=agent.model_name,
            parent=self.parent,
            extra=kept,
            extract=self.noted.extract,
        )

    def _step(self, step: atif.Step, id: str) -> Iterator[e.Event]:
        standing: e.Standing = "inherited" if step.is_copied_context else "current"
        context = (step.extra or {}).get("context_management")
        source = step.source.strip().lower()
        if source in _AGENT:
            yield from self._turn(step, id, standing)
        elif isinstance(context, dict) and context.get("boundary") == "replace":
            yield e.Rewritten("summarising", back_to="")
            summary = [part for result in step.results for part in _parts(result.content)]
            yield e.Said(id, [*summary] or [*_parts(step.message)], "user", "summary", standing)
            # The summary is its results, but for any that answer an earlier call.
            step = replace(step, observation=atif.Observation(self._answering(step.results)))
        else:
            person = source in ("user", "human")
            yield e.Said(
                id,
                [*_parts(step.message)],
                "user" if person else "system",
                "person" if person else "harness",
                standing,
                steering=bool(atif.marker(step.extra).get("steering")),
                extra=_kept(extra=_foreign(step.extra)),
            )
        if source not in _AGENT and (step.tool_calls or step.metrics):
            # Only an agent step may hold these, so they get one that made no model call.
            dispatch = atif.Step(0, "agent", "", tool_calls=step.tool_calls, llm_call_count=0)
            yield from self._turn(replace(dispatch, metrics=step.metrics), f"{id}.calls", standing)
        for index, result in enumerate(step.results):
            yield from self._result(result, f"{id}.{index}", standing)

    def _answering(self, results: list[atif.Result]) -> list[atif.Result]:
        return [result for result in results if id(result) in self.answers]

    def _turn(self, step: atif.Step, id: str, standing: e.Standing) -> Iterator[e.Event]:
        model = step.model_name or self.trajectory.agent.model_name
        if model != self.config.model:
            self.config = replace(self.config, model=model)
            yield e.Configured(self.config)
        content: list[Block] = [Reasoning(step.reasoning_content)] if step.reasoning_content else []
        content += [*_parts(step.message), *map(_call, step.tool_calls or ())]
        metrics = step.metrics or atif.Metrics()
        kept = _kept(
            extra=_foreign(step.extra),
            llm_call_count=None if (step.llm_call_count or 0) < 0 else step.llm_call_count,
            reasoning_effort=step.reasoning_effort,
            metrics=msgspec.to_builtins(replace(metrics, **dict.fromkeys(_IN_USAGE))) or None,
        )
        if step.llm_call_count == 0 and step.metrics is None:
            yield e.Said(id, content, "assistant", "model", standing, extra=kept)
            return
        error = atif.marker(step.extra).get("error")
        yield e.Responded(
            id, content, usage=self._usage(metrics), stop="unknown", standing=standing, extra=kept
        )
        if error is not None:
            yield e.Responded(id, error=str(error))

    def _usage(self, metrics: atif.Metrics) -> Usage | None:
        prompt, completion, cost = map(
            self._figure, (metrics.prompt_tokens, metrics.completion_tokens, metrics.cost_usd)
        )
        usage = Usage(
            _count(prompt) or 0,
            _count(completion) or 0,
            _count(metrics.cached_tokens) or 0,
            atif.count_in(metrics.extra, _CACHE_WRITES) or 0,
            reasoning_tokens=atif.reasoning_tokens(metrics.extra) or 0,
            cost_usd=cost,
            lower_bound=prompt is None or completion is None,
        )
        return None if usage == _NOTHING else with_terms(usage, atif.marker(metrics.extra))

    def _figure(self, stated: Any) -> Any:
        """From any producer but retold, a zero is a figure that was not worked out."""
        return stated if self.noted.taint else stated or None

    def _result(self, result: atif.Result, name: str, standing: e.Standing) -> Iterator[e.Event]:
        calls = self.answers.get(id(result)) or [result.source_call_id]
        outside = []
        for ref in result.subagent_trajectory_ref or ():
            named = (child for child in self.children if child.trajectory_id == ref.trajectory_id)
            if ref.trajectory_id and (child := next(named, None)):
                yield from self._subagent(child, calls[0])
            elif ref.trajectory_id or ref.trajectory_path:
                outside.append(msgspec.to_builtins(ref))
        status = atif.marker(result.extra).get("status") or self._status(result)
        if status not in get_args(Status):
            return
        content = result.content if isinstance(result.content, str) else _parts(result.content)
        kept = _kept(extra=_foreign(result.extra), refs=outside or None)
        for index, call in enumerate(calls):
            yield e.Returned(
                f"{name}.{index}",
                ToolResult(call, content, status, self.noted.taint, extra=kept),
                standing,
            )

    def _status(self, result: atif.Result) -> Status:
        """ATIF has no field for it. retold notes all but `ok`, and some producers flag errors."""
        if self.noted.taint:
            return "ok"
        extra = result.extra or {}
        for key in ("is_error", "tool_result_is_error"):
            if isinstance(failed := extra.get(key), bool):
                return "error" if failed else "ok"
        return "unknown"

    def _subagent(self, child: atif.Trajectory, call: str | None) -> Iterator[e.Event]:
        self.children = [other for other in self.children if other is not child]
        id = child.trajectory_id or "subagent"
        if id in self.taken:
            id = f"{id}-{len(self.taken)}"
        self.taken.add(id)
        yield from _AtifReader(child, id, e.Parent(self.id, call), self.taken).read()


def _is_prompt(step: atif.Step) -> bool:
    return step.source == "user" and not atif.marker(step.extra).get("steering")


def _call(call: atif.ToolCall) -> ToolCall:
    noted, arguments = atif.marker(call.extra), call.arguments
    if noted.get("name_only"):
        return ToolCall(call.tool_call_id, call.function_name, name_only=True)
    if noted.get("wrapped") and isinstance(arguments, dict):
        arguments = arguments.get("input")
    kind = noted.get("kind") if noted.get("kind") in get_args(Kind) else None
    raw = arguments if isinstance(arguments, str) else None
    extra = _kept(extra=_foreign(call.extra))
    return ToolCall(
        call.tool_call_id,
        call.function_name,
        arguments if raw is None else None,
        raw,
        kind,
        extra=extra,
    )


def _parts(content: atif.Content | None) -> list[Part]:
    if not isinstance(content, list):
        return [Text(content)] if content else []
    parts: list[Part] = []
    for part in content:
        if part.source:
            _, inline, data = part.source.path.partition(";base64,")
            held = inline and part.source.path.startswith("data:")
            parts.append(
                Media(part.source.media_type, data)
                if held
                else Media(part.source.media_type, uri=part.source.path)
            )
        if part.text is not None:
            # ATIF joins text parts with a newline, and a model's blocks are joined with nothing.
            last = parts.pop() if parts and type(parts[-1]) is Text else None
            parts.append(Text(f"{last.text}\n{part.text}" if type(last) is Text else part.text))
    return parts


def _count(stated: int | None) -> int | None:
    return None if stated is None else max(0, stated)


def _specs(agent: atif.Agent, emit_tools: list[str]) -> tuple[ToolSpec, ...]:
    specs = []
    for definition in agent.tool_definitions or ():
        function = definition.get("function", definition)
        if isinstance(function, dict) and isinstance(name := function.get("name"), str):
            text, schema = function.get("description"), function.get("parameters")
            specs.append(
                ToolSpec(
                    name,
                    text if isinstance(text, str) else None,
                    schema if isinstance(schema, dict) else None,
                    emit=name in emit_tools,
                )
            )
    return tuple(specs)


def _foreign(extra: Json | None) -> Json | None:
    return {key: value for key, value in (extra or {}).items() if key != "retold"} or None


def _kept(**fields: Any) -> Json | None:
    """What the history has no field for, to be put back by an ATIF export."""
    kept = {name: value for name, value in fields.items() if value is not None}
    return {"atif": kept} if kept else None


FORMAT = Format("atif", events, claims_document=claims)
