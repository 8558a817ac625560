"""The checksum of each file in a folder that a loop has written in its own way. A record has room for only a few.

There is one inventory for each such folder, of its latest record. It lies in the run's folder.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from bridge_client._protocol import environment, privacy
from bridge_client._protocol.fingerprints import digest

# Some file systems count in seconds, and have a clock of their own.
_SETTLED_NANOSECONDS = 10 * 10**9


class Entry(NamedTuple):
    # The digest of its ends, and then that of all its bytes.
    part: str
    size: int
    modified: int
    is_large: bool


class Inventory(NamedTuple):
    fingerprint: str = ""
    # When the reading began.
    taken: int = 0
    files: Mapping[str, Entry] = {}

    def is_untouched(self, name: str) -> bool:
        """Whether its size and time show that nothing has written to it since."""
        if (entry := self.files.get(name)) is None or entry.modified > self.taken - _SETTLED_NANOSECONDS:
            return False
        found = os.stat(name)
        return (found.st_size, found.st_mtime_ns) == (entry.size, entry.modified)


def read(folder: str) -> Inventory:
    """Empty where there is none."""
    with contextlib.suppress(FileNotFoundError, PermissionError, KeyError, ValueError, TypeError):
        with open(_path(folder)) as file:
            fingerprint, taken, files = json.load(file)
        return Inventory(fingerprint, taken, {name: Entry(*fields) for name, fields in files})
    return Inventory()


def write(folder: str, inventory: Inventory) -> None:
    """A container may lack the run's folder. The record's own checksum then still covers the largest files."""
    with contextlib.suppress(OSError, KeyError):
        path = _path(folder)
        if os.path.isdir(os.environ[environment.RUN_FOLDER]):
            privacy.make(os.path.dirname(path))
            with open(partial := f"{path}.{os.urandom(4).hex()}", "w", opener=privacy.opener) as file:
                json.dump([inventory.fingerprint, inventory.taken, list(inventory.files.items())], file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)


def _path(folder: str) -> str:
    return os.path.join(os.environ[environment.RUN_FOLDER], "inventories", digest(folder))
