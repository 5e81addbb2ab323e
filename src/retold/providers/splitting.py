"""A response's bytes, in any chunking, to the JSON texts in them.

A body is a stream of server-sent events or else whole JSON. Its first character tells which,
since gateways mislabel the content type.
"""

import json
from collections.abc import Iterator

MAX_PENDING = 128 * 2**20
"""Of one event, or of one body that is not streamed."""

_FIELDS = (b"event:", b"id:", b"retry:", b":")
_LEAD = b"\xef\xbb\xbf \t\r\n"


class TooLarge(Exception):
    pass


class Splitter:
    def __init__(self, streamed: bool | None = None) -> None:
        self.streamed = streamed
        self._pending = bytearray()
        """The line in progress, or all of a body that is not streamed."""
        self._data: bytes | bytearray | None = None
        self._loose = bytearray()
        """Lines that are no part of an event, which is how Gemini may send an error."""
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes | bytearray]:
        """The data of each event that this chunk completes."""
        if self.streamed is None:
            if not (chunk := chunk.lstrip(_LEAD)):
                return []
            self.streamed = chunk[0] not in b"{["
        if not self.streamed or not chunk:
            self._hold(self._pending, chunk)
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
            self._after_cr = False
        # Looking for an int is several times quicker than for bytes.
        if 13 in chunk:
            self._after_cr = chunk[-1] == 13
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._pending and lines:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        if rest:
            self._hold(self._pending, rest)

        found, data = [], self._data
        for line in lines:
            if not line:
                if data is not None:
                    found.append(data)
                    data = None
            elif line[:5] != b"data:":
                if not line.startswith(_FIELDS):
                    self._hold(self._loose, line + b"\n")
            elif data is None:
                data = line[5:]
            else:
                data = data if isinstance(data, bytearray) else bytearray(data)
                self._hold(data, b"\n" + line[5:])
        self._data = data
        return found

    def close(self) -> tuple[list[bytes | bytearray], str]:
        """An event that never got its blank line, and all the text that was no event."""
        if self.streamed and any(name.startswith(self._pending) for name in (b"data:", *_FIELDS)):
            self._pending.clear()
        last = self.feed(b"\n\n\n") if self.streamed else []
        return last, (self._loose + self._pending).decode("utf-8-sig", errors="replace").strip()

    @staticmethod
    def _hold(buffer: bytearray, data: bytes) -> None:
        buffer += data
        if len(buffer) > MAX_PENDING:
            buffer.clear()
            raise TooLarge


def documents(text: str) -> Iterator[str]:
    """The JSON values in a text, with a list's elements one by one, and last whatever is torn."""
    start, decoder = 0, json.JSONDecoder()
    while start < len(text):
        if text[start] in "[],\r\n\t ":
            start += 1
            continue
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            end = len(text)
        yield text[start:end]
        start = end
