"""The one loop that does I/O: it turns signals, calls, exits and timers into events, and carries out the effects."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, Union

from bridge_client._protocol.version import VERSION
from host_agent import log
from host_agent.core import calls, machine, timing
from host_agent.core import events as e
from host_agent.core.records import Record, Successor, Training
from host_agent.core.state import Conclusion, Phase, State
from host_agent.delivery import containers
from host_agent.delivery.pyxis import Pyxis
from host_agent.errors import AgentError
from host_agent.ledger import places
from host_agent.ledger.identity import Found
from host_agent.ledger.logs import Logs
from host_agent.ledger.writer import Writer, written
from host_agent.runtime import exit_records, private
from host_agent.runtime.alerts import Alerts
from host_agent.runtime.control_thread import ControlThread
from host_agent.runtime.heartbeats import Heartbeats
from host_agent.runtime.launch import Launcher
from host_agent.runtime.own_checkpoints import OwnCheckpoints
from host_agent.runtime.server import Incoming, Server
from host_agent.scheduler import FOLLOWS, Refused, Scheduler, SchedulerError, arrays, retry
from host_agent.scheduler.follow_up import FollowUpJobs
from host_agent.scheduler.gpus import Gpus
from host_agent.scheduler.nodes import Nodes
from host_agent.scheduler.slurm import Slurm

# This queue, unlike the others, may be written to from a signal handler.
Inbox = queue.SimpleQueue[Union[e.Event, Incoming]]
# A signal that lands on another thread does not end the wait for an event.
_NAP_SECONDS = 0.5
_HEARTBEAT_SECONDS = 1.0
_SUSPENDED_SECONDS = 3.0
# For the commands of one task. The machine tries again, and hears in between what has become of the job.
_TASK_SECONDS = 10.0
_USERS_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}


class Driver:
    """Only `_feed` changes the state. Tasks run in threads, and may read it."""

    def __init__(
        self, state: State, scheduler: Scheduler, command: Sequence[str], found: Found, folder: Path, inbox: Inbox
    ) -> None:
        self._state, self._scheduler, self._command, self._inbox = state, scheduler, command, inbox
        self._settings, self._job, self._state_dir = state.setup.settings, state.job, found.state_dir
        self._run_folder = places.checkpoint_folder(found.state_dir, state.run.id)
        self._ledger = Writer(found.file, found.marker, self._repair)
        self._logs = Logs(found.file.parent, state.run.next_number)
        self._slurm = slurm = scheduler if isinstance(scheduler, Slurm) else None
        self._follow_ups = slurm and FollowUpJobs(slurm, state.job, state.run.id, command, folder)
        self._pyxis = Pyxis(slurm, state.job, self._settings.warning_signal)
        self._socket, self._heartbeats = folder / private.SOCKET_NAME, Heartbeats(folder)
        nodes = Nodes(slurm, state.job, self._socket)
        self._gpus = Gpus(slurm, state.job) if slurm and state.setup.has_gpus and self._settings.recover else None
        self._launcher = Launcher(
            state.setup, lambda: self._state.run.attempts[-1], nodes, self._logs, self._run_folder, folder
        )
        self._own = OwnCheckpoints(lambda: self._state, found.state_dir, scheduler, nodes, inbox.put)
        self._server = Server(self._socket, state.job.ids, inbox.put)
        self._control = ControlThread(lambda: self._state, found.state_dir, inbox.put)
        self._alerts = Alerts(self._settings.alert, folder)
        self._awake_at, self._heartbeats_read_at = math.inf, 0.0

    def run(self) -> int:
        """Returns the agent's exit status."""
        with contextlib.closing(self._ledger), contextlib.closing(self._server), contextlib.ExitStack() as on_error:
            on_error.callback(self._launcher.close_mailbox)
            on_error.callback(lambda: self._launcher.workload.kill(self._job.ids))
            self._control.forget_an_obeyed_stop()
            array = arrays.own_shape() if self._job.array_index else None
            self._feed(e.Begun(self._logs.names, VERSION, self._control.is_stopped(), str(self._state_dir), array))
            self._control.start()
            self._ledger.remember_the_run()
            while self._state.phase is not Phase.DONE:
                self._notice_a_suspension()
                event = self._next()
                self._notice_a_suspension()
                self._take(event)
            on_error.pop_all()
            self._control.close()
            self._own.close()
        if self._follow_ups:
            self._follow_ups.discard_strays()
        self._alerts.wait(timing.time_for_alerts(self._state, time.time()))
        assert isinstance(self._state.plan, Conclusion)
        return self._state.plan.status

    def _notice_a_suspension(self) -> None:
        """Slurm's record would tell too late: the clients' next calls have that time in their waits and saves."""
        before, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - before > _SUSPENDED_SECONDS:
            self._feed(e.Suspended(self._awake_at - before))

    def _repair(self) -> None:
        containers.make_folders(self._settings, self._run_folder)
        self._launcher.make_folder()
        self._control.repair()

    def _next(self) -> e.Event | Incoming | None:
        """A timer that is due comes first, so that no flood of calls can hold it up."""
        due, timer = timing.next_timer(self._state)
        with contextlib.suppress(queue.Empty):
            return timer if (left := due - time.time()) <= 0 else self._inbox.get(timeout=min(left, _NAP_SECONDS))
        return None

    def _take(self, event: e.Event | Incoming | None) -> None:
        kinds = set(map(type, event.events if isinstance(event, Incoming) else [event]))
        # Not for each heartbeat, which would cost the square of their number.
        if calls.Heartbeat not in kinds or time.monotonic() >= self._heartbeats_read_at + _HEARTBEAT_SECONDS:
            self._read_heartbeats()
        if calls.Heartbeat not in kinds:
            nobody = self._state.phase is Phase.ORPHANED and not self._launcher.workload.living()
            for claim in self._state.launch.loops.open:
                if (gone := self._heartbeats.gone(claim)) or nobody:
                    self._feed(gone or e.LoopGone(claim))
        if kinds & {calls.Hello, e.Exited}:
            has_ended = event == e.Exited(0, len(self._state.launches))
            for death in exit_records.deaths(self._socket.parent, script_has_ended=has_ended):
                self._feed(death)
        if isinstance(event, Incoming):
            self._answer(event)
            if kinds & {calls.Hello, calls.Goodbye}:
                self._read_heartbeats()
        elif event == e.Signal(signal.SIGCHLD):
            self._launcher.workload.living()
        elif isinstance(event, e.Signal) and event.number in _USERS_SIGNALS - {self._settings.warning_signal}:
            log.say(f"ignoring {signal.Signals(event.number).name}; --warning-signal would make it ask for a stop")
        elif event is not None:
            self._feed(event)

    def _read_heartbeats(self) -> None:
        self._heartbeats_read_at = time.monotonic()
        for beat in self._heartbeats.beats(self._state.launch.loops.open):
            self._feed(beat)

    def _answer(self, call: Incoming) -> None:
        if replies := [reply for event in call.events for reply in self._feed(event)]:
            call.outcome.set_result(
                (replies[-1], None if isinstance(replies[-1], calls.Status) else self._ledger.sync())
            )

    def _feed(self, event: e.Event) -> list[calls.Reply]:
        replies = []
        self._state, effects = machine.step(self._state, event, time.time())
        for effect in effects:
            if isinstance(effect, e.Say):
                log.say(effect.line)
            elif isinstance(effect, Record):
                self._ledger.append(effect)
                if isinstance(effect, Training) and len(self._state.run.attempts[-1].training) == 1:
                    self._ledger.remember(self._run_folder.glob("starts/*/*"))
                if isinstance(effect, Successor):
                    self._control.announce(effect.follow_up)
            elif isinstance(effect, e.SaveAnswer):
                self._control.answer(effect, functools.partial(written, self._ledger.sync()))
            elif isinstance(effect, e.Alert):
                self._alerts.send(effect)
            elif isinstance(effect, e.Do):
                self._do(effect)
            elif isinstance(effect, (e.Prepare, e.StartLaunch)):
                # Signals wait meanwhile, and the workload inherits this thread's mask.
                self._feed(self._perform(effect))
            elif isinstance(effect, e.Task):
                self._in_background(functools.partial(self._perform, effect))
            else:
                replies.append(effect)
        return replies

    def _in_background(self, work: Callable[[], e.Event]) -> None:
        threading.Thread(target=lambda: self._inbox.put(work()), daemon=True).start()

    def _do(self, action: e.Do) -> None:
        if action is e.Do.SYNC:
            written(self._ledger.sync())
        elif action is e.Do.KEEP_LOGS and not self._state.setup.site.appends_logs:
            self._logs.keep()
        elif action is e.Do.COPY_LOGS and not self._state.setup.site.appends_logs:
            self._logs.copy()
        elif action is e.Do.RESTORE_LOGS:
            self._logs.restore()
        elif action is e.Do.POINT_TO_LOGS:
            self._logs.leave_pointers()
        elif action is e.Do.TERMINATE and not self._launcher.workload.has_steps():
            self._launcher.workload.signal_group(signal.SIGTERM)
        elif action is e.Do.NOTIFY and (number := self._settings.notify_signal):
            steps = ", and to the job's steps" * self._launcher.workload.has_steps()
            count = self._launcher.workload.signal_listeners(number)
            log.say(f"sent {signal.Signals(number).name} to {count} processes that handle it{steps}")

    def _perform(self, task: e.Task) -> e.Answer:
        try:
            return e.Answer(task, **self._work(task) or {})
        except AgentError as error:
            return e.Answer(task, str(error), status=error.status)
        except SchedulerError as error:
            return e.Answer(task, str(error), refused=isinstance(error, Refused))
        except Exception as error:
            # The machine waits for an answer, and may still keep the job.
            log.say(f"warning: {type(task).__name__} failed inside the agent: {error!r}; please report this as a bug")
            return e.Answer(task, repr(error))

    def _work(self, task: e.Task) -> dict[str, Any] | None:
        state, deadline = self._state, time.time() + _TASK_SECONDS
        if isinstance(task, e.Look):
            # This finds a state folder that was deleted.
            self._ledger.sync()
            return {"job": self._scheduler.job(), "busy": self._launcher.workload.has_steps()}
        if isinstance(task, e.Prepare):
            self._pyxis.before_start()
            self._alerts.check()
            if self._gpus:
                self._gpus.take_stock()
            can_resume = bool(self._follow_ups and self._control.keep_submission(self._follow_ups))
            # A follow-up is itself the proof that this job can be rebuilt.
            if task.try_follow_up and self._follow_ups and FOLLOWS not in os.environ:
                self._follow_ups.try_out(time.time() + _TASK_SECONDS)
            return {"can_resume": can_resume}
        elif isinstance(task, e.StartLaunch):
            self._start_launch()
        elif isinstance(task, (e.Probe, e.ClearNodes)):
            return self._launcher.reach_nodes(task)
        elif isinstance(task, e.Examine):
            return self._launcher.examine(task)
        elif isinstance(task, e.SignalSteps) and self._launcher.workload.has_steps():
            self._scheduler.signal_steps(task.number)
        elif isinstance(task, e.AwaitPyxis):
            has_steps = self._launcher.workload.has_steps()
            return {"busy": has_steps and self._pyxis.wait(self._can_wait, state.can_start_steps)}
        elif isinstance(task, e.EndLaunch):
            try:
                return self._launcher.end(task, self._wait_before_the_kill, self._server.collect)
            finally:
                self._own.launch_ended(task.patience)
        elif isinstance(task, e.CheckGpus) and self._gpus:
            return {"complaints": self._gpus.check()}
        elif isinstance(task, e.Place) and self._follow_ups:
            return {"excluded": self._follow_ups.without({*task.node.split(",")})}
        elif isinstance(task, e.Exclude) and (slurm := self._slurm):
            retry(deadline, lambda: slurm.exclude(task.nodes))
        elif isinstance(task, e.RequeueJob):
            self._scheduler.requeue(past_limit=task.past_limit, held=task.held)
        elif isinstance(task, e.Hold) and self._slurm:
            self._slurm.hold(self._job.target)
        elif isinstance(task, e.SetWait):
            self._scheduler.start_in(task.seconds)
        elif isinstance(task, e.Submit) and self._follow_ups:
            return {"follow_up": self._follow_ups.submit(task.dependency, deadline, excluded=task.excluded)}
        elif isinstance(task, e.Release) and self._follow_ups:
            self._follow_ups.release(state.run.attempts[-1].follow_up, task.dependency, deadline, task.stays_held)
        elif isinstance(task, e.Discard) and self._follow_ups:
            self._follow_ups.discard(state.run.attempts[-1].follow_up, state.retry_until)
        return None

    def _can_wait(self) -> bool:
        return timing.can_wait(self._state, time.time())

    def _wait_before_the_kill(self) -> None:
        self._own.wait_for_its_save(lambda: self._can_wait() and bool(self._launcher.workload.living()))
        self._pyxis.after_stop(self._can_wait, self._state.can_start_steps)

    def _start_launch(self) -> None:
        token, launcher, launch = self._server.new_token(), self._launcher, len(self._state.launches)
        environ = containers.workload_environ(
            self._state, self._command, launcher.reports, launcher.mailbox, self._socket, token, self._own.prepare()
        )
        wait = launcher.start(self._command, environ, self._server.answer_mail)
        self._own.launched()
        self._in_background(lambda: e.Exited(wait(), launch))
