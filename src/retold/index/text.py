"""A session's text, packed so that any piece of it can be found.

The text is kept whole and scanned. An index of words would miss substrings, and one of trigrams
takes many times longer to build than the logs take to read.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

import msgspec
import zstandard

from retold.model.blocks import Reasoning, Text, ToolCall, ToolResult
from retold.model.events import Standing
from retold.model.history import Message
from retold.model.tools import strings_in
from retold.model.value import Value, json_text, plausible
from retold.session.session import Session

PassageKind = Literal["prompt", "answer", "reasoning", "arguments", "result", "context"]

_KINDS: dict[str, PassageKind] = {"person": "prompt", "model": "answer"}
_BETWEEN = b"\xff"
"""Never part of UTF-8, so no match can span two passages."""
_CONTEXT = 80


class Passage(Value, frozen=True, array_like=True):
    start: int
    run: int | None
    subagent: str | None
    message: str
    kind: PassageKind
    tool: str | None
    standing: Standing
    time: datetime | None


class Hit(Value, frozen=True):
    passage: Passage
    before: str
    match: str
    after: str
    occurrences: int


def packed(session: Session) -> tuple[bytes, bytes]:
    """All its text, compressed, and where each passage of that comes from."""
    pieces: list[bytes] = []
    passages: list[Passage] = []
    start = 0
    for run, subagent, message, tools in _messages(session):
        time = plausible(message.time)
        for kind, tool, text in _texts(message, tools):
            if text:
                passages.append(
                    Passage(start, run, subagent, message.id, kind, tool, message.standing, time)
                )
                pieces.append(piece := text.encode(errors="replace"))
                start += len(piece) + 1
    compress = zstandard.ZstdCompressor(1, write_checksum=True).compress
    return compress(_BETWEEN.join(pieces)), msgspec.msgpack.encode(passages)


def _messages(
    session: Session,
) -> Iterator[tuple[int | None, str | None, Message, dict[str | None, str]]]:
    """Each with the number of the run that it is part of, which for a subagent is its caller's."""
    numbers: dict[str | None, int] = {
        run.id: n for n, run in enumerate(session.runs, session.first_run)
    }
    callers = {id(part): numbers[run.id] for run in session.runs for part in run.tree()}
    for part in session.tree():
        tools: dict[str | None, str] = {}
        for message in part.history:
            if part is session:
                yield numbers.get(message.run), None, message, tools
            elif message.standing != "inherited":
                yield callers.get(id(part)), part.meta.id, message, tools


def _texts(
    message: Message, tools: dict[str | None, str]
) -> Iterator[tuple[PassageKind, str | None, str]]:
    prose = False
    for block in message.content:
        if type(block) is ToolResult:
            yield "result", tools.get(block.call), block.text
        elif type(block) is ToolCall:
            tools[block.id] = block.name
            yield "arguments", block.name, _arguments(block.input)
        elif type(block) is Reasoning:
            yield "reasoning", None, block.text
        elif type(block) is Text and not prose:
            prose = True
            yield _KINDS.get(message.origin, "context"), None, message.text


def _arguments(given: Any) -> str:
    """Strings as they are and not as JSON escapes them, so that what was typed can be found."""
    if isinstance(given, dict):
        return "\n".join([f"{name}: {_arguments(value)}" for name, value in given.items()])
    if isinstance(given, list) and not all(isinstance(item, str) for item in given):
        return "\n".join(map(_arguments, given))
    return "".join(strings_in(given)) if isinstance(given, str | list) else json_text(given)


def pattern_of(text: str) -> re.Pattern[bytes]:
    """For UTF-8 whose ASCII is in lower case. Other letters match in any case and composition."""

    def spellings(letter: str) -> bytes:
        cases = {letter, letter.lower(), letter.upper()} | ({"ς"} if letter in "σΣ" else set())
        found = {
            unicodedata.normalize(form, case).encode(errors="replace").lower()
            for case in cases
            for form in ("NFC", "NFD")
        } | {letter.encode(errors="replace").lower()}
        return b"(?:%b)" % b"|".join(map(re.escape, sorted(found, reverse=True)))

    letters = unicodedata.normalize("NFC", text)
    return re.compile(b"".join(map(spellings, letters)))


def hits(pattern: re.Pattern[bytes], compressed: bytes, places: bytes) -> Iterator[Hit]:
    """One for each passage that matches, showing its first occurrence."""
    try:
        text = zstandard.decompress(compressed)
    except zstandard.ZstdError as error:
        raise msgspec.DecodeError(str(error)) from None
    lowered = text.lower()
    if not (match := pattern.search(lowered)):
        return
    passages = msgspec.msgpack.decode(places, type=list[Passage])
    starts = [*(passage.start for passage in passages), len(text) + 1]
    while match:
        index = bisect_right(starts, match.start())
        start, end = starts[index - 1], starts[index] - 1
        before = text[max(start, match.start() - 4 * _CONTEXT) : match.start()]
        after = text[match.end() : min(end, match.end() + 4 * _CONTEXT)]
        yield Hit(
            passages[index - 1],
            before.decode(errors="ignore")[-_CONTEXT:],
            text[match.start() : match.end()].decode(),
            after.decode(errors="ignore")[:_CONTEXT],
            len(pattern.findall(lowered, match.start(), end)),
        )
        match = pattern.search(lowered, end)
