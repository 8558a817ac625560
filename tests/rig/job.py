"""A job on a test cluster."""

from __future__ import annotations

import contextlib
import glob
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

from .agent import records
from .wait import until

if TYPE_CHECKING:
    from .cluster import Cluster

# A job that is being requeued reads COMPLETING, REQUEUED or PENDING, never one of these.
FINAL = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "DEADLINE"}
FIELD = re.compile(r"(?:^| +)([A-Z][\w:/]*)=")
NO_TASK_YET = "4294967294"


class Job:
    def __init__(self, cluster: Cluster, id: int | str, dir: Path) -> None:
        self.cluster, self.id, self.dir = cluster, str(id), Path(dir)
        self._output: Path | None = None

    def records(self) -> list[dict[str, str]]:
        """One record for each task of an array, or each part of a heterogeneous job."""
        lines = self.cluster.run("scontrol", "--oneliner", "show", "job", self.id, user="root").stdout.splitlines()
        parts = [FIELD.split(line.strip()) for line in lines if line.strip()]
        return [dict(zip(fields[1::2], fields[2::2])) for fields in parts]

    def record(self) -> dict[str, str]:
        records = self.records()
        return next((record for record in records if record["JobId"] == self.id), records[0])

    def output(self) -> Path:
        """Slurm's output file. Remembered, so that the log can be read while the controller is down."""
        path = self._output or self.dir / self.record().get("StdOut", "/dev/null")
        if NO_TASK_YET not in path.name:
            self._output = path
        return path

    @property
    def log(self) -> str:
        """Of all attempts: the agent moves the earlier ones aside."""
        path = self.output()
        earlier = sorted(path.parent.glob(f"{glob.escape(path.name)}.attempt-*"), key=lambda p: (len(p.name), p.name))
        texts = []
        for one in (*earlier, path):
            with contextlib.suppress(FileNotFoundError):
                texts.append(one.read_text(errors="replace"))
        return "".join(texts)

    def ledger(self, kind: str | None = None) -> list[dict]:
        return records(self.dir, kind)

    def outcomes(self) -> list[str]:
        return [record["outcome"] for record in self.ledger("end")]

    def signal(self, name: str = "USR1", *options: str) -> None:
        """To the tasks, or with `--batch` to the agent."""
        self.cluster.run("scancel", f"--signal={name}", *options, self.id)

    def cancel(self) -> None:
        self.cluster.run("scancel", self.id)

    def ending(self, timeout: float = 300) -> tuple[str, int, int]:
        """State, exit status and restart count, once the job has ended."""
        record = self.wait_end(timeout)
        return record["JobState"], int(record["ExitCode"].split(":")[0]), int(record["Restarts"])

    def wait_for(self, text: str, count: int = 1, timeout: float = 180) -> str:
        """Return the log once it holds `text` at least `count` times."""
        what = f"{text!r} to appear {count} time(s)"
        polls = itertools.count(1)

        def appeared() -> str | None:
            # Seldom, since it asks the controller.
            ended = next(polls) % 20 == 0 and self.cluster.controller_is_up and self._has_ended()
            if (log := self.log).count(text) >= count:
                return log
            assert not ended, self._report(what)
            return None

        return until(appeared, timeout, lambda: self._report(what))

    def _has_ended(self) -> bool:
        return all(record["JobState"] in FINAL for record in self.records())

    def wait_end(self, timeout: float = 300) -> dict[str, str]:
        """Return the record once the job, with all its tasks, has ended for good."""
        until(self._has_ended, timeout, lambda: self._report("the end"))
        return self.record()

    def _report(self, what: str) -> str:
        record = self.record() if self.cluster.controller_is_up else {}
        state = " ".join(f"{key}={record.get(key)}" for key in ("JobState", "Reason", "Restarts", "ExitCode"))
        return f"{what}\n--- job {self.id}: {state}\n{self.log[-8000:]}\n{self.cluster.daemon_logs(8)}"
