"""What an `Evaluation` asks of the Hugging Face `Trainer`, for one loop of evaluate() or predict()."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from transformers import TrainerCallback
from transformers import trainer as trainers
from transformers.trainer_pt_utils import nested_concat

from bridge_client import _patches
from bridge_client._ranks.group import Group
from bridge_client._session.adapter import EvaluationAdapter, StandIn
from bridge_client._session.evaluation import Evaluation
from bridge_client._state.attribute_state import Owner
from bridge_client._state.attributes import is_the_users
from bridge_client.huggingface import files, owners

Loop = Callable[[Any], Any]


class Evaluating(EvaluationAdapter):
    """`call` has the other arguments of the trainer's loop."""

    # The trainer gathers each batch's from all ranks.
    shares_outputs = True

    def __init__(self, trainer: Any, stage: str | None, signal: str | int | None, call: dict[str, Any]) -> None:
        self.trainer, self._call = trainer, call
        self.kind = "predict" if call.get("description") == "Prediction" else "evaluate"
        self.session = Evaluation(self, stage, [signal])
        # Such metrics come out of the last batch, into a variable of the loop's.
        self.can_be_handed_back = not trainer.args.batch_eval_metrics
        self._containers: list[Any] = []
        self._loader: Any = None

    def run(self, loop: Loop, loader: Any) -> Any:
        session, self._loader = self.session, loader

        def container(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self._containers.append(made := make(*arguments, **keywords))
            return made

        try:
            session.listen()
            session.watch()
            with _patches.method("evaluation's outputs", trainers, "EvalLoopContainer", container):
                output = loop(_Loader(loader, self._batches))
        except BaseException as error:
            session.abort(error)
            raise
        finally:
            self._containers.clear()
        session.close()
        return output

    def _batches(self) -> Iterator[Any]:
        self.trainer.callback_handler.eval_dataloader = self._loader
        group = Group.of_torch() if self.trainer.args.world_size > 1 else Group()
        self.session.iterator_is_next()
        # Accelerate gives all ranks as many batches.
        return self.session.batches(group, None)

    # What it is

    @property
    def model(self) -> Any:
        return self.trainer.model

    def is_sharded(self) -> bool:
        return files.is_sharded(self.trainer)

    def owners(self) -> Mapping[str, Owner]:
        used = self._functions().items()
        return {**owners.of(self.trainer), **{name: Owner(one) for name, one in used if is_the_users(one)}}

    def saved_objects(self) -> list[Any]:
        trainer = self.trainer
        return [trainer.args, trainer.optimizer, trainer.model_wrapped, *trainer.callback_handler.callbacks]

    def functions(self) -> list[Any]:
        return list(self._functions().values())

    def _functions(self) -> dict[str, Any]:
        """Those that run for each batch."""
        names = "preprocess_logits_for_metrics", *["compute_metrics"] * self.trainer.args.batch_eval_metrics
        return {name: getattr(self.trainer, name) for name in names}

    def idle_hooks(self) -> set[str]:
        return {name for name in vars(TrainerCallback) if name != "on_prediction_step"} | {"training_step"}

    def settings(self) -> dict[str, Any]:
        return {**self._call, "include_for_metrics": self.trainer.args.include_for_metrics}

    def log_folders(self) -> dict[str, str]:
        return {"output_dir": str(self.trainer.args.output_dir)}

    # Its data

    def lengths(self) -> list[float]:
        with contextlib.suppress(TypeError):
            return [len(self._loader)]
        return [float("inf")]

    def loaders(self) -> list[Any]:
        # Accelerate's others deal each batch out to the ranks.
        return [self._loader.base_dataloader] if type(self._loader).__name__ == "DataLoaderShard" else []

    def stream(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def restart(self, stand_in: StandIn | None) -> Iterator[Any]:
        loader, passes = self._loader, self.trainer.accelerator.gradient_state
        # Accelerate would go on trimming whatever the script gathers, as for that loader's last batch.
        if passes.active_dataloader is loader:
            loader.end()
        return stand_in(loader, self.loaders()[0]) if stand_in else self.stream()

    # What the loop has gathered

    def outputs_since(self, cursor: Any) -> tuple[Any, Any]:
        """As `eval_accumulation_steps` does, this moves them to the CPU."""
        every = [(one.get_arrays(), one.do_nested_concat) for one in self._containers]
        starts = cursor or [None] * len(every)
        return [_since(*one, start) for one, start in zip(every, starts)], self._cursor()

    def put_outputs(self, pieces: list[Any]) -> Any:
        for container, found in zip(self._containers, zip(*pieces)):
            if own := [one for one in found if one is not None]:
                container.arrays = _joined(own) if container.do_nested_concat else [x for one in own for x in one]
        return self._cursor()

    def _cursor(self) -> list[Any]:
        return [_lengths(one.arrays, one.do_nested_concat) for one in self._containers]


class _Loader:
    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Only the trainer's own pass.
        batches, self._batches = self._batches, functools.partial(iter, self._loader)
        return batches()


def _lengths(arrays: Any, is_nested: bool) -> Any:
    if is_nested and isinstance(arrays, (list, tuple, Mapping)):
        return [_lengths(one, True) for one in (arrays.values() if isinstance(arrays, Mapping) else arrays)]
    return None if arrays is None else len(arrays) if getattr(arrays, "ndim", 1) else 1


def _since(arrays: Any, is_nested: bool, start: Any) -> Any:
    if start is None:
        return arrays
    if is_nested and isinstance(arrays, Mapping):
        return type(arrays)({key: _since(one, True, at) for (key, one), at in zip(arrays.items(), start)})  # type: ignore[call-arg]
    if is_nested and isinstance(arrays, (list, tuple)):
        return type(arrays)(_since(one, True, at) for one, at in zip(arrays, start))
    return arrays[start:] if getattr(arrays, "ndim", 1) else arrays.reshape(1)[start:]


def _joined(pieces: list[Any]) -> Any:
    """In halves, since each join copies both sides."""
    half = len(pieces) // 2
    return nested_concat(_joined(pieces[:half]), _joined(pieces[half:])) if half else pieces[0]
