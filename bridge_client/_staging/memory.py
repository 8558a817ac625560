"""The limits on this job's memory, and how much of each is taken by what the kernel cannot reclaim."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Callable, NamedTuple

# For cgroup v2 and v1: the files with a limit; the one with the use; and the statistics of cache and shared memory.
_V2 = (("memory.max", "memory.high"), "memory.current", "file", "shmem")
_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_cache", "total_shmem")
# A copy can matter only to a job that is within so many times its size of a limit.
_REACH = 16


class Limit(NamedTuple):
    size: int
    used: Callable[[], int]


class Memory:
    """The limits as they are now. Their use is read anew each time: the node's other ranks may be copying too."""

    def __init__(self) -> None:
        machine = Limit(_numbers("/proc/meminfo")["MemTotal:"] << 10, _used_on_the_machine)
        enforced = [one for one in of_cgroups(Path("/proc/self")) if one.size < machine.size]
        asked = [one for one in _of_slurm() if all(one.size < other.size for other in (machine, *enforced))]
        self._limits = [machine, *enforced, *asked]

    def leaves(self, share: float, copy: int, more: int = 0) -> bool:
        """Whether that share of each limit is free beside a copy, of which `more` bytes have yet to be made."""
        return all(one.size - one.used() - more >= share * min(one.size, _REACH * copy) for one in self._limits)


def of_cgroups(process: Path) -> Iterator[Limit]:
    """Slurm limits the job's cgroup, and the task's lies below that. A container may see only a part of the tree."""
    memberships = [line.split(":", 2)[1:] for line in _lines(process / "cgroup")]
    for mount in (line.split(" ") for line in _lines(process / "mountinfo")):
        kind, options = mount[-3], mount[-1].split(",")
        for controllers, path in memberships if kind.startswith("cgroup") else ():
            is_it = "memory" in controllers.split(",") and "memory" in options if kind == "cgroup" else not controllers
            if is_it and PurePath(path).is_relative_to(mount[3]):
                own = PurePath(path).relative_to(mount[3])
                for folder in (Path(mount[4], one) for one in (own, *own.parents)):
                    limits, *use = _V1 if kind == "cgroup" else _V2
                    for name in limits:
                        with contextlib.suppress(OSError, ValueError):
                            yield Limit(int((folder / name).read_text()), functools.partial(_used_in, folder, *use))


def _used_in(folder: Path, total: str, cache: str, shared: str) -> int:
    statistics = _numbers(folder / "memory.stat")
    return int((folder / total).read_text()) - statistics[cache] + statistics.get(shared, 0)


def _used_on_the_machine() -> int:
    found = _numbers("/proc/meminfo")
    return (found["MemTotal:"] - found["MemAvailable:"]) << 10


def _of_slurm() -> Iterator[Limit]:
    """A container may hide the cgroup, and some sites have none, but kill a job whose resident sizes add up to more."""
    with contextlib.suppress(KeyError, ValueError):
        given = os.environ.get("SLURM_MEM_PER_NODE")
        size = int(given or int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"]))
        marks = {os.fsencode(f"{name}={os.environ[name]}") for name in ("SLURM_JOB_ID", "SLURMD_NODENAME")}
        processes = functools.cache(lambda: _processes_with(marks))
        if size:
            yield Limit(size << 20, lambda: sum(map(_resident, processes())))


def _processes_with(variables: set[bytes]) -> set[str]:
    found = {str(os.getpid())}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{process}/environ", "rb") as file:
            if variables <= {*file.read().split(b"\0")}:
                found.add(process)
    return found


def _resident(process: str) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{process}/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return 0


def _numbers(path: str | Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, _lines(Path(path)))}


def _lines(path: Path) -> list[str]:
    return [line for line in os.fsdecode(path.read_bytes()).split("\n") if line]
