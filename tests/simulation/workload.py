"""The model of the workload: a user's batch script, with a client in it."""

import math

from bridge_client._protocol.work import Work
from host_agent.core import calls
from host_agent.core.events import SIGTERM, Beat, Died, Exited, LoopGone
from host_agent.core.job import Cause
from host_agent.core.records import Checkpoint, Failure, Fault
from tests.simulation.clock import Process


class Workload:
    def __init__(self, agent):
        self.agent, self.world, self.plan = agent, agent.world, agent.world.plan
        self.clock, self.draw = self.world.clock, self.world.draw
        self.alive, self.claim, self.first_status = False, None, None
        self._seen, self._told, self._exited, self._training, self._waits = 0, False, False, False, []
        self.step_error, self._asleep = "", 0.0
        # Its first error; and while it steps, when that began and at which step.
        self.failure, self._stepping = None, None
        self.is_frozen = self.has_stepped = False

    def start(self):
        self._launch = self.agent.launches
        self.alive, self._process = True, Process(self.clock, self._main())

    def signal(self, number, whole_job=False):
        """To the tasks. One to the `whole_job` may also kill the shell around them."""
        if not self.alive:
            return
        if self.claim is None:
            return self.die(128 + number)
        if self.is_frozen:
            return
        if self.plan.own_handler:
            self.die(0, death=Died("", self.claim, True, number, number != SIGTERM))
            return
        self._seen = max(self._seen, number)
        self.clock.after(self.draw.uniform(0, 0.2), self.poll)
        if whole_job and self.plan.shell_dies:
            self._exit(128 + number)

    def die(self, status, first_status=None, death=None):
        if self.alive:
            self.alive, self.first_status = False, first_status
            self._process.kill()
            self._close()
            if death:
                self.agent.feed(death)
            self._exit(status)

    def fail(self, fault, text, node="good", status=1):
        """With an error that the agent can find afterwards."""
        if self.alive:
            step = self.show_heartbeat()
            self.failure = Failure("", fault, text, 1, node, step, status=status if fault is Fault.EXIT else None)
            death = self.claim and Died(text, self.claim, in_loop=True)
            self.die(0 if self.plan.hides_status else status, death=death)

    def freeze(self):
        """Whether it was in the middle of a step, which now never ends."""
        if self.alive and self._stepping:
            self.show_heartbeat()
            self.is_frozen, self._stepping = True, None
            self._process.kill()
        return self.is_frozen

    def show_heartbeat(self):
        if self.alive and self._stepping:
            began, step = self._stepping
            step += int((self.clock.now - self._asleep - began) / self.plan.step + 0.001)
            self._beat(Work.STEP, step)
            return step
        return None

    def was_suspended(self, seconds):
        self._asleep += seconds

    def poll(self):
        """The client's thread."""
        if self._training and self.alive and not self._told:
            status = self._status(calls.Heartbeat)
            if status and status.undecided:
                self.clock.after(0.5, self.poll)
            elif (self._seen or (status and status.cause)) and not self.plan.deaf:
                self._told = True
                self._process.wake()

    def _main(self):
        plan, world = self.plan, self.world
        yield plan.start_up
        if self.clock.now < world.port_taken_until:
            self.failure = Failure("", Fault.EXCEPTION, "Address already in use", 0, "good")
            return self.die(1)
        if plan.fails_to_start == len(world.agents):
            world.happened.add("crash")
            # Where its errors go elsewhere, only a stage that waits shows it.
            self.step_error = "srun: error: Unable to create step" * (not world.saved or self.draw.random() < 0.5)
            return self.die(0 if plan.hides_status else 1)
        if plan.prunes:
            self._open("pruned")
            yield 1.0
            self._close(by_itself=not self._seen)
            yield 0.1
        if not (status := self._open("main")):
            return self.die(1)
        step = status.checkpoints[0].step if status.checkpoints else 0
        world.resumed(step)
        self._status(calls.Heartbeat, first_step=step)
        self._training, self._waits, self._told = (
            True,
            [plan.step * (1 - n / 1000) for n in range(3)],
            bool(status.cause),
        )
        self._beat(Work.STEP, step)
        ahead = sorted([(plan.steps, None), *world.milestones(self, step)], key=lambda pair: pair[0])
        while ahead:
            due = step + self._steps_until_a_save()
            goal, reached = (due, self._save_when_asked) if due < ahead[0][0] else ahead.pop(0)
            if not self._told or plan.deaf:
                self.poll()
                self._stepping = (began := self.clock.now - self._asleep, step)
                yield (goal - step) * plan.step
                self.show_heartbeat()
                self._stepping = None
                step = min(goal, step + int((self.clock.now - self._asleep - began) / plan.step + 0.001))
            if self._told and not plan.deaf and step < plan.steps:
                self._training = False
                yield self.draw.uniform(0, plan.step)
                return (yield from self._stop(step))
            if reached:
                yield from reached(step)
        self._training, world.trained, self._asleep = False, True, 0.0
        self._saved(step)
        self._status(calls.Goodbye)
        self._close()
        yield plan.after
        self.die(0)

    def save_on_its_own(self, step):
        self._asleep = 0.0
        self._beat(Work.SAVE, step)
        yield from self._busy(self.plan.save)
        self._saved(step)
        self._beat(Work.STEP, step)

    def _steps_until_a_save(self):
        status = self.plan.can_save and self._status(calls.Heartbeat, can_save=True)
        return max(1, math.ceil(status.save_in / self.plan.step)) if status and status.save_in is not None else math.inf

    def _save_when_asked(self, step):
        self._status(calls.Heartbeat, save_taken=True)
        yield from self.save_on_its_own(step)

    def hang(self, step):
        self.world.happened.add("hang")
        yield from self._busy(self.plan.hang)
        self._waits = [self.plan.hang, *self._waits[:2]]
        self._beat(Work.STEP, step)

    def crash(self, step):
        self.world.happened.add("crash")
        self.world.tries[self.agent] += 1
        yield self.fail(*((Fault.EXIT, "exit", "good", 3) if self.plan.exits else (Fault.EXCEPTION, "a bug")))

    def meet_the_bad_node(self, step):
        self.world.happened.add("bad node")
        yield self.fail(Fault.EXCEPTION, "CUDA error", "bad")

    def _beat(self, work, step):
        if not self.plan.has_no_heartbeat:
            self.has_stepped = True
            self.agent.feed(Beat(self.claim, work, step))

    def _busy(self, seconds):
        end = self.clock.now + seconds
        while self.clock.now < end:
            yield end - self.clock.now

    def _stop(self, step):
        while (status := self._status(calls.Saving)) and status.undecided:
            yield 0.5
        if not (status and status.cause is Cause.CANCELLED):
            self._asleep = 0.0
            self._beat(Work.SAVE, step)
            yield self.plan.save * self.draw.choice([1, 1, 1, 1, 3])
            self._saved(step, calls.RequeueRequest("main", self.claim, step))
        self._beat(Work.DONE, step)
        yield 3600 if self.plan.lingers else self.draw.uniform(0, 3)
        self.die(0 if self.plan.hides_status else 75)

    def _saved(self, step, *request):
        checkpoint = Checkpoint(
            "", "main", f"step-{step}", step, step == self.plan.steps, self.plan.save + self._asleep
        )
        # Replies get lost, so calls are repeated.
        for _ in range(self.draw.choice([1, 1, 1, 2])):
            if self.agent.call(calls.Saved(checkpoint), *request):
                self.world.saved = step

    def _open(self, stage):
        self.claim = stage
        return self._status(calls.Hello, wants_checkpoints=True, identity=stage)

    def _close(self, by_itself=False):
        claim, self.claim = self.claim, None
        if claim:
            self.agent.feed(LoopGone(claim, by_itself))

    def _status(self, kind, first_step=None, **fields):
        """In the order that the server gives them."""
        signals = [calls.SignalSeen(self._seen, self._seen != SIGTERM)] if self._seen else []
        stats = calls.Stats(self.claim, self.claim, first_step, waits=self._waits)
        poll = kind(self.claim, self.claim, **fields)
        return self.agent.call(*signals, *((poll, stats) if kind is calls.Hello else (stats, poll)))

    def _exit(self, status):
        if not self._exited:
            self._exited = True
            # Our own kill may be noticed after the next launch.
            late = self.draw.uniform(0, 1 if self.is_frozen and status == 137 else 0.1)
            self.clock.after(late, self.agent.feed, Exited(status, self._launch))
