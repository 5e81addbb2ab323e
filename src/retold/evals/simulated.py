"""A model that plays the user."""

import re
from functools import cache
from typing import TYPE_CHECKING

from retold.evals.eval import User
from retold.model.sample import Conversation, Sample
from retold.model.value import json_text

if TYPE_CHECKING:
    import httpx2

_DONE = "[DONE]"
_INSTRUCTIONS = f"""You play a person who is talking to an assistant. This is your part:

{{part}}

You are shown the conversation so far as JSON, in which you are the user. Write only your next \
message. When you have what you came for, or see that you will not get it, write only {_DONE}"""


def model_user(part: str, model: str) -> User:
    """For an eval's `user`. In `part`, `{name}` stands for that entry of a sample's metadata."""
    from retold.client import ask, resolve

    resolve(model)

    def user(sample: Sample, conversation: Conversation) -> str | None:
        own = re.sub(r"\{([^{}]+)\}", lambda m: str(sample.metadata.get(m[1], m[0])), part)
        system = _INSTRUCTIONS.format(part=own)
        reply = ask(model, json_text(conversation), system=system, http=_client()).text
        return None if _DONE in reply else reply

    return user


@cache
def _client() -> "httpx2.Client":
    """It captures, so the user's requests count towards the case's cost."""
    from retold.recording.capture import http_client

    return http_client()
