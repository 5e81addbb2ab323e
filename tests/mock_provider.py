"""A loopback server that speaks all four providers, streamed and not, from a script.

    with MockProvider([Reply(calls=[("lookup", {"order": 17})]), "It has shipped."]) as mock:
        OpenAI(base_url=mock.url + "/v1", api_key="k").chat.completions.create(...)
        mock.requests[0].body

A script is a list of replies, used in turn, or a function from a `Seen` to a reply. A reply is a
`Reply` or just its text. When a list runs out, the last prompt is echoed. It shares no code with
retold, so that it is a second opinion on what a provider sends and accepts.
"""

import gzip
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from provider_rules import fault_in


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is `(name, arguments)` or `(name, arguments, id)`."""
    reasoning: str = ""
    usage: tuple = (10, 5)
    status: int = 200
    error: str | None = None
    """An error's type. Under status 200 it comes after the text, inside the stream."""
    headers: dict = field(default_factory=dict)
    cut: int | None = None
    """Stop after this many events (or bytes, if not streamed). Negative counts from the end."""
    abort: bool = False
    """With `cut`: drop the connection, where otherwise the body ends cleanly."""
    gzip: bool = False
    before_event: object = None
    """Called with each event's number before it is sent. It may block."""


@dataclass
class Seen:
    """A request that the server got."""

    provider: str
    path: str
    headers: dict
    body: dict
    rejected: str | None = None

    @property
    def messages(self):
        found = next(self.body[k] for k in ("messages", "input", "contents") if k in self.body)
        return [{"role": "user", "content": found}] if isinstance(found, str) else found

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def stream(self):
        return bool(self.body.get("stream")) or ":streamGenerateContent" in self.path

    @property
    def prompt(self):
        """The last text that the user wrote."""
        texts = (_text(message) for message in self.messages[::-1] if message.get("role") == "user")
        return next(filter(None, texts), "")

    @property
    def results(self):
        """The tool results that end the request, as text."""
        found = []
        for message in reversed(self.messages):
            if not (results := _results(message)):
                break
            found[:0] = results
        return found


def _text(message):
    content = message.get("content", message.get("parts")) or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _results(message):
    if message.get("role") == "tool":
        return [_text(message)]
    if message.get("type") == "function_call_output":
        return [_text({"content": message["output"]})]
    parts = message.get("content", message.get("parts"))
    return [
        json.dumps(part["functionResponse"]["response"]) if "parts" in message else _text(part)
        for part in (parts if isinstance(parts, list) else [])
        if part.get("type") == "tool_result" or "functionResponse" in part
    ]


def _pieces(text):
    return re.findall(r"\s*\S+|\s+", text)


def _halves(arguments):
    text = json.dumps(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


def _anthropic(reply, seen, number, calls):
    blocks, events = [], []

    def block(whole, start, *deltas):
        at = {"index": len(blocks)}
        blocks.append(whole)
        events.append({"type": "content_block_start", "content_block": whole | start} | at)
        events.extend({"type": "content_block_delta", "delta": delta} | at for delta in deltas)
        events.append({"type": "content_block_stop"} | at)

    if reply.reasoning:
        block(
            {"type": "thinking", "thinking": reply.reasoning, "signature": "c2lnbmVk"},
            {"thinking": "", "signature": ""},
            *({"type": "thinking_delta", "thinking": p} for p in _pieces(reply.reasoning)),
            {"type": "signature_delta", "signature": "c2lnbmVk"},
        )
    if reply.text:
        deltas = ({"type": "text_delta", "text": piece} for piece in _pieces(reply.text))
        block({"type": "text", "text": reply.text}, {"text": ""}, *deltas)
    for name, arguments, id in calls:
        deltas = ({"type": "input_json_delta", "partial_json": p} for p in _halves(arguments))
        block(
            {"type": "tool_use", "id": id, "name": name, "input": arguments}, {"input": {}}, *deltas
        )
    usage = {"input_tokens": reply.usage[0], "output_tokens": reply.usage[1]}
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": seen.model}
    start = message | {"content": [], "usage": usage | {"output_tokens": 1}}
    return (
        message | stop | {"content": blocks, "usage": usage},
        [{"type": "message_start", "message": start}, *events],
        [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}],
    )


def _openai(reply, seen, number, calls):
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": seen.model}
    message = {"role": "assistant", "content": reply.text or None}
    deltas = [{"role": "assistant", "content": ""}]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    deltas += [{"reasoning_content": piece} for piece in _pieces(reply.reasoning)]
    deltas += [{"content": piece} for piece in _pieces(reply.text)]
    for index, (name, arguments, id) in enumerate(calls):
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        whole = call | {"function": {"name": name, "arguments": json.dumps(arguments)}}
        message.setdefault("tool_calls", []).append(whole)
        fragments = [call, *({"function": {"arguments": half}} for half in _halves(arguments))]
        deltas += [{"tool_calls": [fragment | {"index": index}]} for fragment in fragments]
    taken, given = reply.usage
    usage = {"prompt_tokens": taken, "completion_tokens": given, "total_tokens": taken + given}
    finish = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    whole = {
        "object": "chat.completion",
        "choices": [finish | {"message": message}],
        "usage": usage,
    }
    chunk = head | {"object": "chat.completion.chunk"}
    counted = (seen.body.get("stream_options") or {}).get("include_usage")
    return (
        head | whole,
        [chunk | {"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas],
        [
            chunk | {"choices": [finish | {"delta": {}}]},
            *([chunk | {"choices": [], "usage": usage}] if counted else []),
            "[DONE]",
        ],
    )


def _responses(reply, seen, number, calls):
    output, events = [], []

    def item(whole, start, *deltas):
        at = {"output_index": len(output)}
        output.append(whole)
        events.append({"type": "response.output_item.added", "item": whole | start} | at)
        events.extend(delta | at | {"item_id": whole["id"]} for delta in deltas)
        events.append({"type": "response.output_item.done", "item": whole} | at)

    def deltas(kind, pieces, **place):
        return [{"type": f"response.{kind}.delta", "delta": piece} | place for piece in pieces]

    done, going = {"status": "completed"}, {"status": "in_progress"}
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        item(
            {"type": "reasoning", "id": f"rs_{number}", "summary": summary}
            | {"encrypted_content": "c2lnbmVk"},
            {"summary": []},
            *deltas("reasoning_summary_text", _pieces(reply.reasoning), summary_index=0),
        )
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        item(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}
            | done,
            {"content": []} | going,
            {
                "type": "response.content_part.added",
                "content_index": 0,
                "part": part | {"text": ""},
            },
            *deltas("output_text", _pieces(reply.text), content_index=0, logprobs=[]),
        )
    for name, arguments, id in calls:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        item(
            call | {"arguments": json.dumps(arguments)} | done,
            {"arguments": ""} | going,
            *deltas("function_call_arguments", _halves(arguments)),
        )
    taken, given = reply.usage
    usage = {
        "input_tokens": taken,
        "output_tokens": given,
        "total_tokens": taken + given,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": seen.model}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    whole = head | done | {"output": output, "usage": usage}
    events.insert(0, {"type": "response.created", "response": head | going | {"output": []}})
    events.append({"type": "response.completed", "response": whole})
    events = [event | {"sequence_number": n} for n, event in enumerate(events)]
    return whole, events[:-1], events[-1:]


def _gemini(reply, seen, number, calls):
    def chunk(parts, given, **more):
        usage = {"promptTokenCount": reply.usage[0], "candidatesTokenCount": given}
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "index": 0} | more],
            "usageMetadata": usage | {"totalTokenCount": reply.usage[0] + given},
            "modelVersion": seen.model,
            "responseId": f"gemini-{number}",
        }

    thoughts = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
    asked = [{"functionCall": {"name": name, "args": arguments}} for name, arguments, _ in calls]
    if asked:
        asked[0]["thoughtSignature"] = "c2lnbmVk"
    said = [{"text": reply.text}] if reply.text else []
    return (
        chunk(thoughts + said + asked, reply.usage[1], finishReason="STOP"),
        [chunk([part], 1) for part in thoughts + [{"text": p} for p in _pieces(reply.text)]],
        [chunk(asked or [{"text": ""}], reply.usage[1], finishReason="STOP")],
    )


_PROVIDERS = {
    "/v1/messages": ("anthropic", _anthropic),
    "/chat/completions": ("openai", _openai),
    "/responses": ("responses", _responses),
    "enerateContent": ("gemini", _gemini),
}


def _error(provider, status, kind, message="the mock was told to fail"):
    if provider == "gemini":
        return {
            "error": {"code": status if status >= 400 else 503, "message": message, "status": kind}
        }
    return {"type": "error", "error": {"type": kind, "code": kind, "message": message}}


def render(reply, seen, number=1):
    """The chunks of a response's body."""
    if reply.status >= 300:
        return [json.dumps(_error(seen.provider, reply.status, reply.error)).encode()]
    calls = [(*call, f"call_{number}_{n}")[:3] for n, call in enumerate(reply.calls)]
    speak = dict(_PROVIDERS.values())[seen.provider]
    whole, events, ending = speak(reply, seen, number, calls)
    if reply.error:
        whole = _error(seen.provider, 200, reply.error)
        ending = [whole]
    if not seen.stream:
        return [json.dumps(whole).encode()[: reply.cut]]
    named = seen.provider in ("anthropic", "responses")
    end = "\r\n\r\n" if seen.provider == "gemini" else "\n\n"
    return [
        (
            (f"event: {event['type']}\n" if named else "")
            + f"data: {event if isinstance(event, str) else json.dumps(event)}{end}"
        ).encode()
        for event in (events + ending)[: reply.cut]
    ]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self._send(Reply(), [b'{"object": "list", "data": []}'])

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = self.path.partition("?")[0]
        provider = next((name for end, (name, _) in _PROVIDERS.items() if path.endswith(end)), None)
        if provider is None:
            return self._send(Reply(status=404), [b'{"error": {"message": "no such path"}}'])
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(provider, self.path, headers, json.loads(data))
        if self.server.strict:
            seen.rejected = fault_in(provider, seen.messages, seen.body)
        self.server.requests.append(seen)
        if seen.rejected:
            error = _error(provider, 400, "invalid_request_error", seen.rejected)
            return self._send(Reply(status=400), [json.dumps(error).encode()])
        reply = self.server.reply_to(seen)
        chunks = render(reply, seen, next(self.server.numbers))
        self._send(reply, chunks, seen.stream and reply.status < 300)

    def _send(self, reply, chunks, stream=False):
        headers = {"content-type": "text/event-stream" if stream else "application/json"}
        if reply.gzip:
            headers["content-encoding"] = "gzip"
            packed = gzip.compress(b"".join(chunks))
            chunks = [packed[at : at + 100] for at in range(0, len(packed), 100)]
        self.send_response(reply.status)
        for name, value in (headers | {"transfer-encoding": "chunked"} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for number, chunk in enumerate(filter(None, chunks)):
            if reply.before_event:
                reply.before_event(number)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if reply.abort:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


class MockProvider(ThreadingHTTPServer):
    """`strict` rejects an ill-formed list of messages with a 400, as the real providers do."""

    request_queue_size = 1024

    def __init__(self, script=(), strict=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script if callable(script) else list(script)
        self.strict, self.requests, self.numbers = strict, [], count(1)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "GOOGLE_GEMINI_BASE_URL": self.url,
            **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), "mock-key"),
        }

    def reply_to(self, seen):
        if callable(self.script):
            reply = self.script(seen)
        else:
            try:
                reply = self.script.pop(0)
            except IndexError:
                reply = f"You said: {seen.prompt}"
        return Reply(reply) if isinstance(reply, str) else reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
