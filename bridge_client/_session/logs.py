"""`Logs`: a fit's logs go on as one over all launches, whether or not a launch has left a checkpoint.

An adapter says where its loggers write, and takes them back there. This remembers those places, has TensorBoard forget
the steps that are trained again, and keeps the fit's W&B run. No error in here ends training.
"""

from __future__ import annotations

import copy
import time
from typing import Any

from bridge_client._session import wandb_runs
from bridge_client._session.adapter import Adapter
from bridge_client._session.connection import Connection
from bridge_client._session.resume import Resume
from bridge_client._state import event_files, journal
from bridge_client._state.best_effort import BestEffort, say_once

PART = "the logs"
_MARK = "logs"


class Logs:
    """On every rank, though only rank 0 has a record."""

    def __init__(self, adapter: Adapter, agent: Connection, rank: int, best_effort: BestEffort) -> None:
        self._adapter, self._agent, self._rank, self._run = adapter, agent, rank, best_effort.run
        self._record: dict[str, Any] | None = None
        self._written: dict[str, Any] | None = None
        # From which time and step this launch trains, and the event files that it has written.
        self._launch: dict[str, Any] | None = None
        self._claimed: tuple[str, bool] | None = None
        self._run(PART, lambda: wandb_runs.belong_to(self))

    @property
    def is_known(self) -> bool:
        """A short fit of a search never learns which it is."""
        return self._agent.is_open and self._rank == 0

    @property
    def places(self) -> Any:
        """What the adapter's `log_places` gave last, or None."""
        return self._kept().get("places")

    @property
    def wandb_run(self) -> str | None:
        return self._kept().get("wandb")

    def is_in_another_wandb_run(self) -> bool:
        """Whether a `wandb.init()` from before the fit was known has missed the fit's run, or has hit another fit's."""
        run = wandb_runs.active()
        if not (self.is_known and run is not None and wandb_runs.was_left_to_us(run.id)):
            return False
        return run.id != self.wandb_run if self.wandb_run else wandb_runs.is_claimed(run.id)

    def training_begins(self, resume: Resume | None) -> None:
        def begin() -> None:
            if self.wandb_run and self.is_in_another_wandb_run():
                say_once(
                    f"warning: this fit has logged to the W&B run {self.wandb_run}, and now logs to a new one, since "
                    "the script, or what it gives wandb.init(), has changed; an id= of your own keeps one run"
                )
            self._take_back(resume)
            self._launch = {"began": time.time(), "step": self._adapter.step, "files": []}
            self._keep()

        self._run(PART, begin)

    def mark(self) -> dict[str, Any]:
        """Among a checkpoint's facts: the launch, and the time up to which its events hold."""
        self._run(PART, self._keep)
        return {_MARK: (self._launch["began"], time.time())} if self._launch else {}

    def training_ended(self) -> None:
        self._run(PART, lambda: self._keep(has_finished=True))

    def _kept(self) -> dict[str, Any]:
        if self._record is None and self.is_known:
            self._record = self._run(PART, lambda: journal.read("fit", self._agent.stage)) or {}
        return self._record if self._record is not None else {}

    def _take_back(self, resume: Resume | None) -> None:
        saved_in, saved_at = resume.facts.get(_MARK, (None, 0)) if resume else (None, 0)
        launches = self._kept().get("launches", [])
        began = [launch["began"] for launch in launches]
        if resume is not None and saved_in not in began:
            return
        # What the script has logged after a fit's end is not trained again, and stays.
        first = began.index(saved_in) + resume.is_reopened if resume else 0
        # A script may also resume by itself, from a checkpoint that the run does not know.
        for launch in (one for one in launches[first:] if resume or one["step"] >= self._adapter.step):
            for path in launch["files"]:
                event_files.set_aside(path, saved_at if launch["began"] == saved_in else launch["began"])

    def _keep(self, has_finished: bool = False) -> None:
        run, record, launch = wandb_runs.active(), self._kept(), self._launch
        if run is not None and self._claimed not in ((run.id, has_finished), (run.id, True)):
            self._claimed = run.id, has_finished
            wandb_runs.claim(*self._claimed)
        if not self.is_known or launch is None:
            return
        for writer in self._adapter.event_writers():
            writer.flush()
            launch["files"] = sorted({*launch["files"], *event_files.of(writer)})
        if launch not in record.setdefault("launches", []):
            record["launches"].append(launch)
        # A logger may close before the fit ends.
        record.update(places=self._adapter.log_places() or self.places, wandb=run.id if run else self.wandb_run)
        if record != self._written and (record["places"] or record["wandb"] or launch["files"]):
            journal.write(record, "fit", self._agent.stage)
            self._written = copy.deepcopy(record)
