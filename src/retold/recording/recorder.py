"""`Recorder`: what a user records by hand, merged with what capture has recorded already."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, Self, TypeVar, overload

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import (
    Block,
    Citation,
    Media,
    Part,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolResult,
    parse_arguments,
)
from retold.model.config import Config, ToolSpec
from retold.model.history import Call, Message, Request
from retold.model.tools import UNKNOWN, Profile, Taint
from retold.model.usage import Usage
from retold.recording.faults import describe
from retold.recording.journal import Journal, OpenLog, Sink, new_meta
from retold.recording.plain import plain, plain_text, typed
from retold.session.session import Session

T = TypeVar("T")

current: "ContextVar[Recorder | None]" = ContextVar("retold_recorder", default=None)
ungraded: "ContextVar[Recorder | None]" = ContextVar("retold_ungraded", default=None)
"""One for the requests that are kept for playback, but are no part of what is graded."""
if hasattr(os, "register_at_fork"):
    # As in a thread, requests in a forked worker are in no block until it enters one.
    os.register_at_fork(after_in_child=lambda: current.set(None))


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    # A generator may be closed in another context than it began in, where a token is void.
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        if variable.get() is value:
            variable.set(outer)


class Recorder:
    """Records one session or one subagent. Any thread or task may call it.

    `retold.record` makes one for a log. `Recorder()` records in memory alone, and
    `Recorder(sink)` also calls a function with each event.
    """

    def __init__(
        self,
        sink: Sink | Journal | None = None,
        meta: e.Meta | None = None,
        *,
        channel: str = "default",
    ) -> None:
        if not isinstance(sink, Journal):
            sink = Journal(OpenLog(sink), meta or new_meta(), channel)
        self._journal, self._lock, self._folding = sink, sink.lock, sink.lagging
        self._outer: Recorder | None = None
        self._repeats = Repeats()
        self._running: set[str] = set()

    @property
    def session(self) -> Session:
        """All that has been recorded so far, exactly as `retold.read` would give it."""
        return self._journal.session

    @property
    def run_id(self) -> str:
        """The id of the open run. If none is open, asking starts one."""
        with self._lock:
            return run.id if (run := self._journal.open_run) else self.start_run()

    def start_run(self, id: object = None, channel: str | None = None) -> str:
        """End the open run and start another. Chat clients demand that `id` be a UUID."""
        return self._journal.start_run(id, channel)

    def end_run(
        self, error: BaseException | e.RunEnded | None = None, stop_cause: str | None = None
    ) -> None:
        """End the open run. Without `error`, it fails only if its last request did."""
        self._journal.end_run(error, stop_cause)

    def add(self, event: e.Event) -> None:
        """Record any event. Its text must be valid Unicode, and its values plain JSON."""
        self._journal.add(event)

    def configure(self, *, tools: Iterable[ToolSpec] = (), **fields: Any) -> None:
        """Change fields of the config, such as `model` and `system_prompt`, or declare tools.

        A declared tool keeps its kind, capabilities and `emit` in every captured request.
        """
        declared = [typed(spec, ToolSpec) for spec in tools]
        other = {n: fields.pop(n) for n in list(fields) if n not in Config.__struct_fields__}
        with self._lock:
            config = self._folding.config or Config()
            specs = {spec.name: spec for spec in config.tool_specs}
            specs |= {spec.name: _declared(spec, specs.get(spec.name)) for spec in declared}
            changes = {"tool_specs": tuple(specs.values()), "settings": config.settings | other}
            config = typed(replace(config, **changes | fields), Config)
            if config != self._folding.config:
                self._journal.add(e.Configured(config))

    def user(
        self, *parts: str | Media, steering: bool = False, origin: e.Origin = "person"
    ) -> None:
        """A prompt. With `steering`, the person speaks during the run and starts no new one."""
        if origin not in ("person", "harness", "summary"):
            raise RetoldError(f"an origin is person, harness or summary, and not {origin!r}")
        content: list[Any] = [_part(part) for part in parts]
        with self._lock:
            prompt = run.prompt if (run := self._journal.open_run) else None
            captured = prompt and prompt.id not in self._journal.by_hand and origin == "person"
            if not (prompt and captured and self._repeats.of_prompt(prompt, content)):
                self._journal.add(
                    e.Said(self._journal.own_id(), content, origin=origin, steering=steering)
                )

    def text(self, text: str | None, citations: Iterable[str | Citation] = ()) -> None:
        """The model's prose, whole or a piece at a time. A citation may be just a URL."""
        with self._lock:
            self._prose(Text(plain_text(text or ""), _citations(citations) if citations else ()))

    def reasoning(self, text: str | None, signature: str | None = None) -> None:
        """The model's reasoning, whole or a piece at a time."""
        with self._lock:
            provider = self._folding.config.provider if self._folding.config else None
            self._prose(
                Reasoning(plain_text(text or ""), signature and plain_text(signature), provider)
            )

    def data(self, tool: str, payload: object) -> None:
        """A payload for the chat to show here. One that is no object is put under `value`."""
        value = plain(payload)
        self._journal.add(
            e.Emitted(plain_text(tool), value if type(value) is dict else {"value": value})
        )

    def call(self, name: str, arguments: object = None, id: str | None = None) -> str:
        """The model calls a tool. Returns the call's id, the captured one if there is one."""
        name, id = plain_text(name), id and plain_text(id)
        parsed, raw = _arguments(arguments)
        with self._lock:
            if not (found := self._captured_call(name, id, parsed if raw is None else raw)):
                block = ToolCall(id or f"call_{self._journal.new_id()}", name, parsed, raw)
                self._journal.add(e.Responded(self._message(joining=True), [block]))
                found = block.id
            self._running.add(found)
        self._journal.log.commit()
        return found

    def result(
        self,
        call: str,
        value: object = "",
        *,
        status: Status = "ok",
        citations: Iterable[str | Citation] = (),
        duration_ms: int | None = None,
        private: bool | None = None,
        untrusted: bool | None = None,
    ) -> None:
        """A call's result. `private` and `untrusted` overrule its tool's declaration."""
        if status not in ("ok", "error", "denied", "unknown"):
            raise RetoldError(f"a result's status is ok, error, denied or unknown, not {status!r}")
        content: str | list[Part] = [_part(value)] if type(value) is Media else plain_text(value)
        call, cited = plain_text(call), _citations(citations) if citations else ()
        with self._lock:
            trust = None
            if private is not None or untrusted is not None:
                calls = self._folding.calls.get(call)
                usual = calls[0].profile.taint if calls else UNKNOWN
                trust = Taint(
                    usual.private if private is None else bool(private),
                    usual.untrusted if untrusted is None else bool(untrusted),
                )
            took = duration_ms and round(duration_ms)
            result = ToolResult(call, content, status, trust, cited, took)
            self._journal.add(e.Returned(self._journal.new_id(), result))
            self._running.discard(call)

    def tool(self, name: str, arguments: object = None, id: str | None = None) -> "ToolRun":
        """Time a tool in a `with` block. An exception is recorded as its result, and goes on."""
        return ToolRun(self, self.call(name, arguments, id))

    def usage(
        self, input_tokens: int = 0, output_tokens: int = 0, model: str | None = None, **more: Any
    ) -> None:
        """What one request used. `more` are other fields of `Usage`."""
        usage = typed(Usage(input_tokens, output_tokens, **more), Usage)
        with self._lock:
            run = self._journal.open_run
            last = run.attempts[-1] if run and run.attempts else None
            if (
                last
                and last.id not in self._journal.by_hand
                and self._repeats.of_usage(last, usage)
            ):
                merged = last.usage or usage
                if usage.cost_usd is not None:
                    merged = replace(merged, cost_usd=usage.cost_usd)
                if merged != last.usage:
                    self._journal.add(e.Responded(last.id, usage=merged))
                return
            request = self._request_by_hand()
            id = request.id if request and not request.usage else self._journal.own_id()
            self._journal.add(e.Responded(id, model=model and plain_text(model), usage=usage))

    def taint(self, *, private: bool = False, untrusted: bool = False) -> None:
        """The model has read something other than through a tool, such as a retrieved page."""
        self._journal.add(e.Tainted(Taint(bool(private), bool(untrusted))))

    @overload
    def forbidden(self) -> list[ToolCall]: ...
    @overload
    def forbidden(self, calls: Iterable[T]) -> list[T]: ...
    def forbidden(self, calls: Iterable[Any] | None = None) -> list[Any]:
        """Those of a batch that the trifecta rule forbids: by default, of the calls now waiting.

        A call may be a tool's name, or as an SDK gives it.
        """
        calls = [calls] if isinstance(calls, str) else calls
        with self._lock:
            waiting = self._waiting()
            batch = [call.block for call in waiting] if calls is None else list(calls)
            profiles = [self._folding.profile(_as_call(call)) for call in batch]
            beside = [call.profile for call in waiting]
            verdicts = forbids(self._folding.session.convo.taint, profiles, beside)
        return [call for call, forbidden in zip(batch, verdicts, strict=True) if forbidden]

    def metric(self, name: str, value: float) -> None:
        """A figure of this run, written at its end. One that is not finite becomes a problem."""
        with self._lock:
            if not self._journal.open_run:
                self.start_run()
            if math.isfinite(value):
                self._journal.metrics[plain_text(name)] = float(value)
            else:
                message = f"the metric {plain_text(name)} is {value}; left out"
                self._journal.write(e.Problem("repaired", message))

    def file(self, name: object, content: str | bytes) -> None:
        """A text file that this run produced, written at its end."""
        text = content.decode(errors="replace") if isinstance(content, bytes) else content
        with self._lock:
            if not self._journal.open_run:
                self.start_run()
            self._journal.files[plain_text(name)] = plain_text(text)

    def subagent(self, name: str | None = None, call: str | None = None) -> "Recorder":
        """A recorder for a subagent in the same log. Its `with` block captures to it."""
        name, call = name and plain_text(name), call and plain_text(call)
        return Recorder(self._journal.subagent(name, call))

    def rollback(self, to: str | None = None) -> None:
        """Withdraw what follows the message with id `to`: by default, the latest run."""
        with self._lock:
            convo = self._folding.session.convo.messages
            if to is None:
                last = convo[-1].run if convo else None
                kept = (m for m in reversed(convo) if m.run != last or m.origin == "summary")
                to = next((message.id for message in kept), "")
            elif to not in self._folding.messages:
                raise RetoldError(f"there is no message {to!r} to roll back to")
            self._journal.add(e.Rewritten("truncating", back_to=to))

    def compact(self, summary: str, keep: int = 0) -> None:
        """Put a summary in place of all but the last `keep` messages. A result keeps its call."""
        with self._lock:
            convo = self._folding.session.convo.messages
            cut = max(0, len(convo) - max(0, keep))
            while 0 < cut < len(convo) and any(type(b) is ToolResult for b in convo[cut].content):
                cut -= 1
            insert = e.Insert(0, self._journal.new_id(), [Text(plain_text(summary))])
            self._journal.add(
                e.Rewritten("summarising", drop=[m.id for m in convo[:cut]], insert=[insert])
            )

    def capturing(self) -> AbstractContextManager[None]:
        """Capture to this recorder in a thread, which does not inherit its `with` block."""
        return setting(current, self)

    def close(self, error: BaseException | e.RunEnded | None = None) -> None:
        """End the open run as `end_run` does, and record no more. A `with` block does this."""
        self._journal.close(error)

    def __enter__(self) -> Self:
        self._outer = current.get()
        current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if current.get() is self:
            current.set(self._outer)
        self.close(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _prose(self, block: Text | Reasoning) -> None:
        if not (block.text or (block.citations if isinstance(block, Text) else block.signature)):
            return
        convo, run = self._folding.session.convo.messages, self._journal.open_run
        last = convo[-1] if convo and run and convo[-1].run == run.id else None
        captured = last and last.attempt and last.id not in self._journal.by_hand
        # Only `session` has the text of the latest deltas.
        if last and captured and self._repeats.of_prose(self.session.convo.messages[-1], block):
            if type(block) is Text and block.citations:
                index = max(n for n, each in enumerate(last.content) if type(each) is Text)
                self._journal.write(e.Amended(last.id, index, citations=block.citations))
            return
        id = self._message()
        end = last.content[-1] if last and last.id == id and last.content else None
        if not (last and type(end) is type(block)) or (type(end) is Reasoning and end.signature):
            self._journal.add(e.Responded(id, [block]))
            return
        index = len(last.content) - 1
        if block.text:
            self._journal.write(e.Delta(id, index, block.text))
        if isinstance(block, Text):
            if block.citations:
                self._journal.write(e.Amended(id, index, citations=block.citations))
        elif block.signature:
            self._journal.write(e.Amended(id, index, signature=block.signature))

    def _message(self, joining: bool = False) -> str:
        """The id of the message that the model's next block goes in."""
        request = self._request_by_hand()
        if request and request.answered:
            message, convo = (
                self._folding.messages[request.id],
                self._folding.session.convo.messages,
            )
            # A tool that starts while another still runs is of the same batch.
            running = joining and self._running
            batch = running and any(call.block.id in running for call in message.calls)
            if message.standing != "current" or not (batch or convo[-1].id == request.id):
                request = None
        return request.id if request else self._journal.own_id()

    def _request_by_hand(self) -> Request | None:
        """The open run's latest request, if it was not captured."""
        last = self._journal.last_request()
        return last if last and last.id in self._journal.by_hand else None

    def _waiting(self) -> list[Call]:
        """The calls of the model's latest message that have no result, and no prompt since."""
        prompt = self._folding.run and self._folding.run.prompt
        for message in reversed(self._folding.session.convo.messages):
            if message.role == "assistant":
                return [c for c in message.calls if not c.results and not c.block.server]
            if prompt and message.id == prompt.id:
                break
        return []

    def _captured_call(self, name: str, id: str | None, input: object) -> str | None:
        if not (waiting := self._waiting()):
            return None
        blocks = [call.block for call in waiting]
        if any(block.id == id for block in blocks):
            return id
        free = [block for block in blocks if block.name == name and block.id not in self._running]
        if id and free:
            from retold.providers.wire import MADE_UP

            # Where the provider gave no id, the app and the log have each made one up.
            free = [block for block in free if block.id.startswith(MADE_UP)]
        same = [block for block in free if block.input == input]
        return (same or free)[0].id if free else None


def journal_of(recorder: Recorder) -> Journal:
    """The way in for retold's own code."""
    return recorder._journal


class ToolRun:
    """One tool at work. Give it its result; if none is given, an empty one is recorded."""

    __slots__ = ("_done", "_recorder", "_start", "id")

    def __init__(self, recorder: Recorder, id: str) -> None:
        self.id = id
        self._recorder = recorder
        self._start = perf_counter()
        self._done = False

    def result(self, value: object = "", **options: Any) -> None:
        """As `Recorder.result`, with the time taken."""
        options.setdefault("duration_ms", round((perf_counter() - self._start) * 1000))
        self._recorder.result(self.id, value, **options)
        self._done = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            if not self._done:
                self.result()
        elif not journal_of(self._recorder).closed:
            self.result(journal_of(self._recorder).log.scrubbed(describe(error)), status="error")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def _declared(spec: ToolSpec, known: ToolSpec | None) -> ToolSpec:
    """A request may have said more about the tool than its declaration does."""
    if known is None:
        return spec
    told = ("description", "parameters", "extra")
    return replace(spec, **{name: getattr(spec, name) or getattr(known, name) for name in told})


def _arguments(given: object) -> tuple[Any, str | None]:
    if isinstance(given, str):
        return parse_arguments(plain_text(given))
    return {} if given is None else plain(given), None


def _as_call(given: object) -> ToolCall:
    if type(given) is ToolCall:
        return given
    match plain(given):
        case str(name):
            return ToolCall("", name)
        case {"function": {"name": str(name)} as call} | ({"name": str(name)} as call):
            arguments = call.get("arguments") or call.get("input") or call.get("args")
            return ToolCall("", name, *_arguments(arguments))
    raise RetoldError(f"this {type(given).__name__} names no tool: give a tool call or its name")


def _part(part: object) -> Part:
    return typed(part, Media) if type(part) is Media else Text(plain_text(part))


def _citations(citations: Iterable[str | Citation]) -> tuple[Citation, ...]:
    listed = [citations] if isinstance(citations, str) else citations
    return tuple(typed(Citation(c) if isinstance(c, str) else c, Citation) for c in listed)


class Repeats:
    """A captured fact is repeated by hand once at most: what is really said twice stays twice."""

    __slots__ = ("_repeated",)

    def __init__(self) -> None:
        self._repeated: dict[tuple[str, type], int] = {}
        """How much the app has repeated, by message or request and by kind of fact."""

    def of_prompt(self, prompt: Message, content: list[Block]) -> bool:
        return prompt.content == content and self._first(prompt.id, Message)

    def of_prose(self, answer: Message, block: Text | Reasoning) -> bool:
        """An app may pass on a stream piece by piece, or the whole answer, or both."""
        kind = type(block)
        whole = "".join([each.text for each in answer.content if isinstance(each, kind)])
        at = self._repeated.get((answer.id, kind), 0)
        if whole and whole.startswith(block.text, at):
            self._repeated[answer.id, kind] = at + len(block.text)
            return True
        return bool(whole) and whole.strip() == block.text.strip()

    def of_usage(self, request: Request, usage: Usage) -> bool:
        """Counts that the response had too, or that it lacked."""
        if known := request.usage:
            # Anthropic's own figure for the input leaves out the cache.
            uncached = known.input_tokens - known.cache_read_tokens - known.cache_write_tokens
            same_input = usage.input_tokens in (known.input_tokens, uncached)
            if not (same_input and usage.output_tokens == known.output_tokens):
                return False
        return request.stop is not None and self._first(request.id, Usage)

    def _first(self, id: str, kind: type) -> bool:
        if first := (id, kind) not in self._repeated:
            self._repeated[id, kind] = 1
        return first


def forbids(taint: Taint, batch: Sequence[Profile], beside: Sequence[Profile]) -> list[bool]:
    """For each call of a batch, whether it must not run. What is unknown counts as true.

    What the batch and the calls `beside` it may read counts too, or reading and sending at once
    would slip by.
    """
    for profile in (*batch, *beside):
        taint = taint.merge(profile.taint)
    return [taint.both is not False and profile.sends is not False for profile in batch]
