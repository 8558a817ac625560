"""Restoring what scripts keep in plain attributes must not break what worked without it."""

import itertools
import os
import random
import tempfile
import time
import types

import numpy
import pytest
import torch

from bridge_client import Interrupted
from bridge_client._session import fit_state
from tests.lightning.fits import alone, how_it_resumed, trainer
from tests.workloads.models import At, Model, Witness, loader, pl


class Averages(pl.Callback):
    """Of the tensors that the model goes on changing."""

    mean = None

    def on_train_start(self, trainer, module):
        self.live = list(module.state_dict().values())
        self.mean = self.mean or [one.clone() for one in self.live]

    def on_train_batch_end(self, *_):
        for mean, live in zip(self.mean, self.live):
            mean.lerp_(live, 0.2)

    def result(self, module):
        return [one.tolist() for one in self.mean]


class AveragesAndSaves(Averages):
    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Table(torch.nn.Module):
    """As a rotary embedding's cache."""

    def __init__(self):
        super().__init__()
        self.grow(2)

    def grow(self, length):
        self.length = length
        self.register_buffer("cos", torch.arange(length).cos(), persistent=False)


class Caches(pl.Callback):
    def __init__(self):
        self.table = Table()

    def setup(self, trainer, module, stage):
        module.table = self.table

    def on_train_batch_start(self, *_):
        if self.table.length < 4:
            self.table.grow(4)

    def result(self, module):
        return module.table.cos.tolist()


class Meter:
    count = 0


class MakesAHelper(pl.Callback):
    def on_train_start(self, *_):
        self.meter = Meter()

    def on_train_batch_end(self, *_):
        self.meter.count += 1

    def result(self, module):
        return self.meter.count


class WarmsUp(pl.Callback):
    """Its flag is back at its first value by the save. Its other names look like a clock's and a signal's."""

    def __init__(self):
        self.warm, self.t, self.lr_critic, self.stop_aug = False, 1.0, 1.0, False

    def on_train_start(self, *_):
        self.warm = True

    def on_train_batch_end(self, trainer, *_):
        self.t, self.lr_critic = self.t * 0.9, self.lr_critic / 2
        if trainer.global_step == 2:
            self.warm, self.stop_aug = False, True

    def result(self, module):
        return self.warm, self.t, self.lr_critic, self.stop_aug


class EndsDropout(pl.Callback):
    has_ended = False

    def on_train_batch_end(self, trainer, module, *_):
        if not self.has_ended:
            self.has_ended = True
            module.net[1].eval()

    def result(self, module):
        return self.has_ended


class HasADeadline(pl.Callback):
    def on_train_start(self, *_):
        folder = tempfile.TemporaryDirectory(dir=os.getcwd())
        self.deadline, self.until, self.scratch = time.time() + 3600, time.monotonic() + 3600, folder.name
        self.witness = Witness(folder=folder, values=(self.deadline, self.until, self.scratch))

    def on_exception(self, *_):
        self.witness.folder.cleanup()

    def result(self, module):
        return self.witness.values == (self.deadline, self.until, self.scratch)


class SetsABias(pl.Callback):
    def on_fit_start(self, trainer, module):
        torch.nn.init.constant_(module.net[2].bias, 0.3)

    def result(self, module):
        return module.net[2].bias.item()


class HooksOnce(pl.Callback):
    is_hooked = False

    def on_train_batch_start(self, trainer, module, *_):
        if not self.is_hooked:
            self.is_hooked = True
            module.net.register_forward_hook(lambda layer, inputs, output: output * 2)

    def result(self, module):
        return len(module.net._forward_hooks)


class KeepsThingsInLists(pl.Callback):
    """Helpers, models and generators in lists and dicts; a bag of values; a table of which few numbers change."""

    def __init__(self):
        self.meters, self.bag = {"steps": Meter()}, types.SimpleNamespace(steps=0)
        self.means, self.draws = [torch.nn.Linear(1, 1)], {"noise": random.Random(0)}
        self.losses, self.visits = torch.zeros(500_000), numpy.zeros(500_000)
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(1000, 4))
        self.flags, self.scaler = [0] * 5000, torch.amp.GradScaler("cpu")

    def on_train_batch_end(self, trainer, module, *_):
        at = trainer.global_step
        self.meters["steps"].count += 1
        self.bag.steps += self.draws["noise"].random()
        self.means[0].bias.data += 1
        self.losses[at] = self.visits[at] = self.flags[at] = self.table.weight[at + 1] = 1
        self.scaler.set_growth_interval(self.scaler.get_growth_interval() + 1)

    def result(self, module):
        sums = self.losses.sum().item(), self.visits.sum(), sum(self.flags), self.scaler.get_growth_interval()
        return (
            self.meters["steps"].count,
            self.bag.steps,
            self.means[0].bias.item(),
            sums,
            self.table.weight.sum().item(),
        )


class SavesOnlySome(AveragesAndSaves):
    steps = 0

    def on_train_batch_end(self, *_):
        super().on_train_batch_end()
        self.steps += 1

    def result(self, module):
        return super().result(module), self.steps


class LooksLikeAClock(pl.Callback):
    """Its values are larger than the clock of a node that has just started."""

    def __init__(self):
        self.t, self.last_loss, self.audio_seconds = 1e8, 5e7, 0.0

    def on_train_batch_end(self, trainer, module, *_):
        self.t, self.last_loss, self.audio_seconds = self.t - 1, self.last_loss / 1.001, self.audio_seconds + 3600.5
        module.hparams["beta"] = module.hparams.get("beta", 0) + 1

    def result(self, module):
        return self.t, self.last_loss, self.audio_seconds, module.hparams["beta"]


class ThawsDropout(pl.Callback):
    def setup(self, trainer, module, stage):
        module.net[1].eval()

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.net[1].train()

    def result(self, module):
        return module.net[1].training


class SharesWhatItMakes(pl.Callback):
    """With the optimizer, with a hook on a layer, and between two of its attributes."""

    def on_train_start(self, trainer, module):
        self.groups, self.history = trainer.optimizers[0].param_groups, {"sums": []}
        self.sums = self.history["sums"]
        self.outputs = outputs = []
        module.net.register_forward_hook(lambda layer, _, output: outputs.append(output.sum().item()))

    def on_train_batch_end(self, *_):
        self.sums.append(self.outputs.pop())
        self.groups[0]["eps"] *= 2

    def result(self, module):
        return self.history


class ChangesItsWays(pl.Callback):
    """Deep in a dict, in an iterator, by another method, by a deletion, and in the trainer's settings."""

    def __init__(self):
        self.settings, self.scales = {"losses": [{"weight": 1.0}]}, itertools.cycle([1, 2, 3, 4])
        self.act, self.anchor, self.warm = self.add, None, True

    def add(self):
        self.settings["losses"][0]["weight"] += next(self.scales)

    def multiply(self):
        self.settings["losses"][0]["weight"] *= next(self.scales)

    def on_train_start(self, *_):
        self.anchor = torch.ones(2)

    def on_train_batch_end(self, trainer, *_):
        self.act()
        if trainer.global_step == 2:
            self.act, self.anchor, trainer.gradient_clip_val = self.multiply, None, 0.01
            del self.warm

    def result(self, module):
        return self.settings, self.anchor, hasattr(self, "warm")


def script(kind, at=0):
    pl.seed_everything(0)
    trainer(callback := kind(), At(at)).fit(model := Model(), loader())
    return [one.tolist() for one in model.parameters()], callback.result(model)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        *((kind, "exactly") for kind in (Averages, AveragesAndSaves, Caches, MakesAHelper, WarmsUp, EndsDropout)),
        *((kind, "exactly") for kind in (HasADeadline, SetsABias, KeepsThingsInLists, SavesOnlySome, LooksLikeAClock)),
        *((kind, "exactly") for kind in (ThawsDropout, SharesWhatItMakes, ChangesItsWays)),
        (HooksOnce, "the hooks that training had added to the model could not be restored"),
    ],
)
def test_it_ends_as_it_does_alone(agent, capsys, kind, said):
    with alone():
        expected = script(kind)
    for _ in range(2):
        with pytest.raises(Interrupted):
            script(kind, at=3)
        agent.next_attempt()
    assert how_it_resumed(capsys.readouterr().err) == said
    assert script(kind) == expected


def test_a_finished_fit_keeps_its_weights_from_a_hook_that_runs_again(agent):
    first = script(SetsABias)
    agent.next_attempt(99)
    assert script(SetsABias) == first


def test_our_patches_are_no_attributes_of_a_checkpointer(agent, capsys):
    class Saves(pl.callbacks.ModelCheckpoint):
        pass

    for _ in range(2):
        trainer(Saves(), enable_checkpointing=True).fit(Model(), loader())
        agent.next_attempt(99)
    assert "not trained again" in (said := capsys.readouterr().err) and "warning" not in said


def test_a_helper_that_cannot_be_copied_is_named_though_a_hook_makes_it_again(agent, capsys):
    class HoldsTheModel(MakesAHelper):
        def on_train_start(self, trainer, module):
            self.meter = Meter()
            self.meter.module = module

    with pytest.raises(Interrupted):
        script(HoldsTheModel, at=3)
    agent.next_attempt()
    script(HoldsTheModel)
    assert how_it_resumed(capsys.readouterr().err) == "meter of HoldsTheModel 1 could not be restored"


def test_attributes_that_are_slow_to_copy_are_named_once_and_copied_only_for_a_stop(agent, capsys, monkeypatch):
    class Hoards(Model):
        def on_train_batch_end(self, outputs, *_):
            self.losses = [*getattr(self, "losses", ()), outputs["loss"]]

    def fit(at):
        options = {"enable_checkpointing": True, "max_epochs": 4, "num_sanity_val_steps": 0}
        trainer(At(at), **options).fit(model := Hoards(), loader(), loader(2))
        return model

    monkeypatch.setattr(fit_state, "_FREE_SECONDS", 0)
    monkeypatch.setattr(fit_state, "_SHARE_OF_TIME", 0)
    with pytest.raises(Interrupted):
        fit(at=20)
    assert capsys.readouterr().err.count("copying the plain attributes, most of all losses of the module") == 1
    assert [record["step"] for record in agent.records("checkpoint")] == [17]
    agent.next_attempt()
    assert len(fit(at=0).losses) == 20


def test_what_is_large_in_a_callback_with_a_state_is_checked_and_not_copied(agent, capsys):
    class Forgets(pl.Callback):
        def __init__(self):
            self.kept, self.forgotten = torch.zeros(2_000_000), torch.zeros(2_000_000)

        def on_train_batch_end(self, *_):
            self.kept += 1
            self.forgotten += 1

        def state_dict(self):
            return {"kept": self.kept}

        def load_state_dict(self, state):
            self.kept = state["kept"]

    with pytest.raises(Interrupted):
        trainer(Forgets(), At(3)).fit(Model(), loader())
    assert os.path.getsize(agent.records("checkpoint")[-1]["path"]) < 9_000_000
    agent.next_attempt()
    trainer(Forgets(), At(0)).fit(Model(), loader())
    assert how_it_resumed(capsys.readouterr().err) == "forgotten of Forgets 1 could not be restored"


class Curriculum(pl.LightningDataModule):
    """Each loader is longer than the last, and each batch is scaled by a count."""

    loads = batches = 0

    def train_dataloader(self):
        self.loads += 1
        self.latest = loader(2 + 2 * self.loads)
        return self.latest

    def on_after_batch_transfer(self, batch, _):
        self.batches += 1
        return batch[0], batch[1] * self.batches


def test_a_data_module_keeps_its_counts(agent, capsys):
    def fit(at):
        pl.seed_everything(0)
        fitted = trainer(At(at), max_epochs=3, reload_dataloaders_every_n_epochs=1)
        fitted.fit(model := Model(), data := Curriculum())
        return [one.tolist() for one in model.parameters()], data.loads, data.batches

    with alone():
        expected = fit(0)
    for _ in range(2):
        with pytest.raises(Interrupted):
            fit(3)
        agent.next_attempt()
    assert fit(0) == expected and capsys.readouterr().err.count(", exactly\n") == 2


def test_a_second_loaders_iterator_is_named(agent, capsys):
    class Unlabelled(pl.Callback):
        def on_train_start(self, *_):
            self.batches = iter(loader())

    with pytest.raises(Interrupted):
        trainer(Unlabelled(), At(3)).fit(Model(), loader())
    agent.next_attempt()
    trainer(Unlabelled(), At(0)).fit(Model(), loader())
    assert how_it_resumed(capsys.readouterr().err) == "batches of Unlabelled 1 could not be restored"
