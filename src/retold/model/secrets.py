"""The shapes of secrets, and masking them in text and in any value that holds text."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

MASK = "[REDACTED]"
MAX_DEPTH = 100

# A word starts after an escape too, such as a `\n` in JSON or a `%20` in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_NAMES = (
    r"(?=[adpstADPST])"  # Most places fail at once on this.
    r"(?i:(?:api|access|account|private|secret)[_-]?key(?:_base)?|secret|token"
    r"|pass(?:w(?:or)?d|phrase)|(?:db|smtp|admin)_pass)"
)
# A value that is quoted, has a digit or is set in the environment is unlikely to be code.
_QUOTED = r"""\\?["']([^\s"'\\$<{\[(),][^"'\\\n]{7,})\\?["']"""
_LETTER = r"[\w+/=!@#$%^*~-]"
_BARE = rf"(?![$=]|[\w.]{{1,80}}[(\[])({_LETTER}{{8,}}(?:\.{_LETTER}+)*)"
_VALUE = rf"(?:{_QUOTED}|(?:(?<=[A-Z]=)|(?={_LETTER}{{0,60}}\d)){_BARE})"
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")

Shape = tuple[tuple[str, ...], str]
"""Lower-case hints, one of which a match must contain, and a pattern.

Looking for the hints is far quicker. Where a pattern has a group, only that is masked. To stay
linear, whatever can fail after a long scan is bounded.
"""


def _key(prefixes: str, body: str) -> Shape:
    start = "|".join(map(re.escape, prefixes.split()))
    return tuple(prefixes.lower().split()), f"(?={start}){_START}(?:{start}){body}"


# Each is one word of 15 characters or more. Most of a text is in no such word, so only those
# are searched for hints.
_KEYS: tuple[Shape, ...] = (
    _key(
        "sk-",
        r"(?:(?:ant|proj|or|svcacct|admin)-[\w-]{16,}|(?=[\w-]{0,60}[A-Z0-9]|\w{20})[\w-]{20,})",
    ),
    _key("sk_live_ sk_test_ rk_live_ rk_test_ whsec_", r"[A-Za-z0-9]{16,}"),
    _key("ghp_ gho_ ghu_ ghs_ ghr_", r"[A-Za-z0-9]{20,}"),
    _key("hf_ npm_ gsk_ xai- pplx- r8_ dop_v1_ shpat_ AGE-SECRET-KEY-", r"[A-Za-z0-9]{30,}"),
    _key("github_pat_ glpat- pypi-AgE GOCSPX- hvs.", r"[\w-]{20,}"),
    _key("AIza", r"[\w-]{30,}"),
    _key("ya29.", r"[\w.-]{20,}"),
    _key("AKIA ASIA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    _key("xox", r"[a-z]-[A-Za-z0-9-]{10,}"),
    _key("xapp-", r"[A-Za-z0-9-]{10,}"),
    _key("SG.", r"[\w-]{16,}\.[\w-]{16,}"),
)
_IN_WORD = bytes(
    b" w"[byte > 127 or chr(byte).isalnum() or chr(byte) in "_-."] for byte in range(256)
)
_LONG_WORD = re.compile(b"w" * 15 + b"w*")

_PHRASES: tuple[Shape, ...] = (
    (
        ("private key",),
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,30}-----[\s\S]*?(?:-----END [A-Z ]*-----|\Z)",
    ),
    (("eyj",), r"eyJ(?:(?<![\w-]...)|(?<=\\[nrt]...))[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"),
    (("hooks",), r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{20,})"),
    (("authorization",), r"(?i:authorization\W{1,5}(?:basic|bearer|token)) +([\w.~+/-]{8,}=*)"),
    (("bearer ",), r"(?i:bearer) +((?=[\w.~+/-]*\d)[\w.~+/-]{16,}=*)"),
    (("cookie: ",), r"""[Cc]ookie: ([\w.-]{1,100}=[^\n"'\\]{8,})"""),
    (("://",), r"""://[^\s/:@]*:(?![$\[{<])([^\s/"']{3,200})@"""),
    (("curl ",), r"""curl [^\n]{0,200}?(?<= )(?:-u|--user) ["']?[\w.@-]*:([^\s"'$<{\[]{3,})"""),
    (("<password>",), r"(?i:<password>)([^\s<$\[]{3,})<"),
    (
        ("key", "secret", "passw", "passp", "_pass", "token"),
        rf"{_NAMES}\\?[\"']?[ \t]*(?:=>|:=|[:=])[ \t]*{_VALUE}",
    ),
    (("--",), rf"--(?:[a-z]+-)?{_NAMES} {_VALUE}"),
)
_SECRET_KEY = re.compile(rf"(?:{_NAMES}|(?i:authorization|cookie))$")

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


def _hinted(text: str) -> Iterator[str]:
    """The patterns that may match."""
    data = text.encode(errors="ignore").lower()
    lower = data.decode("latin-1")
    found = _LONG_WORD.finditer(data.translate(_IN_WORD))
    long_words = " ".join([lower[word.start() : word.end()] for word in found])
    for shapes, searched in (_KEYS, long_words), (_PHRASES, lower):
        for hints, pattern in shapes if searched else ():
            for hint in hints:
                if hint in searched:
                    yield pattern
                    break


class Masker:
    """Masks the known shapes and the given patterns, and counts what it masked."""

    def __init__(self, patterns: Iterable[str | re.Pattern[str]] = ()) -> None:
        self.patterns = [re.compile(pattern) for pattern in patterns]
        self.count = 0

    def text(self, text: str) -> str:
        """The same object, if there is nothing to mask."""
        # Colours can split a secret, which is whole again once they are dropped to show it.
        masked = plain = _COLOURS.sub("", text) if "\x1b" in text else text
        if len(text) >= 12:
            for pattern in _hinted(plain):
                masked = _compiled(pattern).sub(self._shape, masked)
        for own in self.patterns:
            masked = own.sub(self._whole, masked)
        return text if masked == plain else masked

    def value(self, value: T, depth: int = 0) -> T:
        """A copy of JSON or of a struct, with all its text masked."""
        masked: Any = value
        if isinstance(value, str):
            masked = self.text(value)
        elif isinstance(value, msgspec.Struct):
            changes = {
                name: self.value(field, depth)
                for name in value.__struct_fields__
                if (field := getattr(value, name)) and not self._is_structure(value, name, field)
            }
            masked = msgspec.structs.replace(value, **changes)
        elif depth >= MAX_DEPTH:
            masked = "[nested too deeply to be searched for secrets]"
        elif isinstance(value, list | tuple):
            masked = type(value)([self.value(item, depth + 1) for item in value])
        elif isinstance(value, dict):
            masked = {self.value(k): self._entry(k, item, depth + 1) for k, item in value.items()}
        return masked  # type: ignore[no-any-return]

    @staticmethod
    def _is_structure(owner: msgspec.Struct, name: str, field: Any) -> bool:
        if name == "message":
            return hasattr(owner, "index")
        is_bytes = name == "data" and hasattr(owner, "media_type")
        return is_bytes or (name in _NOT_TEXT and not isinstance(field, msgspec.Struct))

    def _entry(self, key: Any, item: Any, depth: int) -> Any:
        if (
            isinstance(item, str)
            and len(item) >= 6
            and item != MASK
            and _SECRET_KEY.search(str(key)[-40:])
        ):
            self.count += 1
            return MASK
        return self.value(item, depth)

    def _whole(self, match: re.Match[str]) -> str:
        self.count += bool(match[0])
        return MASK if match[0] else ""

    def _shape(self, match: re.Match[str]) -> str:
        self.count += 1
        (start, end), text = match.span(match.lastindex or 0), match.string
        return f"{text[match.start() : start]}{MASK}{text[end : match.end()]}"
