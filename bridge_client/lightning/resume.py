"""Takes up the checkpoint of one fit(): loads it, says what has changed since, and goes to its place."""

from __future__ import annotations

import contextlib
import copy
from typing import TYPE_CHECKING, Any, Callable

from bridge_client._protocol import checkpoints
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.fingerprints import OTHER_DATA
from bridge_client._ranks.group import Group
from bridge_client._session.verdict import Verdict
from bridge_client._state import code, optimizers
from bridge_client._state.attributes import loads
from bridge_client._state.best_effort import BestEffort
from bridge_client.lightning import loggers, shards
from bridge_client.lightning.finished import Finished
from bridge_client.lightning.internals import Internals, has_start_hooks
from bridge_client.lightning.stored import Stored

if TYPE_CHECKING:
    from bridge_client.lightning.exact.place import Place

_STATE = "the state for an exact resume"


class Resume:
    """`match` is what the agent made of the fit's marks. With no `place`, the resume is Lightning's own."""

    def __init__(
        self,
        trainer: Any,
        found: Checkpoint,
        match: dict[str, Any],
        place: Place | None,
        best_effort: BestEffort,
        say: Callable[[str], None],
    ) -> None:
        self.is_loaded = False
        self._trainer = trainer
        self._internals = Internals(trainer)
        self._found = found
        self._match = match
        self._place = place
        self._say = say
        self._best_effort = best_effort
        self._notes: list[str] = list(match.get("changes", []))
        self._state: dict[str, Any] | None = None

    def choose(self, resume_start: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Ours beats the user's ckpt_path, which is where a fine-tuning run began."""
        if self.is_loaded:
            return resume_start(*arguments, **options)
        # Lightning's own dict, in which `on_load_checkpoint` has yet to make its changes.
        with self._expecting():
            self._checkpoint = self._internals.load(resume_start, self._found.path)
        self._stored = stored = Stored.of(self._checkpoint, self._found.path, self._trainer.global_rank)
        self.is_loaded = True
        self._notes += stored.lost
        self._notes += self._best_effort.run(code.PART, lambda: code.notice_edits(stored.code, self._say)) or []
        self._best_effort.run("ModelCheckpoint's state", self._keep_the_best)
        self._best_effort.run(loggers.PART, lambda: loggers.restore_csv_tables(self._trainer, stored.csv))
        self._copies = self._best_effort.run("the callbacks' state", self._copy) or {}

    def has_more_to_train(self, group: Group, finished: Finished) -> bool:
        """Where it has not, the script gets what the fit left the first time."""
        self._checkpoint, self._copies = {**self._checkpoint, **self._copies}, {}
        self._state = self._unpack(self._stored.state)
        if not self._found.final:
            return True
        end, had_finished = self._state or {}, bool(self._match.get("run_had_finished"))
        what = "the run had finished" if had_finished else "this stage has finished"
        if not group.on(0, lambda: finished.goes_on(end, had_finished)):
            self._checkpoint.clear()
            if lost := finished.restore(end):
                self._say(
                    f"warning: the fit had set {', '.join(lost)}, which is not restored: too large, or no plain data"
                )
            self._say(f"{what}, so it is not trained again; loaded {self._found.path}")
            return False
        self._say(f"{what} at step {self._found.step}, but the script has more to train, so it goes on")
        self._notes += finished.reopen(end, self._checkpoint)
        going_on = end.get("going_on", {}).get("state")
        self._state = self._unpack(going_on)
        return True

    def go_to_its_place(self, group: Group, settings: optimizers.Settings | None) -> Verdict:
        if not group.all(self._state is not None and self._place is not None):
            self._state = None
        if self._state is None or self._place is None:
            self._notes.append("this is Lightning's own resume, which repeats the epoch's first samples")
        else:
            self._notes += self._place.resume(group, self._state, self._checkpoint, self._load_shards_again)
        self._checkpoint.clear()
        self._trainer.should_stop &= not self._found.final
        if settings is not None:
            self._notes += (
                self._best_effort.run(optimizers.PART, lambda: settings.apply_changes(self._stored.settings)) or []
            )
        if OTHER_DATA in self._notes and OTHER_DATA not in self._match.get("changes", []):
            self._say("warning: the data has changed since the checkpoint; if a split was drawn anew, give it a seed")
        self._notice_counters()
        where = f"resumed at step {self._trainer.global_step} from {self._found.path}"
        return Verdict(
            where,
            self._notes,
            self._found.next_batch,
            self._place.data.own_order if self._place else list,
            self._best_effort,
        )

    @property
    def is_exact(self) -> bool:
        return self._state is not None

    def train(self, run: Callable[[], None]) -> None:
        """Stands in for Lightning's fit loop, which is `run`."""
        return self._place.train(self._state["place"], run) if self._state and self._place else run()

    def _unpack(self, packed: bytes | None) -> dict[str, Any] | None:
        if not packed:
            return None
        return self._best_effort.run(_STATE, lambda: {**loads(packed), "ranks": self._stored.world_size})

    def _load_shards_again(self) -> None:
        with self._expecting():
            self._internals.load_shards_again(self._found.path)

    def _expecting(self) -> contextlib.AbstractContextManager[None]:
        """By rank 0's state, so that all ranks ask for the same."""

        def stepped() -> Any:
            packed = shards.read_state(self._found.path, 0)
            return loads(packed).get("stepped") if packed else None

        flags = self._best_effort.run(_STATE, stepped) if self._internals.loads_into_a_template() else None
        return shards.expecting(self._trainer, flags or [])

    def _notice_counters(self) -> None:
        now = vars(self._trainer.lightning_module)
        numbers = {name: then for name, then in self._stored.counters.items() if type(now.get(name)) in (int, float)}
        if reset := [
            f"{name} was {then} and is now {now[name]}" for name, then in numbers.items() if now[name] != then
        ]:
            self._say(
                f"warning: no checkpoint holds the module's plain attributes: {'; '.join(reset[:5])}. If training "
                "depends on one, this resume is not exact: keep it in a buffer, or in on_save_checkpoint"
            )

    def _keep_the_best(self) -> None:
        for callback in self._trainer.checkpoint_callbacks:
            # In another folder, ModelCheckpoint would forget which models were best.
            if "dirpath" in (state := self._checkpoint.get("callbacks", {}).get(callback.state_key, {})):
                state["dirpath"] = callback.dirpath
            if (best := state.get("best_model_path")) and self._trainer.is_global_zero and not checkpoints.exists(best):
                self._say(
                    f"warning: the best checkpoint that ModelCheckpoint remembers is gone: {best}; unless a later one "
                    "beats it, loading the best will fail. Keep its folder on storage that outlives an attempt"
                )

    def _copy(self) -> dict[str, Any]:
        """Loading may consume these, and they are loaded twice."""
        hooked = [callback.state_key for callback in self._trainer.callbacks if has_start_hooks(callback)]
        states = {key: state for key, state in self._checkpoint.get("callbacks", {}).items() if key in hooked}
        return copy.deepcopy({"lr_schedulers": self._checkpoint.get("lr_schedulers"), "callbacks": states})
