"""Driving the decoders and the exchange logic as capture does, without a connection."""

import json
from itertools import count

from mock_provider import Reply, Seen, render
from support import load

from retold.model import events as e
from retold.providers import PROVIDERS, provider_at
from retold.providers.exchange import news
from retold.session.fold import Fold, fold

PATHS = {
    "anthropic": "/v1/messages",
    "openai": "/v1/chat/completions",
    "responses": "/v1/responses",
    "gemini": "/v1beta/models/m:generateContent",
}


def events_of(provider, data, size=None, status=200):
    decoder, size = PROVIDERS[provider].decoder("a", status), size or len(data) or 1
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    return [event for chunk in chunks for event in decoder.feed(chunk)] + decoder.close(), decoder


def decoded(provider, data, status=200):
    """The session that one response makes, and its decoder."""
    events, decoder = events_of(provider, data, status=status)
    return fold(events), decoder


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def streamed(provider, reply):
    body = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
    return render(reply, Seen(provider, "", {}, body))


def responses_in(har):
    """The provider, status and body of each."""
    for entry in load(har)["log"]["entries"]:
        response = entry["response"]
        name = provider_at(entry["request"]["url"]).name
        yield name, response["status"], response["content"]["text"].encode()


class Tape:
    """One conversation being recorded."""

    def __init__(self, provider="openai", events=()):
        self.provider, self.folding, self.numbers = PROVIDERS[provider], Fold(), count(1)
        self.feed(*events or [e.header(e.Meta("s"))])

    @property
    def session(self):
        return self.folding.session

    def feed(self, *events):
        for event in events:
            self.folding.feed(event)

    def request(self, body, **settings):
        body = body if isinstance(body, dict) else {"model": "m", "messages": body} | settings
        return self.provider.request(json.dumps(body), PATHS[self.provider.name])

    def send(self, body, reply=None, **settings):
        """Record a request and the reply to it, and return what the request changed."""
        number = next(self.numbers)
        attempt = f"try{number}"
        events = news(self.folding.thread(), self.request(body, **settings), attempt)
        self.feed(*events)
        if reply is not None:
            reply = Reply(reply) if isinstance(reply, str) else reply
            seen = Seen(self.provider.name, "", {}, {"model": "m", "stream": True})
            decoder = self.provider.decoder(attempt, reply.status)
            self.feed(*decoder.feed(b"".join(render(reply, seen, number))), *decoder.close())
        return events[:-1]

    @property
    def convo(self):
        return [_words(message) for message in self.session.convo.messages]

    def standing(self, standing):
        return [_words(message) for message in self.session.history if message.standing == standing]


def _words(message):
    return "+".join(getattr(block, "name", None) or block.text for block in message.content)
