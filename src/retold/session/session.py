"""A session and its runs as users get them: the facts, with each view one call away.

A view is imported when it is asked for, since most commands need only one.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from retold.errors import RetoldError
from retold.session.facts import RunFacts, SessionFacts, StretchFacts

if TYPE_CHECKING:
    from retold.model.atif import Trajectory
    from retold.model.transcript import Transcript
    from retold.session.chat import Chat
    from retold.session.spend import Spend


class Stretch(StretchFacts):
    """A stretch of history with what it cost: a whole session, or one run of it."""

    __slots__ = ()
    subagents: list["Session"]

    def tree(self) -> Iterator["Stretch"]:
        """Itself, and then its subagents at every depth."""
        yield self
        for subagent in self.subagents:
            yield from subagent.tree()

    def spend(self) -> "Spend":
        """What it and its subagents spent."""
        from retold.session.spend import spend

        return spend(self)

    def trajectory(self) -> "Trajectory":
        from retold.session.trajectory import trajectory

        return trajectory(self)

    def transcript(self) -> "Transcript":
        from retold.session.trajectory import transcript

        return transcript(self)


class Run(Stretch, RunFacts):
    """A person's prompt and all that the agent did about it."""

    __slots__ = ()

    def chat(self) -> "Chat":
        from retold.session.chat import chat

        return chat(self)


class Session(Stretch, SessionFacts):
    """One conversation, read once. A subagent is a session with a parent."""

    __slots__ = ()
    runs: list[Run]

    def run(self, number: int) -> Run:
        """A run as people count them: from 1, or back from -1."""
        index = number - self.first_run if number >= 0 else len(self.runs) + number
        if not 0 <= index < len(self.runs):
            has = f"the session has {len(self.runs)}, counted from {self.first_run}"
            raise RetoldError(f"there is no run {number}: {has}")
        return self.runs[index]
