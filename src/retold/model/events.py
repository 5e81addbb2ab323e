"""Events: the facts that every source yields, and the lines of retold's own log.

These types are the log format. A later release may add an event, or a field with a default,
and nothing else: what users have stored must keep its meaning.
"""

from datetime import datetime
from typing import Any, Literal

from retold.model.blocks import Block, Citation, Part, Status, ToolResult
from retold.model.config import Config
from retold.model.episode import Episode
from retold.model.tools import Taint
from retold.model.usage import Totals, Usage
from retold.model.value import Json, Value

VERSION = 1

Role = Literal["user", "assistant", "system"]
Origin = Literal["person", "model", "tool", "harness", "summary"]
Standing = Literal["current", "compacted", "withdrawn", "inherited"]
ErrorKind = Literal["subject", "infra"]
RewriteKind = Literal["in_place", "truncating", "summarising"]
Outcome = Literal["completed", "failed", "stopped", "interrupted"]
"""A person stops a run. It is interrupted when its writer dies or is cancelled."""


class Parent(Value, frozen=True):
    """Where a session came from: the call that started a subagent, or the point of a fork."""

    session: str
    call: str | None = None
    fork: bool = False
    message: str | None = None
    """The last message that a fork took over, where that is known."""


class Meta(Value, frozen=True):
    """What a session is: its id, its program and where it came from."""

    id: str
    agent: str = "retold"
    """The program that ran the session, such as `claude-code`."""
    agent_version: str | None = None
    title: str | None = None
    created_at: datetime | None = None
    workspace: str | None = None
    provider: str | None = None
    model: str | None = None
    kind: str | None = None
    parent: Parent | None = None
    checkpointed: bool = False
    """The source states taint and outcomes itself, after each run, so neither is derived."""
    extra: Json | None = None
    extract: int | None = None
    """Set where this is one run cut from a longer session: its number there."""


class BaseEvent(Value, frozen=True, kw_only=True):
    seq: int = 0
    """Counts a log's lines from 1, so a gap reveals loss. Only a log's writer sets it."""
    time: datetime | None = None
    run: str | None = None
    """The run that was open, for those who read lines by hand. The fold works it out itself."""
    subagent: str | None = None
    """The id of the subagent that the fact is about. Unset, it is about the log's own session."""


class Header(BaseEvent, frozen=True, tag="header"):
    """Opens a session or a subagent. A later one replaces it."""

    format: Literal["retold"]
    version: int
    session: Meta


def header(meta: Meta, subagent: str | None = None) -> Header:
    return Header("retold", VERSION, meta, time=meta.created_at, subagent=subagent)


class Configured(BaseEvent, frozen=True, tag="config"):
    """The config for the requests that follow."""

    config: Config
    since: str | None = None
    """The message from which it already applied, where it became known late."""


class RunStarted(BaseEvent, frozen=True, tag="run_start"):
    """Optional: a person's prompt starts a run too. A run started here is pending until ended."""

    id: str
    channel: str = "default"


class RunEnded(BaseEvent, frozen=True, tag="run_end"):
    """How the open run ended, and what it produced."""

    status: Outcome | None = None
    """None where the source says only that the run is over."""
    error: str | None = None
    error_kind: ErrorKind = "subject"
    stop_cause: str | None = None
    metrics: dict[str, float] = {}
    files: dict[str, str] = {}
    outcome: Episode | None = None


class Said(BaseEvent, frozen=True, tag="message"):
    """A whole message. What a model sends arrives as a `Responded`, which also counts spend."""

    id: str
    content: list[Block]
    role: Role = "user"
    origin: Origin = "person"
    standing: Standing = "current"
    steering: bool = False
    """The person spoke during a run: it starts none, and travels with the latest results."""
    sent: list[int] | None = None
    """The blocks that reach the model, if not all do. With none, it is in the history alone."""
    extra: Json | None = None


class Responded(BaseEvent, frozen=True, tag="response"):
    """One attempt at a model request, or more about it: content appends, other facts replace.

    Its message has the same id, and exists once there is content, or a `stop` with no error.
    """

    id: str
    content: list[Block] = []
    model: str | None = None
    response_id: str | None = None
    usage: Usage | None = None
    stop: str | None = None
    """The provider's own word for why it stopped."""
    error: str | None = None
    error_kind: ErrorKind | None = None
    provider: str | None = None
    standing: Standing | None = None
    """`withdrawn` takes back an attempt that is retried; `inherited` marks a copy."""
    aside: bool = False
    """Billed but no part of the conversation, as a title or a summary is. It has no message."""
    requests: int | None = None
    """How many requests `usage` sums, where the source has no figures for each."""
    extra: Json | None = None


class Delta(BaseEvent, frozen=True, tag="delta"):
    """More text for a text or reasoning block.

    Prose may only grow at its message's end: after a tool call it needs a new block. That is
    what keeps a live chat, which can only append, in the order of the finished one.
    """

    message: str
    index: int
    text: str


class Amended(BaseEvent, frozen=True, tag="amend"):
    """Late facts about one block. Citations append, `extra` merges, and the others replace."""

    message: str
    index: int
    arguments: Any = None
    raw: str | None = None
    signature: str | None = None
    citations: tuple[Citation, ...] = ()
    extra: Json | None = None
    block: Block | None = None
    """Replaces the whole block."""


class Returned(BaseEvent, frozen=True, tag="result"):
    """A tool's result. All the results of one turn form one message, named by the first `id`."""

    id: str
    result: ToolResult
    standing: Standing = "current"


class ResultAmended(BaseEvent, frozen=True, tag="amend_result"):
    """Late facts about a call's latest result."""

    call: str
    status: Status | None = None
    content: str | list[Part] | None = None


class Emitted(BaseEvent, frozen=True, tag="data"):
    """A payload for the chat to show at this point. The model does not see it."""

    tool: str
    payload: Json


class Insert(Value, frozen=True):
    """A message that a rewrite puts at index `at` of the new convo."""

    at: int
    id: str
    content: list[Block] | None = None
    """None brings back the message that already has this id."""
    role: Role = "user"
    origin: Origin = "summary"


class Rewritten(BaseEvent, frozen=True, tag="rewrite"):
    """An edit of the convo by message id, applied in the order of these fields."""

    kind: RewriteKind
    back_to: str | None = None
    """Return to the convo as it stood just after this message. `""` is the empty convo."""
    drop: list[str] = []
    edit: dict[str, list[Block]] = {}
    insert: list[Insert] = []


class Tainted(BaseEvent, frozen=True, tag="taint"):
    """Adds to the taint, and vouches for every message so far."""

    taint: Taint


class Totalled(BaseEvent, frozen=True, tag="totals"):
    """The source's own totals for the session."""

    totals: Totals


class Stated(BaseEvent, frozen=True, tag="stated"):
    """What a transcript says of the session that its messages cannot. A later one replaces it."""

    more_turns: int = 0
    """Beyond those that its messages show. It is negative where they show more."""
    more_calls: int = 0
    """Beyond those that are named."""
    calls: list[str] | None = None
    """The tools that it says were called, in order, if its messages say otherwise."""
    more_steps: int | None = 0
    """None if it told of no steps: its messages only stand for an answer and the names of tools."""
    first_token_ms: int | None = None
    output: list[Json] = []
    metadata: Json = {}
    debug: list[Any] = []
    """A transcript's `events`, which are never scored."""


class Exchanged(BaseEvent, frozen=True, tag="exchange"):
    """The provider's bytes for one attempt, kept for playback. The fold never looks inside."""

    attempt: str
    fingerprint: str
    data: str
    """Compressed, then base64."""


class Gap(BaseEvent, frozen=True, tag="gap"):
    """What the source may not show. As an event it covers every run, earlier and later."""

    reason: str
    hides: tuple[Literal["calls", "requests"], ...] = ("calls", "requests")


def in_words(gaps: list[Gap]) -> str:
    hidden = " or ".join(sorted({what for gap in gaps for what in gap.hides}))
    more = f", and {len(gaps) - 1:,} more" if len(gaps) > 1 else ""
    return f"{hidden} may be missing ({gaps[0].reason}{more})"


class Problem(BaseEvent, frozen=True, tag="problem"):
    """Something in the input that was damaged, repaired or not understood."""

    kind: Literal["damaged", "repaired", "unknown", "missing", "unfinished"]
    """`unfinished` is the last line of a live log: nothing is lost, but taint fails closed."""
    message: str
    file: str | None = None
    line: int | None = None
    lost: bool = False
    """A record may be gone. That leaves a gap in its run, and false taint becomes unknown."""
    record: Any = None
    """The record that was not understood, so that a copy of the session still has it."""

    def __str__(self) -> str:
        where = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return f"{where}: {self.message}" if where else self.message


Event = (
    Header
    | Configured
    | RunStarted
    | RunEnded
    | Said
    | Responded
    | Delta
    | Amended
    | Returned
    | ResultAmended
    | Emitted
    | Rewritten
    | Tainted
    | Totalled
    | Exchanged
    | Problem
    | Gap
    | Stated
)
