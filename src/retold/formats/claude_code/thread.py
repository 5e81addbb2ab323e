"""One thread of a Claude Code log, the main one or a subagent's, as events.

The lines form a tree, but nearly every fork is only parallel results or progress lines. So they
are taken in file order, and the tree is asked one thing: does this prompt go back?
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from retold.formats.claude_code.records import Line, WireMessage, blocks_of, parts_of
from retold.model import events as e
from retold.model.blocks import Block, Text, ToolResult, text_of
from retold.model.config import Config
from retold.model.usage import Usage
from retold.model.value import moment

# The harness writes these in the person's name.
_INTERRUPTED = "[Request interrupted by user"
_HARNESS = (
    *("<command-name>", "<local-command-", "<bash-input>", "<bash-stdout>", "<bash-stderr>"),
    *("<task-notification>", "<user-memory-input>", "<teammate-message"),
    *("Caveat: The messages below", _INTERRUPTED),
)

_SLASH_COMMAND = re.compile(
    r"(?:<command-message>[^<]*</command-message>\s*)?<command-name>([^<]*)</command-name>\s*"
    r"(?:<command-message>[^<]*</command-message>\s*)?(?:<command-args>(.*)</command-args>\s*)?",
    re.DOTALL,
)


class Thread:
    def __init__(self, subagent: str | None, parent: "Thread | None" = None) -> None:
        self.subagent, self._parent = subagent, parent
        self.said = False
        self.nodes: dict[str | None, tuple[str, int]] = {}
        """For each line, the latest message at that point, and the input that it follows from."""
        self._tip = ("", 0)
        self._inputs = 0
        """Counts prompts, commands and compactions."""
        self._linked = False
        self._config = Config()
        self._permission_mode: str | None = None
        self._prompt: str | None = None
        """The prompt that no response has answered yet."""
        self._responses: dict[str | None, tuple[str, str | None, Usage | None]] = {}
        self._openings: dict[str | None, list[Block]] = {}
        """What each response began with."""

    def events(self, line: Line, text: bytes, id: str, copied: bool) -> Iterator[e.Event]:
        time = moment(line.timestamp)
        standing: e.Standing = "inherited" if copied else "current"
        kind, message = line.type, line.message
        before = self._tip
        self._linked = self._linked or bool(line.parent_uuid)
        if kind == "assistant" and type(message) is WireMessage:
            if message.model == "<synthetic>" or line.is_api_error_message:
                yield from self._notice(line, blocks_of(message.content, text), id, time, standing)
            else:
                yield from self._response(line, message, text, id, time, standing)
        elif kind == "user" and type(message) is WireMessage:
            yield from self._user(line, blocks_of(message.content, text), id, time, standing)
        elif kind == "attachment" and line.attachment and line.attachment.type == "queued_command":
            blocks: list[Block] = [*parts_of(line.attachment.prompt)]
            typed = line.attachment.command_mode in (None, "prompt") and not _is_harness(blocks)
            origin: e.Origin = "person" if typed else "harness"
            yield self._say(e.Said(id, blocks, "user", origin, standing, typed), time)
        elif line.subtype == "compact_boundary":
            self._inputs += 1
            self._tip = ("", self._inputs)
            yield e.Rewritten("summarising", back_to="", time=time, subagent=self.subagent)
        elif line.subtype == "api_error":
            yield self._failure(id, _api_error(line.error), None, time, standing)
        # A line that adds no message stands where its parent does.
        self.nodes[id] = (
            self._tip if self._tip is not before else self.nodes.get(line.parent_uuid, before)
        )

    def continue_as_another_session(self) -> None:
        """Its first line has no parent, and takes back nothing of what was copied before it."""
        self._linked = False

    def _response(
        self,
        line: Line,
        message: WireMessage,
        text: bytes,
        id: str,
        time: datetime | None,
        standing: e.Standing,
    ) -> Iterator[e.Event]:
        # Where `stop_reason` is null, the output count is the one from the stream's start.
        unfinished = message.stop_reason is None
        usage = message.usage.usage(line.cost_usd, unfinished) if message.usage else None
        content = blocks_of(message.content, text)
        known = self._responses.get(message.id) if message.id else None
        if known and _is_same(known[1], known[2], line.request_id, usage):
            id = known[0]
            if known[2] and usage and usage.lower_bound and not known[2].lower_bound:
                usage = (
                    replace(usage, lower_bound=False)
                    if usage.output_tokens >= known[2].output_tokens
                    else known[2]
                )
            yield e.Responded(
                id,
                content,
                None,
                None,
                usage,
                message.stop_reason,
                time=time,
                subagent=self.subagent,
            )
        else:
            config = self._config
            effort = line.effort if isinstance(line.effort, str) else None
            now = (message.model, line.version, self._permission_mode, effort, line.cwd)
            if now != (
                config.model,
                config.agent_version,
                config.permission_mode,
                config.effort,
                config.workspace,
            ):
                self._config = Config(
                    message.model,
                    "anthropic",
                    effort=effort,
                    permission_mode=self._permission_mode,
                    workspace=line.cwd,
                    agent_version=line.version,
                )
                yield e.Configured(self._config, self._prompt, time=time, subagent=self.subagent)
            self._prompt = None
            self.said = True
            self._openings[message.id] = content
            if self._parent and message.id and self._parent._made(message.id, content, usage):
                standing = "inherited"
            yield e.Responded(
                id,
                content,
                message.model,
                message.id,
                usage,
                message.stop_reason or (None if content else "unknown"),
                standing=None if standing == "current" else standing,
                time=time,
                subagent=self.subagent,
            )
        self._responses[message.id] = (id, line.request_id, usage)
        self._tip = (id, self._inputs)

    def _made(self, id: str, content: list[Block], usage: Usage | None) -> bool:
        """A subagent may open with its parent's responses, under new line and request ids."""
        return self._openings.get(id) == content and _is_same(
            None, self._responses[id][2], None, usage
        )

    def _user(
        self, line: Line, blocks: list[Block], id: str, time: datetime | None, standing: e.Standing
    ) -> Iterator[e.Event]:
        self._permission_mode = line.permission_mode or self._permission_mode
        rest: list[Block] = []
        for index, block in enumerate(blocks):
            if type(block) is ToolResult:
                name = f"{id}.{index}" if index else id
                self._tip = (name, self._inputs)
                yield e.Returned(name, block, standing, time=time, subagent=self.subagent)
            else:
                rest.append(block)
        if not rest:
            return
        steering = len(rest) < len(blocks)
        origin: e.Origin = "person"
        if line.is_compact_summary:
            origin = "summary"
        elif line.is_meta or _is_harness(rest):
            origin = "harness"
        if not steering and (origin == "person" or _is_command(rest)):
            # A real branch is two inputs under one parent. That may be no line at all.
            root = ("", 0) if self._linked and line.parent_uuid is None else None
            parent = self.nodes.get(line.parent_uuid, root)
            if parent and parent[1] != self._tip[1]:
                yield e.Rewritten("truncating", parent[0], time=time, subagent=self.subagent)
            self._inputs += 1
            self._prompt = id if origin == "person" else None
        name = f"{id}.said" if steering else id
        yield self._say(
            e.Said(name, [*map(_as_typed, rest)], "user", origin, standing, steering), time
        )
        if standing == "current" and text_of(rest[:1]).startswith(_INTERRUPTED):
            yield e.RunEnded(stop_cause="interrupted", time=time, subagent=self.subagent)

    def _notice(
        self, line: Line, blocks: list[Block], id: str, time: datetime | None, standing: e.Standing
    ) -> Iterator[e.Event]:
        """A reply that Claude Code made up itself is no model turn."""
        if line.is_api_error_message:
            yield self._failure(id, text_of(blocks), line.error, time, standing)
        else:
            yield e.Said(
                id,
                blocks,
                "assistant",
                "harness",
                standing,
                sent=[],
                time=time,
                subagent=self.subagent,
            )

    def _failure(
        self, id: str, error: str, code: object, time: datetime | None, standing: e.Standing
    ) -> e.Responded:
        from retold.formats.faults import failed

        return replace(
            failed(id, error, code), standing=standing, time=time, subagent=self.subagent
        )

    def _say(self, said: e.Said, time: datetime | None) -> e.Said:
        self.said = True
        self._tip = (said.id, self._inputs)
        return replace(said, time=time, subagent=self.subagent)


def _is_same(
    request: str | None, usage: Usage | None, new_request: str | None, new: Usage | None
) -> bool:
    """Whether a line continues the response that has its message id. Gateways reuse ids."""
    if request and new_request:
        return request == new_request
    return (
        usage is None
        or new is None
        or (
            (usage.input_tokens, usage.cache_read_tokens)
            == (new.input_tokens, new.cache_read_tokens)
        )
    )


def _as_typed(block: Block) -> Block:
    """A slash command is stored in tags."""
    found = type(block) is Text and _SLASH_COMMAND.fullmatch(block.text)
    return Text(" ".join(filter(None, found.groups()))) if found else block


def _is_harness(blocks: list[Block]) -> bool:
    return text_of(blocks[:1]).startswith(_HARNESS)


def _is_command(blocks: list[Block]) -> bool:
    return text_of(blocks[:1]).startswith(
        ("<local-command-caveat>", "<command-name>", "<bash-input>")
    )


def _api_error(error: Any) -> str:
    status = error.get("status") if isinstance(error, dict) else None
    while isinstance(error, dict) and "message" not in error and "error" in error:
        error = error["error"]
    text = error.get("message") if isinstance(error, dict) else error
    return " ".join(str(part) for part in ("API Error:", status, text) if part)
