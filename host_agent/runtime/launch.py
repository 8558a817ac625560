"""One launch's tasks: starting the command, looking into it when it stands still, and leaving nothing of it."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from bridge_client._protocol import files
from host_agent import log
from host_agent.core import events as e
from host_agent.core.run import Attempt
from host_agent.core.state import Setup
from host_agent.ledger import places
from host_agent.ledger.logs import Logs
from host_agent.runtime import first_error, reports, stacks, timeouts
from host_agent.runtime.mailbox import Answer, Mailbox
from host_agent.runtime.processes import Workload
from host_agent.runtime.reports import Report
from host_agent.scheduler import SchedulerError, srun_lines
from host_agent.scheduler.nodes import Nodes


class Launcher:
    """The launcher decides nothing: each task says what to do. `launch` gives the present one."""

    def __init__(
        self, setup: Setup, launch: Callable[[], Attempt], nodes: Nodes, logs: Logs, run_folder: Path, private: Path
    ) -> None:
        self.workload = Workload()
        self._setup, self._launch, self._nodes, self._logs = setup, launch, nodes, logs
        self._run_folder, self._private = run_folder, private
        self._mail: Mailbox | None = None

    @property
    def reports(self) -> Path:
        return self._run_folder / f"reports-{self._launch().number}-{self._launch().launch}"

    @property
    def mailbox(self) -> Path:
        return self.reports.with_name(self.reports.name.replace("reports", "mail"))

    def start(self, command: Sequence[str], environ: Mapping[str, str], answer: Answer) -> Callable[[], int]:
        """Returns what waits for the command's status."""
        # What the launch before has left beside the socket would be taken for this one's.
        shutil.rmtree(self._private / files.EXIT_RECORDS, ignore_errors=True)
        for path in (*self._private.glob(f"{files.heartbeat('')}*"), self._private / files.LEFT_REQUEST):
            path.unlink(missing_ok=True)
        self.make_folder()
        self._logs.mark()
        self._mail = mail = Mailbox(self.mailbox, self._private, answer)
        with contextlib.ExitStack() as on_error:
            on_error.callback(mail.close)
            (workload := Workload()).start(command, environ)
            on_error.pop_all()
        self.workload = workload

        def wait() -> int:
            status = workload.wait()
            mail.catch_up()
            return status

        return wait

    def close_mailbox(self) -> None:
        if self._mail is not None:
            self._mail.catch_up()
            self._mail.close()

    def make_folder(self) -> None:
        with contextlib.suppress(OSError):
            places.make(self._run_folder.parents[1], self.reports)

    def examine(self, task: e.Examine) -> dict[str, Any]:
        folder, now = self.reports, time.time()
        found = [one for one in reports.read(folder) if one.record.in_loop]
        silent = [one for one in found if not stacks.is_fresh(one, now, now - task.since)]
        busy = any(one.sample.moving and stacks.is_fresh(one, now, now - task.since) for one in found)
        busy = busy or now - self._logs.written_at() < task.output_within
        evidence = "" if task.hung_from is None else self._evidence(found, silent, task.hung_from)
        if task.hung_from is not None and not evidence:
            return {}
        if silent and not (busy and task.spares_the_busy):
            # A signal may cut a system call short, so it is sent only where a rank cannot answer without it.
            with contextlib.suppress(SchedulerError):
                self._nodes.ask_for_stacks(folder)
            found = [one for one in reports.read(folder) if one.record.in_loop]
        last = stacks.behind(found, silent)
        return {
            "busy": busy,
            "evidence": evidence,
            "lines": tuple(stacks.lines(found)),
            "behind": last and (last.record.rank, last.record.node),
        }

    def _evidence(self, found: list[Report], silent: list[Report], hung_from: files.Stance) -> str:
        quiet = {(one.record.node, one.record.pid) for one in silent}
        samples = [one.sample for one in found if (one.record.node, one.record.pid) not in quiet]
        evidence = stacks.evidence(samples, len(silent), hung_from)
        with contextlib.suppress(SchedulerError):
            # Native code that keeps the GIL may be at work, which shows only from outside.
            return evidence if not (evidence and silent) or quiet <= self._nodes.dormant() else ""
        return ""

    def end(self, task: e.EndLaunch, wait_for_pyxis: Callable[[], None], collect: Callable[[], None]) -> dict[str, Any]:
        """`collect` passes on what the clients have left, once they are gone."""
        failure = None
        if task.has_failed:
            # Before our own signals add their errors.
            found, logged = reports.read(self.reports, task.patience), self._logs.tail()
            uncaught = reports.uncaught(self.reports, task.patience / 2)
            records = [one.record for one in found]
            failure = first_error.find(records, logged, task.status, task.handled_at, uncaught, time.time())
            if hang := timeouts.hang_behind(failure, found, logged):
                failure = hang
                for line in stacks.lines([one for one in found if one.sample.taken_at]):
                    log.say(line)
        self.workload.terminate()
        try:
            # Before the kill, since srun's death is one more signal to its step.
            if task.after_pyxis:
                wait_for_pyxis()
        finally:
            self.workload.kill(self._setup.job.ids)
            self.close_mailbox()
        collect()
        output = self._logs.tail() if task.status is not None or task.has_failed else ""
        reports.remove(self.reports)
        with contextlib.suppress(SchedulerError):
            failure = failure and dataclasses.replace(failure, node=self._nodes.name_of(failure.node))
        return {
            "status": srun_lines.first_failure(self._setup.job.ids[0], output),
            "first_task": next(((one.rank, one.node) for one in srun_lines.ended_tasks(output)), (None, "")),
            "step_error": srun_lines.dropped_error(self._setup.script, output),
            "failure": failure,
            "dead_node": srun_lines.dead_node(output),
        }

    def reach_nodes(self, task: e.Probe | e.ClearNodes) -> dict[str, Any]:
        try:
            if isinstance(task, e.Probe):
                self._nodes.probe()
                return {}
            stuck = self._nodes.clear()
        except SchedulerError as error:
            dead = srun_lines.dead_node(str(error))
            return {"nodes_alive": False, "dead_node": dead} if dead else {"nodes_alive": None}
        for left in stuck:
            log.say(f"warning: {left} outlives SIGKILL, so it is stuck in a disk or a driver; tell your administrators")
        # NFS keeps a file for as long as a process has it open.
        reports.remove(self.reports)
        return {"leftovers": bool(stuck or self.workload.living())}
