"""Codex CLI's rollouts, legacy and current, with their subagents and what a fork inherits."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain, pairwise
from pathlib import Path

from msgspec.structs import force_setattr, replace

from retold.errors import Unreadable
from retold.formats.agents.codex import layout, records
from retold.formats.agents.codex.records import LINES, Line, Opening
from retold.formats.agents.codex.thread import Thread
from retold.formats.agents.faults import ABSENT, refused_link, unknown
from retold.formats.agents.resumed import RESUMING, split_resumed
from retold.formats.source import Misfit, Source, not_understood, whole_record
from retold.model import events as e
from retold.model.blocks import text_of
from retold.model.config import Config
from retold.model.tools import UNKNOWN
from retold.model.value import moment

_CWD = re.compile(r"<cwd>(.+?)</cwd>")
_AGENT = re.compile(r'\{\s*"agent_id":\s*"([\w-]+)"')
_TASK_NAME = re.compile(r'"task_name":\s*"(?:[^"]*/)?([^"]*)"')
_MAY_HAVE_STARTED = re.compile(r"\s*\{|.*\baborted\b", re.DOTALL)
_PAUSE = timedelta(milliseconds=100)


def events(source: Source) -> Iterator[e.Event]:
    yield from split_resumed(list(_Reader(source, None, set()).read()))


class _Reader:
    def __init__(self, source: Source, parent: e.Parent | None, visited: set[str]) -> None:
        """With a parent, the file is read as that session's subagent."""
        self.source, self.visited = source, visited
        opening = layout.opening_in(source.path)
        self.paths = layout.rollouts(source.path, opening)
        self.first = next(path for path in self.paths if self._is_inside(path))
        if self.first != source.path:
            opening = layout.opening_in(self.first) or opening
        self.opening = opening = opening or Opening(source.stem)
        self.subagent = opening.id if parent else None
        self.title = None if parent else layout.title(opening.id, source.path)
        self.meta = replace(_meta(opening, parent), title=self.title)
        self.thread = Thread(_config(opening), bool(parent or opening.spawned_by))
        self.thread.replies.continues = bool(opening.history_base or opening.forked_from_id)
        self.children: dict[str, Path] | None = None
        """The subagents' files that have not been read. Looked for once there is a first."""
        self.spawns: dict[str | None, str | None] = {}
        """The calls whose subagents have not been read, each with the name of its task."""
        self.review_unread = self.lost_one = False
        self.rollouts: set[str] = set()
        self.marks: list[tuple[int, str]] = []
        """For a thread with reverts: each record's ordinal, and the last message before it."""
        visited.add(opening.id)

    def read(self) -> Iterator[e.Event]:
        yield e.header(self.meta, self.subagent)
        for path in self.paths:
            if self._is_inside(path):
                yield from self._rollout(path)
            else:
                yield from self._stamped(refused_link(self.source, path, placed=False), None)
        for id in list(self.children or ()):
            yield from self._subagent(id, None)
        if not self.thread.said:
            lost = self.subagent is not None
            yield self.source.missing("the file holds no messages", self.subagent, lost)

    def _is_inside(self, path: Path) -> bool:
        return path == self.source.path or layout.is_inside(path, self.source.path)

    def _rollout(self, path: Path) -> Iterator[e.Event]:
        """One of the thread's own files. Each after the first takes back some turns."""
        source = self.source if path == self.source.path else Source(path)
        opening = self.opening if path == self.first else layout.opening_in(path) or self.opening
        base, id = opening.history_base, layout.rollout_id(path, self.opening.id)
        earlier = base.thread_id if base else opening.id
        name = id if self.rollouts else "line"
        if self.rollouts and (base is None or earlier in self.rollouts):
            yield from self._revert(base.end_ordinal_exclusive if base else 0)
        elif self.rollouts or id != opening.id or (base and earlier == opening.id):
            yield from self._stamped(self.thread.revert(None), None)
            message = f"the log of its turns before a revert, {earlier}, is missing"
            yield self.source.missing(message, self.subagent, lost=True)
        else:
            yield from self._base(opening, {id})
        self.rollouts.add(id)
        yield from self._file(source, opening, None, name)
        if source is not self.source:
            self.source.live = source.live

    def _revert(self, end: int) -> Iterator[e.Event]:
        last = next((id for ordinal, id in self.marks if ordinal >= end), None)
        self.marks = [mark for mark in self.marks if mark[0] < end]
        yield from self._stamped(self.thread.revert(last), None)

    def _base(self, opening: Opening, forks: set[str]) -> Iterator[e.Event]:
        """The history that a fork refers to, in its parent's file."""
        if (base := opening.history_base) is None:
            return
        id = base.thread_id
        path = None if id in forks else layout.file_of(id, self.source.path)
        self.rollouts.add(id)
        if path and (parent := layout.opening_in(path)):
            yield from self._base(parent, forks | {id})
            yield from self._file(Source(path), parent, base.end_ordinal_exclusive, id)
        else:
            yield self.source.missing(
                f"it continues {id}, whose log is not beside it", self.subagent
            )
            yield e.Tainted(UNKNOWN, subagent=self.subagent)

    def _file(
        self, source: Source, opening: Opening, end: int | None, name: str
    ) -> Iterator[e.Event]:
        """With `end`, the records before that ordinal, as inherited."""
        thread, copy, reverted = self.thread, _Copy(opening), len(self.paths) > 1
        time, id, last, expected = None, "", 0, None
        found = chain(source.records(LINES), [(0, b"", None)])
        for (number, text, line), (_, _, following) in pairwise(found):
            if type(line) is not Line:
                yield replace(_damage(line, source, number), subagent=self.subagent)
                expected = None
                continue
            ordinal = number - 1 if line.ordinal is None else line.ordinal
            if end is not None and ordinal >= end:
                break
            time = moment(line.timestamp)
            inherited = copy.holds(line, number, time) or end is not None
            if expected is not None and ordinal > expected and not inherited:
                message = "the record before this one is not in the file"
                yield e.Problem(
                    "missing", message, source.name, number, True, subagent=self.subagent
                )
            expected = None if line.ordinal is None or inherited else ordinal + 1
            if inherited != thread.inherited:
                yield from self._stamped(thread.settle(), time)
                thread.leave_inheritance()
                thread.inherited = inherited
            if reverted:
                self.marks.append((ordinal, thread.last_message))
            # Records that were rescued from one line share its number.
            id = f"{name}-{number}" if number != last else f"{id}+"
            last = number
            made = self._record(line, id, following)
            if made is None:
                is_item = line.type == "response_item" or (
                    thread.replies.legacy and not line.payload
                )
                made = iter([unknown(whole_record(text), source.name, number, is_item)])
            yield from self._stamped(made, time)
        yield from self._stamped(chain(thread.settle(), self._unanswered()), time)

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
        if body.type == "agent_message" or line.type == "inter_agent_communication":
            return thread.mail(body, id)
        if line.type == "inter_agent_communication_metadata":
            thread.announce(body)
        elif line.record_type:
            thread.replies.close()
        elif records.BOOKKEEPING.isdisjoint((body.type, line.type)) and (
            line.type or line.id != self.meta.id
        ):
            return None
        return iter(())

    def _event(self, event: records.Payload, id: str) -> Iterator[e.Event]:
        thread = self.thread
        if thread.inherited:
            yield from thread.event(event, id)
            return
        if event.type == "thread_name_updated" and event.thread_name and not self.title:
            self.meta = replace(self.meta, title=str(event.thread_name))
            yield e.header(self.meta)
        if self.spawns and (started := records.spawned(event)) and started[0] in self.spawns:
            yield from self._spawned(*started)
        elif self.spawns and event.type in ("task_started", *records.ENDS):
            yield from self._unanswered()
        was_in_review = thread.in_review
        if (
            self.review_unread
            and isinstance(event.thread_id, str)
            and event.thread_id != self.meta.id
        ):
            self.review_unread = False
            yield from self._subagent(event.thread_id, None)
        elif self.review_unread and (records.review_step(event) or event.type in records.ENDS):
            yield from self._unanswered()
        yield from thread.event(event, id)
        if thread.in_review and not was_in_review:
            self.review_unread = True

    def _item(
        self, item: records.Payload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        if item.name == "spawn_agent" and not self.thread.inherited:
            named = _TASK_NAME.search(str(item.arguments))
            self.spawns[item.call_id] = named[1] if named else None
        elif item.name in RESUMING and self.lost_one:
            message = f"call {item.call_id} may give work to a subagent whose log is missing"
            yield self.source.missing(message, self.subagent, lost=True)
        elif item.type in records.OUTPUTS and item.call_id in self.spawns:
            output = records.text_in(item.output)
            if _MAY_HAVE_STARTED.match(output):
                agent = _AGENT.match(output)
                yield from self._spawned(item.call_id, agent[1] if agent else None)
            else:
                del self.spawns[item.call_id]
                item = replace(item, output={"content": item.output, "success": False})
        elif self.spawns and item.role == "user" and not records.is_injected(item):
            yield from self._unanswered()
        for event in self.thread.item(item, id, next_shown):
            # The legacy format names its folder nowhere else.
            injected = event.content if type(event) is e.Said and event.origin == "harness" else ()
            if self.meta.workspace is None and (cwd := _CWD.search(text_of(injected))):
                self.meta = replace(self.meta, workspace=cwd[1])
                yield e.header(self.meta)
            yield event

    def _unanswered(self) -> Iterator[e.Event]:
        """Before a run ends, the subagents that it started and that no record has named."""
        for call in list(self.spawns):
            yield from self._spawned(call, None)
        if self.review_unread:
            self.review_unread = False
            yield from self._likely("review", None, None)

    def _spawned(self, call: str | None, id: str | None) -> Iterator[e.Event]:
        task = self.spawns.pop(call)
        # One that has been read was taken for another call's, whose own is then still unread.
        if id is None or id in self.visited:
            return self._likely("thread_spawn", task, call)
        return self._subagent(id, call)

    def _likely(self, role: str, task: str | None, call: str | None) -> Iterator[e.Event]:
        """The earliest unread subagent that fits."""
        for id, path in sorted(self._children().items(), key=lambda child: child[1].name):
            child = layout.opening_in(path)
            if child and child.role == role and (not task or child.task_name in (None, task)):
                yield from self._subagent(id, call)
                return
        self.lost_one = True
        what = f"the subagent that call {call} started" if call else "a review"
        yield self.source.missing(f"no log was found of {what}", self.subagent, lost=True)

    def _children(self) -> dict[str, Path]:
        if self.children is None:
            own = filter(self._is_inside, self.paths)
            self.children = {id: file for path in own for id, file in layout.children(path).items()}
        return self.children

    def _subagent(self, id: str, call: str | None) -> Iterator[e.Event]:
        path = self._children().pop(id, None)
        if id in self.visited:
            return
        try:
            if path is None:
                raise Unreadable(ABSENT)
            yield from _Reader(Source(path), e.Parent(self.meta.id, call), self.visited).read()
        except (OSError, Unreadable) as error:
            self.lost_one = True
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
    if kind not in records.ENVELOPES and kind not in records.ITEMS:
        return unknown(found.value, source.name, number)
    return replace(not_understood(found, kind, source.name, number), lost=True)
