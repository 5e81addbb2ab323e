"""Which conversation a request belongs to, where several pass through one place."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, suppress

from retold.capture.exchange import Exchange, Intercepted
from retold.capture.tape import Tape, TapeWriter
from retold.conversations.additions import affinity
from retold.conversations.matching import answers
from retold.errors import Unreadable
from retold.providers.wire import RequestBody
from retold.recording.journal import Journal
from retold.session.diff import Turn

AWAKE, AWAKE_AT_WORK = 64, 400
"""Past these numbers, the conversations that have been quiet longest are put to rest."""
_PAUSES = ("pause_turn", "compaction", "CONTINUATION")


class Conversation:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.exchange: Exchange | None = None
        """The latest that was no aside."""
        self.taper = TapeWriter()
        # A resumed log's next request builds on its last, and so does its next aside.
        thread = journal.folding
        tape = Tape(thread.session.events)
        own = (event for event in tape.exchanges if event.subagent is None)
        last = {not (a := thread.attempts.get(e.attempt)) or a.aside: e for e in own}
        for aside, event in last.items():
            with suppress(Unreadable):
                if ask := tape.ask(event):
                    self.taper.build_on(event.fingerprint, ask.body, aside)

    def affinity(self, request: RequestBody) -> float:
        # A fault comes up again, as a problem, where the request is recorded.
        with self.journal.lock, suppress(Exception):
            return affinity(self.journal.folding, request)
        return 0.0

    def make_way_for(self, request: RequestBody) -> bool:
        """Whether no response is on its way, once one that its caller has left is cut short."""
        last = self.exchange
        if last is None or last.over or (last.decoder and last.decoder.finished):
            return True
        if last.decoder and last.decoder.blocks and isinstance(last.request, RequestBody):
            sent = last.request.messages
            if len(request.messages) > len(sent) and request.messages[: len(sent)] == sent:
                last.finish()
        return last.over

    def end_run_if_answered(self) -> None:
        with self.journal.lock:
            last, run = self.exchange, self.journal.open_run
            if last and last.over and run and not run.waiting and not self.journal.closed:
                attempt = self.journal.folding.attempts[last.attempt]
                if attempt.error is None and attempt.stop not in _PAUSES:
                    self.journal.end_run()

    def last_words(self) -> list[Hashable]:
        """What a request that goes on from here will have."""
        convo = self.journal.session.convo.messages
        attempt = convo[-1].attempt if convo else None
        return _last_words(convo, attempt.response_id if attempt else None)


def _last_words(messages: Sequence[Turn], response_id: str | None) -> list[Hashable]:
    """Keys to a conversation, the surest first: its last response's id, its answers, its last."""
    said = [(answer.gist, answer.cue or None) for answer in answers(messages)]
    keys: list[Hashable] = [response_id] if response_id else []
    return [*keys, hash(tuple(said)), hash(said[-1])] if said else keys


class Router:
    """Keeps conversations apart. Where each is recorded is for a subclass to say."""

    def __init__(self, lock: AbstractContextManager[object], main: Conversation | None) -> None:
        self.lock = lock
        self.main = main
        """It also takes what belongs to no conversation, such as asides."""
        self.awake: dict[Conversation, None] = {}
        """The others, with the one that has been quiet longest first."""
        self._resting: dict[Hashable, list[list[Callable[[], Conversation]]]] = {}

    @property
    def closed(self) -> bool:
        return self.main is not None and self.main.journal.closed

    def new(self) -> Conversation:
        raise NotImplementedError

    def rest(self, conversation: Conversation) -> Callable[[], Conversation]:
        """Let go of what it holds, and return how to get it back."""
        return lambda: conversation

    def main_takes(self, request: RequestBody) -> bool:
        """Whether a request that continues no conversation goes to the main one."""
        return False

    def begin(self, asked: Intercepted, aside: bool) -> Exchange | None:
        """Record a request. None if recording is over."""
        request: RequestBody | Exception | None = None
        if asked.provider:
            try:
                if not isinstance(asked.ask.body, dict):
                    raise Unreadable("its body is no JSON object, or is too large")
                request = asked.provider.request(asked.ask.body, asked.url)
            except Exception as error:
                request = error
        with self.lock:
            if self.closed:
                return None
            if isinstance(request, RequestBody) and not aside:
                found = self.place_of(request)
            else:
                found = self.main = self.main or self.new()
            exchange = Exchange(found.journal, found.taper, asked, request, aside)
            if not exchange.aside:
                found.exchange = exchange
                self.began(found, exchange)
            return exchange

    def cut_short(self) -> None:
        """End the responses still on their way: whoever asked is gone."""
        with self.lock:
            for conversation in filter(None, (self.main, *self.awake)):
                if conversation.exchange:
                    conversation.exchange.finish()

    def began(self, conversation: Conversation, exchange: Exchange) -> None:
        if conversation is not self.main:
            exchange.then = conversation.end_run_if_answered
            self.awake.pop(conversation, None)
            self.awake[conversation] = None
            self._rest_some()

    def place_of(self, request: RequestBody) -> Conversation:
        self._wake_for(request)
        best, most = None, 0.0
        for conversation in filter(None, (self.main, *reversed(self.awake))):
            if (score := conversation.affinity(request)) > most:
                best, most = conversation, score
                if most >= 1:
                    break
        return best or (self.main_takes(request) and self.main) or self.new()

    def _rest_some(self) -> None:
        """A program may ask a million unrelated questions. Only a few can be compared with each."""
        for conversation in list(self.awake)[:-AWAKE]:
            journal = conversation.journal
            with journal.lock:
                if journal.unfinished or (journal.open_run and len(self.awake) <= AWAKE_AT_WORK):
                    continue
                del self.awake[conversation]
                words = conversation.last_words()
                # Whichever word wakes it empties this list, for the others too.
                waking = [self.rest(conversation)]
            for word in words:
                self._resting.setdefault(word, []).append(waking)

    def _wake_for(self, request: RequestBody) -> None:
        for word in _last_words(request.messages, request.previous) if self._resting else ():
            resting = self._resting.get(word, [])
            while resting:
                if waking := resting.pop():
                    self.awake[waking.pop()()] = None
                    return


class Conversations(Router):
    """All in one journal: the first is its own, and each further one is a subagent."""

    main: Conversation

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.lock, Conversation(journal))

    def new(self) -> Conversation:
        return Conversation(self.main.journal.subagent())

    def main_takes(self, request: RequestBody) -> bool:
        return self.main.exchange is None


class OneConversation(Conversations):
    """What a `with` block captures. However little a request shares with it, that is a rewrite.

    Only requests that are made at the same time, and those that follow them, are subagents.
    """

    def main_takes(self, request: RequestBody) -> bool:
        return self.main.make_way_for(request)

    def place_of(self, request: RequestBody) -> Conversation:
        if not self.awake and self.main_takes(request):
            return self.main
        return super().place_of(request)
