"""Telling apart what an app records by hand as news from what it repeats of a captured request."""

from retold.model.blocks import Block, Reasoning, Text
from retold.model.history import Attempt, Message
from retold.model.usage import Usage


class Echoes:
    """Each captured fact has one echo at most: what is really said twice stays twice."""

    __slots__ = ("_heard",)

    def __init__(self) -> None:
        self._heard: dict[tuple[str, type], int] = {}
        """How much the app has repeated, by message or attempt and by kind of fact."""

    def of_prompt(self, prompt: Message, content: list[Block]) -> bool:
        return prompt.content == content and self._first(prompt.id, Message)

    def of_prose(self, answer: Message, block: Text | Reasoning) -> bool:
        """An app may pass on a stream piece by piece, or the whole answer, or both."""
        kind = type(block)
        whole = "".join([each.text for each in answer.content if isinstance(each, kind)])
        at = self._heard.get((answer.id, kind), 0)
        if whole and whole.startswith(block.text, at):
            self._heard[answer.id, kind] = at + len(block.text)
            return True
        return bool(whole) and whole.strip() == block.text.strip()

    def of_usage(self, attempt: Attempt, usage: Usage) -> bool:
        """Counts that the response had too, or that it lacked."""
        if known := attempt.usage:
            # Anthropic's own figure for the input leaves out the cache.
            uncached = known.input_tokens - known.cache_read_tokens - known.cache_write_tokens
            same_input = usage.input_tokens in (known.input_tokens, uncached)
            if not (same_input and usage.output_tokens == known.output_tokens):
                return False
        return attempt.stop is not None and self._first(attempt.id, Usage)

    def _first(self, id: str, kind: type) -> bool:
        if first := (id, kind) not in self._heard:
            self._heard[id, kind] = 1
        return first
