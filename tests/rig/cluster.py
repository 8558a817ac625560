"""A real Slurm cluster of a login host and two or three nodes, in namespaces, for the length of a `with` block."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from . import images, site, tools
from .host import Host
from .job import Job
from .scratch import FREEZER, Scratch
from .site import LOGIN, USERS
from .tools import call, need
from .wait import until

FLAVORS = ("22.05-cgroup", "22.05-linuxproc", "24.11-cgroup", "24.11-linuxproc", "26.05-linuxproc")
# One flavor of each.
VERSIONS = FLAVORS[::2]
CONTROLLER_PORT = 6817


class Cluster:
    """`conf` overrides slurm.conf, where None removes a setting. `cred_expire=None` gives Slurm's default.

    With `enroot_on_disk`, a node keeps its containers when it fails. `epilog` is shell text.
    Each node has so many `gpus`: Slurm allocates and binds them, but there is no hardware behind them.
    """

    def __init__(
        self,
        flavor: str = FLAVORS[0],
        conf: Mapping[str, object] | None = None,
        cred_expire: int | None = 5,
        enroot_on_disk: bool = False,
        gpus: int = len(site.GPU_DEVICES),
        epilog: str = "",
        nodes: int = 2,
    ) -> None:
        if flavor not in FLAVORS:
            raise ValueError(f"{flavor!r} is not one of {FLAVORS}")
        self.flavor = flavor
        self.version, self.proctrack = flavor.split("-")
        self.nodes = list(site.NODES[:nodes])
        self.has_pyxis = tools.HAVE_PYXIS and self.version == "22.05"
        self.controller_is_up = False
        self._conf = {"AuthInfo": cred_expire and f"cred_expire={cred_expire}", **(conf or {})}
        self._system = tools.SLURMS.get(self.version)
        self._enroot_on_disk, self._gpus, self._epilog = enroot_on_disk, gpus, epilog
        self._hosts: dict[str, Host] = {}

    def __enter__(self) -> Cluster:
        need(os.geteuid() == 0, "a test cluster needs root")
        need(self.proctrack != "cgroup" or FREEZER.is_dir(), "proctrack/cgroup needs the freezer of cgroup v1")
        need(not tools.TOOLS.is_relative_to("/tmp"), "REQUEUE_TEST_TOOLS is under /tmp, which nodes do not share")
        tools.installed((self._system or Path("/")) / "usr/sbin/slurmctld")
        self.venv = tools.host_venv(root=self._system)
        self.python = self.venv / "bin/python"
        self._scratch = Scratch()
        try:
            self._lay_out(self._scratch.path)
            self._boot(LOGIN)
            self.start_controller()
            for node in self.nodes:
                self._boot(node)
            self._wait_in_service(self.nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for host in self._hosts.values():
            host.power_off()
        self._scratch.remove()
        for host in self._hosts.values():
            host.wait()

    def _lay_out(self, root: Path) -> None:
        self.shared, self.logs, self.enroot_sysconf = root / "shared", root / "logs", root / "enroot"
        for folder in (self.logs, root / "state", self.shared / "disks", *map(self.home, USERS)):
            folder.mkdir(parents=True)
        for source in (tools.CHECKOUT / "examples", tools.CHECKOUT / "tests/workloads"):
            if source.is_dir():
                shutil.copytree(source, self.shared / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        conf = {"ProctrackType": f"proctrack/{self.proctrack}", "StateSaveLocation": root / "state", **self._conf}
        if self._epilog:
            conf["Epilog"] = epilog = root / "epilog"
            epilog.write_text(f"#!/bin/sh\n{self._epilog}\n")
            epilog.chmod(0o755)
        plugin = "disabled" if self._system and self.proctrack == "linuxproc" else "cgroup/v1"
        site.write_etc(root / "etc", self.shared / "home", conf, plugin, self.has_pyxis, self._gpus, self.nodes)
        if tools.HAVE_PYXIS:
            site.write_enroot_sysconf(self.enroot_sysconf)
        call("chmod", "-R", "a+rX", root)
        (root / "etc/munge.key").chmod(0o600)
        self.shared.chmod(0o1777)
        for user, uid in USERS.items():
            os.chown(self.home(user), uid, uid)
        # So that disks mounted later reach hosts that are already up.
        call("mount", "--bind", "--make-shared", self.shared / "disks", self.shared / "disks")

    def _boot(self, name: str) -> None:
        cgroup = self._scratch.cgroup / name if self.proctrack == "cgroup" else None
        if cgroup:
            cgroup.mkdir(parents=True, exist_ok=True)
        host = self._hosts[name] = Host(name, self.logs / f"{name}.log", cgroup)
        if name == LOGIN:
            host.shell("ip link add eth0 type bridge")
        else:
            # The kernel removes a failed node's link only later, so each boot has its own.
            link = f"veth{host.pid}"
            network = ("nsenter", f"--target={self._hosts[LOGIN].pid}", "--net", "ip", "link", "add", link)
            call(*network, "up", "master", "eth0", "type", "veth", "peer", "eth0", "netns", host.pid)
        # A fixed hardware address keeps the neighbours' ARP entries true over a reboot.
        host.shell(f"""
            ip link set eth0 address 02:00:00:00:00:0{site.NUMBERS[name]} up
            ip address add {site.address(name)}/24 dev eth0
            mkdir /run/munge /run/slurmd
            mkdir -m 1777 /run/enroot /run/lock
            umount --lazy /sys/fs/cgroup
            mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
            mount -t overlay -o lowerdir={self._scratch.path}/etc:{self._system or ""}/etc overlay /etc
        """)
        if cgroup:
            host.shell(f"mkdir {FREEZER}; mount -t cgroup -o freezer cgroup {FREEZER}")
        if tools.HAVE_PYXIS:
            host.shell(f"mount --bind {self.enroot_sysconf} {tools.ENROOT_SYSCONF}")
        if self._enroot_on_disk:
            disk = self._scratch.path / f"disk-{name}"
            host.shell(f"mkdir -p -m 1777 {disk}; mount --bind {disk} /run/enroot")
        if self._system:
            # Debian keeps all its programs and libraries in /usr, so this swaps the system and no other path.
            # enroot comes along: unlike pyxis, it is not built for one Slurm.
            host.shell(f"""
                mkdir /run/local; mount --rbind /usr/local /run/local
                mount --bind -o ro {self._system}/usr /usr; hash -r
                {"mount --rbind /run/local /usr/local" if tools.HAVE_PYXIS else ""}
            """)
        files = " ".join(f"--{kind}-file=/run/munge/{kind}" for kind in ("pid", "seed", "log"))
        host.shell(f"munged --force --key-file=/etc/munge.key {files}")
        if name != LOGIN:
            host.daemon(f"slurmd -D -N {name}")

    def _wait_in_service(self, nodes: list[str]) -> None:
        def ready() -> bool:
            states = self.run("sinfo", "-hN", "-p", "main", "-n", ",".join(nodes), "-o", "%T", user="root").stdout
            return bool(states) and set(states.split()) <= {"idle", "mixed", "allocated"}

        until(ready, 90, lambda: f"{nodes} to come up\n{self.daemon_logs()}")

    def daemon_logs(self, lines: int = 25) -> str:
        tails = {log.stem: log.read_text(errors="replace").splitlines()[-lines:] for log in self.logs.iterdir()}
        return "\n".join("\n".join([f"--- {name}", *tail]) for name, tail in sorted(tails.items()))

    def home(self, user: str = "alice") -> Path:
        return self.shared / "home" / user

    def folder(self, user: str = "alice") -> Path:
        """A fresh working folder on the shared file system."""
        path = Path(tempfile.mkdtemp(prefix="work-", dir=self.shared))
        path.chmod(0o755)
        os.chown(path, USERS[user], USERS[user])
        return path

    def command(
        self,
        *argv: object,
        user: str = "alice",
        env: Mapping[str, object] | None = None,
        cwd: Path | None = None,
        node: str = LOGIN,
    ) -> list[str]:
        """The words that run `argv` in the cluster, with none of our own environment."""
        variables = {
            "PATH": f"{self.venv}/bin:{tools.SYSTEM_PATH}",
            "HOME": self.home(user),
            "USER": user,
            "LOGNAME": user,
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": 1,  # The nodes claim far more CPUs than there are.
            **{name: "1" for name in os.environ if name == "PYTEST_VERSION"},  # See quick_imports.py.
            **(env or {}),
        }
        settings = [f"{name}={value}" for name, value in variables.items()]
        enter = self._hosts[node].enter(USERS[user])
        return [*enter, "/usr/bin/env", "-i", f"--chdir={cwd or self.home(user)}", *settings, *map(str, argv)]

    def run(
        self, *argv: object, check: bool = True, input: str = "", timeout: float = 180, **where
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end. `where` is as for `command`."""
        done = subprocess.run(
            self.command(*argv, **where), input=input, capture_output=True, text=True, timeout=timeout, umask=0o022
        )
        if check and done.returncode:
            raise RuntimeError(f"{argv} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def submit(
        self,
        script: str,
        *options: object,
        args: Iterable[object] = (),
        user: str = "alice",
        env: Mapping[str, object] | None = None,
        cwd: Path | None = None,
    ) -> Job:
        """Submit the text of a batch script, from a fresh folder unless `cwd` is given."""
        fresh = self.folder(user)
        path = fresh / "job.sh"
        path.write_text(script)
        path.chmod(0o755)
        env = {"WORKLOADS": self.shared / "workloads", "EXAMPLES": self.shared / "examples", **(env or {})}
        done = self.run("sbatch", "--parsable", *options, path, *args, user=user, env=env, cwd=cwd or fresh)
        return self.job(done.stdout.strip(), cwd or fresh)

    def start(self, body: str, *options: object, agent: str = "", **more) -> Job:
        """Submit `body` with the agent, given the options `agent`, as its interpreter."""
        return self.submit(f"#!/usr/bin/env -S bridge-agent run {agent} -- bash\n{body}\n", *options, **more)

    def preempt(self) -> Job:
        """Take both nodes from the jobs in the partitions low and grace, for an instant."""
        return self.submit("#!/bin/sh\n", "-p", "high", "-N2", "--exclusive", user="bob")

    def job(self, id: int | str, dir: Path) -> Job:
        job = Job(self, id, dir)
        if self.controller_is_up:
            job.output()
        return job

    def container(self, runtime: str, variant: str, *options: str, mount_shared: bool = True) -> str:
        """Shell text that goes between `srun [OPTIONS]` and a command, to run the command in a container."""
        if runtime == "pyxis":
            need(self.has_pyxis, "pyxis is not installed for this Slurm", optional=True)
        return images.container(runtime, variant, options, self.shared, mount_shared)

    def processes(self, user: str | None = "alice") -> list[tuple[int, str, str]]:
        """(id for os.kill, host, command line) of the user's processes, or with None, of everyone's."""
        uid = None if user is None else USERS[user]
        return [(pid, name, words) for name, host in self._hosts.items() for pid, words in host.processes(uid)]

    def node_path(self, name: str, path: str | Path) -> Path:
        return self._hosts[name].path(path)

    def enroot_data(self, node: str, user: str = "alice") -> Path:
        """The folder that holds the user's containers on this node."""
        return self.node_path(node, f"/run/enroot/data-{USERS[user]}")

    def start_controller(self) -> None:
        login = self._hosts[LOGIN]
        login.daemon("slurmctld -D")
        # Slurm's own clients would sleep between their attempts.
        sockets, listening = Path(f"/proc/{login.pid}/net/tcp"), f":{CONTROLLER_PORT:04X} 00000000:0000 0A"
        until(lambda: listening in sockets.read_text(), 90, lambda: f"the controller\n{self.daemon_logs()}")
        self.controller_is_up = True

    def stop_controller(self) -> None:
        """Stop it cleanly, so that it comes back knowing its jobs."""

        def running() -> list[int]:
            return [pid for pid, words in self._hosts[LOGIN].processes(0) if words == "slurmctld -D"]

        os.kill(running()[0], signal.SIGTERM)
        self.controller_is_up = False
        until(lambda: not running(), 90, lambda: f"the controller to stop\n{self.daemon_logs()}")

    def fail_node(self, name: str) -> None:
        self.cut_power(name)
        self.mark_down(name)

    def cut_power(self, name: str) -> None:
        """The node loses its processes, /tmp and /dev/shm. Slurm would notice only after minutes."""
        host = self._hosts.pop(name)
        host.power_off()
        host.wait()

    def mark_down(self, name: str) -> None:
        # A late reply from before the cut undoes DOWN, and Slurm would give the dead node a job. DRAIN outlasts it.
        for state in ("DRAIN", "DOWN"):
            self.run("scontrol", "update", f"NodeName={name}", f"State={state}", "Reason=power cut", user="root")

    def revive_node(self, name: str) -> None:
        def is_sending() -> bool:
            return bool(re.search(r"^Agent (count|queue size): +[1-9]", self.run("sdiag", user="root").stdout, re.M))

        self._boot(name)
        # It is back within seconds, while the order to end its jobs is still on the way. If such a job had started
        # again by the time of the answer, Slurm 22.05 would take the node from it.
        until(lambda: not is_sending(), 90, lambda: f"the controller's messages to arrive\n{self.daemon_logs()}")
        self.run("scontrol", "update", f"NodeName={name}", "State=RESUME", user="root")
        self._wait_in_service([name])

    def small_disk(self, size: int | str) -> Path:
        """A shared file system that anyone can fill. `size` is bytes, or text like "8M"."""
        path = Path(tempfile.mkdtemp(dir=self.shared / "disks"))
        image = self._scratch.path / f"{path.name}.ext4"
        try:
            call("truncate", "--size", size, image)
            call("mkfs.ext4", "-q", "-m0", "-O", "^has_journal", image)
            call("mount", "-o", "loop", image, path)
            (path / "lost+found").rmdir()
        except RuntimeError:  # Many containers have no loop devices.
            call("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
        path.chmod(0o1777)
        return path
