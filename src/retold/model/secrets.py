"""The shapes of secrets, and masking them in text and in any value that holds text."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

MASK = "[REDACTED]"

_START = r"(?<![A-Za-z0-9])"
_NAMES = r"(?:api[_-]?key|secret(?:[_-]?(?:access[_-]?)?key)?|passw(?:or)?d|token)"
# Each has lower-case hints, one of which it must contain: looking for those is far quicker.
# Where a pattern has a group, only that is masked.
_SHAPES: tuple[tuple[tuple[str, ...], str], ...] = (
    (
        ("private key",),
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[\s\S]*?(?:-----END [A-Z ]*-----|\Z)",
    ),
    (
        ("sk-",),
        _START + r"sk-(?:(?:ant|proj|or|svcacct|admin)-[\w-]{16,}|(?=[\w-]*[A-Z0-9])[\w-]{20,})",
    ),
    (("k_live_", "k_test_", "whsec_"), _START + r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{16,}"),
    (("aiza",), _START + r"AIza[\w-]{30,}"),
    (("ya29.", "gocspx-"), _START + r"(?:ya29\.|GOCSPX-)[\w.-]{20,}"),
    (("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), _START + r"gh[pousr]_[A-Za-z0-9]{20,}"),
    (("github_pat_", "glpat-", "pypi-age"), _START + r"(?:github_pat_|glpat-|pypi-AgE)[\w-]{20,}"),
    (
        ("hf_", "npm_", "gsk_", "xai-", "pplx-"),
        _START + r"(?:hf_|npm_|gsk_|xai-|pplx-)[A-Za-z0-9]{30,}",
    ),
    (("akia", "asia"), _START + r"(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])"),
    (("xox", "xapp-"), _START + r"(?:xox[a-z]|xapp)-[A-Za-z0-9-]{10,}"),
    (("hooks.slack.com",), r"hooks\.slack\.com/services/([\w/]{20,})"),
    (("sg.",), _START + r"SG\.[\w-]{16,}\.[\w-]{16,}"),
    (("eyj",), r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"),
    (("bearer ",), r"(?i:bearer) +((?=[\w.~+/-]*\d)[\w.~+/-]{16,}=*)"),
    (("basic ",), r"(?i:authorization\W{1,4}basic) +([A-Za-z0-9+/]{8,}=*)"),
    (("://",), r"://[^\s/:@]*:(?![$\[{<])([^\s/@]{3,200})@"),
    # NAME=value, where the value is quoted or has a digit, and so is unlikely to be code.
    (
        ("key", "secret", "passw", "token"),
        rf"(?i:{_NAMES})\\?[\"']? ?[:=] ?(?:\\?[\"']([\w+/=.!@#%^&*~-]{{8,}})\\?[\"']"
        r"|((?=[\w+/=!@#%^*~-]*\d)[\w+/=!@#%^*~-]{8,})(?![\w(\[.]))",
    ),
)
_SECRET_KEY = re.compile(rf"(?:.*[_-])?(?:{_NAMES}|authorization)", re.IGNORECASE)

# These fields hold a structure together, or hold bytes, and a person reads none of them.
_NOT_TEXT = frozenset(
    {
        *("id", "call", "run", "subagent", "session", "since", "back_to", "drop", "attempt"),
        *("format", "role", "origin", "standing", "status", "kind", "error_kind", "signature"),
    }
)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


class Masker:
    """Masks the known shapes and the given patterns, and counts what it masked."""

    def __init__(self, patterns: Iterable[str | re.Pattern[str]] = ()) -> None:
        self.patterns = [re.compile(pattern) for pattern in patterns]
        self.count = 0

    def text(self, text: str) -> str:
        """The same object, if there is nothing to mask."""
        masked = text
        if len(text) >= 12:
            lower = text.lower()
            for hints, pattern in _SHAPES:
                for hint in hints:
                    if hint in lower:
                        masked = _compiled(pattern).sub(self._shape, masked)
                        break
        for own in self.patterns:
            masked = own.sub(self._whole, masked)
        return masked

    def value(self, value: T) -> T:
        """A copy of JSON or of a struct, with all its text masked."""
        masked: Any = value
        if isinstance(value, str):
            masked = self.text(value)
        elif isinstance(value, list | tuple):
            masked = type(value)(map(self.value, value))
        elif isinstance(value, dict):
            masked = {self.value(key): self._entry(key, item) for key, item in value.items()}
        elif isinstance(value, msgspec.Struct):
            changes = {
                name: self.value(field)
                for name in value.__struct_fields__
                if (field := getattr(value, name)) and not self._is_structure(value, name, field)
            }
            masked = msgspec.structs.replace(value, **changes)
        return masked  # type: ignore[no-any-return]

    @staticmethod
    def _is_structure(owner: msgspec.Struct, name: str, field: Any) -> bool:
        if name == "message":
            return hasattr(owner, "index")
        is_bytes = name == "data" and hasattr(owner, "media_type")
        return is_bytes or (name in _NOT_TEXT and not isinstance(field, msgspec.Struct))

    def _entry(self, key: Any, item: Any) -> Any:
        if (
            isinstance(item, str)
            and len(item) >= 6
            and item != MASK
            and _SECRET_KEY.fullmatch(str(key)[-40:])
        ):
            self.count += 1
            return MASK
        return self.value(item)

    def _whole(self, match: re.Match[str]) -> str:
        self.count += bool(match[0])
        return MASK if match[0] else ""

    def _shape(self, match: re.Match[str]) -> str:
        self.count += 1
        (start, end), text = match.span(match.lastindex or 0), match.string
        return f"{text[match.start() : start]}{MASK}{text[end : match.end()]}"
