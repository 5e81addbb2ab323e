"""The base of every immutable value, and the few helpers that all of them need."""

import json
import re
from datetime import UTC, datetime
from typing import Any

import msgspec

Json = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


class Value(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Values form no cycles, so the garbage collector need not track them."""


class Shape(msgspec.Struct, gc=False):
    """The base of another program's record. Only the fields named are decoded, which is fast."""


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


def plausible(time: datetime | None) -> datetime | None:
    return time if time and is_plausible(time) else None


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def well_formed(text: str) -> str:
    """With U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    return _SURROGATE.sub("\ufffd", text)


def loads(text: str) -> Any:
    """JSON as JavaScript and Python write it. A lone surrogate becomes U+FFFD, and NaN null."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        value = json.loads(text, parse_constant=lambda _: None)
    return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
