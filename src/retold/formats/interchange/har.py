"""A HAR file of model traffic, read by the decoders that read it live.

One conversation in the file is the session. Any other that is mixed in with it, such as a request
for a title, becomes a subagent.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.conversations.additions import additions, affinity, is_about_spend, opening
from retold.conversations.leading import leading_events
from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model import events as e
from retold.model.value import Value, moment
from retold.providers import PROVIDERS, Provider, is_compaction, provider_at
from retold.providers.decoder import Decoder
from retold.providers.failures import CUT_SHORT, Failure
from retold.providers.unread import UnreadDecoder, is_unread
from retold.providers.wire import RequestBody, listed
from retold.session.fold import Fold

MAX_OPEN = 256
"""A request is tried against this many conversations, the latest first."""


class Body(Value, frozen=True):
    text: str | None = None
    encoding: str | None = None
    size: Any = None

    @property
    def data(self) -> bytes:
        text = self.text or ""
        return base64.b64decode(text) if self.encoding == "base64" else text.encode()


class Sent(Value, frozen=True, rename="camel"):
    url: str
    method: str = "POST"
    post_data: Body | None = None


class Received(Value, frozen=True):
    status: int = 0
    content: Body | None = None
    headers: Any = None

    @property
    def named_headers(self) -> dict[str, str]:
        given = (header for header in listed(self.headers) if isinstance(header, dict))
        return {str(header.get("name")).lower(): str(header.get("value")) for header in given}


class HarEntry(Value, frozen=True, rename="camel"):
    request: Sent
    response: Received | None = None
    started_date_time: Any = None
    time: float | None = None


def claims(document: Any) -> bool:
    log = document.get("log") if isinstance(document, dict) else None
    return isinstance(log, dict) and isinstance(log.get("entries"), list)


def events(source: Source) -> Iterator[e.Event]:
    reader = _Reader(source.stem.partition(".har")[0], source.name)
    exchanges = []
    for number, given in enumerate(source.document["log"]["entries"], 1):
        try:
            entry = msgspec.convert(given, HarEntry, strict=False)
        except msgspec.ValidationError as error:
            yield reader.problem(number, f"it cannot be read ({error}); skipped", lost=True)
            continue
        sent = entry.request
        provider = provider_at(sent.url) if sent.method.upper() == "POST" else None
        text = (sent.post_data and sent.post_data.text) or ""
        body = text.encode(errors="replace")
        if provider or is_compaction(sent.url) or is_unread(sent.method, sent.url, body):
            exchanges.append((number, provider, entry))
    if not any(provider for _, provider, _ in exchanges):
        raise Unreadable(
            f"{source.name}: a HAR file with no request to a model that retold reads: "
            "Anthropic Messages, OpenAI Chat Completions and Responses, and Gemini."
        )
    # The format does not promise an order.
    if all(moment(entry.started_date_time) for _, _, entry in exchanges):
        exchanges.sort(key=lambda exchange: moment(exchange[2].started_date_time) or 0)
    # What is beside the conversations needs one to belong to.
    first = next(exchange for exchange in exchanges if exchange[1])
    exchanges.remove(first)
    for number, provider, entry in (first, *exchanges):
        if provider:
            reader.read(number, provider, entry)
        else:
            reader.read_aside(number, entry)
    session = reader.folding.session
    yield from leading_events(session) or session.events


class _Reader:
    def __init__(self, name: str, file: str) -> None:
        self.name, self.file = name, file
        self.folding = Fold()
        self.open: list[str | None] = []
        """The conversations by their subagent ids, the one that spoke last at the end."""

    def problem(self, number: int, message: str, lost: bool = False) -> e.Problem:
        kind: Any = "damaged" if lost else "missing"
        return e.Problem(kind, f"entry {number}: {message}", self.file, lost=lost)

    def read(self, number: int, provider: Provider, entry: HarEntry) -> None:
        attempt, began = str(number), moment(entry.started_date_time)
        request, asked, sent = None, list[e.Event](), entry.request.post_data
        try:
            if sent and sent.text:
                request = provider.request(sent.data, entry.request.url)
        except ValueError as error:
            asked.append(self.problem(number, str(error), lost=True))

        subagent = self._conversation(request, number)
        if subagent not in self.open:
            parent = e.Parent(self.name) if subagent else None
            meta = e.Meta(subagent or self.name, "har", created_at=began, parent=parent)
            model = request.config.model if request else None
            header = e.header(replace(meta, provider=provider.name, model=model))
            self._fold([header], subagent, began, number)
        self.open = [*(other for other in self.open[-MAX_OPEN:] if other != subagent), subagent]
        asked += additions(self.folding.thread(subagent), request, attempt) if request else ()
        self._fold(asked or [e.Responded(attempt)], subagent, began, number)
        took = timedelta(milliseconds=min(max(entry.time or 0, 0), 1e9))
        answered = self._response(number, provider.decoder, entry, request)
        self._fold(answered, subagent, began and began + took, number)

    def read_aside(self, number: int, entry: HarEntry) -> None:
        """A compaction, or a request that is not read. It goes with the latest conversation."""
        decoding: type[Decoder] = UnreadDecoder
        opened, request, sent = e.Responded(str(number), aside=True), None, entry.request
        if is_compaction(sent.url):
            decoding = PROVIDERS["responses"].decoder
            with suppress(ValueError):
                request = PROVIDERS["responses"].request((sent.post_data or Body()).data)
                opened = opening(request, str(number), aside=True)
        told = filter(is_about_spend, self._response(number, decoding, entry, request))
        self._fold([opened, *told], self.open[-1], moment(entry.started_date_time), number)

    def _conversation(self, request: RequestBody | None, number: int) -> str | None:
        if request is None or not self.open:
            return self.open[-1] if self.open else None
        best: str | None = f"{self.name}-{number}"
        top = 0.0
        for subagent in reversed(self.open):
            thread = self.folding.thread(subagent)
            # Where the requests so far were not saved, there is only their order to go by.
            score = affinity(thread, request) if thread.config else 0.5
            if score == 1:
                return subagent
            if score > top:
                best, top = subagent, score
        return best

    def _response(
        self, number: int, decoding: type[Decoder], entry: HarEntry, request: RequestBody | None
    ) -> list[e.Event]:
        response = entry.response or Received()
        if response.status <= 0:
            return decoding(str(number)).close(Failure("the request got no response"))
        config, body = request.config if request else None, response.content or Body()
        decoder = decoding(
            str(number), response.status, response.named_headers, entry.request.url, config
        )
        try:
            data = body.data
        except ValueError:
            data = b""
        if not (data or response.status >= 300 or decoding is UnreadDecoder):
            message = "its response's body was not saved; export the HAR with content"
            lost = self.problem(number, message, lost=True)
            return [lost, e.Responded(str(number), stop="unknown")]
        events = [*decoder.feed(data), *decoder.close()]
        if decoder.failure is CUT_SHORT and type(body.size) is int and body.size > len(data):
            events.append(self.problem(number, "only part of its response was saved", lost=True))
        return events

    def _fold(
        self, events: list[e.Event], subagent: str | None, time: datetime | None, number: int
    ) -> None:
        for event in events:
            if type(event) is e.Problem and event.file is None:
                event = replace(event, message=f"entry {number}: {event.message}", file=self.file)
            self.folding.feed(replace(event, subagent=subagent, time=time))


FORMAT = Format("har", events, claims_document=claims)
