"""Reading gzip and zstd, with a bound on how much a small file may unfold to."""

import gzip
import io
import zlib
from typing import IO, Any

from retold.errors import Unreadable


def decompressed(file: IO[bytes], magic: bytes, limit: int, name: str) -> IO[bytes]:
    """Damage raises `EOFError` once all that came before it has been read."""
    if magic.startswith(b"\x1f\x8b"):
        stream: Any = gzip.GzipFile(fileobj=file)
        errors: tuple[type[Exception], ...] = (gzip.BadGzipFile, zlib.error)
    else:
        import zstandard

        stream = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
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
