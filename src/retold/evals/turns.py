"""A transcript that a subject returned for one turn, made part of the whole conversation's log."""

from collections.abc import Iterator

from msgspec.structs import replace

from retold.formats.transcript import events_of_transcript
from retold.model import events as e
from retold.model.transcript import Transcript
from retold.recording.recorder import Recorder


def absorb(recorder: Recorder, transcript: Transcript, turn: int) -> None:
    """Where the turn was recorded too, the recording stands for its steps."""
    run, usage = recorder.session.runs[-1], transcript.usage
    if not any(not attempt.aside for attempt in run.attempts):
        with recorder.lock:
            for event in _events(transcript, f"turn{turn + 1}."):
                if event.subagent:
                    recorder.journal.write(event, None, event.subagent)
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
