"""Orders of events that are too rare for a few thousand seeds to draw."""

from host_agent.core.events import RequeueJob, Timer
from host_agent.core.records import Claim, Outcome, Successor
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
    vars(world.plan).update(script, **plain, bad_node=False, has_no_heartbeat=False, can_save=False, exits=False)
    vars(world.plan).update(plan)
    return world


def refused_requeue():
    """An administrator turns requeue off just as the agent asks for it, and the user has ruled out a follow-up."""
    world = quiet(save=1, requeueable=True, settings=Settings(via="requeue"))

    def refuse(job, incomplete, held):
        raise Refused("Requested operation is presently disabled")

    world.slurm.requeue = refuse
    world.clock.after(30, lambda: world.agents[0].signal(WARNING))
    world.slurm.submit()
    assert world.clock.run(1000)
    return world


def test_a_requeue_that_is_refused_for_good_is_told_as_such():
    world = refused_requeue()
    assert [attempt.outcome for attempt in world.run.attempts] == [Outcome.NOT_CONTINUED] and world.saved


def refused_follow_up():
    world = quiet(save=1, requeueable=False, settings=Settings())

    def refuse(*arguments):
        raise Refused("Invalid qos specification")

    world.slurm.submit()
    world.slurm.submit = refuse
    world.clock.after(30, lambda: world.agents[0].signal(WARNING))
    assert world.clock.run(1000)
    return world


def test_so_is_a_follow_up():
    world = refused_follow_up()
    assert [attempt.outcome for attempt in world.run.attempts] == [Outcome.NOT_CONTINUED] and world.saved


def test_a_grace_time_that_begins_during_a_long_save_is_heard():
    world = quiet(save=50, requeueable=False, settings=Settings())

    def strike():
        world.agents[0].signal(WARNING)
        world.clock.after(5, world.slurm.preempt, world.agents[0].job, 20)

    world.clock.after(30, strike)
    assert [attempt.outcome for attempt in world.play().run.attempts] == [Outcome.FOLLOWED, Outcome.FINISHED]


def when(world, kind, action):
    """Act once, at an agent's first effect of this kind."""
    stepped = world.stepped

    def watch(agent, before, event, effects):
        stepped(agent, before, event, effects)
        if any(isinstance(effect, kind) for effect in effects):
            world.stepped = stepped
            action(agent)

    world.stepped = watch


def test_slurms_restart_after_a_grace_time_that_nobody_saw_revives_nothing():
    world = quiet(save=1, requeueable=True, restarts_after_grace=True, hides_status=False, settings=Settings())
    vars(world.plan).update(crashes=True, is_mended=False)
    world.clock.after(30, lambda: world.agents[0].signal(WARNING))
    when(world, RequeueJob, lambda agent: world.slurm.preempt(agent.job, 60))
    assert [attempt.outcome for attempt in world.play().run.attempts] == [Outcome.REQUEUED, Outcome.FAILED]
    assert len(world.agents) == 3


def test_a_follow_up_that_could_not_be_released_is_released_by_the_restart():
    # The first look that fails comes back just before the kill.
    world = quiet(save=1, requeueable=True, kill_wait=12, settings=Settings(via="follow-up"))

    def strike(agent):
        world.slurm.preempt(agent.job, 0)
        world.slurm.down_until = world.clock.now + 150

    world.clock.after(30, lambda: world.agents[0].signal(WARNING))
    when(world, Successor, strike)
    assert [attempt.outcome for attempt in world.play().run.attempts] == [Outcome.NOT_CONTINUED, Outcome.FINISHED]


def test_a_trial_that_is_pruned_while_the_clock_is_checked_was_not_cut_short():
    world = quiet(save=1, requeueable=True, hides_status=False, settings=Settings())
    # Training ends before the stop falls due, and the script after it.
    vars(world.plan).update(limit=120, prunes=True, steps=70, after=37, pyxis=0)

    def prune_after_a_false_alarm(agent):
        agent.feed(Timer.MARGIN)
        agent.workload._close(by_itself=True)

    when(world, Claim, lambda agent: world.clock.after(0.5, prune_after_a_false_alarm, agent))
    (attempt,) = world.play().run.attempts
    assert attempt.stop and attempt.outcome is Outcome.FINISHED
