"""What a run's records add up to."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from host_agent import ledger
from host_agent.errors import AgentError
from host_agent.ledger import Record
from host_agent.policy import Measured

# Of each stage, a client is offered this many checkpoints to fall back on.
_OFFERED = 64
_RECENT_SAVES = 5
_RECENT_ATTEMPTS = 3


@dataclass
class AttemptRecords:
    number: int
    # The first record of each type.
    first: dict[str, Record] = field(default_factory=dict)
    # The last word on how it ended: the `end` record, else the `decision`.
    end: Record = field(default_factory=dict)
    last_checkpoint: Record = field(default_factory=dict)
    stop: Record = field(default_factory=dict)
    progressed: bool = False
    maybe_grace: bool = False
    # The `fit` records, by stage.
    fits: dict[str, Record] = field(default_factory=dict)

    @property
    def start(self) -> Record:
        return self.first.get("start", {})


class Run:
    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.attempts: list[AttemptRecords] = []
        self.reports_steps = False
        # By stage: the identity of the loop that owns it, and those of the loops that came too late.
        self.owners: dict[str, str] = {}
        self.rivals: dict[str, set[str]] = defaultdict(set)
        # By stage: the fit that its checkpoints are of, and the size of its final one.
        self.fits: dict[str, Record] = {}
        self.final_sizes: dict[str, int] = {}
        self._saved_in: dict[str, int] = {}
        self._stages: dict[str, dict[str, Record]] = defaultdict(dict)
        self._steps: dict[str, int] = {}
        self._saves: list[float] = []

    @classmethod
    def load(cls, state_dir: Path, run_id: str) -> Run:
        run = cls(run_id)
        folder = ledger.run_folder(state_dir, run_id)
        for number, records in ledger.read(folder):
            run.attempts.append(AttemptRecords(number))
            try:
                for record in records:
                    run.apply(record)
            except (KeyError, TypeError) as error:
                raise AgentError(
                    f"attempt {number} in {folder} has a damaged record ({error}); restore that file or delete the line"
                ) from None
        return run

    def apply(self, record: Record) -> None:
        """Add a record of the latest attempt. Unknown types and fields change nothing."""
        attempt, kind = self.attempts[-1], record["type"]
        attempt.first.setdefault(kind, record)
        if kind == "stop":
            attempt.stop = record
            attempt.maybe_grace |= bool(record.get("maybe_grace"))
        if kind == "claim":
            self.owners[record["stage"]] = record["identity"]
            self.rivals[record["stage"]].discard(record["identity"])
        if kind == "rival":
            self.rivals[record["stage"]].add(record["identity"])
        if kind in ("decision", "end"):
            attempt.end = {**attempt.end, **record}
        if kind == "fit":
            self._add_fit(attempt, record)
        if kind in ("checkpoint", "request"):
            self._add_progress(attempt, record)
        if kind == "checkpoint":
            self._add_checkpoint(attempt, record)
        if kind == "batch":
            self.newest(record["stage"])["next_batch"] = record["next_batch"]
        if kind in ("checkpoint", "decision") and record.get("save_seconds") is not None:
            self._saves.append(record["save_seconds"])

    def _add_fit(self, attempt: AttemptRecords, record: Record) -> None:
        stage = record["stage"]
        attempt.fits[stage] = record
        if not self.newest(stage):
            self.fits[stage] = record
        elif stage in self.fits:
            # The marks stay those of the checkpoint, until this fit has saved one of its own.
            self.fits[stage] = {**self.fits[stage], "hints": record["hints"]}

    def _add_progress(self, attempt: AttemptRecords, record: Record) -> None:
        stage, step = record["stage"], record.get("step")
        ended = bool(record.get("final")) and not self.newest(stage).get("final")
        advanced = record["type"] == "checkpoint" if step is None else step > self._steps.get(stage, 0)
        if step is not None:
            self.reports_steps, self._steps[stage] = True, step
        # Work that starts over in every attempt would otherwise be requeued to the cap.
        counts = attempt.fits.get(stage, {}).get("counts", "steps")
        attempt.progressed |= (ended and counts != "nothing") or (advanced and counts == "steps")

    def _add_checkpoint(self, attempt: AttemptRecords, record: Record) -> None:
        stage = record["stage"]
        attempt.last_checkpoint, self._saved_in[stage] = record, len(self.attempts) - 1
        if stage in attempt.fits:
            self.fits[stage] = attempt.fits[stage]
        if record.get("final"):
            self.final_sizes[stage] = record.get("size", 0)
        # A path that is written again holds only its newest content.
        offered = self._stages[stage]
        offered.pop(record["path"], None)
        offered[record["path"]] = record
        if len(offered) > _OFFERED:
            del offered[next(iter(offered))]

    def saved_stages(self) -> int:
        return len(self._saved_in)

    def finished_since(self, stage: str) -> bool:
        """Whether the run has finished since the stage's newest checkpoint."""
        since = self.attempts[self._saved_in.get(stage, len(self.attempts)) :]
        return any(attempt.end.get("outcome") == "finished" for attempt in since)

    def checkpoints(self, stage: str) -> list[Record]:
        """Newest first, by the ledger's order."""
        return list(reversed(self._stages.get(stage, {}).values()))

    def newest(self, stage: str) -> Record:
        return next(reversed(self._stages.get(stage, {}).values()), {})

    def last_checkpoint(self) -> Record:
        return next((attempt.last_checkpoint for attempt in reversed(self.attempts) if attempt.last_checkpoint), {})

    def measured(self) -> Measured:
        ends = [attempt.end for attempt in self.attempts[-_RECENT_ATTEMPTS - 1 :]]
        return Measured(
            save=max(self._saves[-_RECENT_SAVES:], default=None),
            wait=max((end.get("wait_seconds") or 0.0 for end in ends), default=0.0),
            exit=max((end.get("exit_seconds") or 0.0 for end in ends), default=0.0),
        )

    def earlier_counts(self) -> tuple[int, int]:
        """Requeues, and stalled attempts in a row, before this attempt. A restart by the user resets both."""
        requeues = stalled = 0
        progressed = False
        for attempt in reversed(self.attempts[:-1]):
            if attempt.end.get("final"):
                break
            requeues += 1
            progressed |= attempt.progressed
            stalled += not progressed and bool(attempt.end.get("stalled"))
        return requeues, stalled
