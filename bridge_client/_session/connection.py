"""One loop's talk with the agent. One rank does the talking, and all get its answers."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from signal import SIGTERM
from typing import Any, Callable

from bridge_client._health import process
from bridge_client._health.heartbeat import Heartbeat
from bridge_client._protocol import environment
from bridge_client._protocol.checkpoints import Checkpoint, locate
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.fingerprints import digest
from bridge_client._protocol.signals import parse_signal
from bridge_client._protocol.text import printable
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._ranks.signals import Listener, submitits_signals
from bridge_client._ranks.stop_coordinator import StopCoordinator
from bridge_client._startup import start
from bridge_client._transport.answers import Recorded, Requeue, Stop, Welcome
from bridge_client._transport.link import Link

_NAME_THEM = "give each loop its own name with stage= or REQUEUE_BRIDGE_STAGE"
# By the attempt's token and the stage.
_loops: Counter[tuple[str, str]] = Counter()


class Connection:
    """`signals` are warnings to hear besides the agent's. `has_workers` says that it may use a PyTorch loader."""

    def __init__(self, stage: str | None, signals: Iterable[str | int | None], has_workers: bool = False) -> None:
        self.stage = environment.stage_name(stage)
        # False with no agent, once the loop is closed, and where it got no stage.
        self.active = environment.agent_present()
        self.welcome = Welcome()
        # Why the agent gave no welcome.
        self.unreachable = ""
        self.stopped_at: float | None = None
        # For `bridge-agent status`: the step at which training will end.
        self.last_step: float | None = None
        self._best = ""
        self.heartbeat = Heartbeat()
        self._signals = [parse_signal(signal) for signal in signals if signal is not None]
        self._has_workers = has_workers
        self._cleanup = contextlib.ExitStack()
        self._listener: Listener | None = None
        self._stops: StopCoordinator | None = None
        self._link: Link | None = None
        self._leader = 0
        self._has_asked = self._has_final = False
        self._own_claim = ""
        # A list while the newest save is not in the ledger: the agent would take its digest for an older one's.
        self._held_batch: list[str] | None = None
        self._pid = os.getpid()
        # From here on a crash is known of, also in a process that only spawns the ranks.
        process.current()
        self._tell_others: Callable[[BaseException, int], None] | None = None
        self._slip_away: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        return self._stops is not None

    @property
    def signal_seen(self) -> int:
        return self._listener.seen if self._listener else 0

    @property
    def script_has_heard(self) -> bool:
        return self._listener is not None and self._listener.has_reached_the_script

    @property
    def best(self) -> str | None:
        """For `bridge-agent history`: the script's own best checkpoint."""
        return self._best or None

    @best.setter
    def best(self, path: str | None) -> None:
        # The agent would refuse a whole report for a text that it cannot take.
        text = printable(locate(str(path))) if path else ""
        self._best = text if len(text.encode()) <= 4096 else ""

    def listen(self) -> Listener:
        """Safe to repeat, which takes back a signal that other code has claimed since."""
        if self._listener is None:
            warning = parse_signal(os.environ.get(environment.SIGNAL, "USR1"))
            self._listener = Listener([*self._signals, warning, *submitits_signals()])
            self._listener.tell = self._obeys
            # A loop that has never asked whether to stop may leave all that to its own handler.
            self._listener.loop_saves = lambda: bool(self._stops and self._stops.points and not self._has_asked)
            self._cleanup.callback(self._listener.restore)
            if self._has_workers:
                from bridge_client._ranks import workers

                self._cleanup.enter_context(workers.shielded(self._listener.signals))
        self._listener.install()
        return self._listener

    def stand_aside(self) -> None:
        """The loop cannot save, so a warning leaves it the time that remains, and SIGTERM ends it as usual."""
        listener = self.listen()
        self.abort()
        listener.signals -= {SIGTERM}
        listener.install()
        self._cleanup.callback(listener.restore)

    def open(self, group: Group, fingerprint: dict[str, Any], claims: bool = True) -> bool:
        """Announce the loop, and say whether it has its stage. One that `claims` none takes nothing from its owner."""
        listener, self._tell_others, self._slip_away = self.listen(), group.fail, group.slip_away
        self._own_claim, identity = self._claim(group) if claims else ("", "")
        self.welcome = self._greet(group, fingerprint, self._own_claim, identity)
        if not (owns := self._owns_stage(group, self.welcome)):
            group.leave()
            self.stand_aside()
        if health := process.current():
            health.recorder.loop_began(self.heartbeat, self._own_claim, group.rank if group.size > 1 else None)
        if not owns:
            return False
        self._stops = StopCoordinator(
            group, listener, self._link, self.heartbeat.send, self.welcome.stop_due, self._outlook
        )
        self._cleanup.callback(self._stops.close)
        if health:
            health.watch(self.heartbeat, self._stops.is_stranded)
        # A `Bridge` need not be closed.
        atexit.register(self._left_open)
        self._cleanup.callback(atexit.unregister, self._left_open)
        return True

    def training_begins(self, step: int | None) -> None:
        """None takes that back, where the agent has not heard of it yet."""
        if self._stops is not None:
            self._stops.training_begins(step)

    @contextlib.contextmanager
    def saving(self) -> Iterator[float]:
        """Gives the time. A save is timed by itself, and must not also count as a wait between safe points."""
        began, stops = time.monotonic(), self._stops
        if stops is not None:
            stops.is_saving = True
        try:
            with self.heartbeat.doing(Work.SAVE):
                yield began
        finally:
            if stops is not None:
                stops.is_saving = False
                stops.leave_out(time.monotonic() - began)

    def writing_begins(self) -> None:
        """A thread is about to finish a save, and to record it."""
        self._held_batch = []
        if self._stops is not None:
            self._stops.is_writing(True)

    def writing_ends(self) -> None:
        if stops := self._stops:
            stops.is_writing(False)

    def reached_stop(self) -> bool:
        """Count a safe point, and say whether the ranks have agreed to stop at it."""
        return self._stops is not None and self._stops.reached_stop()

    def reached_save(self) -> bool:
        """Count a point at which the loop could save and go on, after `reached_stop`."""
        return self._stops is not None and self.stopped_at is None and self._stops.reached_save()

    def report(self, group: Group, activity: str, **fields: Any) -> Stop:
        def talk(link: Link, signals: list[Any]) -> Stop | None:
            signal = max(one or 0 for one in signals)
            status = self._stops and link.report(activity, **self._stops.news(signal), **fields)
            return Stop(status.stop_reason, status.cancelled) if status else None

        return Stop(*self._tell_with(group, self.listen().seen, talk) or ())

    def report_unsaved(self, why: str) -> None:
        """With no exchange: other ranks may still be in the save, even in a collective that will never end."""
        if stops := self._stops:
            self._lead(lambda link: link.report("UNSPECIFIED", **stops.news(self.listen().seen), save_error=why))

    def report_next_batch(self, digest: str) -> None:
        """The one after the newest save. With no exchange."""

        def talk(link: Link) -> None:
            if self._held_batch is None:
                link.report("UNSPECIFIED", next_batch=digest)
            else:
                self._held_batch[:] = [digest]

        self._lead(talk)

    def record(self, group: Group, checkpoint: Checkpoint) -> Recorded:
        def talk(link: Link) -> Recorded:
            held, self._held_batch = self._held_batch, None
            # That of a save which failed in the background is not the next one's.
            late = {"next_batch": held[0]} if held and checkpoint.stall_seconds is not None else {}
            return link.record({**dataclasses.asdict(checkpoint), **late})

        self._has_final = checkpoint.final
        if checkpoint.final:
            self.heartbeat.beat(Work.DONE)
        if checkpoint.final and (health := process.current()):
            health.recorder.loop_ended(self.heartbeat)
        return Recorded(*self._tell(group, talk) or ())

    def request(self, group: Group, checkpoint: Checkpoint) -> Requeue:
        """Ask for another attempt. `checkpoint` may have only a step."""
        start.running().interrupted = True
        fields, terminated = dataclasses.asdict(checkpoint), self.listen().terminated
        reply = self._tell_with(group, terminated, lambda link, ranks: link.request(fields, any(ranks)))
        self._has_asked = True
        return Requeue(*reply or (False, self.unreachable))

    def close(self, group: Group, done: bool = True) -> None:
        """`done` says that the loop ran to its end."""
        try:
            if self._stops is not None:
                if done and self.stopped_at is None:
                    self.report(group, "DONE")
                    if self.listen().was_passed_on and not self._has_final:
                        # The script's own handler may have had it leave its loop.
                        self._obeys(self.signal_seen)
                group.leave()
        finally:
            self.abort()

    def abort(self, error: BaseException | None = None) -> None:
        """Close on this rank alone. The others hear of `error`, unless all are exiting after their request."""
        stops, tell = self._stops, self._tell_others
        self._stops, self._tell_others, self.active = None, None, False
        with self._cleanup:
            if self._has_asked:
                self._slip_away()
            if stops is not None:
                stops.close()
            self.report_end(error)
            if error is not None and tell is not None and not (self._has_asked and isinstance(error, SystemExit)):
                tell(error, stops.points if stops else 0)
            leaves = isinstance(error, SystemExit) and not error.code and self.stopped_at is None
            self._hang_up(by_itself=leaves or isinstance(error, Exception))

    def report_end(self, error: BaseException | None) -> None:
        """In this process's exit record, where the agent looks for the first error."""
        if health := process.current():
            health.loop_ended(self.heartbeat, None if self._has_asked else error)

    def _outlook(self) -> dict[str, Any]:
        last = self.last_step or 0
        return {"last_step": int(last) if 0 < last < 1e18 else None, "best": self.best}

    def _left_open(self) -> None:
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):
            self._slip_away()
        if os.getpid() == self._pid and self.stopped_at is None and not self._has_asked:
            self._hang_up(by_itself=True)

    def _hang_up(self, by_itself: bool) -> None:
        if self._link is not None and self._listener is not None:
            self.heartbeat.close(by_itself and self._listener.is_sure_of_silence())

    def _obeys(self, signal: int) -> None:
        if self._listener and not self._has_asked and (health := process.current()):
            health.recorder.obeys(int(signal), signal in self._listener.warnings)

    def _claim(self, group: Group) -> tuple[str, str]:
        """A claim differs between all loops of an attempt; an identity is the same in every attempt."""
        key = os.environ.get(environment.TOKEN, ""), self.stage
        _loops[key] += 1
        # Other tasks may be running the same command, each by itself.
        identity = digest(sys.argv, _loops[key], environment.task() if group.size == 1 else ())
        # The ranks that torchrun starts again after a failure are the same loop.
        restartable = "TORCHELASTIC_RESTART_COUNT" in os.environ
        return digest(identity, os.getppid()) if restartable else secrets.token_hex(8), identity

    def _greet(self, group: Group, fingerprint: dict[str, Any], claim: str, identity: str) -> Welcome:
        """Choose the rank that talks to the agent, and have it announce this loop."""
        mailbox = environment.mailbox()
        # The same node again after torchrun's restart, which may number the ranks anew.
        way = [1, socket.gethostname()] if mailbox else [0] if os.path.exists(environment.socket_path()) else [2]
        leader = group.collect(way, lambda ways: None if min(ways) == [2] else ways.index(min(ways)))
        if leader is None:
            here = f"on {socket.gethostname()}, {environment.out_of_sight()}"
            self.unreachable = f"no rank can see the agent's socket; {here}"
            return Welcome()
        self._leader = leader
        if health := process.current():
            health.recorder.mailbox = mailbox if group.rank == leader else ""
        if group.rank == leader:
            self._link = Link(self.stage, claim)
            self.heartbeat.share(claim)
            self._cleanup.callback(self.heartbeat.close)
        try:
            return Welcome.of(self._tell(group, lambda link: link.start(identity, fingerprint).shared()))
        except BridgeError as error:
            self.unreachable = f"{error}, so the checkpoint to resume from is unknown; see the agent's lines in the log"
            return Welcome()

    def _owns_stage(self, group: Group, welcome: Welcome) -> bool:
        stage = f"stage {self.stage!r}" if self.stage else "the unnamed stage"
        if match := welcome.match:
            if match.refusal:
                raise BridgeError(match.refusal)
            self.stage = match.stage
            for remark in match.remarks:
                group.say(remark)
        if welcome.stage_in_doubt:
            raise BridgeError(
                f"several loops have used {stage}, so its checkpoints may be another model's; {_NAME_THEM}"
            )
        if welcome.other_command:
            group.say(f"warning: another command line saved {stage}; if that was another model, {_NAME_THEM}")
        if welcome.stage_taken:
            group.say(
                f"warning: another loop owns {stage}, so this one neither resumes, records nor requeues; {_NAME_THEM}"
            )
        return not welcome.stage_taken

    def _tell(self, group: Group, talk: Callable[[Link], Any]) -> Any:
        """Have the leading rank talk to the agent, and share the answer."""
        return group.on(self._leader, lambda: self._lead(talk))

    def _tell_with(self, group: Group, mine: Any, talk: Callable[[Link, list[Any]], Any]) -> Any:
        """The same, once it has a value from each rank."""
        return group.collect(mine or None, lambda values: self._lead(lambda link: talk(link, values)), self._leader)

    def _lead(self, talk: Callable[[Link], Any]) -> Any:
        with contextlib.nullcontext() if self._stops is None else self._stops.talking:
            return self._link and talk(self._link)
