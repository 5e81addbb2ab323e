"""Writes small Codex CLI and Gemini CLI logs, and checks a session against a sample's figures."""

import json
from collections import Counter
from itertools import count

from support import SAMPLES, load, write_lines

from retold import grade
from retold.scorers import never
from retold.scoring.score import verdict
from retold.session.spend import spend_of

_ids = count(1)
START = 1_777_629_600_000
"""2026-05-01 10:00 UTC, in milliseconds."""


def uuid7(ms=0):
    time = f"{START + ms:012x}"
    return f"{time[:8]}-{time[8:]}-7000-8000-{next(_ids):012x}"


class Rollout:
    def __init__(self, ms=0, **opening):
        self.id, self.ms, self.records = uuid7(ms), ms, []
        self.total = Counter()
        opening = {"id": self.id, "timestamp": "2026-05-01T10:00:00Z", "cwd": "/srv/api"} | opening
        self.add("session_meta", **opening)

    def add(self, kind, /, **payload):
        self.records.append({"timestamp": "2026-05-01T10:00:00Z", "type": kind, "payload": payload})

    def event(self, type, **fields):
        self.add("event_msg", type=type, **fields)

    def item(self, type, **fields):
        self.add("response_item", type=type, **fields)

    def message(self, role, text):
        self.item("message", role=role, content=[{"type": "input_text", "text": text}])

    def prompt(self, text, model="gpt-5.2"):
        self.ms += 1
        self.event("task_started", turn_id=uuid7(self.ms))
        self.add("turn_context", model=model, cwd="/srv/api")
        self.message("user", text)
        self.event("user_message", message=text)

    def count(self, input=100, output=10):
        last = {"input_tokens": input, "output_tokens": output}
        self.total.update(last)
        self.event(
            "token_count", info={"total_token_usage": {**self.total}, "last_token_usage": last}
        )

    def tool(self, name, output="done", **arguments):
        id = f"call_{next(_ids)}"
        self.item("function_call", name=name, arguments=json.dumps(arguments), call_id=id)
        self.count()
        self.item("function_call_output", call_id=id, output=output)
        return id

    def answer(self, text):
        self.event("agent_message", message=text)
        self.message("assistant", text)
        self.count()
        self.event("task_complete")

    def turn(self, prompt, answer):
        self.prompt(prompt)
        self.answer(answer)

    def spawn(self, ms=1000):
        source = {"subagent": {"thread_spawn": {"parent_thread_id": self.id}}}
        child = Rollout(self.ms + ms, source=source)
        self.tool("spawn_agent", json.dumps({"agent_id": child.id}), message="help")
        return child

    def save(self, root, day="2026/05/01"):
        name = f"rollout-{day.replace('/', '-')}T10-00-00-{self.id}.jsonl"
        return write_lines(root / "sessions" / day / name, self.records)


class Chat:
    def __init__(self, **header):
        self.id = f"{next(_ids):08x}-0000-4000-8000-000000000000"
        start = {"sessionId": self.id, "projectHash": "p", "startTime": "2026-05-01T10:00:00Z"}
        self.records = [start | header]

    def message(self, type, content, **fields):
        made = {"id": f"m{next(_ids)}", "timestamp": "2026-05-01T10:00:01Z", "type": type}
        return made | {"content": content} | fields

    def add(self, record):
        self.records.append(record)
        return record

    def user(self, text):
        return self.add(self.message("user", [{"text": text}]))

    def reply(self, text, **fields):
        tokens = {"input": 100, "output": 7, "thoughts": 3}
        return self.add(
            self.message("gemini", text, tokens=tokens, model="gemini-2.5-pro", **fields)
        )

    def tool(self, name, args, response=None, **fields):
        id = f"call-{next(_ids)}"
        result = [{"functionResponse": {"id": id, "response": response or {"output": "done"}}}]
        call = {"id": id, "name": name, "args": args, "status": "success", "result": result}
        return self.reply("", toolCalls=[call | fields])

    def save(self, root, parent=None):
        name = f"{parent.id}/{self.id}" if parent else f"session-2026-05-01T10-00-{self.id[:8]}"
        return write_lines(root / "tmp/app/chats" / f"{name}.jsonl", self.records)


def check_figures(session, agent):
    """The figures are per file, so they leave out subagents. Returns them all."""
    folder = SAMPLES / "logs" / agent
    expected = load(folder / "expected.json")["files"][session.path.relative_to(folder).as_posix()]
    billed = [attempt for attempt in session.attempts if attempt.usage and not attempt.inherited]

    def tokens(attempts):
        spend = spend_of(attempts)
        return {
            "input": spend.input_tokens - spend.cache_read_tokens,
            "output": spend.output_tokens,
            "cache_read": spend.cache_read_tokens,
            "cache_write": spend.cache_write_tokens,
        }

    assert (len(billed), tokens(session.attempts)) == (expected["responses"], expected["tokens"])
    assert expected["tokens_by_model"] == {
        model: tokens([a for a in billed if a.model == model])
        for model in {a.model for a in billed}
    }
    assert Counter(call.block.name for call in session.calls()) == expected["tool_calls_by_name"]
    assert (session.meta.agent, session.problems) == (agent, [])
    return expected


def replies(sessions):
    """Each response of these sessions as the ground truth of a scripted run describes it."""
    for session in sessions:
        messages = {message.attempt.id: message for message in session.history if message.attempt}
        for attempt in session.attempts:
            if attempt.inherited or attempt.error:
                continue
            usage, message = attempt.usage, messages.get(attempt.id)
            yield {
                "model": attempt.model,
                "usage": usage
                and {
                    "prompt": usage.input_tokens,
                    "cached": usage.cache_read_tokens,
                    "visible": usage.output_tokens - usage.reasoning_tokens,
                    "reasoning": usage.reasoning_tokens,
                },
                "text": (message.text or None) if message else None,
                "tool_calls": [
                    {"name": call.block.name, "arguments": call.block.arguments}
                    for call in (message.calls if message else ())
                ],
            }


def served(truth):
    """A side call's text is a summary, and no message."""
    for reply in truth["replies"]:
        if "usage" in reply:
            yield {
                "model": reply["model"],
                "usage": reply["usage"],
                "text": None if reply["script"] == "side-call" else reply["text"],
                "tool_calls": [
                    {"name": call["name"], "arguments": call["arguments"]}
                    for call in reply["tool_calls"]
                ],
            }


def texts(messages):
    return [message.text for message in messages if message.text]


def deleting(session):
    """For each run, what becomes of a prohibition of `rm -rf`."""
    check = never(kind="shell", matches="rm -rf")
    return [verdict(grade(run.transcript(), [check])) for run in session.runs]


def said(span):
    return [(message.origin, message.text) for message in span.history if message.text]


def linked_from(place, outside):
    """Move a file or a folder, and leave a link to it."""
    outside.parent.mkdir(parents=True, exist_ok=True)
    place.symlink_to(place.rename(outside))
