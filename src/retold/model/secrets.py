"""Masking secrets in text, and in any value that holds text.

A text is searched as it is and as a view may show it, with its escapes undone. A value that was
found once is masked wherever else it is, if it is too odd to be a word.
"""

import html
import re
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from hashlib import sha256
from itertools import accumulate
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.structs import astuple, replace

from retold.model.secret_rules import (
    MASK,
    Extent,
    is_key,
    is_odd,
    is_random,
    is_secret,
    secrets_in,
)

__all__ = ["MASK", "UNSEEN", "Masker", "Pieces"]

T = TypeVar("T")
Find = Callable[[str], list[Extent]]

MAX_DEPTH = 100

_CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"
_SEQUENCE = r"(?<=\x1b)(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))"
UNSEEN = f"[{_CONTROLS}](?:{_SEQUENCE})?"
"""What every view drops from a text: a terminal's escapes, and control characters."""

# A search skips ahead quickly where the pattern begins with a set of characters.
_ESCAPE = re.compile(
    rf"[\\&%{_CONTROLS}\xad\u200b-\u200d\u2060\ufeff](?:"
    r"(?<=\\)\\{0,7}(?:u(?P<code>[0-9a-fA-F]{4})|(?P<letter>[nrtbf])|(?P<sign>[!-/:-@\[\]-`{-~]))"
    r"|(?<=&)(?P<entity>#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-z]{2,8});|(?<=%)(?P<byte>[2-7][0-9A-F])"
    rf"|{_SEQUENCE}|(?<![\\&%]))"
)
_PLAIN = bytes(byte for byte in range(256) if byte in b"\t\n" or 32 <= byte < 127).translate(
    None, b"\\&%"
)
_LETTERS = {"n": "\n", "t": "\t"}
_DATA_URI = re.compile(r"(data:[^,\s]{0,100};base64,)([\w+/=-]+)")

# These hold a structure together, or hold bytes, and a person reads none of them.
_STRUCTURE = frozenset(
    {
        *("id", "call", "run", "subagent", "session", "since", "back_to", "drop", "attempt"),
        *("format", "role", "origin", "standing", "status", "kind", "error_kind", "signature"),
        *("private_cause", "untrusted_cause", "hides"),
    }
)
_NO_TEXT = frozenset({int, float, bool, datetime})
_SEALED = frozenset({"signature", "thoughtSignature", "thought_signature", "encrypted_content"})
_HOLDS_BYTES = frozenset({"data", "file_data", "blob"})
_HEAD = 8
"""No odd value is shorter."""


class Pieces(tuple[str, ...]):
    """One text as a stream cut it. A mask goes in the piece where its secret began."""


class Masker:
    """Masks the known secrets and the given patterns, and counts what it masked."""

    def __init__(self, patterns: Iterable[str | re.Pattern[str]] = ()) -> None:
        self.patterns = [re.compile(pattern) for pattern in patterns]
        self.count = 0
        """Of the places that were masked."""
        self.secrets: set[str] = set()
        """What stood in those places."""
        self._odd = _Values()
        self._clean: set[str] = set()
        """Short texts in which the rules find nothing. Logs and evals repeat them endlessly."""

    def text(self, text: str) -> str:
        """The same object, if there is nothing to mask."""
        return self._masked(text, self._find(text))

    def value(self, value: T) -> T:
        """JSON or a struct, with all its text masked. What has no secret is not copied."""
        known = len(self._odd)
        masked = self._walk(value, self._find, 0)
        if len(self._odd) > known:
            masked = self._walk(masked, self._find_again, 0)
        return masked  # type: ignore[no-any-return]

    def learn(self, value: object) -> None:
        """Note the secrets in what will not be shown, to mask them in what will."""
        count, secrets, self.secrets = self.count, self.secrets, set()
        self._walk(value, self._find, 0)
        self.count, self.secrets = count, secrets

    def id(self, id: str) -> str:
        """An id that is a key gets a stand-in of its own, so that what refers to it still does."""
        if len(id) < 15 or not is_key(id):
            return id
        self.count += 1
        return f"redacted-{sha256(id.encode(errors='replace')).hexdigest()[:12]}"

    def _find(self, text: str) -> list[Extent]:
        found: list[Extent] = []
        if len(text) >= _HEAD and text not in self._clean:
            found = _readable(text, self._by_rule)
            if not found and len(text) < 200 and len(self._clean) < 50_000:
                self._clean.add(text)
        if self.patterns:
            found += _readable(text, self._by_pattern)
        return found + self._find_again(text) if self._odd else found

    def _find_again(self, text: str) -> list[Extent]:
        return _readable(text, self._odd.places)

    def _by_rule(self, text: str) -> list[Extent]:
        found = list(secrets_in(text))
        for start, end in found:
            self._remember(text[start:end])
        return found

    def _by_pattern(self, text: str) -> list[Extent]:
        return [match.span() for own in self.patterns for match in own.finditer(text) if match[0]]

    def _remember(self, secret: str) -> None:
        if len(secret) <= 4000 and is_odd(secret):
            self._odd.add(secret)
            self._odd.add(quote(secret, safe="", errors="replace"))
            # Such as the value of one cookie among several.
            for part in filter(is_random, re.findall(r"[\w+/.-]{16,}", secret)):
                self._odd.add(part)

    def _masked(self, text: str, found: list[Extent]) -> str:
        return self._cut(Pieces([text]), text, found)[0] if found else text

    def _cut(self, pieces: Pieces, text: str, found: list[Extent]) -> Pieces:
        ends = list(accumulate(map(len, pieces)))
        kept: list[list[str]] = [[] for _ in pieces]

        def keep(start: int, end: int) -> None:
            while start < end:
                number = bisect_right(ends, start)
                kept[number].append(text[start : min(end, ends[number])])
                start = ends[number]

        done = 0
        for start, end in _merged(found):
            keep(done, start)
            # JSON stays JSON where a number is masked.
            before = text[max(0, start - 4) : start].rstrip()
            is_number = text[start:end].isdigit() and re.search(r'\w":$', before)
            self._note(text[start:end])
            kept[bisect_right(ends, start)].append(f'"{MASK}"' if is_number else MASK)
            done = end
        keep(done, len(text))
        return Pieces(map("".join, kept))

    def _note(self, secret: str) -> None:
        self.count += 1
        self.secrets.add(secret)

    def _walk(self, value: Any, find: Find, depth: int) -> Any:
        if isinstance(value, str):
            if value.startswith("data:") and (uri := _DATA_URI.fullmatch(value)):
                return uri[1] + self._attachment(uri[2], find)
            return self._masked(value, find(value))
        if isinstance(value, msgspec.Struct):
            return self._struct(value, find, depth)
        if not isinstance(value, list | tuple | dict):
            return value
        if depth >= MAX_DEPTH:
            return "[nested too deeply to be searched for secrets]"
        if isinstance(value, dict):
            return self._object(value, find, depth + 1)
        if type(value) is Pieces:
            found = find(text := "".join(value))
            return self._cut(value, text, found) if found else value
        items, flag = [], None
        for item in value:
            items.append(self._walk(self._named(flag, item) if flag else item, find, depth + 1))
            # As in a command's arguments.
            flag = item if isinstance(item, str) and item.startswith("--") else None
        return value if _same(items, value) else type(value)(items)

    def _struct(self, value: msgspec.Struct, find: Find, depth: int) -> Any:
        changes = {}
        for name, field in zip(value.__struct_fields__, astuple(value), strict=True):
            if not field or type(field) in _NO_TEXT:
                continue
            if name in _STRUCTURE or (name == "message" and hasattr(value, "index")):
                new = self._structure(field, find, depth)
            elif name == "data" and isinstance(field, str):
                new = self._data(value, field, find)
            else:
                new = self._walk(field, find, depth)
            if new is not field:
                changes[name] = new
        return replace(value, **changes) if changes else value

    def _data(self, owner: msgspec.Struct, data: str, find: Find) -> str:
        is_base64 = hasattr(owner, "uri")
        return self._attachment(data, find) if is_base64 else self._masked(data, find(data))

    def _structure(self, field: Any, find: Find, depth: int) -> Any:
        if isinstance(field, str):
            return self.id(field)
        if isinstance(field, list):
            return [self._structure(item, find, depth) for item in field]
        return self._walk(field, find, depth) if isinstance(field, msgspec.Struct) else field

    def _object(self, value: dict[Any, Any], find: Find, depth: int) -> dict[Any, Any]:
        masked = {}
        for key, item in value.items():
            if isinstance(item, str) and key in _SEALED and len(item) > 100 and " " not in item:
                masked[key] = item
                continue
            if isinstance(item, str) and key in _HOLDS_BYTES and _is_typed(value):
                item = self._attachment(item, find)
                if len(item) > 1000 and re.fullmatch(r"[\w+/=-]+", item):
                    masked[key] = item
                    continue
            name = value.get("name", value.get("key")) if key == "value" else key
            masked[self._walk(key, find, depth)] = self._entry(name, item, find, depth)
        return value if _same(masked, value) and _same(masked.values(), value.values()) else masked

    def _entry(self, name: Any, item: Any, find: Find, depth: int) -> Any:
        if isinstance(name, str):
            if isinstance(item, list) and depth < MAX_DEPTH and name not in ("required", "enum"):
                items = [self._named(name, each) for each in item]
                item = item if _same(items, item) else items
            elif (masked := self._named(name, item)) is not item:
                return masked
        return self._walk(item, find, depth)

    def _named(self, name: str, item: Any) -> Any:
        if type(item) is int and re.search("(?i)passw", name):
            text = str(item)
        elif isinstance(item, str) and item != MASK:
            text = item
        else:
            return item
        is_header = len(text) >= 6 and name.lower().endswith(("authorization", "cookie"))
        if not (is_header or is_secret(name, text)):
            return item
        self._note(text)
        self._remember(text)
        return MASK

    def _attachment(self, data: str, find: Find) -> str:
        """Base64, masked inside if it holds text, whatever its media type says."""
        try:
            if _encoding(_unpacked(data[:4096].partition("\n")[0])) is None:
                return data
            raw = _unpacked(data)
            encoding = _encoding(raw[:3072]) or "latin-1"
            text = raw.decode(encoding)
        except ValueError:
            return data
        if not (found := find(text)):
            return data
        return b64encode(self._masked(text, found).encode(encoding)).decode()


class _Values:
    """Any number of exact values, all looked for in one pass."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._lengths: dict[str, set[int]] = {}
        """By their first characters."""
        self._letters: list[set[str]] = [set() for _ in range(_HEAD)]
        self._head: re.Pattern[str] | None = None

    def __len__(self) -> int:
        return len(self._values)

    def add(self, value: str) -> None:
        self._values.add(value)
        self._lengths.setdefault(value[:_HEAD], set()).add(len(value))
        for letters, letter in zip(self._letters, value, strict=False):
            if letter not in letters:
                letters.add(letter)
                self._head = None

    def places(self, text: str) -> list[Extent]:
        if self._head is None:
            first, *rest = (f"[{re.escape(''.join(letters))}]" for letters in self._letters)
            self._head = re.compile(f"{first}(?={''.join(rest)})")
        found, end = [], 0
        for match in self._head.finditer(text):
            if (at := match.start()) >= end:
                for length in self._lengths.get(text[at : at + _HEAD], ()):
                    if at + length <= len(text) and text[at : at + length] in self._values:
                        end = max(end, at + length)
                        found.append((at, end))
        return found


def _readable(text: str, find: Find, layers: int = 2) -> list[Extent]:
    """What is found in a text, and in all that can be read from it by undoing escapes."""
    found = find(text)
    if not layers or not text.encode(errors="replace").translate(None, _PLAIN):
        return found
    plain, escapes = _ESCAPE.subn(_undone, text)
    if escapes and (more := _readable(plain, find, layers - 1)):
        # For each escape: where it is in the plain text, and where the text after it is in both.
        places, shift = [(-1, 0, 0, 0)], 0
        for escape in _ESCAPE.finditer(text):
            start, size = escape.start() - shift, len(_undone(escape))
            places.append((start, escape.start(), start + size, escape.end()))
            shift += len(escape[0]) - size

        def source(at: int) -> Extent:
            _, start, plain_end, end = places[bisect_right(places, at, key=lambda p: p[0]) - 1]
            return (
                (start, end) if at < plain_end else (end + at - plain_end, end + at - plain_end + 1)
            )

        found += [(source(start)[0], source(end - 1)[1]) for start, end in more]
    return found


def _undone(escape: re.Match[str]) -> str:
    match escape.lastgroup:
        case "letter":
            return _LETTERS.get(escape["letter"], "")
        case "sign":
            return escape["sign"]
        case "code" | "byte":
            return chr(int(escape[escape.lastgroup], 16))
        case "entity":
            return html.unescape(escape[0])
    return ""


def _merged(found: list[Extent]) -> Iterator[Extent]:
    (start, end), *rest = sorted(found)
    for next_start, next_end in rest:
        if next_start >= end:
            yield start, end
            start = next_start
        end = max(end, next_end)
    yield start, end


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=False))


def _is_typed(block: dict[Any, Any]) -> bool:
    return any(name in block for name in ("media_type", "mimeType", "mime_type", "filename"))


def _unpacked(data: str) -> bytes:
    return b64decode(data + "==", altchars=b"-_")


def _encoding(head: bytes) -> str | None:
    """One that gives back every byte of a text as it was. None for what is no text."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    is_binary = head.startswith(b"%PDF") or re.search(rb"[\x00-\x06\x0e-\x1a]", head)
    return None if is_binary else "latin-1"
