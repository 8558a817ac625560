"""Runs the workload until it has stopped. Signals, calls and Slurm's answers all arrive here as events."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import queue
import random
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Callable

from bridge_client.wire import pb
from host_agent import log, policy
from host_agent.attempt import Attempt
from host_agent.clients import Clients
from host_agent.job import Job, SchedulerError
from host_agent.policy import Cause, Ending
from host_agent.processes import Workload
from host_agent.pyxis import Pyxis
from host_agent.settings import spell
from host_agent.signals import Event

# The range spreads the questions of an array's tasks.
_POLL_SECONDS = (60.0, 80.0)
# How long a decision waits for Slurm's answer.
_ANSWER_SECONDS = 3.0
_CLIENT_SECONDS = 300.0
# A grace time is announced to the tasks alone, and there are none left while the agent waits for pyxis.
_POLL_WHILE_WAITING_SECONDS = 5.0
# For srun and its script to exit, once pyxis has let the step go.
_AFTER_PYXIS_SECONDS = 3.0
_REFUSALS = {
    "cancelled": pb.REFUSAL_CANCELLED,
    "terminated": pb.REFUSAL_TERMINATED,
    "capped": pb.REFUSAL_TOO_MANY_REQUEUES,
    "stalled": pb.REFUSAL_NO_PROGRESS,
}


class Supervisor:
    def __init__(self, attempt: Attempt, events: queue.SimpleQueue[Event], pyxis: Pyxis) -> None:
        self._attempt = attempt
        self._settings = attempt.settings
        self._events = events
        self._clients = Clients(attempt.run, attempt.write, attempt.settings.on_change)
        self._pyxis = pyxis
        self._workload: Workload | None = None
        self._job = attempt.job
        self._cause: Cause | None = None
        # What a SIGTERM, or the clock, means if Slurm shows nothing else; and until when it may answer.
        self._suspected: Cause | None = None
        self._suspected_until = 0.0
        self._status: int | None = None
        self._exited_at = math.inf
        self._stopped: tuple[int | None, float] = None, 0.0
        self._reply: pb.RequestRequeueResponse | None = None
        self._notified = False
        self._grace_from: float | None = None
        # Until when pyxis has prolonged the grace; None until it has been asked.
        self._reprieve: float | None = None
        self._slurm_kills_at = math.inf
        self._next_poll = time.monotonic() + random.uniform(*_POLL_SECONDS)
        self._expect_client_by = time.monotonic() + min(_CLIENT_SECONDS, self._limit() / 4)

    def submit(self, request: Any) -> Future[tuple[Any, Future[bool] | None]]:
        """Called by the service's threads."""
        outcome: Future[tuple[Any, Future[bool] | None]] = Future()
        self._events.put(lambda: outcome.set_result(self._on_call(request)))
        return outcome

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        log.say(self._plan())
        log.flush()
        self._workload = workload = Workload(command, environ)
        threading.Thread(target=self._await_exit, args=[workload], daemon=True).start()
        try:
            while not self._over(workload):
                self._watch_clock()
                # Short, since a signal that lands on another thread does not end this wait.
                with contextlib.suppress(queue.Empty):
                    self._handle(self._events.get(timeout=0.25))
            # What it exits with once we end it means nothing.
            self._stopped = self._status, time.monotonic()
        finally:
            workload.terminate()
            try:
                # Before the kill, since srun's death is one more signal to its step. A step that has ended by itself
                # may have had one too: when a task exits with an error, srun ends those on the slower nodes.
                if self._stopped[0] != 0 or self._reply is not None:
                    self._pyxis.after_stop(self._can_wait, self._can_start_steps())
            finally:
                workload.kill(self._job.ids)

    def facts(self) -> tuple[Ending, dict[str, float | None]]:
        """After `run`: the facts of the ending, and what was measured, as fields for the ledger."""
        status, stopped_at = self._stopped
        self._handle_pending()
        self._on_job(self._ask_slurm(), asked_at=math.inf)

        cut_off = [stopped_at - since for since in self._clients.saving_since.values() if status is None]
        # A save that was cut off takes longer than it got, and the next margin must know.
        saves = [*(1.5 * seconds for seconds in cut_off), *filter(None, [self._clients.unrecorded_save])]
        killed = bool(status) and self._reply is None and self._attempt.warning_killed_a_task()
        ending = dataclasses.replace(
            self._ending(), status=status, save_cut_off=bool(cut_off), warning_killed_a_task=killed
        )
        return ending, {
            "save_seconds": max(saves, default=None),
            "wait_seconds": self._clients.longest_wait,
            "exit_seconds": None if self._grace_from is None else stopped_at - self._grace_from,
        }

    def _handle(self, event: Event) -> None:
        if isinstance(event, int):
            self._on_signal(event)
        else:
            event()

    def _handle_pending(self) -> None:
        for _ in range(self._events.qsize()):
            self._handle(self._events.get())

    def _await_exit(self, workload: Workload) -> None:
        status = workload.wait()
        self._events.put(lambda: setattr(self, "_status", status))

    def _over(self, workload: Workload) -> bool:
        now, clients = time.monotonic(), self._clients
        if self._status is not None:
            # A signal to the whole job kills the shell, while the loop that it started is still saving.
            # The shell's death may be noticed before that signal is.
            self._exited_at = min(self._exited_at, now)
            signalled = self._cause or self._suspected or now - self._exited_at < _ANSWER_SECONDS
            stopping = self._status > 128 and signalled and clients.open_loops
            if not (stopping and workload.living()):
                return True
        # Another process's request must not cut short a fit() that has yet to save.
        if self._reply is not None and self._grace_from is None and not clients.open_loops - {""}:
            self._grace_from = now
        outstayed = self._grace_from is not None and now - self._grace_from >= self._settings.exit_grace
        if outstayed and self._reprieve is None:
            # Only once, or a script that starts step after step would never be ended.
            waited = workload.has_steps() and self._pyxis.wait(self._can_wait, self._can_start_steps())
            self._reprieve = time.monotonic() + _AFTER_PYXIS_SECONDS if waited and self._can_wait() else 0.0
            return self._over(workload)
        if outstayed and now >= (self._reprieve or 0.0):
            log.say(f"ending the workload: it has outstayed --exit-grace of {spell(self._settings.exit_grace)}")
        elif self._slurm_kills_at - now <= policy.KILLING_SECONDS:
            log.say("ending the workload: Slurm is about to kill the job")
        elif self._slurm_kills_at == math.inf and self._cause and self._seconds_left() <= policy.RESERVE_SECONDS:
            if self._buy_time():
                return False
            log.say(f"ending the workload: {spell(max(0, self._seconds_left()))} are left")
        else:
            return False
        return True

    def _can_wait(self) -> bool:
        """Whether there is time to wait for pyxis. Events are handled meanwhile, since one may bring the end closer."""
        self._handle_pending()
        self._next_poll = min(self._next_poll, time.monotonic() + _POLL_WHILE_WAITING_SECONDS)
        if time.monotonic() >= self._next_poll:
            self._poll()
        if self._slurm_kills_at != math.inf:
            return self._slurm_kills_at - time.monotonic() > policy.RESERVE_SECONDS
        # With room to spare: what pyxis leaves can be made good, and a missed requeue cannot.
        return self._seconds_left() > 2 * policy.RESERVE_SECONDS

    def _can_start_steps(self) -> bool:
        """Slurm starts none in a job that it is ending."""
        return self._slurm_kills_at == math.inf

    def _buy_time(self) -> bool:
        """A save is about to be cut off. A requeue now keeps the job, and gives the save KillWait more seconds."""
        ending = dataclasses.replace(self._ending(), save_cut_off=True)
        if not (self._clients.saving_since and self._attempt.by_requeue(self._cause)):
            return False
        if not policy.decide(ending, self._settings).continues:
            return False
        log.say(f"requeueing now, which gives the save under way up to {spell(self._attempt.site().kill_wait)} more")
        self._slurm_kills_at = time.monotonic() + self._attempt.site().kill_wait
        self._in_background(self._attempt.scheduler.requeue)
        return True

    def _watch_clock(self) -> None:
        now = time.monotonic()
        if self._suspected and now >= self._suspected_until:
            self._on_job(None, asked_at=math.inf)
        if not (self._cause or self._suspected) and self._seconds_left() <= self._margin():
            # The limit may have been raised since the last look.
            self._suspect(Cause.CLOCK)
        if now >= self._next_poll:
            self._poll()
        if now >= self._expect_client_by:
            self._expect_client_by = math.inf
            if not (self._clients.connected or self._settings.notify_signal or self._settings.requeue_on_exit):
                log.say(
                    "warning: no client has connected, so nothing would be saved at the limit. Likely causes: "
                    "fit() has not begun; srun --export or ENROOT_CONFIG_PATH dropped the hook; "
                    "REQUEUE_BRIDGE_CALLBACK is off; the program needs Bridge or --notify-signal. "
                    "Run `bridge-requeue status` where the training runs"
                )

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            if self._workload is not None:
                self._workload.living()
        elif number in (self._settings.warning_signal, signal.SIGTERM):
            self._hear(number, number == self._settings.warning_signal, Cause.TERMINATED)
        elif number in (signal.SIGINT, signal.SIGHUP):
            self._stop(Cause.TERMINATED)
        else:
            log.say(f"ignoring {signal.Signals(number).name}; --warning-signal would make it ask for a stop")

    def _hear(self, number: int, is_warning: bool, otherwise: Cause) -> None:
        if number == signal.SIGTERM:
            self._suspect(Cause.WARNING if is_warning else otherwise)
        elif self._cause is None:
            self._stop(Cause.WARNING)
            # A site may announce preemption with the user's signal.
            self._poll()

    def _suspect(self, cause: Cause) -> None:
        """SIGTERM carries no cause, so Slurm is asked before anything is decided."""
        if self._suspected is None or policy.outranks(cause, self._suspected, False) or self._suspected is Cause.CLOCK:
            self._suspected, self._suspected_until = cause, time.monotonic() + _ANSWER_SECONDS
            self._poll()

    def _poll(self) -> None:
        asked_at = time.monotonic()
        self._next_poll = asked_at + random.uniform(*_POLL_SECONDS)

        def ask() -> None:
            job = self._ask_slurm()
            self._events.put(lambda: self._on_job(job, asked_at))

        self._in_background(ask)

    def _ask_slurm(self) -> Job | None:
        try:
            return self._attempt.scheduler.job()
        except SchedulerError as error:
            log.say(f"warning: cannot read the job's record: {error}")
            return None

    def _on_job(self, job: Job | None, asked_at: float) -> None:
        self._attempt.slurm_answered = job is not None
        if job is not None:
            cause = policy.slurm_cause(self._attempt.job, job, self._cause)
            if cause in (None, Cause.PREEMPTED) and job.end != self._job.end:
                self._job = self._attempt.latest = job
                log.say(f"the job's end has moved: {self._plan()}")
            if cause is not None:
                self._stop(cause)
        # An answer to an earlier question says nothing about this signal.
        if self._suspected and asked_at >= self._suspected_until - _ANSWER_SECONDS:
            suspected, self._suspected = self._suspected, None
            if suspected is not Cause.CLOCK or self._seconds_left() <= self._margin():
                self._stop(suspected)

    def _stop(self, cause: Cause) -> None:
        if not policy.outranks(cause, self._cause, requested=self._reply is not None):
            return
        first, self._cause = self._cause is None, cause
        # A grace time is announced to the steps alone, and leaves no trace once Slurm has requeued the job.
        would_hear = self._clients.open_loops and self._workload and self._workload.has_steps()
        maybe_grace = cause is Cause.PREEMPTED or (cause is Cause.REQUEUED and first and not would_hear)
        self._attempt.write("stop", reason=cause.value, maybe_grace=maybe_grace)
        left = self._seconds_left()
        timing = "" if left == math.inf or cause in policy.ENDED_BY_SLURM else f"; {spell(max(0, left))} left"
        log.say(f"stop due: {cause.value}{timing}")
        if cause in policy.ENDED_BY_SLURM:
            self._slurm_kills_at = min(self._slurm_kills_at, time.monotonic() + self._attempt.site().kill_wait)
        if cause is Cause.REQUEUED:
            self._attempt.keep_logs()
        if self._workload is None or self._status is not None:
            return
        if first and self._settings.notify_signal and cause not in (Cause.CANCELLED, Cause.REQUEST):
            self._notify(self._workload, self._settings.notify_signal)
        elif cause in (Cause.TERMINATED, *policy.ENDED_BY_SLURM) and not self._clients.open_loops:
            # srun would turn SIGTERM into SIGKILL for its tasks, so those get it from Slurm.
            if not self._workload.has_steps():
                self._workload.signal_group(signal.SIGTERM)
            elif cause is Cause.TERMINATED:
                self._in_background(lambda: self._attempt.scheduler.signal_steps(signal.SIGTERM))
        if cause is Cause.CANCELLED or (cause is Cause.TERMINATED and not (self._clients.open_loops or self._notified)):
            self._grace_from = self._grace_from or time.monotonic()

    def _notify(self, workload: Workload, number: signal.Signals) -> None:
        self._notified = True
        steps = workload.has_steps()
        if steps:
            self._in_background(lambda: self._attempt.scheduler.signal_steps(number))
        count = workload.signal_listeners(number)
        log.say(
            f"sent {number.name} to {count} processes that handle it" + (", and to the job's steps" if steps else "")
        )

    def _on_call(self, request: Any) -> tuple[Any, Future[bool] | None]:
        self._clients.greet(loop=getattr(request, "activity", None) == pb.ACTIVITY_STARTING)
        if isinstance(request, pb.GetStatusRequest):
            return self._on_status(request), None
        if request.checkpoint.path:
            self._clients.record(request.stage, request.checkpoint)
        is_record = isinstance(request, pb.RecordCheckpointRequest)
        return pb.RecordCheckpointResponse() if is_record else self._on_request(request), self._attempt.ledger.sync()

    def _on_status(self, request: pb.GetStatusRequest) -> pb.Status:
        if request.signal_seen and self._clients.first_word_of(request.signal_seen):
            self._hear(request.signal_seen, request.signal_is_warning, Cause.TASK_TERMINATED)
        left = self._seconds_left()
        status = pb.Status(
            run_id=self._attempt.run.id,
            attempt=self._attempt.number,
            job_id=self._job.target,
            stop_due=self._cause is not None,
            stop_reason=self._cause.value if self._cause else "",
            cancelled=self._cause is Cause.CANCELLED,
            undecided=self._suspected is not None,
            seconds_left=None if left == math.inf else max(0.0, left),
        )
        self._clients.hear(request, status)
        return status

    def _on_request(self, request: pb.RequestRequeueRequest) -> pb.RequestRequeueResponse:
        self._clients.answered(request.claim)
        first = self._reply is None
        if first:
            step = request.checkpoint.step if request.checkpoint.HasField("step") else None
            self._attempt.write("request", stage=request.stage, step=step)
        if self._cause is None and self._suspected in (None, Cause.CLOCK):
            self._stop(Cause.REQUEST)
        cause = self._cause or self._suspected
        decision = policy.decide(dataclasses.replace(self._ending(), cause=cause, requested=True), self._settings)
        reply = pb.RequestRequeueResponse(refusal=_REFUSALS.get(decision.outcome), message=decision.why)
        if decision.continues and (obstacle := self._attempt.obstacle(cause)):
            reply = pb.RequestRequeueResponse(refusal=pb.REFUSAL_CANNOT_CONTINUE, message=obstacle)
        reply.accepted = not reply.refusal
        if self._reply is None or reply.accepted != self._reply.accepted:
            log.say("request accepted" if reply.accepted else f"request refused: {reply.message}")
        self._reply = reply
        return reply

    def _ending(self) -> Ending:
        run, clients = self._attempt.run, self._clients
        requeues, stalled = run.earlier_counts()
        return Ending(
            cause=self._cause,
            requested=self._reply is not None,
            accepted=self._reply is not None and self._reply.accepted,
            has_checkpoint=bool(run.last_checkpoint()),
            loop_open=bool(clients.open_loops),
            loop_done=clients.loop_done,
            unprotected=clients.unprotected,
            notified=self._notified,
            progressed=run.attempts[-1].progressed,
            reports_steps=run.reports_steps,
            earlier_requeues=requeues,
            earlier_stalled=stalled,
        )

    def _in_background(self, work: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                work()
            except SchedulerError as error:
                log.say(f"warning: {error}")

        threading.Thread(target=guarded, daemon=True).start()

    def _measured(self) -> policy.Measured:
        earlier = self._attempt.run.measured()
        saves = [seconds for seconds in (earlier.save, self._clients.unrecorded_save) if seconds is not None]
        return policy.Measured(max(saves, default=None), max(earlier.wait, self._clients.longest_wait), earlier.exit)

    def _limit(self) -> float:
        return math.inf if self._job.end is None else self._job.end - self._job.start

    def _seconds_left(self) -> float:
        return math.inf if self._job.end is None else self._job.end - time.time()

    def _margin(self) -> float:
        return policy.margin(self._measured(), self._limit(), self._settings.min_margin)

    def _plan(self) -> str:
        if self._job.end is None:
            return "no time limit; a stop comes only by signal or preemption"
        save = self._measured().save
        basis = "no save timed yet" if save is None else f"a save takes {spell(save)}"
        left = spell(max(0, self._seconds_left()))
        return f"{left} left; a stop falls due {spell(self._margin())} before the end ({basis})"
