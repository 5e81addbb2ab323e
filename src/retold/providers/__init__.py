"""Each provider's wire format, to and from events and messages. Nothing here does any I/O."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

from retold.errors import RetoldError, Unreadable
from retold.model.blocks import Block
from retold.model.config import Config
from retold.model.events import Role, Said
from retold.model.value import Json, loads
from retold.providers import anthropic, gemini, openai, responses
from retold.providers.anthropic import AnthropicDecoder
from retold.providers.decoder import Decoder
from retold.providers.gemini import GeminiDecoder
from retold.providers.openai import ChatDecoder
from retold.providers.responses import ResponsesDecoder
from retold.providers.wire import MISSHAPEN, RequestBody


class Provider(NamedTuple):
    name: str
    path: str
    """A pattern for the end of the path that a request is posted to."""
    decoder: type[Decoder]
    read: Callable[[Json, str], RequestBody]
    accepts: Callable[[Block, Role], bool]
    """Whether it takes a block. Of calls and results it is asked only those that a provider ran."""
    write: Callable[[list[Said]], list[Json]]
    """It needs messages that `outgoing` has repaired."""
    body: Callable[[Config, list[Json], bool], Json]
    opening: Callable[[Config], list[Json]] = lambda config: []
    """What of the config goes at the head of the list of messages."""
    media_in_results: bool = False
    opens_with_user: bool = False

    def request(self, body: bytes | str | Json, url: str = "") -> RequestBody:
        """What a request asks. It raises `Unreadable` if the body is not this provider's."""
        try:
            if isinstance(body, bytes | bytearray):
                body = body.decode("utf-8-sig", errors="replace")
            return self.read(loads(body) if isinstance(body, str) else body, _path(url))
        except MISSHAPEN as error:
            cause = f"no or unknown {error}" if isinstance(error, KeyError) else error
            raise Unreadable(f"not a request that {self.name} takes ({cause})") from None


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider(
            "anthropic",
            r"/v1/messages|/anthropic/models/[^/]+:(?:rawP|streamRawP)redict",
            AnthropicDecoder,
            anthropic.read,
            anthropic.accepts,
            anthropic.write,
            anthropic.body,
            media_in_results=True,
            opens_with_user=True,
        ),
        Provider(
            "openai",
            r"/chat/completions",
            ChatDecoder,
            openai.read,
            openai.accepts,
            openai.write,
            openai.body,
            openai.opening,
        ),
        Provider(
            "responses",
            r"/responses",
            ResponsesDecoder,
            responses.read,
            responses.accepts,
            responses.write,
            responses.body,
            media_in_results=True,
        ),
        Provider(
            "gemini",
            r":(?:g|streamG)enerateContent",
            GeminiDecoder,
            gemini.read,
            gemini.accepts,
            gemini.write,
            gemini.body,
            opens_with_user=True,
        ),
    )
}


def provider_at(url: str) -> Provider | None:
    """The provider that a POST to this URL or path asks for a model's answer, if it does."""
    path = _path(url)
    return next((p for p in PROVIDERS.values() if re.search(f"(?:{p.path})/?$", path)), None)


def is_compaction(url: str) -> bool:
    """Whether a POST to it has OpenAI compact a conversation: billed, but no turn of it."""
    return _path(url).rstrip("/").endswith("/responses/compact")


def provider_named(name: str) -> Provider:
    if name not in PROVIDERS:
        raise RetoldError(f"there is no provider {name!r}; choose one of {', '.join(PROVIDERS)}")
    return PROVIDERS[name]


def _path(url: str) -> str:
    return unquote(url.partition("?")[0])
