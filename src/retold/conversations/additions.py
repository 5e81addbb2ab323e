"""What a request adds to a session. Each resends the conversation; only what is new is recorded.

Nothing is remembered here between requests: the session is the only state, so a resumed log
and a live one behave alike.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import count, islice

from msgspec.structs import replace

from retold.conversations.matching import Slot, answers, match
from retold.model import events as e
from retold.model.blocks import Block, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.history import Message, Request
from retold.providers.wire import RequestBody, own, settings_of
from retold.session.diff import Turn, edit_between
from retold.session.fold import Folding

_RECENT = 8
"""How many of a conversation's last messages a request must touch to count as continuing it."""


def additions(folding: Folding, request: RequestBody, attempt: str) -> list[e.Event]:
    """The events that make the convo what the request sends, and then open its attempt.

    The ids of new messages begin with the attempt's, which must be unique in the session.
    """
    change = _Difference(folding, request, attempt)
    events: list[e.Event] = []
    if request.previous and not change.found:
        message = f"a request follows response {request.previous}, which was not recorded"
        events.append(e.Problem("missing", message))
    events += [*change.fill(), *change.rewrite()]
    config = _with_declared(request.config, folding)
    if config != folding.config:
        run = folding.run and folding.run.id
        unsent = (message.id for message in change.old[change.fresh :] if message.run == run)
        events.append(e.Configured(config, next(unsent, None)))
    return [*events, *change.additions(), e.Responded(attempt)]


def affinity(folding: Folding, request: RequestBody) -> float:
    """How well a request continues a conversation: 1 if it only adds to it, 0 if unrelated.

    A conversation that is waiting for a response is continued by nothing.
    """
    last = next((a for a in reversed(folding.session.attempts) if not a.aside), None)
    if request.previous:
        return float(_response(folding, request.previous) is not None)
    if last is None or (last.stop is None and last.error is None):
        return 0.0
    if _stored_conversation(request.config):
        return float(
            _stored_conversation(folding.config or Config()) == _stored_conversation(request.config)
        )
    convo = folding.session.convo.messages
    recent = [message for message in convo[-_RECENT:] if message.standing != "inherited"]
    ours = _marks([message for message in recent if not message.failed])
    if ours.isdisjoint(_marks(request.messages[-4 * _RECENT :])) and (ours or not last.error):
        return 0.0
    slots = match(convo, request.messages, len(convo))
    same = sum(slot.place is not None and slot.message is convo[slot.place] for slot in slots)
    foreign = sum(slot.place is None and slot.message.role == "assistant" for slot in slots)
    score = same / (sum(not message.failed for message in convo) + foreign or 1)
    kept = (convo[slot.place] for slot in slots if slot.place is not None)
    # With none of its own answers in common, as with shared examples, only a retry continues it.
    shared = ours and any(m.origin == "model" and m.standing != "inherited" for m in kept)
    return min(score, 1.0) if shared or (score >= 1 and same == len(slots)) else 0.0


def _marks(messages: Sequence[Turn]) -> set[Hashable]:
    """What each answer can be known by: what it says or, if that was edited, what it answers."""
    return {mark for answer in answers(messages) for mark in (answer.gist, answer.cue) if mark}


def _stored_conversation(config: Config) -> object:
    """The conversation that the provider holds, and adds a request's messages to."""
    return settings_of(config, "responses").get("conversation")


class _Difference:
    """The convo before and after one request."""

    def __init__(self, folding: Folding, request: RequestBody, name: str) -> None:
        self.folding, self.old = folding, folding.session.convo.messages
        self.ids = (f"{name}.{number}" for number in count())
        self.back_to: Message | None = None
        self.found = request.previous and _response(folding, request.previous)
        given = _resolved(request.messages, folding)
        if request.previous or _stored_conversation(request.config):
            self._follow(given)
        else:
            self._compare(given, 0)
            if (earlier := self._earlier(given)) is not None:
                self._return_to(earlier)
                self._compare(given, 0)
        kept = {slot.place for slot in self.slots}
        self.dropped = [place for place in range(self.start, len(self.old)) if place not in kept]
        self.end = 1 + max((n for n, s in enumerate(self.slots) if s.place is not None), default=-1)
        """The slots from here on are added at the end."""
        self.kind = self._kind()
        if self.kind == "summarising":
            # What stands before the last prompt has taken the place of what was dropped.
            self.end = max(self.end, self._last_prompt())

    def _compare(self, given: Sequence[e.Said], start: int) -> None:
        self.start, self.fresh = start, _first_unsent(self.folding, self.old)
        self.slots = [
            Slot(None if place is None else start + place, message)
            for place, message in match(self.old[start:], given, max(0, self.fresh - start))
        ]
        # A failed attempt that says nothing is taken back like any other.
        while self.slots and self._is_failed_stub(len(self.slots) - 1):
            self.slots.pop()

    def _is_failed_stub(self, at: int) -> bool:
        message = self.slots[at].message
        return isinstance(message, Message) and message.failed and not answers([message])

    def _follow(self, given: Sequence[e.Said]) -> None:
        """The provider holds all up to an answer, and the request has only what comes after."""
        last = self.found or next((m for m in reversed(self.old) if _answered(m)), None)
        if last and not any(message.id == last.id for message in reversed(self.old)):
            self._return_to(last)
        places = range(len(self.old), 0, -1)
        self._compare(given, next((n for n in places if last and self.old[n - 1].id == last.id), 0))

    def _earlier(self, given: Sequence[e.Said]) -> Message | None:
        """The message that left the convo, if the request's last answer is one."""
        spoken = [slot for slot in self.slots if slot.message.role == "assistant"]
        if not spoken or spoken[-1].place is not None or not (theirs := answers(given)):
            return None
        for message in reversed(self.folding.session.history):
            if message.origin == "model" and message.standing in ("compacted", "withdrawn"):
                before = self.folding.before.get(message.id)
                for answer in answers([before, message] if before else [message])[-1:]:
                    if (answer.gist, answer.cue) == (theirs[-1].gist, theirs[-1].cue):
                        return message
        return None

    def _return_to(self, last: Message) -> None:
        chain: dict[str, Message] = {}
        message: Message | None = last
        while message is not None and message.id not in chain:
            chain[message.id] = self.folding.edited.get(message.id, message)
            message = self.folding.before.get(message.id)
        self.back_to, self.old = last, list(reversed(chain.values()))

    def _kind(self) -> e.RewriteKind:
        old, convo = self.old, self.folding.session.convo.messages
        if self.back_to:
            return "truncating" if convo and convo[0].id == old[0].id else "summarising"
        gone = [old[place] for place in self.dropped]
        if not any(_answered(message) or self._is_prompt(message) for message in gone):
            return "in_place"
        # A rollback takes off the end, to ask again or to change a prompt. Otherwise what is
        # dropped did happen and still counts, as when the next question starts from nothing.
        first = self.dropped[0]
        spoken = [m for m in gone if m.role == "assistant" and not m.failed]
        # An answer that was given by hand may never have been in the app's list.
        if first + len(gone) < len(old) or (spoken and not any(map(_answered, spoken))):
            return "summarising"
        again = self.end == len(self.slots) or gone[0].role != "assistant"
        shares = any(message.standing != "inherited" for message in reversed(old[:first]))
        repeats = self.end == len(self.slots) or shares or not any(map(_answered, gone))
        return "truncating" if again and repeats else "summarising"

    def _is_prompt(self, message: Message) -> bool:
        run = self.folding.run_of(message)
        return run is not None and run.prompt is not None and run.prompt.id == message.id

    def _last_prompt(self) -> int:
        """Of the slots added at the end. Text that comes with results is none."""
        origins = ["", *(slot.message.origin for slot in self.slots)]
        places = range(len(self.slots) - 1, self.end - 1, -1)
        return next((n for n in places if origins[n + 1] == "person" and origins[n] != "tool"), 0)

    def fill(self) -> Iterator[e.Event]:
        """A tool that was only timed by hand has a blank result, and now it is known."""
        for at, (place, now) in enumerate(self.slots):
            if place is None or place < self.fresh or now is (was := self.old[place]):
                continue
            blank = {b.call for b in was.content if type(b) is ToolResult and not b.content}
            blocks = list(now.content)
            for index, block in enumerate(blocks):
                if type(block) is ToolResult and block.content and block.call in blank:
                    yield e.ResultAmended(block.call or "", content=block.content)
                    blocks[index] = replace(block, content="")
            if blocks == was.content:
                self.slots[at] = Slot(place, was)

    def rewrite(self) -> Iterator[e.Event]:
        retried = [self.old[place] for place in self.dropped if self.old[place].failed]
        yield from (e.Responded(message.id, standing="withdrawn") for message in retried)
        slots = self.slots[: self.end]
        changed = any(place is None or message is not self.old[place] for place, message in slots)
        if not (changed or self.back_to or len(retried) < len(self.dropped)):
            return
        slots = [*(Slot(*each) for each in enumerate(self.old[: self.start])), *slots]
        new = [m if place is not None else replace(m, id=next(self.ids)) for place, m in slots]
        edit = edit_between(self.old, new, [slot.place for slot in slots], self.kind, id)
        first = not any(map(_was_sent, self.folding.session.attempts))
        inserts = []
        for insert in edit.insert:
            message = new[insert.at]
            if (first and not self.dropped) or any(type(b) is not Text for b in message.content):
                # Said, so that calls meet their results and what was read counts as taint.
                past = message.role == "assistant" or first
                standing: e.Standing = "inherited" if past else "current"
                origin = "harness" if message.origin == "person" and not past else message.origin
                yield e.Said(message.id, message.content, message.role, origin, standing, sent=[])
                insert = replace(insert, content=None)
            inserts.append(insert)
        withdrawn = {message.id for message in retried}
        yield replace(
            edit,
            back_to=self.back_to.id if self.back_to else None,
            drop=[id for id in edit.drop if id not in withdrawn],
            insert=inserts,
        )

    def additions(self) -> Iterator[e.Event]:
        first = not (self.old or self.folding.session.attempts)
        prompt = self._last_prompt() if first else 0
        before = self.slots[self.end - 1].message if self.end else None
        steering = before is not None and before.origin == "tool" and self._is_live(before)
        for at, (_, message) in islice(enumerate(self.slots), self.end, None):
            standing: e.Standing = "inherited" if at < prompt else "current"
            if message.origin == "tool":
                results = [block for block in message.content if type(block) is ToolResult]
                yield from (e.Returned(next(self.ids), result, standing) for result in results)
                steering = self._is_live(message)
                continue
            id, person = next(self.ids), message.origin == "person"
            role, origin = message.role, message.origin
            yield e.Said(id, message.content, role, origin, standing, steering and person)
            # Several messages that a person sends at once start one run.
            steering = person and at >= prompt

    def _is_live(self, results: Message | e.Said) -> bool:
        """Whether they answer calls of the run that is going on, and not of one that ended."""
        ids = {block.call for block in results.content if type(block) is ToolResult}
        known = [call for id in ids for call in self.folding.calls.get(id, ())]
        run = self.folding.run
        spoke = (m for m in reversed(run.history if run else []) if m.role == "assistant")
        last = next(spoke, None)
        return not known or (last is not None and any(call in last.calls for call in known))


def _was_sent(attempt: Request) -> bool:
    """Whether it went to a provider. One that was recorded by hand has only its message."""
    told = attempt.response_id or attempt.usage or attempt.error
    return not attempt.aside and bool(told or not attempt.answered)


def _answered(message: Message) -> bool:
    return message.attempt is not None and _was_sent(message.attempt) and not message.failed


def _first_unsent(folding: Folding, convo: Sequence[Message]) -> int:
    """Where the messages begin that still await a request to carry them."""
    for place in range(len(convo), 0, -1):
        message = convo[place - 1]
        if message.attempt and _was_sent(message.attempt):
            return place
        run = folding.run_of(message)
        is_prompt = run and run.prompt is folding.messages[message.id]
        if run and is_prompt and (run.over or any(map(_was_sent, run.attempts))):
            return place
    return 0


def _response(folding: Folding, response_id: str) -> Message | None:
    attempts = reversed(folding.session.attempts)
    return next(
        (folding.messages.get(a.id) for a in attempts if a.response_id == response_id), None
    )


def _resolved(messages: list[e.Said], folding: Folding) -> list[e.Said]:
    """With the recorded blocks in place of references to items that the provider has stored."""

    def reference(block: Block) -> object:
        data = block.data if type(block) is Opaque and isinstance(block.data, dict) else {}
        return data.get("type") == "item_reference" and str(data.get("id"))

    if not any(type(b) is Opaque and reference(b) for m in messages for b in m.content):
        return messages
    stored: dict[object, list[Block]] = {}
    for message in folding.session.convo.messages:
        for block in message.content:
            if isinstance(block, Text | Reasoning | ToolCall):
                stored.setdefault(str(own(block, "responses").get("id")), []).append(block)
    return [
        replace(m, content=[each for b in m.content for each in stored.get(reference(b), [b])])
        for m in messages
    ]


def _with_declared(sent: Config, folding: Folding) -> Config:
    """The request's config, with what the wire cannot carry taken from the one before."""
    if (known := folding.config) is None:
        return sent
    declared = {
        spec.name: spec
        for spec in known.tool_specs
        if spec.kind or spec.emit or spec.capabilities is not None
    }
    specs = [_declared_as(spec, declared.pop(spec.name, None)) for spec in sent.tool_specs]
    # A tool that this request leaves out may be back in the next, or be run by hand.
    specs += [replace(spec, extra={"retold": {"unsent": True}}) for spec in declared.values()]
    return replace(
        sent,
        tool_specs=tuple(specs),
        permission_mode=known.permission_mode,
        workspace=known.workspace,
        agent_version=known.agent_version,
    )


def _declared_as(spec: ToolSpec, declared: ToolSpec | None) -> ToolSpec:
    if declared is None:
        return spec
    return replace(spec, kind=declared.kind, capabilities=declared.capabilities, emit=declared.emit)
