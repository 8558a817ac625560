"""A temporary folder that goes, with its mounts and the cgroups named after it, even if its owner is killed."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

FREEZER = Path("/sys/fs/cgroup/freezer")

JANITOR = """
read -r _
folder=$1
cgroups() { find /sys/fs/cgroup -type d -name "${folder##*/}" -prune; }
for _ in $(seq 600); do
    for cgroup in $(cgroups); do
        # A suspended job cannot die until it is thawed.
        find "$cgroup" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} ';'
        find "$cgroup" -depth -type d -delete
    done
    findmnt -rno TARGET | grep "^$folder/" | sort -r | xargs -r umount --lazy
    [ -z "$(cgroups)" ] && rm -rf --one-file-system "$folder" && exit
    sleep 0.05
done
exit 1
"""


class Scratch:
    def __init__(self) -> None:
        # Not under /tmp, which each node has for itself.
        self.path = Path(tempfile.mkdtemp(prefix="requeue-rig-", dir="/var/tmp"))
        self.path.chmod(0o755)
        self.cgroup = FREEZER / self.path.name
        self._janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def remove(self) -> None:
        self._janitor.stdin.close()
        if self._janitor.wait():
            raise RuntimeError(f"could not remove {self.path} or its cgroups")
