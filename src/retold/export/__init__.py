"""A session in another format. What is made for sharing always has its secrets masked."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from retold.errors import RetoldError
from retold.export import sharing
from retold.export.document import session_document
from retold.export.extract import extract
from retold.formats import log
from retold.formats.source import Source
from retold.model.events import Event
from retold.model.secrets import Masker
from retold.model.value import Value
from retold.reports import words
from retold.reports.markdown import markdown
from retold.session.fold import fold
from retold.session.masking import masked
from retold.session.session import Session


class Options(Value, frozen=True):
    runs: range | None = None
    """Counted from 1."""
    redact: tuple[str, ...] | None = None
    """Mask known secrets, and these patterns too. None leaves it to the format."""
    tool_output: bool = True


class Exported(NamedTuple):
    """An export's bytes, and notes on how it was made."""

    data: bytes
    notes: list[str]
    """What the user should be told: how many secrets were masked, what was repaired."""


class Target(NamedTuple):
    suffix: str
    write: Callable[[Session, list[str]], bytes] | None
    """It gets the notes so far, and may add to them. None for samples, which are no session."""
    shared: bool = False


def _json(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _log(session: Session, notes: list[str]) -> bytes:
    if session.format == "retold" and session.path:
        # Copied and not encoded again, so that keys from a later release survive.
        with Source(session.path).open() as file:
            return file.read()
    return b"".join(log.lines_of(session.events))


def _messages(provider: str, session: Session, notes: list[str]) -> bytes:
    from retold.providers.outgoing import outgoing

    messages, repairs = outgoing(session, provider)
    notes += map(str, repairs)
    return _json(messages)


def _html(session: Session, notes: list[str]) -> bytes:
    from retold.reports.html.session import session_page

    return session_page(session, notes).encode()


TARGETS = {
    "transcript": Target(".transcript.json", lambda s, _: _json(s.transcript().to_document())),
    "chat": Target(".chat.json", lambda s, _: _json([run.chat() for run in s.runs])),
    "session": Target(".session.json", lambda s, _: _json(session_document(s))),
    "atif": Target(".json", lambda s, _: _json(s.trajectory())),
    "retold": Target(".jsonl", _log),
    "anthropic": Target(".anthropic.json", partial(_messages, "anthropic")),
    "openai": Target(".openai.json", partial(_messages, "openai")),
    "sample": Target(".samples.jsonl", None, shared=True),
    "html": Target(".html", _html, shared=True),
    "markdown": Target(".md", lambda s, notes: markdown(s, notes).encode(), shared=True),
}


def export_session(
    session: Session,
    to: str,
    *,
    runs: range | None = None,
    redact: bool | Sequence[str] = False,
    tool_output: bool = True,
) -> Exported:
    """`redact` is True, or a list of patterns to mask beside the known secrets."""
    patterns = [redact] if isinstance(redact, str) else () if isinstance(redact, bool) else redact
    return exported(session, to, Options(runs, tuple(patterns) if redact else None, tool_output))


def exported(session: Session, to: str, options: Options) -> Exported:
    if to not in TARGETS:
        raise RetoldError(f"cannot export to {to!r}; choose one of {', '.join(TARGETS)}")
    target, events, notes = TARGETS[to], session.events, []
    if not events:
        raise RetoldError("a subagent is exported with its parent; export that session")
    masker = masker_for(options.redact or ())
    masks = target.shared or options.redact is not None
    if masks and (options.runs is not None or not options.tool_output or target.write is None):
        # What is left out may be all that tells a value to be a secret.
        masked(events, masker)
        masker.count = 0
    numbers = None if options.runs is None else _numbers(session, options.runs)
    if target.write is None:
        return _samples(session, numbers, options.tool_output, masker)
    if numbers:
        events = extract(session, numbers)
        if len(numbers) == 1 and session.run(numbers.start).rolled_back:
            notes.append(f"run {numbers.start} was rolled back; this shows what it did")
    if not options.tool_output:
        events = list(sharing.without_tool_output(events))
    if masks:
        events = masked(events, masker)
        notes.append(_masked_note(masker))
    if events is not session.events:
        session = _holding(events, session)
    return Exported(target.write(session, notes), notes)


def _numbers(session: Session, runs: range) -> range:
    """As many of them as there are. The first must be there."""
    if not runs or runs.step != 1:
        raise RetoldError(f"runs must be one or more in a row, such as range(2, 3), not {runs}")
    session.run(runs.start)
    after_last = session.first_run + len(session.runs)
    if runs.start < 0:
        return range(after_last + runs.start, after_last + min(runs.stop, 0))
    return range(runs.start, min(runs.stop, after_last))


def _holding(events: list[Event], source: Session) -> Session:
    """The session of these events, which no longer is its file's."""
    if events == source.events:
        return dataclasses.replace(source, path=None, format=None)
    return fold(events)


def _samples(
    session: Session, numbers: range | None, tool_output: bool, masker: Masker
) -> Exported:
    """A line for each run. They are cut from the whole session, for what came before each."""
    from retold.replaying.samples import samples_of

    events = session.events if tool_output else sharing.without_tool_output(session.events)
    every = range(session.first_run, session.first_run + len(session.runs))
    samples = masker.value(list(samples_of(events, numbers or every)))
    if not samples:
        raise RetoldError("a sample needs a run that a person prompted, and there is none")
    notes = [_masked_note(masker)]
    if numbers and samples[0].earlier:
        notes.append(f"`earlier` holds the conversation before run {numbers.start}")
    return Exported(b"".join(map(_json, samples)), notes)


def _masked_note(masker: Masker) -> str:
    return f"{words.plural(masker.count, 'secret')} masked"


def masker_for(patterns: Sequence[str]) -> Masker:
    try:
        return Masker(patterns)
    except re.error as error:
        raise RetoldError(f"bad pattern to redact, {error.pattern!r}: {error}") from None
