"""Driving the decoders and the exchange logic as capture does, without a connection."""

import json
import re
from itertools import count

import httpx2
from mock_provider import Reply, Seen, render
from support import load

import retold
from retold.conversations.additions import additions
from retold.model import events as e
from retold.providers import PROVIDERS, provider_at
from retold.session.fold import Fold, fold

DAY = "2026-11-02"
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
        self.provider, self.fold, self.numbers = PROVIDERS[provider], Fold(), count(1)
        self.feed(*events or [e.header(e.Meta("s"))])

    @property
    def session(self):
        return self.fold.session

    def feed(self, *events):
        for event in events:
            self.fold.feed(event)

    def request(self, body, **settings):
        body = body if isinstance(body, dict) else {"model": "m", "messages": body} | settings
        return self.provider.request(json.dumps(body), PATHS[self.provider.name])

    def send(self, body, reply=None, **settings):
        """Record a request and the reply to it, and return what the request changed."""
        number = next(self.numbers)
        attempt = f"try{number}"
        events = additions(self.fold.folding(), self.request(body, **settings), attempt)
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


def har_entry(provider, answer, url=None, status=200, headers=(), second=0, **asked):
    """One exchange. `answer` is a whole body, or a stream's bytes."""
    prompt = {"role": "user", "content": "Go"}
    sent = {"model": "m", "messages": [prompt]}
    if provider == "responses":
        sent = {"model": "m", "input": "Go"}
    elif provider == "gemini":
        sent = {"contents": [{"parts": [{"text": "Go"}]}]}
    return {
        "startedDateTime": f"{DAY}T10:00:{second:02}Z",
        "request": {
            "method": "POST",
            "url": url or f"http://127.0.0.1{PATHS[provider]}",
            "postData": {"text": json.dumps(sent | asked)},
        },
        "response": {
            "status": status,
            "headers": [{"name": name, "value": value} for name, value in headers],
            "content": {"text": answer.decode() if type(answer) is bytes else json.dumps(answer)},
        },
    }


def from_har(folder, *entries):
    path = folder / "traffic.har"
    path.write_text(json.dumps({"log": {"entries": entries}}), "utf-8")
    return retold.read(path)


def captured(folder, *entries):
    """The same exchanges as a recording client sees them. Its transport sends nothing."""
    responses = (entry["response"] for entry in entries)

    def answer(request):
        response = next(responses)
        headers = [(header["name"], header["value"]) for header in response["headers"]]
        return httpx2.Response(
            response["status"], headers=headers, text=response["content"]["text"]
        )

    http = retold.http_client(transport=httpx2.MockTransport(answer))
    with retold.record(folder / "traffic.jsonl"):
        for sent in (entry["request"] for entry in entries):
            http.request(sent["method"], sent["url"], content=sent["postData"]["text"])
    # Prices change, so it is dated as the entries are.
    log = folder / "traffic.jsonl"
    log.write_text(re.sub(r'(?<="time":")[\d-]+', DAY, log.read_text("utf-8")), "utf-8")
    return retold.read(log)


def completion(message=None, finish="stop", **more):
    choice = {"message": {"role": "assistant"} | (message or {"content": "Done"})}
    return {"id": "c1", "model": "m", "choices": [choice | {"finish_reason": finish}]} | more


def anthropic_answer(*blocks, stop="end_turn", **more):
    content = blocks or [{"type": "text", "text": "Done"}]
    return {
        "type": "message",
        "id": "m1",
        "model": "m",
        "content": content,
        "stop_reason": stop,
    } | more


def response_of(*items, **more):
    return {"id": "r1", "model": "m", "status": "completed", "output": items} | more


def candidate(*parts, finish="STOP", **more):
    content = {"role": "model", "parts": parts or [{"text": "Done"}]}
    return {"candidates": [{"content": content, "finishReason": finish}]} | more
