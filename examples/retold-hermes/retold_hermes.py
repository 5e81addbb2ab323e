"""Hermes Agent's `state.db`, as a format for retold.

Hermes logs tokens for each session and model, and not for each response. So a session has its
spend, and its runs have none.
"""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from retold import events as e
from retold.events import Config, Opaque, Reasoning, Text, ToolCall, ToolResult, Usage
from retold.formats import Format, Source
from retold.formats.helpers import folder_in, stamped, unknown

Row = dict[str, Any]

_TOOLS = {
    "terminal": "shell",
    "execute_code": "shell",
    "process": "shell",
    "read_file": "read",
    "search_files": "read",
    "write_file": "write",
    "patch": "write",
    "web_extract": "web",
    "web_search": "web",
    "delegate_task": "agent",
}


def folders() -> list[Path]:
    """The databases alone: beside them are settings and keys."""
    usual = Path.home() / ".hermes"
    if os.name == "nt":
        usual = folder_in("LOCALAPPDATA", Path.home()) / "hermes"
    home = folder_in("HERMES_HOME", usual)
    return [home / "state.db", *sorted(home.glob("profiles/*/state.db"))]


def sessions(source: Source) -> dict[str, list[object]]:
    """A subagent is read with its parent, so a change to it is a change to that session."""
    rows = {row["id"]: row for row in source.query("SELECT * FROM sessions ORDER BY started_at")}
    counts = "SELECT session_id, count(*), max(id), total(active) FROM messages GROUP BY 1"
    messages = {row["session_id"]: row for row in source.query(counts)}
    found: dict[str, list[object]] = {}
    tops: dict[str, str] = {}
    for id, row in rows.items():
        tops[id] = tops.get(row["parent_session_id"], id) if row["source"] == "subagent" else id
        found.setdefault(tops[id], []).append(({**row, "system_prompt": None}, messages.get(id)))
    return found


def events(source: Source) -> Iterator[e.Event]:
    (row,) = source.query("SELECT * FROM sessions WHERE id = ?", source.session)
    origin = row["parent_session_id"]
    return _session(source, row, origin and e.Parent(origin, fork=row["source"] != "subagent"))


def _session(source: Source, session: Row, parent: e.Parent | None) -> Iterator[e.Event]:
    id, model, branch = session["id"], session.get("model"), session.get("git_branch")
    meta = e.Meta(
        id,
        "hermes",
        title=session.get("title"),
        created_at=_time(session["started_at"]),
        workspace=session.get("cwd"),
        model=model,
        parent=parent,
        extra={"git_branch": branch} if branch else None,
    )
    yield e.header(meta)
    yield e.Configured(Config(model, None, session.get("system_prompt"), workspace=meta.workspace))
    rows = source.query("SELECT * FROM messages WHERE session_id = ? ORDER BY id", id)
    yield from _spend(source, session, sum(row["role"] == "assistant" for row in rows))

    children = source.query(
        """SELECT *, (SELECT content FROM messages WHERE session_id = s.id ORDER BY id) AS task
        FROM sessions s WHERE parent_session_id = ? AND source = 'subagent' AND started_at >= ?
        AND id != ? ORDER BY started_at""",
        *(id, session["started_at"], source.session),
    )
    inactive: list[Row] = []
    for row in rows:
        if row["active"]:
            yield from _taken_back(inactive)
            inactive = []
        else:
            inactive.append(row)
        # A branch begins with copies of its parent's messages.
        copied = parent is not None and parent.fork and row["timestamp"] < session["started_at"]
        for event in stamped(_message(source, row, copied), None, _time(row["timestamp"])):
            yield event
            for block in event.content if type(event) is e.Said and not copied else ():
                if type(block) is ToolCall and block.name == "delegate_task":
                    yield from _delegated(source, id, block, children)
    yield from _taken_back(inactive)
    for child in children:
        yield from _subagent(source, child, e.Parent(id))
    if session["source"] == "subagent" and not (rows and _is_answer(rows[-1])):
        yield e.Gap(f"subagent {id} has no answer, and its last request is not logged")


def _spend(source: Source, session: Row, responses: int) -> Iterator[e.Event]:
    """It comes before the first prompt, so that no one run is charged with all of it."""
    sums = source.query("SELECT * FROM session_model_usage WHERE session_id = ?", session["id"])
    for at, row in enumerate(sums):
        read, written = row["cache_read_tokens"], row["cache_write_tokens"]
        usage = Usage(
            row["input_tokens"] + read + written,
            row["output_tokens"],
            read,
            written,
            reasoning_tokens=row["reasoning_tokens"],
            # Any other status is an estimate, or a 0 that stands for unknown.
            cost_usd=row["actual_cost_usd"] if row["cost_status"] == "actual" else None,
        )
        requests, time = row["api_call_count"] or None, _time(row["last_seen"])
        yield e.Responded(
            f"usage-{at}", model=row["model"], usage=usage, aside=True, requests=requests, time=time
        )
    if sum(row["api_call_count"] for row in sums) < responses:
        yield e.Gap("Hermes has not logged the tokens of every response", ("requests",))


def _message(source: Source, row: Row, copied: bool) -> Iterator[e.Event]:
    id, role, content = str(row["id"]), row["role"], _content(row["content"] or "")
    standing = "inherited" if copied else "current"
    if role == "tool":
        text = "".join(part.text for part in content if type(part) is Text)
        yield e.Returned(id, ToolResult(row["tool_call_id"], content, _status(text)), standing)
    elif role == "assistant":
        if row.get("reasoning"):
            content.insert(0, Reasoning(row["reasoning"]))
        try:
            content += [_call(call) for call in json.loads(row["tool_calls"] or "[]")]
        except (ValueError, LookupError, TypeError):
            yield unknown(row["tool_calls"], source, None, among_calls=True)
        yield e.Said(id, content, "assistant", "model", standing)
        if row.get("finish_reason") == "length" and not copied:
            yield e.RunEnded(stop_cause="max_tokens")
    elif role == "user":
        yield e.Said(id, content, standing=standing)
    else:
        yield e.Said(id, content, "system", "harness", standing)


def _content(stored: str) -> list[Any]:
    parts = _json(stored.removeprefix("\0json:")) if stored.startswith("\0json:") else None
    if not isinstance(parts, list):
        return [Text(stored)] if stored else []
    return [
        Text(part["text"]) if isinstance(part, dict) and "text" in part else Opaque("hermes", part)
        for part in parts
    ]


def _call(call: Row) -> ToolCall:
    text = call["function"]["arguments"]
    arguments = _json(text)
    return ToolCall(
        call["id"], call["function"]["name"], arguments, text if arguments is None else None
    )


def _status(text: str) -> str:
    result = _json(text)
    if isinstance(result, dict):
        failed = result.get("error") or result.get("exit_code") or result.get("success") is False
        return "error" if failed else "ok"
    return "error" if text.startswith("Tool '") and "' does not exist" in text else "unknown"


def _taken_back(rows: list[Row]) -> Iterator[e.Event]:
    for kind, compacted in (("truncating", False), ("summarising", True)):
        if ids := [str(row["id"]) for row in rows if bool(row.get("compacted")) == compacted]:
            yield e.Rewritten(kind, drop=ids)


def _delegated(source: Source, id: str, call: ToolCall, children: list[Row]) -> Iterator[e.Event]:
    """Only its task joins a subagent to its call. Those that are read are taken off the list."""
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    tasks = arguments.get("tasks")
    for task in tasks if isinstance(tasks, list) else [arguments]:
        goal = task.get("goal") if isinstance(task, dict) else None
        if child := next((child for child in children if child["task"] == goal), None):
            children.remove(child)
            yield from _subagent(source, child, e.Parent(id, call.id))
        else:
            yield source.missing(f"no session was found for a task of call {call.id}", lost=True)


def _subagent(source: Source, session: Row, parent: e.Parent) -> Iterator[e.Event]:
    return stamped(_session(source, session, parent), session["id"])


def _is_answer(row: Row) -> bool:
    return row["role"] == "assistant" and not row["tool_calls"]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _time(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


FORMAT = Format(
    "hermes",
    events,
    claims_tables=lambda tables: {"sessions", "messages", "messages_fts"} <= tables,
    sessions=sessions,
    agent=True,
    tools=_TOOLS,
    folders=folders,
    names=("state.db",),
)
