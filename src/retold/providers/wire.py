"""What the four wire formats share: a request as retold sees it, and helpers to read and write one.

Whatever only one provider understands is kept under that provider's name, in a block's `extra`
or a config's `settings`, and is sent back to that provider alone.
"""

import re
from collections.abc import Iterable
from hashlib import sha1
from typing import Any

import msgspec

from retold.model.blocks import Block, Citation, Media, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.events import Origin, Role, Said
from retold.model.secrets import Masker
from retold.model.value import Json, Value, json_text, loads

MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading JSON of an unexpected shape raises."""

MADE_UP = "retold_"
FAILED = ("error", "denied")
"""The statuses that a model is told are errors. One that is unknown was not sent as one."""

# They differ between requests that are made under the same config.
_NOT_SETTINGS = ("stream", "stream_options", "cache_control", "previous_response_id")
_CREDENTIAL = re.compile(
    r"(?i)(?:extra_?)?headers|authorization(?:_?token)?|auth_?config|authentication"
    r"|.*(?:api[_-]?key(?:_?string)?|access[_-]?token|secret(?:s|_access_key)?|password)"
)
_URL_SECRETS = re.compile(r"(?<=://)[^/@]*@|[?#].*")
_ORIGINS: dict[Role, Origin] = {"user": "person", "assistant": "model", "system": "harness"}


class RequestBody(Value, frozen=True):
    config: Config
    messages: list[Said]
    """Their ids are only their places in the request."""
    stream: bool = False
    previous: str | None = None
    """The response that it follows. The provider holds the messages up to there."""


def made_up_id(*place: object) -> str:
    """An id for a call that came without one, which every provider accepts."""
    return MADE_UP + sha1(repr(place).encode(), usedforsecurity=False).hexdigest()[:16]


def rest(given: Json, *read: str) -> Json:
    """What is left of an object without these keys, its nulls and its cache marker."""
    return {
        key: value
        for key, value in given.items()
        if key not in read and value is not None and key != "cache_control"
    }


def kept(provider: str, given: Json, *read: str) -> Json | None:
    """The `extra` that keeps the rest of an object."""
    return {provider: left} if (left := rest(given, *read)) else None


def own(
    holder: Text | Reasoning | Media | ToolCall | ToolResult | Citation | ToolSpec, provider: str
) -> Json:
    """What was kept for this provider."""
    return object_at(holder.extra, provider)


def object_at(holder: Json | None, key: str) -> Json:
    found = holder and holder.get(key)
    return found if isinstance(found, dict) else {}


def string(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def count(counts: Any, *path: str) -> int:
    for key in path:
        counts = counts.get(key) if isinstance(counts, dict) else None
    return int(counts) if isinstance(counts, int | float) and counts > 0 else 0


def listed(value: Any) -> list[Any]:
    """Where a list is expected, providers also take one element, or nothing."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json_text(value)


def as_value(text: str) -> Any:
    """What the text says in JSON, or else the text itself."""
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return text


def media_at(url: str, media_type: str, name: Any = None, extra: Json | None = None) -> Media:
    if match := re.match(r"data:([^;,]+)[^,]*;base64,", url):
        return Media(match[1], url[match.end() :], name=string(name), extra=extra)
    return Media(media_type, uri=url, name=string(name), extra=extra)


def url_of(media: Media) -> str:
    return media.uri or f"data:{media.media_type};base64,{media.data}"


def is_fetchable(media: Media) -> bool:
    """Whether a provider can get at it: a path on somebody's disk is no use."""
    return bool(media.data or (media.uri or "").startswith(("http://", "https://")))


def is_picture(media: Media) -> bool:
    kinds = ("image/png", "image/jpeg", "image/gif", "image/webp")
    return media.media_type in kinds or (media.media_type.startswith("image/") and not media.data)


def messages_of(turns: Iterable[tuple[Role, list[Block]]]) -> list[Said]:
    """Numbered messages. Results are set apart from prose, and each call gets an id."""
    messages: list[Said] = []
    nameless: list[ToolCall] = []

    def say(content: list[Block], role: Role, origin: Origin) -> None:
        messages.append(Said(str(len(messages)), content, role, origin))

    for role, content in turns:
        if role == "assistant":
            nameless = []
            for index, block in enumerate(content):
                if type(block) is ToolCall and not block.id:
                    id = made_up_id(len(messages), index)
                    content[index] = block = msgspec.structs.replace(block, id=id)
                    nameless.append(block)
        elif results := [block for block in content if type(block) is ToolResult]:
            if not messages or messages[-1].origin != "tool":
                say([], "user", "tool")
            messages[-1].content.extend([_paired(result, nameless) for result in results])
            if not (content := [block for block in content if type(block) is not ToolResult]):
                continue
        say(content, role, _ORIGINS[role])
    return messages


def _paired(result: ToolResult, nameless: list[ToolCall]) -> ToolResult:
    """A result without an id answers the first open call of its tool, or else the first."""
    if not nameless:
        return result
    name = own(result, "gemini").get("name")
    call = next((call for call in nameless if call.name == name), nameless[0])
    if result.call and name is None:
        return result
    nameless.remove(call)
    return msgspec.structs.replace(result, call=call.id)


def config_of(provider: str, settings: Json, tools: Iterable[ToolSpec], **known: Any) -> Config:
    """A config whose fields are of the right types, and which holds no credentials."""
    left = without_credentials({k: v for k, v in rest(settings, *_NOT_SETTINGS).items() if v != {}})
    config = msgspec.convert({k: v for k, v in known.items() if v != ""}, Config, strict=False)
    return msgspec.structs.replace(
        config,
        provider=provider,
        tool_specs=tuple(tools),
        settings={provider: left} if left else {},
    )


def settings_of(config: Config, provider: str) -> Json:
    return object_at(config.settings, provider)


def function_spec(provider: str, given: Json, schema: str, *read: str) -> ToolSpec:
    parameters = given.get(schema)
    return ToolSpec(
        str(given["name"]),
        string(given.get("description")) or None,
        parameters if isinstance(parameters, dict) else None,
        extra=kept(provider, given, "name", "description", schema, *read),
    )


def native_spec(provider: str, name: Any, tool: Json) -> ToolSpec:
    """A tool that only its provider can define, such as a search. It is kept whole."""
    return ToolSpec(str(name), extra={provider: {"tool": without_credentials(rest(tool))}})


def tools_of(config: Config, provider: str, schema: str) -> tuple[list[Json], list[Json]]:
    """The functions to declare, with their schemas under this key, and the native tools."""
    functions, natives = [], []
    for spec in config.tool_specs:
        mine, extras = own(spec, provider), (spec.extra or {}).values()
        if own(spec, "retold").get("unsent"):
            continue
        if "tool" in mine:
            natives.append(mine["tool"])
        elif not any(isinstance(extra, dict) and "tool" in extra for extra in extras):
            parameters = spec.parameters or {"type": "object", "properties": {}}
            named = {"name": tool_name(spec.name), "description": spec.description}
            functions.append(rest(named | {schema: parameters} | mine))
    return functions, natives


def tool_name(name: str) -> str:
    """The nearest name that every provider accepts."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "unnamed"


def without_credentials(value: Any) -> Any:
    """Settings without the fields that hold keys, as those of a remote MCP server do."""
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        return Masker().text(_URL_SECRETS.sub("", value))
    if not isinstance(value, dict):
        return value
    return {
        # A schema's properties are the user's names, and hold no values.
        key: item if key == "properties" else without_credentials(item)
        for key, item in value.items()
        if not _CREDENTIAL.fullmatch(key[-40:])
    }
