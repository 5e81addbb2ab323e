"""The same agent on each official SDK: one question, one tool call, one answer.

Run as a program, it holds every such conversation at once, with the SDKs' own HTTP clients.
"""

import asyncio
import inspect
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import anthropic
import openai
from google import genai
from mock_provider import Reply

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
LOOKUP = {"name": "lookup", "description": "Find an order."}


def lookup(order):
    return f"{order} has shipped"


async def settled(value):
    return await value if inspect.isawaitable(value) else value


async def listed(stream):
    stream = await settled(stream)
    return [each async for each in stream] if hasattr(stream, "__aiter__") else list(stream)


async def final(manager, getter):
    if hasattr(manager, "__aenter__"):
        async with manager as stream:
            return await getattr(stream, getter)()
    with manager as stream:
        return getattr(stream, getter)()


async def on_anthropic(question, is_async, stream, http):
    client = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(http_client=http)
    messages = [{"role": "user", "content": question}]
    asked = {"model": "claude-haiku-4-5", "max_tokens": 99, "system": "Be brief."}
    asked |= {"messages": messages, "tools": [LOOKUP | {"input_schema": SCHEMA}]}
    while True:
        if stream:
            reply = await final(client.messages.stream(**asked), "get_final_message")
        else:
            reply = await settled(client.messages.create(**asked))
        if (call := reply.content[-1]).type != "tool_use":
            return call.text
        result = {"type": "tool_result", "tool_use_id": call.id, "content": lookup(**call.input)}
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": [result]})


async def on_openai(question, is_async, stream, http):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(http_client=http)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    tools = [{"type": "function", "function": LOOKUP | {"parameters": SCHEMA, "strict": True}}]
    asked = {"model": "gpt-5-mini", "messages": messages, "tools": tools}
    while True:
        if stream:
            manager = client.chat.completions.stream(
                **asked, stream_options={"include_usage": True}
            )
            reply = await final(manager, "get_final_completion")
        else:
            reply = await settled(client.chat.completions.create(**asked))
        if not (message := reply.choices[0].message).tool_calls:
            return message.content
        (call,) = message.tool_calls
        result = lookup(**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]


async def on_responses(question, is_async, stream, http):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(http_client=http)
    items = [{"role": "user", "content": question}]
    asked = {"model": "gpt-5-mini", "instructions": "Be brief.", "input": items}
    asked["tools"] = [LOOKUP | {"type": "function", "parameters": SCHEMA}]
    while True:
        if stream:
            reply = (await listed(client.responses.create(**asked, stream=True)))[-1].response
        else:
            reply = await settled(client.responses.create(**asked))
        if (call := reply.output[-1]).type != "function_call":
            return reply.output_text
        result = lookup(**json.loads(call.arguments))
        items += reply.output
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def on_gemini(question, is_async, stream, http):
    options = {"httpx_async_client" if is_async else "httpx_client": http}
    client = genai.Client(http_options=options if http else None)
    # The SDK runs the tool loop itself.
    config = {"system_instruction": "Be brief.", "tools": [typed_lookup]}
    chat = (client.aio if is_async else client).chats.create(
        model="gemini-2.5-flash", config=config
    )
    if not stream:
        return (await settled(chat.send_message(question))).text
    chunks = await listed(chat.send_message_stream(question))
    parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts or []]
    return "".join(part.text or "" for part in parts)


def typed_lookup(order: str) -> str:
    return lookup(order)


typed_lookup.__name__ = "lookup"

AGENTS = {
    "anthropic": on_anthropic,
    "openai": on_openai,
    "responses": on_responses,
    "gemini": on_gemini,
}
WAYS = list(product(AGENTS, ["sync", "async"], ["whole", "streamed"]))


def ask(provider, mode, delivery, http=None):
    question = f"{provider}-{mode}-{delivery}"
    return asyncio.run(AGENTS[provider](question, mode == "async", delivery == "streamed", http))


def ask_pydantic_ai(http=None):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(http_client=http))
    model = OpenAIChatModel("gpt-5-mini", provider=provider)
    agent = Agent(model, instructions="Be brief.", tools=[typed_lookup])
    return asyncio.run(agent.run("openai-pydantic-ai")).output


if __name__ == "__main__":
    # An SDK closes a dropped async client on whichever loop is running, and asyncio logs that.
    logging.getLogger("asyncio").disabled = True
    with ThreadPoolExecutor(len(WAYS)) as pool:
        answers = list(pool.map(lambda way: ask(*way), WAYS))
    print(json.dumps([*answers, ask_pydantic_ai()]))


def shop(seen):
    if seen.results:
        return Reply(f"Order {seen.prompt} is on its way.", usage=(20, 7))
    return Reply(calls=[("lookup", {"order": seen.prompt})], usage=(10, 3))
