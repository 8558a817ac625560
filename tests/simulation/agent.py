"""The driver's part: feeds the real core, and carries out its effects on the model."""

import math

from host_agent.core import events as e
from host_agent.core import machine, timing
from host_agent.core.job import MISHAPS, BatchScript, Site
from host_agent.core.records import Record
from host_agent.core.run import Attempt
from host_agent.core.state import Phase, Setup, State
from host_agent.ledger import jsonl
from host_agent.scheduler import Refused
from tests.simulation.clock import Process

_COMMANDS = (e.Look, e.RequeueJob, e.SetWait, e.SignalSteps, e.Submit, e.Release, e.Discard, e.Place, e.Exclude, e.Hold)


class Agent:
    def __init__(self, world, job):
        self.world, self.job, self.clock, self.draw, self.slurm = world, job, world.clock, world.draw, world.slurm
        self.workload, self.state, self.alive, self.lines = world.new_workload(self), None, False, []
        # What it could not help: a command failed, or a node other than its own has died.
        self.hindered, self.node_died, self.last_look = False, False, None
        self.slept, self.saw_it_run_at, self.launches, self.has_leftovers = 0.0, 0.0, 0, False
        self.lost_power, self.was_requeued, self._timer = False, False, math.inf

    def start(self):
        """With the checks of `ledger.identity`."""
        world, job, plan = self.world, self.job, self.world.plan
        record, site = self.slurm.squeue(job), Site(plan.kill_wait, restarts_after_grace=plan.restarts_after_grace)
        if closed := world.run.closed_by(record, site):
            if closed.may_hold_its_follow_up:
                self.slurm.release(self.slurm.jobs[int(closed.follow_up) - 1])
                return self.slurm.batch_ended(job, self, 0)
            return self.slurm.batch_ended(job, self, closed.end.status if closed.end else 0)
        if job.parent and job.parent.state == "CANCELLED":
            return self.slurm.batch_ended(job, self, 124)
        setup = Setup(
            plan.settings, record, site, self.draw.uniform(60, 80), script=BatchScript(runs_on=plan.hides_status)
        )
        setup = setup._replace(has_gpus=plan.srun)
        self.alive, self.state = True, State(setup, world.run, record)
        self.feed(e.Begun({}, "simulated", is_stopped="stop" in world.happened))

    def signal(self, number, whole_job=False):
        self.feed(e.Signal(number))

    def has_looked_last(self):
        """Whether the look that its decision rests on may be over."""
        return not self.alive or self.state.phase is Phase.DECIDING or bool(self.state.plan)

    @property
    def had_no_time_after_a_failure(self):
        """The job was about to end, by a mishap or at its limit."""
        if not (self.state and self.state.launch.failure):
            return False
        return (
            self.node_died or self.state.cause in MISHAPS or self.state.launch.ended_at + 60 > self.state.job.deadline
        )

    def thaw(self, seconds):
        self._timer, self.slept = math.inf, self.slept + seconds
        self.feed(e.Suspended(seconds))

    def call(self, *events):
        """Returns the last reply."""
        return next(filter(None, [*map(self.feed, events)][::-1]), None)

    def kill(self):
        if self.alive:
            self._end(None)
        self.slurm.when_up(self.slurm.batch_ended, self.job, self, None)

    def lose_power(self):
        self.lost_power = True
        if self.alive:
            self._end(None)

    def feed(self, event):
        if not self.alive:
            return None
        before, reply = self.state, None
        self.state, effects = machine.step(before, event, self.clock.now)
        self.world.stepped(self, before, event, effects)
        for effect in effects:
            if isinstance(effect, Record):
                self.lines.append(jsonl.encode(effect))
            elif isinstance(effect, e.Task):
                Process(self.clock, self._perform(effect))
            elif effect is e.Do.TERMINATE and not self.world.plan.srun:
                self.clock.after(0, self.workload.signal, e.SIGTERM, True)
            elif not isinstance(effect, (e.Do, e.Say, e.SaveAnswer, e.Alert)):
                reply = effect
        if self.state.cause and not before.cause:
            self.clock.after(self.draw.uniform(0, 1.4), self.workload.poll)
        if self.state.phase is Phase.DONE:
            self._end(self.state.plan.status)
        elif (due := timing.next_timer(self.state)[0]) < self._timer:
            self._timer = due
            self.clock.after(due - self.clock.now, self._wake, due)
        return reply

    def _wake(self, set_for):
        if self.alive and set_for == self._timer:
            # The driver reads the heartbeat file twice a second, which would make a seed a hundred times as slow.
            self.workload.show_heartbeat()
        if self.alive and set_for == self._timer:
            self._timer, (due, timer) = math.inf, timing.next_timer(self.state)
            if due <= self.clock.now + 1e-6:
                self.feed(timer)
            elif due < math.inf:
                self._timer = due
                self.clock.after(due - self.clock.now, self._wake, due)

    def _end(self, status):
        self.alive = False
        self.workload.die(137)
        records = map(jsonl.decode, self.lines)
        self.world.attempt_ended(self, self.world.run.after([Attempt(self.world.run.next_number), *records]))
        if status is not None:
            self.clock.after(
                self.draw.uniform(0, 0.2), self.slurm.when_up, self.slurm.batch_ended, self.job, self, status
            )

    def _perform(self, task):
        if isinstance(task, _COMMANDS):
            fields = yield from self._command(task)
        else:
            fields = yield from self._on_the_node(task)
        self.feed(e.Answer(task, **fields))

    def _command(self, task):
        """It takes effect between two delays, and its reply may be lost."""
        plan, draw = self.world.plan, self.draw
        patient = isinstance(task, e.Discard)
        yield draw.uniform(0.01, 0.2)
        while self.slurm.is_down and self.alive:
            self.hindered = True
            yield 10
            if not patient or self.clock.now > self.state.retry_until:
                return {"error": "the controller is down"}
        try:
            fields = self._on_the_controller(task) if self.alive else {}
        except Refused as error:
            fields = {"error": str(error), "refused": True}
        # The driver itself makes sure of these.
        if draw.random() < plan.lost_replies and not isinstance(task, (e.Submit, e.Release, e.Discard, e.Exclude)):
            self.hindered = True
            yield draw.choice([0.1, 2, 15])
            return {"error": "no answer"}
        yield draw.uniform(0.01, 0.2)
        return fields

    def _on_the_controller(self, task):
        slurm, job = self.slurm, self.job
        if isinstance(task, e.Look):
            self.last_look = record = slurm.squeue(job)
            self.saw_it_run_at = self.clock.now if record.state == "RUNNING" else self.saw_it_run_at
            return {"job": record, "busy": self.world.plan.srun and self.workload.alive}
        if isinstance(task, e.RequeueJob):
            slurm.requeue(job, incomplete=not task.past_limit, held=task.held)
        elif isinstance(task, e.Hold):
            job.held = True
        elif isinstance(task, e.SignalSteps) and self.world.plan.srun:
            self.workload.signal(task.number)
        elif isinstance(task, e.Submit):
            if self.clock.now < slurm.full_until:
                self.hindered = True
                return {"error": "QOSMaxSubmitJobPerUserLimit"}
            return {"follow_up": slurm.submit(job, task.dependency, task.excluded or job.excluded).target}
        elif isinstance(task, e.Place):
            return {"excluded": task.node * self.world.plan.spare_node}
        elif isinstance(task, e.Exclude):
            job.excluded = task.nodes
        elif isinstance(task, (e.Release, e.Discard)):
            held = slurm.jobs[int(self.state.run.attempts[-1].follow_up) - 1]
            held.dependency = getattr(task, "dependency", None)
            if isinstance(task, e.Discard):
                slurm.cancel(held)
            elif not task.stays_held:
                slurm.release(held)
        return {}

    def _on_the_node(self, task):
        plan = self.world.plan
        if isinstance(task, e.StartLaunch):
            if plan.misspelled:
                return {"error": "not found", "status": 127}
            self.world.launched(self)
            self.workload, self.launches = self.world.new_workload(self), self.launches + 1
            self.workload.start()
        elif isinstance(task, e.Examine):
            yield self.draw.uniform(0.1, 3)
            return {"behind": (1, "good"), "nodes_alive": not self.node_died}
        elif isinstance(task, e.AwaitPyxis):
            yield from self._wait_for_pyxis()
            return {"busy": plan.pyxis > 0}
        elif isinstance(task, e.EndLaunch):
            yield self.draw.uniform(0, 3.5) * self.workload.alive
            self.workload.die(137)
            if task.after_pyxis:
                yield from self._wait_for_pyxis()
            failure = self.workload.failure if task.has_failed else None
            # Until the nodes are cleared.
            self.has_leftovers = True
            return {"status": self.workload.first_status, "step_error": self.workload.step_error, "failure": failure}
        elif isinstance(task, e.CheckGpus):
            yield self.draw.choice([1, 30])
            is_found = self.state.launch.failure.node == "bad" and self.draw.random() < 0.5
            return {"complaints": (e.Complaint("bad", "its GPU is lost"),) * is_found}
        elif isinstance(task, e.ClearNodes):
            yield 0.5
            self.has_leftovers = self.draw.random() < 0.05
            return {"nodes_alive": not self.node_died, "leftovers": self.has_leftovers}
        return {}

    def _wait_for_pyxis(self):
        end = self.clock.now + self.world.plan.pyxis
        while self.clock.now < end and self.alive and timing.can_wait(self.state, self.clock.now):
            yield 1
