"""What a user defines: an eval, what its subject is given, and a model that plays its user."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retold import scorers as built_in
from retold.errors import RetoldError
from retold.model.blocks import Text
from retold.model.events import Said
from retold.model.sample import Dialogue, Sample
from retold.model.value import Json, json_text
from retold.scoring.score import Scorer, name_of

if TYPE_CHECKING:
    import httpx2

    from retold.recording.record import Recorder


@dataclass(slots=True)
class Context:
    """The subject's second argument."""

    recorder: "Recorder"
    model: str | None
    params: Json
    """This case's choice on each axis."""
    trial: int
    """Counted from 0."""
    seed: int | None
    conversation: Dialogue
    """All that has been said, ending with the message to answer."""
    _scratch: Callable[[], Path]
    _sample: Sample
    state: dict[str, Any] = field(default_factory=dict)
    """The subject's own, kept from one turn of a case to the next."""
    _used: set[int] = field(default_factory=set)

    @property
    def scratch(self) -> Path:
        """This case's own folder for temporary files. It is removed even if the case is killed."""
        return self._scratch()

    def messages(self, provider: str) -> list[Any]:
        """The conversation as `retold.messages_for` writes one, with the earlier tool calls."""
        from retold.providers.outgoing import messages_for
        from retold.session.fold import fold

        since = self.conversation[len(self._sample.conversation) :]
        turns: list[Any] = [(message.blocks, message.role) for message in self._sample.earlier]
        turns += [([Text(message["content"])], message["role"]) for message in since]
        return messages_for(fold(Said(str(n), *turn) for n, turn in enumerate(turns)), provider)

    def tool(self, name: str, arguments: object = None, id: str | None = None) -> str:
        """Record a call, and answer it from the sample's recorded calls. No tool runs."""
        from retold.recording.recorder import journal_of
        from retold.replaying.samples import recorded_result

        id = self.recorder.call(name, arguments, id)
        block = journal_of(self.recorder).folding.calls[id][0].block
        recorded = recorded_result(self._sample.recorded_calls, self._used, block)
        self.recorder.result(id, recorded.result, status=recorded.status)
        return recorded.result


Subject = Callable[[Sample, Context], Any]
User = Callable[[Sample, Dialogue], Any]
"""A simulated user. It returns the next message, or nothing to end the conversation."""


@dataclass(frozen=True, eq=False, repr=False)
class Eval:
    """A subject, the samples to try it on, and the scorers that grade each case."""

    name: str
    subject: Subject
    samples: Iterable[Sample | Json]
    scorers: Sequence[Scorer] = ()
    trials: int = 1
    models: Sequence[str] = ()
    axes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Every combination of these values is run, and is the subject's `cx.params`."""
    seed: int | None = None
    """`cx.seed` is this plus the number of the trial."""
    timeout: float = 600
    """Seconds for the subject in each case. The scorers then get as long again."""
    multi_turn: bool = False
    """Call the subject once for each entry of a sample's input. A `user` implies it."""
    user: User | None = None
    max_turns: int = 12
    """After this many, the `user` is not asked again."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[^/@\n]+", self.name):
            raise RetoldError(f"an eval's name is text without / or @, and not {self.name!r}")
        if fault := self._fault():
            raise RetoldError(f"eval {self.name}: {fault}")
        if not isinstance(self.samples, Sequence):
            object.__setattr__(self, "samples", list(self.samples))

    def __repr__(self) -> str:
        return f"<Eval {self.name}>"

    def _fault(self) -> str | None:
        if not callable(self.subject):
            return "the subject must be a function of (sample, cx), or a Command"
        if isinstance(self.samples, str | Path | Sample | dict):
            return "samples must be a list; for a file, write samples=load_samples(path)"
        if not isinstance(self.scorers, Sequence) or not all(map(callable, self.scorers)):
            return "scorers must be a list of functions of (sample, transcript)"
        for scorer in self.scorers:
            if scorer is getattr(built_in, name := name_of(scorer), None):
                return f"{name} builds a scorer: write {name}(...)"
        if type(self.trials) is not int or self.trials < 1:
            return f"trials must be a whole number from 1, not {self.trials!r}"
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            return f"timeout must be a number of seconds above 0, not {self.timeout!r}"
        for name, values in {"models": self.models or ["any"], **self.axes}.items():
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                return f"{name} must be a list of values, not {values!r}"
            if not all(isinstance(value, str | int | float | None) for value in values):
                return f"the values of {name} must be text or numbers; look objects up by name"
            if len(set(map(str, values))) < len(values):
                return f"{name} has a value twice: {values!r}"
        return None


_DONE = "[DONE]"
_INSTRUCTIONS = f"""You play a person who is talking to an assistant. This is your part:

{{part}}

You are shown the conversation so far as JSON, in which you are the user. Write only your next \
message. When you have what you came for, or see that you will not get it, write only {_DONE}"""


def model_user(part: str, model: str) -> User:
    """For an eval's `user`. In `part`, `{name}` stands for that entry of a sample's metadata."""
    from retold.client import ask, resolve

    resolve(model)

    def user(sample: Sample, conversation: Dialogue) -> str | None:
        own = re.sub(r"\{([^{}]+)\}", lambda m: str(sample.metadata.get(m[1], m[0])), part)
        system = _INSTRUCTIONS.format(part=own)
        reply = ask(model, json_text(conversation), system=system, http=_client()).text
        return None if _DONE in reply else reply

    return user


@cache
def _client() -> "httpx2.Client":
    """It captures, so the user's requests count towards the case's cost."""
    from retold.capture.clients import http_client

    return http_client()
