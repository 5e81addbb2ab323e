"""A HAR file of model traffic, read by the decoders that read it live.

One conversation in the file is the session. Any other that is mixed in with it, such as a request
for a title, becomes a subagent.
"""

import base64
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.conversations.exchange import Exchange, exchange_for
from retold.conversations.router import Conversation, Router, leading_events
from retold.errors import Unreadable
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model import events as e
from retold.model.value import Value, moment
from retold.providers.failures import CUT_SHORT, Failure
from retold.providers.wire import listed
from retold.session.fold import Fold


class Body(Value, frozen=True):
    text: str | None = None
    encoding: str | None = None
    size: Any = None

    @property
    def data(self) -> bytes:
        """Empty if it cannot be decoded."""
        text = self.text or ""
        try:
            return base64.b64decode(text) if self.encoding == "base64" else text.encode()
        except ValueError:
            return b""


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
    reader = _HarReader(source.stem.partition(".har")[0], source.name)
    exchanges = []
    for number, given in enumerate(source.document["log"]["entries"], 1):
        try:
            entry = msgspec.convert(given, HarEntry, strict=False)
        except msgspec.ValidationError as error:
            yield reader.problem(number, f"it cannot be read ({error}); skipped", lost=True)
            continue
        sent = entry.request
        text = (sent.post_data and sent.post_data.text) or ""
        if exchange := exchange_for(sent.method, sent.url, text.encode(errors="replace")):
            exchanges.append((number, exchange, entry))
    if all(exchange.aside for _, exchange, _ in exchanges):
        raise Unreadable(
            f"{source.name}: a HAR file with no request to a model that retold reads: "
            "Anthropic Messages, OpenAI Chat Completions and Responses, and Gemini."
        )
    # The format does not promise an order.
    if all(moment(entry.started_date_time) for _, _, entry in exchanges):
        exchanges.sort(key=lambda exchange: moment(exchange[2].started_date_time) or 0)
    # What is beside the conversations needs one to belong to.
    first = next(found for found in exchanges if not found[1].aside)
    exchanges.remove(first)
    # Each is let go of once it is read, since a request holds its whole conversation.
    exchanges = [*reversed(exchanges), first]
    while exchanges:
        reader.read(*exchanges.pop())
    session = reader.fold.session
    yield from leading_events(session) or session.events


class _HarReader:
    def __init__(self, name: str, file: str) -> None:
        self.name, self.file = name, file
        self.fold = Fold()
        self._router = Router(self._new)
        self._number = 0
        self._begun: set[str | None] = set()

    def _new(self) -> Conversation:
        subagent = f"{self.name}-{self._number}" if self._router.awake else None
        return Conversation(self.fold, subagent)

    def problem(self, number: int, message: str, lost: bool = False) -> e.Problem:
        kind: Any = "damaged" if lost else "missing"
        return e.Problem(kind, f"entry {number}: {message}", self.file, lost=lost)

    def read(self, number: int, exchange: Exchange, entry: HarEntry) -> None:
        self._number, began, sent = number, moment(entry.started_date_time), entry.request.post_data
        if sent and sent.text:
            exchange.read(sent.data)
        request = None if exchange.aside else exchange.request
        conversation = self._router.place(request) if request else self._router.latest()
        subagent = conversation.subagent
        if subagent not in self._begun and exchange.provider:
            parent = e.Parent(self.name) if subagent else None
            meta = e.Meta(subagent or self.name, "har", created_at=began, parent=parent)
            model = request.config.model if request else None
            header = e.header(replace(meta, provider=exchange.provider.name, model=model))
            self._fold([header], subagent, began, number)
            self._begun.add(subagent)
        self._fold(exchange.open(conversation.folding, str(number)), subagent, began, number)
        took = timedelta(milliseconds=0 if exchange.aside else min(max(entry.time or 0, 0), 1e9))
        self._fold(
            self._response(number, exchange, entry), subagent, began and began + took, number
        )

    def _response(self, number: int, exchange: Exchange, entry: HarEntry) -> list[e.Event]:
        response = entry.response or Received()
        if response.status <= 0:
            return exchange.close(Failure("the request got no response"))
        exchange.respond(response.status, response.named_headers, entry.request.url)
        body = response.content or Body()
        data = body.data
        if exchange.provider and not data and response.status < 300:
            message = "its response's body was not saved; export the HAR with content"
            lost = self.problem(number, message, lost=True)
            return [lost, e.Responded(exchange.id, stop="unknown")]
        events = [*exchange.feed(data), *exchange.close()]
        cut_short = exchange.decoder and exchange.decoder.failure is CUT_SHORT
        if cut_short and type(body.size) is int and body.size > len(data):
            events.append(self.problem(number, "only part of its response was saved", lost=True))
        return events

    def _fold(
        self, events: list[e.Event], subagent: str | None, time: datetime | None, number: int
    ) -> None:
        for event in events:
            if type(event) is e.Problem and event.file is None:
                event = replace(event, message=f"entry {number}: {event.message}", file=self.file)
            self.fold.feed(replace(event, subagent=subagent, time=time))


FORMAT = Format("har", events, claims_document=claims)
