"""A tool call as one line that opens to its arguments and results."""

from typing import Any

from retold.model.blocks import ToolResult
from retold.model.history import Call
from retold.model.tools import command_of
from retold.reports import words
from retold.reports.html.diffs import diff, edit_of, tally
from retold.reports.html.markup import Child, Html, el, fold_out
from retold.reports.html.prose import footnotes
from retold.reports.html.values import fields, output, part

_RAN = ("ok", "unknown")
_PLANS = ("todos", "plan")
_TASK = ("content", "step", "description")
_HINTS = {"unknown": "The log does not say how this call went"}


def tool(call: Call, workspace: str | None, running: bool) -> Html:
    if call.emit:
        return card(call.block.name, call.block.input)
    given = call.block.input
    edit = edit_of(given) if call.profile.kind == "write" else None
    tasks = _tasks(given)
    gist = (edit and edit.files) or _progress(tasks) or words.gist(call, 240)
    if workspace and len(workspace) > 1 and call.profile.kind in ("read", "write"):
        gist = gist.replace(f"{workspace}/", "")
    status = "unanswered" if call.status == "pending" and not running else call.status
    summary = [
        el("i.status", role="img", aria_label=status, title=_HINTS.get(status)),
        el("b", call.block.name),
        el("span.gist", gist),
        el("small", tally(edit) if edit and status in _RAN else _outcome(call, status)),
    ]
    arguments = [fields(edit.rest), diff(edit)] if edit else _arguments(call)
    if tasks:
        items = (el("li", text, data_state=state) for text, state in tasks)
        arguments = (
            el("ul.tasks", items),
            fields({k: v for k, v in given.items() if k not in _PLANS}),
        )
    return fold_out(f"line.tool.{status}", summary, arguments, map(result, call.results))


def card(name: str, payload: Any) -> Html:
    return el("figure.card", el("figcaption", name), None if payload is None else fields(payload))


def result(found: ToolResult) -> Html:
    content = found.content
    shown = (
        [output(content)] * bool(content) if isinstance(content, str) else list(map(part, content))
    )
    empty = None if shown or found.citations else el("pre.empty", "no output")
    return el(f"div.result.{found.status}", shown, footnotes(found.citations), empty)


def _arguments(call: Call) -> Child:
    given = call.block.input
    if call.profile.kind == "shell" and isinstance(given, dict):
        command = command_of(given)
        rest = {name: value for name, value in given.items() if value is not command}
        if len(rest) < len(given):
            return el("pre.command", command), fields(rest)
    return None if given is None else fields(given)


def _tasks(given: Any) -> list[tuple[str, str]]:
    """The text and state of each item, where the arguments are an agent's to-do list."""
    items = next(filter(None, map(given.get, _PLANS)), None) if isinstance(given, dict) else None
    tasks = []
    for item in items if isinstance(items, list) else ():
        match item:
            case {"status": str(state)} if text := next(filter(None, map(item.get, _TASK)), None):
                tasks.append((str(text), state))
            case _:
                return []
    return tasks


def _progress(tasks: list[tuple[str, str]]) -> str:
    done = sum(state == "completed" for _, state in tasks)
    doing = [words.one_line(text) for text, state in tasks if state == "in_progress"]
    return " · ".join([f"{done} of {len(tasks)} done", *doing]) if tasks else ""


def _outcome(call: Call, status: str) -> str:
    if status not in _RAN:
        return "no result" if status == "unanswered" else status
    last = call.results[-1]
    lines = last.text.strip().count("\n") + 1
    size = words.plural(lines, "line") if lines > 1 else None
    took = None if last.duration_ms is None else words.duration(last.duration_ms)
    return " · ".join(filter(None, [size, took]))
