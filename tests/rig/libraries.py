"""The scripts in tests/workloads/libraries, run with the step probe: alone, or disturbed under the agent."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from pathlib import Path

from . import tools
from .agent import OFFLINE, records, run

WORKLOADS = tools.CHECKOUT / "tests/workloads"
# For the scripts that need other folders than the libraries'. torchmetrics imports whatever it finds, which is slow.
PACKAGES = {
    "resnet_ddp.py": [tools.TORCHVISION],
    # Only the first folder's datasets can hash a table.
    "sentence_pairs.py": [tools.FINE_TUNING, tools.EXTRAS, tools.LIBRARIES],
}
NO_TELEMETRY = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclasses.dataclass
class Outcome:
    """What a script left in its folder, and in its log."""

    folder: Path
    log: str = dataclasses.field(repr=False)

    @property
    def result(self) -> dict:
        return json.loads((self.folder / "result.json").read_text())

    def batches(self, attempt: int | None = None) -> list[dict]:
        """Each batch that was trained, in order: its `fit` in the process from 1; `step`, `epoch`, `batch` from 0."""
        found = [json.loads(line) for line in (self.folder / "batches.jsonl").read_text().splitlines()]
        return [batch for batch in found if attempt in (batch.pop("attempt"), None)]

    def resumes(self) -> list[tuple[int, str]]:
        """The step of each resume, and how it went in the log's words."""
        lines = re.findall(r"resumed at step (\d+) from \S+[,;] (exactly|approximate: .*)$", self.log, re.MULTILINE)
        return [(int(step), how) for step, how in lines]

    def resume(self) -> str:
        """How the only resume went, in the log's words. It must have begun where the first attempt ended."""
        lines = self.resumes()
        assert [step for step, _ in lines] == [self.batches(1)[-1]["step"] + 1], self.log
        return lines[0][1]


def alone(folder: Path, script: str, *arguments: str) -> Outcome:
    return _run(folder, (), script, arguments, {})


def upset(folder: Path, script: str, upsets: str) -> Outcome:
    """Stopped and crashed as tests/workloads/probe/upsets.py reads `upsets`, and run to its end."""
    agent = ("bridge-agent", "rehearse", "--finish", "--recover", "--stop-after=never", "--")
    outcome = _run(folder, agent, script, (), {"PROBE_AT": "0", "UPSETS": upsets})
    ends = [record["outcome"] for record in records(folder, "end")]
    assert ends == ["requeued"] * upsets.count("stop") + ["finished"], outcome.log
    return outcome


def stopped(folder: Path, script: str, *arguments: str, at: int, env: dict[str, str] | None = None) -> Outcome:
    """Warned during the process's `at`-th batch, requeued once, and run to its end."""
    agent = ("bridge-agent", "rehearse", "--finish", "--stop-after=never", "--")
    outcome = _run(folder, agent, script, arguments, {"PROBE_AT": str(at), **(env or {})})
    assert [record["outcome"] for record in records(folder, "end")] == ["requeued", "finished"], outcome.log
    return outcome


def _run(folder: Path, agent: tuple[str, ...], script: str, arguments: tuple[str, ...], env: dict[str, str]) -> Outcome:
    packages = map(tools.installed, PACKAGES.get(script, [tools.LIBRARIES]))
    paths = (os.environ.get("PYTHONPATH"), *packages, WORKLOADS / "probe")
    env = {
        **NO_TELEMETRY,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PROBE_LOG": str(folder / "batches.jsonl"),
        "HOME": str(folder),
        # torchmetrics imports matplotlib, which takes seconds to list the fonts in a new home.
        "MPLCONFIGDIR": str(folder.parent / "matplotlib"),
        # litdata empties these, and by default all processes of the machine share them.
        "DATA_OPTIMIZER_CACHE_FOLDER": str(folder / "cache/chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(folder / "cache/data"),
        **env,
    }
    done = run(*OFFLINE, *agent, sys.executable, WORKLOADS / "libraries" / script, *arguments, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return Outcome(folder, done.stderr)
