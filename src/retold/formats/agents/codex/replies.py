"""Codex logs items and token counts apart. This puts them together as responses.

A count may come before its items (0.47), after them, or after their tools' outputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

from retold.formats.agents.codex.records import Counts, Info
from retold.model import events as e
from retold.model.blocks import Block, ToolCall
from retold.model.usage import Usage


class Bill(NamedTuple):
    usage: Usage
    response_id: str | None = None
    model: str | None = None


class Replies:
    def __init__(self) -> None:
        self.legacy = False
        self.continues = False
        """The running total starts at that of another thread, which may not have been read."""
        self.early: tuple[str, Bill] | None = None
        """A count whose items have not come."""
        self._open: str | None = None
        self._answered = False
        """A tool's output has come since the open response's last item."""
        self._unbilled: str | None = None
        self._total: Counts | None = None
        self._recorded: set[str | None] = set()
        self._by_record = False
        self._last: tuple[str, Usage] | None = None

    def add(self, id: str, blocks: list[Block]) -> e.Responded:
        """More of the open response, or the start of the next."""
        # Old versions wrote each call with its output, so a call can follow its sibling's.
        sibling = (self.legacy or not self._unbilled) and ToolCall in map(type, blocks)
        goes_on = self._open and not self.early and (sibling or not self._answered)
        self._answered = False
        if self._open and goes_on:
            return e.Responded(self._open, blocks)
        if self.early:
            (self._open, bill), self.early, self._unbilled = self.early, None, None
            return e.Responded(self._open, blocks, bill.model, bill.response_id, bill.usage)
        self._open = self._unbilled = id
        return e.Responded(id, blocks)

    def answer(self) -> None:
        self._answered = True

    def close(self) -> None:
        """The next item belongs to another response."""
        self._open = None

    def settle(self) -> Iterator[e.Responded]:
        """Nothing that follows is about what came before. A count with no items was a summary's."""
        self._open = self._unbilled = None
        yield from self._aside()

    def start_again(self) -> None:
        """The running total goes back to an earlier one."""
        self._total, self.continues = None, True

    def begin_turn(self) -> None:
        # A resumed file may go on in a version that writes no usage records.
        self._by_record = False

    def record(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        if bill.response_id and bill.response_id in self._recorded:
            return
        self._recorded.add(bill.response_id)
        last, first = self._last, not self._by_record
        self._by_record, self._last = True, None
        if not (first and last and last[1] == bill.usage and not self._unbilled):
            yield from self._bill(id, bill)
        elif self.early:
            self.early = (last[0], bill)
        else:
            yield e.Responded(last[0], response_id=bill.response_id)

    def count(self, info: Info, model: str | None) -> Bill | None:
        """What a running total adds. It is often repeated, and a record says the same better."""
        before, self._total = self._total, info.total_token_usage
        if self._total == before or self._by_record:
            return None
        repeated = not self._unbilled and info.last_token_usage != self._total
        if before is None and self.continues and repeated:
            return None
        usage = (
            info.last_token_usage.usage() if info.last_token_usage else self._total.usage(before)
        )
        if usage.input_tokens < 0:
            usage = self._total.usage()
        return Bill(usage, None, model) if usage.input_tokens or usage.output_tokens else None

    def counted(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        self._last = (self._unbilled or id, bill.usage)
        yield from self._bill(id, bill)

    def _bill(self, id: str, bill: Bill) -> Iterator[e.Responded]:
        if self._unbilled:
            yield e.Responded(self._unbilled, [], bill.model, bill.response_id, bill.usage)
            self._open = self._unbilled = None
        else:
            yield from self._aside()
            self.early = (id, bill)

    def _aside(self) -> Iterator[e.Responded]:
        if self.early:
            (id, bill), self.early = self.early, None
            yield e.Responded(id, [], bill.model, bill.response_id, bill.usage, aside=True)
