"""One request and its response, recorded as they pass and without their credentials.

No fault in reading them gets out.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import httpx2
from msgspec.structs import replace

from retold.capture.tape import MAX_BODY, Answer, Ask, TapeWriter
from retold.conversations.additions import additions, is_about_spend, opening
from retold.model import events as e
from retold.model.tools import strings_in
from retold.model.value import json_text, loads
from retold.providers import Provider, provider_at
from retold.providers.decoder import Decoder
from retold.providers.failures import CUT_SHORT, Failure
from retold.providers.gemini import TIER_HEADER
from retold.providers.unread import UnreadDecoder
from retold.providers.wire import RequestBody, without_credentials
from retold.recording.faults import describe
from retold.recording.journal import Journal

# Playback needs these too. No other path is kept, since its response may be a credential.
_BESIDE = re.compile(
    r"(?:/(?:embeddings|moderations|rerank|count_tokens|input_tokens|models|responses/compact)"
    r"|:(?:countTokens|embedContent|batchEmbedContents))/?$"
)
_CONTENT = ("messages", "input", "contents", "system", "instructions", "systemInstruction")
_NAMES_SECRET = re.compile(r"(?i)auth|key|token|secret|cookie|passw|sig")
_WORD = re.compile(r"[^\s&=?#@:;,]{12,}")
"""Anything shorter is a stand-in such as `EMPTY`, which may well be a word of an answer."""


class Intercepted(NamedTuple):
    ask: Ask
    provider: Provider | None
    """None if it asks for no model's answer."""
    url: str
    secrets: set[str]
    kept: bool
    """Whether a log keeps it."""


def intercepted(request: httpx2.Request) -> Intercepted:
    path = request.url.path
    provider = provider_at(path) if request.method == "POST" else None
    endpoint = path.rstrip("/").rpartition("/")[2]
    if not (provider or _BESIDE.search(path)):
        return Intercepted(Ask(endpoint, None), None, path, set(), kept=False)
    named = [*request.headers.multi_items(), *request.url.params.multi_items()]
    secrets = _words([request.url.password, *(v for k, v in named if _NAMES_SECRET.search(k))])
    body = _body(request)
    if isinstance(body, dict):
        settings = {key: value for key, value in body.items() if key not in _CONTENT}
        stripped = without_credentials(settings)
        if stripped != settings:
            secrets |= _words(strings_in(settings)) - _words(strings_in(stripped))
        body = stripped | {key: body[key] for key in _CONTENT if key in body}
    return Intercepted(Ask(endpoint, body), provider, path, secrets, kept=True)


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


_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry", TIER_HEADER)
_ABANDONED = Failure(f"{CUT_SHORT.message}: its caller stopped reading", "subject", False)


class Exchange:
    """`request` is what the provider's module made of it, or why it could not.

    One that is not to be kept is here only because it asks a model in an API that is not read.
    """

    def __init__(
        self,
        journal: Journal,
        taper: TapeWriter,
        asked: Intercepted,
        request: RequestBody | Exception | None,
        aside: bool,
    ) -> None:
        self.journal, self.asked, self.request = journal, asked, request
        self.aside = aside or asked.provider is None
        self.over = False
        self.decoder: Decoder | None = None
        self.then: Callable[[], object] | None = None
        """Called when it is over, without the journal's lock."""
        unread = None if asked.kept else UnreadDecoder
        self._decoding = asked.provider.decoder if asked.provider else unread
        self._taper = taper
        self._answer = Answer()
        self._chunks: list[bytes] = []
        self._size = 0
        with journal.lock:
            journal.log.secrets |= asked.secrets
            self.attempt = journal.new_id() if self._decoding else ""
            if self._decoding:
                self._record(self._opening())
            journal.unfinished[self] = lambda clean: self._end(None)

    def respond(self, status: int, headers: Mapping[str, str], url: str) -> None:
        self._answer = Answer(status, {k: headers[k] for k in _KEPT_HEADERS if k in headers})
        if self._decoding:
            config = self.request.config if isinstance(self.request, RequestBody) else None
            self.decoder = self._decoding(self.attempt, status, headers, url, config)

    def feed(self, chunk: bytes) -> None:
        with self.journal.lock:
            if self.over:
                return
            self._size += len(chunk)
            if self.asked.kept and self._size <= MAX_BODY:
                self._chunks.append(chunk)
            if self.decoder:
                try:
                    events = self.decoder.feed(chunk)
                except Exception as error:
                    events = self._give_up(error)
                self._record(events)

    def finish(self, error: BaseException | None = None, whole: bool = False) -> None:
        """With neither argument, the caller has closed the response."""
        with self.journal.lock:
            # The garbage collector may close a forgotten response in the middle of a write.
            if self.over or self.journal.log.writing:
                return
            self._end(error, whole)
        if self.then:
            self.then()

    def _opening(self) -> list[e.Event]:
        if (request := self.request) is None:
            return [e.Responded(self.attempt, aside=True)]
        if isinstance(request, RequestBody):
            try:
                if self.aside:
                    return [opening(request, self.attempt, aside=True)]
                return additions(self.journal.folding, request, self.attempt)
            except Exception as error:
                request = error
        message = f"a request could not be read ({request}); only its response is recorded"
        problem = e.Problem("damaged", message, lost=not self.aside)
        return [problem, e.Responded(self.attempt, aside=self.aside)]

    def _end(self, error: BaseException | None, whole: bool = False) -> None:
        self.over = True
        del self.journal.unfinished[self]
        failure = None if whole else _ABANDONED
        if isinstance(error, Exception):
            failure = Failure(describe(error))
            self._answer = replace(self._answer, failure=type(error).__name__)
        if self._decoding and self._answer.status is None:
            self.decoder = self._decoding(self.attempt)
        if self.decoder:
            try:
                events = self.decoder.close(failure)
                self.journal.last_failure = self.decoder.failure
            except Exception as fault:
                events = self._give_up(fault)
            self._record(events)
        if self.asked.kept:
            self._keep()

    def _keep(self) -> None:
        ask, scrubbed = self.asked.ask, self.journal.log.scrubbed
        body, self._chunks = b"".join(self._chunks), []
        try:
            if self._size > MAX_BODY:
                raise ValueError(f"they are over {MAX_BODY >> 20} MiB")
            if any(secret.encode() in body for secret in self.asked.secrets):
                body = scrubbed(body.decode("latin-1")).encode("latin-1")
            answer = replace(self._answer, body=body)
            event = self._taper.exchanged(self.attempt, ask, answer, self.aside)
        except Exception as error:
            message = f"a response's bytes are not kept for playback ({error})"
            self.journal.write(e.Problem("missing", message))
        else:
            self.journal.write(event)
            self._taper.build_on(event.fingerprint, ask.body, self.aside)

    def _give_up(self, error: Exception) -> list[e.Event]:
        self.decoder = None
        message = f"the rest of a response could not be read ({describe(error)})"
        return [e.Problem("damaged", message, lost=True), e.Responded(self.attempt, stop="unknown")]

    def _record(self, events: Iterable[e.Event]) -> None:
        journal = self.journal
        for event in events:
            if self.aside and not is_about_spend(event):
                continue
            if type(event) is e.Delta:
                journal.write(event)
            else:
                journal.add(self._scrubbed(event))

    def _scrubbed(self, event: e.Event) -> e.Event:
        """An error may quote a key, and what was not understood may be an echo of the request."""
        scrubbed = self.journal.log.scrubbed
        if type(event) is e.Responded and event.error:
            return replace(event, error=scrubbed(event.error))
        if type(event) is e.Problem:
            record = loads(scrubbed(json_text(event.record)))
            return replace(event, message=scrubbed(event.message), record=record)
        return event
