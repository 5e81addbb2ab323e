"""Gemini CLI's records as events: their shapes, the edits that they make, and the messages left."""

import re
from collections.abc import Hashable, Iterator
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.agents.gemini import layout
from retold.formats.agents.gemini.layout import KINDS, claims
from retold.formats.helpers import (
    cut_short,
    failed,
    no_messages,
    refused_link,
    split_context,
    stamped,
    subagent_events,
    unknown,
)
from retold.formats.protocol import Resumable
from retold.formats.source import LineDecoder, Misfit, Source, not_understood, whole_record
from retold.model import events as e
from retold.model.blocks import (
    Block,
    Media,
    Opaque,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolResult,
    text_of,
)
from retold.model.config import Config
from retold.model.history import cause_of
from retold.model.tools import profile_of, strings_in
from retold.model.usage import Usage
from retold.model.value import Json, Shape, moment
from retold.providers.gemini import NAME, read_part
from retold.providers.wire import MISSHAPEN, listed

_DENIED = re.compile(r"User (?:denied|did not allow)|denied by policy", re.IGNORECASE)
_SHELL = "run_shell_command"
_KILLED = re.compile(r"(?:<untrusted_context>\s*)?Command was (?:automatically )?cancelled")
_TRAILER = re.compile(
    r"(?:^|\n)(?:Exit Code: -?[1-9]\d*|Signal: (?!\(none\)|0\b)\w+)"
    r"(?:\n(?:Signal|Error|Background PIDs|Process Group PGID): .*)*"
    r"\s*(?:</untrusted_context>\s*)?$"
)
"""The last lines of a failed command's result, which is logged as a success."""
_NOTICES = {
    "truncated due to token limits": "MAX_TOKENS",
    "due to safety reasons": "SAFETY",
    "due to recitation policy": "RECITATION",
    "due to forbidden terms": "BLOCKLIST",
    "due to prohibited content": "PROHIBITED_CONTENT",
    "due to sensitive personally identifiable": "SPII",
    "due to image safety": "IMAGE_SAFETY",
    "due to prohibited image content": "IMAGE_PROHIBITED_CONTENT",
    "due to malformed function call": "MALFORMED_FUNCTION_CALL",
    "due to unexpected tool call": "UNEXPECTED_TOOL_CALL",
}
_LIMITS = {
    "reached the maximum number of turns": "max_turns",
    "A potential loop was detected": "loop",
    "might exceed the remaining context window": "context_window",
}


class Tokens(Shape):
    input: int | None = None
    output: int | None = None
    cached: int | None = None
    thoughts: int | None = None
    tool: int | None = None

    def usage(self) -> Usage:
        return Usage(
            (self.input or 0) + (self.tool or 0),
            (self.output or 0) + (self.thoughts or 0),
            self.cached or 0,
            reasoning_tokens=self.thoughts or 0,
            lower_bound=self.input is None or self.output is None,
        )


class Thought(Shape):
    subject: str | None = None
    description: str | None = None


class GeminiCall(Shape, rename="camel"):
    id: str = ""
    name: str = ""
    args: Any = None
    status: str | None = None
    result: Any = None
    timestamp: Any = None
    agent_id: str | None = None


class GeminiMessage(Shape, rename="camel"):
    id: str = ""
    type: str | None = None
    timestamp: Any = None
    content: Any = None
    thoughts: list[Thought] | None = None
    tokens: Tokens | None = None
    model: str | None = None
    tool_calls: list[GeminiCall] | None = None

    @property
    def parts(self) -> list[Any]:
        return listed(self.content)

    @property
    def text(self) -> str:
        return "".join([block.text for block in map(_block, self.parts) if type(block) is Text])


class Head(Shape, rename="camel"):
    session_id: str | None = None
    start_time: Any = None
    summary: str | None = None
    kind: str | None = None
    messages: list[GeminiMessage] | None = None


class GeminiPatch(GeminiMessage):
    """With an id, it is itself an update."""

    updates: list[GeminiMessage] = []
    remove_ids: list[str] = []
    order_ids: list[str] | None = None


class GeminiLine(GeminiMessage):
    """A message, the header, or an edit."""

    session_id: str | None = None
    set: Head | None = msgspec.field(default=None, name="$set")
    rewind_to: str | None = msgspec.field(default=None, name="$rewindTo")
    patch: GeminiPatch | None = msgspec.field(default=None, name="$patch")


LINES = LineDecoder[GeminiLine](GeminiLine, claims)


def blocks_of(message: GeminiMessage) -> list[Block]:
    """Thoughts and calls may be in `content` as well as in their own fields, which win."""
    thoughts = [
        Reasoning(f"**{t.subject}** {t.description or ''}" if t.subject else t.description or "")
        for t in message.thoughts or ()
    ]
    calls = [ToolCall(call.id, call.name, call.args or {}) for call in message.tool_calls or ()]
    ids = {call.id for call in calls}
    content = [
        block
        for block in map(_block, message.parts)
        if block
        and not (type(block) is Reasoning and thoughts)
        and not (type(block) is ToolCall and calls and (block.id in ids or not block.id))
    ]
    return [*thoughts, *content, *calls]


def results_in(parts: Any) -> list[ToolResult]:
    return [block for block in map(_block, listed(parts)) if type(block) is ToolResult]


def result_of(call: GeminiCall) -> ToolResult | None:
    """A call's record may hold the responses to all the calls of its turn."""
    if call.result is None and call.status not in ("success", "error", "cancelled"):
        return None
    results = results_in(call.result)
    own = next((r for r in results if r.call == call.id), results[0] if results else None)
    result = replace(own, call=call.id) if own else ToolResult(call.id)
    beside = [b for b in map(_block, listed(call.result)) if isinstance(b, Text | Media | Opaque)]
    if beside:
        content = [Text(result.content)] if isinstance(result.content, str) else result.content
        result = replace(result, content=[*content, *beside] if own else beside)
    return with_status(result, call.name, call.status)


def with_status(result: ToolResult, tool: str | None, logged: str | None) -> ToolResult:
    """A response itself says only if it is an error. That it went well is its call's to say."""
    if result.status in ("error", "denied"):
        return result
    status: Status = "ok" if logged == "success" else "unknown"
    if logged in ("error", "cancelled") or (tool == _SHELL and _command_failed(result.text)):
        status = "error"
    return replace(result, status=status)


def _command_failed(text: str) -> bool:
    return bool(_KILLED.match(text) or _TRAILER.search(text[-1000:]))


def stop_in(notice: str) -> tuple[str | None, str | None]:
    """Why a notice says that the run was cut short: Gemini's word for it, if any, and the cause."""
    word = next((word for words, word in _NOTICES.items() if words in notice[:200]), None)
    limit = next((cause for words, cause in _LIMITS.items() if words in notice[:200]), None)
    return word, cause_of(word) or limit


def unknown_in(blocks: list[Block]) -> list[Any]:
    """The parts of a reply that retold does not know. Any of them may be a call."""
    kept = (block.data for block in blocks if type(block) is Opaque)
    harmless = {"thought", "thoughtSignature", "text"}
    return [part for part in kept if isinstance(part, dict) and not part.keys() <= harmless]


def _block(part: Any) -> Block | None:
    try:
        block = read_part(part)
    except MISSHAPEN:
        return Opaque(NAME, part)
    if type(block) is ToolResult and block.status == "error" and _DENIED.search(block.text[:200]):
        return replace(block, status="denied")
    return None if type(block) is Text and not block.text else block


_THANKS = "Got it. Thanks for the additional context!"


class Reshaped(NamedTuple):
    """The list of messages became this one, other than by growing."""

    ids: list[str]
    rewound: bool = False


class Edits(Resumable):
    """A log's edits, applied, and what happened in which order.

    Only the latest version of each message is held, so memory does not grow with the snapshots.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.head = Head()
        self.messages: dict[str, GeminiMessage] = {}
        self.steps: list[str | Reshaped | e.Problem] = []
        """An id stands for that message's being added."""
        self.live: dict[str, None] = {}

    def __iter__(self) -> Iterator[e.Event]:
        return GeminiReader(self.read_on(), None, set()).read()

    def read_on(self) -> "Edits":
        source = self.source
        first = next(filter(bytes.strip, islice(source.lines(), 10)), b"")
        if first.decode("utf-8-sig", "replace").strip() == "{" and type(source.document) is dict:
            self._take_document(source.document, None)
            return self
        for number, text, line in source.appended(LINES):
            if isinstance(line, e.Problem):
                self.steps.append(line)
            elif isinstance(line, Misfit):
                self._misfit(line, number)
            elif line.set:
                self.set(line.set)
            elif line.rewind_to is not None:
                self.rewind(line.rewind_to)
            elif line.patch:
                self.patch(line.patch, number)
            elif line.id and line.type in KINDS:
                self.put(line)
            elif line.session_id:
                self._take_document(whole_record(text), number)
            else:
                self._misfit(Misfit(whole_record(text), ""), number)
        return self

    def put(self, message: GeminiMessage) -> None:
        known = self.messages.get(message.id)
        self._merge(message)
        if known and message.tool_calls:
            self.messages[message.id].tool_calls = message.tool_calls
        if message.id not in self.live:
            self.live[message.id] = None
            self.steps.append(Reshaped(list(self.live)) if known else message.id)

    def set(self, head: Head) -> None:
        self.head = Head(
            head.session_id or self.head.session_id,
            self.head.start_time or head.start_time,
            head.summary or self.head.summary,
            head.kind or self.head.kind,
        )
        if head.messages is None:
            return
        ids = list(dict.fromkeys(message.id for message in head.messages))
        added = ids[len(self.live) :]
        grows = ids[: len(self.live)] == list(self.live) and self.messages.keys().isdisjoint(added)
        for message in head.messages:
            self._merge(message)
        if grows:
            self.steps += added
            self.live = dict.fromkeys(ids)
        else:
            self._reshape(ids)

    def rewind(self, id: str) -> None:
        """Gemini CLI itself takes an id that it does not know to mean the very start."""
        ids = list(self.live)
        self._reshape(ids[: ids.index(id)] if id in self.live else [], rewound=True)

    def patch(self, patch: GeminiPatch, line: int) -> None:
        for update in (patch, *patch.updates):
            if update.id in self.messages:
                self._merge(update)
            elif update.id:
                message = f"message {update.id} is updated, but is not in the log"
                self.steps.append(self.source.missing(message, lost=True, line=line))
        removed = set(patch.remove_ids)
        # Those that a new order leaves out come before it.
        order = dict.fromkeys(id for id in patch.order_ids or () if id in self.live)
        ids = [*(id for id in self.live if id not in order), *order]
        ids = [id for id in ids if id not in removed]
        if ids == list(self.live):
            return
        # Compression first appends its summary and copies of the messages that it keeps.
        steps = (step for step in reversed(self.steps) if not isinstance(step, e.Problem))
        added = (self.messages[id] if isinstance(id, str) else None for id in steps)
        latest = [m for m in takewhile(lambda m: m and not m.tokens, added) if m]
        if summary := summary_in(latest[::-1]):
            at = self.steps.index(summary)
            self.steps[at:] = [step for step in self.steps[at:] if isinstance(step, e.Problem)]
        self._reshape(ids)

    def _reshape(self, ids: list[str], rewound: bool = False) -> None:
        self.live = dict.fromkeys(ids)
        self.steps.append(Reshaped(ids, rewound))

    def _merge(self, new: GeminiMessage) -> None:
        """A later version may lack the tokens, and may have its tools' outputs masked."""
        if (old := self.messages.get(new.id)) is None:
            self.messages[new.id] = new
            return
        calls = {call.id: call for call in old.tool_calls or ()}
        for call in new.tool_calls or ():
            known = calls.get(call.id)
            if known is None or known.result is None:
                calls[call.id] = (
                    call if call.name or not known else replace(known, result=call.result)
                )
        old.content = old.content if new.content is None else new.content
        old.thoughts = new.thoughts or old.thoughts
        old.tokens = new.tokens or old.tokens
        old.model = new.model or old.model
        old.tool_calls = list(calls.values())

    def _take_document(self, document: Json, line: int | None) -> None:
        """The header, and any messages in it, one by one so that a bad one costs only itself."""
        given = document.get("messages")
        for value in [document | {"messages": None}, *(given if isinstance(given, list) else ())]:
            try:
                if isinstance(value, dict) and "sessionId" in value:
                    self.set(msgspec.convert(value, Head, strict=False))
                elif (message := msgspec.convert(value, GeminiMessage, strict=False)).type in KINDS:
                    self.put(replace(message, id=message.id or f"message-{len(self.messages)}"))
                else:
                    self._misfit(Misfit(value, ""), line)
            except msgspec.ValidationError as error:
                self._misfit(Misfit(value, str(error)), line)

    def _misfit(self, found: Misfit, line: int | None) -> None:
        if claims(found.value):
            problem = not_understood(found, "Gemini CLI", self.source.name, line)
            self.steps.append(replace(problem, lost=True))
        else:
            is_message = isinstance(found.value, dict) and "type" in found.value
            self.steps.append(unknown(found.value, self.source, line, is_message))


def is_summary(message: GeminiMessage) -> bool:
    return message.type == "user" and "</state_snapshot>" in message.text


def summary_in(messages: list[GeminiMessage]) -> str | None:
    """The id of a compression's summary. Its tag may be missing, but thanks always follow."""
    for message, after in pairwise([*messages, GeminiMessage()]):
        if is_summary(message) or (after.text == _THANKS and not after.tokens):
            return message.id
    return None


_CONTEXT = ("<session_context>", "This is the Gemini CLI. We are setting up the context")
_HARNESS = (
    *_CONTEXT,
    *("System: Please continue.", "[System: ", "- **Workspace Directories:**"),
    *("I ran the following shell command:\n```", "Background execution update:"),
    *("Here is the user's editor context as", "Here is a summary of changes in the user's editor"),
    "User has manually exited Plan Mode.",
)
_ADDED = re.compile(r"(?:\s*<(hook_context|loaded_context)>.*?</\1>)+", re.DOTALL)
_FILES = "--- Content from referenced files ---"
_CANCELLED = ("Request cancelled.", "User cancelled the request.")
_INVALID = re.compile(r"params\b|Tool .* not found")
_PLACEHOLDER = "[The previous response was interrupted before it completed.]"
_WORKSPACE = re.compile(r"(?:Workspace Directories:\*\*\s+- |working in the directory: )(.+)")


class GeminiReader:
    def __init__(self, edits: Edits, parent: e.Parent | None, visited: set[Path]) -> None:
        """With a parent, the file is read as that session's subagent."""
        self.edits, self.visited = edits, visited
        self.source = source = edits.source
        visited.add(source.path.absolute())
        self.meta = _meta(self.edits, source, parent)
        self.subagent = self.meta.id if parent else None
        self.children = layout.children(source.path)
        self.made: dict[str, list[str]] = {}
        """For each of Gemini's messages, the ids of ours: a reply brings its results."""
        self.convo: list[str] = []
        self.open_calls: dict[str | None, None] = {}
        self.calls: dict[str | None, str] = {}
        """The tool of each call so far."""
        self.returned: list[Block] = []
        """The parts of the latest reply's results."""
        self.model: str | None = None
        self.prompt: str | None = None
        self.last_reply: str | None = None
        self.at_work = False
        self.stop: GeminiMessage | None = None
        """The notice that the person stopped the run, whose partial answer may be logged later."""
        self.read_subagents: set[str] = set()
        messages = self.edits.messages.values()
        self.named = {call.agent_id for m in messages for call in m.tool_calls or ()}
        self.answered = {m.id for m, after in pairwise(messages) if after.type == "gemini"}

    def read(self) -> Iterator[e.Event]:
        return stamped(self._events(), self.subagent)

    def _events(self) -> Iterator[e.Event]:
        yield e.header(self.meta)
        for step in self.edits.steps:
            if isinstance(step, str):
                yield from self._add(step)
            else:
                yield from self._reshape(step) if isinstance(step, Reshaped) else [step]
        yield from self._stopped()
        for id in list(self.children):
            yield from self._subagent(id, None)
        for link in layout.links_out(self.source.path):
            yield from refused_link(self.source, link, layout.id_of(link) in self.named)
        if not self.edits.messages:
            yield no_messages(self.source, self.subagent)

    def _add(self, id: str) -> Iterator[e.Event]:
        message = self.edits.messages[id]
        made = self.made[id] = []
        if message.type not in KINDS or (message.tool_calls and message.type != "gemini"):
            yield unknown(msgspec.to_builtins(message), self.source, None, among_calls=True)
        elif message.type == "user":
            yield from self._input(message, made)
        elif message.type == "gemini" and (message.tokens or message.text != _PLACEHOLDER):
            yield from self._reply(message, made)
        elif message.type == "error" and "API Error" in message.text:
            yield replace(failed(id, message.text), time=moment(message.timestamp))
        elif message.text:
            yield from self._notice(message)
        self.convo += made

    def _notice(self, message: GeminiMessage) -> Iterator[e.Event]:
        time, text = moment(message.timestamp), message.text
        yield e.Said(message.id, [Text(text)], "system", "harness", sent=[], time=time)
        word, cause = stop_in(text)
        if self.at_work and text.strip() in _CANCELLED:
            self.stop = message
        elif self.at_work and cause:
            if word and self.last_reply:
                yield e.Responded(self.last_reply, stop=word, time=time)
            yield e.RunEnded(stop_cause=cause, time=time)

    def _stopped(self) -> Iterator[e.Event]:
        if self.stop:
            yield e.RunEnded("stopped", stop_cause="interrupted", time=moment(self.stop.timestamp))
            self.stop, self.at_work = None, False

    def _reply(self, message: GeminiMessage, made: list[str]) -> Iterator[e.Event]:
        time, blocks = moment(message.timestamp), blocks_of(message)
        if message.model and message.model != self.model:
            self.model = message.model
            config = Config(message.model, "gemini", workspace=self.meta.workspace)
            yield e.Configured(config, self.prompt, time=time)
        self.prompt, self.last_reply, self.at_work = None, message.id, True
        usage = message.tokens.usage() if message.tokens else None
        yield e.Responded(message.id, blocks, message.model, usage=usage, time=time)
        if blocks:
            made.append(message.id)
        self.open_calls = {block.id: None for block in blocks if type(block) is ToolCall}
        self.calls.update((block.id, block.name) for block in blocks if type(block) is ToolCall)
        for part in unknown_in(blocks):
            yield unknown(part, self.source, None, among_calls=True)
        self.returned = []
        for at, call in enumerate(message.tool_calls or ()):
            if call.agent_id:
                yield from self._subagent(call.agent_id, call)
            elif _delegates(call.name):
                yield from self._unnamed_subagent(call)
            if result := result_of(call):
                id = f"{message.id}.{at}"
                made[1:] = made[1:] or [id]
                self.open_calls.pop(call.id, None)
                self.returned += [] if isinstance(result.content, str) else result.content
                yield e.Returned(id, result, time=moment(call.timestamp))
        recorded = {call.id for call in message.tool_calls or ()}
        for block in blocks:
            if type(block) is ToolCall and block.id not in recorded and _delegates(block.name):
                yield from self._unnamed_subagent(GeminiCall(block.id, block.name, block.arguments))

    def _input(self, message: GeminiMessage, made: list[str]) -> Iterator[e.Event]:
        time, blocks = moment(message.timestamp), blocks_of(message)
        results = [block for block in blocks if type(block) is ToolResult]
        for at, result in enumerate(results):
            # Most are repeats of what the call's own record said.
            call = result.call or next(iter(self.open_calls), None)
            if call in self.open_calls or (call and call not in self.calls):
                self.open_calls.pop(call, None)
                self.prompt = None
                id = f"{message.id}.{at}"
                made[:] = made or [id]
                result = with_status(result, self.calls.get(call), None)
                yield e.Returned(id, replace(result, call=call), time=time)
        if results:
            blocks = [b for b in blocks if type(b) is not ToolResult and b not in self.returned]
        if not blocks:
            return
        typed, context = _typed(blocks)
        origin = "harness" if results else self._origin(message, typed)
        if not results:
            yield from self._stopped()
        if origin == "person":
            self.prompt, self.last_reply, self.at_work = message.id, None, True
        else:
            typed, context = blocks, []
        made.append(message.id)
        yield e.Said(message.id, typed, "user", origin, steering=bool(results), time=time)
        if context:
            made.append(f"{message.id}.context")
            yield e.Said(made[-1], context, "user", "harness", time=time)

    def _origin(self, message: GeminiMessage, typed: list[Block]) -> e.Origin:
        if is_summary(message):
            return "summary"
        text = text_of(typed).lstrip()
        escape = text.startswith("!") and message.id not in self.answered
        return "harness" if not typed or escape or text.startswith(_HARNESS) else "person"

    def _reshape(self, step: Reshaped) -> Iterator[e.Event]:
        messages = self.edits.messages
        new = [id for id in step.ids if id not in self.made]
        summarising = summary_in([messages[id] for id in new])
        self._match_copies(new, step.ids)
        inserted = {
            id for id in new if summarising and id not in self.made and not messages[id].tokens
        }
        for id in inserted:
            self.made[id] = [id]
        wanted = list(dict.fromkeys(own for id in step.ids for own in self.made.get(id, ())))
        staying = set(wanted) & set(self.convo)
        if [id for id in self.convo if id in staying] != [id for id in wanted if id in staying]:
            staying = set()
        dropped = [id for id in self.convo if id not in staying]
        inserts = [
            _insert(at, messages[id], id == summarising) if id in inserted else e.Insert(at, id)
            for at, id in enumerate(wanted)
            if id not in staying
        ]
        cut = step.rewound or wanted == self.convo[: len(wanted)]
        self.convo = wanted
        if dropped or inserts:
            kind: e.RewriteKind = (
                "summarising" if summarising else "truncating" if cut else "in_place"
            )
            time = moment(messages[new[0]].timestamp) if new else None
            yield e.Rewritten(kind, drop=dropped, insert=inserts, time=time)
        for id in new:
            if id not in self.made:
                yield from self._add(id)

    def _match_copies(self, new: list[str], kept: list[str]) -> None:
        """Messages that are kept come back under new ids. Each stands for the one it copies."""
        messages, convo, ids = self.edits.messages, set(self.convo), set(kept)
        originals: dict[Hashable, list[str]] = {}
        for id, made in self.made.items() if new else ():
            if id not in ids and convo.issuperset(made):
                originals.setdefault(_likeness(messages[id]), []).append(id)
        for id in reversed(new):
            if messages[id].tokens:
                continue
            if found := originals.get(_likeness(messages[id])):
                self.made[id] = self.made[found.pop()]
            elif results_in(messages[id].content):
                self.made[id] = []

    def _unnamed_subagent(self, call: GeminiCall) -> Iterator[e.Event]:
        """The file that has this call's task, or else the earliest that no call names."""
        result = result_of(call)
        if result and (result.status == "denied" or _INVALID.match(result.text)):
            return
        task = max(strings_in(call.args), key=len, default="")
        unnamed = [id for id in self.children if id not in self.named]
        if unnamed:
            yield from self._subagent(min(unnamed, key=lambda id: self._fit(id, task)), call)
        else:
            message = f"no log was found of the subagent that call {call.id} started"
            yield self.source.missing(message, lost=True)

    def _fit(self, id: str, task: str) -> tuple[bool, str]:
        try:
            edits = Edits(Source(self.children[id])).read_on()
        except (OSError, EOFError, Unreadable):
            return True, ""
        has_task = any(task in m.text for m in edits.messages.values() if m.type == "user")
        return not has_task, str(edits.head.start_time)

    def _subagent(self, id: str, call: GeminiCall | None) -> Iterator[e.Event]:
        if id in self.read_subagents:
            return
        self.read_subagents.add(id)

        def read(source: Source) -> Iterator[e.Event]:
            parent = e.Parent(self.meta.id, call.id if call else None)
            yield from (child := GeminiReader(Edits(source).read_on(), parent, self.visited)).read()
            if call and call.status == "success" and _ends_in_mid_run(child.edits):
                yield cut_short(self.source, child.meta.id)

        if (path := self.children.pop(id, None)) not in self.visited:
            yield from subagent_events(id, path, read, self.source, self.subagent)


def _ends_in_mid_run(edits: Edits) -> bool:
    """A subagent ends with an answer, or with the call that hands one in."""
    replies = [message for message in edits.messages.values() if message.type == "gemini"]
    if not replies:
        return bool(edits.messages)
    calls = [block.name for block in blocks_of(replies[-1]) if type(block) is ToolCall]
    return "complete_task" not in calls if calls else not replies[-1].text


def _delegates(tool: str) -> bool:
    return profile_of(tool, None).kind == "agent"


def _typed(blocks: list[Block]) -> tuple[list[Block], list[Block]]:
    """What the person typed, and what hooks and the files that they named added to it."""
    marks = (at for at, b in enumerate(blocks) if type(b) is Text and b.text.strip() == _FILES)
    end = next(marks, len(blocks))
    typed, context = split_context(blocks[:end], _ADDED)
    return typed, context + blocks[end:]


def _insert(at: int, message: GeminiMessage, summary: bool) -> e.Insert:
    """The summary, or the thanks for it, which the model never wrote."""
    role: e.Role = "assistant" if message.type == "gemini" else "user"
    origin: e.Origin = "summary" if summary else "harness"
    return e.Insert(at, message.id, blocks_of(message), role, origin)


def _likeness(message: GeminiMessage) -> Hashable:
    blocks = blocks_of(message)
    calls = tuple(block.id for block in blocks if type(block) is ToolCall)
    results = tuple(block.call for block in blocks if type(block) is ToolResult)
    return message.type, calls or results or message.text.strip()


def _meta(edits: Edits, source: Source, parent: e.Parent | None) -> e.Meta:
    head = edits.head
    if parent is None and head.kind == "subagent" and layout.owner(source.path):
        parent = e.Parent(source.path.absolute().parent.name)
    contexts = (m.text for m in edits.messages.values() if m.type == "user")
    named = (_WORKSPACE.search(text) for text in contexts if text.startswith(_CONTEXT))
    workspace = next((match[1].strip() for match in named if match), None)
    return e.Meta(
        head.session_id or source.stem,
        "gemini-cli",
        title=head.summary,
        created_at=moment(head.start_time),
        workspace=workspace,
        provider="gemini",
        parent=parent,
    )
