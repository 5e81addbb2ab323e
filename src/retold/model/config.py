"""What a model was asked under: everything in a request but the messages."""

from retold.model.tools import Capabilities, Kind
from retold.model.value import Json, Value


class ToolSpec(Value, frozen=True):
    """A tool that the model is offered, and what it can do."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    """The JSON Schema of its arguments."""
    kind: Kind | None = None
    capabilities: Capabilities | None = None
    """None where they were not declared; they are then inferred."""
    emit: bool = False
    """Its arguments are its result: a chat shows them as data, and not as a tool."""
    extra: Json | None = None


class Config(Value, frozen=True):
    """The model, system prompt, tools and settings under which requests are made."""

    model: str | None = None
    provider: str | None = None
    system_prompt: str | None = None
    tool_specs: tuple[ToolSpec, ...] = ()
    effort: str | None = None
    temperature: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    permission_mode: str | None = None
    workspace: str | None = None
    agent_version: str | None = None
    settings: Json = {}
    """Every other setting, under its source's own name."""

    @property
    def tools(self) -> list[str]:
        """The tools' names, in the order in which they were sent."""
        return [spec.name for spec in self.tool_specs]
