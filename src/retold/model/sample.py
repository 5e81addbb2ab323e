"""One case of an eval."""

from typing import Any

from retold.model.blocks import Block, Status, Text, text_of
from retold.model.events import Role
from retold.model.transcript import OutputPart
from retold.model.value import Json, Value

Dialogue = list[dict[str, str]]
"""Each message is `{"role": "user" or "assistant", "content": text}`."""


class Earlier(Value, frozen=True):
    """A message from before a sample's input."""

    role: Role
    content: str | list[Block]

    @property
    def blocks(self) -> list[Block]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


class RecordedCall(Value, frozen=True):
    """What a tool answered, so that a subject need not run it."""

    name: str
    arguments: Json = {}
    result: str = ""
    status: Status = "ok"


class Sample(Value, frozen=True):
    """One input to an eval, and what is expected of it."""

    id: str
    input: str | list[str]
    """What the person says, as it was given: one message or several."""
    expected: Any = None
    attachments: list[OutputPart] = []
    files: dict[str, str] = {}
    tags: list[str] = []
    metadata: Json = {}
    earlier: list[Earlier] = []
    recorded_calls: list[RecordedCall] = []

    @property
    def turns(self) -> list[str]:
        """The input as a list of messages."""
        return [self.input] if isinstance(self.input, str) else self.input

    @property
    def prompt(self) -> str:
        """The whole input as one text."""
        return "\n".join(self.turns)

    @property
    def conversation(self) -> Dialogue:
        """What was said in the earlier messages, without the calls and their results."""
        return [
            {"role": message.role, "content": text}
            for message in self.earlier
            if (text := text_of(message.blocks, "" if message.role == "assistant" else "\n"))
        ]
