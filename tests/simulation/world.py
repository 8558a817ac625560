"""One seed's run: what is drawn for it, what befalls it, and the promises that are checked.

A job may be lost where no agent could help it: the first node dies and Slurm does not requeue, a command fails in the
last attempt, or the job is struck between the agent's last look and its exit. The driver is not modelled; tests/cluster
is the check on the model's rules.
"""

import collections
import math
import random
from types import SimpleNamespace

from host_agent.core import events as e
from host_agent.core import timing
from host_agent.core.job import Cause
from host_agent.core.policy import STOPPED
from host_agent.core.records import GOING_ON, End, Failure, Fault, Outcome, Successor, time_of
from host_agent.core.run import Run
from host_agent.core.state import LAUNCHED, Phase
from host_agent.settings import Settings
from tests.simulation.agent import Agent
from tests.simulation.clock import Clock
from tests.simulation.slurm import Slurm
from tests.simulation.workload import Workload

WARNING = Settings().warning_signal
_MOST_ACTIONS = 50_000
_MOST_FAULTS = 5


class Broken(AssertionError):
    """Its text begins with the promise."""


def draw_plan(draw):
    def chance(share):
        return draw.random() < share

    limit, step, requeueable = draw.choice([None, 120, 120, 300]), draw.choice([0.1, 1, 5]), chance(0.7)
    via = draw.choice(["auto", "auto", "follow-up", "requeue"])
    recover, has_no_heartbeat = chance(0.5), chance(0.1)
    night = {"save_every": draw.choice([None, 40, math.inf]), "hang_timeout": draw.choice([None, None, 50, math.inf])}
    limits = {"max_requeues": draw.choice([2, 100, 100]), "exit_grace": draw.choice([2, 30])}
    return SimpleNamespace(
        # The site and the job
        limit=limit,
        requeueable=requeueable,
        kill_wait=draw.choice([10, 30]),
        restarts_after_grace=chance(0.5),
        nodes=draw.choice([1, 2]),
        no_kill=chance(0.2),
        pyxis=draw.choice([0, 0, 0, 4, 25]),
        lost_replies=draw.choice([0, 0, 0.1, 0.3]),
        bad_node=recover and chance(0.1),
        spare_node=chance(0.7),
        settings=Settings(via=via, recover=recover, **night, **limits),
        # The script
        start_up=draw.uniform(1, 15),
        step=step,
        steps=int(draw.uniform(0.3, 2) * (limit or 100) / step) + 3,
        save=draw.choice([0.2, 3, 12]),
        after=draw.choice([0.1, 15]),
        misspelled=chance(0.005),
        srun=chance(0.7),
        shell_dies=chance(0.3),
        deaf=chance(0.07),
        lingers=chance(0.15),
        hides_status=chance(0.3),
        prunes=chance(0.2),
        periodic=chance(0.4),
        crashes=chance(0.07),
        exits=chance(0.3),
        has_no_heartbeat=has_no_heartbeat,
        can_save=not has_no_heartbeat and chance(0.5),
        own_handler=chance(0.1),
        fails_to_start=draw.choice([1, 2]) if chance(0.05) else 0,
        is_mended=chance(0.5),
        hang=draw.choice([0, 0, 0, 70]),
    )


class World:
    def __init__(self, seed, say=None):
        self.draw, self.clock, self.say = random.Random(seed), Clock(), say
        self.plan = draw_plan(self.draw)
        self.slurm = Slurm(self)
        # As a new attempt reads it from the ledger.
        self.run = Run("run")
        self.agents, self.happened, self.moves = [], set(), set()
        self.saved, self.trained, self._faults, self._mended_after = 0, False, 0, 0
        # How often the script's bug has struck under each agent.
        self.tries, self.port_taken_until = collections.Counter(), 0.0

    def play(self):
        self.slurm.submit()
        require(self.clock.run(_MOST_ACTIONS), "endless: the run never comes to rest")
        self._resume()
        self._mend()
        require(self._ended_rightly(), f"lost: the run ended as {self.run.attempts[-1].outcome} after {self.happened}")
        return self

    def _resume(self):
        """The user comes back to a stopped job, with `bridge-agent resume` or with `scontrol release`."""
        job = self.slurm.jobs[-1]
        is_held = job.state == "PENDING" and job.held
        if "stop" in self.happened and is_held and job.target == self.run.last.job and not self.run.last.end:
            # The agent has died after the hold, so the command that waits for it notes the stop.
            self.run = self.run.after([End(time_of(self.clock.now), **vars(STOPPED), final=True, held=True)])
        last = self.run.last
        if "stop" not in self.happened or "cancel" in self.happened or last.outcome is not Outcome.STOPPED:
            return
        agent = next(agent for agent in reversed(self.agents) if agent.state)
        has_no_way = self.plan.settings.via == "requeue" and agent.job.state != "PENDING"
        require(
            is_held or agent.hindered or agent.lost_power or has_no_way, "lost: a stopped job has not kept its place"
        )
        if is_held and last.is_held:
            self.happened.remove("stop")
            self.clock.skip(3600)
            if self.draw.random() < 0.5:
                self.run = self.run.after([Successor(time_of(self.clock.now), job.target)])
            self._mended_after, before = len(self.run.attempts), len(self.run.attempts)
            self.slurm.release(job)
            require(self.clock.run(_MOST_ACTIONS), "endless: the run never comes to rest")
            require(len(self.run.attempts) > before or "cancel" in self.happened, "lost: a released job did nothing")
            self._resume()

    def _mend(self):
        """The user comes back to a crash, and runs `scontrol requeue`."""
        last, job = self.run.attempts[-1], self.slurm.jobs[-1]
        crashed = last.outcome is Outcome.FAILED and job.state == "FAILED" and job.target == last.job
        if crashed and self.plan.is_mended and self.plan.requeueable and not {"cancel", "stop"} & self.happened:
            self.plan.crashes, self.plan.fails_to_start, self._mended_after = False, 0, len(self.run.attempts)
            self.happened -= {"crash", "SIGTERM"} | ({"killed"} if not self.plan.settings.recover else set())
            self.clock.skip(3600)
            self.slurm.requeue(job, incomplete=False)
            require(self.clock.run(_MOST_ACTIONS), "endless: the run never comes to rest")
            require(len(self.run.attempts) > self._mended_after, "lost: the user's requeue trained nothing")

    def new_agent(self, job):
        self.agents.append(agent := Agent(self, job))
        return agent

    def new_workload(self, agent):
        return Workload(agent)

    def milestones(self, workload, step):
        """The steps at which the script does something of its own."""
        plan = self.plan
        found = [(step + 2, workload.save_on_its_own)] * plan.periodic + [
            (plan.steps // 2, workload.crash)
        ] * plan.crashes
        found += [(plan.steps // 3, workload.hang)] * (plan.hang > 0 and "hang" not in self.happened)
        found += [(step + self.draw.randint(1, 9), workload.meet_the_bad_node)] * workload.agent.job.has_bad_node
        return [(at, action) for at, action in found if step < at < plan.steps]

    # Faults

    def _draw_fault(self, agent, within):
        if self._faults < _MOST_FAULTS:
            self._faults += 1
            fault = self.draw.choice(
                [
                    self._cancel,
                    self._stop,
                    self._ask_for_a_save,
                    self._preempt,
                    self._preempt,
                    self._fail_node,
                    self._outage,
                    self._signal,
                    self._move_end,
                    self._suspend,
                    self._fill_queue,
                    *[self._kill_rank, self._freeze_rank] * (1 + self.plan.settings.recover),
                ]
            )
            self.clock.after(self.draw.uniform(0, within), self._befall, fault, agent)

    def _befall(self, fault, agent):
        # The others need a controller.
        if (agent.alive or fault == self._cancel) and (not self.slurm.is_down or fault == self._fail_node):
            if self.say:
                self.say(f"{self.clock.now % 1e5:9.2f}  ** {fault.__name__.strip('_').replace('_', ' ')}")
            fault(agent)

    def _cancel(self, agent):
        if self.slurm.cancel(agent.job):
            self.happened.add("cancel")

    def _stop(self, agent):
        """As `bridge-agent stop` does it, where its hold of a waiting job comes too late."""
        self.happened.add("stop")
        agent.feed(e.StopCommand())

    def _ask_for_a_save(self, agent):
        agent.feed(e.SaveCommand(str(self._faults)))

    def _preempt(self, agent):
        self.slurm.preempt(agent.job, self.draw.choice([0, 20, 60]) if self.plan.srun else 0)

    def _fail_node(self, agent):
        """Slurm notices later. The other ranks may crash at once, or wait for the dead one."""
        first = self.plan.nodes == 1 or self.draw.random() < 0.3
        if agent.node_died:
            return
        agent.node_died, noticed = True, self.draw.choice([0, 0.5, 20])
        if first:
            agent.lose_power()
        elif (
            self.plan.no_kill
            and not self.plan.has_no_heartbeat
            and self.draw.random() < 0.5
            and agent.workload.freeze()
        ):
            self.happened.add("frozen")
        elif self.plan.no_kill or self.draw.random() < 0.5:
            self.clock.after(self.draw.uniform(0, 1), self._miss_the_node, agent.workload)
        self.clock.after(noticed, self.slurm.when_up, self.slurm.node_is_down, agent.job, agent, first)

    def _miss_the_node(self, workload):
        if workload.alive:
            workload.failure = Failure("", Fault.EXCEPTION, "Connection reset by peer", 0, "good")
            workload.die(1)

    def _kill_rank(self, agent):
        if agent.workload.alive and agent.workload.claim == "main":
            self.happened.add("killed")
            self.port_taken_until = self.clock.now + self.draw.choice([0, 0, 25, 200]) * self.plan.settings.recover
            agent.workload.fail(Fault.SIGNAL, "it was killed by SIGKILL", status=137)

    def _freeze_rank(self, agent):
        plan = self.plan
        is_watched = plan.settings.recover and plan.settings.hang_timeout != math.inf and not plan.has_no_heartbeat
        if (is_watched or plan.limit) and agent.workload.freeze():
            self.happened.add("frozen")

    def _outage(self, agent):
        self.slurm.down_until = self.clock.now + self.draw.choice([3, 25, 150])

    def _fill_queue(self, agent):
        self.slurm.full_until = self.clock.now + 15

    def _suspend(self, agent):
        if agent.job.state == "RUNNING" and not agent.job.grace and agent.state.phase in LAUNCHED:
            self.slurm.suspend(agent.job, 1000)

    def _signal(self, agent):
        number, target = self.draw.choice([WARNING, WARNING, e.SIGTERM]), self.draw.choice([agent, agent.workload])
        if number == e.SIGTERM:
            self.happened.add("SIGTERM")
        target.signal(number)

    def _move_end(self, agent):
        job = agent.job
        if job.state == "RUNNING" and job.end and not job.grace:
            # Never so near that it could fall between two of the agent's looks.
            self.slurm.move_end(job, max(job.end + self.draw.choice([-100, 100]), min(job.end, self.clock.now + 130)))

    # Promises

    def stepped(self, agent, before, event, effects):
        state = agent.state
        if self.say:
            self.say(f"{self.clock.now % 1e5:9.2f}  job {agent.job.target} {before.phase.name}: {_spelled(event)}")
            for effect in effects:
                self.say(f"{'':14}{_spelled(effect)}")
        if state.is_stopped and state.phase is not before.phase:
            goes_on = state.phase is Phase.DONE and state.plan.outcome in GOING_ON
            require(state.phase is not Phase.LAUNCHING and not goes_on, "revived: a stopped run was continued")
        if state.phase is not before.phase:
            self.moves.add((before.phase, state.phase))
            # Most faults that matter fall into the instants between two of the agent's acts.
            if self.draw.random() < 0.06:
                self._draw_fault(agent, 0.5)
        if (failure := state.launch.failure) and failure.fault is Fault.HANG and not before.launch.failure:
            slow = "hang" in self.happened and self.plan.settings.hang_timeout
            require(
                agent.workload.is_frozen or slow or agent.node_died, "false alarm: honest work was taken for a hang"
            )
            require(self.plan.settings.recover or agent.node_died, "false alarm: a hang was ended without --recover")
        if state.cause is Cause.CLOCK and not before.cause:
            plan, left = self.plan, state.job.end - self.clock.now
            limit = max(plan.limit, state.job.end - state.job.start - agent.slept)
            enough = max(limit / 4, 14 * plan.save + 5 * plan.step + 15)
            require(left <= enough + 0.01, f"wasteful: a stop fell due {left:.0f}s before the end")

    def _launched_again(self, agent):
        before = agent.workload.failure
        require(self.plan.settings.recover, "revived: a launch was repeated without --recover")
        is_known = agent.saw_it_run_at >= agent.state.launches[-2].ended_at
        require(is_known, "revived: a launch was repeated without Slurm's word that the job runs")
        require(not (before and before.fault is Fault.EXIT), "revived: a deliberate exit was tried again")
        require(not agent.has_leftovers, "doubled: a launch began beside what was left of the last")
        # A client without a heartbeat file shows no step, so each new checkpoint looks like progress past the bug.
        require(self.tries[agent] < 3 or self.plan.has_no_heartbeat, "wasteful: the same error got a fourth try")
        end = agent.state.job.deadline
        require(self.clock.now + self.plan.start_up < end or not agent.workload.has_stepped, "wasteful: a late launch")

    def launched(self, agent):
        if agent.launches:
            self._launched_again(agent)
        require("cancel" not in self.happened or agent.job.state != "RUNNING", "revived: a cancelled run was launched")
        require("stop" not in self.happened, "revived: a stopped run was launched")
        over = [attempt.end for attempt in self.run.attempts[self._mended_after :] if attempt.end and attempt.end.final]
        # A requeue that befalls a job after its agent's last look cannot be told from the user's.
        earlier = [other for other in self.agents[:-1] if other.state]
        unseen = over and over[-1].outcome in _MAY_REOPEN and self._struck_unseen(earlier[-1])
        if unseen:
            self._mended_after = len(self.run.attempts)
        require(not over or unseen, f"revived: the run was launched after {over}")
        require(not any(other.workload.alive for other in self.agents), "doubled: two attempts run at once")
        for _ in range(self.draw.choice([0, 0, 1, 1, 2])):
            self._draw_fault(agent, self.plan.limit or 100)

    def _struck_unseen(self, agent):
        return agent.was_requeued and agent.state.cause is not Cause.REQUEUED

    def resumed(self, step):
        require(step == self.saved, f"lost: resumed at step {step}, after a save at {self.saved}")

    def limit_reached(self, job, agent, end):
        if job.agent is agent and job.state == "RUNNING" and job.end == end and not job.grace:
            # A lowered limit is heard of only through Slurm, which also must answer for the job to end.
            excused = agent.hindered and (agent.state.setup.job.end != end or agent.state.slurm_kills_at < float("inf"))
            require(not agent.workload.alive or excused, "overrun: the workload still runs at the time limit")
            require(not agent.alive or agent.hindered, "overrun: the agent is still at work at the time limit")

    def attempt_ended(self, agent, replayed):
        require(replayed == agent.state.run, "replay: the ledger does not add up to the agent's state")
        self.run, last = replayed, replayed.attempts[-1]
        require(last.outcome is not Outcome.FINISHED or self.trained, "false finish: the work is not done")
        made = [job for job in self.slurm.jobs if job.parent is agent.job and not job.held and job.state == "PENDING"]
        require(len(made) <= 1, "doubled: a job has two follow-ups")
        require(agent.job.restarts <= agent.state.setup.job.restarts + 1, "doubled: an attempt was requeued twice")
        needless = self.trained and agent.state.launch.status == 0 and agent.state.cause in (None, Cause.CLOCK)
        needless = needless and not agent.workload.step_error
        require(not needless or last.outcome in (None, Outcome.FINISHED), "wasteful: a finished run goes on")

    def _ended_rightly(self):
        """Finished, or stopped for a reason that the model bears out."""
        plan, last, happened = self.plan, self.run.attempts[-1], self.happened
        agent = next(agent for agent in reversed(self.agents) if agent.state)
        if last.outcome is Outcome.FINISHED or "cancel" in happened or plan.misspelled:
            return True
        # Nothing outlives the first node but Slurm's own requeue.
        if agent.lost_power and agent.job.restarts == agent.state.setup.job.restarts:
            return True
        # The agent cannot act without Slurm, nor on what befalls the job after its last look.
        too_late = agent.last_look and agent.last_look.state == "RUNNING" and agent.job.state != "COMPLETED"
        requeues, stalled = self.run.earlier_counts()
        reasons = {
            Outcome.FAILED: "crash" in happened or "SIGTERM" in happened or self._beyond_recovery(),
            Outcome.TERMINATED: "SIGTERM" in happened,
            Outcome.STOPPED: "stop" in happened,
            Outcome.CAPPED: requeues >= plan.settings.max_requeues,
            Outcome.STALLED: stalled + 1 >= plan.settings.max_stalled_attempts,
            Outcome.UNFINISHED: not self.saved or "crash" in happened,
            Outcome.NOT_STARTED: (plan.settings.via == "requeue" and not plan.requeueable) or self._too_short(agent),
            Outcome.FOLLOWED: too_late,
            # Once a grace time has run out, a job that is not requeued reads like a cancelled one.
            Outcome.CANCELLED: (agent.hindered or agent.workload.is_frozen) and agent.job.state == "PREEMPTED",
        }
        # A controller that is away ends no job, so the agent must outlast it.
        if last.outcome is Outcome.NOT_CONTINUED and agent.job.state == "FAILED" and "SIGTERM" not in happened:
            return False
        return reasons.get(last.outcome) or (agent.hindered and last.outcome not in _NEVER_FOR_SLURMS_SILENCE)

    def _beyond_recovery(self):
        if not self.plan.settings.recover:
            return "killed" in self.happened
        # No node is excluded without Slurm's answers, nor from a job that is about to end.
        missed = any(agent.hindered or agent.had_no_time_after_a_failure for agent in self.agents)
        # Nor where the run may have no further attempt.
        (requeues, stalled), settings = self.run.earlier_counts(), self.plan.settings
        is_spent = requeues >= settings.max_requeues or stalled + 1 >= settings.max_stalled_attempts
        return "bad node" in self.happened and (missed or is_spent or not self.plan.spare_node)

    def _too_short(self, agent):
        least = timing.least_margin(timing.measured(agent.state))
        return self.plan.limit and self.plan.limit <= least < 1000


_MAY_REOPEN = (Outcome.FAILED, Outcome.UNFINISHED, Outcome.CAPPED, Outcome.STALLED, Outcome.NOT_STARTED)
_NEVER_FOR_SLURMS_SILENCE = (Outcome.REQUEUED, Outcome.CANCELLED, Outcome.CAPPED, Outcome.STALLED)


def require(holds, promise):
    if not holds:
        raise Broken(promise)


def _spelled(value):
    return value.line if isinstance(value, e.Say) else str(value)


def broken_by(seed):
    """The promise that this seed breaks, if any. The core's own assertions count too."""
    try:
        World(seed).play()
    except AssertionError as error:
        return str(error)
    return None
