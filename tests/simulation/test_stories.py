"""Orders of events that are too rare for a few thousand seeds to draw."""

from host_agent.core.records import Outcome
from host_agent.settings import Settings
from tests.simulation.world import WARNING, World


class Quiet(World):
    """No fault is drawn."""

    def _draw_fault(self, agent, within):
        pass


def test_a_grace_time_that_begins_during_a_long_save_is_heard():
    world = Quiet(0)
    script = {"start_up": 1, "step": 1, "steps": 200, "save": 50, "srun": True, "hang": 0, "lost_replies": 0}
    plain = dict.fromkeys(("deaf", "crashes", "periodic", "prunes", "misspelled", "requeueable"), False)
    vars(world.plan).update(script, **plain, limit=None, settings=Settings())

    def strike():
        world.agents[0].signal(WARNING)
        world.clock.after(5, world.slurm.preempt, world.agents[0].job, 20)

    world.clock.after(30, strike)
    assert [attempt.outcome for attempt in world.play().run.attempts] == [Outcome.FOLLOWED, Outcome.FINISHED]
