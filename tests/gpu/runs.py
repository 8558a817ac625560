"""Runs a script of `workloads`, with the agent or alone, from a checkout that need not be installed."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.rig import tools

WORKLOADS = Path(__file__).with_name("workloads")
SCRIPTS = {"lightning": "fit.py", "hugging_face": "trainer.py", "loop": "loop.py", "resumable": "resumable.py"}
# As in workloads/plan.py.
TURN, LAST_STEP = 5, 12
_MODULE, _MAIN = re.search(r'bridge-agent = "(.+):(.+)"', (tools.CHECKOUT / "pyproject.toml").read_text()).groups()
_AGENT = (sys.executable, "-c", f"import {_MODULE}; {_MODULE}.{_MAIN}()")
# The tests may themselves be running in a job, under an agent, or under a launcher.
_INHERITED = re.compile(r"SLURM_|REQUEUE_BRIDGE_|TORCHELASTIC_|MASTER_|OMPI_|PMI_|(\w+_)?(RANK|WORLD_SIZE)$")


class Run:
    """One that has ended."""

    def __init__(self, folder: Path, status: int) -> None:
        self.folder, self.status = folder, status
        self.log = (folder / "log").read_text(errors="replace")

    def records(self, name: str, attempt: int | str = "*", launch: int | str = "*") -> list[dict]:
        """What the script has noted under that name, in order."""
        files = sorted(self.folder.glob(f"{name}-{attempt}-{launch}.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]

    def steps(self, attempt: int | str = "*", launch: int | str = "*") -> list[dict]:
        return self.records("steps", attempt, launch)

    @property
    def turn(self) -> int:
        """Of a script that was told to wait for periodic saves."""
        assert (self.folder / "turn").exists(), f"too few periodic saves:\n{self.log}"
        return int((self.folder / "turn").read_text())

    def expect(self, pattern: str) -> None:
        assert re.search(pattern, self.log), f"no {pattern!r} in:\n{self.log}"


class Runner:
    """Each run has a folder of its own. `deadline` is a time of `time.monotonic`."""

    def __init__(self, device: str, folder: Path, deadline: float) -> None:
        self.device, self.folder, self._deadline = device, folder, deadline
        # How many of the visible GPUs a run sees.
        self.gpus = 1
        self._count = 0

    def script(self, framework: str, *options: str) -> list[str]:
        return [sys.executable, str(WORKLOADS / SCRIPTS[framework]), f"--device={self.device}", *options]

    def undisturbed(self, command: list[str]) -> Run:
        """With no agent."""
        return self._run(command, (0,))

    def rehearse(self, command: list[str], *options: str, statuses: tuple[int, ...] = (0,)) -> Run:
        """The script asks for its own stop, so that it comes at a known step."""
        return self._run([*_AGENT, "rehearse", "--stop-after=never", *options, "--", *command], statuses)

    def _run(self, command: list[str], statuses: tuple[int, ...]) -> Run:
        environ = self._environ(str(WORKLOADS / SCRIPTS["hugging_face"]) in command)
        self._count += 1
        (folder := self.folder / f"run-{self._count}").mkdir()
        with open(folder / "log", "a") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            run = Run(folder, process.wait(max(0, self._deadline - time.monotonic())))
        except subprocess.TimeoutExpired:
            pytest.fail(f"the time is up, in:\n{Run(folder, -1).log}", pytrace=False)
        finally:
            _end(process)
        assert run.status in statuses, f"status {run.status}:\n{run.log}"
        return run

    def _environ(self, needs_transformers: bool) -> dict[str, str]:
        environ = {name: value for name, value in os.environ.items() if not _INHERITED.match(name)}
        paths = [str(tools.CHECKOUT), *filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))]
        if needs_transformers and not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
            # Where `make test` keeps them. They are built for its own Python.
            has_extras = tools.EXTRAS.exists() and Path(sys.prefix).resolve() == tools.VENV.resolve()
            tools.need(has_extras, f"{sys.executable} lacks transformers, or the accelerate that its Trainer needs")
            paths.append(str(tools.EXTRAS))
        gpus = ",".join(environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: self.gpus])
        return {
            **environ,
            "PYTHONPATH": os.pathsep.join(paths),
            # Hugging Face would spread the model over all that it sees.
            "CUDA_VISIBLE_DEVICES": gpus if self.device == "cuda" else "",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            # Even a group of one listens.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_RAS_ENABLE": "0",
            # The runs of a test share it, and so the kernels that the first has chosen by timing them.
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }


def _end(process: subprocess.Popen) -> None:
    """SIGTERM comes first, so that the agent ends its workload, which would otherwise keep the GPU."""
    process.terminate()
    try:
        process.wait(40)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
