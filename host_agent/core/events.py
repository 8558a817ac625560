"""What the driver tells the machine (events), and what the machine asks of the driver (effects).

A `Timer` is an event once its time has come. `calls` has the clients' events, and the replies.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Union

from bridge_client._protocol.files import Stance
from bridge_client._protocol.work import Work
from host_agent.core.calls import Call, Reply
from host_agent.core.job import Job
from host_agent.core.records import Failure, OwnSave, Record
from host_agent.core.wholeness import Hope

# The same on every Unix.
SIGKILL, SIGTERM = 9, 15


@dataclass(frozen=True)
class Begun:
    logs: Mapping[str, str]
    version: str
    # The run's owner stopped it while this job waited.
    is_stopped: bool = False
    state_dir: str = ""
    array: list[int] | None = None


@dataclass(frozen=True)
class StopCommand:
    """From the run's owner: save, and do not continue until it is resumed."""


@dataclass(frozen=True)
class SaveCommand:
    """From the run's owner: save, and train on. Each gets one `SaveAnswer`, unless the attempt ends first."""

    name: str


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Exited:
    status: int
    # Of this attempt. This event may come when the next has begun.
    launch: int = 1


@dataclass(frozen=True)
class LoopGone:
    """It raised, or its process died. `by_itself` says that no signal can have been the cause."""

    claim: str
    by_itself: bool = False


@dataclass(frozen=True)
class Died:
    """A process that had a loop has ended badly, whatever the script makes of that."""

    how: str
    claim: str = ""
    in_loop: bool = False
    # The script's own handler for this signal ended it.
    signal: int = 0
    is_warning: bool = False
    # It is not dead yet, but the script has ended without it.
    left_running: bool = False


@dataclass(frozen=True)
class Beat:
    """A loop has got on."""

    claim: str
    work: Work
    step: int | None = None


@dataclass(frozen=True)
class Watched:
    """A look at the matches of `--checkpoints`. `saved_at` is the end of the newest save that seems whole."""

    is_writing: bool = False
    has_changed: bool = False
    saved_at: float = 0.0
    interval: float | None = None
    doubt: str = ""


@dataclass(frozen=True)
class Found:
    """A save of the program's own is whole; or with a `hope`, it is the launch's last and may be."""

    save: OwnSave
    hope: Hope | None = None


@dataclass(frozen=True)
class Left:
    """The look at the matches after the launch. `newest` is where the newest whole save lies."""

    newest: str = ""
    doubt: str = ""
    has_changed: bool = False


@dataclass(frozen=True)
class Suspended:
    """The agent has not run for this long, as under `scontrol suspend`."""

    seconds: float


class Timer(enum.Enum):
    POLL = "ask Slurm about the job"
    ANSWER = "Slurm has not said what a SIGTERM or the clock means"
    MARGIN = "the time limit is near"
    NO_CLIENT = "a client should have called by now, or a checkpoint have come"
    GRACE = "the workload should have exited by now"
    LAST_MOMENT = "the job is about to end"
    RETRY = "try Slurm again, or end the pause before a launch"
    HANG = "no loop has got on for too long"


@dataclass(frozen=True)
class Complaint:
    """What `nvidia-smi` has against the job's GPUs on a node."""

    node: str
    text: str
    # They answer, but something else is using them.
    is_occupied: bool = False
    # It had the same against them before the launch.
    is_old: bool = False


@dataclass(frozen=True)
class Answer:
    """What came of a `Task`. Each task gets one, and fills in its own fields."""

    task: Task
    error: str = ""
    # Trying again will not help. Any other failed task may still have taken effect.
    refused: bool = False
    # StartLaunch: the exit status for its error. EndLaunch: that of the task which failed first.
    status: int | None = None
    job: Job | None = None
    # Look: srun is running. AwaitPyxis: pyxis was at work. Examine: a rank is at work.
    busy: bool = False
    # Prepare: all is kept that `bridge-agent resume` needs.
    can_resume: bool = False
    # ClearNodes and Probe: None where nothing shows it.
    nodes_alive: bool | None = True
    # EndLaunch: srun's complaint about a step whose status the script has dropped.
    step_error: str = ""
    # EndLaunch: the rank and the node of the task that failed first.
    first_task: tuple[int | None, str] = (None, "")
    follow_up: str = ""
    # EndLaunch: the first error. It, ClearNodes and Probe: a node that does not answer. ClearNodes: a process is left.
    failure: Failure | None = None
    dead_node: str = ""
    leftovers: bool = False
    # Examine: what shows that no rank will ever get on.
    evidence: str = ""
    # Examine: the ranks' stacks, and the rank that the others wait for, with its node.
    lines: tuple[str, ...] = ()
    behind: tuple[int, str] | None = None
    # CheckGpus.
    complaints: tuple[Complaint, ...] = ()
    # Place: all the nodes to exclude; empty where the job cannot do without them.
    excluded: str = ""


@dataclass(frozen=True)
class Task:
    """An effect that takes time, or can fail."""


@dataclass(frozen=True)
class Prepare(Task):
    try_follow_up: bool


@dataclass(frozen=True)
class Look(Task):
    """Read the job's record."""

    asked_at: float


@dataclass(frozen=True)
class EndLaunch(Task):
    after_pyxis: bool
    # Look for the first error, for so long, knowing the command's status and until when the script has dealt with any.
    has_failed: bool
    patience: float
    status: int | None
    handled_at: float


@dataclass(frozen=True)
class Examine(Task):
    """Gather the stacks of a launch that has stood still since then."""

    since: float
    # Send no signal while a rank is at work, since the launch will then get more time.
    spares_the_busy: bool = False
    # A program with no client is at work if the job's log has grown within so many seconds.
    output_within: float = 0.0
    # Before the usual limit: the stance of the ranks that would make it a hang already.
    hung_from: Stance | None = None


class Probe(Examine):
    """Only find out whether all nodes are alive."""


class ClearNodes(Task):
    """Kill what is left of the launch on all nodes."""


class CheckGpus(Task):
    """Ask on all nodes whether the job's GPUs answer and are free."""


@dataclass(frozen=True)
class Place(Task):
    """Find out whether the job could start without these nodes, which have commas between them."""

    node: str


@dataclass(frozen=True)
class Exclude(Task):
    """From a job that has been requeued."""

    nodes: str


@dataclass(frozen=True)
class RequeueJob(Task):
    past_limit: bool = False
    held: bool = False


class Hold(Task):
    """A job that Slurm has requeued by itself."""


@dataclass(frozen=True)
class Submit(Task):
    """A follow-up job, held. Like `Release` and `Discard`, it is safe to repeat."""

    dependency: str
    excluded: str = ""


@dataclass(frozen=True)
class Release(Task):
    """The follow-up, which also gets the jobs that wait for this one."""

    # What has befallen the job since may call for another.
    dependency: str
    stays_held: bool = False


@dataclass(frozen=True)
class SignalSteps(Task):
    number: int


class Discard(Task):
    pass


class StartLaunch(Task):
    pass


class AwaitPyxis(Task):
    pass


@dataclass(frozen=True)
class SetWait(Task):
    """The wait after a requeue."""

    seconds: float


class Do(enum.Enum):
    NOTIFY = "send --notify-signal to the processes that handle it"
    TERMINATE = "send SIGTERM to a workload that has no steps"
    SYNC = "wait a moment for the ledger to reach the disk"
    KEEP_LOGS = "move the logs aside, since Slurm truncates them when it starts the job again"
    RESTORE_LOGS = "move them back"
    COPY_LOGS = "keep their ends beside the ledger, in case the user requeues the job"
    POINT_TO_LOGS = "leave a line where they were"


@dataclass(frozen=True)
class Say:
    line: str


@dataclass(frozen=True)
class SaveAnswer:
    name: str
    path: str = ""
    problem: str = ""


@dataclass(frozen=True)
class Alert:
    """For `--alert`, as JSON."""

    fields: Mapping[str, object]


_OfTheWorkload = Union[Exited, LoopGone, Died, Beat, Call, Watched, Found, Left]
Event = Union[Begun, StopCommand, SaveCommand, Signal, Suspended, Timer, Answer, _OfTheWorkload]
# A record is written to the ledger, and a reply goes to the call that was the event.
Effect = Union[Task, Do, Say, SaveAnswer, Alert, Record, Reply]
