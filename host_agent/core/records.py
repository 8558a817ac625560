"""The ledger's records. Their fields are its format: add one only with a default, and never rename one."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone


def seconds(time: str) -> float:
    """A record's time, since 1970."""
    return datetime.fromisoformat(time.replace("Z", "+00:00")).timestamp()


def time_of(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Outcome(enum.Enum):
    FINISHED = "finished"
    REQUEUEING = "requeueing"
    REQUEUED = "requeued"
    RELAUNCHED = "relaunched"
    FOLLOWED = "followed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    TERMINATED = "terminated"
    FAILED = "failed"
    UNFINISHED = "unfinished"
    CAPPED = "capped"
    STALLED = "stalled"
    NOT_STARTED = "not started"
    NOT_CONTINUED = "not continued"


# After these, Slurm starts the next attempt.
GOING_ON = (Outcome.REQUEUED, Outcome.FOLLOWED)


class Progress(str, enum.Enum):
    """What of a fit counts as progress in an attempt."""

    STEPS = "steps"
    END = "end"
    NOTHING = "nothing"


class Fault(enum.Enum):
    EXCEPTION = "exception"
    SIGNAL = "signal"
    HANG = "hang"
    # A deliberate one.
    EXIT = "exit"


@dataclass(frozen=True)
class Record:
    time: str


@dataclass(frozen=True)
class Start(Record):
    run: str
    attempt: int
    job: str
    name: str
    restarts: int
    # From each of the job's logs to where it is kept.
    logs: Mapping[str, str]
    version: str
    # A digest of the batch script and the command.
    script: str = ""
    # From the end of the attempt before until Slurm had put the job back in the queue.
    cleanup_seconds: float | None = None
    # When the job entered the queue, in seconds since 1970.
    queued_at: float | None = None
    # These tell the job from another that has the same id.
    cluster: str = ""
    work_dir: str = ""
    # Tells the ledger from a copy of it.
    state_dir: str = ""
    # Of the job's array: the count of tasks, the first and the last index, and the step. Slurm soon forgets them.
    array: Sequence[int] | None = None


@dataclass(frozen=True)
class Client(Record):
    loop: bool


@dataclass(frozen=True)
class Training(Record):
    stage: str
    step: int
    # Earlier agents wrote no `Done`.
    end_is_noted: bool = False


@dataclass(frozen=True)
class Done(Record):
    """The stage's loop ran to its end, or left by an exception of its own."""

    stage: str
    ran_to_its_end: bool = False


@dataclass(frozen=True)
class Claim(Record):
    stage: str
    identity: str


class Rival(Claim):
    """A loop that came too late for the stage."""


@dataclass(frozen=True)
class Fit(Record):
    """One fit's fingerprint, in the fields of the protocol's Fingerprint, and the stage that it got."""

    name: str
    marks: Mapping[str, str]
    data: Mapping[str, str]
    hints: Mapping[str, str]
    kin: str
    samples: int
    stage: str = ""
    # The stage of the fit's first version: an edit makes a new stage in the same family.
    family: str = ""
    counts: Progress = Progress.STEPS
    # It ran beside a fit that nothing tells from it.
    twins: bool = False
    # Format 2 had none of these, and every later fingerprint has a command.
    command: Mapping[str, str] = field(default_factory=dict)
    loops: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, str] = field(default_factory=dict)
    # The variables that had changed by themselves when it resumed.
    drifts: list[str] = field(default_factory=list)
    # As in the protocol's Match.
    then_draws: str = ""


@dataclass(frozen=True)
class Checkpoint(Record):
    """After `stage`, the fields of the protocol's Checkpoint."""

    stage: str
    path: str
    step: int | None = None
    final: bool = False
    save_seconds: float | None = None
    fingerprint: str = ""
    note: str = ""
    next_batch: str = ""
    size: int = 0
    stopped_early: bool = False
    diverged: bool = False
    stall_seconds: float | None = None
    older_step: int | None = None

    @property
    def key(self) -> str:
        """A later one with the same key replaces it."""
        return self.path

    @property
    def held_up_seconds(self) -> float:
        return (self.save_seconds or 0.0) if self.stall_seconds is None else self.stall_seconds

    @property
    def background_seconds(self) -> float:
        """Training went on for so long before this record. Those steps are not in the checkpoint."""
        return max(0.0, (self.save_seconds or 0.0) - self.held_up_seconds)

    @property
    def taken_at(self) -> float:
        """When training was at its step, in seconds since 1970."""
        return seconds(self.time) - self.background_seconds


# The stage of what a program saves by itself, and the mark of a digest that has left no byte out.
OWN_STAGE, ALL_BYTES = "(program)", "="


@dataclass(frozen=True)
class OwnSave(Checkpoint):
    """A match of `--checkpoints` that is whole. Its time is that of its last write.

    Its fingerprint is of its files' names, sizes and times, and `content` is of their ends.
    """

    modified_ns: int = 0
    content: str = ""
    # A folder may also hold what this save has not written.
    files_written: int = 0
    bytes_written: int = 0
    # From the launch's save before it, or for the first, from the launch's start.
    interval: float | None = None
    since_launch: float | None = None
    # The longest that a recent save has lain still and then gone on.
    pause: float = 0.0
    # Then the loop's own checkpoints are the run's progress.
    is_beside_a_loop: bool = False

    @property
    def key(self) -> str:
        """The agent's copy outlasts what the path holds."""
        return f"{self.path}@{self.fingerprint}"

    def repeats(self, other: OwnSave) -> bool:
        return self.content.startswith(ALL_BYTES) and (self.path, self.content) == (other.path, other.content)


@dataclass(frozen=True)
class Rewind(Record):
    """The stage goes on from the checkpoint with this key, and not from a later one. With none, from its start."""

    stage: str
    path: str
    # The step of the checkpoint whose weights were the first not to be finite, if that is the cause.
    diverged_at: int | None = None


@dataclass(frozen=True)
class Unsaved(Record):
    """A save has failed."""

    stage: str
    why: str


@dataclass(frozen=True)
class Batch(Record):
    stage: str
    next_batch: str


@dataclass(frozen=True)
class Best(Record):
    """The checkpoint that the script itself holds to be the stage's best."""

    stage: str
    path: str


@dataclass(frozen=True)
class Once(Record):
    """A command of `bridge-requeue once` has succeeded. The key is a digest, since its words may hold a secret."""

    name: str
    key: str


@dataclass(frozen=True)
class Stop(Record):
    reason: str
    maybe_grace: bool = False


@dataclass(frozen=True)
class Request(Record):
    stage: str
    step: int | None = None


@dataclass(frozen=True)
class Decision(Record):
    outcome: Outcome
    why: str
    stalled: bool = False
    save_seconds: float | None = None
    wait_seconds: float | None = None
    exit_seconds: float | None = None
    # The attempt's longest waits between safe points. Earlier agents kept only `wait_seconds`.
    waits: Sequence[float] | None = None
    # The longest that each kind of work has taken, in seconds.
    paces: Mapping[str, float] | None = None
    # The stage whose loop a crash has broken, and which the run must get back to.
    cut_off: str | None = None


class Relaunch(Decision):
    """Ends a launch, and begins the attempt's next."""


@dataclass(frozen=True)
class Failure(Record):
    """The first error of a launch."""

    fault: Fault
    text: str
    rank: int | None = None
    node: str = ""
    step: int | None = None
    stage: str = ""
    # Of a deliberate exit.
    status: int | None = None
    # Ranks on other nodes had the same error.
    shared: bool = False

    def __str__(self) -> str:
        who = "the workload" if self.rank is None else f"rank {self.rank}"
        where = f" on {self.node}" * bool(self.node) + f" at step {self.step}" * (self.step is not None)
        return f"{who}{where}: {self.text}"


@dataclass(frozen=True)
class Successor(Record):
    """The job that has the run next. After a resume, it may be the same one."""

    follow_up: str


@dataclass(frozen=True)
class End(Record):
    outcome: Outcome
    status: int
    why: str
    final: bool
    # After a stop: the job, or its follow-up, waits in the queue, and goes on when it is released.
    held: bool = False
