"""Recorded responses give what the providers' own SDKs get from the same bytes."""

import json

import anthropic
import httpx2
import openai
import pytest
from google import genai
from mock_provider import Reply, Seen, render
from openai.lib.streaming.chat import ChatCompletionStreamState
from provider_support import PATHS, Tape, decoded, events_of, responses_in
from support import samples

from retold.conversations.additions import additions
from retold.model.blocks import Reasoning, ToolCall
from retold.providers.outgoing import messages_for
from retold.session.fold import fold

NOWHERE = "http://127.0.0.1"
"""Every client here has a transport that answers by itself."""


def _anthropic(http):
    return anthropic.Anthropic(api_key="k", base_url=NOWHERE, http_client=http, max_retries=0)


def anthropic_message(http, stream, messages=()):
    client, asked = _anthropic(http).beta.messages, {"model": "m", "max_tokens": 1}
    if not stream:
        return client.create(messages=messages, **asked)
    with client.stream(messages=messages, **asked) as events:
        return events.get_final_message()


def from_anthropic(http, stream):
    message = anthropic_message(http, stream)
    used, blocks = message.usage, message.content
    cached = used.cache_read_input_tokens or 0
    taken = used.input_tokens + cached + (used.cache_creation_input_tokens or 0)
    return (
        "".join(block.text for block in blocks if block.type == "text"),
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        [(block.name, block.input) for block in blocks if block.type.endswith("tool_use")],
        (taken, cached, used.output_tokens),
    )


def _openai(http):
    return openai.OpenAI(api_key="k", base_url=NOWHERE, http_client=http, max_retries=0)


def from_openai(http, stream):
    answer = _openai(http).chat.completions.create(model="m", messages=[], stream=stream)
    if stream:
        state = ChatCompletionStreamState()
        for chunk in answer:
            for choice in chunk.choices:
                # The SDK's accumulator raises on a compatible server's citations.
                choice.delta.annotations = None
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    message, used = answer.choices[0].message, answer.usage
    cached = used.prompt_tokens_details.cached_tokens if used.prompt_tokens_details else 0
    return (
        (message.content or "") + (message.refusal or ""),
        getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or "",
        [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()],
        (used.prompt_tokens, cached, used.completion_tokens),
    )


def from_responses(http, stream):
    answer = _openai(http).responses.create(model="m", input="", stream=stream)
    response = list(answer)[-1].response if stream else answer
    calls, used = [], response.usage
    for item in response.output:
        if item.type in ("function_call", "mcp_call"):
            calls.append((item.name, json.loads(item.arguments)))
        elif item.type == "web_search_call":
            action = item.action.model_dump(exclude={"sources"}, exclude_none=True)
            calls.append(("web_search", action))
    thoughts = [item.summary for item in response.output if item.type == "reasoning"]
    return (
        response.output_text,
        "".join("\n\n".join(part.text for part in summary) for summary in thoughts),
        calls,
        (used.input_tokens, used.input_tokens_details.cached_tokens, used.output_tokens),
    )


def _gemini(http):
    options = genai.types.HttpOptions(base_url=NOWHERE, httpx_client=http)
    return genai.Client(api_key="k", http_options=options)


def from_gemini(http, stream):
    client = _gemini(http)
    asked = {"model": "m", "contents": "x"}
    if stream:
        chunks = list(client.models.generate_content_stream(**asked))
    else:
        chunks = [client.models.generate_content(**asked)]
    parts, used = (
        [part for chunk in chunks for part in chunk.parts or ()],
        chunks[-1].usage_metadata,
    )
    calls = []
    for call in (part.function_call for part in parts if part.function_call):
        if call.name:
            calls.append((call.name, call.args or {}))
        # The SDK leaves streamed arguments in pieces.
        for piece in call.partial_args or ():
            key = piece.json_path.removeprefix("$.")
            calls[-1][1][key] = calls[-1][1].get(key, "") + piece.string_value
    grounding = chunks[-1].candidates[0].grounding_metadata
    if grounding and grounding.web_search_queries:
        calls.append(("web_search", {"queries": [q for q in grounding.web_search_queries if q]}))
    return (
        "".join(part.text or "" for part in parts if not part.thought),
        "".join(part.text or "" for part in parts if part.thought),
        calls,
        (
            used.prompt_token_count + (used.tool_use_prompt_token_count or 0),
            used.cached_content_token_count or 0,
            (used.candidates_token_count or 0) + (used.thoughts_token_count or 0),
        ),
    )


def serving(data, status=200):
    """A client that gets these bytes, and whether they are a stream."""
    stream = not data.lstrip().startswith(b"{")
    headers = {"content-type": "text/event-stream" if stream else "application/json"}
    answer = httpx2.MockTransport(lambda _: httpx2.Response(status, content=data, headers=headers))
    return httpx2.Client(transport=answer), stream


def official(provider, status, data):
    try:
        return globals()[f"from_{provider}"](*serving(data, status))
    except (anthropic.APIError, openai.APIError, genai.errors.APIError):
        return "an error"


def ours(provider, status, data):
    events, decoder = events_of(provider, data, status=status)
    for size in (1 if len(data) < 30_000 else 13, 2 + len(data) % 97, 4096):
        assert events_of(provider, data, size, status)[0] == events
    session = fold(events)
    assert session.problems == []
    if decoder.failure:
        return "an error"
    (message,), used = session.history, session.attempts[0].usage
    return (
        message.text,
        "".join(block.text for block in message.content if type(block) is Reasoning),
        [(block.name, block.arguments) for block in message.content if type(block) is ToolCall],
        (used.input_tokens, used.cache_read_tokens, used.output_tokens),
    )


@pytest.mark.parametrize("har", samples("providers/*.har"))
def test_recorded_traffic(har):
    for response in responses_in(har):
        assert ours(*response) == official(*response)


@pytest.mark.parametrize("provider", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_parallel_calls(provider, stream):
    calls = [("find", {"q": "é\u2028🙂"}), ("find", {}), ("add", {"n": [1, 2.5]})]
    reply = Reply("Two\u2028lines, 🙂.", calls, "Let me see.", usage=(12, 34))
    body = {"model": "m", "stream": stream, "stream_options": {"include_usage": True}}
    data = b"".join(render(reply, Seen(provider, "", {}, body)))
    # As raw UTF-8, so that some chunks end inside a character.
    data = data.replace(b"Two\\u2028", "Two\u2028".encode()).replace(
        b" \\ud83d\\ude42", " 🙂".encode()
    )
    expected = (reply.text, reply.reasoning, calls, (12, 0, 34))
    assert ours(provider, 200, data) == official(provider, 200, data) == expected


@pytest.mark.parametrize("provider", PATHS)
@pytest.mark.parametrize("status", [200, 500, 529])
def test_errors(provider, status):
    reply = Reply("Partly", status=status, error="overloaded_error")
    data = b"".join(render(reply, Seen(provider, "", {}, {"model": "m", "stream": True})))
    assert ours(provider, status, data) == official(provider, status, data) == "an error"


@pytest.mark.parametrize("har", samples("providers/anthropic-*[!0].har"))
def test_anthropic_gets_its_own_blocks_back_exactly(har):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item not in (None, False)}
        return list(map(plain, value)) if isinstance(value, list) else value

    def parts(blocks):
        # Blank text is refused, so it joins the text before it.
        others = [
            block.get("citations", block)
            for block in plain(blocks)
            if len(block) > 2 or "text" not in block
        ]
        return others, "".join(block.get("text", "") for block in blocks).strip()

    _, _, data = next(responses_in(har))
    sent = [block.to_dict() for block in anthropic_message(*serving(data)).content]
    resent = messages_for(decoded("anthropic", data)[0], "anthropic")[1:2]
    assert parts([block for message in resent for block in message["content"]]) == parts(sent)


def loop_anthropic(http):
    messages = [{"role": "user", "content": "q"}]
    answer = anthropic_message(http, True, messages).content
    results = [{"type": "tool_result", "tool_use_id": b.id, "content": "r"} for b in answer[2:]]
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": results}]
    anthropic_message(http, True, messages)


def loop_openai(http):
    create, messages = _openai(http).chat.completions.create, [{"role": "user", "content": "q"}]
    answer = create(model="m", messages=messages).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "r"} for c in answer.tool_calls]
    create(model="m", messages=[*messages, answer.model_dump(), *results])


def loop_responses(http):
    create, items = _openai(http).responses.create, [{"role": "user", "content": "q"}]
    items += create(model="m", input=items).output
    items += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "r"} for c in items[3:]
    ]
    create(model="m", input=items)


def loop_gemini(http):
    client = _gemini(http)
    chat = client.chats.create(model="m")
    calls = list(chat.send_message_stream("q"))[-1].function_calls
    answer = genai.types.Part.from_function_response
    chat.send_message([answer(name=call.name, response={"result": "r"}) for call in calls])


@pytest.mark.parametrize("provider", PATHS)
def test_an_answer_as_its_sdk_resends_it_is_no_change(provider):
    tape = Tape(provider)
    replies = [Reply("Wait a moment.", [("f", {"a": 1}), ("f", {})], "Let me see."), Reply("Done.")]

    def answer(request):
        seen = Seen(provider, str(request.url), {}, json.loads(request.content))
        data, attempt = b"".join(render(replies.pop(0), seen)), str(len(replies))
        read, decoder = (
            tape.provider.request(request.content, seen.path),
            tape.provider.decoder(attempt),
        )
        tape.feed(
            *additions(tape.fold.folding(), read, attempt), *decoder.feed(data), *decoder.close()
        )
        return serving(data)[0].send(request)

    globals()[f"loop_{provider}"](httpx2.Client(transport=httpx2.MockTransport(answer)))
    assert tape.convo == ["q", "Let me see.+Wait a moment.+f+f", "r+r", "Done."]
    assert (tape.session.rewrites, len(tape.session.configs)) == ([], 1)
