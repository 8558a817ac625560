"""A file that each save of an evaluation adds to. A checkpoint holds only how far it goes, so its cost stays linear."""

from __future__ import annotations

import os
import zlib
from typing import IO, Any, Callable

from bridge_client._protocol import privacy

# A length in bytes, and the CRC of those.
Mark = tuple[int, int]
_PIECE = 16 << 20


class Appended:
    def __init__(self, path: str, mark: Mark = (0, 0)) -> None:
        self.path, self.mark = path, mark

    def append(self, dump: Callable[[Any], None]) -> None:
        """`dump` writes to a file. It replaces what an attempt that was cut off had added past the mark."""
        with open(self.path, "ab", opener=privacy.opener) as file:
            if file.tell() < self.mark[0]:
                raise OSError(f"{self.path} has been cut short or removed")
            file.truncate(self.mark[0])
            dump(summing := _Summing(file, self.mark))
            file.flush()
            os.fsync(file.fileno())
        self.mark = summing.mark

    def read(self, load: Callable[[IO[bytes]], Any]) -> list[Any]:
        """All up to the mark. Nothing is loaded from a file that has changed."""
        with open(self.path, "rb") as file:
            (length, expected), found, entries = self.mark, 0, []
            for at in range(0, length, _PIECE):
                found = zlib.crc32(file.read(min(_PIECE, length - at)), found)
            if (file.tell(), found) != (length, expected):
                raise OSError(f"{self.path} has changed since it was saved")
            file.seek(0)
            while file.tell() < length:
                entries.append(load(file))
        return entries


class _Summing:
    def __init__(self, file: IO[bytes], mark: Mark) -> None:
        self._file, self.mark = file, mark

    def write(self, data: Any) -> None:
        self.mark = self.mark[0] + self._file.write(data), zlib.crc32(data, self.mark[1])
