"""One Codex thread's records as events. The reader adds their times and whose they are.

Messages are built from items. Events repeat them, and are used for what no item holds.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from retold.formats.agents.codex import records
from retold.formats.agents.codex.records import Payload
from retold.formats.agents.codex.replies import Bill, Replies
from retold.formats.agents.faults import failed, stop_cause
from retold.formats.agents.prompts import split_context
from retold.model import events as e
from retold.model.blocks import Block, Media, Opaque, Status, Text, text_of
from retold.model.config import Config
from retold.model.usage import unless_standard
from retold.model.value import Json


class _Likeness(NamedTuple):
    """What a message is known by when a compaction keeps it."""

    role: str
    text: str
    media: int
    """A hash of all that is not text."""


class Thread:
    def __init__(self, config: Config, is_subagent: bool) -> None:
        self.replies = Replies()
        self.inherited = False
        self.said = False
        self.in_review = False
        self._config, self._is_subagent = config, is_subagent
        self._convo: dict[str, _Likeness | None] = {}
        """The ids now in the context, each with its likeness if it is not the model's."""
        self._tier: str | None = None
        self._next_tier: str | None = None
        self._wakes = True
        """Whether the next message from another agent asks for a turn."""
        self._reviewed = False
        """The next reply is a review's findings, which no request of this thread's made."""
        self._stop_cause: str | None = None
        self._prompts: set[str] = set()
        self._unanswered: str | None = None
        self._in_turn = self._at_work = self._failed = False
        self._shown: list[tuple[str, str, str]] = []
        """The id, role and text of messages that events showed, whose items may yet come."""
        self._unmatched: list[tuple[bool, str, str]] = []
        """The messages of this turn that came as an item (True) or as an event, but not both."""
        self._told: dict[str | None, Status] = {}
        self._returned: dict[str | None, Status] = {}
        self._latest: e.Responded | None = None

    def item(self, item: Payload, id: str, next_shown: tuple[str, str] | None) -> Iterator[e.Event]:
        if item.type in records.OUTPUTS:
            yield from self._flush()
            result = records.result_of(item, self._told.pop(item.call_id, None))
            self._returned[result.call], self._convo[id] = result.status, None
            self.replies.answer()
            yield e.Returned(id, result, self._standing)
        elif item.type != "message":
            if item.type != "reasoning" or self._prompt_waits:
                yield from self._flush()
            yield self._respond(id, records.blocks_of(item, id))
        else:
            yield from self._message(item, id, next_shown)

    def event(self, event: Payload, id: str) -> Iterator[e.Event]:
        kind = event.type
        if kind == "token_count":
            if event.info and (bill := self.replies.count(event.info, self._config.model)):
                yield from self._flush() if self.replies.early or self._prompt_waits else ()
                yield from self.replies.counted(id, self._on_terms(bill))
        elif step := records.review_step(event):
            yield from self._review(step == "entered", event, id)
        elif self.in_review and kind not in records.ENDS:
            return  # The reviewer's own events are passed on to its parent.
        elif kind == "thread_settings_applied" and isinstance(event.thread_settings, dict):
            tier = unless_standard(event.thread_settings.get("service_tier"))
            self._next_tier = "priority" if tier == "fast" else tier
        elif shown := records.shown(event):
            self._show(id, *shown)
        elif kind in ("task_started", "turn_started"):
            yield from self.settle()
            self.replies.begin_turn()
            self._in_turn, self._at_work, self._failed = True, False, False
            self._reviewed = False
        elif kind in records.ENDS:
            yield from self._end(event, id)
        elif kind == "error":
            yield from self._fail(id, event.message, event.codex_error_info)
        elif kind == "thread_rolled_back":
            yield from self._roll_back(event.num_turns or 0)
        elif told := records.status_told(event):
            call, status = told
            if call not in self._returned:
                self._told[call] = status
            elif records.outranks(status, self._returned[call]):
                self._returned[call] = status
                yield e.ResultAmended(call, status)

    def usage(self, record: Payload, id: str) -> Iterator[e.Event]:
        if record.usage:
            bill = Bill(
                record.usage.usage(), record.response_id, record.model or self._config.model
            )
            yield from self.replies.record(id, self._on_terms(bill))

    def announce(self, metadata: Payload) -> None:
        self._wakes = metadata.trigger_turn is not False

    def mail(self, item: Payload, id: str) -> Iterator[e.Event]:
        """Another agent's message. One from above that starts a subagent's turn is its task."""
        wakes, self._wakes = self._wakes and item.trigger_turn is not False, True
        named = isinstance(item.author, str) and isinstance(item.recipient, str)
        from_above = not named or item.recipient.startswith(f"{item.author}/")
        blocks = records.mail_of(item)
        yield from self._flush()
        if self._is_subagent and from_above and wakes and not (self._in_turn and self._at_work):
            yield from self._prompt(id, blocks, records.TASK_HEADING)
        else:
            self.replies.close()
            yield self._say(id, blocks, "user", "harness")

    def context(self, turn: Payload) -> Iterator[e.Event]:
        self.replies.close()
        config = replace(
            self._config,
            model=turn.model or self._config.model,
            effort=turn.effort if isinstance(turn.effort, str) else None,
            permission_mode=turn.approval_policy if isinstance(turn.approval_policy, str) else None,
            workspace=turn.cwd or self._config.workspace,
            settings={"sandbox_policy": turn.sandbox_policy} if turn.sandbox_policy else {},
        )
        if config != self._config:
            self._config = config
            yield e.Configured(config, self._unanswered)

    def compacted(self, record: Payload, id: str) -> Iterator[e.Event]:
        summary = record.message if isinstance(record.message, str) else ""
        latest = self._latest
        yield from self.settle()
        if latest and (text := text_of(latest.content)) and f"\n{summary}".endswith(f"\n{text}"):
            # The reply to the request for a summary, which some versions log as an answer.
            yield e.Responded(latest.id, standing="withdrawn")
        items = record.replacement_history
        if items is None:
            items = [{"type": "message", "role": "user", "content": summary}]
        kept = list(map(_replacement, items))
        old, self._convo = self._convo, {}
        inserts = []
        for at, ((role, blocks), known) in enumerate(zip(kept, _originals(kept, old), strict=True)):
            name = known or f"{id}.{at}"
            if known:
                inserts.append(e.Insert(at, known))
            elif self.inherited:
                # A rewrite's own messages would count as this session's.
                yield self._say(name, blocks, role, "harness")
                inserts.append(e.Insert(at, name))
            else:
                is_summary = at == len(kept) - 1 or (summary and text_of(blocks) == summary)
                origin: e.Origin = "summary" if is_summary else "harness"
                inserts.append(e.Insert(at, name, blocks, role, origin))
            self._convo[name] = _likeness(role, blocks)
        if old or not self.inherited:
            yield e.Rewritten("summarising", back_to="", insert=inserts)

    @property
    def last_message(self) -> str:
        return next(reversed(self._convo), "")

    def revert(self, last: str | None) -> Iterator[e.Event]:
        """Go on in a new file, from just after this message if that is known."""
        yield from self.settle()
        self.replies.start_again()
        self._in_turn = self._at_work = self.in_review = False
        if last is None or last == self.last_message:
            return
        if last in self._convo or not last:
            while self.last_message != last:
                self._convo.popitem()
        else:
            self._convo = {last: None}
        yield e.Rewritten("truncating", back_to=last)

    def settle(self) -> Iterator[e.Event]:
        yield from self._flush()
        yield from self.replies.settle()
        self._unmatched, self._latest = [], None

    def leave_inheritance(self) -> None:
        self.inherited = self._in_turn = self._at_work = False

    @property
    def _standing(self) -> e.Standing:
        return "inherited" if self.inherited else "current"

    @property
    def _prompt_waits(self) -> bool:
        return any(role == "user" for _, role, _ in self._shown)

    def _message(
        self, item: Payload, id: str, next_shown: tuple[str, str] | None
    ) -> Iterator[e.Event]:
        role, text, blocks = item.role, records.text_in(item.content), records.blocks_of(item, id)
        if mail := records.as_mail(item, text):
            yield from self.mail(mail, id)
            return
        if role == "assistant" and self._reviewed:
            self._reviewed = False
            if not self._claim(role, text):
                self._unmatched.append((True, role, text))
            yield self._say(id, blocks, "assistant", "model")
            return
        typed = role == "user" and (not records.is_injected(item) or next_shown == (role, text))
        if not typed and role != "assistant":
            self.replies.close()
            yield self._say(id, blocks, "user" if role == "user" else "system", "harness")
            return
        role = "user" if typed else "assistant"
        claimed = self._claim(role, text)
        if not claimed and self._matches(False, role, text):
            return
        if typed or not claimed or self._prompt_waits:
            yield from self._flush()
        if not claimed:
            self._unmatched.append((True, role, text))
        yield from self._prompt(id, blocks) if typed else [self._respond(id, blocks)]

    def _respond(self, id: str, blocks: list[Block]) -> e.Responded:
        self._latest = response = self.replies.add(id, blocks)
        self._begin_work()
        self._unanswered, self.said = None, True
        if blocks:
            self._convo[response.id] = None
        return response

    def _prompt(
        self, id: str, blocks: list[Block], context: re.Pattern[str] = records.CONTEXT
    ) -> Iterator[e.Event]:
        yield from self.replies.settle()
        steering = self._in_turn and self._at_work
        self._prompts.add(id)
        self._at_work, self._latest, self._reviewed = steering, None, False
        self._begin_work()
        self._unanswered = None if steering else id
        typed, added = split_context(blocks, context)
        said = self._say(id, blocks, "user", "person")
        if not (added and text_of(typed)):
            yield replace(said, steering=steering)
            return
        yield replace(said, content=typed, steering=steering)
        yield self._say(f"{id}.context", added, "user", "harness")

    def _begin_work(self) -> None:
        """New settings hold from the next turn on."""
        if not self._at_work:
            self._tier = self._next_tier
        self._at_work = True

    def _on_terms(self, bill: Bill) -> Bill:
        """With what its price depends on, which the counts themselves do not say."""
        tier = self._tier if self._at_work else self._next_tier
        host = None if self._config.provider == "openai" else self._config.provider
        if tier is None and host is None:
            return bill
        return bill._replace(usage=replace(bill.usage, tier=tier, host=host))

    def _review(self, entered: bool, event: Payload, id: str) -> Iterator[e.Event]:
        """A review is a run, whose work is all a subagent's."""
        self.in_review, self._reviewed = entered, not entered
        if entered:
            yield from self.settle()
            hint = (event.item or event).user_facing_hint
            self._at_work = False
            yield from self._prompt(id, [Text(hint if isinstance(hint, str) else "/review")])

    def _say(self, id: str, blocks: list[Block], role: e.Role, origin: e.Origin) -> e.Said:
        self._convo[id], self.said = _likeness(role, blocks), True
        return e.Said(id, blocks, role, origin, self._standing)

    def _show(self, id: str, role: str, text: str) -> None:
        # Copied history has events for messages that the copy leaves out of the context.
        if text and not self.inherited and not self._matches(True, role, text):
            self._shown.append((id, role, text))

    def _claim(self, role: str, text: str) -> bool:
        """Take the waiting event of this item, if there is one. It may lack the item's markup."""
        for shown in self._shown:
            if shown[1] == role and shown[2][:20].strip() in text:
                self._shown.remove(shown)
                return True
        return False

    def _matches(self, as_item: bool, role: str, text: str) -> bool:
        for one in self._unmatched[-8:]:
            if one[:2] == (as_item, role) and (text in one[2] if as_item else one[2] in text):
                self._unmatched.remove(one)
                return True
        return False

    def _flush(self) -> Iterator[e.Event]:
        """No item came for these events, so they are the messages."""
        shown, self._shown = self._shown, []
        for id, role, text in shown:
            self._unmatched.append((False, role, text))
            if role == "user":
                yield from self._prompt(id, [Text(text)])
            else:
                yield self._respond(id, [Text(text)])

    def _end(self, event: Payload, id: str) -> Iterator[e.Event]:
        yield from self.settle()
        match event.error:
            case {"message": message} | str(message) if not self._failed:
                yield from self._fail(id, message, event.error)
        if self._at_work and not self.inherited:
            yield (
                _aborted(event.reason)
                if event.type == "turn_aborted"
                else e.RunEnded(stop_cause=self._stop_cause)
            )
        self._in_turn = self._at_work = self.in_review = False
        self._stop_cause = None

    def _fail(self, id: str, message: Any, details: Any) -> Iterator[e.Event]:
        if self._at_work or self._shown:
            yield from self.settle()
            self._failed, self._stop_cause = True, stop_cause(str(message), details)
            yield failed(id, str(message), details or "")

    def _roll_back(self, turns: int) -> Iterator[e.Event]:
        yield from self.settle()
        ids = list(self._convo)
        starts = [at for at, id in enumerate(ids) if id in self._prompts]
        if turns > 0 and starts:
            dropped = ids[starts[-min(turns, len(starts))] :]
            for id in dropped:
                del self._convo[id]
            yield e.Rewritten("truncating", drop=dropped)


def _aborted(reason: Any) -> e.RunEnded:
    if reason in (None, "interrupted", "replaced"):
        return e.RunEnded("stopped", stop_cause="interrupted")
    return e.RunEnded("interrupted", f"Codex ended the turn: {reason}")


def _likeness(role: str, blocks: list[Block]) -> _Likeness:
    others = [
        (block.data, block.uri) if type(block) is Media else repr(block.data)
        for block in blocks
        if isinstance(block, Media | Opaque)
    ]
    return _Likeness(role, text_of(blocks), hash(tuple(others)) if others else 0)


def _originals(
    kept: list[tuple[e.Role, list[Block]]], convo: dict[str, _Likeness | None]
) -> list[str | None]:
    """For each message that a compaction keeps, the latest one in the convo that it copies."""
    earlier: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for id, like in reversed(convo.items()):
        if like:
            earlier.setdefault(like[:2], []).append((id, like.media))
    found: list[str | None] = []
    for role, blocks in reversed(kept):
        like = _likeness(role, blocks)
        alike = earlier.get(like[:2], [])
        # Some compactions keep a message's text without its pictures.
        same = [one for one in alike if one[1] == like.media] or ([] if like.media else alike)
        found.append(same[0][0] if same else None)
        if same:
            alike.remove(same[0])
    return found[::-1]


def _replacement(item: Json) -> tuple[e.Role, list[Block]]:
    """A summary that the provider made is encrypted, and is kept as it is."""
    role = item.get("role", "user")
    sent = {key: value for key, value in item.items() if not key.startswith("internal_")}
    return role if role in ("user", "assistant") else "system", records.read(sent)
