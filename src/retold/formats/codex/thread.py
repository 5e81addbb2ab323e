"""One Codex thread's records as events. The reader adds their times and whose they are.

Messages are built from items. Events repeat them, and are used for what no item holds.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from retold.formats.codex import records
from retold.formats.codex.records import Payload
from retold.formats.codex.replies import Bill, Replies
from retold.formats.faults import failed
from retold.model import events as e
from retold.model.blocks import Block, Status, Text, text_of
from retold.model.config import Config
from retold.model.value import Json


class Thread:
    def __init__(self, config: Config) -> None:
        self.replies = Replies()
        self.inherited = False
        self.said = False
        self._config = config
        self._convo: dict[str, tuple[str, str] | None] = {}
        """The ids now in the context, each with its role and text if it is not the model's."""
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
                yield from self.replies.counted(id, bill)
        elif shown := records.shown(event):
            self._show(id, *shown)
        elif kind in ("task_started", "turn_started"):
            yield from self.settle()
            self.replies.begin_turn()
            self._in_turn, self._at_work, self._failed = True, False, False
        elif kind in ("task_complete", "turn_complete", "turn_aborted"):
            yield from self._end(event, id)
        elif kind == "error":
            yield from self._fail(id, event.message, event.codex_error_info)
        elif kind == "thread_rolled_back":
            yield from self._roll_back(event.num_turns or 0)
        elif told := records.failure_told(event):
            call, status = told
            if call not in self._returned:
                self._told[call] = status
            elif self._returned[call] == "ok":
                self._returned[call] = status
                yield e.ResultAmended(call, status)

    def usage(self, record: Payload, id: str) -> Iterator[e.Event]:
        if record.usage:
            bill = Bill(
                record.usage.usage(), record.response_id, record.model or self._config.model
            )
            yield from self.replies.record(id, bill)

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
        earlier = {said: known for known, said in self._convo.items() if said}
        old, self._convo = self._convo, {}
        inserts = []
        for at, item in enumerate(items):
            role, blocks = _replacement(item)
            said = (role, text_of(blocks))
            if known := earlier.pop(said, None):
                inserts.append(e.Insert(at, known))
            else:
                is_summary = at == len(items) - 1 or (summary and said[1] == summary)
                origin: e.Origin = "summary" if is_summary else "harness"
                inserts.append(e.Insert(at, f"{id}.{at}", blocks, role, origin))
            self._convo[inserts[-1].id] = said
        if not self.inherited:
            yield e.Rewritten("summarising", back_to="", insert=inserts)
            return
        # A rewrite's messages would count as this session's own.
        if old:
            yield e.Rewritten("summarising", back_to="")
        self._convo = {}
        for at, (role, blocks) in enumerate(map(_replacement, items)):
            yield self._say(f"{id}.{at}", blocks, role, "harness")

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
        self._unanswered, self._at_work, self.said = None, True, True
        if blocks:
            self._convo[response.id] = None
        return response

    def _prompt(self, id: str, blocks: list[Block]) -> Iterator[e.Event]:
        yield from self.replies.settle()
        steering = self._in_turn and self._at_work
        self._prompts.add(id)
        self._at_work, self._latest = True, None
        self._unanswered = None if steering else id
        yield replace(self._say(id, blocks, "user", "person"), steering=steering)

    def _say(self, id: str, blocks: list[Block], role: e.Role, origin: e.Origin) -> e.Said:
        self._convo[id], self.said = (role, text_of(blocks)), True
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
            yield e.RunEnded(stop_cause="interrupted" if event.type == "turn_aborted" else None)
        self._in_turn = self._at_work = False

    def _fail(self, id: str, message: Any, details: Any) -> Iterator[e.Event]:
        if self._at_work or self._shown:
            yield from self.settle()
            self._failed = True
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


def _replacement(item: Json) -> tuple[e.Role, list[Block]]:
    """A summary that the provider made is encrypted, and is kept as it is."""
    role = item.get("role", "user")
    sent = {key: value for key, value in item.items() if not key.startswith("internal_")}
    return role if role in ("user", "assistant") else "system", records.read(sent)
