""" "Exactly" is said only where it was checked, and nothing that serves exactness ends training."""

import itertools
import random
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from bridge_client import Interrupted
from bridge_client._state import architecture, attribute_state, code, digests, generators, optimizers, order, reach
from bridge_client.lightning import loggers, metrics
from bridge_client.lightning.exact import data
from bridge_client.lightning.internals import Internals
from tests.lightning.fits import PLAIN, Killed, how_it_resumed, interrupt, kill, trainer
from tests.workloads.models import ROWS, At, Fit, Model, Rows, StatefulStream, loader, pl, stateful


def hidden_counter(**options):
    passes = 0

    class Hides:
        def __len__(self):
            return 10

        def __iter__(self):
            nonlocal passes
            passes += 1
            return iter(random.Random(passes).sample(range(10), 10))

    return loader(sampler=Hides(), **options)


class Noisy(Rows):
    def __getitem__(self, index):
        return index, ROWS[index] + random.SystemRandom().random()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (hidden_counter, ": Hides keeps its order"),
        (lambda: hidden_counter(num_workers=1, persistent_workers=True), ": Hides keeps its order"),
        (lambda: DataLoader(Noisy(10), 2), "augmentation that no seed fixes"),
    ],
    ids=["hidden counter", "with workers", "system's entropy"],
)
@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_an_order_that_is_lost_is_named(agent, capsys, make, named, how):
    def fit(at):
        saver = pl.callbacks.ModelCheckpoint(every_n_train_steps=1)
        trainer(at, saver, enable_checkpointing=True, max_epochs=3).fit(Model(), make())

    with pytest.raises((Interrupted, Killed)):
        fit(At(12) if how == "stopped" else At(13, kill))
    agent.next_attempt(99)
    fit(At(0))
    notes = how_it_resumed(capsys.readouterr().err)
    assert "the first batch is not the one that came after the save" in notes and named in notes


def test_an_order_that_is_lost_is_not_called_exact_after_a_stop_in_validation(agent, capsys):
    with pytest.raises(Interrupted):
        trainer(At(6), num_sanity_val_steps=0).fit(Model(), hidden_counter(), loader(4))
    agent.next_attempt()
    trainer().fit(Model(), hidden_counter(), loader(4))
    assert how_it_resumed(capsys.readouterr().err) == "the order that Hides gives could not be checked"


def test_a_flag_is_not_restored_without_what_it_stands_for(agent, capsys):
    class Lazy(Rows):
        opened = False

        def __getitem__(self, index):
            if not self.opened:
                self.opened, self.lock = True, threading.Lock()
            with self.lock:
                return super().__getitem__(index)

    with pytest.raises(Interrupted):
        trainer(At(7)).fit(Model(), DataLoader(Lazy(10), 2))
    agent.next_attempt()
    trainer().fit(Model(), DataLoader(Lazy(10), 2))
    assert how_it_resumed(capsys.readouterr().err) == "exactly"


def test_a_best_checkpoint_that_is_gone_is_named_at_the_resume(agent, tmp_path, capsys):
    options = {"checkpointing": {"monitor": "val"}}
    interrupt(agent, first := Fit(PLAIN, tmp_path, 0, At(11), **options))
    Path(best := first.trainer.checkpoint_callback.best_model_path).unlink()
    Fit(PLAIN, tmp_path, 0, **options).run()
    assert f"the best checkpoint that ModelCheckpoint remembers is gone: {best}" in capsys.readouterr().err


def broken(*arguments, **keywords):
    raise ZeroDivisionError("planted")


def survives(agent, capsys, fit, plant=lambda attempt: None):
    """Stop `fit` after three steps, resume it, and give what the resume called approximate."""
    plant(1)
    with pytest.raises(Interrupted):
        fit(At(3))
    assert agent.records("checkpoint")[-1]["step"] == 3
    assert capsys.readouterr().err.count("warning:") <= 1
    agent.next_attempt()
    plant(2)
    assert fit(At(0)).current_epoch == 2
    assert agent.records("checkpoint")[-1]["final"]
    said = capsys.readouterr().err
    assert said.count("warning:") <= 1
    assert "resumed at step 3" in said
    return how_it_resumed(said)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((metrics.Metrics, name) for name in ("capture", "restore")),
        *((attribute_state.AttributeState, name) for name in ("__init__", "capture", "restore")),
        *((generators, name) for name in ("take", "put")),
        *((order.Order, name) for name in ("watch", "take", "put")),
        (data.Data, "capture"),
        (order, "own_order"),
        (reach, "walk"),
        *((architecture.Architecture, name) for name in ("__init__", "changes", "put_layers")),
        *((Internals, name) for name in ("counters", "set_counters", "cycle")),
        *((loggers, name) for name in ("csv_tables", "restore_csv_tables", "whereabouts", "return_to")),
        *((optimizers.Settings, name) for name in ("__init__", "apply_changes")),
        *((digests, name) for name in ("of", "of_weights")),
        (code, "sources"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_an_error_of_ours_makes_the_resume_approximate(agent, tmp_path, capsys, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, broken)
    notes = survives(agent, capsys, lambda at: Fit(PLAIN, tmp_path, 0, at, num_sanity_val_steps=0).run().trainer)
    assert "ZeroDivisionError: planted" in notes or "Lightning's own resume" in notes


@pytest.mark.parametrize("fault", ["state_dict raises", "state cannot be pickled", "load_state_dict raises"])
def test_a_loader_whose_state_fails_still_trains_and_saves(agent, capsys, fault):
    class Faulty(DataLoader):
        def state_dict(self):
            return broken() if fault == "state_dict raises" else {"at": 0 if "load" in fault else lambda: 0}

        load_state_dict = broken

    def fit(at):
        (fitted := trainer(at)).fit(Model(), Faulty(Rows(10), 2))
        return fitted

    assert "a loader's place could not be kept" in survives(agent, capsys, fit)


def test_a_loader_that_fails_after_the_save_does_not_cost_the_requeue(agent, capsys):
    class Fails(StatefulStream):
        def __iter__(self):
            yield from itertools.islice(super().__iter__(), 8)
            if agent.attempt == 1:
                raise OSError("the file server has gone")

    def fit(at):
        (fitted := trainer(at)).fit(Model(), stateful(Fails()))
        return fitted

    assert "the order that Fails gives could not be checked" in survives(agent, capsys, fit)
    assert len(agent.records("request")) == 1


def test_unusual_parameters_and_batches(agent, capsys):
    class Unusual(Model):
        def __init__(self):
            super().__init__()
            self.lazy = torch.nn.LazyLinear(1)
            self.odd = torch.nn.ParameterList([torch.ones(2, dtype=torch.cfloat), torch.ones(0), torch.ones(())])

        def training_step(self, batch, batch_idx):
            return self.lazy(batch["rows"].float()).sum()

    class Picture:
        """As one of PIL's, which offers an array but has no shape."""

        __array_interface__ = property(broken)

    def collate(samples):
        rows = torch.stack([row for _, row in samples])
        wide = rows.bfloat16().repeat(300, 1)
        return {
            "rows": wide,
            "sparse": rows.to_sparse(),
            "text": ["a b", b"\xff"],
            "array": rows.numpy(),
            "image": Picture(),
        }

    def fit(at):
        (fitted := trainer(at)).fit(Unusual(), loader(collate_fn=collate))
        return fitted

    assert survives(agent, capsys, fit) == "exactly"


class CountsAfterEachBatch(Model):
    def on_train_batch_end(self, *_):
        self.net[2].bias.data += 0.1


@pytest.mark.parametrize(
    ("kind", "saves", "options", "steps"),
    [
        (Model, {"save_on_train_epoch_end": False}, {"accumulate_grad_batches": 2, "val_check_interval": 3}, []),
        (Model, {"save_on_train_epoch_end": False}, {"accumulate_grad_batches": 2, "val_check_interval": 4}, [2]),
        (CountsAfterEachBatch, {"every_n_train_steps": 1}, {}, []),
    ],
    ids=["within a step", "between steps", "before the module's hook"],
)
def test_the_scripts_checkpoint_counts_only_where_a_resume_would_be_exact(agent, kind, saves, options, steps):
    saver = pl.callbacks.ModelCheckpoint(**saves)
    with pytest.raises(Killed):
        fitted = trainer(saver, At(7, kill), enable_checkpointing=True, num_sanity_val_steps=0, **options)
        fitted.fit(kind(), loader(), loader(2))
    assert saver.best_model_path and [one["step"] for one in agent.records("checkpoint")] == steps
