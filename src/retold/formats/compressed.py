"""Reading gzip and zstd, with a bound on how much a small file may unfold to."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from retold.errors import Unreadable

_STEP = 4096
"""Bytes of zstd to unfold at once. They can become 128 MiB, and no more."""


class _Zstd:
    """The library's own reader takes data that is cut short for the whole."""

    def __init__(self, file: IO[bytes]) -> None:
        self._pieces = self._unfolded(file)
        self._piece = io.BytesIO()

    def readinto1(self, buffer: Any) -> int:
        while not (count := self._piece.readinto(buffer)):
            if (piece := next(self._pieces, None)) is None:
                return 0
            self._piece = io.BytesIO(piece)
        return count

    def _unfolded(self, file: IO[bytes]) -> Iterator[bytes]:
        import zstandard

        decompressor, data = zstandard.ZstdDecompressor(), b""
        while data := data or file.read(_STEP):
            frame = decompressor.decompressobj()
            yield frame.decompress(data)
            while not frame.eof:
                if not (data := file.read(_STEP)):
                    raise EOFError("it ends too soon")
                yield frame.decompress(data)
            data = frame.unused_data


def decompressed(file: IO[bytes], magic: bytes, limit: int, name: str) -> IO[bytes]:
    """Damage raises `EOFError` once all that came before it has been read."""
    if magic.startswith(b"\x1f\x8b"):
        stream: Any = gzip.GzipFile(fileobj=file)
        errors: tuple[type[Exception], ...] = (gzip.BadGzipFile, zlib.error)
    else:
        import zstandard

        stream = _Zstd(file)
        errors = (zstandard.ZstdError,)

    class Bounded(io.RawIOBase):
        left = limit

        def readable(self) -> bool:
            return True

        def readinto(self, buffer: Any) -> int:
            try:
                count: int = stream.readinto1(buffer)
            except errors as error:
                raise EOFError(str(error)) from None
            self.left -= count
            if self.left < 0:
                raise Unreadable(
                    f"{name}: it unfolds to over {limit // 2**20} MiB, far more than a log of "
                    "this size would. If you trust it, decompress it first."
                )
            return count

        def close(self) -> None:
            file.close()
            super().close()

    return io.BufferedReader(Bounded(), 2**18)
