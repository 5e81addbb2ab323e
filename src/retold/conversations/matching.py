"""Which of a request's messages are messages that the convo already has.

An SDK resends what it was given in its own shape, so only what a message says is compared: text
without its white space, and calls by name and arguments. The model's answers are matched first,
since they change least. What lies between two of them is then matched block by block, because
the wire may split or join messages there.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.model.blocks import Block, Media, Opaque, Text, ToolCall, ToolResult, text_of
from retold.model.events import Said
from retold.model.history import Message
from retold.providers.wire import MADE_UP
from retold.session.diff import Turn, align

_encode = msgspec.json.Encoder(order="sorted").encode


class Slot(NamedTuple):
    """One message of the convo as the request has it."""

    place: int | None
    """Its index in the old convo. None if it is new."""
    message: Message | Said
    """The old message itself, if nothing about it changed."""


class AnswerKey(NamedTuple):
    """A stretch of assistant messages that says something or calls something."""

    start: int
    end: int
    cue: Hashable
    """What came last before it."""
    text: bytes
    calls: list[ToolCall]

    @property
    def gist(self) -> Hashable:
        return self.text, *[call.name for call in self.calls]


def answers(messages: Sequence[Turn]) -> list[AnswerKey]:
    found, start = [], 0
    for is_model, group in groupby(messages, lambda message: message.role == "assistant"):
        turn = list(group)
        if is_model and any(said := _said(turn)):
            before = messages[start - 1].content if start else []
            cue = _says(before[-1]) if before else None
            found.append(AnswerKey(start, start + len(turn), cue, *said))
        start += len(turn)
    return found


def _said(turn: Iterable[Turn]) -> tuple[bytes, list[ToolCall]]:
    blocks = [block for message in turn for block in message.content]
    calls = [block for block in blocks if type(block) is ToolCall and not block.server]
    return _squeezed(text_of(blocks)), calls


def _squeezed(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, b" \t\r\n")


def _says(block: Block) -> Hashable:
    if type(block) is Text:
        return _squeezed(block.text)
    if type(block) is ToolResult:
        if isinstance(block.content, str):
            return _squeezed(block.content)
        others = [_says(part) for part in block.content if type(part) is not Text]
        return (_squeezed(block.text), *others) if others else _squeezed(block.text)
    if type(block) is Media:
        return block.data or block.uri
    return _encode(block.data if type(block) is Opaque else block)


def _name(block: Block) -> Hashable:
    """What identifies a block outside an answer. Blank text has nothing."""
    return ("result", block.call) if type(block) is ToolResult else _says(block)


def match(old: Sequence[Message], new: Sequence[Said], fresh: int) -> list[Slot]:
    """The new convo. Old messages from `fresh` on have not been sent, and may be reworded."""
    slots: list[Slot] = []
    ids: dict[str | None, str] = {}
    old_at = new_at = 0
    for was, now in _anchors(answers(old), answers(new)):
        places, given = range(old_at, was.start), _renamed(new[new_at : now.start], ids)
        slots += _between(old, places, given, None)
        ids = {b.id: a.id for a, b in zip(was.calls, now.calls, strict=True) if a.id != b.id}
        slots += _answer(old, was, now, _renamed(new[now.start : now.end], ids))
        old_at, new_at = was.end, now.end
    return slots + _between(old, range(old_at, len(old)), _renamed(new[new_at:], ids), fresh)


def _anchors(old: list[AnswerKey], new: list[AnswerKey]) -> list[tuple[AnswerKey, AnswerKey]]:
    """Answers that are the same one: wholly, or with another cue, or with other words."""
    old_ids, new_ids = ({call.id for a in side for call in a.calls} for side in (old, new))
    # Many SDKs put ids of their own on calls, so only those on both sides tell anything.
    shared = {id for id in old_ids & new_ids if not id.startswith(MADE_UP)}

    def calls(answer: AnswerKey) -> Hashable:
        return tuple([(call.name, call.id in shared and call.id) for call in answer.calls])

    return _aligned(
        old,
        new,
        [
            (lambda answer: (answer.cue, answer.text, calls(answer)), 1),
            # A summary takes the place of what came before, so the latest are the ones kept.
            (lambda answer: (answer.text, calls(answer)), -1),
            (lambda answer: (answer.cue, calls(answer)), 1),
        ],
    )


def _aligned(
    old: list[AnswerKey],
    new: list[AnswerKey],
    tests: list[tuple[Callable[[AnswerKey], Hashable], int]],
) -> list[tuple[AnswerKey, AnswerKey]]:
    """Pair by the first key, in its direction, and what is left between pairs by the others."""
    if not (old and new and tests):
        return []
    (key, step), *weaker = tests
    old_keys, new_keys = ([key(answer) for answer in side[::step]] for side in (old, new))
    if old_keys == new_keys:
        return list(zip(old, new, strict=True))
    numbers = {each: Said("", [Text(str(n))]) for n, each in enumerate({*old_keys, *new_keys})}
    places = align([numbers[k] for k in old_keys], [numbers[k] for k in new_keys], id)[::step]
    pairs: list[tuple[AnswerKey, AnswerKey]] = []
    old_at = new_at = 0
    for now, place in enumerate(places):
        if place is not None:
            was = place if step == 1 else len(old) - 1 - place
            pairs += _aligned(old[old_at:was], new[new_at:now], weaker)
            pairs.append((old[was], new[now]))
            old_at, new_at = was + 1, now + 1
    return pairs + _aligned(old[old_at:], new[new_at:], weaker)


def _renamed(messages: Sequence[Said], ids: dict[str | None, str]) -> Sequence[Said]:
    """The messages with the convo's ids for the latest answer's calls."""

    def renamed(block: Block) -> Block:
        if type(block) is ToolResult and block.call in ids:
            return replace(block, call=ids[block.call])
        return replace(block, id=ids.get(block.id, block.id)) if type(block) is ToolCall else block

    return (
        [replace(m, content=list(map(renamed, m.content))) for m in messages] if ids else messages
    )


def _answer(
    old: Sequence[Message], was: AnswerKey, now: AnswerKey, given: Sequence[Said]
) -> list[Slot]:
    kept = [Slot(place, old[place]) for place in range(was.start, was.end)]
    if _same((was.text, was.calls), (now.text, now.calls)):
        return kept
    # After a prefill or a pause, one side may have only the other's first messages.
    if len(kept) > 1 and _same(_said(old[was.start : was.end - 1]), (now.text, now.calls)):
        return kept[:-1]
    if len(given) > 1 and _same((was.text, was.calls), _said(given[:-1])):
        return [*kept, Slot(None, given[-1])]
    content = [block for message in given for block in message.content]
    return [Slot(was.start, replace(given[0], content=content))]


def _same(a: tuple[bytes, list[ToolCall]], b: tuple[bytes, list[ToolCall]]) -> bool:
    return a[0] == b[0] and list(map(_arguments, a[1])) == list(map(_arguments, b[1]))


def _arguments(call: ToolCall) -> Any:
    given = call.input or {}
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


def _between(
    old: Sequence[Message], places: range, given: Sequence[Said], fresh: int | None
) -> list[Slot]:
    """Match what lies between two answers or, where `fresh` is given, after the last."""
    if len(places) == len(given) == 1:
        was, now = old[places[0]], given[0]
        if was.role == now.role and _told(was.content) == _told(now.content):
            return [Slot(places[0], was)]
    return list(_Gap(old, places, given, fresh).slots())


def _told(blocks: list[Block]) -> list[Hashable]:
    return [(type(block) is ToolResult and block.call, _says(block)) for block in blocks]


def _identities(blocks: list[Block]) -> tuple[set[int], list[int]]:
    """Results may come in any order, and nothing else may."""
    results = {id(block) for block in blocks if type(block) is ToolResult}
    return results, [id(block) for block in blocks if id(block) not in results and _name(block)]


def _names(message: Turn) -> list[Hashable]:
    blocks = () if message.role == "assistant" else message.content
    return [name for block in blocks if (name := _name(block))]


def _is_silent(message: Turn) -> bool:
    """Whether it says nothing, so that a request need not have it."""
    return not (any(_said([message])) if message.role == "assistant" else _names(message))


Claim = tuple[int | None, Said]
"""A piece of a new message, and the old message that it belongs to."""


def _without_copies(claims: list[Claim], had: Counter[str]) -> Iterator[Claim]:
    """Leave out as many silent messages of each role as the convo has there already."""
    for place, piece in claims:
        if had[piece.role] and _is_silent(piece):
            had[piece.role] -= 1
        else:
            yield place, piece


class _Gap:
    def __init__(
        self, old: Sequence[Message], places: range, given: Sequence[Said], fresh: int | None
    ) -> None:
        self.old, self.places, self.given = old, places, given
        turns: list[Turn] = [*old[places.start : places.stop], *given]
        whole = any(turn.role == "assistant" and not _is_silent(turn) for turn in turns)
        self.unsent = places.stop if fresh is None else max(fresh, places.start)
        self.pliable = self.unsent if whole or fresh is not None else places.start
        """From here on, an old message may be reworded or added to."""
        self.at_end = fresh is not None
        self.blocks: defaultdict[Hashable, deque[tuple[int, Block]]] = defaultdict(deque)
        self.fresh: defaultdict[Hashable, deque[tuple[int, Block]]] = defaultdict(deque)
        for place in places:
            for block in () if old[place].role == "assistant" else old[place].content:
                unsent = place >= self.unsent and type(block) is not ToolResult
                (self.fresh if unsent else self.blocks)[_name(block)].append((place, block))
        self.to_come = Counter(name for message in given for name in _names(message))
        self.floor = places.start

    def slots(self) -> Iterator[Slot]:
        claims = list(self._claims())
        claimed = {place for place, _ in claims}
        # What says nothing stays as long as the message before it does.
        ends = [self.places.start - 1, *(place for place in claimed if place is not None)]
        silent = {end: list(self._silent_from(end + 1, claimed)) for end in ends}
        had = Counter[str](slot.message.role for slots in silent.values() for slot in slots)
        # The fold adds what a person says among results to those, blank or not.
        had["user"] += sum(not _name(b) for end in ends[1:] for b in self.old[end].content)
        claims = list(_without_copies(claims, had))
        yield from silent.pop(self.places.start - 1)
        for place, group in groupby(claims, lambda claim: claim[0]):
            pieces = [piece for _, piece in group]
            # Where a request has put something inside an old message, the second half is new.
            if place is None or place not in silent:
                yield from (Slot(None, piece) for piece in pieces)
            else:
                yield self._slot(place, [block for piece in pieces for block in piece.content])
                yield from silent.pop(place)

    def _silent_from(self, start: int, claimed: set[int | None]) -> Iterator[Slot]:
        for place in range(start, self.places.stop):
            if place in claimed or not _is_silent(self.old[place]):
                return
            yield Slot(place, self.old[place])

    def _slot(self, place: int, content: list[Block]) -> Slot:
        was = self.old[place]
        if _identities(was.content) == _identities(content):
            return Slot(place, was)
        return Slot(place, Said(was.id, content, was.role, was.origin))

    def _claims(self) -> Iterator[Claim]:
        reworded = self._reworded()
        for message in self.given:
            if (place := reworded.get(message.id, -1)) >= self.floor:
                self.floor = place
                yield place, message
            elif not _names(message):
                yield None, message
            else:
                for owner, group in groupby(self._owners(message), lambda found: found[0]):
                    yield owner, replace(message, content=[block for _, block in group])

    def _owners(self, message: Said) -> list[tuple[int | None, Block]]:
        blocks = message.content
        if message.origin == "tool":
            # Results come in any order. Take them in the convo's, and those that are new last.
            return [self._find(block) for block in sorted(blocks, key=self._next_place)]
        found = [self._find(block) for block in blocks]
        owner = next((place for place, _ in found if place is not None), None)
        owners = []
        for place, block in found:
            owner = owner if place is None else place
            joins = owner is not None and (not self.at_end or owner >= self.pliable)
            owners.append((owner if joins else place, block))
        return owners

    def _next_place(self, block: Block) -> int:
        places = (place for place, _ in self.blocks[_name(block)] if place >= self.floor)
        return next(places, self.places.stop)

    def _find(self, block: Block) -> tuple[int | None, Block]:
        """The old block that this is, or this as an edit of it."""
        name = _name(block)
        # Of several alike, the ones that were just recorded by hand are the last.
        last = self.to_come[name] <= len(self.fresh[name])
        self.to_come[name] -= 1
        candidates = self.fresh[name] if last and self.fresh[name] else self.blocks[name]
        while candidates and candidates[0][0] < self.floor:
            candidates.popleft()
        if not name or not candidates:
            return None, block
        self.floor, was = candidates.popleft()
        if type(was) is ToolResult and type(block) is ToolResult and _says(was) != _says(block):
            return self.floor, replace(was, content=block.content)
        return self.floor, was

    def _reworded(self) -> dict[str, int]:
        """Pair the last messages that have nothing in common with the other side."""
        if not self.given:
            return {}
        known, spare, strangers = {*self.blocks, *self.fresh}, [], []
        answered = False
        for place in reversed(range(self.pliable, self.places.stop)):
            was = self.old[place]
            answered |= was.role == "assistant" and not was.calls and not _is_silent(was)
            names = _names(
                Said("", [b for b in was.content if type(b) is not ToolResult], was.role)
            )
            gone = names and not any(name in self.to_come for name in names)
            # A prompt that has had its answer is done with, unless the request quotes it.
            if gone and (not answered or was.text in text_of(self.given[-1].content)):
                spare.append(place)
        for message in reversed(self.given):
            if message.role == "assistant":
                break
            if message.origin == "person" and known.isdisjoint(_names(message)):
                strangers.append(message.id)
        return dict(zip(strangers, spare, strict=False))
