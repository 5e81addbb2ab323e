"""A run as a sample for an eval, and its recorded tools as a subject sees them."""

from collections.abc import Iterable, Iterator, Sequence

from retold.errors import RetoldError
from retold.model import transcript as parts
from retold.model.blocks import Block, Media, Opaque, Reasoning, Text, ToolCall
from retold.model.events import Event
from retold.model.history import Message
from retold.model.sample import Earlier, RecordedCall, Sample
from retold.replaying.cursor import arguments_of, same_arguments
from retold.session.fold import Fold
from retold.session.session import Run


def samples_of(events: Iterable[Event], numbers: range) -> Iterator[Sample]:
    """For those of these runs, counted from 1, that a person prompted."""
    folding = Fold()
    session = folding.session
    convo = session.convo.messages
    earlier: dict[int, list[Message]] = {}
    for event in events:
        folding.feed(event)
        run, number = folding.run_of(), folding.run_count + session.first_run - 1
        if run and run.prompt and number in numbers and number not in earlier:
            earlier[number] = [message for message in convo if message.id != run.prompt.id]
    for number, messages in earlier.items():
        yield _sample(folding.session.run(number), number, messages)


def recorded_result(calls: Sequence[RecordedCall], used: set[int], made: ToolCall) -> RecordedCall:
    """The next with these arguments, or the last of them again, or else the tool's next."""
    name, arguments = made.name, arguments_of(made)
    own = [number for number, call in enumerate(calls) if call.name == name]
    same = [number for number in own if same_arguments(calls[number].arguments, arguments)]
    found = [n for n in same if n not in used] or same[-1:] or [n for n in own if n not in used]
    if not found:
        which = "another" if own else "a"
        raise RetoldError(f"the sample has no result for {which} call to {name}")
    used.add(found[0])
    return calls[found[0]]


def _sample(run: Run, number: int, earlier: list[Message]) -> Sample:
    assert run.prompt
    answers = [message for message in run.history if message.origin == "model"]
    calls = [
        RecordedCall(
            call.block.name,
            arguments_of(call.block),
            "\n".join(result.text for result in call.results),
            call.results[-1].status,
        )
        for call in run.calls()
        if call.results and not call.block.server
    ]
    facts = {
        "session": run.meta.id,
        "run": number,
        "recorded_answer": answers[-1].text if answers else None,
        "recorded_error": run.error,
    }
    return Sample(
        # The end of a UUID, since those that are made at the same time may begin alike.
        f"{run.meta.id[-12:]}-{number}",
        run.prompt.text,
        attachments=[
            _part(b) for b in run.prompt.content if type(b) is Media and (b.uri or b.data)
        ],
        metadata={name: value for name, value in facts.items() if value},
        earlier=[Earlier(m.role, content) for m in earlier if (content := _content(m))],
        recorded_calls=calls,
    )


def _content(message: Message) -> str | list[Block]:
    """Plain text where that says it all. What only the first model could read is left out."""
    blocks = [block for block in message.content if type(block) not in (Reasoning, Opaque)]
    return message.text if all(type(block) is Text for block in blocks) else blocks


def _part(media: Media) -> parts.OutputPart:
    source = parts.PartSource(data=media.data) if media.data else parts.PartSource(media.uri)
    if media.media_type.startswith("image/"):
        return parts.ImagePart(media.media_type, source)
    if media.media_type.startswith("audio/"):
        return parts.AudioPart(media.media_type, source)
    return parts.FilePart(media.media_type, source, media.name or "")
