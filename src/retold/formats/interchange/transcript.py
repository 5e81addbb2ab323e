"""A saved Transcript. It is scored as it stands; to be shown, it is read through its trajectory."""

from collections.abc import Iterator
from typing import Any

from retold.errors import Unreadable
from retold.formats.interchange.atif import events_of
from retold.formats.protocol import Format
from retold.formats.source import Source
from retold.model import atif
from retold.model import events as e
from retold.model.transcript import Transcript


def claims(document: Any) -> bool:
    return isinstance(document, dict) and (
        isinstance(document.get("trajectory"), dict)
        or ("final_response" in document and document.keys() <= set(Transcript.__struct_fields__))
    )


def transcript(source: Source) -> Transcript:
    try:
        return Transcript.from_json(source.document)
    except Unreadable as error:
        raise Unreadable(f"{source.name}: {error}") from None


def events(source: Source) -> Iterator[e.Event]:
    return events_of_transcript(transcript(source), source.stem)


def events_of_transcript(saved: Transcript, name: str) -> Iterator[e.Event]:
    yield from events_of(saved.trajectory or _outline(saved), name)
    if saved.pending:
        return
    status: e.Outcome = "completed"
    if saved.error is not None:
        noted = saved.noted("status")
        status = noted if noted in ("stopped", "interrupted") else "failed"
    cause = saved.noted("stop_cause") if saved.reason else None
    yield e.RunEnded(status, saved.error, saved.error_kind, cause, saved.metrics, saved.files)


def _outline(saved: Transcript) -> atif.Trajectory:
    """All that the flat fields tell: which tools were called, the answer and the totals."""
    calls = [atif.ToolCall(f"call-{n}", name, {}) for n, name in enumerate(saved.tool_calls, 1)]
    steps = [atif.Step(0, "agent", "", tool_calls=calls)] if calls else []
    usage = saved.usage
    return atif.Trajectory(
        schema_version=atif.VERSION,
        agent=atif.Agent("unknown", "unknown"),
        steps=[*steps, atif.Step(0, "agent", saved.final_response)],
        final_metrics=atif.FinalMetrics(
            usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cost_usd
        ),
    )


FORMAT = Format("transcript", events, claims_document=claims)
