"""The same world around a program that saves by itself, and the watch on its files."""

import dataclasses

from host_agent.core import events as e
from host_agent.core import own_saves
from host_agent.core.job import Cause
from host_agent.core.records import OWN_STAGE, Failure, OwnSave, time_of
from host_agent.core.state import Phase
from tests.simulation.workload import Workload
from tests.simulation.world import World, require


class Program(Workload):
    """It has no client and no handler. A step is an epoch, with a save at its end."""

    def __init__(self, agent):
        super().__init__(agent)
        self.seen = e.Watched()

    def signal(self, number, whole_job=False):
        self.die(128 + number)

    def fail(self, fault, text, node="good", status=1):
        if self.alive:
            self.failure = Failure("", fault, text, 1, node)
            self.die(status)

    def freeze(self):
        if self.alive and self.seen.saved_at and not self.seen.is_writing:
            self.is_frozen = True
            self._process.kill()
        return self.is_frozen

    def poll(self):
        """While a stop is due, each look is told."""
        if self.alive and self.agent.alive and self.agent.state.phase is Phase.STOPPING:
            self.agent.feed(self.seen)
            self.clock.after(1.0, self.poll)

    def _close(self, by_itself=False):
        self.claim = None

    def _main(self):
        plan, offered = self.plan, own_saves.offered(self.agent.state.run)
        step = int(offered[0].path) if offered else 0
        self.world.resumed(step)
        yield plan.start_up
        while step < plan.steps:
            yield plan.step - plan.save
            self._show(is_writing=True)
            began = self.clock.now - self._asleep
            yield plan.save
            step, self.claim, now = step + 1, "main", self.clock.now
            interval = now - self.seen.saved_at if self.seen.saved_at else None
            save = OwnSave(time_of(now), OWN_STAGE, str(step), save_seconds=now - began, interval=interval)
            self.agent.feed(e.Found(save))
            self.world.saved = int(self.agent.state.run.own_saves[-1].path) if self.agent.state.run.own_saves else 0
            self._asleep = 0.0
            self._show(is_writing=False, saved_at=now, interval=interval)
        self.world.trained = True
        self.die(0)

    def _show(self, **changes):
        self.seen = dataclasses.replace(self.seen, **changes)
        self.agent.feed(dataclasses.replace(self.seen, has_changed=True))


class OwnWorld(World):
    def __init__(self, seed, say=None):
        super().__init__(seed, say)
        plan, self.stops_after_a_save = self.plan, 0
        plan.settings = dataclasses.replace(plan.settings, checkpoints="*")
        plan.save = self.draw.choice([0.2, 3, 8])
        plan.step = plan.save + self.draw.choice([5, 20])
        plan.steps = int(self.draw.uniform(0.3, 3) * (plan.limit or 100) / plan.step) + 1
        vars(plan).update(hides_status=False, bad_node=False, misspelled=False, has_no_heartbeat=False, no_kill=False)

    def new_workload(self, agent):
        return Program(agent)

    def stepped(self, agent, before, event, effects):
        super().stepped(agent, before, event, effects)
        state, program = agent.state, agent.workload
        if state.launch.own.end_for and not before.launch.own.end_for:
            require(not program.seen.is_writing, "torn: the program was ended in mid-write")
            is_undisturbed = state.job.end == state.setup.job.end and not (agent.hindered or program.is_frozen)
            if state.cause is Cause.CLOCK and program.seen.saved_at and is_undisturbed:
                self.stops_after_a_save += 1
                lost = self.clock.now - program.seen.saved_at
                require(lost < 5, f"wasteful: the program was ended {lost:.0f}s after its save")


def broken_by(seed):
    try:
        OwnWorld(seed).play()
    except AssertionError as error:
        return str(error)
    return None
