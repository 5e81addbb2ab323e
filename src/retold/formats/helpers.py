"""What readers share: other files, times, subagents, and the words for what goes wrong."""

import os
import re
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import suppress
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import force_setattr, replace

from retold.errors import Unreadable
from retold.formats.source import (
    Claims,
    LineDecoder,
    Misfit,
    Source,
    not_understood,
    printable_path,
)
from retold.model.blocks import Block, Text
from retold.model.events import Event, Gap, Problem, Responded
from retold.model.value import Json

T = TypeVar("T")

JSONL = (".jsonl", ".jsonl.gz", ".jsonl.zst")
# As text, since every listing imports this module and few need them compiled.
_STATUS = r"\b[45]\d\d\b"
_TOO_LONG = "context.window|bad_request|Prompt is too long"
_CAUSES = (
    "(?P<refusal>violate our Usage Policy)"
    "|(?P<safety>cyber_policy|flagged as potentially violating)"
    "|(?P<max_tokens>max_output_tokens|output token maximum)"
    "|(?P<context_window>context.window|Prompt is too long)"
)


def stamped(
    events: Iterable[Event], subagent: str | None, time: datetime | None = None
) -> Iterator[Event]:
    """Say whose these new events are, and when. Those that a subagent's reader made are left."""
    for event in events:
        if event.subagent is None:
            # Nobody else has seen it yet, and a copy of each would be slow.
            force_setattr(event, "subagent", subagent)
            force_setattr(event, "time", event.time or time)
        yield event


def twin(state: T) -> T:
    """A copy with lists, dicts and sets of its own.

    What a reader does at the end of a file is done by its twin, so that it can go on itself.
    """
    other = copy(state)
    own = {name: v.copy() for name, v in vars(state).items() if isinstance(v, (list, dict, set))}
    vars(other).update(own)
    return other


def objects(path: Path, claims: Claims) -> Iterator[Json]:
    """The JSON objects on a file's lines, for a look that passes over all damage."""
    with suppress(OSError, Unreadable):
        for _, _, record in Source(path).records(LineDecoder[Any](Any, claims)):
            if isinstance(record, dict):
                yield record


def subagent_events(
    id: str,
    path: Path | None,
    read: Callable[[Source], Iterable[Event]],
    parent: Source,
    of: str | None,
) -> Generator[Event, None, bool]:
    """What `read` gives of a subagent's file, or else the loss. Returns whether it was read."""
    try:
        if path is None:
            raise Unreadable("it is not in the session's folder")
        events = iter(read(Source(path)))
        header = next(events)
        of = header.subagent
        yield header
        yield from events
    except (OSError, Unreadable) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        yield parent.missing(f"the log of subagent {id} cannot be read: {cause}", of, lost=True)
        return False
    return True


def no_messages(source: Source, subagent: str | None) -> Problem:
    """A session may have none, but a subagent was given a task."""
    return source.missing("the file holds no messages", subagent, lost=subagent is not None)


def misfit(
    found: Misfit | Problem,
    source: Source,
    line: int,
    known: Container[str] = (),
    vital: Container[str] = (),
) -> Problem:
    """For a line that was not decoded. One of a `vital` type may have held a call or a request."""
    if isinstance(found, Problem):
        return found
    kind = str(found.value.get("type")) if isinstance(found.value, dict) else ""
    problem = not_understood(found, kind if kind in known else None, source.name, line)
    return replace(problem, lost=problem.lost or kind in vital)


def failed(id: str, text: str, details: object = "") -> Responded:
    """Agents log a failed request only as the text that they showed, which names its status."""
    # Most sessions never need the providers' code, which is slow to import.
    from retold.providers.failures import classify

    told = f"{details} {text}"
    named = re.search(_STATUS, told)
    status = 400 if re.search(_TOO_LONG, told) else int(named[0]) if named else None
    return Responded(id, error=text, error_kind=classify(status, details)[0])


def stop_cause(text: str, details: object = "") -> str | None:
    """The refusal, safety block or limit that an agent showed as an error."""
    found = re.search(_CAUSES, f"{details} {text}")
    return found.lastgroup if found else None


def unknown(record: Any, source: Source, line: int | None, among_calls: bool = False) -> Problem:
    """Such a record is lost if it is where the format keeps calls, or holds one."""
    problem = not_understood(Misfit(record, ""), None, source.name, line)
    return replace(problem, lost=among_calls or problem.lost)


def cut_short(session: Source, subagent: str) -> Problem:
    message = f"the log of subagent {subagent} ends in mid-run, though its call has its answer"
    return session.missing(message, subagent, lost=True)


def refused_link(session: Source, link: Path, placed: bool) -> Iterator[Event]:
    """Unless a call has `placed` the loss in its run, it may be any run's."""
    message = (
        f"{printable_path(link)} is a link that leads out of the session's folder; not followed"
    )
    yield session.missing(message, lost=not placed)
    if not placed:
        yield Gap("a link that leads out of the session's folder was not followed")


def descendants(path: Path, children: Callable[[Path], dict[str, Path]]) -> list[Path]:
    """The files of a session's subagents, and of theirs."""
    found = [path.absolute()]
    for parent in found:
        found += [child for child in children(parent).values() if child not in found]
    return found[1:]


def folder_in(variable: str, default: Path) -> Path:
    """The folder that an environment variable names, if it is set."""
    return Path(os.environ.get(variable) or default).expanduser()


def split_context(blocks: list[Block], context: re.Pattern[str]) -> tuple[list[Block], list[Block]]:
    """What the person typed, and the context: all that the pattern matches at a text's start.

    Readers yield the context second: before the prompt it would belong to the previous run.
    """
    typed: list[Block] = []
    added: list[Block] = []
    for block in blocks:
        if type(block) is not Text or not (found := context.match(block.text)):
            typed.append(block)
            continue
        added.append(replace(block, text=found[0]))
        if rest := block.text[found.end() :].lstrip():
            typed.append(replace(block, text=rest))
    return typed, added
