"""Calling a subject, once or turn by turn, with all that it does recorded."""

import math
import os
import traceback
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict, replace

from retold.errors import RetoldError
from retold.evals.defining.eval import Context, Eval
from retold.evals.reading.results import Case
from retold.evals.running.spool import Spool
from retold.formats.interchange.transcript import absorb
from retold.model import atif
from retold.model import events as e
from retold.model.blocks import Text
from retold.model.sample import Dialogue, Sample
from retold.model.transcript import Transcript
from retold.recording.faults import InfraError, describe, ending, failure_behind
from retold.recording.journal import Journal, OpenLog, Sink, new_meta
from retold.recording.plain import plain, plain_text
from retold.recording.record import Recorder
from retold.scoring.score import awaited
from retold.session.session import Session

if TYPE_CHECKING:
    from retold.providers.failures import Failure


_NOT_OWN = ("site-packages", str(Path(os.__file__).parent), str(Path(__file__).parents[2]))
_decode_transcript = msgspec.json.Decoder(Transcript).decode


class CaseJournal(Journal):
    """Records the sample's prompt only if the subject does not send or record one first."""

    def __init__(self, sink: Sink, title: str) -> None:
        super().__init__(OpenLog(sink), new_meta(title))
        self._unsaid: str | None = None

    def close(self, error: BaseException | e.RunEnded | None = None) -> None:
        """The subject may write `with cx.recorder:`, but the case alone ends the recording."""

    def end_case(self) -> None:
        super().close()

    def begin_turn(self, prompt: str) -> None:
        self.start_run()
        self._unsaid = prompt

    def say_prompt(self) -> None:
        prompt, self._unsaid = self._unsaid, None
        if prompt is not None and self.open_run and not self.open_run.prompt:
            self.add(e.Said(self.own_id(), [Text(plain_text(prompt))]))

    def add(self, event: e.Event) -> None:
        if self._unsaid is not None and type(event) is e.Responded and not event.aside:
            self.say_prompt()
        super().add(event)

    def take(self, returned: Transcript, one_turn: bool) -> None:
        """Record what the subject returned, and end its run."""

        def add(event: e.Event) -> None:
            if event.subagent:
                self.log.write(event, None, event.subagent)
            else:
                self.add(event)

        with self.lock:
            if one_turn:
                self.say_prompt()
            prompt, self._unsaid = self._unsaid and plain_text(self._unsaid), None
            end = absorb(returned, self.session, add, prompt, datetime.now(UTC), one_turn)
            self.metrics |= end.metrics
            self.files |= end.files
            self.end_run(end if end.status else None, end.stop_cause)

    def outage(self) -> str | None:
        """The infrastructure error that this run's last request ended in, if it did."""
        attempt = self.last_request()
        return attempt.error if attempt and attempt.error_kind == "infra" else None

    def last_answer(self) -> str:
        """The text of this run's last message, if that is the model's."""
        history = self.session.runs[-1].history
        return history[-1].text if history and history[-1].origin == "model" else ""


def run_subject(
    eval: Eval, case: Case, sample: Sample, spool: Spool
) -> tuple[Session, "Failure | None"]:
    """The case, and the failed request or `InfraError` that it ended in, where that is known."""
    variant = case.variant
    journal = CaseJournal(spool.event, case.key)
    recorder = Recorder(journal)
    params, said = dict(variant.params), sample.conversation
    cx = Context(
        recorder, variant.model, params, case.trial, case.seed, said, spool.scratch, sample
    )
    failure = None
    with recorder.capturing():
        try:
            if eval.multi_turn or eval.user:
                _converse(eval, sample, cx, journal)
            else:
                _turn(eval, sample, cx, journal)
        except BaseException as raised:
            # Nobody but the subject can raise here, so an exit or an interrupt is its failure.
            failure = failure_behind(raised)
            journal.say_prompt()
            journal.end_run(_failure(raised, journal.outage()))
    journal.end_case()
    return journal.session, failure or journal.last_failure


def _turn(eval: Eval, sample: Sample, cx: Context, journal: CaseJournal) -> None:
    journal.begin_turn(sample.prompt)
    cx.conversation += [{"role": "user", "content": text} for text in sample.turns]
    returned = awaited(eval.subject(sample, cx))
    if outage := journal.outage():
        # Whatever the subject made of it, the model never got to answer.
        journal.end_run(e.RunEnded("failed", outage, "infra"))
    elif returned is None or (isinstance(returned, str) and returned == journal.last_answer()):
        journal.say_prompt()
    elif isinstance(returned, str) and not journal.last_answer():
        cx.recorder.text(returned)
    else:
        journal.take(_plain(_as_transcript(returned)), bool(eval.multi_turn or eval.user))


def _converse(eval: Eval, sample: Sample, cx: Context, journal: CaseJournal) -> None:
    """Each turn is a run of one session, so the trajectory has them all."""
    said = sample.conversation
    for turn in count():
        text = sample.turns[turn] if turn < len(sample.turns) else _ask(eval, sample, said, turn)
        if not text:
            break
        cx.conversation = [dict(message) for message in said]
        _turn(eval, replace(sample, input=text), cx, journal)
        answer = journal.last_answer()
        said += {"role": "user", "content": text}, {"role": "assistant", "content": answer}
        journal.end_run()
        if journal.session.runs[-1].error is not None:
            break


def _ask(eval: Eval, sample: Sample, said: Dialogue, turn: int) -> str | None:
    if eval.user is None or turn >= eval.max_turns:
        return None
    from retold.capture.clients import aside

    try:
        with aside():
            reply = awaited(eval.user(sample, [dict(message) for message in said]))
    except Exception as error:
        raise InfraError(f"the simulated user failed: {describe(error)}") from error
    return str(reply).strip() if reply else None


def _as_transcript(returned: Any) -> Transcript:
    if isinstance(returned, Transcript):
        return returned
    if isinstance(returned, str):
        return Transcript.response(returned)
    if isinstance(returned, atif.Trajectory) or (
        isinstance(returned, dict) and "steps" in returned
    ):
        return Transcript.from_trajectory(returned)
    if isinstance(returned, dict) and returned.keys() & {"final_response", "trajectory"}:
        return Transcript.from_json(returned)
    raise RetoldError(
        f"the subject returned {type(returned).__name__}; it must return text, a Transcript, "
        "a trajectory or None"
    )


def _plain(transcript: Transcript) -> Transcript:
    """With only what a log can hold."""
    if not math.isfinite(transcript.usage.cost_usd):
        transcript = replace(transcript, usage=replace(transcript.usage, cost_usd=0.0))
    try:
        return _decode_transcript(msgspec.json.encode(transcript))
    except (TypeError, ValueError, RecursionError):
        return Transcript.from_json(plain(asdict(transcript)))


def _failure(error: BaseException, outage: str | None) -> e.RunEnded:
    """With the line of the subject's own that raised it."""
    end = ending(error) if isinstance(error, Exception) else e.RunEnded("failed", describe(error))
    if outage and end.error_kind == "subject":
        return replace(end, error=outage, error_kind="infra")
    if type(error) is RetoldError:
        return replace(end, error=str(error))
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if not any(part in frame[0] for part in _NOT_OWN)]
    if not own or end.error_kind == "infra":
        return end
    return replace(end, error=f"{end.error} ({Path(own[-1][0]).name}:{own[-1][1]})")
