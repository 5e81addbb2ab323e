"""What a replay will send and where, worked out before anything is sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Any, Literal

from msgspec.structs import replace

from retold.client import SERVICES, resolve
from retold.errors import RetoldError
from retold.model.blocks import ToolCall
from retold.model.config import Config, ToolSpec
from retold.model.history import Message
from retold.model.value import Json, Value
from retold.providers.wire import own, rest, settings_of
from retold.replaying.cursor import arguments_of
from retold.replaying.script import RecordedTurn, Script, script_of
from retold.session.session import Session

_RUN_BY_PROVIDER = ("mcp_servers", "web_search_options", "container")
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}


class Changes(Value, frozen=True):
    """What is to be different from the recording."""

    model: str | None = None
    system: str | None = None
    seed: int | None = None
    temperature: float | None = None


class Configs:
    """Works out each recorded config once, and notes what had to be made up or left out."""

    def __init__(self, script: Script, changes: Changes) -> None:
        self.guessed: dict[str, None] = {}
        """The tools whose schemas come from their recorded calls."""
        self.withheld: dict[str, None] = {}
        """The tools and settings that a provider would act on itself."""
        self._meta, self._changes = script.session.meta, changes
        self._made: dict[int, Config] = {}
        self._calls: dict[str, list[Json]] = defaultdict(list)
        self._called: dict[int, dict[str, None]] = defaultdict(dict)
        self._declared = any(config.tool_specs for config in script.session.configs)
        for turn in script.turns:
            for call in turn.calls:
                self._calls[call.block.name].append(arguments_of(call.block))
                self._called[_key(turn)][call.block.name] = None
        self._caches = any(
            attempt.usage and attempt.usage.cache_read_tokens + attempt.usage.cache_write_tokens
            for attempt in script.session.attempts
        )

    def of(self, turn: RecordedTurn) -> Config:
        if (key := _key(turn)) not in self._made:
            self._made[key] = self._changed(turn)
        return self._made[key]

    def _changed(self, turn: RecordedTurn) -> Config:
        recorded, changes = turn.config, self._changes
        attempt = turn.messages[0].attempt
        was = recorded.provider or (attempt and attempt.provider) or self._meta.provider
        if self._meta.agent == "codex":
            # Its logs name a company or a gateway. It speaks Responses, as its models demand.
            was = "responses"
        name = changes.model or recorded.model or (attempt and attempt.model) or self._meta.model
        if not name:
            raise RetoldError("the recording does not say which model ran; name one with --model")
        # A gateway's own names, such as anthropic/claude-x on OpenAI's API, stay as they were sent.
        as_sent = not changes.model and was in SERVICES and turn.captured
        provider, model = (str(was), name) if as_sent else resolve(name, was)
        same_service = was in SERVICES and SERVICES[provider].base == SERVICES[was].base
        given = {
            "system_prompt": changes.system,
            "seed": changes.seed,
            "temperature": changes.temperature,
        }
        return replace(
            recorded,
            model=f"{provider}/{model}",
            provider=provider,
            effort=recorded.effort if same_service else None,
            tool_specs=tuple(self._tools(turn, provider)),
            settings=self._settings(recorded, provider),
            **rest(given),
        )

    def _settings(self, recorded: Config, provider: str) -> Json:
        given = settings_of(recorded, provider)
        self.withheld |= dict.fromkeys(name for name in _RUN_BY_PROVIDER if name in given)
        settings = rest(given, *_RUN_BY_PROVIDER)
        if provider == "anthropic" and self._caches:
            # The others cache unasked. Without this, the costs could not be compared.
            settings["cache_control"] = {"type": "ephemeral"}
        return {provider: settings} if settings else {}

    def _tools(self, turn: RecordedTurn, provider: str) -> Iterable[ToolSpec]:
        specs = {spec.name: spec for spec in turn.config.tool_specs}
        called = self._called[_key(turn)] if self._declared else self._calls
        for name in dict.fromkeys([*specs, *(() if turn.captured else called)]):
            spec = specs.get(name) or ToolSpec(name)
            native = [source for source in spec.extra or () if "tool" in own(spec, source)]
            # Only a call that the program answered shows that a provider does not run the tool.
            if native and name not in called:
                self.withheld[name] = None
            elif (
                provider in native or spec.parameters is not None or (turn.captured and not native)
            ):
                yield spec
            else:
                self.guessed[name] = None
                schema = _schema(self._calls.get(name, []))
                yield replace(spec, parameters=schema, extra=None if native else spec.extra)


def _key(turn: RecordedTurn) -> int:
    """Turns share the very object. Where there is none, only the model tells them apart."""
    message = turn.messages[0]
    return id(message.config) if message.config else hash(message.attempt and message.attempt.model)


def _schema(calls: list[Json]) -> Json:
    """Every argument that was ever given, with the type that it first had."""
    first: Json = {}
    for arguments in calls:
        first |= {k: v for k, v in arguments.items() if first.get(k) in (None, [])}
    return {"type": "object", "properties": {name: _type(value) for name, value in first.items()}}


def _type(value: Any) -> Json:
    if type(value) is list:
        return {"type": "array", "items": _type(value[0] if value else "")}
    return {"type": _TYPES.get(type(value), "string")}


_TAKE_A_SEED = ("openai", "gemini")
_NAMES_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Scene:
    """Turns to generate anew. All that came before the first is sent as it was recorded."""

    kind: Literal["replay", "steer", "denial"]
    turns: list[RecordedTurn]
    steer: Message | None = None
    """What to leave out."""
    denied: ToolCall | None = None
    """What the model should not ask for."""


@dataclass(frozen=True, slots=True)
class Plan:
    script: Script
    scenes: list[Scene]
    configs: Configs
    changes: Changes
    caveats: list[str]
    """What makes the comparison approximate."""

    @property
    def requests(self) -> Iterator[tuple[RecordedTurn, Config]]:
        """Of one trial, if it goes as the recording did."""
        return ((turn, self.configs.of(turn)) for scene in self.scenes for turn in scene.turns)


def plan_of(session: Session, changes: Changes, start: int = 0, probes: bool = False) -> Plan:
    script = script_of(session)
    if not script.turns:
        raise RetoldError(f"{session.path or 'the session'}: the model never answered in it")
    prompted = list(dropwhile(lambda turn: not any(turn.backwards()), script.turns))
    if not prompted:
        raise RetoldError(f"{session.path or 'the session'}: it lacks what the model was asked")
    turns = [turn for turn in prompted if turn.index + len(turn.messages) > start]
    if start < 0 or not turns:
        raise RetoldError(
            f"there is nothing to replay from message {start}: they count from 0, "
            f"and the model's last turn is message {script.turns[-1].index}"
        )
    scenes = list(_probes(turns)) if probes else [Scene("replay", turns)]
    configs = Configs(script, changes)
    played = list({turn.id: turn for scene in scenes for turn in scene.turns}.values())
    caveats = [*_of_configs(played, configs, changes), *_of_turns(played, scenes, session)]
    return Plan(script, scenes, configs, changes, caveats if played else [])


def _probes(turns: list[RecordedTurn]) -> Iterator[Scene]:
    """Each goes on to the end of its run."""
    for _, group in groupby(turns, lambda turn: turn.run):
        run = list(group)
        for at, turn in enumerate(run):
            if turn.steer:
                yield Scene("steer", run[at:], steer=turn.steer)
            for call in turn.calls:
                if call.status == "denied":
                    yield Scene("denial", run[at:], denied=call.block)


def _of_configs(turns: list[RecordedTurn], configs: Configs, changes: Changes) -> Iterator[str]:
    sent = list(map(configs.of, turns))
    if changes.system is None and any(not (t.config.system_prompt or t.captured) for t in turns):
        yield "No system prompt was recorded, so none is sent. Give one with --system."
    if configs.guessed:
        yield f"These tools' schemas were not recorded, and are guessed: {_some(configs.guessed)}."
    if configs.withheld:
        yield f"Left out, since the provider may run them for real: {_some(configs.withheld)}."
    if any(
        turn.config.effort and not config.effort for turn, config in zip(turns, sent, strict=True)
    ):
        yield "The recorded effort is another provider's, and is not sent."
    if not all(map(_is_pinned, sent)):
        yield "No seed or temperature of 0 pins the sampler, so a divergence may be chance."


def _of_turns(turns: list[RecordedTurn], scenes: list[Scene], session: Session) -> Iterator[str]:
    if any(turn.steer and turn.steer is not s.steer for s in scenes for turn in s.turns):
        yield "The person steered. That is sent at the same point, whatever the model now did."
    if any(turn.rewrite == "summarising" for turn in turns):
        yield "After a compaction the model reads the recorded summary, not one of the replay."
    if any(call.block.server for turn in turns for m in turn.messages for call in m.calls):
        yield "Calls that the provider ran itself are not compared."
    if session.subagents:
        yield "Subagents are not replayed: their results are recorded, and their cost left out."
    if any(problem.lost for problem in session.problems):
        yield "The recording is damaged, and may lack messages that the model saw."


def _is_pinned(config: Config) -> bool:
    return config.temperature == 0 or (config.seed is not None and config.provider in _TAKE_A_SEED)


def _some(names: dict[str, None]) -> str:
    more = len(names) - _NAMES_SHOWN
    shown = ", ".join(list(names)[:_NAMES_SHOWN])
    return f"{shown} and {more:,} more" if more > 0 else shown
