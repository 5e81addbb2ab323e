"""A recording as the turns that its model took, each with its convo and its config."""

from collections.abc import Iterator
from dataclasses import dataclass

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import Block, ToolResult
from retold.model.config import Config
from retold.model.history import Call, Message, Request
from retold.model.tools import Taint
from retold.session.fold import Fold
from retold.session.session import Session


@dataclass(slots=True)
class RecordedTurn:
    """What one request gave. Some formats spread that over several messages."""

    messages: list[Message]
    index: int
    """Of its first message, in the history."""
    run: int
    """Counted from 1."""
    taint: Taint
    rewrite: e.RewriteKind | None
    """What was done to the convo since the turn before."""
    _convo: list[Message]
    """Shared with the later turns that only add to it."""
    _length: int
    steer: Message | None = None
    """The results of the turn before, if a person's words came with them."""
    follows_on: bool = False
    """It answers the results of the turn before, and nobody has spoken since."""
    captured: bool = False
    """Its request was seen as it was sent, so what its config lacks was not sent either."""
    first_call: int = 0
    """How many calls came before it."""

    @property
    def id(self) -> str:
        return self.messages[0].id

    @property
    def convo(self) -> list[Message]:
        """What the model was sent."""
        return self._convo[: self._length]

    def backwards(self) -> Iterator[Message]:
        """The convo from its end, without a copy."""
        return (self._convo[at] for at in reversed(range(self._length)))

    @property
    def config(self) -> Config:
        """The one that it was really made under, whatever rewrites followed."""
        return self.messages[0].config or Config()

    @property
    def calls(self) -> list[Call]:
        """Those that the program ran, and not the provider."""
        return [call for m in self.messages for call in m.calls if not call.block.server]

    @property
    def attempts(self) -> list[Request]:
        return [message.attempt for message in self.messages if message.attempt]

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (message.text for message in self.messages)))


@dataclass(slots=True)
class Script:
    session: Session
    turns: list[RecordedTurn]
    messages: dict[str, Message]
    """Each as it first stood, before any rewrite edited it."""


def script_of(session: Session) -> Script:
    """Turns that were rolled back or compacted away are in it. Failed attempts are not."""
    fold = Fold()
    turns: list[RecordedTurn] = []
    for turn in _answers(own_events(session), fold):
        if not turns:
            turns.append(turn)
        elif not (last := turns[-1]).calls and next(turn.backwards(), None) is last.messages[-1]:
            last.messages += turn.messages
        else:
            _relate(turn, last)
            turns.append(turn)
    folding = fold.folding()
    return Script(folding.session, turns, folding.messages)


def own_events(session: Session) -> Iterator[e.Event]:
    if not session.events:
        raise RetoldError("a subagent has no events of its own; give its parent, or its own file")
    return (event for event in session.events if event.subagent is None)


def beside_results(message: Message) -> list[Block]:
    return [block for block in message.content if type(block) is not ToolResult]


def has_results(message: Message) -> bool:
    return message.role == "user" and any(type(block) is ToolResult for block in message.content)


def _answers(events: Iterator[e.Event], fold: Fold) -> list[RecordedTurn]:
    """A turn for each of the model's messages."""
    session = fold.session
    history, convo = session.history, session.convo
    shared: list[Message] = []
    rewrite: e.RewriteKind | None = None
    found: dict[str, RecordedTurn] = {}
    for event in events:
        index, length, taint = len(history), len(convo.messages), convo.taint
        fold.feed(event)
        if type(event) is e.Rewritten:
            shared = []
            rewrite = rewrite if rewrite and event.kind == "in_place" else event.kind
        elif type(event) is e.Responded and event.standing == "withdrawn":
            shared = []
            if retried := found.pop(event.id, None):
                rewrite = rewrite or retried.rewrite
        elif type(event) is e.Exchanged and event.attempt in found:
            found[event.attempt].captured = True
        elif len(history) > index and _is_models(message := history[index]):
            shared += convo.messages[len(shared) : length]
            run = len(session.runs)
            found[message.id] = RecordedTurn([message], index, run, taint, rewrite, shared, length)
            rewrite = None
    return [turn for turn in found.values() if not turn.messages[0].failed]


def _is_models(message: Message) -> bool:
    return message.origin == "model" and message.standing == "current"


def _relate(turn: RecordedTurn, last: RecordedTurn) -> None:
    turn.first_call = last.first_call + len(last.calls)
    for message in turn.backwards() if turn.run == last.run and last.calls else ():
        if message.origin == "model":
            turn.follows_on = message.id == last.messages[-1].id and turn.steer is None
            return
        if message.origin == "person" and has_results(message) and beside_results(message):
            turn.steer = message
