"""The only code that calls a model. It makes one request, and leaves retrying to its caller."""

import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from retold.errors import RetoldError
from retold.model import events as e
from retold.model.blocks import Block, Text, ToolCall, text_of
from retold.model.config import Config
from retold.model.usage import Usage
from retold.model.value import Value
from retold.providers import PROVIDERS
from retold.providers.failures import Failure
from retold.providers.outgoing import request_body
from retold.session.diff import Turn
from retold.session.fold import fold

if TYPE_CHECKING:
    import httpx2

TIMEOUT = 600.0
_RETRIES, _LONGEST_WAIT = 3, 60.0


class Service(NamedTuple):
    """Where a provider is, by the variables that its own SDK reads."""

    keys: dict[str, str]
    """Each variable that may hold a key, and the header that then carries it."""
    base_variable: str
    base: str
    path: str
    headers: dict[str, str] = {}


_OPENAI = ({"OPENAI_API_KEY": "authorization"}, "OPENAI_BASE_URL", "https://api.openai.com/v1")
SERVICES = {
    "anthropic": Service(
        {"ANTHROPIC_API_KEY": "x-api-key", "ANTHROPIC_AUTH_TOKEN": "authorization"},
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        "/v1/messages",
        {"anthropic-version": "2023-06-01"},
    ),
    "openai": Service(*_OPENAI, "/chat/completions"),
    "responses": Service(*_OPENAI, "/responses"),
    "gemini": Service(
        {"GOOGLE_API_KEY": "x-goog-api-key", "GEMINI_API_KEY": "x-goog-api-key"},
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
        "/v1beta/models/{model}:generateContent",
    ),
}
_EVIDENT = {
    "anthropic": r"claude",
    "openai": r"gpt-|chatgpt-|o\d|ft:gpt",
    "gemini": r"gem(ini|ma)-",
}


class ModelError(RetoldError):
    """A request that failed. `kind` is whose fault that is."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure, self.kind, self.status = failure, failure.kind, failure.status
        self.retryable, self.retry_after = failure.retryable, failure.retry_after

    def __str__(self) -> str:
        return self.failure.message


class Reply(Value, frozen=True):
    content: list[Block]
    model: str | None
    stop: str | None
    usage: Usage | None

    @property
    def text(self) -> str:
        return text_of(self.content)

    @property
    def calls(self) -> list[ToolCall]:
        """Those that the caller is to run."""
        return [block for block in self.content if type(block) is ToolCall and not block.server]


def resolve(model: str, provider: str | None = None) -> tuple[str, str]:
    """The provider, and its own name for the model. `provider` is where the model ran before."""
    prefix, slash, name = model.partition("/")
    if slash and name and (named := {"google": "gemini"}.get(prefix, prefix)) in SERVICES:
        return named, name
    evident = next((name for name, start in _EVIDENT.items() if re.match(start, model)), None)
    if provider in SERVICES and (
        evident is None or SERVICES[evident][:3] == SERVICES[provider][:3]
    ):
        return str(provider), model
    if evident is None:
        choices = ", ".join(f"{name}/{model}" for name in SERVICES)
        raise RetoldError(f"cannot tell which provider has {model!r}; name it as one of {choices}")
    return evident, model


def missing_key(model: str, provider: str | None = None) -> str | None:
    """The variable to set before this model can be called. A server of one's own needs none."""
    service = SERVICES[resolve(model, provider)[0]]
    own_server = urlsplit(_base(service)).hostname != urlsplit(service.base).hostname
    return None if _key(service) or own_server else next(iter(service.keys))


def ask(
    model: str, prompt: str, *, system: str | None = None, http: "httpx2.Client | None" = None
) -> Reply:
    """One question, with no tools."""
    return complete(Config(model, system_prompt=system), [e.Said("", [Text(prompt)])], http=http)


def complete(
    config: Config, messages: Sequence[Turn], *, http: "httpx2.Client | None" = None
) -> Reply:
    """The next answer of `config.model`. Without `http`, a missing key fails before any traffic."""
    import httpx2

    if not config.model:
        raise RetoldError("no model is named; give one such as anthropic/claude-sonnet-4-5")
    if http is None and (variable := missing_key(config.model, config.provider)):
        raise ModelError(Failure(f"{config.model} needs a key; set {variable}", retryable=False))
    provider, model = resolve(config.model, config.provider)
    service = SERVICES[provider]
    body = request_body(provider, msgspec.structs.replace(config, model=model), messages)
    url = _base(service) + service.path.format(model=quote(model.removeprefix("models/")))
    headers = {"content-type": "application/json"} | service.headers | _key(service)
    try:
        content = msgspec.json.encode(body)
        response = (http or _shared()).post(url, content=content, headers=headers, timeout=TIMEOUT)
    except (
        httpx2.InvalidURL,
        httpx2.UnsupportedProtocol,
        httpx2.LocalProtocolError,
        UnicodeError,
    ) as error:
        # The error's own text may quote the key.
        message = f"{type(error).__name__}; check {service.base_variable} and the key"
        raise ModelError(Failure(message, retryable=False)) from None
    except httpx2.RequestError as error:
        message = f"no answer from {urlsplit(url).hostname}: {str(error) or type(error).__name__}"
        raise ModelError(Failure(message)) from error

    decoder = PROVIDERS[provider].decoder("reply", response.status_code, response.headers, url)
    session = fold([*decoder.feed(response.content), *decoder.close()])
    if decoder.failure:
        raise ModelError(decoder.failure)
    attempt = session.attempts[0]
    return Reply(session.history[0].content, attempt.model or model, attempt.stop, attempt.usage)


def with_retries(request: Callable[[], Reply]) -> Reply:
    """For a caller with no schedule of its own: try again a few times, if the failure may pass."""
    attempt = 0
    while True:
        try:
            return request()
        except ModelError as error:
            wait = 0.5 * 2**attempt if error.retry_after is None else error.retry_after
            if not error.retryable or attempt == _RETRIES or wait > _LONGEST_WAIT:
                raise
        attempt += 1
        time.sleep(wait)


def host_of(provider: str) -> str:
    """Where its requests go, without any credential in the URL."""
    return urlsplit(_base(SERVICES[provider])).netloc.rpartition("@")[2]


def _base(service: Service) -> str:
    return (os.environ.get(service.base_variable) or service.base).strip().rstrip("/")


def _key(service: Service) -> dict[str, str]:
    for variable, header in service.keys.items():
        if key := os.environ.get(variable, "").strip():
            return {header: f"Bearer {key}" if header == "authorization" else key}
    return {}


@cache
def _shared() -> "httpx2.Client":
    import httpx2

    return httpx2.Client()
