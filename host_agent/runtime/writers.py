"""Who has a file open for writing. Files are known by their inodes, since a container may show other paths."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Collection

from host_agent.scheduler import SchedulerError
from host_agent.scheduler.nodes import Nodes

# Each question to the other nodes is a step, and Slurm allows a job 40,000.
_STEPS_AT_ONCE, _SECONDS_FOR_A_STEP = 300, 60.0


def here(inodes: Collection[int], likely: Collection[int]) -> set[int]:
    """Processes of this user on this node. While one of the `likely` writes, no other is looked at."""
    if found := {pid for pid in likely if _writes(pid, inodes)}:
        return found
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    return {pid for pid in pids if pid != os.getpid() and _writes(pid, inodes)}


def _writes(pid: int, inodes: Collection[int]) -> bool:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for one in descriptors:
            with contextlib.suppress(OSError):
                # The link's own mode says how the file was opened.
                is_for_writing = one.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                if is_for_writing and one.is_file() and one.stat().st_ino in inodes:
                    return True
    return False


class Elsewhere:
    """The job's other nodes."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._began, self._asked = nodes, time.monotonic(), 0

    def is_writing(self, inodes: Collection[int], is_urgent: bool) -> bool | None:
        """None where they cannot be asked, or not now."""
        allowed = (1 + is_urgent) * _STEPS_AT_ONCE + (time.monotonic() - self._began) / _SECONDS_FOR_A_STEP
        if self._asked >= allowed:
            return None
        self._asked += 1
        with contextlib.suppress(SchedulerError):
            return not self._nodes.open_for_writing().isdisjoint(inodes)
        return None
