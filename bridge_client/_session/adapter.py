"""What a session asks of a framework. An adapter translates between the two, and decides nothing."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Callable

from bridge_client._protocol import privacy
from bridge_client._state.best_effort import BestEffort
from bridge_client._state.parts import Part, write_rank

if TYPE_CHECKING:
    from bridge_client._identity.model import ModelFingerprint
    from bridge_client._state.attribute_state import Owner
    from bridge_client._state.loaders import Tracked

# Gives the batches of the first loader, which wraps the second, with gaps.
StandIn = Callable[[Any, Any], Iterator[Any]]


class Adapter:
    """Enough for a `Session`. The adapter owns its session, which holds it only weakly."""

    @property
    def step(self) -> int:
        """How many optimizer steps training has taken."""
        return 0

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        """On every rank: write a checkpoint, a file or a folder, that holds this rank's `state`."""
        raise NotImplementedError

    def pruned(self) -> None:
        """A new checkpoint is in the ledger, so what it keeps beside older ones may go with them."""

    def own_generators(self) -> Mapping[str, Any] | None:
        """Those that a save must leave as it found them, besides the global ones. None to leave all alone."""
        return {}

    def parameters(self) -> Iterable[tuple[object, Any]]:
        """The weights that are trained, each under a name that stays the same."""
        return ()

    def note(self) -> str:
        """On every rank: text that a later attempt gets with the checkpoint, before that is loaded."""
        return ""

    def why_no_url(self) -> str:
        """Why it can save only to a folder, if so."""
        return ""

    def log_places(self) -> Any:
        """On rank 0: where the loggers write, as JSON's values. A later launch finds it in its fit's `logs.places`."""

    def event_writers(self) -> list[Any]:
        """On rank 0: TensorBoard's `SummaryWriter`s that the fit logs to."""
        return []

    def wind_down(self) -> None:
        """The loop is about to be interrupted, and no rank has exited yet."""


class ModelAdapter(Adapter, abc.ABC):
    """Of a framework that runs a PyTorch model."""

    @property
    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def is_sharded(self) -> bool: ...

    @abc.abstractmethod
    def owners(self) -> Mapping[str, Owner]:
        """The objects in whose attributes the script may keep state."""

    def saved_objects(self) -> list[Any]:
        """Those that the framework keeps, besides the models and the optimizers, and that an owner may refer to."""
        return []


class EvaluationAdapter(ModelAdapter):
    """Enough for an `Evaluation`, which itself sets `rank`, `afresh`, and `step`: the number of batches done."""

    # The name of the script's call.
    kind: str
    rank = step = 0
    afresh = ""
    # Whether all ranks have the same outputs; and whether the loop can end with no batch, once all is restored.
    shares_outputs, can_be_handed_back = False, True

    def save(self, path: str, state: bytes | None, final: bool) -> None:
        privacy.make(path)
        write_rank(path, self.rank, state)

    def note(self) -> str:
        return self.afresh

    # What it is

    def functions(self) -> list[Any]:
        """The script's that run for each batch, besides the owners' methods."""
        return []

    @abc.abstractmethod
    def idle_hooks(self) -> set[str]:
        """The names of the owners' methods that it never calls."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """Those of the call that bear on its results."""

    @abc.abstractmethod
    def log_folders(self) -> dict[str, str]:
        """Those that the framework offers a script to write to."""

    # Its data

    @abc.abstractmethod
    def lengths(self) -> list[float]:
        """This rank's number of batches in each loader."""

    @abc.abstractmethod
    def loaders(self) -> list[Any]:
        """PyTorch's, if the batches are theirs, one loader after the other."""

    @abc.abstractmethod
    def stream(self) -> Iterator[Any]:
        """What the framework's loop would go through."""

    @abc.abstractmethod
    def restart(self, stand_in: StandIn | None) -> Iterator[Any]:
        """The same, from its beginning again."""

    def batch_of(self, item: Any) -> Any:
        return item

    # What the loop has gathered

    def capture(self) -> Any:
        """But for the outputs."""

    def restore(self, saved: Any) -> None:
        pass

    @abc.abstractmethod
    def outputs_since(self, cursor: Any) -> tuple[Any, Any]:
        """A piece of them, and the cursor after it. The first cursor is None."""

    @abc.abstractmethod
    def put_outputs(self, pieces: list[Any]) -> Any:
        """Returns the cursor after them."""


class FitAdapter(ModelAdapter):
    """Enough for a `Fit`: a session that trains a PyTorch model."""

    # Whether the script can be told to choose another folder for the checkpoints.
    takes_a_dirpath = False

    @property
    @abc.abstractmethod
    def wrapped_model(self) -> Any:
        """As training calls it, with DDP or the like around it."""

    @abc.abstractmethod
    def fingerprint(self, stage: str, best_effort: BestEffort) -> ModelFingerprint: ...

    def parameters(self) -> Iterable[tuple[object, Any]]:
        return self.model.named_parameters()  # type: ignore[no-any-return]

    # Its state

    @abc.abstractmethod
    def parts(self, final: bool) -> Mapping[str, Part]:
        """Besides those of any fit, which one of the same name replaces. A `final` checkpoint may have others."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """What it will want to read from a state, to find its way back."""

    @abc.abstractmethod
    def optimizers(self) -> tuple[list[Any], list[Any]]:
        """The optimizers, and the schedulers."""

    def optimizer_setup(self) -> Any:
        """What `replace_optimizers` needs to put these in place of the script's first; None where it cannot."""
        return None

    def replace_optimizers(self, setup: Any) -> None:
        raise NotImplementedError

    def kept_by_the_framework(self) -> Mapping[str, Mapping[str, Any]]:
        """For `rehearse --compare`: by label, the state beyond the model, the optimizers and the owners."""
        return {}

    def loader(self) -> object:
        """One whose generators count among the random state."""
        return None

    @abc.abstractmethod
    def saves_a_folder(self) -> bool:
        """If not, rank 0 holds the state of all ranks during a save."""

    # Its data

    @abc.abstractmethod
    def peek(self) -> Any:
        """The next training batch, or None. Training need not go on after this."""

    def hooks_precede_the_fetch(self) -> bool:
        """Whether, at this safe point, a hook of the script's may yet change the next batch."""
        return False

    @abc.abstractmethod
    def loaders(self) -> list[Tracked]:
        """Those that it trains on."""

    @abc.abstractmethod
    def epoch_is_over(self) -> bool:
        """Whether the next batch is the first of a new pass."""

    @abc.abstractmethod
    def go_back(self, replays: bool) -> None:
        """Take the loaders to the resume's place once more: by loading the skipped batches, or by the short cut."""

    # Its end

    # The flag with which a script ends training.
    should_stop = False

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Around the script's signal handler. If that ended training, a half-trained model would be the result."""
        stopping = self.should_stop
        try:
            yield
        finally:
            self.should_stop = stopping

    def was_cut_short(self) -> bool:
        """On every rank: whether the script has answered a signal by leaving work out, which cannot be undone."""
        return False

    def stops_early(self) -> bool:
        """Whether the script is ending training before its limits."""
        return self.should_stop

    @abc.abstractmethod
    def has_converged(self) -> bool:
        """Whether the framework's early stopping has run out of patience."""

    @abc.abstractmethod
    def limits(self) -> list[Any]:
        """How long the script has asked to train."""

    @abc.abstractmethod
    def is_at_limit(self, step: int, facts: Mapping[str, Any]) -> bool:
        """Whether a fit that had ended there has reached the present limits."""

    def schedule_follows_limits(self) -> bool:
        """Whether other limits may give other learning rates, with no setting of a scheduler to show it."""
        return True

    def continues_by_itself(self) -> bool:
        """Whether the script has asked to go on from a checkpoint, as it does once it has ended its own job."""
        return False
