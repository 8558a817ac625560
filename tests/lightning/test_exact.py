"""A run that is stopped anywhere ends bit for bit as one that never was."""

import re
import signal

import pytest

from tests.lightning.fits import Killed, how_it_resumed, kill, stopped, undisturbed
from tests.rig.selection import full, full_except
from tests.workloads.models import CONFIGURATIONS, At, Fit, Witness, pl

BEST_TWO = {"monitor": "val", "save_top_k": 2, "save_last": True}
# The result is the same, but the client cannot know that.
UNPROVEN = {
    **dict.fromkeys(
        ("iterable", "several loaders, one endless"), "exactly|the order that Stream gives could not be checked"
    ),
    "counted passes": "exactly|the order that CountsPasses gives could not be checked",
}


def options_of(name):
    options = {"checkpointing": BEST_TWO} if "val" in CONFIGURATIONS[name]() and name != "swapped weights" else {}
    return {**options, "num_sanity_val_steps": int(name == "persistent workers") * 2}


def assert_says_exactly(said, name, where):
    assert "warning:" not in said
    assert re.fullmatch(UNPROVEN.get(name, "exactly"), how_it_resumed(said)), where


class AtEachNewBatch(pl.Callback):
    """Warns at each batch of a run once. A validation starts again after a stop, so it must get further each time."""

    def __init__(self, trained, warned):
        self.trained, self.witness = trained, Witness(warned=warned)

    def on_train_batch_start(self, trainer, module, batch, index, *_):
        place = self.trained + len(module.seen), trainer.training, index
        if not trainer.sanity_checking and place not in self.witness.warned:
            self.witness.warned.add(place)
            signal.raise_signal(signal.SIGUSR1)

    on_validation_batch_start = on_train_batch_start


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_one_run_is_stopped_at_every_batch(agent, tmp_path, capsys, name):
    options = options_of(name)
    expected, samples, batches = undisturbed(name, tmp_path, **options)
    seen, warned = [], set()
    for stops in range(batches + 1):
        fit = Fit(name, tmp_path / "chain", stops, AtEachNewBatch(len(seen), warned), **options)
        interrupted = stopped(fit)
        seen += fit.model.seen
        assert seen == samples[: len(seen)], f"after {stops} stops"
        said = capsys.readouterr().err
        if stops:
            assert_says_exactly(said, name, f"after {stops} stops")
        if not interrupted:
            break
        agent.next_attempt()
    assert (seen, fit.outcome()) == (samples, expected)
    assert len(warned) == batches - (name == "persistent workers") and stops >= fit.trainer.global_step - 1


@pytest.mark.parametrize("name", full_except(CONFIGURATIONS, "counted passes"))
def test_stopped_at_every_batch(agent, tmp_path, capsys, name):
    """Each stop is its run's first, so what is saved comes from a process that began at step 0."""
    options = options_of(name)
    expected, samples, batches = undisturbed(name, tmp_path, **options)
    stops = 0
    for n in range(1 + (name == "persistent workers"), batches + 1):
        fit = Fit(name, tmp_path / str(n), 0, At(n), stage=str(n), **options)
        seen = fit.model.seen
        if not stopped(fit):
            # The signal came after the last safe point; the next stage would hear it.
            assert fit.outcome() == expected
            agent.next_attempt(99)
            continue
        stops += 1
        agent.next_attempt()
        fit = Fit(name, tmp_path / str(n), 1000 + n, stage=str(n), **options).run()
        assert seen + fit.model.seen == samples, f"stopped at batch {n}"
        assert fit.outcome() == expected, f"stopped at batch {n}"
        assert_says_exactly(capsys.readouterr().err, name, f"stopped at batch {n}")
    assert stops >= batches - 4


@pytest.mark.parametrize(
    "name",
    [
        "shuffle and dropout",
        "accumulation",
        "persistent workers",
        "iterable",
        "stateful iterable",
        "several loaders",
        "reloaded loaders",
        "counted passes",
        "own loader shuffled in place",
        "stream across epochs",
    ],
)
def test_a_chain_of_stops(agent, tmp_path, name):
    expected, samples, _ = undisturbed(name, tmp_path, num_sanity_val_steps=0)
    seen = []
    for attempt in range(40):
        # Long enough for a validation, which starts again after a stop.
        fit = Fit(name, tmp_path / "chain", attempt, At(1 + attempt % 3), num_sanity_val_steps=0)
        interrupted = stopped(fit)
        seen += fit.model.seen
        if not interrupted:
            break
        agent.next_attempt()
    assert attempt >= 3
    assert (seen, fit.outcome()) == (samples, expected)


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [
        ("shuffle and dropout", {"every_n_train_steps": 1}),
        full("max_steps", {"every_n_train_steps": 2}),
        full("iterable", {"every_n_train_steps": 1}),
        full("stateful", {"every_n_train_steps": 1}),
        full("stateful iterable", {"every_n_train_steps": 1}),
        full("val_check_interval", {"save_on_train_epoch_end": False}),
        ("plateau on validation", {"save_on_train_epoch_end": False, **BEST_TWO}),
        full("plateau on validation", {"save_on_train_epoch_end": True}),
        full("plateau on training", {}),
        ("early stopping", {}),
        full("persistent workers", {}),
        full("stateful", {}),
        ("stateful iterable", {}),
        full("own generator", {}),
        full("reloaded loaders", {}),
        ("batch list shuffled in place", {}),
        ("stream across epochs", {"every_n_train_steps": 1}),
    ],
    ids=str,
)
def test_killed_at_every_batch_and_resumed_from_the_users_checkpoint(agent, tmp_path, name, checkpointing):
    options = {"checkpointing": checkpointing, "num_sanity_val_steps": 0}
    expected, samples, batches = undisturbed(name, tmp_path, **options)
    resumed = 0
    for n in range(2, batches + 1):
        with pytest.raises(Killed):
            Fit(name, tmp_path / str(n), 0, At(n, kill), stage=str(n), **options).run()
        saved = [record["step"] for record in agent.records("checkpoint") if record["stage"] == str(n)]
        agent.next_attempt(99)
        if saved:
            resumed += 1
            fit = Fit(name, tmp_path / str(n), 1000 + n, stage=str(n), **options).run()
            assert fit.model.seen == samples[saved[-1] :], f"killed at batch {n}"
            assert fit.outcome() == expected, f"killed at batch {n}"
    assert resumed >= 4
