"""Where a run's time went. Each second from its first start to its last record is counted once."""

from __future__ import annotations

import enum
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from host_agent.core import records as r
from host_agent.core.run import Run
from host_agent.ledger import jsonl, places
from host_agent.ledger.control_files import FRESH_SECONDS, ControlFiles


class Use(enum.Enum):
    TRAINING = "training that was kept"
    SAVING = "saving"
    LOST = "training that was lost"
    RESTARTING = "shutting down and starting again"
    QUEUED = "waiting in the queue"
    SCRIPT = "the script's first start, and its work outside training"
    IDLE = "ended, until someone took it up again; not counted"


def of(state_dir: Path, run: Run, read: Iterable[object] | None = None) -> dict[Use, float]:
    """`read` are the entries of its ledger, where they have been read already."""
    status, last = ControlFiles(state_dir, run.id).status(), run.attempts[-1] if run.attempts else None
    heard = status.time if status and last and not last.end and status.attempt == last.number else 0.0
    hung = heard - status.progressed_at if heard and status and status.doing == "hung" and status.progressed_at else 0.0
    entries = read or jsonl.entries(places.run_folder(state_dir, run.id))
    records = (one for one in entries if isinstance(one, r.Record))
    spent = account(records, heard - hung, is_alive=time.time() - heard < FRESH_SECONDS)
    return {**spent, Use.LOST: spent[Use.LOST] + hung}


def share(spent: Mapping[Use, float]) -> float | None:
    total = sum(spent.values()) - spent[Use.IDLE]
    return round(spent[Use.TRAINING] / total, 4) if spent[Use.TRAINING] or spent[Use.LOST] else None


def lost(spent: Mapping[Use, float]) -> float:
    """What a run that nothing disturbed would not have spent."""
    return sum(spent[use] for use in (Use.SAVING, Use.LOST, Use.RESTARTING, Use.QUEUED))


def account(records: Iterable[r.Record], heard: float = 0.0, is_alive: bool = False) -> dict[Use, float]:
    """`heard` is the time of the last status of an attempt that has no end."""
    accounts = _Accounts()
    for record in records:
        accounts.enter(record)
    accounts.pass_time(heard)
    accounts.end_launch(Use.TRAINING if is_alive else Use.LOST, Use.SCRIPT)
    accounts.spent[Use.TRAINING] += sum(seconds for spans in accounts.kept.values() for _, seconds in spans)
    return accounts.spent


class _Accounts:
    def __init__(self) -> None:
        self.spent = dict.fromkeys(Use, 0.0)
        # By stage: spans of training, each with the step of the checkpoint that holds it. A resume from an earlier
        # step loses them after all.
        self.kept: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        # By open stage, the seconds that are in no checkpoint; and those in which no stage was open.
        self._unsaved: dict[str, float] = {}
        self._outside, self._outside_is = 0.0, Use.SCRIPT
        self._now, self._job = math.inf, ""
        self._end: r.End | None = None
        # When its owner took the run up after that end.
        self._resumed_at: float | None = None
        self._is_stopping = False
        # Between the latest saves of a program that makes them by itself.
        self._interval = math.inf

    def pass_time(self, until: float) -> None:
        seconds, self._now = max(0.0, until - self._now), until if self._now == math.inf else max(self._now, until)
        if self._unsaved:
            self._unsaved[next(reversed(self._unsaved))] += seconds
        else:
            self._outside += seconds

    def end_launch(self, unsaved_is: Use, outside_is: Use) -> None:
        self.spent[unsaved_is] += sum(self._unsaved.values())
        self._unsaved, self._is_stopping = {}, False
        self._book_outside(outside_is, then=Use.RESTARTING)

    def enter(self, record: r.Record) -> None:
        if isinstance(record, r.Start):
            return self._start(record)
        # What follows an attempt's end was added from a login node.
        if self._end is None:
            self.pass_time(r.seconds(record.time))
        if isinstance(record, (r.Client, r.Claim)):
            # What such a program did after its last save was its end, and no lost work.
            self._outside += self._unsaved.pop(r.OWN_STAGE, 0.0)
            self._book_outside(self._outside_is, then=self._outside_is)
        elif isinstance(record, r.Training):
            self._book_outside(self._outside_is, then=Use.SCRIPT)
            self._lose(record.stage, beyond=record.step)
            self._unsaved.setdefault(record.stage, 0.0)
        elif isinstance(record, r.OwnSave):
            self._saved_by_itself(record)
        elif isinstance(record, r.Checkpoint):
            self._saved(record)
        elif isinstance(record, r.Stop):
            self._is_stopping = True
        # At a stop, a loop that ends without a save has most likely failed in it.
        elif isinstance(record, r.Done) and record.stage in self._unsaved and not self._is_stopping:
            self.kept[record.stage].append((math.inf, self._unsaved.pop(record.stage)))
        elif isinstance(record, r.Request):
            self._book_outside(self._outside_is, then=Use.RESTARTING)
            self.spent[Use.RESTARTING] += self._unsaved.pop(record.stage, 0.0)
        elif isinstance(record, r.Failure):
            # A loop that raises is noted as done.
            self._lose(record.stage, beyond=1e300)
            self._outside_is = Use.RESTARTING
        elif isinstance(record, r.Decision):
            finished = record.outcome is r.Outcome.FINISHED
            self.end_launch(Use.TRAINING if finished else Use.LOST, Use.SCRIPT if finished else self._outside_is)
        elif isinstance(record, r.End):
            self._book_outside(Use.SCRIPT if record.outcome is r.Outcome.FINISHED else Use.RESTARTING, Use.RESTARTING)
            self._end, self._resumed_at = record, None
        elif isinstance(record, r.Successor) and self._end:
            self._resumed_at = r.seconds(record.time)

    def _start(self, start: r.Start) -> None:
        began, is_first = r.seconds(start.time), not self._job
        goes_on = self._end.outcome in r.GOING_ON if self._end else start.job == self._job
        if self._end is None and goes_on:
            # It was killed, and trained for nothing until Slurm put it back in the queue.
            self.pass_time(min(began, start.queued_at or 0.0))
        self.end_launch(Use.LOST, Use.RESTARTING)
        # The ledger of an earlier release does not say when the job was submitted.
        queued_at = start.queued_at or (0.0 if goes_on else began)
        if self._end and self._end.held:
            # It was in the queue all the while. Nothing says when it was released, if that was by hand.
            queued_at = self._resumed_at or began
        self.pass_time(began if is_first else min(began, queued_at))
        # Slurm's clean-up, or the wait for a person.
        is_ours = goes_on and (start.job == self._job or not start.queued_at or self._outside < 60)
        self._book_outside(Use.RESTARTING if is_ours else Use.IDLE, then=Use.QUEUED)
        self.pass_time(began)
        self._book_outside(Use.QUEUED, then=Use.SCRIPT if is_first else Use.RESTARTING)
        self._job, self._end = start.job, None

    def _saved(self, checkpoint: r.Checkpoint) -> None:
        seconds = self._unsaved.get(checkpoint.stage)
        if seconds is None:
            # A shell script does not say when its training begins, so that counts from its first call.
            seconds, self._outside, self._outside_is = self._outside, 0.0, Use.SCRIPT
        # What was trained during a background write is in the next checkpoint.
        since = min(seconds, checkpoint.background_seconds)
        saving = min(seconds - since, checkpoint.held_up_seconds)
        self.spent[Use.SAVING] += saving
        self.kept[checkpoint.stage].append((checkpoint.step or 0, seconds - since - saving))
        self._unsaved[checkpoint.stage] = since
        if checkpoint.final or (self._is_stopping and checkpoint.stall_seconds is None):
            del self._unsaved[checkpoint.stage]
            self._outside_is = Use.SCRIPT if checkpoint.final else Use.RESTARTING

    def _saved_by_itself(self, save: r.OwnSave) -> None:
        """Only its saves show. Of the time before a launch's first, one interval is taken to be training."""
        if save.is_beside_a_loop:
            return
        if save.stage not in self._unsaved and save.interval is None and self._outside > self._interval:
            self.spent[self._outside_is] += self._outside - self._interval
            self._outside = self._interval
        self._interval = save.interval or self._interval
        self._saved(save)

    def _lose(self, stage: str, beyond: float) -> None:
        self.spent[Use.LOST] += sum(seconds for step, seconds in self.kept[stage] if step > beyond)
        self.kept[stage] = [span for span in self.kept[stage] if span[0] <= beyond]

    def _book_outside(self, use: Use, then: Use) -> None:
        self.spent[use] += self._outside
        self._outside, self._outside_is = 0.0, then
