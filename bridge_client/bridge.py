"""`Bridge`: what a training loop needs from the agent."""

from __future__ import annotations

import dis
import numbers
import sys
from collections import Counter
from types import FrameType
from typing import Callable, TypeVar

from bridge_client._identity.fingerprint import Fingerprint
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._state.generators import is_generator
from bridge_client._storage.catalog import Catalog, PathLike
from bridge_client.loops.plain import PlainLoop

__all__ = ["Bridge"]

B = TypeVar("B", bound="Bridge")


class Bridge:
    """One stage of a run, seen from one process. With no agent around, it does nothing.

    It is known again by its command and by the place where it is made, as a fit is.

    Args:
        stage: names this loop, where nothing else tells it from another. The default is `$REQUEUE_BRIDGE_STAGE`.
        signal: a warning signal to hear besides the agent's.
        dirpath: where `save_checkpoint` writes. The default is a folder of the run.
        keep: how many of its own checkpoints `save_checkpoint` leaves. The default is two and a much older one.
        total_steps: the step at which the loop ends, from which `bridge-agent status` tells when that will be.
    """

    _uses_torch = False

    def __init__(
        self,
        stage: str | None = None,
        *,
        signal: str | int | None = None,
        dirpath: PathLike | None = None,
        keep: int | None = None,
        total_steps: int | None = None,
    ) -> None:
        # Configurations have such numbers as 6e5.
        if total_steps is not None and not (isinstance(total_steps, numbers.Real) and 0 <= total_steps < 2**63):
            raise ValueError(f"total_steps={total_steps!r} is no number of steps; leave it out if the end is unknown")
        self._loop = PlainLoop(stage, signal, Catalog(dirpath, keep), self._uses_torch)
        self._session = self._loop.session
        self._session.will_end_at(total_steps)
        self.stage, best_effort = self._session.stage, self._session.best_effort
        self._fingerprint = Fingerprint(self.stage, best_effort, {"max_steps": total_steps}) if self.active else None
        self._resumed: Checkpoint | None = None
        # From `resume_checkpoint` until the loop's first question.
        self._is_before_loop = False
        self._cannot_open: BridgeError | None = None
        self._save_was_requested = self._has_weights = False
        # The step at which the loop resumed, and how often it has asked each question since.
        self._step = self._rounds = 0
        self._asked: Counter[str] = Counter()

    @property
    def active(self) -> bool:
        """False with no agent, once it is closed, and where the agent has no stage for it."""
        return self._session.is_active

    def __enter__(self: B) -> B:
        self._open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self.close()
        self._session.abort(error)

    def resume_checkpoint(self) -> Checkpoint | None:
        """The stage's newest good checkpoint, or None if it never had one. Raises if all are lost."""
        self._is_before_loop = True
        if not self._open():
            return None
        found = self._resumed = self._session.find()
        self._step = (found.step or 0) if found else 0
        return found

    def keep_random_state(self, *generators: object) -> None:
        """Restore the random state of the checkpoint that the loop resumes from, and save it with each later one.

        That is this rank's global state in Python, NumPy and PyTorch, and that of the `generators`. Call it once,
        when the checkpoint is loaded and nothing more will be drawn before the loop.
        """
        # Also with no agent, so that a mistake shows before the job is submitted.
        for one in generators:
            if not is_generator(one):
                raise TypeError(
                    f"keep_random_state() cannot keep a {type(one).__name__}; pass each random.Random, NumPy Generator "
                    "or RandomState, or torch.Generator as an argument of its own. The libraries' global generators "
                    "need none"
                )
        if not self._is_before_loop:
            raise BridgeError(
                "call keep_random_state() once, after resume_checkpoint() and just before the loop; "
                "anywhere else the loop would draw the same random numbers again"
            )
        self._is_before_loop = False
        if self._open():
            self._weights_are_made()
            self._loop.keep_random_state(generators, self._resumed)

    def stop_requested(self) -> bool:
        """Call it wherever the loop could save. After `scancel` it raises `Interrupted`: no save should start."""
        self._is_before_loop = False
        if not self._open():
            return False
        self._count("stop")
        return self._session.stop_is_due()

    def save_requested(self) -> bool:
        """Whether a periodic save is due: call `save_checkpoint`, and train on. It says so once for each."""
        self._is_before_loop = False
        if not self._open():
            return False
        self._count("save")
        self._save_was_requested = self._session.save_is_due()
        return self._save_was_requested

    def save_checkpoint(self, write: Callable[[str], object], step: int, *, final: bool = False) -> str | None:
        """Have `write(path)` make a file or folder; verify, publish and record it, and prune older ones.

        Returns its path. With no agent, nothing is written and the result is None. So it is, after a warning, where a
        save fails that `save_requested` has asked for. Such a save ends in the background, unless its path is used.
        """
        if not self._open():
            return None
        self._weights_are_made()
        periodic = self._save_was_requested and not final and not self._session.is_stopping
        self._save_was_requested = False
        saved = self._loop.save_with(write, step, final, periodic, periodic and _uses_the_result(sys._getframe(1)))
        return saved.path if saved else None

    def record_checkpoint(self, checkpoint: PathLike, step: int | None = None, *, final: bool = False) -> None:
        """Tell the agent of a checkpoint that the loop has written itself."""
        if self._open():
            self._weights_are_made()
            self._session.record(self._loop.describe(checkpoint, step, final))

    def request_requeue(self, checkpoint: PathLike | None = None, step: int | None = None) -> bool:
        """Ask for another attempt, and say whether the agent accepted. The loop should then raise `Interrupted`."""
        if not self._open():
            return False
        described = Checkpoint("", step) if checkpoint is None else self._loop.describe(checkpoint, step, False)
        return self._session.request_requeue(described)

    def close(self, *, done: bool = True) -> None:
        """Restore the signal handlers. `done` says that the loop ran to its end, on every rank."""
        if done:
            self._session.close()
        else:
            self._session.abort(BridgeError("it closed its bridge before the loop's end"))

    def _count(self, question: str) -> None:
        """A loop does not name its steps, so each round of questions stands for one."""
        self._weights_are_made()
        if self._resumed and not self._rounds:
            self._loop.has_resumed()
        self._asked[question] += 1
        if self._asked[question] > self._rounds:
            self._rounds += 1
            self._session.heartbeat.step_begins(self._step + self._rounds - 1, Work.LOOP)
            self._session.heartbeat.step_may_be_the_last()

    def _weights_are_made(self) -> None:
        """The process may still hold those of an earlier loop, which had diverged."""
        if not self._has_weights:
            self._session.weights_are_made()
        self._has_weights = True

    def _open(self) -> bool:
        if self._cannot_open is not None:
            raise self._cannot_open
        if self.active and not self._session.is_open:
            try:
                self._session.listen()
                self._session.begin(Group.of_torch() if self._uses_torch else Group(), self._fingerprint)
                # For a loop that loads its checkpoint without asking us.
                self._step = next((one.step or 0 for one in self._session.known), 0)
            except BaseException as error:
                # A script that goes on regardless must not be told that there is nothing to resume.
                self._cannot_open = BridgeError(str(error))
                self._session.abort(error)
                raise
        return self._session.is_open


def _uses_the_result(caller: FrameType) -> bool:
    """A script that is given a path may open it at once."""
    following = (one for one in dis.get_instructions(caller.f_code) if one.offset > caller.f_lasti)
    return next(following).opname != "POP_TOP"
