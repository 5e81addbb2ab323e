"""The catalog's answers. Encoded as JSON, each is what its command prints with `--json`."""

from datetime import datetime
from typing import TYPE_CHECKING

from msgspec.structs import astuple

from retold.index.entries import Entry, Skipped
from retold.index.tallies import Figures
from retold.model.events import Standing
from retold.model.value import Value

if TYPE_CHECKING:
    from retold.index.text import Hit


class Listed(Figures, frozen=True):
    """A session, with what it and its subagents spent."""

    id: str
    agent: str
    title: str
    project: str | None
    path: str
    started_at: datetime
    last_active_at: datetime
    runs: int
    subagents: int
    problems: int
    models: list[str]
    parent: str | None


class Listing(Value, frozen=True):
    sessions: list[Listed]
    skipped: list[Skipped]


class Match(Value, frozen=True):
    """A prompt, answer, thought, call or result that holds the text, shown where it first does."""

    session: str
    title: str
    agent: str
    project: str | None
    path: str
    run: int | None
    """Counted from 1. In a subagent, the run that started it."""
    subagent: str | None
    message: str
    kind: str
    tool: str | None
    standing: Standing
    time: datetime | None
    before: str
    match: str
    after: str
    occurrences: int

    @classmethod
    def of(cls, entry: Entry, hit: "Hit") -> "Match":
        session = (entry.id, entry.title, entry.agent, entry.project, entry.path)
        return cls(*session, *astuple(hit.passage)[1:], *astuple(hit)[1:])


class Found(Value, frozen=True):
    matches: list[Match]
    skipped: list[Skipped]


class Row(Figures, frozen=True):
    key: str
    title: str | None
    """The session's, where rows are sessions."""


class Counted(Value, frozen=True):
    """What went into a total, and what did not."""

    sessions: int
    files: int
    copies: int
    """Requests that another file holds too."""
    inherited: int
    """Requests in the history that forks and subagents took over from a parent."""
    without_usage: int
    unfinished: int
    """Requests whose final counts were never written."""
    incomplete_sessions: int


class Report(Value, frozen=True):
    by: str
    total: Row
    rows: list[Row]
    counted: Counted
    skipped: list[Skipped]
