"""One start of the batch script: its job, its run, and how the run can go on."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from host_agent import ledger, log, slurm
from host_agent.follow_up import FollowUp
from host_agent.job import Job, Scheduler, Site
from host_agent.policy import PREEMPTIONS, Cause
from host_agent.run import AttemptRecords, Run
from host_agent.settings import Settings


class Attempt:
    def __init__(self, settings: Settings, scheduler: Scheduler, job: Job, state_dir: Path, run: Run) -> None:
        self.settings = settings
        self.scheduler = scheduler
        # The job's record when the attempt began, and when its end last moved.
        self.job = self.latest = job
        self.slurm_answered = True
        self.run = run
        self.number = run.attempts[-1].number + 1 if run.attempts else 1
        self.follow_up: FollowUp | None = None
        self.follow_up_problem = ""
        self.ledger = ledger.Writer(ledger.run_folder(state_dir, run.id), self.number)
        self.logs = {path: f"{path}.attempt-{self.number}" for path in log.output_files()}
        self._log_began = log.length()
        self._site: Future[Site] = ThreadPoolExecutor(1).submit(scheduler.site)
        run.attempts.append(AttemptRecords(self.number))

    def write(self, kind: str, **fields: Any) -> None:
        self.run.apply(self.ledger.append(kind, **fields))

    def site(self) -> Site:
        """Slurm's defaults, where the controller has not said."""
        known = wait([self._site], 0.5).done and self._site.exception() is None
        return self._site.result() if known else Site()

    def by_requeue(self, cause: Cause | None) -> bool:
        # Slurm requeues a preempted job by itself, and a follow-up would then wait on it for ever.
        wanted = self.settings.via != "follow-up" or cause in PREEMPTIONS
        return cause is Cause.REQUEUED or (self.job.requeueable and wanted and cause is not Cause.EVICTED)

    def obstacle(self, cause: Cause | None) -> str:
        """Why the run cannot be continued; empty if it can."""
        return "" if self.by_requeue(cause) else self.follow_up_problem

    def warning_killed_a_task(self) -> bool:
        return slurm.step_died_of(self.settings.warning_signal, self.job.ids[0], log.tail(self._log_began))

    def keep_logs(self) -> None:
        """Slurm truncates the log when it starts the job again."""
        if not (os.environ.get("SLURM_OPEN_MODE", "").startswith("a") or self.site().appends_logs):
            log.move(self.logs)

    def may_be_restarted(self) -> bool:
        """Whether Slurm may start this job again, although nobody asks it to."""
        own = (attempt for attempt in self.run.attempts if attempt.start.get("job") == self.job.target)
        return self.job.requeueable and any(one.maybe_grace for one in own) and self.site().restarts_after_grace

    def restore_logs(self) -> None:
        log.move({kept: path for path, kept in self.logs.items()})
