"""Codex CLI's rollouts, legacy and current, with their subagents and what a fork inherits."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain, pairwise
from pathlib import Path

from msgspec.structs import force_setattr, replace

from retold.errors import Unreadable
from retold.formats.codex import layout, records
from retold.formats.codex.layout import owner, parts
from retold.formats.codex.records import LINES, Line, Opening, claims
from retold.formats.codex.thread import Thread
from retold.formats.source import Misfit, Source, not_understood, whole_record
from retold.model import events as e
from retold.model.blocks import text_of
from retold.model.config import Config
from retold.model.taint import UNKNOWN
from retold.model.value import moment

__all__ = ["claims", "events", "owner", "parts"]

_BOOKKEEPING = ("world_state", "ghost_snapshot", "session_meta")
_CWD = re.compile(r"<cwd>(.+?)</cwd>")
_AGENT = re.compile(r'\{\s*"agent_id":\s*"([\w-]+)"')
_PAUSE = timedelta(milliseconds=100)


def events(source: Source) -> Iterator[e.Event]:
    return _Reader(source, None, set()).read()


class _Reader:
    def __init__(self, source: Source, parent: e.Parent | None, visited: set[str]) -> None:
        """With a parent, the file is read as that session's subagent."""
        self.source, self.visited = source, visited
        self.opening = opening = layout.opening_in(source.path) or Opening(source.stem)
        self.subagent = opening.id if parent else None
        self.meta = _meta(opening, parent)
        self.thread = Thread(_config(opening))
        self.thread.replies.continues = bool(opening.history_base or opening.forked_from_id)
        self.children: dict[str, Path] | None = None
        """The subagents' files that have not been read. Looked for once there is a first."""
        self.spawns: set[str | None] = set()
        visited.add(opening.id)

    def read(self) -> Iterator[e.Event]:
        yield e.header(self.meta, self.subagent)
        yield from self._base(self.opening, {self.opening.id})
        yield from self._file(self.source, self.opening, None)
        for id in list(self.children or ()):
            yield from self._subagent(id, None)
        if not self.thread.said:
            yield self.source.missing("the file holds no messages", self.subagent)

    def _base(self, opening: Opening, forks: set[str]) -> Iterator[e.Event]:
        """The history that a fork refers to, in its parent's file."""
        if (base := opening.history_base) is None:
            return
        path = None if base.thread_id in forks else layout.file_of(base.thread_id, self.source.path)
        if path and (parent := layout.opening_in(path)):
            yield from self._base(parent, forks | {parent.id})
            yield from self._file(Source(path), parent, base.end_ordinal_exclusive)
        else:
            message = f"it continues {base.thread_id}, whose log is not beside it"
            yield self.source.missing(message, self.subagent)
            yield e.Tainted(UNKNOWN, subagent=self.subagent)

    def _file(self, source: Source, opening: Opening, end: int | None) -> Iterator[e.Event]:
        """With `end`, the records before that ordinal, as inherited."""
        thread, copy = self.thread, _Copy(opening)
        name = "line" if end is None else opening.id
        time, id, last = None, "", 0
        found = chain(source.records(LINES), [(0, b"", None)])
        for (number, text, line), (_, _, following) in pairwise(found):
            if type(line) is not Line:
                yield replace(_damage(line, source, number), subagent=self.subagent)
                continue
            if end is not None and (number - 1 if line.ordinal is None else line.ordinal) >= end:
                break
            time = moment(line.timestamp)
            inherited = copy.holds(line, number, time) or end is not None
            if inherited != thread.inherited:
                yield from self._stamped(thread.settle(), time)
                thread.leave_inheritance()
                thread.inherited = inherited
            # Records that were rescued from one line share its number.
            id = f"{name}-{number}" if number != last else f"{id}+"
            last = number
            made = self._record(line, id, following)
            if made is None:
                unknown = not_understood(Misfit(whole_record(text), ""), None, source.name, number)
                made = iter([unknown])
            yield from self._stamped(made, time)
        yield from self._stamped(thread.settle(), time)

    def _record(self, line: Line, id: str, following: object) -> Iterator[e.Event] | None:
        """None for a record that is not understood."""
        thread, body = self.thread, line.payload or line
        if line.type == "event_msg":
            return self._event(body, id)
        if body.type in records.ITEMS:
            if isinstance(line.metadata, dict) and line.metadata.get("compaction_output"):
                return iter(())
            thread.replies.legacy = line.payload is None
            after = following.payload if type(following) is Line and body.role == "user" else None
            return self._item(body, id, records.shown(after) if after else None)
        if line.type == "token_usage_record":
            return thread.usage(body, id)
        if line.type == "turn_context":
            return thread.context(body)
        if line.type == "compacted":
            return thread.compacted(body, id)
        if line.record_type:
            thread.replies.close()
        elif (body.type or line.type) not in _BOOKKEEPING and (
            line.type or line.id != self.meta.id
        ):
            return None
        return iter(())

    def _event(self, event: records.Payload, id: str) -> Iterator[e.Event]:
        if event.type == "thread_name_updated" and event.thread_name and not self.thread.inherited:
            self.meta = replace(self.meta, title=str(event.thread_name))
            yield e.header(self.meta)
        yield from self.thread.event(event, id)

    def _item(
        self, item: records.Payload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        if item.name == "spawn_agent" and not self.thread.inherited:
            self.spawns.add(item.call_id)
            if self.children is None:
                self.children = layout.children(self.source.path)
        elif item.call_id in self.spawns and (agent := _AGENT.match(records.text_in(item.output))):
            yield from self._subagent(agent[1], item.call_id)
        for event in self.thread.item(item, id, next_shown):
            # The legacy format names its folder nowhere else.
            injected = event.content if type(event) is e.Said and event.origin == "harness" else ()
            if self.meta.workspace is None and (cwd := _CWD.search(text_of(injected))):
                self.meta = replace(self.meta, workspace=cwd[1])
                yield e.header(self.meta)
            yield event

    def _subagent(self, id: str, call: str | None) -> Iterator[e.Event]:
        path = (self.children or {}).pop(id, None)
        if id in self.visited:
            return
        try:
            if path is None:
                raise Unreadable("it is not beside the session")
            yield from _Reader(Source(path), e.Parent(self.meta.id, call), self.visited).read()
        except (OSError, Unreadable) as error:
            yield self.source.lost_subagent(id, error, self.subagent)

    def _stamped(self, made: Iterator[e.Event], time: datetime | None) -> Iterator[e.Event]:
        """The events are new and ours alone, so they are finished in place and not copied."""
        for event in made:
            if event.subagent is None:
                force_setattr(event, "subagent", self.subagent)
                force_setattr(event, "time", time)
                if self.thread.inherited and type(event) is e.Responded:
                    force_setattr(event, "standing", event.standing or "inherited")
            yield event


class _Copy:
    """Finds where the parent's records, with which a fork or subagent may open, give way."""

    def __init__(self, opening: Opening) -> None:
        self.opening = opening
        self.inside = self.over = self.by_id = False
        self.time: datetime | None = None

    def holds(self, line: Line, number: int, time: datetime | None) -> bool:
        own, body = self.opening, line.payload or line
        if own.subagent_history_start_ordinal is not None:
            ordinal = number - 1 if line.ordinal is None else line.ordinal
            return ordinal < own.subagent_history_start_ordinal
        if self.over:
            return False
        if not self.inside:
            self.inside = line.type == "session_meta" and body.id != own.id
            self.over = not self.inside and line.type not in ("session_meta", None)
        elif (
            body.type == "task_started" and layout.created(body.turn_id) and layout.created(own.id)
        ):
            self.by_id, self.over = True, body.turn_id > own.id
        elif not self.by_id and time and self.time:
            # Where ids hold no order, all that marks the copy is that it was written at once.
            self.over = time - self.time > _PAUSE
        self.time = time or self.time
        return self.inside and not self.over


def _meta(opening: Opening, parent: e.Parent | None) -> e.Meta:
    if parent is None and (origin := opening.spawned_by or opening.forked_from_id):
        parent = e.Parent(origin, fork=not opening.spawned_by)
    branch = opening.git.get("branch") if isinstance(opening.git, dict) else None
    return e.Meta(
        opening.id,
        "codex",
        opening.cli_version,
        created_at=moment(opening.timestamp),
        workspace=opening.cwd,
        provider=opening.model_provider or "openai",
        parent=parent,
        extra={"git_branch": branch} if branch else None,
    )


def _config(opening: Opening) -> Config:
    prompt = records.text_in(opening.base_instructions) or None
    provider = opening.model_provider or "openai"
    return Config(None, provider, prompt, workspace=opening.cwd, agent_version=opening.cli_version)


def _damage(found: object, source: Source, number: int) -> e.Problem:
    if not isinstance(found, Misfit):
        assert isinstance(found, e.Problem)
        return found
    kind = str(found.value.get("type")) if isinstance(found.value, dict) else None
    known = kind in records.ENVELOPES or kind in records.ITEMS
    return replace(not_understood(found, kind if known else None, source.name, number), lost=known)
