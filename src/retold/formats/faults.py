"""Agents log a failed request only as the text that they showed, which names its HTTP status."""

import re

from retold.model.events import Responded
from retold.providers.failures import classify

_STATUS = re.compile(r"\b[45]\d\d\b")
_TOO_LONG = re.compile(r"context.window|bad_request|Prompt is too long")


def failed(id: str, text: str, details: object = "") -> Responded:
    told = f"{details} {text}"
    status = 400 if _TOO_LONG.search(told) else int(m[0]) if (m := _STATUS.search(told)) else None
    return Responded(id, error=text, error_kind=classify(status, details)[0])
