"""A tool call as one line that opens to its arguments, its edits as a diff, and its results."""

from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from retold.model.blocks import Media, Opaque, Part, Text, ToolResult, parse_arguments
from retold.model.history import Call
from retold.model.tools import command_of
from retold.model.value import Json
from retold.reports import outline, words
from retold.reports.html.markup import Child, Html, el, fold_out, link
from retold.reports.html.prose import footnotes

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
    gist = (edit and edit.files) or _progress(tasks) or outline.gist(call, 240)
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
    parts = [Text(content)] if isinstance(content, str) else content
    shown = list(map(part, parts)) if content else []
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
    return words.dotted([size, took])


MAX_COMPARED = 250_000
"""Of old lines times new lines. Past it, all the old is shown as removed and the new as added."""

_PAIRS = (("old_string", "new_string"), ("old_str", "new_str"), ("old_text", "new_text"))
_WHOLE = ("content", "file_text", "new_source")
_PATCH = "*** Begin Patch"
_ELEMENTS = {"+": "ins", "-": "del", "@": "span.hunk", "*": "span.hunk"}


class Edit(NamedTuple):
    lines: list[str]
    """Each starts with `+`, `-` or a space, or heads a part with `@@` or `***`."""
    rest: Json
    """The arguments that the diff does not show."""

    @property
    def files(self) -> str:
        heads = (line.partition("File: ") for line in self.lines if line.startswith("***"))
        return ", ".join(path for _, _, path in heads if path)


def edit_of(given: Any) -> Edit | None:
    arguments = given if isinstance(given, dict) else {"": given}

    def without(*names: str) -> Json:
        return {name: value for name, value in arguments.items() if name not in names}

    for old, new in _PAIRS:
        if isinstance(arguments.get(old), str) and isinstance(arguments.get(new), str):
            return Edit(list(_compared(arguments[old], arguments[new])), without(old, new))
    for name, value in arguments.items():
        if isinstance(value, str) and value.startswith(_PATCH):
            return Edit(
                [x for x in _lines(value) if x not in (_PATCH, "*** End Patch")], without(name)
            )
        if isinstance(value, str) and name in _WHOLE:
            return Edit([f"+{line}" for line in _lines(value)], without(name))
        if isinstance(value, list) and name == "edits":
            edits = [edit for item in value if (edit := edit_of(item))]
            if edits and len(edits) == len(value):
                lines = [line for edit in edits for line in (f"@@ {_options(edit)}", *edit.lines)]
                return Edit(lines, without(name))
    return None


def diff(edit: Edit) -> Html:
    # A run of like lines is one element, which keeps a page of many edits light.
    runs = groupby([line or " " for line in edit.lines], itemgetter(0))
    return el("pre.diff", [el(_ELEMENTS.get(sign, "span"), "\n".join(run)) for sign, run in runs])


def tally(edit: Edit) -> Html:
    signs = [line[:1] for line in edit.lines]
    added, removed = signs.count("+"), signs.count("-")
    tallies = ("ins", "+", added), ("del", "\u2212", removed)
    return b"".join(el(tag, f"{sign}{count:,}") for tag, sign, count in tallies if count)


def _options(edit: Edit) -> str:
    return ", ".join(f"{name}: {value}" for name, value in edit.rest.items())


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _compared(before: str, after: str) -> Iterator[str]:
    old, new = _lines(before), _lines(after)
    small = len(old) * len(new) <= MAX_COMPARED
    same = SequenceMatcher(None, old, new).get_matching_blocks() if small else []
    i = j = 0
    for in_old, in_new, size in same or [Match(len(old), len(new), 0)]:
        yield from (f"-{line}" for line in old[i:in_old])
        yield from (f"+{line}" for line in new[j:in_new])
        i, j = in_old + size, in_new + size
        yield from (f" {line}" for line in old[in_old:i])


# SVG is left out: opened by itself, it can run a script.
_PICTURES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/avif"})


def pre(text: str) -> Html:
    return el("pre", text.strip("\n"))


def output(text: str) -> Html:
    """A tool's text. Where that is JSON around lines of text, it is read without its escapes."""
    if text.startswith("{") and "\\n" in text and (value := parse_arguments(text)[0]):
        return fields(value)
    return pre(text)


def fields(value: Any) -> Html:
    """An object as names and values, so that its strings are read without JSON's escapes."""
    if not isinstance(value, dict):
        return pre(_text(value))
    items = [el("dt", str(name)) + el("dd", _text(item)) for name, item in value.items()]
    return el("dl.fields", items) if items else b""


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    compact = msgspec.json.encode(value)
    return msgspec.json.format(compact, indent=2 if len(compact) > 60 else 0).decode()


def part(block: Part) -> Html:
    match block:
        case Text():
            return output(block.text)
        case Media():
            return _media(block)
        case Opaque(source, data):
            name = [el("b", "Unknown block"), el("span.gist", source)]
            return fold_out("line.aside", name, fields(data))


def _media(media: Media) -> Html:
    """Only what the log itself holds is shown. Loading an address would tell its owner."""
    address = f"data:{media.media_type};base64,{media.data}"
    if media.data and media.media_type in _PICTURES:
        return el("img.media", src=address, alt=media.name or "An attached image")
    if media.data and media.media_type.startswith("audio/"):
        return el("audio", src=address, controls=True)
    uri = "" if not media.uri or media.uri.startswith("data:") else media.uri
    return el(
        "p.attachment", link(uri, media.name or uri or "attached"), el("small", media.media_type)
    )
