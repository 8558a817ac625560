"""The real agent without Slurm, around a command that only waits, so that a test can act as the workload."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from .wait import until

BIN = Path(sys.executable).parent
# Publishes its environment, then exits with the status that it reads.
PUPPET = 'env -0 > env.tmp && mv env.tmp "env-$REQUEUE_BRIDGE_ATTEMPT" && read -r status && exit "$status"'
# The tests themselves may be running in a job, or under an agent.
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "REQUEUE_BRIDGE_"))}
CLEAN.update(PATH=f"{BIN}:{os.environ['PATH']}", OMP_NUM_THREADS="1")
# On a busy machine, a library's import may take longer than a rehearsal waits.
CLEAN.update(REQUEUE_BRIDGE_START_WITHIN="10m")
# PyTorch's store listens on every address, so its users get a network of their own.
OFFLINE = ("unshare", "--map-current-user", "--keep-caps", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")


def run(*argv, cwd=None, env=None, **options) -> subprocess.CompletedProcess[str]:
    """A command with the product on its PATH."""
    words = list(map(str, argv))
    return subprocess.run(words, cwd=cwd, env={**CLEAN, **(env or {})}, capture_output=True, text=True, **options)


def records(folder: Path, kind: str | None = None) -> list[dict]:
    """The ledger of every run under a working folder, in order."""
    files = sorted(folder.glob(".requeue-bridge/runs/*/attempt-*.jsonl"))
    found = [json.loads(line) for path in files for line in path.read_text().split("\n")[:-1]]
    return [record for record in found if kind in (None, record["type"])]


def delete_state(folder: Path) -> None:
    """Moves it away first: a live agent writes its status there, which would keep a folder from becoming empty."""
    shutil.rmtree((folder / ".requeue-bridge").rename(folder / "deleted"))


class Agent:
    def __init__(self, folder: Path, *options: str, command=("bash", "-c", PUPPET), env=None) -> None:
        self.folder, self.attempt = folder, 1
        with open(folder / "agent.log", "a") as log:
            self.process = subprocess.Popen(
                [
                    BIN / "bridge-agent",
                    "rehearse",
                    "--stop-after=never",
                    "--finish",
                    *options,
                    "--",
                    *map(str, command),
                ],
                cwd=folder,
                env={**CLEAN, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
            )

    @property
    def log(self) -> str:
        return (self.folder / "agent.log").read_text()

    def wait_for(self, text: str, count: int = 1, timeout: float = 180) -> None:
        until(lambda: self.log.count(text) >= count, timeout, lambda: f"{text!r} in:\n{self.log}")

    @property
    def whole_environ(self) -> dict[str, str]:
        path = self.folder / f"env-{self.attempt}"
        until(path.exists, 60, lambda: f"attempt {self.attempt}:\n{self.log}")
        return dict(entry.split("=", 1) for entry in path.read_text().split("\0") if entry)

    @property
    def environ(self) -> dict[str, str]:
        """What the agent has set for the current attempt."""
        return {name: value for name, value in self.whole_environ.items() if name.startswith("REQUEUE_BRIDGE_")}

    def call(self, *words, env=None) -> subprocess.CompletedProcess[str]:
        return run("bridge-requeue", *words, cwd=self.folder, env={**self.environ, **(env or {})})

    def warn(self) -> None:
        count = self.log.count("stop due")
        assert self.environ
        self.process.send_signal(signal.SIGUSR1)
        self.wait_for("stop due", count + 1)

    def exit(self, status: int) -> None:
        assert self.environ
        self.process.stdin.write(f"{status}\n")
        self.process.stdin.flush()
        self.attempt += 1

    def wait(self) -> int:
        until(lambda: self.process.poll() is not None, 300, lambda: f"the agent to end:\n{self.log}")
        return self.process.returncode

    def finish(self, status: int = 0) -> int:
        self.exit(status)
        return self.wait()

    def records(self, kind: str | None = None) -> list[dict]:
        return records(self.folder, kind)

    def close(self) -> None:
        self.process.stdin.close()
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
