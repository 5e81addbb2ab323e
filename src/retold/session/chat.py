"""The chat view of a run: what its user may see, in the shape of PromptJuggler's fetched run.

It never holds reasoning, arguments, results or call ids. The live frames are cut from the same
items, one model message at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

from retold.model.blocks import Citation, Text, ToolCall
from retold.model.history import Call, Datum, Message
from retold.model.secrets import MASK, Masker
from retold.model.usage import Usage
from retold.model.value import Json, Value
from retold.session.facts import RunFacts


class Wire(Value, frozen=True, omit_defaults=False, rename="camel"):
    pass


class Link(Wire, frozen=True):
    """A cited page."""

    title: str
    url: str


class TextItem(Wire, frozen=True, tag="text"):
    """Prose in a chat."""

    content: str
    citations: list[Link] = []
    type = "text"


class ToolItem(Wire, frozen=True, tag="tool"):
    """That a tool was used, without its arguments or result."""

    name: str
    status: Literal["ok", "error", "pending"]
    queries: list[str] = []
    citations: list[Link] = []
    type = "tool"


class DataItem(Wire, frozen=True, tag="data"):
    """A payload, at its place in a chat."""

    tool: str
    payload: Json
    type = "data"


Item = TextItem | ToolItem | DataItem


class Payload(Wire, frozen=True):
    """What an emit tool sent to the chat."""

    tool: str
    payload: Json


class TokenUsage(Wire, frozen=True):
    """The tokens of a run's answers."""

    input: int
    input_cached: int
    input_cache_write: int
    output: int
    reasoning: int
    total: int


class Chat(Wire, frozen=True):
    """A run as its user may see it."""

    id: str
    status: Literal["pending", "completed", "failed"]
    created_at: datetime
    finished_at: datetime | None
    output: str | None
    emitted: list[Payload]
    transcript: list[Item]
    error: str | None
    """What cut it short, or else the latest failure, even if a retry worked: go by `status`."""
    token_usage: TokenUsage | None
    cost: None = None


Payloads = defaultdict[str | None, list[Datum]]
"""A run's payloads, by the message that each came during or after."""

MAX_ERROR = 1000
# The protocol has fewer words than retold does.
_STATUSES: dict[str, Literal["pending", "completed", "failed"]] = {
    "pending": "pending",
    "completed": "completed",
    "stopped": "completed",
    "failed": "failed",
    "interrupted": "failed",
}
_CHIPS: dict[str, Literal["ok", "error", "pending"]] = {
    "ok": "ok",
    "unknown": "ok",
    "error": "error",
    "denied": "error",
    "pending": "pending",
}
_EPOCH = datetime.fromisoformat("1970-01-01T00:00Z")


def chat(run: RunFacts) -> Chat:
    status = run.status
    failed = status == "failed" or status == "interrupted"
    items = [] if failed else chat_items(run)
    attempts = [attempt for attempt in run.attempts if not attempt.aside]
    errors = [attempt.error for attempt in attempts if attempt.error is not None]
    error = run.error if failed else run.reason or (errors[-1] if errors else None)
    # Clients demand both times, which some sources do not record.
    created = run.started_at or run.meta.created_at or _EPOCH
    usages = [attempt.usage for attempt in attempts if attempt.usage and attempt.error is None]
    return Chat(
        id=run.id,
        status=_STATUSES[status],
        created_at=created,
        finished_at=None if status == "pending" else run.last_active_at or created,
        output="".join(item.content for item in items if type(item) is TextItem) or None,
        emitted=[Payload(item.tool, item.payload) for item in items if type(item) is DataItem],
        transcript=items,
        error=error and public_error(error, run),
        token_usage=_token_usage(usages) if usages else None,
    )


def _token_usage(usages: list[Usage]) -> TokenUsage:
    """Of the answers alone, as the protocol has it, and so not what the run spent."""
    return TokenUsage(
        input := sum(usage.input_tokens for usage in usages),
        sum(usage.cache_read_tokens for usage in usages),
        sum(usage.cache_write_tokens for usage in usages),
        output := sum(usage.output_tokens for usage in usages),
        sum(usage.reasoning_tokens for usage in usages),
        input + output,
    )


def public_error(error: str, run: RunFacts) -> str:
    """Providers quote keys and call ids in their errors, and a traceback quotes the source."""
    if (traceback := error.find("Traceback (most recent call last)")) >= 0:
        error = error[:traceback] + error.rstrip().rpartition("\n")[2]
    for call in run.calls():
        # A shorter id, such as `1`, would match ordinary words.
        if len(call.block.id) >= 6:
            error = error.replace(call.block.id, MASK)
    return Masker().text(error)[:MAX_ERROR]


def chat_items(run: RunFacts) -> list[Item]:
    """The items so far, whatever the run's status."""
    data: Payloads = defaultdict(list)
    for datum in run.data:
        data[datum.message].append(datum)
    return items_of(filter(speaks, run.history), data, opening=True)


def speaks(message: Message) -> bool:
    return message.origin == "model" and message.counts


def items_of(messages: Iterable[Message], data: Payloads, opening: bool) -> list[Item]:
    """The items of a stretch of a run. Only a tool or data item separates prose.

    The `opening` stretch also has the data that came before any message.
    """
    pieces: list[Text | Call | Datum] = [*data[None]] if opening else []
    for message in messages:
        pieces += _pieces(message, data[message.id])
    items: list[Item] = []
    prose: list[Text] = []

    def end_prose() -> None:
        if content := "".join(text.text for text in prose):
            items.append(TextItem(content, _links(c for text in prose for c in text.citations)))
        prose.clear()

    for piece in pieces:
        if isinstance(piece, Text):
            prose.append(piece)
        elif item := item_of(piece):
            end_prose()
            items.append(item)
    end_prose()
    return items


def item_of(call: Call | Datum) -> ToolItem | DataItem | None:
    """None for a call of an emit tool whose arguments have not all arrived."""
    if isinstance(call, Datum):
        return DataItem(call.tool, call.payload)
    block = call.block
    if call.emit and block.input is None:
        return None
    if call.emit and isinstance(block.arguments, dict):
        return DataItem(block.name, block.arguments)
    status = _CHIPS[call.status]
    # A live client learns a search's queries only with its result.
    if not (block.server and block.name == "web_search" and call.results):
        return ToolItem(block.name, status)
    found = _links(citation for result in call.results for citation in result.citations)
    return ToolItem(block.name, status, _queries(block.arguments), found)


def _pieces(message: Message, data: list[Datum]) -> Iterator[Text | Call | Datum]:
    calls = iter(message.calls)
    within: dict[int, list[Datum]] = {}
    for datum in data:
        within.setdefault(datum.blocks, []).append(datum)
    yield from within.get(0, ())
    for count, block in enumerate(message.content, 1):
        here = within.get(count, [])
        if type(block) is Text:
            # A payload may have arrived in the middle of the block.
            cuts = [0, *(datum.characters for datum in here), None]
            for start, end, after in zip(cuts, cuts[1:], [*here, None], strict=False):
                yield Text(block.text[start:end], block.citations if start == 0 else ())
                if after:
                    yield after
        else:
            if type(block) is ToolCall:
                yield next(calls)
            yield from here


def _links(citations: Iterable[Citation]) -> list[Link]:
    links: dict[str, Link] = {}
    for citation in citations:
        if citation.url:
            links.setdefault(citation.url, Link(citation.title or citation.url, citation.url))
    return list(links.values())


def _queries(arguments: Any) -> list[str]:
    if not isinstance(arguments, dict):
        return []
    queries = arguments.get("queries")
    if not queries or not isinstance(queries, list):
        queries = [arguments.get("query")]
    return [query for query in queries if query and isinstance(query, str)]
