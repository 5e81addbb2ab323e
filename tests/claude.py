"""Writes small Claude Code logs."""

from itertools import count

from support import write_lines

_ids = count(1)
LAST = object()


class Log:
    def __init__(self, session="s1", **common):
        self.common = {"sessionId": session, "version": "2.1.50", "cwd": "/srv/app", **common}
        self.records, self.last = [], None

    def add(self, type, parent=LAST, **fields):
        id = f"u{next(_ids)}"
        time = f"2026-05-01T10:{len(self.records) // 60 % 60:02}:{len(self.records) % 60:02}Z"
        parent = self.last if parent is LAST else parent
        self.records.append(
            {"type": type, "uuid": id, "parentUuid": parent, "timestamp": time}
            | self.common
            | fields
        )
        self.last = id
        return id

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def reply(
        self,
        *blocks,
        id=None,
        input=10,
        output=5,
        stop="end_turn",
        model="claude-sonnet-4-5",
        **fields,
    ):
        message = {
            "id": id or f"msg_{next(_ids)}",
            "model": model,
            "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks],
            "stop_reason": stop,
            "usage": {"input_tokens": input, "output_tokens": output},
        }
        return self.add("assistant", message=message, **fields)

    def result(self, call, content="done", error=False, **fields):
        return self.user(
            [{"type": "tool_result", "tool_use_id": call, "content": content, "is_error": error}],
            **fields,
        )

    def tool(self, name, content="done", **arguments):
        call = use(name, **arguments)
        self.reply(call, stop="tool_use")
        return self.result(call["id"], content)

    def save(self, path):
        return write_lines(path, self.records)


def use(name, id=None, **arguments):
    return {"type": "tool_use", "id": id or f"toolu_{next(_ids)}", "name": name, "input": arguments}


def progress(parent, child, call):
    """Copy a subagent's prompt, calls and results into its parent's log, as Claude Code does."""
    for at, record in enumerate(child.records):
        content = record["message"]["content"]
        if at == 0 or content[0]["type"] != "text":
            held = {key: record[key] for key in ("type", "uuid", "timestamp", "message")}
            data = {"type": "agent_progress", "agentId": record["agentId"], "message": held}
            parent.add("progress", data=data, parentToolUseID=call)
