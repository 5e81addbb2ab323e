"""Record an LLM agent's run once; show it, score it, replay it.

Each name is imported when it is first used, so `import retold` costs almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retold import scorers as scorers
    from retold.errors import RetoldError as RetoldError
    from retold.errors import Unreadable as Unreadable
    from retold.export import export_session as export_session
    from retold.formats import read as read
    from retold.model.sample import Sample as Sample
    from retold.model.transcript import Transcript as Transcript
    from retold.scoring.score import Score as Score
    from retold.scoring.score import grade as grade
    from retold.session.chat import Chat as Chat
    from retold.session.session import Run as Run
    from retold.session.session import Session as Session

_HOMES = {
    "Chat": "retold.session.chat",
    "RetoldError": "retold.errors",
    "Run": "retold.session.session",
    "Sample": "retold.model.sample",
    "Score": "retold.scoring.score",
    "Session": "retold.session.session",
    "Transcript": "retold.model.transcript",
    "Unreadable": "retold.errors",
    "export_session": "retold.export",
    "grade": "retold.scoring.score",
    "read": "retold.formats",
}
__all__ = [*_HOMES, "scorers"]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "scorers":
            return import_module("retold.scorers")
        if name not in _HOMES:
            raise AttributeError(f"module 'retold' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__
