"""One case of an eval."""

from typing import Any

import msgspec

from retold.model.parts import Part
from retold.model.value import Json, Value


class Sample(Value, frozen=True):
    id: str
    input: str | list[str]
    """What the person says. One string is kept as a list of one."""
    expected: Any = None
    attachments: list[Part] = []
    files: dict[str, str] = {}
    tags: list[str] = []
    metadata: Json = {}

    def __post_init__(self) -> None:
        if isinstance(self.input, str):
            msgspec.structs.force_setattr(self, "input", [self.input])

    @property
    def prompt(self) -> str:
        """The whole input as one text."""
        return "\n".join(self.input)
