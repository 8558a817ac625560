"""One launch's tasks: starting the command, looking into it when it stands still, and leaving nothing of it."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from bridge_client._protocol import files
from host_agent import log
from host_agent.core import events as e
from host_agent.core import timing
from host_agent.core.records import Failure, Fault
from host_agent.core.state import State
from host_agent.delivery.pyxis import Pyxis
from host_agent.ledger.logs import Logs
from host_agent.runtime import first_error, reports, stacks
from host_agent.runtime.mailbox import Answer, Mailbox
from host_agent.runtime.processes import Workload
from host_agent.scheduler import SchedulerError, srun_lines
from host_agent.scheduler.cluster import TIMEOUT_SECONDS
from host_agent.scheduler.nodes import Nodes


class Launcher:
    """`state` gives the machine's latest."""

    def __init__(
        self, state: Callable[[], State], nodes: Nodes, pyxis: Pyxis, logs: Logs, run_folder: Path, private: Path
    ) -> None:
        self.workload = Workload()
        self._state, self._nodes, self._pyxis, self._logs = state, nodes, pyxis, logs
        self._run_folder, self._private = run_folder, private
        self._mail: Mailbox | None = None

    @property
    def reports(self) -> Path:
        attempt = self._state().run.attempts[-1]
        return self._run_folder / f"reports-{attempt.number}-{attempt.launch}"

    @property
    def mailbox(self) -> Path:
        return self.reports.with_name(self.reports.name.replace("reports", "mail"))

    def start(self, command: Sequence[str], environ: Mapping[str, str], answer: Answer) -> Callable[[], int]:
        """Returns what waits for the command's status."""
        # What the launch before has left beside the socket would be taken for this one's.
        shutil.rmtree(self._private / files.EXIT_RECORDS, ignore_errors=True)
        for path in (*self._private.glob(f"{files.lifeline('')}*"), self._private / files.LEFT_REQUEST):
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
            self.reports.mkdir(parents=True, exist_ok=True)

    def examine(self, task: e.Examine) -> dict[str, Any]:
        if isinstance(task, e.Probe):
            return self._reach_nodes(clears=False)
        folder, now = self.reports, time.time()
        found = [one for one in reports.read(folder) if one.facts.in_loop]
        silent = [one for one in found if not stacks.is_fresh(one, now, now - task.since)]
        busy = any(one.facts.moving and stacks.is_fresh(one, now, now - task.since) for one in found)
        if silent and not (busy and self._state().setup.settings.hang_timeout is None):
            # A signal may cut a system call short, so it is sent only where a rank cannot answer without it.
            with contextlib.suppress(SchedulerError):
                self._nodes.ask_for_stacks(folder)
            found = [one for one in reports.read(folder) if one.facts.in_loop]
        last = stacks.behind(found, silent)
        return {
            "busy": busy,
            "lines": tuple(stacks.lines(found)),
            "behind": last and (last.facts.rank, last.facts.node),
        }

    def end(self, task: e.EndLaunch, collect: Callable[[], None]) -> dict[str, Any]:
        """`collect` passes on what the clients have left, once they are gone."""
        state = self._state()
        # Before our own signals add their errors.
        failure = self._first_error() if task.has_failed else None
        self.workload.terminate()
        try:
            # Before the kill, since srun's death is one more signal to its step.
            if task.after_pyxis:
                self._pyxis.after_stop(self.can_wait, self._state().can_start_steps)
        finally:
            self.workload.kill(state.job.ids)
            self.close_mailbox()
        collect()
        output = self._logs.tail() if self._state().launch.status is not None or task.has_failed else ""
        cause = failure or state.launch.failure
        clears = state.setup.settings.recover and cause is not None and cause.fault is not Fault.EXIT
        nodes = self._reach_nodes(clears) if clears or task.probe_nodes else {}
        reports.remove(self.reports)
        return {
            "status": srun_lines.first_failure(state.job.ids[0], output),
            "step_error": srun_lines.dropped_error(state.setup.script, output),
            "failure": failure,
            "dead_node": srun_lines.dead_node(output),
            **nodes,
        }

    def can_wait(self, seconds: float = 0.0) -> bool:
        return timing.can_wait(self._state(), time.time() + seconds)

    def _first_error(self) -> Failure | None:
        launch = self._state().launch
        found = reports.read(self.reports) if self.can_wait(TIMEOUT_SECONDS) else reports.read(self.reports, 0.5)
        return first_error.find(
            [one.facts for one in found], self._logs.tail(), launch.status, launch.deaths.handled_at
        )

    def _reach_nodes(self, clears: bool) -> dict[str, Any]:
        if not (self._state().can_start_steps and self.can_wait(TIMEOUT_SECONDS)):
            return {"leftovers": True}
        try:
            if not clears:
                self._nodes.probe()
                return {}
            for left in (stuck := self._nodes.clear()):
                log.say(
                    f"warning: {left} outlives SIGKILL, so it is stuck in a disk or a driver; tell your administrators"
                )
        except SchedulerError as error:
            dead = srun_lines.dead_node(str(error))
            return {"nodes_alive": False, "dead_node": dead} if dead else {"nodes_alive": None}
        return {"leftovers": bool(stuck or self.workload.living())}
