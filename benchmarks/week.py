"""Simulates a week of training with the agent's real core, at the costs that the other benchmarks have measured."""

import argparse
import math
import statistics
import sys
from pathlib import Path

from benchmarks import costs
from bridge_client._protocol.work import Work
from host_agent.core import calls, status
from host_agent.core.records import Checkpoint, Fault, Outcome
from host_agent.settings import Settings, format_duration
from tests.simulation.slurm import Slurm
from tests.simulation.workload import Workload
from tests.simulation.world import World, require

HOUR, WEEK = 3600, 7 * 86400
MTBF, LIMIT = 8 * HOUR, 24 * HOUR
FAULTS = ("crash", "kill", "hang", "node loss", "preemption")
# By gigabytes.
TARGETS = {1: 0.99, 10: 0.99, 100: None}
HEADS = ("Checkpoint", "Goodput, simulated", "Worst week", "Period", "Stalls", "Done again", "Restarts", "Target")
# The writer's cost to the steps was measured where it has to share a core with them.
SPARE = "If the writer cost the steps nothing"


class Training(Workload):
    """Its steps take a second. It saves in the background when the agent says so, and in the foreground at a stop."""

    def __init__(self, agent):
        super().__init__(agent)
        self._step, self._since = 0, None

    def freeze(self):
        self._count()
        self.is_frozen = True
        self._process.kill()

    def die(self, *how, **more):
        self._count()
        super().die(*how, **more)

    def show_heartbeat(self):
        """Hangs take the time that was measured, so the agent need not watch."""
        return self._step + int(self.clock.now - (self._since or self.clock.now))

    def _main(self):
        world, save = self.world, self.world.save
        # No read was timed, so a load takes as long as a plain save.
        yield self.plan.start_up + save["plain"] * bool(world.saved)
        reply = self._open("main")
        self._step = reply.checkpoints[0].step if reply.checkpoints else 0
        self._status(calls.Heartbeat, first_step=self._step)
        self._beat(Work.STEP, self._step)
        self._training, self._told, stall = True, bool(reply.cause), save["first_stall"]
        while not self._told and self._step < WEEK:
            wait = self._status(calls.Heartbeat, can_save=True).save_in
            yield from self._train(math.inf if wait is None else max(1, math.ceil(wait)))
            if not self._told and self._step < WEEK:
                yield from self._save_in_the_background(stall)
                stall = save["stall"]
        self._training = False
        if self._step < WEEK:
            return (yield from self._stop(self._step))
        yield self.plan.save
        self._saved(WEEK)
        self._status(calls.Goodbye)
        self._close()
        self.die(0)

    def _save_in_the_background(self, stall):
        world, step, began = self.world, self._step, self.clock.now
        self._status(calls.Heartbeat, save_taken=True)
        held_up, whole_at = (
            stall + max(0.0, world.save["meanwhile"]),
            began + stall + world.save["write"] - world.save["stall"],
        )
        world.stalls += held_up
        yield from self._busy(held_up)
        yield from self._train(math.ceil(whole_at - self.clock.now))
        # A stop waits for it.
        yield from self._busy(whole_at - self.clock.now)
        saved = Checkpoint("", "main", f"step-{step}", step, save_seconds=whole_at - began, stall_seconds=stall)
        if self.agent.call(calls.Saved(saved)):
            world.saved = step
            world.periods.append(status.of(self.agent.state, self.clock.now).save_every)

    def _train(self, steps):
        if steps > 0 and not self._told:
            self._since = self.clock.now
            yield min(steps, WEEK - self._step)
            self._count()

    def _count(self):
        steps = round(self.clock.now - (self._since or self.clock.now))
        self._step, self._since = self._step + steps, None
        self.world.steps += steps


class Queue(Slurm):
    def _schedule(self):
        self.clock.after(self.world.faults[f"{self.world.cause}: queue"], self._start_what_may)


class Week(World):
    def __init__(self, seed, gigabytes, measured):
        super().__init__(seed)
        self.save = {name: seconds * gigabytes for name, seconds in measured["saves of 1 GB"].items()}
        # A night may have ended before its time limit.
        self.faults = {"time limit: queue": measured["faults"]["preemption: queue"], **measured["faults"]}
        quirks = {
            name: type(value)() for name, value in vars(self.plan).items() if isinstance(value, (bool, int, float))
        }
        vars(self.plan).update(
            quirks,
            settings=Settings(recover=True, hang_timeout=math.inf),
            limit=LIMIT,
            requeueable=True,
            kill_wait=30,
            nodes=2,
            spare_node=True,
            srun=True,
            start_up=self.faults["start-up"],
            step=1,
            steps=WEEK,
            save=self.save["plain"],
        )
        self.slurm, self.cause = Queue(self), "time limit"
        self.steps, self.stalls, self.periods, self.seconds = 0, 0.0, [], 0.0

    def play(self):
        self._began = self.clock.now
        self.slurm.submit()
        self._next_fault()
        self.clock.run(10**7)
        require(self.run.last.outcome is Outcome.FINISHED, f"lost: the week ended with {self.run.last.end}")
        return self

    def new_workload(self, agent):
        return Training(agent)

    def launched(self, agent):
        self.cause = "time limit"

    def stepped(self, agent, before, event, effects):
        """The promises are for the short runs of tests/simulation to check."""

    def attempt_ended(self, agent, replayed):
        self.run, self.seconds = replayed, self.clock.now - self._began

    def _next_fault(self):
        self.clock.after(self.draw.expovariate(1 / MTBF), self._strike, self.draw.choice(FAULTS))

    def _strike(self, fault):
        if self.run.last.outcome is Outcome.FINISHED or self.clock.now > self._began + 3 * WEEK:
            return
        agent = self.agents[-1] if self.agents else None
        if not (agent and agent.alive and agent.workload.alive and agent.workload.claim and not agent.state.cause):
            # It strikes once the job trains again.
            return self.clock.after(60, self._strike, fault)
        self.cause = fault
        if fault == "preemption":
            self.slurm.preempt(agent.job, 0)
        else:
            agent.workload.freeze()
            self.clock.after(self.faults[f"{fault}: stopping"], self._end_the_launch, agent, agent.workload, fault)
        self._next_fault()

    def _end_the_launch(self, agent, workload, fault):
        if fault == "node loss":
            agent.node_died = True
            self.slurm.node_is_down(agent.job, agent, first=False)
            return workload.die(1)
        kind = {"crash": Fault.EXCEPTION, "kill": Fault.SIGNAL, "hang": Fault.HANG}[fault]
        workload.fail(kind, f"a {fault}", self.draw.choice(["node1", "node2"]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.week", description=__doc__)
    parser.add_argument("--weeks", type=int, default=10, help="for each size")
    parser.add_argument("--costs", type=Path, default=costs.PATH)
    options = parser.parse_args()
    measured, missed = costs.read(options.costs), False
    for part, command in (("saves of 1 GB", "python -m benchmarks stalls"), ("faults", "make goodput")):
        if part not in measured:
            sys.exit(f"{options.costs} lacks the costs of {part}; run `{command}` first")
    print("|", " | ".join([*HEADS, SPARE]), "|\n" + "|---" * (len(HEADS) + 1) + "|")
    spared = {**measured, "saves of 1 GB": {**measured["saves of 1 GB"], "meanwhile": 0.0}}
    for gigabytes, target in TARGETS.items():
        weeks = [Week(seed, gigabytes, measured).play() for seed in range(options.weeks)]
        total, kept = sum(week.seconds for week in weeks), WEEK * len(weeks)
        stalls, again = sum(week.stalls for week in weeks), sum(week.steps for week in weeks) - kept
        shares = [kept / total, WEEK / max(week.seconds for week in weeks)]
        losses = [part / total for part in (stalls, again, total - kept - stalls - again)]
        period = format_duration(statistics.median(one for week in weeks for one in week.periods))
        is_missed = target is not None and kept / total < target
        goal = "none" if target is None else f"{100 * target:.0f} %" + ": **missed**" * is_missed
        cells = [f"{100 * share:.2f} %" for share in shares + losses]
        best = kept / sum(Week(seed, gigabytes, spared).play().seconds for seed in range(options.weeks))
        row = [f"{gigabytes} GB", *cells[:2], period, *cells[2:], goal, f"{100 * best:.2f} %"]
        print("|", " | ".join(row), "|", flush=True)
        missed |= is_missed
    sys.exit(missed)


if __name__ == "__main__":
    main()
