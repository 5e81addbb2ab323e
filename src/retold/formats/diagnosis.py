"""What is damaged in a log, and why a provider would reject its convo as it stands."""

from pathlib import Path

from retold.errors import Unreadable, is_log
from retold.formats import read
from retold.formats.source import printable_path
from retold.model.value import Value
from retold.providers.outgoing import outgoing

PROVIDERS = ("anthropic", "openai")


class Damage(Value, frozen=True):
    kind: str
    file: str
    line: int | None
    message: str
    lost: bool


class Rejection(Value, frozen=True):
    index: int
    """Of the message in the convo."""
    message: str
    providers: list[str]


class Diagnosis(Value, frozen=True, omit_defaults=False):
    path: str
    session: str | None = None
    format: str | None = None
    problems: list[Damage] = []
    unsendable: list[Rejection] = []
    left_out: list[Rejection] = []
    """What is sound, but cannot go to every provider, as another one's reasoning cannot."""
    error: str | None = None
    """Why the file cannot be read at all."""
    is_log: bool = True


def diagnose(path: Path) -> Diagnosis:
    name = printable_path(path)
    try:
        session = read(path)
    except Unreadable as error:
        return Diagnosis(name, error=str(error), is_log=is_log(path, error))
    repairs: dict[tuple[int, str, bool], list[str]] = {}
    for provider in PROVIDERS:
        for repair in dict.fromkeys(outgoing(session, provider)[1]):
            repairs.setdefault((repair.index, repair.what, repair.fault), []).append(provider)
    found = [(fault, Rejection(at, what, to)) for (at, what, fault), to in sorted(repairs.items())]
    return Diagnosis(
        name,
        session.meta.id,
        session.format,
        [Damage(p.kind, p.file or name, p.line, p.message, p.lost) for p in session.problems],
        [rejection for fault, rejection in found if fault],
        [rejection for fault, rejection in found if not fault],
    )
