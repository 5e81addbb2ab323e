"""Which conversation a request belongs to, and which of them is the session.

This alone decides it for the client, the proxy and HAR files, and it does no I/O.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Generic, Self, TypeVar

from msgspec.structs import replace

from retold.conversations.additions import affinity
from retold.conversations.matching import answers
from retold.model import events as e
from retold.providers.wire import RequestBody
from retold.session.diff import Turn
from retold.session.fold import Fold, Folding
from retold.session.session import Session

AWAKE, AWAKE_IN_MEMORY, AWAKE_AT_WORK = 64, 256, 400
"""Past the first number, the conversations that have been quiet longest are put to rest. Those
of a file wait for the second, and those with an open run for the third."""


class Conversation:
    """One session or subagent of a fold. One that is still being recorded has more to say."""

    lock: AbstractContextManager[object] = nullcontext()
    """While it is held, nothing is added."""

    def __init__(self, fold: Fold, subagent: str | None) -> None:
        self._fold, self.subagent = fold, subagent

    @property
    def folding(self) -> Folding:
        return self._fold.folding(self.subagent)

    def make_way_for(self, request: RequestBody) -> bool:
        """Whether no response is on its way, once one that its caller has left is cut short."""
        return True

    def rest(self, awake: int) -> Callable[[], Self] | None:
        """Let go of what it holds, and return how to get it back. None to stay awake."""
        return (lambda: self) if awake > AWAKE_IN_MEMORY else None


C = TypeVar("C", bound=Conversation)


class Router(Generic[C]):
    """A request goes to the conversation that it continues best, and else to a `new` one.

    A `main` conversation takes the first request. If that is a `block`'s, it takes any other too,
    as a rewrite, but for those that are made at the same time and those that follow them.
    """

    def __init__(self, new: Callable[[], C], main: C | None = None, block: bool = False) -> None:
        self.main = main
        self.awake: dict[C, None] = {}
        """The others, with the one that has been quiet longest first."""
        self._new, self._block, self._main_is_free = new, block, main is not None
        self._resting: dict[Hashable, list[list[Callable[[], C]]]] = {}

    def place(self, request: RequestBody | None, aside: bool = False) -> C:
        """An aside goes to the main conversation, as does a request that could not be read."""
        if request is None or aside:
            found = self.main = self.main or self._new()
        elif self._block and not self.awake:
            found = self._main_for(request) or self._best_for(request)
        else:
            found = self._best_for(request)
        if found is not self.main:
            self.awake.pop(found, None)
            self.awake[found] = None
            self._rest_some()
        elif not aside:
            self._main_is_free = False
        return found

    def latest(self) -> C:
        """Where there is no main conversation, and only the order of requests to go by."""
        if not self.awake:
            self.awake[self._new()] = None
        return next(reversed(self.awake))

    def _main_for(self, request: RequestBody) -> C | None:
        if self.main and self._block:
            return self.main if self.main.make_way_for(request) else None
        return self.main if self._main_is_free else None

    def _best_for(self, request: RequestBody) -> C:
        self._wake_for(request)
        best, most = None, 0.0
        for conversation in filter(None, (self.main, *reversed(self.awake))):
            if (score := self._affinity(conversation, request)) > most:
                best, most = conversation, score
                if most >= 1:
                    break
        return best or self._main_for(request) or self._new()

    def _affinity(self, conversation: C, request: RequestBody) -> float:
        # A fault comes up again, as a problem, where the request is recorded.
        with conversation.lock, suppress(Exception):
            folding = conversation.folding
            # Where the requests so far were not saved, there is only their order to go by.
            unseen = folding.config is None and conversation is not self.main
            return 0.5 if unseen else affinity(folding, request)
        return 0.0

    def _rest_some(self) -> None:
        """A program may ask a million unrelated questions. Only a few can be compared with each."""
        for conversation in list(self.awake)[:-AWAKE]:
            with conversation.lock:
                if (wake := conversation.rest(len(self.awake))) is None:
                    continue
                del self.awake[conversation]
                convo = conversation.folding.session.convo.messages
            last = convo[-1].attempt if convo else None
            # Whichever key wakes it empties this list, for the others too.
            waking = [wake]
            for key in _keys(convo, last.response_id if last else None):
                self._resting.setdefault(key, []).append(waking)

    def _wake_for(self, request: RequestBody) -> None:
        for key in _keys(request.messages, request.previous) if self._resting else ():
            resting = self._resting.get(key, [])
            while resting:
                if waking := resting.pop():
                    self.awake[waking.pop()()] = None
                    return


def _keys(messages: Sequence[Turn], response_id: str | None) -> list[Hashable]:
    """Keys to a conversation, the surest first: its last response's id, its answers, its last."""
    said = [(answer.gist, answer.cue or None) for answer in answers(messages)]
    keys: list[Hashable] = [response_id] if response_id else []
    return [*keys, hash(tuple(said)), hash(said[-1])] if said else keys


def leading_events(session: Session) -> list[e.Event] | None:
    """The session's events with another conversation in the lead. None if the right one is.

    That is the first, unless it is one request without tools, as for a title, and a later is more.
    """
    lead = next(filter(_is_more_than_a_question, [session, *session.subagents]), session)
    if lead is session:
        return None
    # The two change places, ids included, so that the session keeps its own.
    root, other = session.meta, lead.meta
    swapped = {None: other.id, other.id: None}
    events: list[e.Event] = [
        e.header(replace(other, id=root.id, parent=None, created_at=root.created_at)),
        e.header(replace(root, id=other.id, parent=other.parent), other.id),
    ]
    for event in session.events:
        if event.subagent not in swapped:
            events.append(event)
        elif type(event) is not e.Header:
            events.append(replace(event, subagent=swapped[event.subagent]))
    return events


def _is_more_than_a_question(session: Session) -> bool:
    answered = sum(request.answered and request.error is None for request in session.attempts)
    return answered > 1 or any(config.tool_specs for config in session.configs)
