"""The attempt's private folder, which holds the socket."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from host_agent.errors import AgentError

SOCKET_NAME = "agent.sock"
_PREFIX = "requeue-bridge-"


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """Random and 0700. In /dev/shm, because containers share that with their node and the path stays short."""
    parent = Path("/dev/shm" if os.path.isdir("/dev/shm") else "/tmp")
    _sweep(parent)
    try:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise AgentError(
            f"cannot make a folder for the socket in {parent} ({error.strerror}); free space there"
        ) from None
    # The lock dies with us, however we die.
    lock = os.open(path, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)


def _sweep(parent: Path) -> None:
    """Remove what this user's killed agents have left."""
    for path in parent.glob(f"{_PREFIX}????????"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            found = os.fstat(lock)
            # A new, empty folder may belong to an agent that is about to lock it.
            used = (path / SOCKET_NAME).is_socket() or (not os.listdir(lock) and time.time() - found.st_mtime > 60)
            if found.st_uid == os.getuid() and used:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
