"""A session in another format. What is made for sharing always has its secrets masked."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from retold.errors import RetoldError
from retold.export import sharing
from retold.export.document import session_document
from retold.formats import log
from retold.formats.source import Source
from retold.model.secrets import Masker
from retold.model.value import Value
from retold.render import words
from retold.render.markdown import markdown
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
    from retold.render.html import session_page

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
    if options.runs is not None:
        session.run(options.runs.start)
    if target.write is None:
        return _samples(session, options)
    if options.runs is not None:
        events = list(sharing.in_runs(session, options.runs))
    if not options.tool_output:
        events = list(sharing.without_tool_output(events))
    if target.shared or options.redact is not None:
        masker = masker_for(options.redact or ())
        events = list(masked(events, masker))
        notes.append(_masked_note(masker))
    return Exported(
        target.write(session if events is session.events else fold(events), notes), notes
    )


def _samples(session: Session, options: Options) -> Exported:
    """A line for each run. They are cut from the whole session, for what came before each."""
    from retold.replaying.samples import samples_of

    events = session.events if options.tool_output else sharing.without_tool_output(session.events)
    samples = list(samples_of(events, options.runs or range(1, len(session.runs) + 1)))
    if not samples:
        raise RetoldError("a sample needs a run that a person prompted, and there is none")
    masker = masker_for(options.redact or ())
    data = b"".join(_json(masker.value(sample)) for sample in samples)
    return Exported(data, [_masked_note(masker)])


def _masked_note(masker: Masker) -> str:
    return f"{words.plural(masker.count, 'secret')} masked"


def masker_for(patterns: Sequence[str]) -> Masker:
    try:
        return Masker(patterns)
    except re.error as error:
        raise RetoldError(f"bad pattern to redact, {error.pattern!r}: {error}") from None
