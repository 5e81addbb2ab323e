"""What the fold builds from events. Only the fold changes these; everything else reads them."""

from datetime import datetime

import msgspec

from retold.model.blocks import Block, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.events import ErrorKind, Origin, RewriteKind, Role, Standing
from retold.model.taint import Taint
from retold.model.tools import Profile
from retold.model.usage import Usage
from retold.model.value import Json, Value


class Record(msgspec.Struct, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Records point down and never back up, so a session is freed as soon as it is dropped."""


class Attempt(Record):
    """One request to a model, whatever came of it."""

    id: str
    time: datetime | None = None
    model: str | None = None
    provider: str | None = None
    response_id: str | None = None
    usage: Usage | None = None
    stop: str | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    requests: int = 1
    aside: bool = False
    inherited: bool = False
    answered: bool = False
    """It has a message."""


class Call(Record):
    """A tool call joined with its results."""

    block: ToolCall
    profile: Profile
    taint: Taint
    """What had been read when the call was made."""
    emit: bool
    results: list[ToolResult]

    @property
    def status(self) -> str:
        return self.results[-1].status if self.results else "pending"


class Message(Record):
    id: str
    role: Role
    origin: Origin
    content: list[Block]
    time: datetime | None = None
    standing: Standing = "current"
    config: Config | None = None
    """The config that it was really made under, which rewrites never change."""
    run: str | None = None
    attempt: Attempt | None = None
    calls: list[Call] = []
    """One for each `ToolCall` in `content`, in order."""
    extra: Json | None = None

    @property
    def text(self) -> str:
        # Providers cut a model's prose into blocks anywhere, even inside a word.
        return text_of(self.content, "" if self.role == "assistant" else "\n")

    @property
    def counts(self) -> bool:
        """Whether it is this session's own work and still stands."""
        return self.standing == "current" or self.standing == "compacted"


class Datum(Value, frozen=True):
    """An emitted payload, and how far the model's latest message had got when it came."""

    tool: str
    payload: Json
    message: str | None = None
    blocks: int = 0
    characters: int = 0
    """Of the last of those blocks, which may have grown since."""


class Rewrite(Value, frozen=True):
    """A rewrite as it was applied."""

    kind: RewriteKind
    after: str | None
    """The last message of the history at that time."""
    removed: int
    time: datetime | None = None
    summary: str = ""
    """The text that it added to messages which stayed."""
