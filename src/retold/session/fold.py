"""The fold: events in, one `Session` out. It does no I/O and takes one event at a time.

A finished file, a growing file and a live stream all come through here, which is why their
views cannot disagree. An event that refers to nothing known becomes a problem, never an error.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import timedelta
from hashlib import sha1
from typing import Any

from msgspec.structs import replace

from retold.model import events as e
from retold.model import tools
from retold.model.blocks import Block, Media, Reasoning, Text, ToolCall, ToolResult, text_of
from retold.model.config import Config, ToolSpec
from retold.model.events import Amended, ResultAmended, Rewritten, Standing
from retold.model.history import Call, Datum, Message, Request, Rewrite
from retold.model.tools import PRIVATE, UNKNOWN, Taint
from retold.session.session import Run, Session

_CLOCK_SLACK = timedelta(seconds=5)
"""Programs stamp their lines in several places, so times that are this close come in any order."""


class Folding:
    """One session's state, with the indexes that let a later event find an earlier one."""

    def __init__(self, meta: e.Meta, parent: "Folding | None") -> None:
        self.session = Session(meta)
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.run: Run | None = None
        self.config: Config | None = None
        self.messages: dict[str, Message] = {}
        self.attempts: dict[str, Request] = {}
        self.calls: dict[str | None, list[Call]] = {}
        """The calls of the nearest message that used each id. There is one, but for bad ids."""
        self.before: dict[str, Message | None] = {}
        """What each message followed in the convo, which is enough to return to any point."""
        self.edited: dict[str, Message] = {}
        """The convo's own copies of messages that differ from the history's."""
        self.reply: Message | None = None
        """The message that gathers the current turn's results."""
        self._specs: dict[str, ToolSpec] = {}
        self._runs: dict[str | None, Run] = {}
        self.unvouched: list[Call] | None = None
        """With checkpoints: the calls made since a result that none has covered yet."""
        self._lasting_gaps: list[e.Gap] = []
        """Those that cover every run."""
        self._gaps_ahead: list[e.Gap] = []
        """Losses after a run's end, which belong to the next."""
        self._call_runs: dict[str | None, Run | None] = {}
        if parent:
            # Its prompt was written by its parent, with all that the parent had read.
            started_by = parent.calls.get(meta.parent.call) if meta.parent else None
            self.session.convo.taint = (started_by[0] if started_by else parent.session.convo).taint
            parent.session.subagents.append(self.session)
            parent._place(self.session)

    def _place(self, subagent: Session) -> None:
        """In the run that started it: a reader may come to a subagent's file only at the end."""
        meta, run, runs = subagent.meta, self.run, self.session.runs
        if meta.parent and meta.parent.call in self._call_runs:
            run = self._call_runs[meta.parent.call]
        elif run and not run.declared and len(runs) > 1:
            time = meta.created_at
            if time is None or run.started_at is None:
                gap = e.Gap(f"subagent {meta.id} may belong to any run")
                for each in runs:
                    each.gaps.append(gap)
                return
            run = next((r for r in reversed(runs) if r.started_at and r.started_at <= time), None)
        if run:
            run.subagents.append(subagent)

    def on_header(self, event: e.Header) -> None:
        self.session.meta = event.session
        for run in self.session.runs:
            run.meta = event.session

    def on_config(self, event: e.Configured) -> None:
        session, convo = self.session, self.session.convo.messages
        self.config = event.config
        self._specs = {spec.name: spec for spec in event.config.tool_specs}
        position = len(convo)
        if event.since is not None:
            floor = session.config_positions[-1] if session.configs else 0
            later = range(len(convo) - 1, floor - 1, -1)
            position = next((at for at in later if convo[at].id == event.since), position)
            for message in convo[position:]:
                message.config = self.messages[message.id].config = event.config
        session.configs.append(event.config)
        session.config_positions.append(position)

    def on_run_start(self, event: e.RunStarted) -> None:
        run = self._start_run(event.id, event)
        run.channel, run.declared = event.channel, True

    def on_run_end(self, event: e.RunEnded) -> None:
        if event.outcome:
            self.session.outcomes.append(event.outcome)
        if self.run is None and event.status:
            self._start_run(self._run_id(event), event)
        if self.run:
            self.touch(event)
            self.run.end, self.run.over = event, True

    def on_message(self, event: e.Said) -> None:
        content = event.content
        if event.origin == "person" and event.standing != "inherited":
            if event.steering and self.run and not self.run.over and self.run.waiting:
                if self.reply:
                    self.reply.origin = "person"
                    self.messages[event.id] = self.reply
                    self.append(self.reply, content)
                    return
            elif not any(type(block) is ToolResult for block in content):
                self._prompt(event)
                return
        if event.origin == "model" and event.standing != "inherited":
            self._resume_run(event)
        self._say(event)

    def on_response(self, event: e.Responded) -> None:
        attempt = self.attempts.get(event.id) or self._attempt(event)
        if event.usage is not None:
            attempt.usage = event.usage
        if event.model is not None:
            attempt.model = event.model
        if event.response_id is not None:
            attempt.response_id = event.response_id
        if event.provider is not None:
            attempt.provider = event.provider
        if event.stop is not None:
            attempt.stop = event.stop
        if event.error is not None:
            attempt.error, attempt.error_kind = event.error, event.error_kind
        if event.requests is not None:
            attempt.requests = event.requests
        if attempt.aside:
            return
        if attempt.answered:
            message = self.messages[event.id]
        elif event.content or (attempt.stop is not None and attempt.error is None):
            standing: e.Standing = "inherited" if attempt.inherited else "current"
            message = Message(event.id, "assistant", "model", [], event.time, standing)
            message.attempt, attempt.answered = attempt, True
            self.add(message)
        else:
            self.touch(event)
            return
        self.append(message, event.content)
        if event.extra:
            message.extra = (message.extra or {}) | event.extra
        if event.standing == "withdrawn":
            self._withdraw(message)
        if not attempt.inherited:
            self.touch(event)

    def on_result(self, event: e.Returned) -> None:
        if self.reply is None:
            self.add(reply := Message(event.id, "user", "tool", [], event.time, event.standing))
            self.reply = reply
        else:
            self.messages.setdefault(event.id, self.reply)
        self.append(self.reply, [event.result])
        if event.standing != "inherited":
            self.touch(event)

    def on_data(self, event: e.Emitted) -> None:
        run = self.run or self._start_run(self._run_id(event), event)
        said = (m for m in reversed(run.history) if m.origin == "model" and m.counts)
        if (message := next(said, None)) is None:
            run.data.append(Datum(event.tool, event.payload))
            return
        last = message.content[-1] if message.content else None
        length = len(last.text) if type(last) is Text else 0
        run.data.append(Datum(event.tool, event.payload, message.id, len(message.content), length))

    def on_rewrite(self, event: e.Rewritten) -> None:
        if event.back_to is not None or event.drop or event.insert:
            self.reply = None
        for fault in rewrite(self, event):
            self.complain(fault)

    def on_taint(self, event: e.Tainted) -> None:
        self._taint(event.taint)
        now = self.session.convo.taint
        for call in self.unvouched or ():
            # A flag that is still off was off at the call. For one that is on, nobody knows.
            call.taint = replace(
                call.taint,
                private=call.taint.private if now.private is not False else False,
                untrusted=call.taint.untrusted if now.untrusted is not False else False,
            )
        self.unvouched = None
        self._checkpoint()

    def on_totals(self, event: e.Totalled) -> None:
        self.session.totals = event.totals
        if self.run and len(self.session.runs) == 1:
            self.run.totals = event.totals

    def on_stated(self, event: e.Stated) -> None:
        self.session.stated = event
        if self.run and len(self.session.runs) == 1:
            self.run.stated = event

    def on_problem(self, event: e.Problem) -> None:
        if event.lost or event.kind == "unfinished":
            self._taint(UNKNOWN)
        if event.lost:
            self._lose(f"line {event.line}: {event.message}" if event.line else event.message)
        folding: Folding | None = self
        while folding:
            folding.session.problems.append(event)
            folding = folding.parent

    def on_gap(self, gap: e.Gap) -> None:
        self._lasting_gaps.append(gap)
        for stretch in (self.session, *self.session.runs):
            stretch.gaps.append(gap)

    def _lose(self, reason: str) -> None:
        """Note a gap at this point."""
        gap, run = e.Gap(reason), self.run
        if run is None:
            # A reader may report its losses first, wherever they were.
            self.on_gap(gap)
            return
        self.session.gaps.append(gap)
        run.gaps.append(gap)
        if run.over:
            self._gaps_ahead.append(gap)

    def touch(self, event: e.Event, token: bool = False) -> None:
        """Note that the run was at work at this time. Clocks in logs can run backwards."""
        run, time = self.run, event.time
        if run and time and not run.over:
            if run.last_active_at is None or time > run.last_active_at:
                run.last_active_at = time
            elif run.started_at and time < run.started_at - _CLOCK_SLACK:
                run.clock_stepped = True
            if token and run.first_token_at is None:
                run.first_token_at = time

    def remember(self, message: Message) -> None:
        """Put a new message in the history."""
        message.config = self.config
        self.messages[message.id] = message
        self.session.history.append(message)
        if self.run and message.standing != "inherited":
            message.run = self.run.id
            self.run.history.append(message)

    def add(self, message: Message) -> None:
        """Put a new message in the history and at the end of the convo."""
        self.remember(message)
        convo = self.session.convo.messages
        self.before[message.id] = convo[-1] if convo else None
        convo.append(message)
        if message.origin != "harness":
            self.reply = None

    def run_of(self, message: Message) -> Run | None:
        return self._runs.get(message.run)

    def _prompt(self, event: e.Said) -> None:
        run = self.run
        if run is None or run.over or run.prompt or any(not a.aside for a in run.attempts):
            run = self._start_run(self._run_id(event), event)
        run.prompt = self._say(event)

    def _say(self, event: e.Said) -> Message:
        message = Message(event.id, event.role, event.origin, [], event.time, event.standing)
        message.extra = event.extra
        if event.sent == [] or event.standing == "withdrawn":
            self.remember(message)
            self.append(message, event.content)
            return message
        self.add(message)
        self.append(message, event.content)
        if event.sent is not None:
            sent = [block for index, block in enumerate(event.content) if index in event.sent]
            copy = self.edited[message.id] = replace(message, content=sent)
            self.session.convo.messages[-1] = copy
        if event.origin != "harness" and event.standing != "inherited":
            self.touch(event)
        return message

    def _attempt(self, event: e.Responded) -> Request:
        attempt = self.attempts[event.id] = Request(event.id, event.time)
        attempt.aside, attempt.inherited = event.aside, event.standing == "inherited"
        if not event.aside:
            asked = self.config or self.session.meta
            attempt.model, attempt.provider = asked.model, asked.provider
        self.session.attempts.append(attempt)
        if not attempt.inherited:
            if not event.aside:
                self._resume_run(event)
            if self.run:
                self.run.attempts.append(attempt)
        return attempt

    def _resume_run(self, event: e.Event) -> None:
        """The model is at work, so there is a run, even if nobody prompted it."""
        run = self.run
        if run is None or (run.end and run.end.status):
            self._start_run(self._run_id(event), event)
        else:
            run.end, run.over, run.rolled_back = None, False, False

    def _start_run(self, id: str, event: e.Event) -> Run:
        if self.run:
            self.run.over = True
            if stated := self.session.stated:
                # These were true only of the runs so far.
                self.session.stated = replace(stated, calls=None, output=[])
            if not self.session.meta.checkpointed:
                self._checkpoint()
            if self.parent:
                # Each further prompt is the parent's too.
                convo = self.session.convo
                convo.taint = convo.taint.merge(self.parent.session.convo.taint)
        run = self.run = self._runs[id] = Run(self.session.meta, id=id)
        run.taint = self.session.convo.taint
        run.gaps, self._gaps_ahead = self._lasting_gaps + self._gaps_ahead, []
        run.started_at = run.last_active_at = event.time
        self.session.runs.append(run)
        return run

    def _run_id(self, first: e.Event) -> str:
        """A UUID, which chat clients demand, that is the same at every reading."""
        name = f"{self.session.meta.id}/{getattr(first, 'id', '')}"
        h = sha1(name.encode(), usedforsecurity=False).hexdigest()
        return f"{h[:8]}-{h[8:12]}-5{h[13:16]}-8{h[17:20]}-{h[20:32]}"

    def append(self, message: Message, blocks: list[Block]) -> None:
        message.content += blocks
        if self.edited and (copy := self.edited.get(message.id)):
            copy.content += blocks
        for block in blocks:
            if type(block) is ToolCall:
                self._call(message, block)
            elif type(block) is ToolResult:
                self._answer(message, block)
            elif type(block) is Media and message.role == "user":
                self._read(PRIVATE, None)

    def _call(self, message: Message, block: ToolCall) -> None:
        spec = self._specs.get(block.name)
        taint = self.session.convo.taint
        call = Call(block, self.profile(block), taint, spec is not None and spec.emit, [])
        if self.unvouched is not None:
            call.taint = taint.merge(UNKNOWN)
            self.unvouched.append(call)
        twins = self.calls.get(block.id)
        if twins and any(other is twins[0] for other in message.calls):
            twins.append(call)
        else:
            self.calls[block.id] = [call]
        message.calls.append(call)
        self._call_runs[block.id] = self._runs.get(message.run)

    def profile(self, block: ToolCall) -> tools.Profile:
        """What the config declares of this call's tool, or else what can be inferred."""
        spec = self._specs.get(block.name)
        if spec is None:
            return tools.infer(block.name, block.input, block.kind)
        guess = tools.infer(block.name, block.input, spec.kind or block.kind)
        if spec.emit:
            return tools.Profile(guess.kind, tools.CLEAN, sends=False)
        return guess if spec.capabilities is None else tools.declared(guess, spec.capabilities)

    def _answer(self, message: Message, result: ToolResult) -> None:
        call = None
        if twins := self.calls.get(result.call):
            call = twins.pop(0) if len(twins) > 1 else twins[0]
            call.results.append(result)
        elif result.call and message.standing != "inherited":
            self._lose(f"call {result.call} has a result, but is not in the log")
        self.read_result(result, call)

    def read_result(self, result: ToolResult, call: Call | None) -> None:
        if result.status == "denied":
            return
        taint = result.trust or (call.profile.taint if call else UNKNOWN)
        if taint is tools.DELEGATED and not self.session.subagents:
            # Only the subagent's own calls could say what it read, and they are not on record.
            taint = replace(UNKNOWN, inferred=True)
            run = self._call_runs.get(result.call)
            if call and run and result.status != "error" and not run.declared:
                self._lose(f"the log has no subagent for a call of {call.block.name}")
        self._read(taint, result.call)

    def _read(self, taint: Taint, cause: str | None) -> None:
        if not self.session.meta.checkpointed:
            self._taint(taint, cause)
        elif self.unvouched is None:
            self.unvouched = []

    def _taint(self, taint: Taint, cause: str | None = None) -> None:
        convo = self.session.convo
        merged = convo.taint.merge(taint, cause)
        if merged is not convo.taint:
            convo.taint = merged
            if self.run:
                self.run.taint = merged
                if cause and self.reply and self.reply.run != self.run.id:
                    # The result joined a message that the run before had vouched for.
                    self._uncover(len(convo.messages) - 1)
            if self.parent:
                # What a subagent read can come back in its answer.
                self.parent._taint(merged)

    def _checkpoint(self) -> None:
        convo = self.session.convo
        self.session.checkpoints.append((len(convo.messages), convo.taint))

    def _uncover(self, index: int) -> None:
        """Leave the convo's messages from this one on to a later checkpoint."""
        checkpoints = self.session.checkpoints
        checkpoints[:] = [(min(count, index), taint) for count, taint in checkpoints]

    def _withdraw(self, message: Message) -> None:
        """Take back one attempt. It is not a rewrite: what came before it is as it was."""
        message.standing = "withdrawn"
        convo = self.session.convo.messages
        for index in range(len(convo) - 1, -1, -1):
            if convo[index].id == message.id:
                del convo[index]
                positions = self.session.config_positions
                positions[:] = [at - (at > index) for at in positions]
                self._uncover(index)
                return

    def complain(self, message: str) -> None:
        self.on_problem(e.Problem("damaged", message))


def amend(folding: Folding, event: Amended) -> None:
    if (block := _block(folding, event.message, event.index)) is None:
        return
    changes: dict[str, Any] = {
        name: value
        for name in ("arguments", "raw", "signature")
        if (value := getattr(event, name)) is not None and hasattr(block, name)
    }
    if event.citations and isinstance(block, Text | ToolResult):
        changes["citations"] = block.citations + event.citations
    if event.extra and hasattr(block, "extra"):
        changes["extra"] = (block.extra or {}) | event.extra
    new = event.block or replace(block, **changes)
    _swap(folding, folding.messages[event.message], event.index, new)


def amend_result(folding: Folding, event: ResultAmended) -> None:
    calls = folding.calls.get(event.call)
    if not calls or not calls[0].results:
        folding.complain(f"call {event.call} has no result to amend")
        return
    old = calls[0].results[-1]
    content = old.content if event.content is None else event.content
    for message in reversed(folding.session.history):
        for index, block in enumerate(message.content):
            if block is old:
                new = replace(old, status=event.status or old.status, content=content)
                _swap(folding, message, index, new)
                return


def extend(folding: Folding, message: str, index: int, text: str) -> None:
    block = _block(folding, message, index)
    if isinstance(block, Text | Reasoning):
        _swap(folding, folding.messages[message], index, replace(block, text=block.text + text))
    elif block is not None:
        folding.complain(f"block {index} of message {message} holds no text to extend")


def _block(folding: Folding, message: str, index: int) -> Block | None:
    found = folding.messages.get(message)
    if found and 0 <= index < len(found.content):
        return found.content[index]
    folding.complain(f"message {message} has no block {index} to amend")
    return None


def _swap(folding: Folding, message: Message, index: int, new: Block) -> None:
    old = message.content[index]
    if type(new) is ToolCall and type(old) is not ToolCall:
        folding.complain(f"block {index} of message {message.id} cannot become a tool call")
        return
    message.content[index] = new
    if copy := folding.edited.get(message.id):
        copy.content = [new if block is old else block for block in copy.content]
    if type(old) is ToolCall:
        # It is nearly always the latest, and a scan from the start would be quadratic.
        call = next(call for call in reversed(message.calls) if call.block is old)
        if type(new) is ToolCall:
            call.block, call.profile = new, folding.profile(new)
            for result in call.results:
                folding.read_result(result, call)
        else:
            # A call that became something else was withdrawn by its provider.
            message.calls[:] = [other for other in message.calls if other is not call]
    elif type(old) is ToolResult and type(new) is ToolResult:
        calls = folding.calls.get(old.call, [])
        for call in calls:
            call.results = [new if result is old else result for result in call.results]
        # It may have been denied at first, or have had a milder label.
        folding.read_result(new, calls[0] if calls else None)


def rewrite(folding: Folding, event: Rewritten) -> Iterator[str]:
    """Apply it, and yield a complaint for each id that is not known."""
    session, known = folding.session, folding.messages
    after = session.history[-1].id if session.history else None
    named = [*event.drop, *event.edit, *(new.id for new in event.insert if new.content is None)]
    for id in [*named, event.back_to] if event.back_to else named:
        if id not in known:
            yield f"a rewrite names message {id}, which is not in the log"

    convo = session.convo.messages
    removed: list[Message] = []
    if event.back_to == "" or event.back_to in known:
        removed += _go_back(folding, known.get(event.back_to or ""))
    if dropped := {known[id].id for id in event.drop if id in known}:
        removed += [message for message in convo if message.id in dropped]
        convo[:] = [message for message in convo if message.id not in dropped]
    standing: Standing = "withdrawn" if event.kind == "truncating" else "compacted"
    for message in removed:
        _stand(folding, message, standing)
    summary = _edit(folding, event) if event.edit else ""
    for new in event.insert:
        if new.content is not None:
            folding.remember(message := Message(new.id, new.role, new.origin, [], event.time))
            folding.append(message, new.content)
        if found := known.get(new.id):
            _stand(folding, found, "current")
            convo.insert(new.at, folding.edited.get(found.id, found))
    if event.drop or event.insert:
        folding.before.update(zip([m.id for m in convo], [None, *convo], strict=False))

    # Clamping the old checkpoints would let an early clean one cover a summary of hostile text.
    session.checkpoints.clear()
    if event.kind != "in_place":
        limit = len(convo) if event.kind == "truncating" else 0
        session.config_positions[:] = [min(at, limit) for at in session.config_positions]
    applied = Rewrite(event.kind, after, len(removed), event.time, summary)
    session.rewrites.append(applied)
    if folding.run:
        folding.run.rewrites.append(applied)


def _go_back(folding: Folding, last: Message | None) -> list[Message]:
    """Make `last` the end of the convo, and return what that takes out."""
    convo = folding.session.convo.messages
    keep = 0
    if last is not None:
        keep = next((n for n in range(len(convo), 0, -1) if convo[n - 1].id == last.id), 0)
    if keep or last is None:
        removed, convo[keep:] = convo[keep:], []
        return removed
    # It is on an abandoned branch, or from before a compaction.
    chain: dict[str, Message] = {}
    while last is not None and last.id not in chain:
        chain[last.id] = folding.edited.get(last.id, last)
        _stand(folding, last, "current")
        last = folding.before.get(last.id)
    removed = [message for message in convo if message.id not in chain]
    convo[:] = reversed(chain.values())
    return removed


def _stand(folding: Folding, message: Message, standing: Standing) -> None:
    message = folding.messages[message.id]
    if message.standing == "inherited":
        return
    message.standing = standing
    if message.origin in ("person", "model", "tool") and (run := folding.run_of(message)):
        run.rolled_back = standing == "withdrawn"


def _note_new(folding: Folding, message: Message, blocks: list[Block]) -> None:
    """A call that an edit adds was made, and a result or an image that it adds was read."""
    held = {None, *map(_identity, message.content)}
    folding.append(message, [block for block in blocks if _identity(block) not in held])


def _identity(block: Block) -> Hashable:
    if type(block) is ToolCall:
        return "call", block.id
    if type(block) is ToolResult:
        return "result", block.call
    return (block.data, block.uri) if type(block) is Media else None


def _edit(folding: Folding, event: Rewritten) -> str:
    """Give the convo its own copies of the edited messages, and return any summary added."""
    convo, added = folding.session.convo.messages, []
    edits = {
        folding.messages[id].id: new for id, new in event.edit.items() if id in folding.messages
    }
    for index, message in enumerate(convo):
        if (content := edits.get(message.id)) is not None:
            added += (more := content[len(message.content) :])
            _note_new(folding, folding.messages[message.id], more)
            convo[index] = folding.edited[message.id] = replace(message, content=list(content))
    return text_of(added, "\n").strip() if event.kind == "summarising" else ""


MAX_DEPTH = 50
"""Of subagents within subagents. Deeper ones are kept, as children of the root."""


def fold(events: Iterable[e.Event]) -> Session:
    whole = Fold()
    for event in events:
        whole.feed(event)
    return whole.session


class Fold:
    """Folds a session's events, and hands each subagent's to a fold of its own."""

    def __init__(self) -> None:
        self._root = Folding(e.Meta(""), None)
        self._foldings: dict[str | None, Folding] = {None: self._root}
        self._events = self._root.session.events
        self._growing: dict[tuple[Folding, str, int], list[str]] = {}

    @property
    def session(self) -> Session:
        """The session so far. It is the same object each time, and later events change it."""
        self._settle()
        return self._root.session

    def folding(self, subagent: str | None = None) -> Folding:
        """The state of the session or of one subagent, for looking things up by id."""
        self._settle()
        return self._foldings[subagent]

    def run_of(self, subagent: str | None = None) -> Run | None:
        """The latest run. Unlike `folding`, it is cheap enough to call between deltas."""
        folding = self._foldings.get(subagent)
        return folding.run if folding else None

    @property
    def run_count(self) -> int:
        return len(self._root.session.runs)

    def feed(self, event: e.Event) -> None:
        self._events.append(event)
        folding = self._foldings.get(event.subagent) or self._spawn(event)
        if type(event) is e.Delta:
            # Joining on every delta would make a long stream quadratic.
            self._growing.setdefault((folding, event.message, event.index), []).append(event.text)
            folding.touch(event, token=True)
            return
        if self._growing:
            self._settle()
        HANDLERS[type(event)](folding, event)

    def _settle(self) -> None:
        for (folding, message, index), pieces in self._growing.items():
            extend(folding, message, index, "".join(pieces))
        self._growing.clear()

    def _spawn(self, event: e.Event) -> Folding:
        assert event.subagent is not None
        meta = event.session if type(event) is e.Header else e.Meta(event.subagent)
        parent = self._foldings.get(meta.parent.session if meta.parent else None, self._root)
        folding = Folding(meta, parent if parent.depth < MAX_DEPTH else self._root)
        self._foldings[event.subagent] = folding
        return folding


HANDLERS: dict[type, Callable[[Folding, Any], None]] = {
    e.Header: Folding.on_header,
    e.Configured: Folding.on_config,
    e.RunStarted: Folding.on_run_start,
    e.RunEnded: Folding.on_run_end,
    e.Said: Folding.on_message,
    e.Responded: Folding.on_response,
    e.Amended: amend,
    e.Returned: Folding.on_result,
    e.ResultAmended: amend_result,
    e.Emitted: Folding.on_data,
    e.Rewritten: Folding.on_rewrite,
    e.Tainted: Folding.on_taint,
    e.Totalled: Folding.on_totals,
    e.Stated: Folding.on_stated,
    e.Exchanged: lambda folding, event: None,
    e.Gap: Folding.on_gap,
    e.Problem: Folding.on_problem,
}
