"""The model of Slurm. Each rule is one that tests/cluster meets on the real thing."""

from host_agent.core.events import SIGTERM
from host_agent.core.job import Job
from host_agent.scheduler import Refused


class Record:
    """One job. `ends_as` is the state that it takes when its processes are gone."""

    def __init__(self, target, parent=None, dependency=None, excluded=""):
        self.target, self.parent, self.dependency, self.excluded = target, parent, dependency, excluded
        self.state, self.reason, self.ends_as, self.held = "PENDING", "None", None, parent is not None
        self.has_bad_node = False
        self.restarts, self.start, self.end, self.preempted_at = 0, 0.0, None, None
        self.agent, self.grace, self.grace_unseen, self.nodes, self.queued_at = None, False, False, 0, 0.0


class Slurm:
    def __init__(self, world):
        self.world, self.clock, self.plan = world, world.clock, world.plan
        self.jobs, self.down_until, self.full_until = [], 0.0, 0.0

    @property
    def is_down(self):
        return self.clock.now < self.down_until

    def when_up(self, action, *arguments):
        """A controller that is away does nothing, and catches up when it is back."""
        if self.is_down:
            return self.clock.after(self.down_until - self.clock.now + 0.01, self.when_up, action, *arguments)
        action(*arguments)

    # Commands

    def submit(self, parent=None, dependency=None, excluded=""):
        self.jobs.append(job := Record(str(len(self.jobs) + 1), parent, dependency, excluded))
        self._schedule()
        return job

    def squeue(self, job):
        fields = job.start, job.end, job.state, job.reason, job.restarts, job.preempted_at, self.plan.requeueable
        more = {"nodes": job.nodes, "tasks": self.plan.nodes, "queued_at": job.queued_at, "is_held": job.held}
        return Job(job.target, (job.target,), 0, "/", *fields, **more)

    def requeue(self, job, incomplete, held=False):
        """With `Incomplete` it acts only on a running job, and is silent otherwise. Without, it revives any."""
        if not self.plan.requeueable:
            raise Refused("Requested operation is presently disabled")
        if job.state == "RUNNING":
            job.held = held
            self._requeue(job)
        elif not incomplete and "PENDING" not in (job.state, job.ends_as):
            job.held = held
            job.restarts, job.queued_at = job.restarts + 1, self.clock.now
            job.state, job.ends_as = job.state if job.agent else "PENDING", "PENDING"
            self._schedule()

    def release(self, job):
        job.held = False
        self._schedule()

    def cancel(self, job):
        """Whether it took effect: a job that is ending for good cannot be cancelled."""
        if job.state == "RUNNING":
            self._terminate(job, "CANCELLED")
        elif job.state == "PENDING":
            job.state = "CANCELLED"
            self._schedule()
        elif job.state == "COMPLETING" and job.ends_as == "PENDING":
            job.ends_as = "CANCELLED"
        else:
            return False
        return True

    # What befalls a job

    def move_end(self, job, end):
        job.end = end
        # The controller looks at its limits every 30 s.
        self.clock.after(end - self.clock.now, self.world.limit_reached, job, job.agent, end)
        late = end - self.clock.now + self.world.draw.uniform(0, 30)
        self.clock.after(late, self.when_up, self._time_is_up, job, job.agent, end)

    def preempt(self, job, grace):
        if job.state != "RUNNING" or job.grace:
            return
        job.preempted_at = self.clock.now
        if not grace:
            return self._evict(job)
        # The steps get SIGTERM, and the batch process nothing.
        job.grace, job.grace_unseen = True, job.agent.has_looked_last()
        self.move_end(job, min(job.end or float("inf"), self.clock.now + grace))
        job.agent.workload.signal(SIGTERM)

    def suspend(self, job, seconds):
        """The job gets that time back."""
        self.clock.skip(seconds)
        if job.end:
            self.move_end(job, job.end + seconds)
        job.agent.workload.was_suspended(seconds)
        job.agent.thaw(seconds)

    def node_is_down(self, job, agent, first):
        if job.agent is not agent or job.state != "RUNNING":
            return
        if self.plan.no_kill and not first:
            job.nodes -= 1
        elif self.plan.requeueable:
            self._requeue(job)
        else:
            self._terminate(job, "NODE_FAIL", "NodeDown")
        if first:
            self.batch_ended(job, agent, None)

    def batch_ended(self, job, agent, status):
        if job.agent is not agent:
            return
        if job.state == "RUNNING":
            job.ends_as = "FAILED" if status else "COMPLETED"
            if job.grace and self.plan.restarts_after_grace:
                # Newer versions start a job once more after a grace time, whatever it did meanwhile.
                job.ends_as = "PENDING" if self.plan.requeueable else "PREEMPTED"
                job.restarts += self.plan.requeueable
                job.grace = False
                agent.was_requeued = job.grace_unseen
        job.state, job.agent, job.queued_at = job.ends_as, None, self.clock.now
        self._schedule()

    def _time_is_up(self, job, agent, end):
        if job.agent is agent and job.state == "RUNNING" and job.end == end:
            return self._evict(job) if job.grace else self._terminate(job, "TIMEOUT", "TimeLimit")

    def _evict(self, job):
        job.grace = False
        return self._requeue(job) if self.plan.requeueable else self._terminate(job, "PREEMPTED")

    def _requeue(self, job):
        job.restarts, job.agent.was_requeued = job.restarts + 1, True
        self._terminate(job, "PENDING")

    def _terminate(self, job, ends_as, reason="None"):
        """SIGTERM to all, and SIGKILL after KillWait."""
        job.state, job.ends_as, job.reason, job.end = "COMPLETING", ends_as, reason, self.clock.now
        for target in (job.agent, job.agent.workload):
            self.clock.after(self.world.draw.uniform(0, 0.1), target.signal, SIGTERM, True)
        self.clock.after(self.plan.kill_wait, job.agent.kill)

    def _schedule(self):
        self.clock.after(self.world.draw.uniform(0.1, 20), self.when_up, self._start_what_may)

    def _start_what_may(self):
        for job in self.jobs:
            if job.state != "PENDING" or (job.parent and job.parent.state in ("PENDING", "RUNNING", "COMPLETING")):
                continue
            if job.dependency == "afterok" and job.parent.state != "COMPLETED":
                job.state = "CANCELLED"
            elif not job.held:
                job.state, job.reason, job.start, job.end = "RUNNING", "None", self.clock.now, None
                job.has_bad_node = self.plan.bad_node and job.excluded != "bad"
                job.nodes, job.agent = self.plan.nodes, self.world.new_agent(job)
                if self.plan.limit:
                    self.move_end(job, job.start + self.plan.limit)
                job.agent.start()
