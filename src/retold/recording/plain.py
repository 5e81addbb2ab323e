"""Whatever a user hands in, as the JSON that the log will give back."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from retold.errors import RetoldError

T = TypeVar("T")

MAX_DEPTH = 100


def plain_text(value: object) -> str:
    """Text as UTF-8 can hold it, and any other value as JSON text."""
    if not isinstance(value, str):
        value = plain(value)
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if type(value) is str and value.isascii():
        return value
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain(value: object) -> Any:
    """A copy, so that what the user does to the value later does not change the session."""
    try:
        data = _encode(value)
        # Only with this many brackets can it be too deep for a reader.
        if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
            return msgspec.json.decode(data)
    except Exception:
        pass
    return _piece_by_piece(value, ())


def typed(value: object, kind: type[T]) -> T:
    """Constructors check nothing, and a field of the wrong type would cost its line when read."""
    try:
        return msgspec.convert(plain(value), kind, strict=False)
    except msgspec.ValidationError as error:
        raise RetoldError(f"this {kind.__name__} cannot be recorded: {error}") from None


def _simpler(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return str(value)


_encode = msgspec.json.Encoder(enc_hook=_simpler).encode


def _piece_by_piece(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, str):
        return plain_text(value)
    if id(value) in within or len(within) >= MAX_DEPTH:
        return "…"
    within = (*within, id(value))
    try:
        if isinstance(value, Mapping):
            return {plain_text(key): _piece_by_piece(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_piece_by_piece(item, within) for item in value]
        if isinstance(value, msgspec.Struct):
            config = value.__struct_config__
            tag = {config.tag_field: config.tag} if config.tag_field else {}
            return _piece_by_piece(tag | msgspec.structs.asdict(value), within)
        if fields := getattr(value, "__dataclass_fields__", None):
            return {name: _piece_by_piece(getattr(value, name), within) for name in fields}
        if hasattr(value, "model_dump"):
            return _piece_by_piece(value.model_dump(), within)
        try:
            return msgspec.json.decode(_encode(value))
        except UnicodeError:
            return plain_text(str(value))
    except Exception:
        return f"<{type(value).__name__}>"
