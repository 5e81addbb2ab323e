"""Requests and their responses, recorded as they pass and without their credentials."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

import httpx2
from msgspec.structs import replace

from retold.capture.tape import MAX_BODY, Answer, Ask, Tape, TapeWriter
from retold.conversations.exchange import exchange_for
from retold.conversations.router import AWAKE_AT_WORK, Conversation, Router
from retold.errors import Unreadable
from retold.model import events as e
from retold.model.tools import strings_in
from retold.model.value import json_text, loads
from retold.providers.failures import CUT_SHORT, Failure
from retold.providers.gemini import TIER_HEADER
from retold.providers.wire import RequestBody, without_credentials
from retold.recording.faults import describe
from retold.recording.journal import Journal

_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry", TIER_HEADER)
_ABANDONED = Failure(f"{CUT_SHORT.message}: its caller stopped reading", "subject", False)
# Playback needs these too. No other path is kept, since its response may be a credential.
_BESIDE = re.compile(
    r"(?:/(?:embeddings|moderations|rerank|count_tokens|input_tokens|models|responses/compact)"
    r"|:(?:countTokens|embedContent|batchEmbedContents))/?$"
)
_CONTENT = ("messages", "input", "contents", "system", "instructions", "systemInstruction")
_NAMES_SECRET = re.compile(r"(?i)auth|key|token|secret|cookie|passw|sig")
_WORD = re.compile(r"[^\s&=?#@:;,]{12,}")
"""Anything shorter is a stand-in such as `EMPTY`, which may well be a word of an answer."""


class Intercepted:
    """A request, taken apart."""

    def __init__(self, request: httpx2.Request, aside: bool) -> None:
        path = request.url.path
        try:
            content = request.content
        except httpx2.RequestNotRead:
            content = b""
        self.exchange = exchange_for(request.method, path, content, aside)
        self.kept = bool((self.exchange and self.exchange.provider) or _BESIDE.search(path))
        """Whether a log keeps its bytes."""
        body, self.secrets = _body_and_secrets(request) if self.kept else (None, set())
        self.ask = Ask(path.rstrip("/").rpartition("/")[2], body)


def _body_and_secrets(request: httpx2.Request) -> tuple[Any, set[str]]:
    named = [*request.headers.multi_items(), *request.url.params.multi_items()]
    secrets = _words([request.url.password, *(v for k, v in named if _NAMES_SECRET.search(k))])
    body = _body(request)
    if isinstance(body, dict):
        settings = {key: value for key, value in body.items() if key not in _CONTENT}
        stripped = without_credentials(settings)
        if stripped != settings:
            secrets |= _words(strings_in(settings)) - _words(strings_in(stripped))
        body = stripped | {key: body[key] for key in _CONTENT if key in body}
    return body, secrets


def _body(request: httpx2.Request) -> Any:
    """None where it is not JSON, and so nobody can say which part of it is a credential."""
    try:
        data = request.content
        if encoding := request.headers.get("content-encoding"):
            data = httpx2.Response(200, headers={"content-encoding": encoding}, content=data).read()
        return loads(data.decode("utf-8-sig", errors="replace")) if len(data) < MAX_BODY else None
    except (ValueError, RecursionError, httpx2.DecodingError, httpx2.RequestNotRead):
        return None


def _words(texts: Iterable[str]) -> set[str]:
    words = (word.strip("/") for text in texts for word in _WORD.findall(text))
    return {word for word in words if len(word) >= 12 and not word.startswith("application/")}


class LiveConversation(Conversation):
    """One that is being recorded. With `ends_runs`, nobody else says when a run is over."""

    def __init__(self, journal: Journal, ends_runs: bool = True) -> None:
        super().__init__(journal.log.fold, journal.subagent_id)
        self.put_away: Callable[[], Callable[[], Self]] | None = None
        """Frees its memory and its log while it rests."""
        self.journal, self.lock, self.ends_runs = journal, journal.lock, ends_runs
        self.last: LiveExchange | None = None
        """The latest that was no aside."""
        self.tape = TapeWriter()
        # A resumed log's next request builds on its last, and so does its next aside.
        requests, tape = journal.folding.attempts, Tape(journal.session.events)
        own = (event for event in tape.exchanges if event.subagent is None)
        last = {not (r := requests.get(event.attempt)) or r.aside: event for event in own}
        for aside, event in last.items():
            with suppress(Unreadable):
                if ask := tape.ask(event):
                    self.tape.build_on(event.fingerprint, ask.body, aside)

    def make_way_for(self, request: RequestBody) -> bool:
        if (last := self.last) is None or last.over or last.exchange is None:
            return True
        decoder, sent = last.exchange.decoder, last.exchange.request
        if decoder and decoder.finished:
            return True
        if decoder and decoder.blocks and sent:
            count = len(sent.messages)
            if len(request.messages) > count and request.messages[:count] == sent.messages:
                last.finish()
        return last.over

    def rest(self, awake: int) -> Callable[[], Self] | None:
        if self.journal.unfinished or (self.journal.open_run and awake <= AWAKE_AT_WORK):
            return None
        return self.put_away() if self.put_away else lambda: self

    def end_run_if_answered(self) -> None:
        with self.lock:
            last, run = self.last, self.journal.open_run
            if last and last.over and run and not run.waiting and not self.journal.closed:
                request = self.folding.attempts[last.id]
                if request.error is None:
                    self.journal.end_run()


class Traffic:
    """Records all that passes through one place, each request where the router puts it."""

    def __init__(self, router: Router[LiveConversation]) -> None:
        self.router = router
        self.lock = router.main.lock if router.main else threading.RLock()
        self.closed = False

    @classmethod
    def into(cls, journal: Journal, block: bool = False, ends_runs: bool = False) -> Self:
        """The journal has the main conversation, and each further one is a subagent."""
        main = LiveConversation(journal, ends_runs)
        return cls(Router(lambda: LiveConversation(journal.subagent()), main, block))

    def begin(self, request: Intercepted) -> "LiveExchange | None":
        """None if it leaves no trace, or if recording is over."""
        exchange = request.exchange
        if exchange:
            exchange.read(request.ask.body)
        elif not request.kept:
            return None
        aside = exchange is None or exchange.aside
        with self.lock:
            if self.closed or (self.router.main and self.router.main.journal.closed):
                return None
            conversation = self.router.place(exchange.request if exchange else None, aside)
            live = LiveExchange(conversation, request, aside)
            if not aside:
                conversation.last = live
        conversation.journal.log.commit()
        return live

    def cut_short(self) -> None:
        """End the responses still on their way: whoever asked is gone."""
        with self.lock:
            for conversation in filter(None, (self.router.main, *self.router.awake)):
                if conversation.last:
                    conversation.last.finish()


class LiveExchange:
    """One request whose response is on its way. Each chunk is on record before it goes on."""

    def __init__(self, conversation: LiveConversation, request: Intercepted, aside: bool) -> None:
        self.exchange = request.exchange
        self.over = False
        self._conversation, self._request, self._aside = conversation, request, aside
        self._journal = journal = conversation.journal
        self._answer = Answer()
        self._chunks: list[bytes] = []
        self._size = 0
        with journal.lock:
            journal.log.secrets |= request.secrets
            self.id = journal.new_id() if self.exchange else ""
            if self.exchange:
                self._record(self.exchange.open(journal.folding, self.id))
            journal.unfinished[self] = lambda clean: self._end(None)

    def respond(self, status: int, headers: Mapping[str, str], url: str) -> None:
        self._answer = Answer(status, {k: headers[k] for k in _KEPT_HEADERS if k in headers})
        if self.exchange:
            self.exchange.respond(status, headers, url)

    def feed(self, chunk: bytes) -> None:
        with self._journal.lock:
            if self.over:
                return
            self._size += len(chunk)
            if self._request.kept and self._size <= MAX_BODY:
                self._chunks.append(chunk)
            if self.exchange:
                self._record(self.exchange.feed(chunk))

    def finish(self, error: BaseException | None = None, whole: bool = False) -> None:
        """With neither argument, the caller has closed the response."""
        with self._journal.lock:
            # The garbage collector may close a forgotten response in the middle of a write.
            if self.over or self._journal.log.writing:
                return
            self._end(error, whole)
        if self._conversation.ends_runs and not self._aside:
            self._conversation.end_run_if_answered()
        if whole:
            self._journal.log.commit()

    def _end(self, error: BaseException | None, whole: bool = False) -> None:
        self.over = True
        del self._journal.unfinished[self]
        failure = None if whole else _ABANDONED
        if isinstance(error, Exception):
            failure = Failure(describe(error))
            self._answer = replace(self._answer, failure=type(error).__name__)
        if self.exchange:
            events = self.exchange.close(failure)
            if self.exchange.decoder:
                self._journal.last_failure = self.exchange.decoder.failure
            self._record(events)
        if self._request.kept:
            self._keep()

    def _keep(self) -> None:
        ask, scrubbed = self._request.ask, self._journal.log.scrubbed
        body, self._chunks = b"".join(self._chunks), []
        try:
            if self._size > MAX_BODY:
                raise ValueError(f"they are over {MAX_BODY >> 20} MiB")
            if any(secret.encode() in body for secret in self._request.secrets):
                body = scrubbed(body.decode("latin-1")).encode("latin-1")
            answer = replace(self._answer, body=body)
            event = self._conversation.tape.exchanged(self.id, ask, answer, self._aside)
        except Exception as error:
            message = f"a response's bytes are not kept for playback ({error})"
            self._journal.write(e.Problem("missing", message))
        else:
            self._journal.write(event)
            self._conversation.tape.build_on(event.fingerprint, ask.body, self._aside)

    def _record(self, events: Iterable[e.Event]) -> None:
        for event in events:
            if type(event) is e.Delta:
                self._journal.write(event)
            else:
                self._journal.add(self._scrubbed(event))

    def _scrubbed(self, event: e.Event) -> e.Event:
        """An error may quote a key, and what was not understood may be an echo of the request."""
        scrubbed = self._journal.log.scrubbed
        if type(event) is e.Responded and event.error:
            return replace(event, error=scrubbed(event.error))
        if type(event) is e.Problem:
            record = loads(scrubbed(json_text(event.record)))
            return replace(event, message=scrubbed(event.message), record=record)
        return event
