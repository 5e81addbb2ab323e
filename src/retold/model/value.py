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
    if not is_plausible(time):
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def is_plausible(time: datetime) -> bool:
    """Years such as 1 and 9999 stand for "unset", and overflow in another time zone."""
    return 1970 < time.year < 3000


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
