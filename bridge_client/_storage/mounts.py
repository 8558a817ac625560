"""Which file system a folder is on, and whether it outlives the container that this process runs in."""

from __future__ import annotations

import os
import re
from pathlib import Path

from bridge_client._protocol import environment

# enroot, Apptainer, Docker and Podman.
_CONTAINER_MARKS = ("/.lock", "/.singularity.d", "/.dockerenv", "/run/.containerenv")


def in_container() -> bool:
    """In a container that the agent is not in."""
    marked = any(os.path.lexists(mark) for mark in _CONTAINER_MARKS)
    return marked and os.environ.get(environment.HOST_ROOT) != environment.root_identity()


def dies_with_container(path: str) -> bool:
    if "://" in path or not in_container():
        return False
    point, kind = _mount(path)
    return point == "/" or kind in ("tmpfs", "ramfs")


def kind_of(path: str) -> str:
    """The type of its file system."""
    return _mount(path)[1]


def _mount(path: str) -> tuple[str, str]:
    return mount_of(os.path.realpath(path), os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))


def mount_of(path: str, mountinfo: str) -> tuple[str, str]:
    """The mount point that holds `path`, and its type."""
    found = ("/", "")
    for line in filter(None, mountinfo.split("\n")):
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        # A later mount hides the earlier ones, on the same point or below it. The root may be listed late.
        if (path + "/").startswith(point.rstrip("/") + "/") and (point != "/" or found[0] == "/"):
            found = (point, fields[fields.index("-", 6) + 1])
    return found
