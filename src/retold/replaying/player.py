"""Answering requests from a recording. Each recorded answer is given once, to its own request."""

import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from retold.capture.tape import Answer, Ask, Tape, canonical, in_common, refusal
from retold.errors import RetoldError
from retold.model.events import Event, Exchanged
from retold.model.secrets import MASK, Masker
from retold.model.value import json_text
from retold.replaying.masking import filled

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


class StaleRecording(RetoldError):
    """The program does not ask what it asked when it was recorded."""


class _Take(NamedTuple):
    tape: Tape
    exchange: Exchanged


def patterns_of(ignore: Patterns) -> list[re.Pattern[str]]:
    given = [ignore] if isinstance(ignore, str | re.Pattern) else ignore
    try:
        return [re.compile(pattern) for pattern in given]
    except re.error as error:
        raise RetoldError(f"bad pattern to ignore, {error.pattern!r}: {error}") from None


class Player:
    """An answerer for any thread. `name` says in its errors which recording it plays."""

    def __init__(
        self,
        name: str,
        logs: Iterable[Iterable[Event]],
        ignore: Sequence[re.Pattern[str]] = (),
        on_error: Callable[[RetoldError], object] | None = None,
    ) -> None:
        self.name = name
        self.asked = 0
        self.errors: list[RetoldError] = []
        """Why requests were refused. An SDK or its caller may swallow the refusals."""
        self._ignore, self._on_error = ignore, on_error
        self._lock = threading.Lock()
        self._takes = [_Take(tape, each) for tape in map(Tape, logs) for each in tape.exchanges]
        self._unused = dict(enumerate(self._takes))
        self._exact = self._index(lambda take: take.exchange.fingerprint)

    @property
    def recorded(self) -> int:
        return len(self._takes)

    @property
    def unused(self) -> int:
        """How many recorded requests have not been made."""
        return len(self._unused)

    def __call__(self, ask: Ask) -> Answer:
        with self._lock:
            self.asked += 1
            try:
                if (take := self._find(ask)) is None:
                    raise self.stale(f"request {self.asked} {self._why_not(ask)}")
                return _without_wait(take.tape.answer(take.exchange))
            except RetoldError as error:
                self.errors.append(error)
                if self._on_error:
                    self._on_error(error)
                return refusal(400, str(error))

    def stale(self, why: str) -> StaleRecording:
        return StaleRecording(f"stale recording in {self.name}: {why}")

    def not_made(self, left: int, recorded: int) -> StaleRecording:
        return self.stale(f"{left:,} of {recorded:,} recorded requests were not made")

    def unfinished(self) -> StaleRecording | None:
        """Why the program is stale, if it began a log and did not make all of its requests."""
        logs: dict[Tape, Counter[str]] = {}
        for take in self._takes:
            logs.setdefault(take.tape, Counter())[take.exchange.fingerprint] += 1
        used = [take for number, take in enumerate(self._takes) if number not in self._unused]
        made = Counter(take.exchange.fingerprint for take in used)
        # Logs may begin alike, so a request need not have been answered from its own.
        finished = {request for log in logs.values() if log <= made for request in log}
        for take in used:
            if take.exchange.fingerprint not in finished:
                return self.not_made((logs[take.tape] - made).total(), logs[take.tape].total())
        return None

    def _find(self, ask: Ask) -> _Take | None:
        found = self._next(self._exact.get(ask.fingerprint))
        if found is None and self._ignore:
            found = self._next(self._loose.get(self._compared(ask).fingerprint))
        return found or self._next(deque(islice(self._fitting(ask), 1)))

    def _fitting(self, ask: Ask) -> Iterator[int]:
        """The unused requests that differ from this one only where they have a mask."""
        if self._masked:
            # The rules find a secret of several words, or one inside an attachment.
            forms = [self._compared(form) for form in (ask, Masker().value(ask))]
            for number, was in self._masked.items():
                if number in self._unused and any(_fits(was, form) for form in forms):
                    yield number

    @cached_property
    def _masked(self) -> dict[int, Ask]:
        asks = enumerate(map(self._ask, self._takes))
        return {n: ask for n, ask in asks if ask and MASK.encode() in canonical(ask.body)}

    def _next(self, numbers: deque[int] | None) -> _Take | None:
        while numbers:
            if take := self._unused.pop(numbers.popleft(), None):
                return take
        return None

    def _index(self, key: Callable[[_Take], str | None]) -> dict[str | None, deque[int]]:
        """Requests that are alike, as retries are, get their answers in the recorded order."""
        index: dict[str | None, deque[int]] = {}
        for number, take in enumerate(self._takes):
            index.setdefault(key(take), deque()).append(number)
        return index

    @cached_property
    def _loose(self) -> dict[str | None, deque[int]]:
        return self._index(lambda take: ask.fingerprint if (ask := self._ask(take)) else None)

    def _ask(self, take: _Take) -> Ask | None:
        ask = take.tape.ask(take.exchange)
        return ask and self._compared(ask)

    def _compared(self, ask: Ask) -> Ask:
        return Ask(ask.endpoint, without(self._ignore, ask.body)) if self._ignore else ask

    def _why_not(self, ask: Ask) -> str:
        asked = self._compared(ask)
        if (self._loose if self._ignore else self._exact).get(asked.fingerprint) is not None:
            return "repeats an earlier one more often than the recording does"
        if not self._unused:
            return f"(to {ask.endpoint}) is beyond the recording, which has {self.recorded}"
        recorded = [each for take in self._unused.values() if (each := self._ask(take))]
        if ask.body is None or not recorded:
            return f"(to {ask.endpoint}) is not in the recording"
        live = _document(Masker().value(asked) if self._masked else asked)
        return str(first_from_nearest((filled(_document(was), live) for was in recorded), live))


def _fits(recorded: Ask, live: Ask) -> bool:
    return Ask(recorded.endpoint, filled(recorded.body, live.body)).fingerprint == live.fingerprint


def _document(ask: Ask) -> Any:
    body = ask.body if isinstance(ask.body, dict) else {"body": ask.body}
    return {"the URL's end": ask.endpoint} | body


def _without_wait(answer: Answer) -> Answer:
    """A failure that was retried is played too, but nobody need wait before trying again."""
    if answer.status is None or answer.status < 400:
        return answer
    return replace(answer, headers=answer.headers | {"retry-after": "0", "retry-after-ms": "1"})


ABSENT: Any = object()
_BEFORE, _SHOWN = 40, 160


class Difference(NamedTuple):
    path: str
    old: Any
    new: Any

    @property
    def size(self) -> int:
        """How many characters would have to change."""
        old, new = _text(self.old), _text(self.new)
        head = in_common(old, new)
        tail = in_common(old[head:][::-1], new[head:][::-1])
        return 1 + len(old) + len(new) - 2 * (head + tail)

    def __str__(self) -> str:
        old, new = excerpts(self.old, self.new)
        return f"differs at {self.path}\n  recorded: {old}\n  now:      {new}"


def excerpts(old: Any, new: Any) -> tuple[str, str]:
    """Two JSON values, each on one line, from a little before they part. Secrets are masked."""
    was, now = (Masker().text(_text(value)) for value in (old, new))
    start = _excerpt_start(was, now)
    return _excerpt(old, was, start), _excerpt(new, now, start)


def differences(old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    """Between two JSON values, in the order of the new one."""
    if type(old) is dict and type(new) is dict:
        for key in new | old:
            inner = f"{path}.{key}" if path else key
            yield from differences(old.get(key, ABSENT), new.get(key, ABSENT), inner)
    elif type(old) is list and type(new) is list:
        for index, (was, now) in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
            if not _same(was, now):
                yield from differences(was, now, f"{path}[{index}]")
    elif not _same(old, new):
        yield Difference(path, old, new)


def first_from_nearest(candidates: Iterable[Any], new: Any) -> Difference | None:
    """The first difference from the candidate that is most like it. None if one is the same."""
    found = (list(differences(old, new)) for old in candidates)
    nearest = min(found, key=lambda all: sum(each.size for each in all))
    return nearest[0] if nearest else None


def without(patterns: Iterable[re.Pattern[str]], value: Any) -> Any:
    """A JSON value whose strings have lost what the patterns match."""
    if type(value) is str:
        for pattern in patterns:
            value = pattern.sub(lambda match: "<ignored>" if match[0] else "", value)
    elif type(value) is list:
        return [without(patterns, item) for item in value]
    elif type(value) is dict:
        return {key: without(patterns, item) for key, item in value.items()}
    return value


def _same(old: Any, new: Any) -> bool:
    return old is not ABSENT and new is not ABSENT and canonical(old) == canonical(new)


def _text(value: Any) -> str:
    return "" if value is ABSENT else value if type(value) is str else json_text(value)


def _excerpt_start(old: str, new: str) -> int:
    """A little before they part, at the start of a word."""
    parting = in_common(old, new)
    if parting <= _BEFORE:
        return 0
    return old.find(" ", parting - _BEFORE, parting) + 1 or parting - _BEFORE


def _excerpt(value: Any, text: str, start: int) -> str:
    if value is ABSENT:
        return "(nothing)"
    end = start + _SHOWN
    shown = f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"
    # Quoting shows a difference in white space, and keeps the text from acting on a terminal.
    return repr(shown) if type(value) is str or not shown.isprintable() else shown
