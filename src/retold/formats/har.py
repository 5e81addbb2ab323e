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

from retold.errors import Unreadable
from retold.formats.source import Source
from retold.model import events as e
from retold.model.value import Value, moment
from retold.providers import Provider, provider_at
from retold.providers.exchange import affinity, news
from retold.providers.failures import Failure
from retold.providers.leading import leading_events
from retold.providers.wire import Request
from retold.session.fold import Fold

MAX_OPEN = 256
"""A request is tried against this many conversations, the latest first."""


class Body(Value, frozen=True):
    text: str | None = None
    encoding: str | None = None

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


class Entry(Value, frozen=True, rename="camel"):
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
            entry = msgspec.convert(given, Entry, strict=False)
        except msgspec.ValidationError as error:
            yield reader.problem(number, f"it cannot be read ({error}); skipped", lost=True)
            continue
        if entry.request.method.upper() == "POST" and (provider := provider_at(entry.request.url)):
            exchanges.append((number, provider, entry))
    if not exchanges:
        raise Unreadable(
            f"{source.name}: a HAR file with no request to a model. retold reads those to "
            "Anthropic Messages, OpenAI Chat Completions and Responses, and Gemini."
        )
    # The format does not promise an order.
    if all(moment(entry.started_date_time) for _, _, entry in exchanges):
        exchanges.sort(key=lambda exchange: moment(exchange[2].started_date_time) or 0)
    for exchange in exchanges:
        reader.read(*exchange)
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

    def read(self, number: int, provider: Provider, entry: Entry) -> None:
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
        asked += news(self.folding.thread(subagent), request, attempt) if request else ()
        self._fold(asked or [e.Responded(attempt)], subagent, began, number)
        took = timedelta(milliseconds=min(max(entry.time or 0, 0), 1e9))
        answered = self._response(number, provider, entry.response or Received())
        self._fold(answered, subagent, began and began + took, number)

    def _conversation(self, request: Request | None, number: int) -> str | None:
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

    def _response(self, number: int, provider: Provider, response: Received) -> list[e.Event]:
        decoder = provider.decoder(str(number), response.status)
        if response.status <= 0:
            return decoder.close(Failure("the request got no response"))
        try:
            data = (response.content or Body()).data
        except ValueError:
            data = b""
        if data or response.status >= 300:
            return [*decoder.feed(data), *decoder.close()]
        message = "its response's body was not saved; export the HAR with content"
        return [self.problem(number, message, lost=True), e.Responded(str(number), stop="unknown")]

    def _fold(
        self, events: list[e.Event], subagent: str | None, time: datetime | None, number: int
    ) -> None:
        for event in events:
            if type(event) is e.Problem and event.file is None:
                event = replace(event, message=f"entry {number}: {event.message}", file=self.file)
            self.folding.feed(replace(event, subagent=subagent, time=time))
