"""Anthropic's usage object, which its responses and Claude Code's logs both hold."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from retold.model.events import Responded
from retold.model.usage import Usage, unless_standard

_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_HOSTS = {"msg_bdrk_": "aws", "msg_vrtx_": "google"}


class _Shape(msgspec.Struct, gc=False, omit_defaults=True):
    pass


class _CacheWrites(_Shape):
    ephemeral_1h_input_tokens: int | None = None


class _OutputDetails(_Shape):
    thinking_tokens: int | None = None


class _ServerTools(_Shape):
    web_search_requests: int | None = None


class AnthropicUsage(_Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: _CacheWrites | None = None
    output_tokens_details: _OutputDetails | None = None
    server_tool_use: _ServerTools | None = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    iterations: "list[_Turn] | None" = None

    def usage(
        self, cost: float | None = None, lower_bound: bool = False, response_id: str | None = None
    ) -> Usage:
        """The response's own usage. Its id tells whether Bedrock or Vertex AI served it."""
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        return Usage(
            (self.input_tokens or 0) + read + written,
            self.output_tokens or 0,
            read,
            written,
            (self.cache_creation and self.cache_creation.ephemeral_1h_input_tokens) or 0,
            (self.output_tokens_details and self.output_tokens_details.thinking_tokens) or 0,
            (self.server_tool_use and self.server_tool_use.web_search_requests) or 0,
            cost if cost and cost > 0 else None,
            lower_bound or self.input_tokens is None or self.output_tokens is None,
            unless_standard(self.service_tier),
            unless_standard(self.speed),
            unless_standard(self.inference_geo),
            _HOSTS.get(response_id[:9]) if response_id else None,
        )

    def extra_turns(
        self,
        attempt: str,
        model: str | None,
        response_id: str | None,
        refusals: Mapping[str, str | None] | None = None,
    ) -> Iterator[Responded]:
        """The turns that are billed on top of `usage`, perhaps at another model's price.

        `refusals` has the category in which each model declined before another took over.
        """
        turns = self.iterations or ()
        answerer = next((turn.model for turn in turns if turn.type == "fallback_message"), None)
        for number, turn in enumerate(turns):
            declined = turn.type == "message" and answerer and turn.model not in (None, answerer)
            if turn.type in (None, "message", "fallback_message") and not declined:
                continue
            own, usage = self.usage(response_id=response_id), turn.usage()
            usage = replace(usage, tier=own.tier, region=own.region, host=own.host)
            if turn.model in (None, model):
                usage = replace(usage, speed=usage.speed or own.speed)
            if declined and turn.model and refusals and turn.model in refusals:
                usage = as_refused(usage, refusals[turn.model])
            elif declined and not usage.output_tokens:
                usage = replace(usage, cost_usd=0.0, lower_bound=True)
            yield Responded(
                f"{attempt}.{turn.type}.{number}",
                model=turn.model or model,
                response_id=response_id and f"{response_id}.{number}",
                usage=usage,
                provider="anthropic",
                aside=True,
            )


class _Turn(AnthropicUsage):
    type: str | None = None
    model: str | None = None


def as_refused(usage: Usage, category: str | None) -> Usage:
    """A refusal before any output reports its tokens, but is free in most categories."""
    if usage.output_tokens or category in _BILLED_REFUSALS:
        return usage
    return replace(usage, cost_usd=0.0)
