"""Record an LLM agent's run once; show it, score it, replay it.

Each name is imported when it is first used, so `import retold` costs almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retold.capture.clients import aside as aside
    from retold.capture.clients import async_http_client as async_http_client
    from retold.capture.clients import http_client as http_client
    from retold.chat.api import asgi as asgi
    from retold.chat.following import follow as follow
    from retold.errors import RetoldError as RetoldError
    from retold.errors import Unreadable as Unreadable
    from retold.evals.defining.command import Command as Command
    from retold.evals.defining.datasets import load_samples as load_samples
    from retold.evals.defining.eval import Context as Context
    from retold.evals.defining.eval import Eval as Eval
    from retold.evals.defining.eval import model_user as model_user
    from retold.evals.defining.testing import assert_scores as assert_scores
    from retold.evals.reading.compare import compare as compare
    from retold.evals.reading.saved import SavedEval as SavedEval
    from retold.evals.running.runner import run_eval as run_eval
    from retold.export import export_session as export_session
    from retold.formats.interchange.transcript import session_of as session_of
    from retold.index.queries import ls as ls
    from retold.index.queries import search as search
    from retold.index.queries import usage as usage
    from retold.model.config import ToolSpec as ToolSpec
    from retold.model.events import Gap as Gap
    from retold.model.events import Problem as Problem
    from retold.model.history import Call as Call
    from retold.model.history import Message as Message
    from retold.model.sample import Earlier as Earlier
    from retold.model.sample import RecordedCall as RecordedCall
    from retold.model.sample import Sample as Sample
    from retold.model.tools import Capabilities as Capabilities
    from retold.model.transcript import Transcript as Transcript
    from retold.providers.outgoing import messages_for as messages_for
    from retold.recording.faults import InfraError as InfraError
    from retold.recording.record import Recorder as Recorder
    from retold.recording.record import record as record
    from retold.replaying.playback import playback as playback
    from retold.replaying.player import StaleRecording as StaleRecording
    from retold.replaying.replay import replay as replay
    from retold.scoring.score import Score as Score
    from retold.scoring.score import Scorer as Scorer
    from retold.scoring.score import grade as grade
    from retold.session.chat import Chat as Chat
    from retold.session.session import Run as Run
    from retold.session.session import Session as Session
    from retold.session.spend import Spend as Spend
    from retold.stores import Busy as Busy
    from retold.stores import Store as Store
    from retold.stores.opening import open_store as open_store
    from retold.stores.opening import read as read

_HOMES = {
    "Command": "retold.evals.defining.command",
    "Context": "retold.evals.defining.eval",
    "SavedEval": "retold.evals.reading.saved",
    "compare": "retold.evals.reading.compare",
    "model_user": "retold.evals.defining.eval",
    "assert_scores": "retold.evals.defining.testing",
    "messages_for": "retold.providers.outgoing",
    "record": "retold.recording.record",
    "Recorder": "retold.recording.record",
    "aside": "retold.capture.clients",
    "http_client": "retold.capture.clients",
    "async_http_client": "retold.capture.clients",
    "Busy": "retold.stores",
    "Store": "retold.stores",
    "open_store": "retold.stores.opening",
    "playback": "retold.replaying.playback",
    "replay": "retold.replaying.replay",
    "StaleRecording": "retold.replaying.player",
    "InfraError": "retold.recording.faults",
    "ToolSpec": "retold.model.config",
    "Capabilities": "retold.model.tools",
    "Eval": "retold.evals.defining.eval",
    "run_eval": "retold.evals.running.runner",
    "load_samples": "retold.evals.defining.datasets",
    "ls": "retold.index.queries",
    "search": "retold.index.queries",
    "usage": "retold.index.queries",
    "asgi": "retold.chat.api",
    "follow": "retold.chat.following",
    "Chat": "retold.session.chat",
    "RetoldError": "retold.errors",
    "Run": "retold.session.session",
    "Earlier": "retold.model.sample",
    "RecordedCall": "retold.model.sample",
    "Sample": "retold.model.sample",
    "Score": "retold.scoring.score",
    "Session": "retold.session.session",
    "Transcript": "retold.model.transcript",
    "Unreadable": "retold.errors",
    "export_session": "retold.export",
    "grade": "retold.scoring.score",
    "session_of": "retold.formats.interchange.transcript",
    "read": "retold.stores.opening",
    "Message": "retold.model.history",
    "Call": "retold.model.history",
    "Spend": "retold.session.spend",
    "Problem": "retold.model.events",
    "Gap": "retold.model.events",
    "Scorer": "retold.scoring.score",
}
__all__ = [*_HOMES, "scorers"]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("events", "scorers", "types"):
            return import_module(f"retold.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'retold' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__
