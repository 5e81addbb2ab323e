"""Random sessions: well-formed events in any order that a source could give them."""

from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st
from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Citation, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.tools import Capabilities
from retold.model.usage import Usage

TEXT = st.text('ab <>\u2028é😀\n"{', max_size=6)
TOOLS = (
    ToolSpec("secret", capabilities=Capabilities(private_data=True)),
    ToolSpec("page", capabilities=Capabilities(untrusted_input=True, external_send=True)),
    ToolSpec("plain", capabilities=Capabilities()),
    ToolSpec("card", emit=True),
)
ACTIONS = (
    *("reply", "delta", "call", "result") * 2,
    *("prompt", "data", "retry", "config", "rollback", "compact", "end"),
)


@st.composite
def sessions(draw):
    events = [e.header(e.Meta("s")), e.Configured(Config("m", tool_specs=TOOLS))]
    messages, calls, reply, blocks = [], [], None, []
    for n, action in enumerate(draw(st.lists(st.sampled_from(ACTIONS), max_size=30))):
        id = f"m{n}"
        if action == "prompt":
            events.append(e.Said(id, [Text(draw(TEXT))], steering=draw(st.booleans())))
            messages, reply = [*messages, id], None
        elif action == "reply":
            blocks = [draw(st.sampled_from([Text, Reasoning]))(draw(TEXT))]
            events.append(
                e.Responded(id, list(blocks), usage=draw(st.none() | st.just(Usage(9, 2))))
            )
            messages, reply = [*messages, id], id
        elif action == "delta" and reply and not isinstance(blocks[-1], ToolCall):
            events.append(e.Delta(reply, len(blocks) - 1, draw(TEXT)))
            if draw(st.booleans()):
                events.append(
                    e.Amended(reply, len(blocks) - 1, citations=(Citation("https://a.example"),))
                )
        elif action == "call" and reply:
            blocks.append(ToolCall(id, draw(st.sampled_from(TOOLS)).name, {"n": n}))
            events.append(e.Responded(reply, blocks[-1:]))
            calls.append(id)
        elif action == "result" and calls:
            status = draw(st.sampled_from(["ok", "error", "denied"]))
            events.append(e.Returned(id, ToolResult(calls.pop(), draw(TEXT), status)))
        elif action == "data":
            events.append(e.Emitted("card", {"n": n}))
        elif action == "retry" and reply:
            events.append(e.Responded(reply, error="cut", error_kind="infra", standing="withdrawn"))
            reply = None
        elif action == "config":
            events.append(e.Configured(Config(f"m{n}", tool_specs=TOOLS)))
        elif action == "rollback" and messages:
            events.append(e.Rewritten("truncating", draw(st.sampled_from(["", *messages]))))
            reply = None
        elif action == "compact":
            events.append(
                e.Rewritten("summarising", "", insert=[e.Insert(0, id, [Text("summary")])])
            )
            reply = None
        elif action == "end":
            events.append(e.RunEnded(draw(st.sampled_from(["completed", "failed", None]))))
            reply = None
    start = datetime(2026, 1, 1, tzinfo=UTC)
    return [replace(event, time=start + timedelta(seconds=n)) for n, event in enumerate(events)]
