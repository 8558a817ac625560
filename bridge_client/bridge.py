"""`Bridge`: what a training loop needs from the agent."""

from __future__ import annotations

import contextlib
import numbers
from collections import Counter
from typing import Callable, TypeVar

from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.connection import Connection
from bridge_client._state.generators import given as as_generator
from bridge_client._storage.catalog import Catalog, PathLike
from bridge_client.loops.random_state import RandomState

__all__ = ["Bridge", "PathLike"]

B = TypeVar("B", bound="Bridge")


class Bridge:
    """One stage of a run, seen from one process. With no agent around, it does nothing.

    The first one in an attempt owns its stage; a second with the same stage warns and does nothing.

    Args:
        stage: names this loop, where a run has several. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
        dirpath: where `save_checkpoint` writes. The default is a folder of the run.
        keep: how many of its own checkpoints `save_checkpoint` leaves.
        total_steps: the step at which the loop ends, from which `bridge-agent status` tells when that will be.
    """

    _uses_torch = False

    def __init__(
        self,
        stage: str | None = None,
        *,
        signal: str | int | None = None,
        dirpath: PathLike | None = None,
        keep: int = 2,
        total_steps: int | None = None,
    ) -> None:
        # Configurations have such numbers as 6e5.
        if total_steps is not None and not (isinstance(total_steps, numbers.Real) and 0 <= total_steps < 2**63):
            raise ValueError(f"total_steps={total_steps!r} is no number of steps; leave it out if the end is unknown")
        self._store = Catalog(dirpath, keep)
        self._loop = Connection(stage, [signal], has_workers=self._uses_torch)
        self._loop.last_step = None if total_steps is None else int(total_steps)
        self._group = Group()
        self._random: RandomState | None = None
        self._resumed: Checkpoint | None = None
        # From `resume_checkpoint` until the loop's first question.
        self._is_before_loop = False
        self._cannot_open: BridgeError | None = None
        self._save_was_requested = False
        # The step at which the loop resumed, and how often it has asked each question since.
        self._step = self._rounds = 0
        self._asked: Counter[str] = Counter()
        self.stage = self._loop.stage

    @property
    def active(self) -> bool:
        """False with no agent, once it is closed, and where another loop owns its stage."""
        return self._loop.active

    @active.setter
    def active(self, value: bool) -> None:
        self._loop.active = value

    def __enter__(self: B) -> B:
        self._open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self.close()
        self._loop.abort(error)

    def resume_checkpoint(self) -> Checkpoint | None:
        """The stage's newest good checkpoint, or None if it never had one. Raises if all are lost."""
        self._is_before_loop = True
        if not self._open():
            return None
        if self._loop.unreachable:
            raise BridgeError(self._loop.unreachable)
        found = self._resumed = self._store.newest_good(self._group)
        self._step = (found.step or 0) if found else 0
        self._loop.training_begins(self._step)
        return found

    def keep_random_state(self, *generators: object) -> None:
        """Restore the random state of the checkpoint that the loop resumes from, and save it with each later one.

        That is this rank's global state in Python, NumPy and PyTorch, and that of the `generators`. Call it once,
        when the checkpoint is loaded and nothing more will be drawn before the loop.
        """
        # Also with no agent, so that a mistake shows before the job is submitted.
        given = list(map(as_generator, generators))
        if not self._is_before_loop:
            raise BridgeError(
                "call keep_random_state() once, after resume_checkpoint() and just before the loop; "
                "anywhere else the loop would draw the same random numbers again"
            )
        self._is_before_loop = False
        if self._open():
            self._random = RandomState(self.stage, given)
            if self._resumed:
                self._random.restore(self._group, self._resumed)
            self._random.prune(self._group, [*self._store.known, *self._loop.offered])

    def stop_requested(self) -> bool:
        """Call it wherever the loop could save. After `scancel` it raises `Interrupted`: no save should start."""
        self._is_before_loop = False
        if not self._open():
            return False
        self._count("stop")
        return self._loop.stop_requested(self._group)

    def save_requested(self) -> bool:
        """Whether a periodic save is due: call `save_checkpoint`, and train on. It says so once for each."""
        self._is_before_loop = False
        if not self._open():
            return False
        self._count("save")
        self._save_was_requested = self._loop.save_requested(self._group)
        return self._save_was_requested

    def save_checkpoint(self, write: Callable[[str], object], step: int, *, final: bool = False) -> str | None:
        """Have `write(path)` make a file or folder; verify, publish and record it, and prune older ones.

        Returns its path. With no agent, nothing is written and the result is None. So it is, after a warning, where a
        save fails that `save_requested` has asked for.
        """
        if not self._open():
            return None
        periodic = self._save_was_requested and not final and self._loop.stopped_at is None
        self._save_was_requested = False
        with self._loop.saving_periodically(self._group) if periodic else contextlib.nullcontext():
            both = self._random.saving(self._group, write) if self._random else contextlib.nullcontext(write)
            with self._loop.saving(), both as write:
                saved = self._store.add(self._store.save(self._group, write, step, final))
            if self._loop.record(self._group, saved):
                self._store.prune(self._group)
                self._prune_random_states()
            return saved.path
        return None

    def record_checkpoint(self, checkpoint: PathLike, step: int | None = None, *, final: bool = False) -> None:
        """Tell the agent of a checkpoint that the loop has written itself."""
        if self._open():
            described = self._store.add(self._describe(checkpoint, step, final))
            if self._loop.record(self._group, described):
                self._prune_random_states()

    def request_requeue(self, checkpoint: PathLike | None = None, step: int | None = None) -> bool:
        """Ask for another attempt, and say whether the agent accepted. The loop should then raise `Interrupted`."""
        if not self._open():
            return False
        described = Checkpoint("", step) if checkpoint is None else self._describe(checkpoint, step, False)
        return self._loop.request(self._group, described, self._store.newest_path)

    def close(self, *, done: bool = True, together: bool = False) -> None:
        """Restore the signal handlers. `done` says that the loop ran to its end, on every rank."""
        if done or together:
            self._loop.close(self._group, done)
        else:
            self._loop.abort(BridgeError("it closed its bridge before the loop's end"))

    def _describe(self, path: PathLike, step: int | None, final: bool) -> Checkpoint:
        described = self._store.describe(self._group, path, step, final, self._loop.stopped_at)
        if self._random:
            self._random.add(self._group, described, self._store.known)
        return described

    def _prune_random_states(self) -> None:
        if self._random:
            self._random.prune(self._group, self._store.known)

    def _count(self, question: str) -> None:
        """A loop does not name its steps, so each round of questions stands for one."""
        self._asked[question] += 1
        if self._asked[question] > self._rounds:
            self._rounds += 1
            self._loop.heartbeat.step_begins(self._step + self._rounds - 1, Work.LOOP)
            self._loop.heartbeat.step_may_be_the_last()

    def _open(self) -> bool:
        if self._cannot_open is not None:
            raise self._cannot_open
        if self.active and not self._loop.is_open:
            try:
                self._loop.listen()
                self._group = Group.of_torch() if self._uses_torch else Group()
                if self._loop.open(self._group):
                    self._store.open(self._group, self.stage, self._loop.offered)
                    # For a loop that loads its checkpoint without asking us.
                    self._step = next((one.step or 0 for one in self._store.known), 0)
            except BaseException as error:
                # A script that goes on regardless must not be told that there is nothing to resume.
                self._cannot_open = BridgeError(str(error))
                self._loop.abort(error)
                raise
        return self._loop.is_open
