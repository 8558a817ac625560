"""The phases of an attempt, the moves between them, and all that the machine knows."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge_client._protocol.match import Match
from bridge_client._protocol.work import Work
from host_agent.core.events import Complaint, Died, Effect, Found, Say, Task
from host_agent.core.job import BatchScript, Cause, Job, Site
from host_agent.core.records import Failure, Outcome, Record, time_of
from host_agent.core.run import Run
from host_agent.settings import Settings


class Phase(enum.Enum):
    PREPARING = "checking that the run can go on"
    LAUNCHING = "starting the command"
    RUNNING = "the workload runs"
    STOPPING = "a stop is due, and loops save"
    ORPHANED = "a signal killed the script, but its loop may still save"
    EXITING = "the workload has --exit-grace to exit"
    AWAITING_PYXIS = "pyxis may finish"
    TEARING_DOWN = "ending what is left of the launch"
    CLEARING = "probing the nodes, or killing what is left on them"
    DECIDING = "asking Slurm what became of the job"
    INSPECTING = "asking whether the GPUs answer and are free"
    PLACING = "asking whether the job can do without a node"
    PAUSING = "waiting for a port, or for Slurm"
    CHECKING = "making sure that the job was not cancelled"
    REQUEUEING = "scontrol requeue"
    CONFIRMING = "reading the restart count"
    SUBMITTING = "submitting a held follow-up job"
    SETTLING = "setting the wait or the hold, or releasing or discarding the follow-up"
    DONE = "the agent exits"


P = Phase
# No other move is possible. docs/contributing.md shows this table as a diagram.
MOVES = {
    P.PREPARING: {P.LAUNCHING: "ready", P.CHECKING: "stopped", P.DONE: "it cannot"},
    P.LAUNCHING: {P.RUNNING: "started", P.DONE: "cannot start"},
    P.RUNNING: {P.STOPPING: "stop due", P.EXITING: "request", P.ORPHANED: "killed", P.TEARING_DOWN: "exit"},
    P.STOPPING: {P.EXITING: "saved, or nothing to save", P.ORPHANED: "killed", P.TEARING_DOWN: "exit, or out of time"},
    P.ORPHANED: {P.TEARING_DOWN: "no loop left, or out of time"},
    P.EXITING: {P.AWAITING_PYXIS: "grace over", P.ORPHANED: "killed", P.TEARING_DOWN: "exit, or out of time"},
    P.AWAITING_PYXIS: {P.EXITING: "waited"},
    P.TEARING_DOWN: {P.DECIDING: "all gone", P.CLEARING: "it failed"},
    P.CLEARING: {P.DECIDING: "known"},
    P.DECIDING: {
        P.CHECKING: "continue, or hold",
        P.LAUNCHING: "recover",
        P.INSPECTING: "it failed on GPUs",
        P.PLACING: "bad node",
        P.PAUSING: "too soon",
        P.DONE: "finished, or give up",
    },
    P.INSPECTING: {P.DECIDING: "known"},
    P.PLACING: {P.DECIDING: "known"},
    P.PAUSING: {P.DECIDING: "waited"},
    P.CHECKING: {P.REQUEUEING: "running", P.SUBMITTING: "no requeue", P.SETTLING: "settled", P.DONE: "over"},
    P.REQUEUEING: {P.CONFIRMING: "sent", P.CHECKING: "failed", P.DONE: "out of time"},
    P.CONFIRMING: {P.SETTLING: "risen", P.CHECKING: "not risen", P.DONE: "over"},
    P.SUBMITTING: {P.CHECKING: "held, or failed", P.DONE: "refused"},
    P.SETTLING: {P.CHECKING: "failed", P.DONE: "done"},
}
LAUNCHED = (P.RUNNING, P.STOPPING, P.ORPHANED, P.EXITING)


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    status: int
    why: str


class GiveUp(Conclusion):
    """The run is not finished, and does not go on."""


class Held(Conclusion):
    """The run is stopped, and a job keeps its place in the queue."""


@dataclass(frozen=True)
class Recovery:
    """A way for the run to go on."""

    why: str
    stalled: bool


class Relaunch(Recovery):
    pass


class Requeue(Recovery):
    pass


class FollowUp(Recovery):
    pass


class Asked(enum.Enum):
    """Whether the workload has asked to be continued."""

    NO = enum.auto()
    REFUSED = enum.auto()
    ACCEPTED = enum.auto()


class LoopState(enum.Enum):
    """Of the loop that began last."""

    OPEN = "it has not ended, or there was none"
    DONE = "it ran to its end"
    BROKEN = "it, or one beside it, raised or died"
    UNPROTECTED = "it got no stage of its own, so another attempt would start it from zero"


class Throughput(NamedTuple):
    """How far a loop has come, and how fast."""

    last_step: int | None = None
    # Times and steps, oldest first. The speed is that from the first to the last.
    points: tuple[tuple[float, int], ...] = ()
    # A plain loop's steps are counted by its calls, and it may take several between two. Its checkpoints tell: here
    # are a count, the real step at that count, and the steps to a count.
    is_counted: bool = False
    anchor: tuple[int, int, float] | None = None


class Loops(NamedTuple):
    """A loop is known by its claim; an evaluation that cannot be followed makes none, and has ""."""

    open: frozenset[str] = frozenset()
    state: LoopState = LoopState.OPEN
    # One went without a word while a stop was due.
    cut_short: bool = False
    # When the first heard of the stop.
    told_at: float | None = None
    # Whether each signal that they have passed on was SIGTERM.
    signals: frozenset[bool] = frozenset()
    # A client has done more than look at the run.
    has_called: bool = False
    closed_at: float = 0.0


class Deaths(NamedTuple):
    """Training processes die, and the script may or may not deal with that."""

    unhandled: Died | None = None
    # When a loop went that a signal may have killed, unless another has begun since.
    last_at: float = -math.inf
    # The script has dealt with any error from before this time.
    handled_at: float = 0.0
    was_outlived: bool = False


class Claims(NamedTuple):
    """Each stage goes to one loop of the launch."""

    by_stage: Mapping[str, str] = {}
    # What each fit was told, and the topics of the remarks in that.
    matches: Mapping[tuple[str, str], Match] = {}
    said: frozenset[str] = frozenset()


class Clock(NamedTuple):
    """A stage's next periodic save is timed from `since`."""

    since: float
    # How many its loop has taken up, in all and since one went to the background.
    taken: int = 0
    tries: int = 0
    has_saved: bool = False


class Saves(NamedTuple):
    # Since when a loop has had work that is in no checkpoint.
    unsaved_since: float = math.inf
    # By claim, when each began.
    under_way: Mapping[str, float] = {}
    slowest_unrecorded: float | None = None
    clocks: Mapping[str, Clock] = {}
    # When the run would have begun if it had trained with no break, and how many of its earlier launches have failed.
    history: tuple[float, int] | None = None
    # The period that the log has last named.
    announced: float = 0.0
    # The stages that have yet to take up a save that the owner has asked for.
    owed: frozenset[str] = frozenset()
    # How often a client has asked for the status, but not whether to save; None once any has asked that.
    calls_without_asking: int | None = 0


class Waits(NamedTuple):
    """The loops have gone this long between safe points."""

    longest: tuple[float, ...] = ()
    # As the clients tell them, those that had a suspension in them.
    suspended: frozenset[float] = frozenset()


class Watchdog(NamedTuple):
    """The launch's progress. All its loops share one, since a loop may wait for another that runs inside it."""

    since: float = math.inf
    # By claim. A client without a heartbeat file does not tell.
    work: Mapping[str, Work] = {}
    step: int | None = None
    # The longest that each kind of work has taken, and how long it was until the first step.
    longest: Mapping[str, float] = {}
    start_up: float = 0.0
    # Of the present standstill: when to look at it next, and whether it has been called a hang.
    look_at: float = 0.0
    is_hang: bool = False


class Own(NamedTuple):
    """The saves that the program makes by itself, under `--checkpoints`."""

    has_written: bool = False
    is_writing: bool = False
    # When the newest ended that seems whole, and the newest that has been recorded.
    saved_at: float = 0.0
    kept_at: float = 0.0
    # The time before the newest, and that from the launch's start to its first.
    interval: float = 0.0
    start_up: float = 0.0
    # When the run's owner asked for a save, and when the first was seen since a stop fell due.
    asked_at: float = 0.0
    answered_at: float | None = None
    # Why the program is to be ended now.
    end_for: str = ""
    # Which match does not count, and why.
    doubt: str = ""
    # Once the launch is over: its last save, which nothing has proved; and where the newest whole one lies.
    unproved: Found | None = None
    newest: str = ""


class Launch(NamedTuple):
    """One start of the command."""

    loops: Loops = Loops()
    deaths: Deaths = Deaths()
    claims: Claims = Claims()
    saves: Saves = Saves()
    waits: Waits = Waits()
    watchdog: Watchdog = Watchdog()
    own: Own = Own()
    # By claim.
    throughputs: Mapping[str, Throughput] = {}
    # The keys of the commands of `once` that are running; None until the script has come to one.
    once: frozenset[str] | None = None
    began_at: float = 0.0
    asked: Asked = Asked.NO
    notified: bool = False
    # A rehearsal has waited long enough for something to protect it.
    is_given_up: bool = False
    grace_from: float | None = None
    # Until when pyxis has prolonged the grace; None until it has been asked.
    grace_until: float | None = None
    # None while it runs, and where the agent had to end it.
    status: int | None = None
    ended_at: float = math.inf
    # Of the task that failed first, where srun's output shows it.
    first_status: int | None = None
    step_error: str = ""
    nodes_alive: bool | None = True
    # When Slurm was seen to have taken a node out of the job.
    shrunk_at: float = math.inf
    failure: Failure | None = None
    dead_node: str = ""
    leftovers: bool = False
    # None until the GPUs have been checked.
    complaints: tuple[Complaint, ...] | None = None
    # The nodes that the job is to do without; None until that has been asked.
    excluded: str | None = None
    has_paused: bool = False
    # When each of the latest ended, and how long it was.
    suspensions: tuple[tuple[float, float], ...] = ()


class Suspicion(NamedTuple):
    """What a SIGTERM, or the clock, means if Slurm shows nothing else."""

    cause: Cause
    since: float


class Setup(NamedTuple):
    """What holds for the whole attempt."""

    settings: Settings
    # As it was when the attempt began.
    job: Job
    site: Site
    # Drawn by the driver, to spread the questions of an array's tasks.
    poll_seconds: float
    follow_up_problem: str = ""
    script: BatchScript = BatchScript()
    can_resume: bool = False
    has_gpus: bool = False


class State(NamedTuple):
    setup: Setup
    run: Run
    # As it was when its end last moved.
    job: Job
    phase: Phase = Phase.PREPARING
    launches: tuple[Launch, ...] = (Launch(),)
    cause: Cause | None = None
    suspicion: Suspicion | None = None
    # The task that ends this phase, and the pause before it is tried again.
    awaited: Task | None = None
    pause: float = 0.0
    plan: Conclusion | Recovery | None = None
    poll_at: float = math.inf
    retry_at: float = math.inf
    retry_until: float = 0.0
    client_awaited_since: float = 0.0
    client_by: float = math.inf
    slurm_kills_at: float = math.inf
    is_unprotected: bool = False
    # The owner's commands. A stop holds whatever other cause comes. Each save has how often a loop took it up in vain.
    is_stopped: bool = False
    save_commands: Mapping[str, int] = {}

    @property
    def launch(self) -> Launch:
        return self.launches[-1]

    @property
    def can_start_steps(self) -> bool:
        """Slurm starts none in a job that it is ending."""
        return self.slurm_kills_at == math.inf

    def with_launch(self, **changes: Any) -> State:
        return self._replace(launches=(*self.launches[:-1], self.launch._replace(**changes)))


class Turn:
    """One step in the making: the state so far, and the effects so far. None outlives its step."""

    def __init__(self, state: State, now: float) -> None:
        self.state = state
        self.now = now
        self.effects: list[Effect] = []

    @property
    def time(self) -> str:
        return time_of(self.now)

    def change(self, **changes: Any) -> None:
        self.state = self.state._replace(**changes)

    def change_launch(self, **changes: Any) -> None:
        self.state = self.state.with_launch(**changes)

    def change_loops(self, **changes: Any) -> None:
        self.change_launch(loops=self.state.launch.loops._replace(**changes))

    def change_deaths(self, **changes: Any) -> None:
        self.change_launch(deaths=self.state.launch.deaths._replace(**changes))

    def change_claims(self, **changes: Any) -> None:
        self.change_launch(claims=self.state.launch.claims._replace(**changes))

    def change_saves(self, **changes: Any) -> None:
        self.change_launch(saves=self.state.launch.saves._replace(**changes))

    def change_watchdog(self, **changes: Any) -> None:
        self.change_launch(watchdog=self.state.launch.watchdog._replace(**changes))

    def change_own(self, **changes: Any) -> None:
        self.change_launch(own=self.state.launch.own._replace(**changes))

    def enter(self, phase: Phase, awaited: Task | None = None) -> None:
        assert phase is self.state.phase or phase in MOVES[self.state.phase], (self.state.phase, phase)
        self.change(phase=phase, awaited=awaited)
        self.effects += [awaited] if awaited else []

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def say(self, line: str) -> None:
        self.do(Say(line))

    def write(self, record: Record) -> None:
        self.change(run=self.state.run.after([record]))
        self.do(record)
