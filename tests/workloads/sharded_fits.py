"""One of the ranks that take a sharded model through several stories, under Lightning."""

import logging
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import lightning as L
import sharding
import stories
import torch
from models import Witness
from stories import RANK, RANKS, Killed, together
from torch.utils.data import DataLoader

from bridge_client import BridgeError
from bridge_client._protocol import checkpoints
from bridge_client._ranks.group import Group
from bridge_client._session.connection import Connection
from bridge_client.lightning import RequeueCallback
from bridge_client.lightning.internals import Internals

ROWS = torch.randn(20 * RANKS, 8, generator=torch.Generator().manual_seed(0))
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)


class Model(L.LightningModule):
    def __init__(self, thaws=False, width=16):
        super().__init__()
        layers = torch.nn.Linear(8, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, width)
        self.net, self.thaws = torch.nn.Sequential(*layers, torch.nn.Linear(width, 2)), thaws
        # It differs between the ranks.
        self.register_buffer("mean", torch.zeros(8))

    def configure_model(self):
        sharding.shard(self)

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
        if self.thaws:
            self.net[0].requires_grad_(self.current_epoch == 1)

    def training_step(self, batch, index):
        self.mean.lerp_(batch.mean(0), 0.1)
        return self.net(batch - self.mean).pow(2).mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Night(L.Callback):
    """Lasts over a story's attempts. Warns once at each batch of `stops`, or of all; and notes what is trained."""

    def __init__(self, stops=None, kill_at=None):
        self.stops, self.witness = stops, Witness(kill_at=kill_at, warned=set(), losses=[])

    @property
    def losses(self):
        return self.witness.losses

    def on_train_batch_start(self, trainer, module, batch, index, *_):
        place = trainer.current_epoch, trainer.training, index
        if place == self.witness.kill_at:
            self.witness.kill_at = None
            raise Killed
        if place not in self.witness.warned and (self.stops is None or place in self.stops):
            self.witness.warned.add(place)
            signal.raise_signal(signal.SIGUSR1)

    on_validation_batch_start = on_train_batch_start

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer, module):
        optimizer = trainer.optimizers[0]
        shards = (one.detach() for one in optimizer.param_groups[0]["params"] or optimizer.state)
        weights = [getattr(one, "to_local", one.clone)().tolist() for one in shards]
        assert weights
        self.end = [hash(str(weights)), optimizer.param_groups[0]["lr"], trainer.global_step]


class Run(stories.Run):
    def train(self, *callbacks):
        return fit(*callbacks, seed=self.attempts, **{"default_root_dir": self.folder, **self.options})


def fit(*callbacks, seed=0, batches=5, thaws=False, width=16, model=Model, **options):
    torch.manual_seed(seed)
    module = model(thaws, width)
    torch.manual_seed(10 * seed + RANK)
    has_own = any(isinstance(one, L.pytorch.callbacks.Checkpoint) for one in callbacks)
    usual = {"max_epochs": 2, "enable_checkpointing": has_own, **QUIET}
    options = {**usual, **sharding.options(stories.strategy), **options}
    trainer = L.Trainer(callbacks=list(callbacks), num_sanity_val_steps=0, **options)
    trainer.fit(module, DataLoader(ROWS[: 2 * batches * RANKS], 2, shuffle=True), DataLoader(ROWS[: 4 * RANKS], 2))
    return stories.held(module)


def outcome(run, night, *more):
    while not run.attempt(night, *more):
        pass
    fit(whole := Night(()), **run.options)
    same = {"losses": night.losses[-len(whole.losses) :] == whole.losses, "end": night.end == whole.end}
    return {**same, "again": len(night.losses) - len(whole.losses), "attempts": run.attempts, "said": run.said}


def every_batch():
    return outcome(Run(), Night())


def crash():
    """After a periodic save at each step. Once it has finished, the job comes back and gets the finished fit."""
    with mock.patch.object(Connection, "reached_save", return_value=True):
        found = outcome(run := Run(max_epochs=1), night := Night((), kill_at=(0, True, 3)))
    ended, steps = run.result, len(night.losses)
    run.requeue()
    return {**found, "back": run.attempt(night) and (run.result, len(night.losses)) == (ended, steps)}


def accumulation():
    """DeepSpeed's steps then drift against Lightning's."""
    return outcome(Run(batches=10, accumulate_grad_batches=3, max_epochs=3), Night())


def thawing(**options):
    """After a validation, FSDP2 shows the hook gathered copies of the layers."""
    run = Run(thaws=True, max_epochs=3, **options)
    return outcome(run, Night({(epoch, True, 1) for epoch in range(3)}))


def thawing_without_validation():
    return thawing(limit_val_batches=0)


class WarmsUp(Model):
    """Its second optimizer first steps in the second epoch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(loss := super().training_step(batch, index))
        for optimizer in self.optimizers()[: self.current_epoch + 1]:
            optimizer.step()
        return loss.detach()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), lr=0.01) for part in (self.net[:2], self.net[2:])]


def late_optimizer():
    """A stop, and then a periodic save at every step."""
    with mock.patch.object(Connection, "reached_save", return_value=True):
        return outcome(Run(model=WarmsUp), Night({(0, True, 1)}))


def state_of_all_attributes():
    class Keeps(L.Callback):
        def state_dict(self):
            return {name: value for name, value in vars(self).items() if not name.startswith("log")}

    return outcome(Run(), Night({(0, True, 1)}), Keeps())


def own_checkpoint():
    run, night = Run(), Night((), kill_at=(1, True, 0))
    run.attempt(night, L.pytorch.callbacks.ModelCheckpoint())
    return outcome(run, night, L.pytorch.callbacks.ModelCheckpoint())


def damage():
    """In a tensor that is neither the last nor near an end of the largest file."""
    run, night = Run(width=512), Night({(0, True, 0), (0, True, 2)})
    run.attempt(night), run.attempt(night)
    files = list(map(Path, checkpoints.files_of(str(run.newest()))))
    largest, sizes = max(files, key=os.path.getsize), {path.name: path.stat().st_size for path in files}

    def flip():
        content = bytearray(largest.read_bytes())
        content[len(content) * 2 // 5] ^= 1
        largest.write_bytes(content)

    together(flip)
    del night.losses[1:]
    with mock.patch.object(checkpoints, "check_sums", wraps=checkpoints.check_sums) as check:
        found = outcome(run, night)
    read = {call.args[0] for call in check.call_args_list if "step-00000001" in call.args[0]}
    return {**found, "share": sum(sizes[Path(name).name] for name in read) / sum(sizes.values())}


def url():
    night, passed_over = Night(()), outcome(Run(default_root_dir="memory://root"), Night({(0, True, 1)}))
    try:
        Run().attempt(night, RequeueCallback("memory://bucket"))
    except BridgeError as error:
        return {**passed_over, "refusal": str(error), "steps": len(night.losses)}


def full_disk():
    """With no room for a byte; and then for a file, with room for both of the save's folders, for one, or for none."""
    found = []
    for at, limits in enumerate(["size=64k", "nr_inodes=8", "nr_inodes=7", "nr_inodes=6"]):
        (disk := Path(f"disk{at}").absolute()).mkdir(exist_ok=True)
        together(lambda: subprocess.run(["mount", "-t", "tmpfs", "-o", limits, "tmpfs", disk], check=True))  # noqa: B023
        run = Run(width=256, max_epochs=1)

        class Fills(L.Callback):
            def on_train_end(self, trainer, module):
                together(lambda: (disk / "filler").touch())

        found.append([run.attempt(Fills(), RequeueCallback(disk)), run.said, len(list(disk.rglob("*.ckpt")))])
    return found


def hooks_that_fail():
    def fail():
        if RANK == 1:
            raise KeyError("planted")

    class Unsavable(Model):
        def on_save_checkpoint(self, checkpoint):
            fail()

    class Stateless(L.Callback):
        def state_dict(self):
            return fail()

    module, callback = Run(model=Unsavable, max_epochs=1), Run(max_epochs=1)
    return [[module.attempt(), module.said], [callback.attempt(Stateless()), callback.said]]


def exchanges():
    """Of one stop."""
    rounds, real = [], Group._next_round

    class Counts(Night):
        def on_train_batch_start(self, *arguments):
            rounds.clear()
            super().on_train_batch_start(*arguments)

    with mock.patch.object(Group, "_next_round", lambda *arguments: rounds.append(1) or real(*arguments)):
        Run().attempt(Counts({(0, True, 1)}))
    return len(rounds)


def stop_of_format_1():
    """That release stopped at Lightning's steps, and kept no count of DeepSpeed's."""
    run, counters = Run(batches=10, accumulate_grad_batches=3), Internals.counters
    with (
        mock.patch.object(Internals, "holds_no_gradients", lambda _, has_stepped: has_stepped),
        mock.patch.object(Internals, "counters", lambda self: {**counters(self), "micro_steps": None}),
    ):
        run.attempt(night := Night({(1, True, 1)}))
    return outcome(run, night)


def lost_state():
    """A strategy that leaves something out of its load must not pass for exact."""
    run, night = Run(), Night({(0, True, 1)})

    class Forgets(L.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            for state in trainer.optimizers[0].state.values() if RANK else ():
                state["exp_avg"].zero_()

    return outcome(run, night, Forgets())


logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
stories.play(globals())
