"""PyTorch's files are zip archives with a CRC for each tensor, and it loads a damaged one without looking at that."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

MAGIC = b"PK\x03\x04"
# A shard of `torch.distributed.checkpoint`, which is many archives end to end.
SHARD = ".distcp"
# What `zipfile` raises for damage, besides `BadZipFile`.
OTHER_DAMAGE = (ValueError, EOFError, RuntimeError, struct.error, zlib.error)
# The last two records of an archive, and the one before them in a large one.
_END, _LOCATOR, _LARGE_END_BYTES = struct.Struct("<4s8xII2x"), struct.Struct("<4s4xQ4x"), 56


def check(file: IO[bytes], is_shard: bool) -> None:
    """Raises `BadZipFile` for damage. Another kind of file passes."""
    if file.read(4) != MAGIC or not (is_shard or zipfile.is_zipfile(file)):
        return
    try:
        for one in _archives(file) if is_shard else [file]:
            _check_sums(one)
    except OTHER_DAMAGE as error:
        raise zipfile.BadZipFile(f"its table of contents is damaged ({error})") from None


def table_of_sums(file: IO[bytes]) -> str:
    """Empty unless the file is one archive, with a CRC for all that it holds."""
    with contextlib.suppress(zipfile.BadZipFile, *OTHER_DAMAGE), zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if members and not members[0].header_offset and all(one.CRC or not one.file_size for one in members):
            return ascii([(one.filename, one.header_offset, one.file_size, one.CRC) for one in members])
    return ""


def _check_sums(file: Any) -> None:
    with zipfile.ZipFile(file) as archive:
        # PyTorch can be told to leave the sums at zero.
        for member in (member for member in archive.infolist() if member.CRC):
            with archive.open(member) as content:
                while content.read(1 << 22):
                    pass


def _archives(file: IO[bytes]) -> Iterator[_Window]:
    """The last first: only its end says where an archive begins."""
    end, last = file.seek(0, os.SEEK_END), _LOCATOR.size + _END.size
    while end:
        file.seek(max(0, end - last))
        (locator, before), (magic, size, offset) = (one.unpack(file.read(one.size)) for one in (_LOCATOR, _END))
        start = end - (before + _LARGE_END_BYTES + last if locator == b"PK\x06\x07" else offset + size + _END.size)
        if magic != b"PK\x05\x06" or start < 0:
            raise zipfile.BadZipFile(f"no tensor ends at byte {end}")
        yield _Window(file, start, end)
        end = start


class _Window(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        place = (self._start, self._file.tell(), self._end)[whence] + offset
        return self._file.seek(min(max(place, self._start), self._end)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._file.tell()
        return self._file.read(left if size < 0 else min(size, left))
