"""What was spent. Every total says what it leaves out, so unknown is never shown as zero.

There is one counter. `billed` turns a session into the lines of its bill, `priced` gives what each
line spent, and `total` adds those up, for one run or for every session in the index.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Protocol

import msgspec
from msgspec.structs import replace

from retold.model.events import Meta
from retold.model.history import Message, Request
from retold.model.usage import Totals, Usage
from retold.model.value import Value, plausible
from retold.pricing import Pricer, pricer, unpriced_name
from retold.pricing.rates import AtLeast

COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")


class Spend(Value, frozen=True, omit_defaults=False):
    """The tokens and cost of some requests, and what is missing from them."""

    input_tokens: int = 0
    """Cache reads and writes are part of it."""
    output_tokens: int = 0
    """Reasoning is part of it."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    """Of the requests that could be priced. None if there are none."""
    reported: bool = False
    """Whether any usage was recorded. If not, the counts are unknown, not zero."""
    lower_bound: bool = False
    unpriced: tuple[str, ...] = ()
    """The models whose requests are missing from the cost, each with any tier or modality."""

    def __add__(self, other: "Spend") -> "Spend":
        return total((self, other))


_NOTHING, _UNKNOWN = Spend(), Spend(lower_bound=True)


class Billed(Value, frozen=True, array_like=True):
    """One line of a bill: a request, or what a source tells of its spend in another way."""

    id: str
    """Its copies in other files have the same."""
    time: datetime | None
    model: str | None
    usage: Usage | None
    requests: int = 0
    tool_calls: int = 0
    provisional: bool = False
    """A later copy of its file may give it another id."""
    accounted: bool = False
    """It is never priced, and lacks nothing if it has no usage: a stated total covers it."""
    incomplete: bool = False
    """Other requests of its session may be missing."""
    unpriced: tuple[str, ...] = ()
    """What a source says that its own total leaves out."""

    @property
    def lacks_usage(self) -> bool:
        return self.usage is None and not self.accounted


class Billable(Protocol):
    """A session, or one run of it."""

    meta: Meta
    history: list[Message]
    attempts: list[Request]
    totals: Totals | None

    @property
    def subagents(self) -> Sequence["Billable"]: ...
    @property
    def incomplete(self) -> bool: ...


def spend(stretch: Billable, price: Pricer | None = None) -> Spend:
    """What it and its subagents spent."""
    spent = sum_of(billed(stretch, itemised=False), price)
    if stretch.totals and stretch.totals.cost_usd is not None:
        # The lines add up to this, but for a rounding error that an export would show.
        return replace(spent, cost_usd=stretch.totals.cost_usd)
    return spent


def spend_of(requests: Iterable[Request]) -> Spend:
    return sum_of(_line(request, "") for request in charged(requests))


def charged(requests: Iterable[Request]) -> Iterator[Request]:
    """Withdrawn and failed requests cost money. Copies do not, nor does a refused one."""
    for request in requests:
        began = request.usage or request.answered or request.stop
        if not request.inherited and (began or request.error is None):
            yield request


def billed(stretch: Billable, itemised: bool = True) -> list[Billed]:
    """Its own lines and its subagents'. A sum needs no ids or counts of calls, which are slow."""
    lines = _lines(stretch, itemised)
    if not _is_incomplete(stretch):
        return lines
    gap = Billed(f"{stretch.meta.id} gap", None, None, None, provisional=True, accounted=True)
    return [replace(line, incomplete=True) for line in lines or [gap]]


def sum_of(lines: Iterable[Billed], price: Pricer | None = None) -> Spend:
    price = price or pricer()
    return total([priced(line, price) for line in lines])


def total(spends: Iterable[Spend]) -> Spend:
    input = output = read = write = reasoning = 0
    reported = lower_bound = False
    cost: float | None = None
    unpriced: set[str] = set()
    for one in spends:
        input += one.input_tokens
        output += one.output_tokens
        read += one.cache_read_tokens
        write += one.cache_write_tokens
        reasoning += one.reasoning_tokens
        if one.cost_usd is not None:
            cost = (cost or 0) + one.cost_usd
        reported |= one.reported
        lower_bound |= one.lower_bound
        if one.unpriced:
            unpriced.update(one.unpriced)
    names = tuple(sorted(unpriced))
    return Spend(input, output, read, write, reasoning, cost, reported, lower_bound, names)


def priced(line: Billed, price: Pricer) -> Spend:
    """What one line spent, at the prices of its own time."""
    if (usage := line.usage) is None:
        return _UNKNOWN if line.incomplete or line.lacks_usage else _NOTHING
    cost, unpriced = usage.cost_usd, line.unpriced
    if not line.accounted and (cost := price(line.model, line.time, usage, line.requests)) is None:
        unpriced = (unpriced_name(line.model, usage),)
    # Zero is a count only where a request's final usage says so.
    is_final = not usage.lower_bound and (line.requests > 0 or not line.accounted)
    return Spend(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        cost,
        bool(usage.input_tokens or usage.output_tokens or is_final),
        line.incomplete or usage.lower_bound or type(cost) is AtLeast,
        unpriced,
    )


def _lines(stretch: Billable, itemised: bool) -> list[Billed]:
    meta, lines = stretch.meta, []
    answers: dict[str, Message] = {}
    for message in stretch.history if itemised else ():
        if message.standing == "inherited":
            continue
        if message.attempt:
            answers[message.attempt.id] = message
        elif calls := len(message.calls):
            id, time = f"{meta.id}/{message.id} {_digest(message)}", plausible(message.time)
            lines.append(Billed(id, time, meta.model, None, tool_calls=calls, accounted=True))
    for request in charged(stretch.attempts):
        answer = answers.get(request.id)
        id = _id(request, meta.id, answer) if itemised else ""
        lines.append(_line(request, id, len(answer.calls) if answer else 0))
    for subagent in stretch.subagents:
        lines += _lines(subagent, itemised)
    return lines if stretch.totals is None else _as_stated(lines, stretch.totals, meta)


def _line(request: Request, id: str, calls: int = 0) -> Billed:
    usage, time = request.usage, plausible(request.time)
    return Billed(id, time, request.model, usage, request.requests, calls, usage is None)


def _id(request: Request, session: str, answer: Message | None) -> str:
    """The response's with the input counts, since gateways and test servers reuse ids."""
    id = request.response_id or (
        request.id if _UUID.fullmatch(request.id) else f"{session}/{request.id}"
    )
    if usage := request.usage:
        # Trials of one task may share a session's name and a prompt, but hardly an output.
        output = "" if request.response_id else usage.output_tokens
        return f"{id} {usage.input_tokens} {usage.cache_read_tokens} {output}"
    return f"{id} {_digest(answer)}" if answer else id


def _digest(message: Message) -> int:
    return zlib.crc32(msgspec.json.encode(message.content))


def _as_stated(lines: list[Billed], totals: Totals, meta: Meta) -> list[Billed]:
    """The lines, and one more for what the source's own totals differ by."""
    stated = msgspec.to_builtins(totals)
    usages = [line.usage for line in lines if line.usage]
    rest = {
        name: stated[name] - sum(getattr(usage, name) or 0 for usage in usages)
        for name in (*COUNTS, "cost_usd")
        if name in stated
    }
    if totals.cost_usd is not None:
        lines = [replace(one, accounted=True, unpriced=()) if one.usage else one for one in lines]
    if _states_tokens(totals):
        lines = [
            replace(line, usage=replace(line.usage, lower_bound=False))
            if line.usage
            else replace(line, accounted=True)
            for line in lines
        ]
    time, model = (lines[-1].time, lines[-1].model) if lines else (None, meta.model)
    id, usage = f"{meta.id} {stated} {rest}", Usage(**rest, lower_bound=totals.lower_bound)
    last = Billed(id, time, model, usage, provisional=True, accounted=True)
    return [*lines, replace(last, unpriced=totals.unpriced)]


def _is_incomplete(stretch: Billable) -> bool:
    """Stated tokens cover what its subagents' files have lost."""
    if stretch.incomplete or (stretch.totals and _states_tokens(stretch.totals)):
        return stretch.incomplete
    return any(map(_is_incomplete, stretch.subagents))


def _states_tokens(totals: Totals) -> bool:
    return bool(totals.input_tokens or totals.output_tokens)
