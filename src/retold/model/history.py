"""What the fold builds from events. Only the fold changes these; everything else reads them."""

import re
from datetime import datetime

import msgspec

from retold.model.blocks import Block, ToolCall, ToolResult, text_of
from retold.model.config import Config
from retold.model.events import ErrorKind, Gap, Origin, RewriteKind, Role, Standing
from retold.model.tools import Profile, Taint
from retold.model.usage import Usage
from retold.model.value import Json, Value


class Built(msgspec.Struct, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Records point down and never back up, so a session is freed as soon as it is dropped."""


class Request(Built):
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


class Call(Built):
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


class Message(Built):
    """What a person, a model, a tool or a harness said, and whether it still stands."""

    id: str
    role: Role
    origin: Origin
    content: list[Block]
    time: datetime | None = None
    standing: Standing = "current"
    config: Config | None = None
    """The config that it was really made under, which rewrites never change."""
    run: str | None = None
    attempt: Request | None = None
    calls: list[Call] = []
    """One for each `ToolCall` in `content`, in order."""
    extra: Json | None = None

    @property
    def text(self) -> str:
        # Providers cut a model's prose into blocks anywhere, even inside a word.
        return text_of(self.content, "" if self.role == "assistant" else "\n")

    @property
    def failed(self) -> bool:
        """Whether the request that gave it ended in an error."""
        return self.attempt is not None and self.attempt.error is not None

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


_CALL_IN_TEXT = re.compile(
    r"<(?:tool_call|tool_use|function_calls|function=|invoke name=|execute_\w+>|\|python_tag\|>)"
    r"|^Action Input:|\[TOOL_CALLS]",
    re.M,
)
_RESULT_IN_TEXT = re.compile(
    r"\s*(?:<(?:returncode|tool_response|tool_result|function_results|observation)>|Observation:"
    r"|OBSERVATION:|EXECUTION RESULT|\[TOOL_RESULTS]|\[\w+(?: for [^\n]{0,500})?\] Result:)"
)


def uses_tool_by_text(role: Role, content: list[Block]) -> bool:
    """Whether it is a call or a result of an agent that writes those as plain text."""
    if role == "assistant":
        return _CALL_IN_TEXT.search(text_of(content)) is not None
    return role == "user" and _RESULT_IN_TEXT.match(text_of(content)) is not None


BY_TEXT = Gap("its agent writes tool calls as plain text", ("calls",))
PAUSES = ("pause_turn", "compaction", "CONTINUATION", "queued", "in_progress")
"""The providers' words for a response after which the model has more to say."""

REASONS = {
    "refusal": "the model refused",
    "safety": "a safety filter blocked the exchange",
    "max_tokens": "the answer reached the limit on tokens",
    "context_window": "the model's context window was full",
    "malformed_call": "the model made a call that could not be read",
    "max_turns": "the run reached its limit on turns",
    "output_token_budget": "the run used up its budget of output tokens",
    "cost_budget": "the run used up its budget of cost",
    "loop": "the run was ended because it went in circles",
    "no_output": "the model gave no output",
    "incomplete": "the provider ended the answer before it was complete",
}
"""By stop cause. They are fixed words, so any view may show them."""

_WORDS = {
    "refusal": "refusal",
    "safety": """content_filter safety recitation blocklist prohibited_content spii model_armor
        jailbreak image_safety image_prohibited_content image_recitation guardrail_intervened
        prompt_blocked language escalation sensitive bio_policy cyber_policy moderation_blocked
        content_policy_violation image_content_policy_violation misalignment_policy_violation""",
    "max_tokens": "max_tokens length max_output_tokens",
    "context_window": "model_context_window_exceeded model_length",
    "malformed_call": "malformed_function_call unexpected_tool_call",
    "max_turns": "max_tool_calls too_many_tool_calls max_messages",
    "incomplete": """incomplete cancelled other image_other no_image malformed_response
        missing_thought_signature pup_limited_disabled reasoning_deadline_exceeded server_timeout
        insufficient_system_resource""",
}
_CAUSES = {word: cause for cause, words in _WORDS.items() for word in words.split()}


def cause_of(stop: str | None) -> str | None:
    """The stop cause that a provider's own word stands for. None for an ordinary end."""
    return _CAUSES.get(stop.lower()) if stop else None
