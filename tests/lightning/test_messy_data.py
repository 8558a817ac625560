"""Loaders as scripts really use them. Each is stopped in a later epoch, and at an epoch's end."""

import collections
import random

import pytest
import torch
from torch.utils.data import DataLoader

from bridge_client import Interrupted
from bridge_client._state import worker_process
from tests.lightning.fits import alone, trainer
from tests.workloads.models import PERSISTENT, ROWS, At, Model, Rows, loader, pl


class OneCycle(Model):
    """Lightning makes the loader, and draws its order, to answer this."""

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Reloads(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(8, augment=True)

    def val_dataloader(self):
        return loader(2, augment=True, num_workers=1, persistent_workers=True)


class KeepsItsLoaders(pl.LightningDataModule):
    def setup(self, stage):
        self.loaders = [loader(size, augment=True, collate_fn=self.collate, **PERSISTENT) for size in (8, 2)]

    def collate(self, samples):
        return torch.utils.data.default_collate(samples)

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]


class Mosaic(Rows):
    """It opens its file at the first sample, and now and then mixes in an earlier one."""

    def __init__(self):
        super().__init__(8)
        self.file, self.earlier = None, collections.deque(maxlen=5)

    def __getitem__(self, index):
        self.file = self.file or open(__file__)  # noqa: SIM115
        self.earlier.append(ROWS[index])
        return index, ROWS[index] + self.earlier[0] * (index == 3)


class Flip(torch.nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, row):
        return -row if random.random() < self.p else row


class Transformed(Rows):
    def __init__(self):
        super().__init__(8)
        self.transform = Flip(0.1)

    def __getitem__(self, index):
        return index, self.transform(ROWS[index])


class Hardens(Model):
    def on_train_epoch_end(self):
        data = self.trainer.train_dataloader.dataset
        if self.current_epoch == 0:
            data.transform.p = 0.3
        else:
            data.transform = Flip(0.9)


SCRIPTS = {
    "one cycle": lambda: (OneCycle(), loader(8, augment=True), {}),
    "one cycle, persistent workers": lambda: (OneCycle(), loader(8, augment=True, **PERSISTENT), {}),
    "reloaded validation": lambda: (Model(), Reloads(), {"reload_dataloaders_every_n_epochs": 2}),
    "loaders kept": lambda: (Model(), KeepsItsLoaders(), {"reload_dataloaders_every_n_epochs": 1}),
    "a file and a buffer": lambda: (Model(), DataLoader(Mosaic(), 2), {}),
    "a file and a buffer in workers": lambda: (Model(), DataLoader(Mosaic(), 2, **PERSISTENT), {}),
    "transforms that a hook changes": lambda: (Hardens(), DataLoader(Transformed(), 2, num_workers=1), {}),
}


def script(name, step=-1):
    class Stops(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step + 1 == step:
                At(0).act()

    pl.seed_everything(0)
    model, data, options = SCRIPTS[name]()
    trainer(Stops(), max_epochs=4, **options).fit(model, data)
    return [one.tolist() for one in model.parameters()]


def stopped_twice(agent, name):
    for step in (5, 12):
        with pytest.raises(Interrupted):
            script(name, step)
        agent.next_attempt()
    return script(name)


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_ends_as_it_does_alone_with_no_replay(agent, capsys, name):
    with alone():
        expected = script(name)
    assert stopped_twice(agent, name) == expected
    said = capsys.readouterr().err
    assert said.count(", exactly\n") == 2 and "dropped" not in said, said


def test_where_a_workers_state_is_too_costly_no_first_batch_is_trusted(agent, capsys, monkeypatch):
    name = "transforms that a hook changes"
    with alone():
        expected = script(name)
    monkeypatch.setattr(worker_process, "_FREE_SECONDS", -100)
    assert stopped_twice(agent, name) == expected
    assert capsys.readouterr().err.count("are loaded and dropped") == 1


def test_the_states_pass_through_the_thread_that_pins_memory(agent, capsys, monkeypatch):
    """With no GPU PyTorch starts no such thread, so it is told that there is one."""
    pinned = []
    answers = {"is_available": True, "current_device_index": 0, "set_device_index": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: pinned.append(1) or tensor)
    monkeypatch.setitem(
        SCRIPTS, "pinned", lambda: (Model(), loader(8, augment=True, pin_memory=True, **PERSISTENT), {})
    )
    with alone():
        expected = script("pinned")
    assert pinned and stopped_twice(agent, "pinned") == expected
    said = capsys.readouterr().err
    assert said.count(", exactly\n") == 2 and "dropped" not in said, said
