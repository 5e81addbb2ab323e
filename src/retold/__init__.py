"""Record an LLM agent's run once; show it, score it, replay it.

Each name is imported when it is first used, so `import retold` costs almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retold import scorers as scorers
    from retold.catalog.queries import ls as ls
    from retold.catalog.queries import search as search
    from retold.catalog.queries import usage as usage
    from retold.errors import RetoldError as RetoldError
    from retold.errors import Unreadable as Unreadable
    from retold.evals.command import Command as Command
    from retold.evals.compare import compare as compare
    from retold.evals.datasets import load_samples as load_samples
    from retold.evals.eval import Context as Context
    from retold.evals.eval import Eval as Eval
    from retold.evals.runner import run_eval as run_eval
    from retold.evals.saved import SavedEval as SavedEval
    from retold.evals.simulated import model_user as model_user
    from retold.evals.testing import assert_scores as assert_scores
    from retold.export import export_session as export_session
    from retold.formats import read as read
    from retold.model.config import ToolSpec as ToolSpec
    from retold.model.sample import Earlier as Earlier
    from retold.model.sample import RecordedCall as RecordedCall
    from retold.model.sample import Sample as Sample
    from retold.model.tools import Capabilities as Capabilities
    from retold.model.transcript import Transcript as Transcript
    from retold.providers.outgoing import messages_for as messages_for
    from retold.recording.capture import aside as aside
    from retold.recording.capture import async_http_client as async_http_client
    from retold.recording.capture import http_client as http_client
    from retold.recording.faults import InfraError as InfraError
    from retold.recording.recorder import Recorder as Recorder
    from retold.recording.recorder import record as record
    from retold.recording.writer import Busy as Busy
    from retold.replaying.playback import playback as playback
    from retold.replaying.player import StaleRecording as StaleRecording
    from retold.replaying.replay import replay as replay
    from retold.scoring.score import Score as Score
    from retold.scoring.score import grade as grade
    from retold.server.chat import asgi as asgi
    from retold.server.following import follow as follow
    from retold.session.chat import Chat as Chat
    from retold.session.session import Run as Run
    from retold.session.session import Session as Session

_HOMES = {
    "Command": "retold.evals.command",
    "Context": "retold.evals.eval",
    "SavedEval": "retold.evals.saved",
    "compare": "retold.evals.compare",
    "model_user": "retold.evals.simulated",
    "assert_scores": "retold.evals.testing",
    "messages_for": "retold.providers.outgoing",
    "record": "retold.recording.recorder",
    "Recorder": "retold.recording.recorder",
    "aside": "retold.recording.capture",
    "http_client": "retold.recording.capture",
    "async_http_client": "retold.recording.capture",
    "Busy": "retold.recording.writer",
    "playback": "retold.replaying.playback",
    "replay": "retold.replaying.replay",
    "StaleRecording": "retold.replaying.player",
    "InfraError": "retold.recording.faults",
    "ToolSpec": "retold.model.config",
    "Capabilities": "retold.model.tools",
    "Eval": "retold.evals.eval",
    "run_eval": "retold.evals.runner",
    "load_samples": "retold.evals.datasets",
    "ls": "retold.catalog.queries",
    "search": "retold.catalog.queries",
    "usage": "retold.catalog.queries",
    "asgi": "retold.server.chat",
    "follow": "retold.server.following",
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
