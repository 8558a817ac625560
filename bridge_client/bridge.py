"""`Bridge`: what a training loop needs from the agent."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Iterator
from signal import SIGTERM
from typing import TYPE_CHECKING, Any, Callable, TypeVar, Union

from bridge_client import checkpoints, claims, environment, start
from bridge_client.checkpoints import Checkpoint
from bridge_client.errors import BridgeError, Interrupted
from bridge_client.folder import Folder, default_place
from bridge_client.ranks import Ranks
from bridge_client.signals import Listener, parse_signal
from bridge_client.watch import Watch

if TYPE_CHECKING:
    from bridge_client.link import Link

B = TypeVar("B", bound="Bridge")
PathLike = Union[str, "os.PathLike[str]"]


class Bridge:
    """One stage of a run, seen from one process. With no agent around, it does nothing.

    The first one in an attempt owns its stage; a second with the same stage warns and does nothing.

    Args:
        stage: names this loop, where a run has several. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
        dirpath: where `save_checkpoint` writes. The default is a folder of the run.
        keep: how many of its own checkpoints `save_checkpoint` leaves.
    """

    def __init__(
        self,
        stage: str | None = None,
        *,
        signal: str | int | None = None,
        dirpath: PathLike | None = None,
        keep: int = 2,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep={keep} would leave nothing to resume from; make it 1 or more")
        self.stage = environment.stage_name(stage)
        self.active = environment.agent_present()
        self._dirpath = None if dirpath is None else os.fspath(dirpath)
        self._keep = keep
        self._signals = [] if signal is None else [parse_signal(signal)]
        self._cleanup = contextlib.ExitStack()
        self._ranks = Ranks()
        self._listener: Listener | None = None
        self._watch: Watch | None = None
        self._link: Link | None = None
        self._leader = 0
        self._folder: Folder | None = None
        self._unreachable = ""
        self._known: list[Checkpoint] = []
        self._stopped_at: float | None = None
        # What the agent made of the marks, for a loop that has some.
        self._match: dict[str, Any] | None = None

    def __enter__(self: B) -> B:
        try:
            self._open()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(done=kind is None)

    def resume_checkpoint(self) -> Checkpoint | None:
        """The stage's newest good checkpoint, or None if it never had one. Raises if all are lost."""
        if not self._open():
            return None
        if self._unreachable:
            raise BridgeError(self._unreachable)
        if self._folder is not None or self._ranks.on(0, lambda: os.path.isdir(default_place(self.stage))):
            self._known = self._own_folder().unrecorded(self._known) + self._known
        recorded = len(self._known)
        while self._known:
            newest = self._known[0]
            problem = self._ranks.on(0, lambda: checkpoints.damage(self._known[0]))
            if problem is None:
                if self._watch is not None:
                    self._watch.training_begins(newest.step or 0)
                return newest
            self._say(f"warning: cannot resume from {newest.path}: {problem}")
            del self._known[0]
        if recorded and self._match and self._match.get("left_behind"):
            self._say("warning: this fit has no checkpoint left, so it trains afresh")
        elif recorded:
            self._unreachable = (
                f"all {recorded} recorded checkpoints of run {os.environ[environment.RUN]} are gone or damaged; "
                "restore one, or mount its folder at the same path; to start from zero, submit a new job"
            )
            raise BridgeError(self._unreachable)
        if self._watch is not None:
            self._watch.training_begins(0)
        return None

    def stop_requested(self) -> bool:
        """Call it wherever the loop could save. After `scancel` it raises `Interrupted`: no save should start."""
        watch = self._watch or self._open()
        if watch is None or not watch.reached_stop():
            return False
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            status = self._report("SAVING")
            self._say(f"stopping: {status['reason']}")
            if status["cancelled"]:
                self.close(done=False, together=True)
                raise Interrupted
        return True

    def save_checkpoint(self, write: Callable[[str], object], step: int, *, final: bool = False) -> str | None:
        """Have `write(path)` make a file or folder; verify, publish and record it, and prune older ones.

        Returns its path. With no agent, nothing is written and the result is None.
        """
        if not self._open():
            return None
        folder = self._own_folder()
        with self._saving() as started:
            path, fingerprint = folder.publish(write, step, final)
        saved = Checkpoint(path, step, final, fingerprint, self._note(), time.monotonic() - started)
        if self._record(self._annotated(saved)):
            own = [checkpoint.path for checkpoint in self._known if folder.owns(checkpoint.path)]
            folder.prune(own, keep=own[: self._keep])
            self._known = [checkpoint for checkpoint in self._known if checkpoint.path not in own[self._keep :]]
        return path

    def record_checkpoint(self, checkpoint: PathLike, step: int | None = None, *, final: bool = False) -> None:
        """Tell the agent of a checkpoint that the loop has written itself."""
        if self._open():
            self._record(self._describe(checkpoint, step, final))

    def request_requeue(self, checkpoint: PathLike | None = None, step: int | None = None) -> bool:
        """Ask for another attempt, and say whether the agent accepted. The loop should then raise `Interrupted`."""
        if not self._open():
            return False
        start.running().interrupted = True
        described = Checkpoint("", step) if checkpoint is None else self._describe(checkpoint, step, final=False)
        unheard = {"accepted": False, "message": self._unreachable}
        terminated = any(self._ranks.gather(self._listen().terminated))
        reply = self._tell(lambda link: link.request(dataclasses.asdict(described), terminated)) or unheard
        kept = described.path or (self._known[0].path if self._known else "")
        outcome = "requeue accepted" if reply["accepted"] else f"no requeue: {reply['message']}"
        self._say(f"{outcome}; the checkpoint is {kept}" if kept else f"{outcome}; there is no checkpoint yet")
        return bool(reply["accepted"])

    def close(self, *, done: bool = True, together: bool = False) -> None:
        """Restore the signal handlers. `done` says that the loop ran to its end, on every rank."""
        with self._cleanup:
            if self._watch is not None and (done or together):
                if done and self._stopped_at is None:
                    self._report("DONE")
                self._ranks.leave()
        self._watch, self.active = None, False

    def _listen(self) -> Listener:
        if self._listener is None:
            self._listener = Listener([*self._signals, parse_signal(os.environ.get(environment.SIGNAL, "USR1"))])
            self._cleanup.callback(self._listener.restore)
        self._listener.install()
        return self._listener

    def _stand_aside(self) -> None:
        """The loop cannot save, so a warning leaves it the time that remains, and SIGTERM ends it as usual."""
        listener = self._listen()
        self._cleanup.close()
        self.active = False
        listener.signals -= {SIGTERM}
        listener.install()
        self._cleanup.callback(listener.restore)

    def _open(self) -> Watch | None:
        if self._watch is not None or not self.active:
            return self._watch
        listener = self._listen()
        self._ranks = self._join()
        answer = self._greet() or {}
        if not self._owns_stage(answer):
            self._ranks.leave()
            self._stand_aside()
            return None
        self._known = [Checkpoint(**fields) for fields in answer.get("checkpoints", [])]
        self._watch = Watch(self._ranks, listener, self._link, answer.get("stop_due", False))
        self._cleanup.callback(self._watch.close)
        if self._dirpath is not None:
            self._own_folder()
        return self._watch

    def _owns_stage(self, answer: dict[str, Any]) -> bool:
        stage = f"stage {self.stage!r}" if self.stage else "the unnamed stage"
        remedy = "give each loop its own name with stage= or REQUEUE_BRIDGE_STAGE"
        if match := answer.get("match"):
            if "refusal" in match:
                raise BridgeError(match["refusal"])
            self._match, self.stage = match, match["stage"]
            for remark in match.get("remarks", []):
                self._say(remark)
        if answer.get("stage_in_doubt"):
            raise BridgeError(f"several loops have used {stage}, so its checkpoints may be another model's; {remedy}")
        if answer.get("other_command"):
            self._say(f"warning: another command line saved {stage}; if that was another model, {remedy}")
        if answer.get("stage_taken"):
            self._say(
                f"warning: another loop owns {stage}, so this one neither resumes, records nor requeues; {remedy}"
            )
        return not answer.get("stage_taken")

    def _join(self) -> Ranks:
        return Ranks()

    def _claim(self) -> tuple[str, str]:
        return claims.make(self.stage, alone=self._ranks.size == 1)

    def _fit_marks(self) -> dict[str, Any] | None:
        return None

    def _greet(self) -> dict[str, Any] | None:
        """Choose the rank that talks to the agent, and have it announce this loop."""
        from bridge_client.link import Link

        path = environment.socket_path()
        sees = self._ranks.gather(os.path.exists(path))
        if not any(sees):
            self._unreachable = (
                f"no rank can see the agent's socket {path} (this one is on {socket.gethostname()}); run a task on the "
                f"job's first node, and let its container see that folder: mount {os.path.dirname(path)}"
            )
            return None
        self._leader = sees.index(True)
        (claim, identity), fit = self._claim(), self._fit_marks()
        if self._ranks.rank == self._leader:
            self._link = Link(self.stage, claim)
        try:
            answer: dict[str, Any] = self._tell(lambda link: link.start(identity, fit))
        except BridgeError as error:
            self._unreachable = (
                f"{error}, so the checkpoint to resume from is unknown; see the agent's lines in the log"
            )
            return None
        return answer

    def _tell(self, talk: Callable[[Link], Any]) -> Any:
        """Have the leading rank talk to the agent, and share the answer."""

        def lead() -> Any:
            with contextlib.nullcontext() if self._watch is None else self._watch.talking:
                return self._link and talk(self._link)

        return self._ranks.on(self._leader, lead)

    def _report(self, activity: str, **fields: Any) -> dict[str, Any]:
        signal = max(self._ranks.gather(self._listen().seen))

        def talk(link: Link) -> dict[str, Any] | None:
            status = self._watch and link.report(activity, **self._watch.news(signal), **fields)
            return {"reason": status.stop_reason, "cancelled": status.cancelled} if status else None

        return self._tell(talk) or {"reason": "a signal came", "cancelled": False}

    def _record(self, checkpoint: Checkpoint) -> bool:
        self._known = [checkpoint, *(known for known in self._known[:63] if known.path != checkpoint.path)]
        return bool(self._tell(lambda link: link.record(dataclasses.asdict(checkpoint))))

    def _describe(self, path: PathLike, step: int | None, final: bool) -> Checkpoint:
        path = self._ranks.on(0, lambda: checkpoints.locate(path))
        if self._known and self._known[0].path == path and self._known[0].fingerprint:
            return dataclasses.replace(self._known[0], final=final or self._known[0].final)
        if not self._ranks.on(0, lambda: checkpoints.is_url(path) or os.path.exists(path)):
            raise BridgeError(f"the checkpoint {path} does not exist; write it before telling the agent")
        seconds = None if self._stopped_at is None else time.monotonic() - self._stopped_at
        return Checkpoint(path, None if step is None else int(step), final, save_seconds=seconds)

    def _own_folder(self, default_root: str | None = None) -> Folder:
        if self._folder is None:
            self._folder = Folder(self._ranks, self.stage, self._dirpath, default_root)
        return self._folder

    @contextlib.contextmanager
    def _saving(self) -> Iterator[float]:
        """A save is timed by itself, and must not also count as a wait between safe points."""
        watch = self._watch
        if watch is not None:
            watch.saving = True
        try:
            yield time.monotonic()
        finally:
            if watch is not None:
                watch.saving = False

    def _note(self) -> str:
        return ""

    def _annotated(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def _say(self, message: str) -> None:
        self._ranks.say(message)
