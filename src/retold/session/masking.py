"""Masking secrets in events, so that they are gone from every view folded from them."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Reasoning, Text
from retold.model.secrets import Masker, Pieces

Place = tuple[int, int | None]
"""Where a piece of text is: its event's number, and its block's in that event unless a delta."""
_Block = tuple[str | None, str, int]
"""By subagent, message and index."""


def masked(events: Iterable[e.Event], masker: Masker) -> list[e.Event]:
    """Without the provider bytes, which only a recording for playback needs."""
    kept = [event for event in events if type(event) is not e.Exchanged]
    split = _split_texts(kept)
    _put(kept, ((place, "") for pieces in split for place in pieces))
    # The keys of `edit` are ids, not text.
    edits = {at: event.edit for at, event in enumerate(kept) if type(event) is e.Rewritten}
    bare = [replace(event, edit={}) if at in edits else event for at, event in enumerate(kept)]
    kept, texts, contents = masker.value(
        (
            bare,
            [Pieces(pieces.values()) for pieces in split],
            [list(edit.values()) for edit in edits.values()],
        )
    )
    for (at, edit), content in zip(edits.items(), contents, strict=True):
        kept[at] = replace(kept[at], edit=dict(zip(map(masker.id, edit), content, strict=True)))
    for pieces, text in zip(split, texts, strict=True):
        _put(kept, zip(pieces, text, strict=True))
    return kept


def _split_texts(events: list[e.Event]) -> list[dict[Place, str]]:
    """The texts that a view joins from several pieces. A secret may be cut anywhere in them."""
    texts: dict[_Block, dict[Place, str]] = {}
    lengths: Counter[tuple[str | None, str]] = Counter()
    prose: dict[_Block, _Block] = {}
    """For each block of a model's prose, the first of the unbroken row that it is in."""
    for at, event in enumerate(events):
        if type(event) is e.Delta:
            key = event.subagent, event.message, event.index
            texts.setdefault(key, {})[at, None] = event.text
        elif isinstance(event, e.Responded | e.Said):
            message = event.subagent, event.id
            for number, block in enumerate(event.content):
                key = *message, lengths[message] + number
                if isinstance(block, Text | Reasoning):
                    texts[key] = {(at, number): block.text}
                if type(block) is Text and getattr(event, "role", "assistant") == "assistant":
                    prose[key] = prose.get((*message, key[2] - 1), key)
            lengths[message] += len(event.content)
    for key, first in prose.items():
        if key != first:
            texts[first] |= texts.pop(key)
    return [pieces for pieces in texts.values() if len(pieces) > 1]


def _put(events: list[e.Event], texts: Iterable[tuple[Place, str]]) -> None:
    for (at, number), text in texts:
        event = events[at]
        if number is None:
            events[at] = replace(event, text=text)
        elif isinstance(event, e.Responded | e.Said):
            content = list(event.content)
            content[number] = replace(content[number], text=text)
            events[at] = replace(event, content=content)
