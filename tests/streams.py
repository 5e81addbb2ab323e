"""A strict client of the chat stream: what a real one would call a gap fails the test here."""

import json
import re
import sys
from contextlib import contextmanager

import httpx2
import msgspec
from browser import PATIENCE

KEY = "a-key-for-the-tests"
THREAD = "0b9c1f0e-5d0a-4c57-9a53-3a3f1d6e7c11"


class View:
    def __init__(self):
        self.segments, self.outcomes, self.cursor = {}, {}, None

    def apply(self, frame):
        """Take a frame, as a value or as the dict of its id, kind and data."""
        frame = plain(frame)
        kind, run, self.cursor = frame["kind"], frame.get("runId"), frame["id"]
        if kind == "stale":
            self.outcomes.clear()
        if kind in ("stale", "cursor", "reconnect"):
            return
        assert run not in self.outcomes, f"{frame} comes after its run's end"
        if kind == "reset":
            segments = self.segments.setdefault(run, [])
            assert frame["seq"] == 0 and frame["segment"] <= len(segments)
            segments[frame["segment"] :] = [[]]
        elif kind in ("done", "failure"):
            assert self.segments[run]
            self.outcomes[run] = kind
        elif kind == "tool_end":
            started = [f for s in self.segments[run] for f in s if f.get("ref") == frame["ref"]]
            assert [f["kind"] for f in started] == ["tool_start"]
            started[0].update(frame)
        else:
            segment = self.segments[run][frame["segment"]]
            assert frame["seq"] == len(segment) + 1 and frame.get("text") != ""
            segment.append(frame)

    def transcript(self, run):
        items = []
        for frame in (frame for segment in self.segments[run] for frame in segment):
            if frame["kind"] == "data":
                items.append({"type": "data", "tool": frame["tool"], "payload": frame["payload"]})
            elif frame["kind"] != "token":
                found = {name: frame.get(name, []) for name in ("queries", "citations")}
                status = frame.get("status", "pending")
                items.append({"type": "tool", "name": frame["tool"], "status": status, **found})
            elif items and items[-1]["type"] == "text":
                items[-1]["content"] += frame["text"]
            else:
                items.append({"type": "text", "content": frame["text"], "citations": []})
        return items


def plain(value):
    return json.loads(msgspec.json.encode(value))


def as_live(items):
    """Fetched items as they look live."""
    return [item | {"citations": []} if item["type"] == "text" else item for item in plain(items)]


def server_command(folder):
    """For `browser.running`."""
    code = "import retold, sys, uvicorn; _, folder, key, port = sys.argv; "
    code += "uvicorn.run(retold.asgi(folder, key=key), port=int(port), log_level='error')"
    return [sys.executable, "-c", code, folder, KEY, "{port}"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def grant(url, thread=THREAD):
    answer = httpx2.post(f"{url}/api/v1/threads/{thread}/stream-token", headers=bearer(KEY))
    return answer.raise_for_status().json()


@contextmanager
def subscribed(url, thread=THREAD, after=None, **query):
    """An iterator of the stream's frames, each a dict of its id, its kind and its data."""
    granted = grant(url, thread)
    headers = bearer(granted["token"]) | ({"Last-Event-ID": after} if after else {})
    with httpx2.stream(
        "GET", granted["url"], headers=headers, params=query, timeout=PATIENCE
    ) as response:
        assert response.status_code == 200
        assert response.headers["content-type"].startswith("text/event-stream")
        yield _parsed(response.iter_bytes())


def _parsed(chunks):
    rest = b""
    for chunk in chunks:
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            if not block.startswith(b":"):
                id, kind, data = re.fullmatch(rb"id: (.+)\nevent: (.+)\ndata: (.+)", block).groups()
                frame = {"id": id.decode(), "kind": kind.decode()}
                assert (frame | json.loads(data)).items() >= frame.items()
                yield frame | json.loads(data)


def up_to(frames, *kinds):
    """The frames up to and with the next of one of these kinds."""
    taken = []
    for frame in frames:
        taken.append(frame)
        if frame["kind"] in kinds:
            return taken
    raise AssertionError(f"the stream ended without {kinds}: {taken}")
