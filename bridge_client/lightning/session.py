"""The bridge during one call of validate(), test() or predict(), and what a fit() has in common with those."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, NoReturn

from bridge_client.distributed import DistributedBridge
from bridge_client.errors import Interrupted
from bridge_client.lightning import loggers, search
from bridge_client.lightning.internals import Internals, nothing
from bridge_client.signals import parse_signal


class Session(DistributedBridge):
    """Nothing is saved here: the next attempt loads the finished stage, and evaluates again."""

    def __init__(self, trainer: Any, stage: str | None, protected: bool = True, **options: Any) -> None:
        super().__init__(stage, **options)
        self._trainer = trainer
        self._internals = Internals(trainer)
        self._batches_left = 0.0
        # In a search, a short loop may be over before it has told the agent anything.
        self._silent = self._was_silent = False
        self._search = search.current()
        self._began = time.monotonic()
        if signal := self._internals.requeue_signal():
            self._signals.append(parse_signal(signal))
        self._listen()
        if not protected:
            self._stand_aside()

    def begin(self) -> None:
        """Called on every rank once they can talk to each other."""
        alone = self.active and not self._has_peers()
        if alone and self._search.allows_silence() and self._has_nothing_to_load():
            self._silent = self._was_silent = True
            self._join()
        else:
            self.__enter__()
        # Also without a stage: Lightning's own requeue would hand this model's weights to the next fit().
        self._wrap("install handlers", self._loop_begins if self.active else nothing)
        self._wrap("choose checkpoint", self._choose_checkpoint)

    def stop_requested(self) -> bool:
        if self._silent:
            short = time.monotonic() - self._began < search.SILENT_SECONDS
            if short and not (self._signal_seen() or self._search.stop_may_be_due()):
                return False
            self._speak_up()
        return super().stop_requested()

    def close(self, *, done: bool = True, together: bool = False) -> None:
        if done and self._signal_seen():
            # The agent passes the warning on to the next loop.
            self._speak_up()
        super().close(done=done, together=together)

    def evaluation_begins(self, batches: Any) -> None:
        """Only the batches that every rank has are safe points: the others would be waiting for the metrics."""
        if self.active:
            count = sum(batches) if isinstance(batches, list) else batches
            counts = self._ranks.gather(count)
            self._batches_left = 0 if math.inf in counts and len(counts) > 1 else min(counts)

    def evaluation_batch(self) -> None:
        if self._batches_left > 0:
            self._batches_left -= 1
            if self.stop_requested():
                self._stop()

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        """Only a fit() has any."""

    def failed(self) -> None:
        self.close(done=False)

    def _signal_seen(self) -> int:
        return self._listener.seen if self._listener else 0

    def _has_nothing_to_load(self) -> bool:
        return True

    def _speak_up(self) -> None:
        if self._silent:
            self._silent = False
            self._open()

    def _greet(self) -> dict[str, Any] | None:
        answer = super()._greet()
        if answer is not None:
            self._search.heard(answer["match"], answer["stop_due"])
        return answer

    def _stop(self) -> NoReturn:
        self._leave(step=None)

    def _leave(self, step: int | None) -> NoReturn:
        self.request_requeue(step=step)
        loggers.finish(self._trainer)
        self._ranks.gather(None)
        self.close(done=False, together=True)
        raise Interrupted

    def _wrap(self, seam: str, wrapper: Callable[..., Any]) -> None:
        if self._internals.has(seam):
            self._cleanup.enter_context(self._internals.wrap(seam, wrapper))

    def _loop_begins(self, install_lightnings_handlers: object) -> None:
        """Lightning's handlers save and broadcast inside the handler, so they are left out."""
        self._listen()

    def _choose_checkpoint(
        self, resume_start: Callable[..., None], path: Any = None, *more: Any, **options: Any
    ) -> None:
        if self._internals.is_stray(path):
            self._say(
                f"warning: not loading {path}, which any job may have written; to use it, rename it and pass ckpt_path"
            )
            path = None
        resume_start(path, *more, **options)

    def _claim(self) -> tuple[str, str]:
        # An evaluation may come after the fit() of its stage, and takes nothing from it.
        return super()._claim() if self._trainer.state.fn == "fit" else ("", "")

    def _has_peers(self) -> bool:
        # One rank may evaluate alone while the process group still exists.
        return self._trainer.world_size > 1 and super()._has_peers()
