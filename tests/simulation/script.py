"""The model of a user's script, with a client in it."""

from bridge_client.v1 import bridge_pb2 as pb
from host_agent.core.events import SIGTERM, Died, Exited, LoopGone
from tests.simulation.clock import Process


class Script:
    def __init__(self, agent):
        self.agent, self.world, self.plan = agent, agent.world, agent.world.plan
        self.clock, self.draw = self.world.clock, self.world.draw
        self.alive, self.claim, self.first_status = False, None, None
        self._seen, self._told, self._exited, self._training, self._waits = 0, False, False, False, []
        self.step_error, self._asleep = "", 0.0

    def start(self):
        self.alive, self._process = True, Process(self.clock, self._main())

    def signal(self, number, whole_job=False):
        """To the tasks. One to the `whole_job` may also kill the shell around them."""
        if not self.alive:
            return
        if self.claim is None:
            return self.die(128 + number)
        if self.plan.own_handler:
            self.die(0, last_word=Died("", self.claim, True, number, number != SIGTERM))
            return
        self._seen = max(self._seen, number)
        self.clock.after(self.draw.uniform(0, 0.2), self.poll)
        if whole_job and self.plan.shell_dies:
            self._exit(128 + number)

    def die(self, status, first_status=None, last_word=None):
        if self.alive:
            self.alive, self.first_status = False, first_status
            self._process.kill()
            self._close()
            if last_word:
                self.agent.feed(last_word)
            self._exit(status)

    def was_suspended(self, seconds):
        self._asleep += seconds

    def poll(self):
        """The client's thread."""
        if self._training and self.alive and not self._told:
            status = self._status(pb.ACTIVITY_TRAINING)
            if status and status.undecided:
                self.clock.after(0.5, self.poll)
            elif (self._seen or (status and status.stop_due)) and not self.plan.deaf:
                self._told = True
                self._process.wake()

    def _main(self):
        plan, world = self.plan, self.world
        yield plan.start_up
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
        self._status(pb.ACTIVITY_TRAINING, first_step=step)
        self._training, self._waits, self._told = True, [plan.step * (1 - n / 1000) for n in range(3)], status.stop_due
        for goal, reached in sorted([(plan.steps, None), *world.milestones(self, step)], key=lambda pair: pair[0]):
            if not self._told or plan.deaf:
                self.poll()
                began = self.clock.now - self._asleep
                yield (goal - step) * plan.step
                step = min(goal, step + int((self.clock.now - self._asleep - began) / plan.step + 0.001))
            if self._told and not plan.deaf and step < plan.steps:
                self._training = False
                yield self.draw.uniform(0, plan.step)
                return (yield from self._stop(step))
            if reached:
                yield from reached(step)
        self._training, world.trained, self._asleep = False, True, 0.0
        self._saved(pb.RecordCheckpointRequest, step)
        self._status(pb.ACTIVITY_DONE)
        self._close()
        yield plan.after
        self.die(0)

    def save_on_its_own(self, step):
        self._asleep = 0.0
        yield from self._busy(self.plan.save)
        self._saved(pb.RecordCheckpointRequest, step)

    def hang(self, step):
        self.world.happened.add("hang")
        yield from self._busy(self.plan.hang)
        self._waits = [self.plan.hang, *self._waits[:2]]

    def crash(self, step):
        self.world.happened.add("crash")
        yield self.die(0 if self.plan.hides_status else 3, last_word=Died("raised", self.claim, in_loop=True))

    def _busy(self, seconds):
        end = self.clock.now + seconds
        while self.clock.now < end:
            yield end - self.clock.now

    def _stop(self, step):
        while (status := self._status(pb.ACTIVITY_SAVING)) and status.undecided:
            yield 0.5
        if not (status and status.cancelled):
            self._asleep = 0.0
            yield self.plan.save * self.draw.choice([1, 1, 1, 1, 3])
            self._saved(pb.RequestRequeueRequest, step, claim=self.claim)
        yield 3600 if self.plan.lingers else self.draw.uniform(0, 3)
        self.die(0 if self.plan.hides_status else 75)

    def _saved(self, kind, step, **more):
        checkpoint = {"path": f"step-{step}", "step": step, "save_seconds": self.plan.save + self._asleep}
        checkpoint["final"] = step == self.plan.steps
        # Replies get lost, so calls are repeated.
        for _ in range(self.draw.choice([1, 1, 1, 2])):
            if self.agent.call(kind(stage="main", checkpoint=checkpoint, **more)):
                self.world.saved = step

    def _open(self, stage):
        self.claim = stage
        return self._status(pb.ACTIVITY_STARTING, list_checkpoints=True, identity=stage)

    def _close(self, by_itself=False):
        claim, self.claim = self.claim, None
        if claim:
            self.agent.feed(LoopGone(claim, by_itself))

    def _status(self, activity, **fields):
        news = {"signal_seen": self._seen, "signal_is_warning": self._seen not in (0, SIGTERM), "waits": self._waits}
        return self.agent.call(
            pb.GetStatusRequest(stage=self.claim, claim=self.claim, activity=activity, **news, **fields)
        )

    def _exit(self, status):
        if not self._exited:
            self._exited = True
            self.clock.after(self.draw.uniform(0, 0.1), self.agent.feed, Exited(status))
