"""Reaches the workload's processes on all of the job's nodes, wherever in a container or a session they have gone."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from bridge_client._protocol import environment
from host_agent.core.job import TIMEOUT_SECONDS, Job
from host_agent.scheduler.slurm import Slurm

# In bash: the agent's Python may not run on every node. A process is ours if it has the path of our socket, unless it
# belongs to a job that was submitted from inside.
_FIND = r"""
PATH=/usr/sbin:/usr/bin:/sbin:/bin mark=$1 ids=$2 left=()
find_ours() {
    ours=
    for file in $(grep -lsazxF -- "$mark" /proc/[0-9]*/environ "$@"); do
        pid=${file#/proc/}
        grep -sazE '^SLURM_JOB_ID=' "$file" | grep -qazvxE "SLURM_JOB_ID=($ids)" || ours+=" ${pid%%/*}"
    done
}
"""
# A process loses its environment as soon as its first thread begins to exit (PF_EXITING, 4 in its flags), but keeps its
# files, and so its ports and its GPU, until the last thread has finished. One that no thread shows to be ours any more
# gets the same time to go, but may be another job's, and is not reported.
_CLEAR = r"""
find_dying() {
    dying=() threads=() nameless=0
    for file in $(grep -lsE "^Uid:\s$UID\s" /proc/[0-9]*/status); do
        stat=
        read -rd '' stat 2>/dev/null <"${file%us}"
        fields=(${stat##*) })
        if ((fields[6] & 4)) && [[ ${fields[0]} != [ZX] || ${fields[17]} -gt 1 ]]; then
            dying[${stat%% *}]=1 threads+=("${file%status}"task/*/environ)
            grep -qsa . "${file%status}"task/*/environ || nameless=1
        fi
    done
}
for ((SECONDS = 0; SECONDS < 9; )); do
    find_dying
    find_ours "${threads[@]}"
    # Again, for one that has begun to exit between the two looks.
    find_dying
    [[ $ours ]] && kill -KILL $ours 2>/dev/null
    for pid in "${!left[@]}"; do [[ ${dying[pid]} ]] || unset 'left[pid]'; done
    for pid in $ours; do left[pid]=1; done
    ((${#left[@]} + nameless)) || exit 0
    sleep 0.1
done
((${#left[@]} == 0)) || echo "process ${!left[*]} on ${SLURMD_NODENAME:-$HOSTNAME}"
"""
# A network file system would keep what the handlers write on this node for half a minute.
_STACKS = r"""
find_ours
kill -URG $ours 2>/dev/null
sleep 0.5
sync -- "$3/${SLURMD_NODENAME:-$HOSTNAME}"-* 2>/dev/null
exit 0
"""
# A process is dormant if it is stopped, or if its first thread sleeps on a lock while the others do next to nothing.
# It knows itself by its last id, that of its container.
_DORMANT = r"""
measure() {
    stat= status=
    read -rd '' stat </proc/$1/stat
    read -rd '' status </proc/$1/status
    fields=(${stat##*) })
    ticks=$((fields[11] + fields[12])) wakes=${status#*voluntary_ctxt_switches}
} 2>/dev/null
find_ours
for pid in $ours; do measure $pid; ticks_of[pid]=$ticks wakes_of[pid]=$wakes; done
sleep 2
for pid in $ours; do
    measure $pid
    how=awake
    if [[ $wakes == "${wakes_of[pid]}" ]] && ((ticks - ticks_of[pid] < 20)) && ! grep -qs ') D ' /proc/$pid/task/*/stat
    then
        [[ ${fields[0]} == T ]] || grep -qs futex /proc/$pid/wchan && how=dormant
    fi
    own=$(grep -s ^NSpid /proc/$pid/status || echo " $pid")
    echo "$how ${SLURMD_NODENAME:-$HOSTNAME} ${own##*[[:space:]]}"
done
"""
# The link's own mode says how the file was opened.
_WRITTEN = r"""
find /proc/[0-9]*/fd -maxdepth 1 -type l -perm -u+w -lname '/*' -xtype f -exec stat -Lc %i -- {} + 2>/dev/null
exit 0
"""


class Nodes:
    """Each method raises `SchedulerError` where a node cannot be reached."""

    def __init__(self, slurm: Slurm | None, job: Job, socket: Path) -> None:
        self._slurm, self._job, self._socket = slurm, job, socket

    def probe(self) -> None:
        if self._slurm:
            self._slurm.run_on_nodes(["/bin/true"], self._job)

    def clear(self) -> list[str]:
        """Kill them, so that ports and GPUs are free. Returns those that will not die."""
        return self._run(_CLEAR).splitlines()

    def name_of(self, host: str) -> str:
        """Slurm's name for a host of the job. A container may hide that, and a log may show no host at all."""
        if self._slurm is None or len(self._job.ids) > 1:
            return host
        if self._job.nodes == 1:
            return os.environ.get("SLURMD_NODENAME", host)
        names = self._slurm.names_in(os.environ.get("SLURM_JOB_NODELIST", "")) if "." in host else []
        return next((name for name in names if host.startswith(f"{name}.")), host)

    def ask_for_stacks(self, reports: Path) -> None:
        self._run(_STACKS, str(reports))

    def dormant(self) -> set[tuple[str, int]]:
        """The node and the id of each process that does nothing. Two containers may have the same id."""
        seen = re.findall(r"(?m)^(\w+) (\S+) (\d+)$", self._run(_DORMANT))
        awake = {(node, int(pid)) for how, node, pid in seen if how == "awake"}
        return {(node, int(pid)) for _, node, pid in seen} - awake

    def open_for_writing(self) -> set[int]:
        """The inodes of the files that this user's processes hold so."""
        return {int(word) for word in self._run(_WRITTEN).split() if word.isdecimal()}

    def _run(self, body: str, *more: str) -> str:
        mark = f"{environment.SOCKET}={self._socket}"
        # With -p, bash takes no functions, options or start-up file from the user's environment.
        argv = ["/bin/bash", "-pc", _FIND + body, "bridge-agent", mark, "|".join(self._job.ids), *more]
        if self._slurm:
            return self._slurm.run_on_nodes(argv, self._job)
        return os.fsdecode(subprocess.run(argv, capture_output=True, timeout=TIMEOUT_SECONDS).stdout)
