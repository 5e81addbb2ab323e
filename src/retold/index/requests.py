"""A session's spend as a list of requests, each with a key that its copies share."""

import re
from collections.abc import Iterator
from datetime import datetime
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from retold.model.history import Message, Request
from retold.model.usage import Totals, Usage
from retold.model.value import Value, is_plausible, json_text
from retold.session.session import Stretch
from retold.session.spend import COUNTS, added, billed

_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")


class Billed(Value, frozen=True, array_like=True):
    key: int
    """Negative where it is provisional: a later copy of the log may give it another."""
    time: datetime | None
    model: str | None
    usage: Usage | None
    calls: int
    requests: int
    billed: bool = True
    """If not, it is never priced, and nothing is missing where it has no usage."""
    unpriced: tuple[str, ...] = ()
    """What a source says that its own total leaves out."""


def requests_of(span: Stretch) -> list[Billed]:
    """Those of its subagents too. Added up, they give what `span.spend()` does."""
    found = list(_own(span))
    for subagent in span.subagents:
        found += requests_of(subagent)
    return found if span.totals is None else _as_stated(span, span.totals, found)


def is_incomplete(span: Stretch) -> bool:
    if span.incomplete or (span.totals and _states_tokens(span.totals)):
        return span.incomplete
    return any(map(is_incomplete, span.subagents))


def plausible(time: datetime | None) -> datetime | None:
    return time if time and is_plausible(time) else None


def _own(span: Stretch) -> Iterator[Billed]:
    answers: dict[str, Message] = {}
    for message in span.history:
        if message.standing == "inherited":
            continue
        if message.attempt:
            answers[message.attempt.id] = message
        elif calls := len(message.calls):
            key = _key(span.meta.id, message.id, json_text(message.content))
            yield Billed(
                key, plausible(message.time), span.meta.model, None, calls, 0, billed=False
            )
    for attempt in billed(span.attempts):
        answer = answers.get(attempt.id)
        yield Billed(
            _identity(span, attempt, answer),
            plausible(attempt.time),
            attempt.model,
            attempt.usage,
            len(answer.calls) if answer else 0,
            attempt.requests,
        )


def _identity(span: Stretch, attempt: Request, answer: Message | None) -> int:
    """The response id with the input counts, since gateways and test servers reuse ids."""
    name = attempt.response_id or (
        attempt.id if _UUID.fullmatch(attempt.id) else f"{span.meta.id}/{attempt.id}"
    )
    if usage := attempt.usage:
        # Trials of one task may share a session's name and a prompt, but hardly an output.
        output = "" if attempt.response_id else usage.output_tokens
        return _key(name, usage.input_tokens, f"{usage.cache_read_tokens} {output}")
    return -_key(name, json_text(answer.content) if answer else "", "")


def _key(name: str, first: object, second: object) -> int:
    return int.from_bytes(
        blake2b(f"{name} {first} {second}".encode(errors="replace"), digest_size=7).digest()
    )


def _as_stated(span: Stretch, totals: Totals, found: list[Billed]) -> list[Billed]:
    """The requests, and one more line for what the source's own totals differ by."""
    usages = [request.usage for request in found if request.usage]
    stated, summed = msgspec.to_builtins(totals), added(usages)
    rest = {name: stated[name] - getattr(summed, name) for name in COUNTS if name in stated}
    if totals.cost_usd is not None:
        rest["cost_usd"] = totals.cost_usd - sum(usage.cost_usd or 0 for usage in usages)
        found = [replace(r, billed=False) if r.usage else r for r in found]
    if _states_tokens(totals):
        found = [
            replace(r, usage=replace(r.usage, lower_bound=False))
            if r.usage
            else replace(r, billed=False)
            for r in found
        ]
    time, model = (found[-1].time, found[-1].model) if found else (None, span.meta.model)
    key = -_key(span.meta.id, "totals", stated)
    usage = Usage(**rest, lower_bound=totals.lower_bound)
    unpriced = () if totals.cost_usd is None else totals.unpriced
    return [*found, Billed(key, time, model, usage, 0, 0, billed=False, unpriced=unpriced)]


def _states_tokens(totals: Totals) -> bool:
    return bool(totals.input_tokens or totals.output_tokens)
