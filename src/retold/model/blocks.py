"""The pieces of a message, in the order in which they were written.

`extra` holds what only the block's own provider or format understands, keyed by that name,
such as `{"anthropic": {"encrypted_content": ...}}`. No view reads it; a resend or export may.
"""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from retold.model.tools import Kind, Taint
from retold.model.value import Json, Value

Status = Literal["ok", "error", "denied", "unknown"]
"""`denied` is a refusal by a person or a policy: the tool did not run. `unknown` is a result whose
source does not say how it went."""


class Citation(Value, frozen=True):
    """A source that a text or a search names."""

    url: str | None = None
    """None where a document is cited and not a page."""
    title: str | None = None
    extra: Json | None = None


class Text(Value, frozen=True, tag="text"):
    """Prose, with the sources that it cites."""

    text: str
    citations: tuple[Citation, ...] = ()
    extra: Json | None = None


class Reasoning(Value, frozen=True, tag="reasoning"):
    """A model's thinking, with what its provider needs to take it back."""

    text: str
    signature: str | None = None
    """Proof of origin. Only the provider that made it accepts it back."""
    provider: str | None = None
    extra: Json | None = None


class Media(Value, frozen=True, tag="media"):
    """An image, a sound or a file, held as base64 `data` or named by `uri`."""

    media_type: str
    data: str | None = None
    uri: str | None = None
    name: str | None = None
    extra: Json | None = None


class ToolCall(Value, frozen=True, tag="tool_call"):
    """A request to run a tool."""

    id: str
    name: str
    arguments: Any = None
    """Parsed JSON. None while it is still streaming, or where there is only `raw`."""
    raw: str | None = None
    """The model's own text, kept when that is not JSON: free-form input, or broken."""
    kind: Kind | None = None
    """Given only where the name alone would mislead."""
    server: bool = False
    """The provider ran it, and its result is in an assistant message."""
    extra: Json | None = None
    name_only: bool = False
    """Its source says that the tool was called, and not with what."""

    @property
    def input(self) -> Any:
        """What the tool was given, parsed or not."""
        return self.arguments if self.raw is None else self.raw


class Opaque(Value, frozen=True, tag="opaque"):
    """A block that retold does not understand, kept as its source wrote it."""

    source: str
    data: Any


Part = Text | Media | Opaque


class ToolResult(Value, frozen=True, tag="tool_result"):
    """What a tool returned."""

    call: str | None
    """The id of the call that it answers. None for an observation that answers no call."""
    content: str | list[Part] = ""
    status: Status = "ok"
    trust: Taint | None = None
    """What reading it adds to the taint. Without a label, the tool's capabilities decide."""
    citations: tuple[Citation, ...] = ()
    """The pages that a search found."""
    duration_ms: int | None = None
    extra: Json | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else text_of(self.content, "\n")


Block = Text | Reasoning | Media | ToolCall | ToolResult | Opaque


def text_of(blocks: Iterable[Block], between: str = "") -> str:
    return between.join([block.text for block in blocks if type(block) is Text])


def parse_arguments(text: str) -> tuple[Any, str | None]:
    """`(arguments, raw)` for a call whose arguments came as JSON text, which may be broken."""
    if not text.strip():
        return {}, None
    try:
        arguments = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None, text
    return (None, text) if arguments is None else (arguments, None)
