"""Applying a rewrite: it changes the convo and standings, and never shortens the history."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from retold.model.blocks import Block, Media, ToolCall, ToolResult, text_of
from retold.model.events import Rewritten, Standing
from retold.model.history import Message, Rewrite

if TYPE_CHECKING:
    from retold.session.thread import Thread


def rewrite(thread: "Thread", event: Rewritten) -> Iterator[str]:
    """Apply it, and yield a complaint for each id that is not known."""
    session, known = thread.session, thread.messages
    after = session.history[-1].id if session.history else None
    named = [*event.drop, *event.edit, *(new.id for new in event.insert if new.content is None)]
    for id in [*named, event.back_to] if event.back_to else named:
        if id not in known:
            yield f"a rewrite names message {id}, which is not in the log"

    convo = session.convo.messages
    removed: list[Message] = []
    if event.back_to == "" or event.back_to in known:
        removed += _go_back(thread, known.get(event.back_to or ""))
    if dropped := {known[id].id for id in event.drop if id in known}:
        removed += [message for message in convo if message.id in dropped]
        convo[:] = [message for message in convo if message.id not in dropped]
    standing: Standing = "withdrawn" if event.kind == "truncating" else "compacted"
    for message in removed:
        _stand(thread, message, standing)
    summary = _edit(thread, event) if event.edit else ""
    for new in event.insert:
        if new.content is not None:
            thread.remember(message := Message(new.id, new.role, new.origin, [], event.time))
            thread.append(message, new.content)
        if found := known.get(new.id):
            _stand(thread, found, "current")
            convo.insert(new.at, thread.edited.get(found.id, found))
    if event.drop or event.insert:
        thread.before.update(zip([m.id for m in convo], [None, *convo], strict=False))

    # Clamping the old checkpoints would let an early clean one cover a summary of hostile text.
    session.checkpoints.clear()
    if event.kind != "in_place":
        limit = len(convo) if event.kind == "truncating" else 0
        session.config_positions[:] = [min(at, limit) for at in session.config_positions]
    applied = Rewrite(event.kind, after, len(removed), event.time, summary)
    session.rewrites.append(applied)
    if thread.run:
        thread.run.rewrites.append(applied)


def _go_back(thread: "Thread", last: Message | None) -> list[Message]:
    """Make `last` the end of the convo, and return what that takes out."""
    convo = thread.session.convo.messages
    keep = 0
    if last is not None:
        keep = next((n for n in range(len(convo), 0, -1) if convo[n - 1].id == last.id), 0)
    if keep or last is None:
        removed, convo[keep:] = convo[keep:], []
        return removed
    # It is on an abandoned branch, or from before a compaction.
    chain: dict[str, Message] = {}
    while last is not None and last.id not in chain:
        chain[last.id] = thread.edited.get(last.id, last)
        _stand(thread, last, "current")
        last = thread.before.get(last.id)
    removed = [message for message in convo if message.id not in chain]
    convo[:] = reversed(chain.values())
    return removed


def _stand(thread: "Thread", message: Message, standing: Standing) -> None:
    message = thread.messages[message.id]
    if message.standing == "inherited":
        return
    message.standing = standing
    if message.origin in ("person", "model", "tool") and (run := thread.run_of(message)):
        run.rolled_back = standing == "withdrawn"


def _note_new(thread: "Thread", message: Message, blocks: list[Block]) -> None:
    """A call that an edit adds was made, and a result or an image that it adds was read."""
    held = {None, *map(_identity, message.content)}
    thread.append(message, [block for block in blocks if _identity(block) not in held])


def _identity(block: Block) -> Hashable:
    if type(block) is ToolCall:
        return "call", block.id
    if type(block) is ToolResult:
        return "result", block.call
    return (block.data, block.uri) if type(block) is Media else None


def _edit(thread: "Thread", event: Rewritten) -> str:
    """Give the convo its own copies of the edited messages, and return any summary added."""
    convo, added = thread.session.convo.messages, []
    edits = {thread.messages[id].id: new for id, new in event.edit.items() if id in thread.messages}
    for index, message in enumerate(convo):
        if (content := edits.get(message.id)) is not None:
            added += (more := content[len(message.content) :])
            _note_new(thread, thread.messages[message.id], more)
            convo[index] = thread.edited[message.id] = replace(message, content=list(content))
    return text_of(added, "\n").strip() if event.kind == "summarising" else ""
