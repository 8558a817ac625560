"""Orders of events that are too rare for a few thousand seeds to draw."""

from host_agent.core.records import Outcome
from host_agent.scheduler import Refused
from host_agent.settings import Settings
from tests.simulation.world import WARNING, World


class Quiet(World):
    """No fault is drawn."""

    def _draw_fault(self, agent, within):
        pass


def quiet(**plan):
    world = Quiet(0)
    script = {"start_up": 1, "step": 1, "steps": 200, "srun": True, "hang": 0, "lost_replies": 0, "limit": None}
    plain = dict.fromkeys(("deaf", "crashes", "periodic", "prunes", "misspelled", "own_handler", "fails_to_start"), 0)
    vars(world.plan).update(script, **plain, **plan)
    return world


def refused_requeue():
    """An administrator turns requeue off just as the agent asks for it, and the user has ruled out a follow-up."""
    world = quiet(save=1, requeueable=True, settings=Settings(via="requeue"))

    def refuse(job, incomplete):
        raise Refused("Requested operation is presently disabled")

    world.slurm.requeue = refuse
    world.clock.after(30, lambda: world.agents[0].signal(WARNING))
    world.slurm.submit()
    assert world.clock.run(1000)
    return world


def test_a_requeue_that_is_refused_for_good_is_told_as_such():
    world = refused_requeue()
    assert [attempt.outcome for attempt in world.run.attempts] == [Outcome.NOT_CONTINUED] and world.saved


def test_a_grace_time_that_begins_during_a_long_save_is_heard():
    world = quiet(save=50, requeueable=False, settings=Settings())

    def strike():
        world.agents[0].signal(WARNING)
        world.clock.after(5, world.slurm.preempt, world.agents[0].job, 20)

    world.clock.after(30, strike)
    assert [attempt.outcome for attempt in world.play().run.attempts] == [Outcome.FOLLOWED, Outcome.FINISHED]
