"""Masking secrets in events, so that they are gone from every view folded from them."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from retold.model import events as e
from retold.model.blocks import Reasoning, Text
from retold.model.secrets import Masker

Place = tuple[str | None, str, int]
"""A block, by subagent, message and index."""


def masked(events: list[e.Event], masker: Masker) -> Iterator[e.Event]:
    """Provider bytes cannot be masked, so they are dropped."""
    for event in _rejoined(events, Masker(masker.patterns)):
        if isinstance(event, e.Rewritten):
            # The keys of `edit` are ids, not text.
            edit = {id: masker.value(content) for id, content in event.edit.items()}
            yield replace(event, edit=edit, insert=masker.value(event.insert))
        elif not isinstance(event, e.Exchanged):
            yield masker.value(event)


def _rejoined(events: list[e.Event], masker: Masker) -> list[e.Event]:
    """A stream can cut a secret in two. Where one did, its block is put in one piece."""
    deltas: dict[Place, list[str]] = {}
    for event in events:
        if isinstance(event, e.Delta):
            deltas.setdefault((event.subagent, event.message, event.index), []).append(event.text)
    if not deltas:
        return events
    joined: set[Place] = set()
    lengths: Counter[tuple[str | None, str]] = Counter()
    result: list[e.Event] = []
    for event in events:
        if isinstance(event, e.Responded | e.Said):
            content = list(event.content)
            for at, block in enumerate(content):
                place = (event.subagent, event.id, lengths[event.subagent, event.id] + at)
                if place in deltas and isinstance(block, Text | Reasoning):
                    whole = block.text + "".join(deltas[place])
                    if masker.text(whole) != whole:
                        content[at] = replace(block, text=whole)
                        joined.add(place)
            lengths[event.subagent, event.id] += len(content)
            result.append(replace(event, content=content))
        elif (
            not isinstance(event, e.Delta)
            or (event.subagent, event.message, event.index) not in joined
        ):
            result.append(event)
    return result
