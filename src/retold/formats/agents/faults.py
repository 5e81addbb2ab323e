"""What goes wrong in agents' logs: failed requests, unknown records and absent files."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from retold.formats.source import Misfit, Source, not_understood, printable_path
from retold.model.events import Event, Gap, Problem, Responded

ABSENT = "it is not in the session's folder"
_STATUS = re.compile(r"\b[45]\d\d\b")
_TOO_LONG = re.compile(r"context.window|bad_request|Prompt is too long")
_CAUSES = re.compile(
    r"(?P<refusal>violate our Usage Policy)"
    r"|(?P<safety>cyber_policy|flagged as potentially violating)"
    r"|(?P<max_tokens>max_output_tokens|output token maximum)"
    r"|(?P<context_window>context.window|Prompt is too long)"
)


def failed(id: str, text: str, details: object = "") -> Responded:
    """Agents log a failed request only as the text that they showed, which names its status."""
    # Most sessions never need the providers' code, which is slow to import.
    from retold.providers.failures import classify

    told = f"{details} {text}"
    status = 400 if _TOO_LONG.search(told) else int(m[0]) if (m := _STATUS.search(told)) else None
    return Responded(id, error=text, error_kind=classify(status, details)[0])


def stop_cause(text: str, details: object = "") -> str | None:
    """The refusal, safety block or limit that an agent showed as an error."""
    found = _CAUSES.search(f"{details} {text}")
    return found.lastgroup if found else None


def unknown(record: Any, file: str, line: int | None, among_calls: bool = False) -> Problem:
    """Such a record is lost if it is where the format keeps calls, or holds one."""
    problem = not_understood(Misfit(record, ""), None, file, 0)
    return replace(problem, line=line, lost=among_calls or problem.lost)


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
