"""1,000 subscribers follow a run of 500 tokens a second. Prints how many lost a frame, and the
delay's 50th and 99th percentile in ms. Server, writer and subscribers are three processes."""

import json
import multiprocessing
import re
import resource
import selectors
import socket
import time
from collections import Counter

import httpx2
import uvicorn

import retold

SUBSCRIBERS, RATE, SECONDS = 1000, 500, 12
TOKEN = re.compile(rb'"text":"(\d+)@([\d.]+) ')


def serve(listener):
    uvicorn.Server(uvicorn.Config(retold.asgi(".", key="k"), log_level="error")).run([listener])


def write():
    with retold.record("t.jsonl") as rec:
        rec.user("Go.")
        start = time.time()
        for n in range(RATE * SECONDS):
            time.sleep(max(0, start + n / RATE - time.time()))
            rec.text(f"{n}@{time.time():.4f} ")


def listen(address):
    """For each subscriber, what it received and when. It is parsed later, to keep up."""
    url = f"http://127.0.0.1:{address[1]}/api/v1/threads/t/stream-token"
    token = httpx2.post(url, headers={"authorization": "Bearer k"}, timeout=30).json()["token"]
    selector, received, shared = selectors.DefaultSelector(), [], {}
    for _ in range(SUBSCRIBERS):
        connection = socket.create_connection(address)
        connection.sendall(
            f"GET /stream/t HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        received.append([])
        selector.register(connection, selectors.EVENT_READ, received[-1])
    writer = multiprocessing.Process(target=write)
    writer.start()
    deadline = time.time() + SECONDS + 30
    while selector.get_map() and time.time() < deadline:
        for key, _ in selector.select(1):
            data = key.fileobj.recv(2**20)
            key.data.append((time.time(), shared.setdefault(data, data)))
            if not data or b"event: done" in data[-400:]:
                selector.unregister(key.fileobj)
                key.fileobj.close()
    writer.join()
    return received


def report(received):
    delays, lost = Counter(), 0
    for reads in received:
        numbers, rest = [], b""
        for at, data in reads:
            whole, _, rest = (rest + data).rpartition(b"\n\n")
            for number, recorded in TOKEN.findall(whole):
                numbers.append(int(number))
                delays[round((at - float(recorded)) * 1000)] += 1
        lost += numbers != list(range(RATE * SECONDS))
    ordered = sorted(delays.elements())
    print(json.dumps([lost, ordered[len(ordered) // 2], ordered[len(ordered) * 99 // 100]]))


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most) if most > 0 else 4096, most))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=[listener])
        server.start()
        try:
            received = listen(listener.getsockname())
        finally:
            server.terminate()
            server.join()
    report(received)
