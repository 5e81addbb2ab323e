"""The base of every immutable value, and the few helpers that all of them need."""

from datetime import UTC, datetime
from typing import Any

import msgspec

Json = dict[str, Any]


class Value(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Values form no cycles, so the garbage collector need not track them."""


def moment(text: object) -> datetime | None:
    """An ISO 8601 time, taken as UTC where it names no zone. Anything else is unknown."""
    try:
        time = datetime.fromisoformat(text)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
