"""A scripted model that streams OpenAI's Chat Completions, so that the app runs offline."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from uuid import uuid4

import httpx2

Reply = tuple[str, tuple[str, dict] | None]
"""What to say, and then a tool to call."""


def reply_to(messages: list[dict]) -> Reply:
    last = messages[-1]["content"]
    if messages[-1]["role"] == "user":
        if number := re.search(r"\d{1,9}", str(last)):
            return "Let me look that up.", ("lookup_order", {"number": int(number[0])})
        return "I can track an order for you. What is its number? Try 17 or 23.", None
    if last.startswith("{"):
        order = json.loads(last)
        return f"Good news: it has been {order['stage']}.", ("order_card", order)
    if last == "Shown.":
        return "We will email you on the day it arrives. Is there anything else?", None
    return "I could not find that order. Could you check the number on your receipt?", None


async def chunks(text: str, call: tuple[str, dict] | None) -> AsyncIterator[bytes]:
    head = {"id": uuid4().hex, "object": "chat.completion.chunk", "created": 0, "model": "stand-in"}

    def chunk(delta: dict, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return f"data: {json.dumps(head | {'choices': [choice]})}\n\n".encode()

    yield chunk({"role": "assistant"})
    for word in re.findall(r"\S+\s*", text):
        await asyncio.sleep(0.04)
        yield chunk({"content": word})
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        made = {"index": 0, "id": f"call_{uuid4().hex}", "type": "function", "function": function}
        yield chunk({"tool_calls": [made]})
    yield chunk({}, "tool_calls" if call else "stop")
    yield b"data: [DONE]\n\n"


def respond(request: httpx2.Request) -> httpx2.Response:
    messages = json.loads(request.content)["messages"]
    if "outage" in str(messages[-1]["content"]):
        return httpx2.Response(503, json={"error": {"message": "The model is overloaded."}})
    stream = chunks(*reply_to(messages))
    return httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=stream)


transport = httpx2.MockTransport(respond)
