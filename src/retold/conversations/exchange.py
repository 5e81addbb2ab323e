"""One request and its response as events, whether they are passing or were saved.

No fault in reading them gets out: it becomes a problem.
"""

from collections.abc import Mapping
from typing import Any

from retold.conversations.additions import additions
from retold.model import events as e
from retold.providers import PROVIDERS, Provider, is_compaction, provider_at
from retold.providers.decoder import Decoder
from retold.providers.failures import Failure
from retold.providers.unread import BilledDecoder, UnreadDecoder, is_billed, is_unread
from retold.providers.wire import RequestBody
from retold.session.fold import Folding


class Exchange:
    """Without a provider, it asks a model in an API that is not read."""

    def __init__(
        self,
        provider: Provider | None,
        url: str,
        aside: bool,
        other: type[Decoder] = UnreadDecoder,
    ) -> None:
        self.provider, self.aside = provider, aside
        self.id = ""
        self.request: RequestBody | None = None
        self.decoder: Decoder | None = None
        self._url = url
        self._decoding = provider.decoder if provider else other
        self._fault: object = None
        self._responded = False

    def read(self, body: Any) -> None:
        """The request's body: its bytes, or its JSON."""
        try:
            if not isinstance(body, bytes | dict):
                self._fault = "its body is no JSON object, or is too large"
            elif self.provider:
                self.request = self.provider.request(body, self._url)
        except Exception as error:
            self._fault = error

    def open(self, folding: Folding, id: str) -> list[e.Event]:
        """What the request adds to a conversation, in which `id` must be new."""
        self.id = id
        if self.request and self.aside:
            config = self.request.config
            return [e.Responded(id, model=config.model, provider=config.provider, aside=True)]
        if self.request:
            try:
                return additions(folding, self.request, id)
            except Exception as error:
                self._fault = error
        opened = e.Responded(id, aside=self.aside)
        if self._fault is None or self.provider is None:
            return [opened]
        message = f"a request could not be read ({self._fault}); only its response is recorded"
        return [e.Problem("damaged", message, lost=not self.aside), opened]

    def respond(self, status: int, headers: Mapping[str, str], url: str) -> None:
        config = self.request.config if self.request else None
        self.decoder, self._responded = self._decoding(self.id, status, headers, url, config), True

    def feed(self, chunk: bytes) -> list[e.Event]:
        try:
            events = self.decoder.feed(chunk) if self.decoder else []
        except Exception as error:
            events = self._give_up(error)
        return _about_spend(events) if self.aside else events

    def close(self, failure: Failure | None = None) -> list[e.Event]:
        if not self._responded:
            self.decoder = self._decoding(self.id)
        try:
            events = self.decoder.close(failure) if self.decoder else []
        except Exception as error:
            events = self._give_up(error)
        return _about_spend(events) if self.aside else events

    def _give_up(self, error: Exception) -> list[e.Event]:
        self.decoder = None
        message = f"the rest of a response could not be read ({type(error).__name__}: {error})"
        return [e.Problem("damaged", message, lost=True), e.Responded(self.id, stop="unknown")]


def exchange_for(method: str, url: str, body: bytes, aside: bool = False) -> Exchange | None:
    """None if the request asks no model."""
    if is_compaction(url):
        return Exchange(PROVIDERS["responses"], url, aside=True)
    if method.upper() == "POST" and (provider := provider_at(url)):
        return Exchange(provider, url, aside)
    if is_unread(method, url, body):
        return Exchange(None, url, aside=True)
    return Exchange(None, url, True, BilledDecoder) if is_billed(method, url) else None


def _about_spend(events: list[e.Event]) -> list[e.Event]:
    """An aside has no message for content to go in, and the conversation does not read it."""
    return [
        event
        for event in events
        if type(event) is e.Problem or (type(event) is e.Responded and not event.content)
    ]
