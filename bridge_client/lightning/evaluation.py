"""What an `Evaluation` asks of Lightning's trainer, for one call of validate(), test() or predict()."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Callable

from bridge_client._health.heartbeat import NO_STEP
from bridge_client._protocol.work import Work
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import EvaluationAdapter, StandIn
from bridge_client._session.evaluation import Evaluation
from bridge_client._session.evaluation_state import MAX_BYTES, Unfit
from bridge_client._state.attribute_state import Owner
from bridge_client.lightning import owners
from bridge_client.lightning.call import Call
from bridge_client.lightning.evaluation_loop import EvaluationLoop
from bridge_client.lightning.metrics import Metrics


class Evaluating(Call, EvaluationAdapter):
    session: Evaluation

    def __init__(self, trainer: Any, stage: str | None, signal: str | int | None) -> None:
        super().__init__(trainer)
        self.kind = trainer.state.fn.value
        self.session = Evaluation(self, stage, [signal, self.internals.requeue_signal()])
        self._loop = EvaluationLoop(trainer, self.kind)
        self._is_followed = False

    def _open(self, group: Group) -> None:
        session, loop = self.session, self._loop
        self._is_followed = session.is_active and loop.can_be_followed()
        if not self._is_followed:
            # It still stops between two batches, and the next attempt runs it again.
            return session.begin(group, None, may_be_silent=True)
        session.group = group
        session.watch()

        def reset(plain: Callable[[], None]) -> None:
            session.iterator_is_next()
            plain()

        def start(hooks: Callable[[], None]) -> None:
            hooks()
            loop.feed(session.batches(group, sum(self.lengths())))

        self.patches.enter_context(loop.around_its_start(reset, start))

    def evaluation_begins(self, batches: float) -> None:
        if not self._is_followed:
            super().evaluation_begins(batches)

    def evaluation_batch(self) -> None:
        if not self._is_followed:
            self.session.heartbeat.step_begins(NO_STEP, Work.EVALUATION)
            self.session.evaluation_batch()

    # What it is

    def owners(self) -> Mapping[str, Owner]:
        return owners.of(self.trainer)

    def idle_hooks(self) -> set[str]:
        package, word = self.internals.package(), self.kind.removesuffix("e")
        hooks = {*dir(package.LightningModule), *dir(package.Callback)} - {"forward", "__call__"}
        return {name for name in hooks if word not in name and "transfer" not in name}

    def settings(self) -> dict[str, Any]:
        return {"the trainer's precision": self.trainer.precision, "what it keeps": self._loop.keeps_outputs()}

    def log_folders(self) -> dict[str, str]:
        return {f"the {type(one).__name__}'s folder": str(one.log_dir or "") for one in self.trainer.loggers}

    # Its data

    def lengths(self) -> list[float]:
        return self._loop.lengths()

    def loaders(self) -> list[Any]:
        return self._loop.loaders()

    def stream(self) -> Iterator[Any]:
        fetcher: Iterator[Any] = self._loop.fetcher()
        return fetcher

    def restart(self, stand_in: StandIn | None) -> Iterator[Any]:
        return self._loop.restart(stand_in and (lambda loader: stand_in(loader, loader)))

    def batch_of(self, item: Any) -> Any:
        return item[0]

    # What the loop has gathered

    def capture(self) -> Any:
        if (metrics := self._metrics().capture(MAX_BYTES)) is None:
            raise Unfit(f"its metrics hold over {MAX_BYTES >> 30} GiB; return those values from the step instead")
        return metrics, self._loop.counters()

    def restore(self, saved: Any) -> None:
        if not self._metrics().restore(saved[0]):
            raise Unfit("the module has other metrics")
        self.patches.enter_context(self._loop.going_on(saved[1]))

    def outputs_since(self, cursor: Any) -> tuple[Any, Any]:
        lists = self._loop.outputs()
        return [one[at:] for one, at in zip(lists, cursor or [0] * len(lists))], list(map(len, lists))

    def put_outputs(self, pieces: list[Any]) -> Any:
        lists = self._loop.outputs()
        for piece in pieces:
            for one, more in zip(lists, piece):
                one.extend(more)
        return list(map(len, lists))

    def _metrics(self) -> Metrics:
        return Metrics(self.trainer, self._loop.logged_sums)
