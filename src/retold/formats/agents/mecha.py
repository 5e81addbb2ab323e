"""Sessions of the mecha agent harness.

Its files state taint and outcomes after each run, and write a rewrite as the whole new list.
A line that mecha's own reader would skip is skipped here too, and reported.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from retold.errors import Unreadable
from retold.formats.helpers import unknown
from retold.formats.protocol import Format
from retold.formats.source import LineDecoder, Misfit, Source, holds_call, not_understood
from retold.model import events as e
from retold.model.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.episode import Count, Episode, EpisodeUsage
from retold.model.tools import Taint
from retold.model.usage import Usage
from retold.model.value import Json, moment
from retold.session.diff import align, edit_between, exact

_KINDS = (
    *("run", "chat", "tui", "web", "voice", "task"),
    *("trigger", "frontdoor", "mail", "slack", "test"),
)
_STOP_CAUSES = (
    *("completed", "max_turns", "output_token_budget", "cost_budget"),
    *("interrupted", "loop", "no_output"),
)


class _Meta(msgspec.Struct):
    id: str
    created_at: datetime
    provider: str
    model: str
    workspace: str
    title: str | None = None
    kind: Any = None


class _Config(msgspec.Struct):
    mecha_version: str = ""
    provider: str = ""
    model: str = ""
    workspace: str = ""
    system_prompt: str | None = None
    tools_hash: str | None = None
    tools: list[str] = []
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    temperature: float | None = None
    seed: Count | None = None
    max_output_tokens: Count | None = None
    max_cost_usd: float | None = None
    compact_at_tokens: Count | None = None
    max_tokens: Count = 0
    max_turns: Count = 0
    compact_keep_recent: Count = 0
    thinking: bool = False
    cache_prompt: bool = False
    sandbox_network: bool = False
    permission_mode: Literal["ask", "allow", "read-only"] = "ask"
    trifecta: Literal["block", "ask", "allow"] = "block"
    sandbox: str = "none"


class _Message(msgspec.Struct):
    role: str
    content: list[Any]
    harness: Any = None
    tool_provenance: Any = None


class _Rewrite(msgspec.Struct):
    messages: list[Any]


class _Extend(msgspec.Struct):
    index: Count
    blocks: list[Any]


class _Taint(msgspec.Struct):
    private: bool = False
    untrusted: bool = False


class _Summary(msgspec.Struct):
    usage: EpisodeUsage
    turns: Count


class _Title(msgspec.Struct):
    title: str


def claims(record: Json) -> bool:
    return record.get("record") in list(_READERS)


def events(source: Source) -> Iterator[e.Event]:
    reader = _MechaReader()
    # The header may stand anywhere, but the fold must know at once what kind of log this is.
    yield e.header(e.Meta("", "mecha", checkpointed=True))
    for number, _, record in source.records(LineDecoder[Json](Json, claims)):
        if isinstance(record, e.Problem):
            yield record
            continue
        kind = None if isinstance(record, Misfit) else record.get("record")
        if isinstance(record, Misfit) or not isinstance(kind, str) or kind not in _READERS:
            yield unknown(record.value if isinstance(record, Misfit) else record, source, number)
            continue
        try:
            for event in list(_READERS[kind](reader, record)):
                yield (
                    replace(event, file=source.name, line=number)
                    if type(event) is e.Problem
                    else event
                )
        except msgspec.ValidationError as error:
            problem = not_understood(Misfit(record, str(error)), kind, source.name, number)
            yield replace(problem, lost=problem.lost or kind == "taint")
            if kind in ("message", "rewrite") and not problem.lost:
                yield e.Gap(f"line {number}: a {kind} cannot be read", ("calls",))
    if reader.meta is None:
        raise Unreadable(
            f"{source.name}: a mecha session with no header: its `meta` line is missing or damaged"
        )


class _MechaReader:
    def __init__(self) -> None:
        self.meta: e.Meta | None = None
        self.rename: str | None = None
        self.convo: list[e.Said] = []
        self.count = self.attempts = 0
        self.attempt: str | None = None
        """Stands for all of a run's requests, whose usage comes as one sum after the run."""
        self.stated: set[str] = set()
        """The kinds of record that have given that sum."""

    def on_meta(self, record: Json) -> Iterator[e.Event]:
        m = msgspec.convert(record, _Meta)
        self.meta = e.Meta(
            m.id,
            "mecha",
            title=m.title,
            created_at=moment(m.created_at.isoformat()),
            workspace=m.workspace,
            provider=m.provider,
            model=m.model,
            kind=m.kind if m.kind in _KINDS else None,
            checkpointed=True,
        )
        yield from self._header()

    def on_title(self, record: Json) -> Iterator[e.Event]:
        self.rename = msgspec.convert(record, _Title).title
        yield from self._header()

    def on_config(self, record: Json) -> Iterator[e.Event]:
        given = record | msgspec.structs.asdict(msgspec.convert(record, _Config))
        del given["record"]
        specs = tuple(map(ToolSpec, given.pop("tools")))
        shared = {
            name: given.pop(name)
            for name in (
                *("model", "provider", "system_prompt", "effort", "temperature", "seed"),
                *("max_tokens", "permission_mode", "workspace"),
            )
        }
        version = given.pop("mecha_version")
        yield e.Configured(
            Config(**shared, tool_specs=specs, agent_version=version, settings=given)
        )

    def on_message(self, record: Json) -> Iterator[e.Event]:
        said = self._said(record)
        if said.sent is not None:
            what = "this message" if said.sent == [] else "a block of this message"
            kind: Any = "damaged" if said.sent == [] else "repaired"
            yield e.Problem(kind, f"mecha cannot read {what}; it is kept in the history alone")
        yield from _unread_calls(record)
        yield from self._add(said)

    def on_extend(self, record: Json) -> Iterator[e.Event]:
        extend = msgspec.convert(record, _Extend)
        if extend.index != len(self.convo) - 1:
            raise msgspec.ValidationError("`index` does not name the last message")
        last = self.convo[-1]
        blocks = [block for block in map(_block, extend.blocks) if type(block) is not Opaque]
        self.convo[-1] = replace(last, content=last.content + blocks)
        # As a rewrite it drops the checkpoints, which cannot vouch for what was added.
        yield e.Rewritten("in_place", edit={last.id: self.convo[-1].content})

    def on_rewrite(self, record: Json) -> Iterator[e.Event]:
        written = msgspec.convert(record, _Rewrite).messages
        old, new, whole = self.convo, [], True
        for entry in written:
            try:
                said = self._said(entry)
            except msgspec.ValidationError:
                whole = False
                continue
            whole = whole and said.sent is None
            if said.sent != []:
                new.append(_as_sent(said))
        if written and not new:
            raise msgspec.ValidationError("none of its messages can be read")
        if not whole:
            yield e.Problem(
                "repaired", "unreadable blocks were left out of a rewrite", record=record
            )
            for entry in written:
                yield from _unread_calls(entry)

        kind, places = _compared(old, new)
        fresh = _first_fresh(kind, new, places)
        new, places, added = new[:fresh], places[:fresh], new[fresh:]
        rewrite = edit_between(old, new, places, kind)
        # A turn among the survivors that was never a `message` still made its calls.
        insert = [
            replace(one, origin=new[one.at].origin) if _tool_ids(new[one.at]) else one
            for one in rewrite.insert
        ]
        yield replace(rewrite, insert=insert)
        self.convo = [
            said if at is None else replace(said, id=old[at].id)
            for said, at in zip(new, places, strict=True)
        ]
        for said in added:
            yield from self._add(said)

    def on_taint(self, record: Json) -> Iterator[e.Event]:
        taint = msgspec.convert(record, _Taint)
        yield e.Tainted(Taint(taint.private, taint.untrusted))

    def on_summary(self, record: Json) -> Iterator[e.Event]:
        summary = msgspec.convert(record, _Summary)
        yield from self._spent("summary", summary.usage, summary.turns, None, True)

    def on_outcome(self, record: Json) -> Iterator[e.Event]:
        cause = record.get("stop_cause")
        # mecha's flags are never null, as ours may be.
        taint = msgspec.structs.asdict(msgspec.convert(record.get("taint", {}), _Taint))
        known = {"stop_cause": cause if cause in _STOP_CAUSES else None, "taint": taint}
        outcome = msgspec.convert(record | known, Episode)
        if "usage" in record:
            yield from self._spent(
                "outcome", outcome.usage, outcome.turns, outcome.cost_usd, outcome.usage_complete
            )
        status: e.Outcome = "stopped" if cause == "interrupted" else "completed"
        yield e.RunEnded(status, stop_cause=outcome.stop_cause, outcome=outcome)

    def _header(self) -> Iterator[e.Event]:
        if self.meta is None:
            return
        title = self.meta.title or ""
        prefix = title[: title.index(": ") + 2] if ": " in title else ""
        renamed = self.rename is not None and self.rename.startswith(prefix)
        yield e.header(replace(self.meta, title=self.rename) if renamed else self.meta)

    def _spent(
        self, by: str, usage: EpisodeUsage, turns: int, cost: float | None, whole: bool
    ) -> Iterator[e.Event]:
        """A run's summary and its outcome state the same spend, and the outcome says more."""
        if self.attempt is None or by in self.stated:
            yield self._new_attempt()
        assert self.attempt is not None
        if "outcome" not in self.stated:
            read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
            counts = Usage(usage.input_tokens + read + written, usage.output_tokens, read, written)
            counts = replace(counts, cost_usd=cost, lower_bound=not whole)
            yield e.Responded(self.attempt, usage=counts, requests=max(1, turns))
        self.stated.add(by)

    def _new_attempt(self) -> e.Responded:
        self.attempts += 1
        self.attempt, self.stated = f"spend-{self.attempts}", set()
        return e.Responded(self.attempt)

    def _add(self, said: e.Said) -> Iterator[e.Event]:
        yield said
        if said.sent != []:
            self.convo.append(_as_sent(said))
        if said.origin == "person" and not any(type(b) is ToolResult for b in said.content):
            self.attempt = None
        elif said.origin == "model" and (self.attempt is None or self.stated):
            yield self._new_attempt()

    def _said(self, entry: Any) -> e.Said:
        message = msgspec.convert(entry, _Message)
        self.count += 1
        blocks = [_trusted(_block(block), message.tool_provenance) for block in message.content]
        readable = [index for index, block in enumerate(blocks) if type(block) is not Opaque]
        said = e.Said(
            f"m{self.count}", blocks, sent=readable if len(readable) < len(blocks) else None
        )
        if message.role == "assistant":
            return replace(said, role="assistant", origin="harness" if said.sent == [] else "model")
        if message.role != "user":
            return replace(said, role="system", origin="harness", sent=[])
        if message.harness is True or said.sent == []:
            return replace(said, origin="harness")
        only_results = blocks and all(type(block) is ToolResult for block in blocks)
        return replace(said, origin="tool") if only_results else said


def _unread_calls(message: Any) -> Iterator[e.Gap]:
    """The taint is left as mecha states it, so this is a gap and no lost record."""
    content = message.get("content") if isinstance(message, dict) else None
    unread = [message]
    if isinstance(content, list) and message.get("role") in ("user", "assistant"):
        unread = [block for block in content if type(_block(block)) is Opaque]
    if holds_call(unread):
        yield e.Gap("a message holds a call that cannot be read", ("calls",))


def _compared(old: list[e.Said], new: list[e.Said]) -> tuple[e.RewriteKind, list[int | None]]:
    """A rewrite's kind, and for each new message the old one that it is or that it edits."""
    if len(new) < len(old):
        if all(exact(a) == exact(b) for a, b in zip(old, new, strict=False)):
            return "truncating", [*range(len(new))]
        return "summarising", align(old, new)
    # A compaction that many turns followed is as long as an edit, but its survivors have moved.
    last_place = {exact(said): at for at, said in enumerate(old)}
    kept = 0
    for was, now in zip(old, new, strict=False):
        moved = exact(now) != exact(was) and last_place.get(exact(now), 0) > kept
        if moved or now.role != was.role or not _tool_ids(now) <= _tool_ids(was):
            break
        kept += 1
    rest = align(old[kept:], new[kept:])
    return "in_place", [*range(kept), *(None if at is None else at + kept for at in rest)]


def _first_fresh(kind: e.RewriteKind, new: list[e.Said], places: list[int | None]) -> int:
    """A rewrite is written when its run ends, so it also holds the turns that came after it."""
    fresh = max((n + 1 for n, at in enumerate(places) if at is not None), default=0)
    while kind == "summarising" and fresh < len(new) and new[fresh].role != "assistant":
        fresh += 1
    return fresh


def _tool_ids(said: e.Said) -> set[tuple[str, str | None]]:
    calls = {(block.name, block.id) for block in said.content if type(block) is ToolCall}
    return calls | {("", block.call) for block in said.content if type(block) is ToolResult}


def _as_sent(said: e.Said) -> e.Said:
    if said.sent is None:
        return said
    return replace(said, content=[said.content[index] for index in said.sent], sent=None)


def _block(given: Any) -> Block:
    match given:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "thinking", "text": str(text)} if isinstance(
            given.get("signature"), str | None
        ):
            return Reasoning(text, given.get("signature"), "anthropic")
        case {"type": "tool_use", "id": str(id), "name": str(name), "input": arguments}:
            return ToolCall(id, name, arguments)
        case {"type": "tool_result", "tool_use_id": str(id), "content": str(text)} if isinstance(
            failed := given.get("is_error", False), bool
        ):
            denied = text.startswith("Denied by the user:")
            return ToolResult(id, text, "ok" if not failed else "denied" if denied else "error")
        case {"type": "image", "media_type": str(kind), "data": str(data)} if isinstance(
            given.get("source"), str | None
        ):
            return Media(kind, data, name=given.get("source"))
    return Opaque("mecha", given)


def _trusted(block: Block, provenance: Any) -> Block:
    if type(block) is ToolResult and isinstance(provenance, dict) and block.call in provenance:
        return replace(block, trust=Taint(None, provenance[block.call] is not False))
    return block


_READERS = {
    "meta": _MechaReader.on_meta,
    "title": _MechaReader.on_title,
    "config": _MechaReader.on_config,
    "message": _MechaReader.on_message,
    "extend": _MechaReader.on_extend,
    "rewrite": _MechaReader.on_rewrite,
    "taint": _MechaReader.on_taint,
    "summary": _MechaReader.on_summary,
    "outcome": _MechaReader.on_outcome,
}
FORMAT = Format("mecha", events, claims_line=claims, agent=True)
