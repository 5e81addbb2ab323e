"""A recording that can be committed: no known secret is in it, and it still plays back.

Masks stand in its events, its requests and the bytes of its answers alike. In playback, a mask
in a recorded request fits the secret that a live request has in its place.
"""

import os
import re
from collections.abc import Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from retold.capture.tape import Ask, Tape, TapeWriter
from retold.client import SERVICES
from retold.model.events import Event, Exchanged
from retold.model.secrets import MASK, Masker, Pieces
from retold.model.value import Json, json_text, loads
from retold.session.masking import masked

_DATA = re.compile(r"(?m)^(data: ?)(\{[^\r\n]*)")
# The fields in which providers stream a text, and those that tell one such text from another.
_STREAMED = frozenset(
    {"text", "content", "delta", "refusal", "transcript", "thinking", "reasoning"}
    | {"reasoning_content", "arguments", "input", "partial_json", "stringValue"}
)
_WHICH = ("type", "index", "output_index", "content_index", "summary_index", "thought")


def masked_recording(events: list[Event]) -> tuple[list[Event], int]:
    """With how many different secrets it held."""
    masker = Masker()
    masker.learn({key: os.environ.get(key) for each in SERVICES.values() for key in each.keys})
    # A value may come before whatever shows it to be a secret, so the first pass only finds.
    _mask(events, masker, Tape(events))
    if not masker.secrets:
        return events, 0
    rest, exchanges = _mask(events, masker, tape := Tape(events))
    writer, remade = TapeWriter(), []
    for old, (ask, body) in zip(tape.exchanges, exchanges, strict=True):
        new = writer.exchanged(old.attempt, ask, replace(tape.answer(old), body=body), aside=False)
        writer.build_on(new.fingerprint, ask.body, aside=False)
        remade.append(replace(old, fingerprint=new.fingerprint, data=new.data))
    others, taped = iter(rest), iter(remade)
    merged = [next(taped if type(event) is Exchanged else others) for event in events]
    return merged, len(masker.secrets)


def _mask(
    events: list[Event], masker: Masker, tape: Tape
) -> tuple[list[Event], list[tuple[Ask, bytes]]]:
    exchanges = [
        (masker.value(tape.ask(each) or Ask("", None)), _body(tape.answer(each).body, masker))
        for each in tape.exchanges
    ]
    return masked(events, masker), exchanges


def _body(body: bytes, masker: Masker) -> bytes:
    """Whole JSON, or a stream of events. What has no secret keeps its bytes."""
    text, count = body.decode(errors="surrogateescape"), masker.count
    if (whole := _parsed(text)) is not None:
        # Gemini's list is a stream too.
        documents = _documents(whole if isinstance(whole, list) else [whole], masker)
        text = json_text(documents if isinstance(whole, list) else documents[0])
    else:
        parts = _DATA.split(text)
        parsed = {at: value for at in range(2, len(parts), 3) if (value := _parsed(parts[at]))}
        new = dict(zip(parsed, _documents([*parsed.values()], masker), strict=True))
        text = "".join(
            json_text(new[at]) if at in new else masker.text(part) for at, part in enumerate(parts)
        )
    return body if masker.count == count else text.encode(errors="surrogateescape")


def _parsed(text: str) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return None


def _documents(documents: list[Any], masker: Masker) -> list[Any]:
    """A stream cuts a secret anywhere, so the pieces of each text are searched as one."""
    texts: dict[Hashable, list[tuple[Json, str]]] = {}
    for document in documents if len(documents) > 1 else ():
        for path, owner, key in _strings(document, ()):
            texts.setdefault(path, []).append((owner, key))
    for places in texts.values():
        pieces = masker.value(Pieces(owner[key] for owner, key in places))
        for (owner, key), piece in zip(places, pieces, strict=True):
            owner[key] = piece
    count = masker.count
    documents = masker.value(documents)
    if masker.count > count or any(MASK in o[key] for each in texts.values() for o, key in each):
        _drop_logprobs(documents)
    return documents


def _strings(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Hashable, Json, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _strings(item, path)
    elif isinstance(value, dict):
        # Only a call's first piece has its `type`, beside its `index`.
        which = ("index",) if "function" in value or "custom" in value else _WHICH
        path = (*path, *(str(value.get(name) or 0) for name in which))
        for key, item in value.items():
            if isinstance(item, str) and key in _STREAMED:
                yield (*path, key), value, key
            else:
                yield from _strings(item, (*path, key))


def _drop_logprobs(value: Any) -> None:
    """They spell the text out again, a token at a time."""
    if isinstance(value, dict):
        for key in value.keys() & {"logprobs", "logprobsResult"}:
            value[key] = [] if isinstance(value[key], list) else None
        value = [*value.values()]
    for item in value if isinstance(value, list) else ():
        _drop_logprobs(item)


def filled(recorded: Any, live: Any) -> Any:
    """A recorded request's JSON, with the live one's text wherever masks are all that differs."""
    if type(recorded) is dict and type(live) is dict:
        return {key: filled(item, live.get(key, item)) for key, item in recorded.items()}
    if type(recorded) is list and type(live) is list:
        return [*map(filled, recorded, live), *recorded[len(live) :]]
    if type(recorded) is str and type(live) is str and MASK in recorded:
        return live if _fits(recorded, live) else recorded
    return recorded


def _fits(recorded: str, live: str) -> bool:
    """Whether one word for each mask makes the one the other."""
    first, *middle, last = recorded.split(MASK)
    if not (live.startswith(first) and live.endswith(last)):
        return False
    start, stop, words = len(first), len(live) - len(last), []
    for part in middle:
        if (at := live.find(part, start + 1, stop)) < 0:
            return False
        words.append(live[start:at])
        start = at + len(part)
    return all(word.split() == [word] for word in [*words, live[start:stop]])
