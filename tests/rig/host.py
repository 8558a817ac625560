"""A pretend machine: a set of Linux namespaces that lasts no longer than the process that made it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from .tools import SYSTEM_PATH

NAMESPACES = ("--pid", "--mount", "--net", "--uts", "--ipc")
PRIVATE = ("/run", "/tmp", "/dev/shm")


class Host:
    """Its init is a shell that reads from our pipe. When the pipe closes, the kernel kills all that is inside."""

    def __init__(self, name: str, log: Path, cgroup: Path | None = None, private: tuple[str, ...] = PRIVATE) -> None:
        self.name, self._log = name, log
        argv = ["unshare", *NAMESPACES, "--fork", "--propagation=slave", "bash", "-eu"]
        if cgroup:
            # Joined first, so that it becomes the root of the new cgroup namespace.
            argv = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec unshare --cgroup "$@"', str(cgroup), *argv]
        with log.open("a") as errors:
            self._init = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd="/",
                env={"PATH": SYSTEM_PATH},
                umask=0o022,
                start_new_session=True,
            )
        # Until it is mounted again, /proc gives the ids that the outside uses.
        self.pid = int(self._ask('read -r pid _ </proc/self/stat; echo "$pid"'))
        self._namespaces = _namespaces(self.pid)
        self.shell(f"""
            mount -t proc proc /proc
            for folder in {" ".join(private)}; do mount -t tmpfs tmpfs $folder; done
            chmod 755 /run
            echo {name} >/proc/sys/kernel/hostname
            ip link set lo up
        """)

    def _ask(self, script: str) -> str:
        self._init.stdin.write(script + "\n")
        self._init.stdin.flush()
        if answer := self._init.stdout.readline():
            return answer
        raise RuntimeError(f"{self.name} failed in:\n{script}\n{self._log.read_text()[-2000:]}")

    def shell(self, script: str) -> None:
        """Have init run a script, whose failure ends the host."""
        self._ask(f"{{ {script}\n}} </dev/null >&2; echo done")

    def daemon(self, command: str) -> None:
        # A shell's background jobs ignore SIGINT and SIGQUIT, and Slurm's jobs would inherit that.
        self.shell(f"setsid env --default-signal {command} &")

    def enter(self, uid: int = 0) -> list[str]:
        """The words that make a command run here."""
        return ["nsenter", f"--target={self.pid}", *NAMESPACES, f"--setuid={uid}", f"--setgid={uid}"]

    def path(self, path: str | Path) -> Path:
        return Path(f"/proc/{self.pid}/root") / Path(path).relative_to("/")

    def processes(self, uid: int | None = None) -> list[tuple[int, str]]:
        """The outside id and the command line of each live process."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                # A container may leave one of the namespaces, but not all.
                if self._namespaces & _namespaces(folder.name):
                    owner = int((folder / "status").read_text().split("\nUid:")[1].split()[0])
                    words = (folder / "cmdline").read_text(errors="replace").replace("\0", " ").strip()
                    if words and uid in (None, owner):
                        found.append((int(folder.name), words))
        return sorted(found)

    def power_off(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._init.stdin.close()

    def wait(self) -> None:
        self._init.wait(60)
        self._init.stdout.close()


def _namespaces(pid: int | str) -> set[str]:
    return {os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("pid", "net", "uts")}
