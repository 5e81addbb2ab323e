"""Calling a subject, once or turn by turn, with all that it does recorded."""

import inspect
import math
import os
import traceback
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from retold.errors import RetoldError
from retold.evals.defining.eval import Context, Eval
from retold.evals.reading.record import CaseRecord, without_projection
from retold.evals.reading.results import Case
from retold.evals.running.spool import Spool
from retold.formats.interchange.transcript import events_of_transcript
from retold.model import atif
from retold.model import events as e
from retold.model.blocks import Text
from retold.model.sample import Dialogue, Sample
from retold.model.transcript import Transcript
from retold.recording.faults import InfraError, describe, ending, failure_behind
from retold.recording.journal import Journal, OpenLog, Sink, new_meta
from retold.recording.plain import plain, plain_text
from retold.recording.record import Recorder
from retold.recording.recorder import journal_of
from retold.session.session import Session

if TYPE_CHECKING:
    import asyncio

    from retold.providers.failures import Failure


_NOT_OWN = ("site-packages", str(Path(os.__file__).parent), str(Path(__file__).parents[2]))
_decode_transcript = msgspec.json.Decoder(Transcript).decode


class SubjectRun(NamedTuple):
    record: CaseRecord
    session: Session
    returned_json: bytes | None
    failure: "Failure | None"
    """The failed request or `InfraError` that it ended in, where that is known."""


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

    def outage(self) -> str | None:
        """The infrastructure error that this run's last request ended in, if it did."""
        attempt = self.last_request()
        return attempt.error if attempt and attempt.error_kind == "infra" else None

    def last_answer(self) -> str:
        """The text of this run's last message, if that is the model's."""
        history = self.session.runs[-1].history
        return history[-1].text if history and history[-1].origin == "model" else ""


def run_subject(eval: Eval, case: Case, sample: Sample, spool: Spool) -> SubjectRun:
    variant = case.variant
    journal = CaseJournal(spool.event, case.key)
    recorder = Recorder(journal)
    params, said = dict(variant.params), sample.conversation
    cx = Context(
        recorder, variant.model, params, case.trial, case.seed, said, spool.scratch, sample
    )
    returned, saved, failure = None, None, None
    with recorder.capturing():
        try:
            if eval.multi_turn or eval.user:
                returned = _converse(eval, sample, cx, journal)
            else:
                returned = _turn(eval, sample, cx, journal)
            if returned is not None:
                returned, saved = _saved(returned)
        except BaseException as raised:
            # Nobody but the subject can raise here, so an exit or an interrupt is its failure.
            returned, failure = None, failure_behind(raised)
            journal.say_prompt()
            journal.end_run(_failure(raised, journal.outage()))
    journal.end_case()
    session = journal.session
    return SubjectRun(
        CaseRecord(session.events, returned), session, saved, failure or journal.last_failure
    )


def _turn(eval: Eval, sample: Sample, cx: Context, journal: CaseJournal) -> Transcript | None:
    """What the subject returned, unless the log says it all."""
    journal.begin_turn(sample.prompt)
    cx.conversation += [{"role": "user", "content": text} for text in sample.turns]
    returned = awaited(eval.subject(sample, cx))
    if outage := journal.outage():
        # Whatever the subject made of it, the model never got to answer.
        journal.end_run(e.RunEnded("failed", outage, "infra"))
        return None
    if returned is not None and not isinstance(returned, str):
        return _as_transcript(returned)
    journal.say_prompt()
    if returned is None or returned == (said := journal.last_answer()):
        return None
    if said:
        return Transcript.response(returned)
    cx.recorder.text(returned)
    return None


def _converse(eval: Eval, sample: Sample, cx: Context, journal: CaseJournal) -> Transcript | None:
    """Each turn is a run of one session, so the trajectory has them all."""
    last, said = None, sample.conversation
    for turn in count():
        text = sample.turns[turn] if turn < len(sample.turns) else _ask(eval, sample, said, turn)
        if not text:
            break
        cx.conversation = [dict(message) for message in said]
        last = _turn(eval, replace(sample, input=text), cx, journal)
        if last is not None:
            journal.say_prompt()
            absorb(cx.recorder, _saved(last)[0], turn)
        answer = (last and last.final_response) or journal.last_answer()
        said += {"role": "user", "content": text}, {"role": "assistant", "content": answer}
        journal.end_run()
        if journal.session.runs[-1].error is not None:
            break
    return last and Transcript(last.final_response, output=last.output, metadata=last.metadata)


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


def awaited(value: Any) -> Any:
    if value is None or type(value) is str or not inspect.isawaitable(value):
        return value
    return _loop(os.getpid()).run_until_complete(value)


@cache
def _loop(process: int) -> "asyncio.AbstractEventLoop":
    """One for a worker's life, since an async client is bound to the loop that first used it."""
    import asyncio

    return asyncio.new_event_loop()


def _as_transcript(returned: Any) -> Transcript:
    if isinstance(returned, Transcript):
        return returned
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


def _saved(transcript: Transcript) -> tuple[Transcript, bytes]:
    """A transcript as it will be read back, and its JSON."""
    if not math.isfinite(transcript.usage.cost_usd):
        transcript = replace(transcript, usage=replace(transcript.usage, cost_usd=0.0))
    fields = without_projection(transcript)
    try:
        data = msgspec.json.encode(fields)
        return _decode_transcript(data), data
    except (TypeError, ValueError, RecursionError):
        repaired = Transcript.from_json(plain(fields))
        return repaired, msgspec.json.encode(without_projection(repaired))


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


def absorb(recorder: Recorder, transcript: Transcript, turn: int) -> None:
    """Where the turn was recorded too, the recording stands for its steps."""
    run, usage = recorder.session.runs[-1], transcript.usage
    if not any(not attempt.aside for attempt in run.attempts):
        with journal_of(recorder).lock:
            for event in _events(transcript, f"turn{turn + 1}."):
                if event.subagent:
                    journal_of(recorder).log.write(event, None, event.subagent)
                else:
                    recorder.add(event)
    if (usage.total_tokens or usage.cost_usd) and not run.spend().reported:
        recorder.usage(
            usage.input_tokens,
            usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cost_usd=usage.cost_usd or None,
        )
    for name, value in transcript.metrics.items():
        recorder.metric(name, value)
    for name, text in transcript.files.items():
        recorder.file(name, text)
    if transcript.error is not None:
        recorder.end_run(e.RunEnded("failed", transcript.error, transcript.error_kind))


def _events(transcript: Transcript, prefix: str) -> Iterator[e.Event]:
    """Of the steps after the last prompt: a trajectory may repeat the earlier turns."""
    if trajectory := transcript.trajectory:
        steps = trajectory.steps
        start = max((n for n, step in enumerate(steps, 1) if step.source == "user"), default=0)
        transcript = replace(transcript, trajectory=replace(trajectory, steps=steps[start:]))
    for event in events_of_transcript(transcript, "turn"):
        if event.subagent:
            yield replace(event, subagent=prefix + event.subagent)
        elif isinstance(event, e.Said | e.Responded | e.Returned):
            yield replace(event, id=prefix + event.id)
        elif isinstance(event, e.Configured | e.Tainted):
            yield event
