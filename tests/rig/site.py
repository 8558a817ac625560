"""The configuration of a test cluster: files that are laid over each host's /etc."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .tools import ENROOT_SYSCONF, PYXIS

LOGIN = "login"
NODES = ("node1", "node2", "node3")
# Slurm wants a device for each GPU, and never opens it.
GPU_DEVICES = ("/dev/full", "/dev/random", "/dev/urandom", "/dev/zero")
NUMBERS = {name: number for number, name in enumerate((LOGIN, *NODES), 1)}
USERS = {"root": 0, "alice": 20001, "bob": 20002}

SLURM_CONF = {
    "ClusterName": "test",
    "SlurmctldHost": LOGIN,
    "SlurmUser": "root",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdPidFile": "/run/slurmd.pid",
    "SlurmdSpoolDir": "/run/slurmd",
    "SlurmdParameters": "config_overrides",
    "TaskPlugin": "task/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 1000,
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "KillWait": 10,
    "MinJobAge": 3600,
    "ReturnToService": 2,
}

PARTITIONS = {
    "main": "Default=YES PriorityTier=1 PreemptMode=OFF",
    "low": "PriorityTier=1 PreemptMode=REQUEUE",
    "grace": "PriorityTier=1 PreemptMode=REQUEUE GraceTime=20",
    "high": "PriorityTier=2 PreemptMode=OFF",
}


def address(host: str) -> str:
    """On the cluster's own bridge, which has no route to anywhere else."""
    return f"10.0.0.{NUMBERS[host]}"


def write_etc(
    etc: Path, homes: Path, conf: dict[str, object], cgroup_plugin: str, pyxis: bool, gpus: int, names: list[str]
) -> None:
    nodes = ",".join(names)
    slurm = [f"{key}={value}" for key, value in {**SLURM_CONF, **conf}.items() if value is not None]
    slurm += ["GresTypes=gpu"] * bool(gpus)
    slurm.append(f"NodeName={nodes} CPUs=8 RealMemory=64000" + f" Gres=gpu:{gpus}" * bool(gpus))
    slurm += [f"PartitionName={name} Nodes={nodes} {options}" for name, options in PARTITIONS.items()]
    files = {
        "passwd": [f"{name}:x:{uid}:{uid}::{homes / name}:/bin/bash" for name, uid in USERS.items()]
        + ["nobody:x:65534:65534::/:/bin/false"],
        "group": [f"{name}:x:{uid}:" for name, uid in USERS.items()] + ["tty:x:5:", "nogroup:x:65534:"],
        # torch warns when it finds no name for the IPv6 form of an address.
        "hosts": ["127.0.0.1 localhost"] + [f"{p}{address(name)} {name}" for p in ("", "::ffff:") for name in NUMBERS],
        "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
        # Container runtimes mount these two, so they must exist.
        "hostname": [],
        "resolv.conf": [],
        "slurm/slurm.conf": slurm,
        "slurm/gres.conf": [f"Name=gpu File={device}" for device in GPU_DEVICES[:gpus]],
        "slurm/cgroup.conf": [f"CgroupPlugin={cgroup_plugin}"],
        "slurm/plugstack.conf": [f"required {PYXIS}"] if pyxis else [],
    }
    (etc / "slurm").mkdir(parents=True)
    for name, lines in files.items():
        (etc / name).write_text("".join(f"{line}\n" for line in lines))
    (etc / "munge.key").write_bytes(os.urandom(128))


def write_enroot_sysconf(folder: Path) -> None:
    shutil.copytree(ENROOT_SYSCONF, folder)
    # The nodes run no system log, and enroot insists on its socket under --container-unshare=ipc.
    devices = folder / "hooks.d/10-devices.sh"
    devices.write_text("".join(line for line in devices.read_text().splitlines(True) if "/dev/log" not in line))
    with (folder / "enroot.conf").open("a") as conf:
        for kind in ("RUNTIME", "CACHE", "DATA"):
            conf.write(f"ENROOT_{kind}_PATH /run/enroot/{kind.lower()}-${{UID}}\n")
        conf.write("ENROOT_MAX_PROCESSORS 2\n")
