"""Recording by hand. What was already captured is joined, and not recorded again."""

from collections.abc import Iterable
from datetime import UTC, datetime
from time import perf_counter
from typing import Any, Self, TypeVar, overload

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import (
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
from retold.model.history import Attempt, Call
from retold.model.taint import UNKNOWN, Taint
from retold.model.usage import Usage
from retold.recording.echoes import Echoes
from retold.recording.faults import describe
from retold.recording.guard import forbids
from retold.recording.journal import Journal, Sink, new_uuid
from retold.recording.plain import plain, plain_text, typed
from retold.recording.runs import EventRecorder

T = TypeVar("T")


class Recorder(EventRecorder):
    """Records a session into any sink, or into memory alone. `record` makes one for a log."""

    def __init__(
        self,
        sink: Sink | Journal | None = None,
        meta: e.Meta | None = None,
        *,
        channel: str = "default",
    ) -> None:
        journal = sink if isinstance(sink, Journal) else Journal(sink)
        meta = meta or e.Meta(new_uuid(), created_at=datetime.now(UTC))
        # A journal that has begun is resumed, unless this is a subagent in it.
        super().__init__(journal, meta if meta.parent or not journal.seq else None, channel)
        self._by_hand: set[str] = set()
        """The prompts and attempts that were not captured."""
        self._echoes = Echoes()
        self._running: set[str] = set()
        self._inherited_run = self._thread.run
        """The last run of the log that was resumed, which no new subagent belongs to."""

    def configure(self, *, tools: Iterable[ToolSpec] = (), **fields: Any) -> None:
        """Change fields of the config, such as `model` and `system_prompt`, or declare tools.

        A declared tool keeps its kind, capabilities and `emit` in every captured request.
        """
        declared = [typed(spec, ToolSpec) for spec in tools]
        other = {n: fields.pop(n) for n in list(fields) if n not in Config.__struct_fields__}
        with self.lock:
            config = self._thread.config or Config()
            specs = {spec.name: spec for spec in config.tool_specs}
            specs |= {spec.name: _declared(spec, specs.get(spec.name)) for spec in declared}
            changes = {"tool_specs": tuple(specs.values()), "settings": config.settings | other}
            config = typed(replace(config, **changes | fields), Config)
            if config != self._thread.config:
                self.add(e.Configured(config))

    def user(
        self, *parts: str | Media, steering: bool = False, origin: e.Origin = "person"
    ) -> None:
        """A prompt. With `steering`, the person speaks during the run and starts no new one."""
        if origin not in ("person", "harness", "summary"):
            raise RetoldError(f"an origin is person, harness or summary, and not {origin!r}")
        content: list[Any] = [_part(part) for part in parts]
        with self.lock:
            prompt = self.open_run.prompt if self.open_run else None
            captured = prompt and prompt.id not in self._by_hand and origin == "person"
            if not (prompt and captured and self._echoes.of_prompt(prompt, content)):
                self.add(e.Said(self._own_id(), content, origin=origin, steering=steering))

    def text(self, text: str | None, citations: Iterable[str | Citation] = ()) -> None:
        """The model's prose, whole or a piece at a time. A citation may be just a URL."""
        with self.lock:
            self._prose(Text(plain_text(text or ""), _citations(citations) if citations else ()))

    def reasoning(self, text: str | None, signature: str | None = None) -> None:
        """The model's reasoning, whole or a piece at a time."""
        with self.lock:
            provider = self._thread.config.provider if self._thread.config else None
            self._prose(
                Reasoning(plain_text(text or ""), signature and plain_text(signature), provider)
            )

    def data(self, tool: str, payload: object) -> None:
        """A payload for the chat to show here. One that is no object is put under `value`."""
        value = plain(payload)
        self.add(e.Emitted(plain_text(tool), value if type(value) is dict else {"value": value}))

    def call(self, name: str, arguments: object = None, id: str | None = None) -> str:
        """The model calls a tool. Returns the call's id, the captured one if there is one."""
        name, id = plain_text(name), id and plain_text(id)
        parsed, raw = _arguments(arguments)
        with self.lock:
            if found := self._captured_call(name, id, parsed if raw is None else raw):
                self._running.add(found)
                return found
            block = ToolCall(id or f"call_{self.new_id()}", name, parsed, raw)
            self.add(e.Responded(self._message(joining=True), [block]))
            self._running.add(block.id)
            return block.id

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
        with self.lock:
            trust = None
            if private is not None or untrusted is not None:
                calls = self._thread.calls.get(call)
                usual = calls[0].profile.taint if calls else UNKNOWN
                trust = Taint(
                    usual.private if private is None else bool(private),
                    usual.untrusted if untrusted is None else bool(untrusted),
                )
            took = duration_ms and round(duration_ms)
            result = ToolResult(call, content, status, trust, cited, took)
            self.add(e.Returned(self.new_id(), result))
            self._running.discard(call)

    def tool(self, name: str, arguments: object = None, id: str | None = None) -> "ToolRun":
        """Time a tool in a `with` block. An exception is recorded as its result, and goes on."""
        return ToolRun(self, self.call(name, arguments, id))

    def usage(
        self, input_tokens: int = 0, output_tokens: int = 0, model: str | None = None, **more: Any
    ) -> None:
        """What one request used. `more` are other fields of `Usage`."""
        usage = typed(Usage(input_tokens, output_tokens, **more), Usage)
        with self.lock:
            last = self.open_run.attempts[-1] if self.open_run and self.open_run.attempts else None
            if last and last.id not in self._by_hand and self._echoes.of_usage(last, usage):
                merged = last.usage or usage
                if usage.cost_usd is not None:
                    merged = replace(merged, cost_usd=usage.cost_usd)
                if merged != last.usage:
                    self.add(e.Responded(last.id, usage=merged))
                return
            attempt = self._attempt_by_hand()
            id = attempt.id if attempt and not attempt.usage else self._own_id()
            self.add(e.Responded(id, model=model and plain_text(model), usage=usage))

    def taint(self, *, private: bool = False, untrusted: bool = False) -> None:
        """The model has read something other than through a tool, such as a retrieved page."""
        self.add(e.Tainted(Taint(bool(private), bool(untrusted))))

    @overload
    def forbidden(self) -> list[ToolCall]: ...
    @overload
    def forbidden(self, calls: Iterable[T]) -> list[T]: ...
    def forbidden(self, calls: Iterable[Any] | None = None) -> list[Any]:
        """Those of a batch that the trifecta rule forbids: by default, of the calls now waiting.

        A call may be a tool's name, or as an SDK gives it.
        """
        calls = [calls] if isinstance(calls, str) else calls
        with self.lock:
            thread, waiting = self._thread, self._waiting()
            batch = [call.block for call in waiting] if calls is None else list(calls)
            asked = [thread.profile(_as_call(call)) for call in batch]
            beside = [call.profile for call in waiting]
            verdicts = forbids(thread.session.convo.taint, asked, beside)
        return [call for call, forbidden in zip(batch, verdicts, strict=True) if forbidden]

    def subagent(self, name: str | None = None, call: str | None = None) -> "Recorder":
        """A recorder for a subagent in the same log. Its `with` block captures to it."""
        with self.lock:
            self._insist_open()
            if self._thread.run is self._inherited_run:
                self.start_run()
            parent = e.Parent(self._thread.session.meta.id, call and plain_text(call))
            title = name and plain_text(name)
            meta = e.Meta(new_uuid(), title=title, created_at=datetime.now(UTC), parent=parent)
            child = Recorder(self.journal, meta, channel=self._channel)
            specs = self._thread.config.tool_specs if self._thread.config else ()
            if declared := [spec for spec in specs if spec.kind or spec.capabilities or spec.emit]:
                child.configure(tools=declared)
            self.unfinished[child] = child._leave_open
            return child

    def rollback(self, to: str | None = None) -> None:
        """Withdraw what follows the message with id `to`: by default, the latest run."""
        with self.lock:
            convo = self._thread.session.convo.messages
            if to is None:
                last = convo[-1].run if convo else None
                kept = (m for m in reversed(convo) if m.run != last or m.origin == "summary")
                to = next((message.id for message in kept), "")
            elif to not in self._thread.messages:
                raise RetoldError(f"there is no message {to!r} to roll back to")
            self.add(e.Rewritten("truncating", back_to=to))

    def compact(self, summary: str, keep: int = 0) -> None:
        """Put a summary in place of all but the last `keep` messages. A result keeps its call."""
        with self.lock:
            convo = self._thread.session.convo.messages
            cut = max(0, len(convo) - max(0, keep))
            while 0 < cut < len(convo) and any(type(b) is ToolResult for b in convo[cut].content):
                cut -= 1
            insert = e.Insert(0, self.new_id(), [Text(plain_text(summary))])
            self.add(e.Rewritten("summarising", drop=[m.id for m in convo[:cut]], insert=[insert]))

    def _prose(self, block: Text | Reasoning) -> None:
        if not (block.text or (block.citations if isinstance(block, Text) else block.signature)):
            return
        convo = self._thread.session.convo.messages
        last = convo[-1] if convo and self.open_run and convo[-1].run == self.open_run.id else None
        captured = last and last.attempt and last.id not in self._by_hand
        # Only `session` has the text of the latest deltas.
        if last and captured and self._echoes.of_prose(self.session.convo.messages[-1], block):
            if type(block) is Text and block.citations:
                index = max(n for n, each in enumerate(last.content) if type(each) is Text)
                self.write(e.Amended(last.id, index, citations=block.citations))
            return
        id = self._message()
        end = last.content[-1] if last and last.id == id and last.content else None
        if not (last and type(end) is type(block)) or (type(end) is Reasoning and end.signature):
            self.add(e.Responded(id, [block]))
            return
        index = len(last.content) - 1
        if block.text:
            self.write(e.Delta(id, index, block.text))
        if isinstance(block, Text):
            if block.citations:
                self.write(e.Amended(id, index, citations=block.citations))
        elif block.signature:
            self.write(e.Amended(id, index, signature=block.signature))

    def _message(self, joining: bool = False) -> str:
        """The id of the message that the model's next block goes in."""
        attempt = self._attempt_by_hand()
        if attempt and attempt.answered:
            message, convo = self._thread.messages[attempt.id], self._thread.session.convo.messages
            # A tool that starts while another still runs is of the same batch.
            running = joining and self._running
            batch = running and any(call.block.id in running for call in message.calls)
            if message.standing != "current" or not (batch or convo[-1].id == attempt.id):
                attempt = None
        return attempt.id if attempt else self._own_id()

    def _own_id(self) -> str:
        self._by_hand.add(id := self.new_id())
        return id

    def _attempt_by_hand(self) -> Attempt | None:
        """The open run's latest attempt, if it was not captured."""
        last = self.last_attempt()
        return last if last and last.id in self._by_hand else None

    def _waiting(self) -> list[Call]:
        """The calls of the model's latest message that have no result, and no prompt since."""
        prompt = self._thread.run and self._thread.run.prompt
        for message in reversed(self._thread.session.convo.messages):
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
        elif not self._recorder.closed:
            self.result(self._recorder.journal.scrubbed(describe(error)), status="error")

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
