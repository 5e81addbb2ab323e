"""A shop's support chat. Run it from this folder with `uvicorn app:app`.

It works offline, on a scripted stand-in. To use a real model, set CHAT_MODEL to its name, along
with OPENAI_API_KEY and, for another vendor, OPENAI_BASE_URL.
"""

import asyncio
import json
import os
import secrets
from pathlib import Path
from uuid import NAMESPACE_URL, UUID, uuid5

import stand_in
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.staticfiles import StaticFiles
from openai import AsyncOpenAI, OpenAIError
from pydantic import BaseModel, Field

import retold

LOGS = Path(os.environ.get("CHAT_LOGS", "chats"))
MODEL = os.environ.get("CHAT_MODEL")
MAX_TURNS = 8

PROMPT = "You help a shop's customers. Look orders up, and show each one found as an order card."
ORDERS = {
    17: {"number": 17, "item": "Walnut desk lamp", "stage": "shipped", "arrives": "Thursday"},
    23: {"number": 23, "item": "Linen apron, two", "stage": "packed", "arrives": "Monday"},
}


def function(name: str, description: str, **types: str) -> dict:
    properties = {field: {"type": kind} for field, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    spec = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": spec}


TOOLS = [
    function("lookup_order", "Find an order by its number.", number="integer"),
    function(
        "order_card",
        "Show an order to the customer.",
        number="integer",
        item="string",
        stage="string",
        arrives="string",
    ),
]
# The arguments of an emit tool reach the page as a card. Those of any other tool never do.
CARDS = [retold.ToolSpec("order_card", emit=True)]

# One client for every conversation: each request is captured by the recorder around it.
if MODEL:
    client = AsyncOpenAI(http_client=retold.async_http_client())
else:
    client = AsyncOpenAI(
        api_key="unused",
        base_url="http://localhost/v1",
        http_client=retold.async_http_client(transport=stand_in.transport),
    )


async def lookup_order(number: int) -> dict:
    await asyncio.sleep(0.7)  # A slow warehouse, so that there is a pending chip to see.
    return ORDERS[number]


async def answer(rec: retold.Recorder, text: str) -> None:
    """The agent's loop. The log is its only state, so it carries on after a restart."""
    rec.user(text)
    for _ in range(MAX_TURNS):
        messages = retold.messages_for(rec.session, "openai")
        async with client.chat.completions.stream(
            model=MODEL or "stand-in",
            messages=messages,
            tools=TOOLS,
            stream_options={"include_usage": True},  # Without this, the cost is unknown.
        ) as stream:
            reply = (await stream.get_final_completion()).choices[0].message
        if not reply.tool_calls:
            return
        for call in reply.tool_calls:
            if call.function.name == "order_card":
                rec.result(call.id, "Shown.")
                continue
            try:
                rec.result(call.id, await lookup_order(**json.loads(call.function.arguments)))
            except (KeyError, TypeError, ValueError):
                rec.result(call.id, "There is no such order.", status="error")


def thread_of(visitor: str) -> str:
    """A real app would look up its signed-in user's threads. Here a cookie is the user."""
    return str(uuid5(NAMESPACE_URL, visitor))


def owns(request: Request, thread: str) -> bool:
    return "visitor" in request.cookies and thread == thread_of(request.cookies["visitor"])


class Question(BaseModel):
    run: UUID
    text: str = Field(min_length=1, max_length=4000)


app = FastAPI()


@app.post("/threads")
def open_thread(request: Request, response: Response, new: bool = False) -> dict:
    visitor = (not new and request.cookies.get("visitor")) or secrets.token_urlsafe()
    response.set_cookie("visitor", visitor, max_age=30 * 86400, httponly=True, samesite="strict")
    return {"thread": thread_of(visitor)}


@app.post("/threads/{thread}/questions", status_code=204)
async def ask(thread: str, question: Question, request: Request) -> None:
    """Returns when the run is over. The page hears of the run, and of a failure, on the stream."""
    if not owns(request, thread):
        raise HTTPException(403, "This is not your conversation.")
    try:
        async with retold.record(LOGS / f"{thread}.jsonl", run_id=question.run, tools=CARDS) as rec:
            if not rec.session.history:
                rec.configure(system_prompt=PROMPT)
            await answer(rec, question.text)
    except retold.Busy:
        raise HTTPException(409, "Wait for the last answer to finish.") from None
    except OpenAIError:
        pass  # The run has ended as failed, with the cause in its log.


app.mount("/chat", retold.asgi(LOGS, authorize=owns))
app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
