"""Slow disks, by the kernel's own throttle. It holds for any program, and costs no CPU."""

import contextlib
import os
import re
import threading
from pathlib import Path

from tests.rig.scratch import Scratch
from tests.rig.tools import call

BLKIO = Path("/sys/fs/cgroup/blkio")


class Throttle:
    """Holds for all the processes that this thread starts within its `with` block, together."""

    def __enter__(self):
        if not os.access(BLKIO, os.W_OK):
            raise RuntimeError(f"cannot write to {BLKIO}; this needs root, and the blkio controller of cgroup v1")
        with contextlib.ExitStack() as stack:
            self._scratch, thread = Scratch(), str(threading.get_native_id())
            stack.callback(self._scratch.remove)
            home = re.search(r":blkio:/(.*)", Path("/proc/thread-self/cgroup").read_text())[1]
            self._cgroup = BLKIO / self._scratch.path.name
            self._cgroup.mkdir()
            (self._cgroup / "tasks").write_text(thread)
            stack.callback((BLKIO / home / "tasks").write_text, thread)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def limit(self, disk, bytes_per_second):
        """With `sync`, a save pays for its bytes whether or not it calls fsync."""
        call("mount", "-o", "remount,sync", disk)
        device = disk.stat().st_dev
        rule = f"{os.major(device)}:{os.minor(device)} {bytes_per_second}"
        (self._cgroup / "blkio.throttle.write_bps_device").write_text(rule)

    def disk_in_memory(self, size, bytes_per_second):
        """So that no other disk slows it, nor it another."""
        memory, disk = self._scratch.path / "memory", self._scratch.path / "disk"
        memory.mkdir()
        disk.mkdir()
        call("mount", "-t", "tmpfs", "tmpfs", memory)
        call("truncate", "--size", size, memory / "image")
        call("mkfs.ext4", "-q", "-m0", "-O", "^has_journal", memory / "image")
        call("mount", "-o", "loop,discard", memory / "image", disk)
        disk.chmod(0o1777)
        self.limit(disk, bytes_per_second)
        return disk


def lead_checkpoints_to(disk, cluster, folder):
    """The client takes a loop device for one node's own, and so saves into the state folder."""
    cluster.run("mkdir", folder / ".requeue-bridge")
    cluster.run("ln", "-s", disk, folder / ".requeue-bridge/checkpoints")
