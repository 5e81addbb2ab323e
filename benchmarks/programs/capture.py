"""Prints the CPU microseconds that capture adds to a streamed chunk, log write included, and
those that the openai SDK's own accumulation takes."""

import json
import time
from itertools import count

import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

import retold

CHUNKS = 5000
REQUEST = {"model": "gpt-5", "messages": [{"role": "user", "content": "Go."}], "stream": True}


def chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    body = {
        "id": "chatcmpl-0123456789abcdefghijklmn",
        "object": "chat.completion.chunk",
        "created": 1,
    }
    return f"data: {json.dumps(body | {'model': 'gpt-5', 'choices': [choice]})}\n\n".encode()


words = (chunk({"content": f" w{n}"}) for n in range(CHUNKS))
stream = [chunk({"role": "assistant"}), *words, chunk({}, "stop"), b"data: [DONE]\n\n"]
headers = {"content-type": "text/event-stream"}
http = retold.http_client(
    transport=httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=iter(stream))
    )
)
client = openai.OpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
parsed, logs = list(client.chat.completions.create(**REQUEST)), count()


def read():
    with http.stream("POST", "http://127.0.0.1/v1/chat/completions", json=REQUEST) as response:
        for _ in response.iter_bytes():
            pass


def record():
    with retold.record(f"{next(logs)}.jsonl") as rec:
        read()
    return rec.session.history[-1].text


def accumulate():
    state = ChatCompletionStreamState()
    for each in parsed:
        state.handle_chunk(each)
    return state.get_final_completion().choices[0].message.content


assert record() == accumulate()
spent = {job: [] for job in (read, record, accumulate)}
for _ in range(9):
    for job, times in spent.items():
        started = time.process_time()
        job()
        times.append((time.process_time() - started) / CHUNKS * 1e6)
print(json.dumps([min(spent[record]) - min(spent[read]), min(spent[accumulate])]))
