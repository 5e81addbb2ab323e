"""The config of each replayed request: the recorded one, the user's changes, and no real tool."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from retold.client import SERVICES, resolve
from retold.errors import RetoldError
from retold.model.config import Config, ToolSpec
from retold.model.value import Json, Value
from retold.providers.wire import own, rest, settings_of
from retold.replaying.calls import arguments_of
from retold.replaying.script import Script, Turn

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

    def of(self, turn: Turn) -> Config:
        if (key := _key(turn)) not in self._made:
            self._made[key] = self._changed(turn)
        return self._made[key]

    def _changed(self, turn: Turn) -> Config:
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

    def _tools(self, turn: Turn, provider: str) -> Iterable[ToolSpec]:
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


def _key(turn: Turn) -> int:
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
