"""A small model in many configurations, which notes all that an exact resume must get right."""

import importlib
import itertools
import multiprocessing.managers
import os
import random
import signal
import types

import numpy
import torch
import torchmetrics
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

pl = importlib.import_module(os.environ.get("TEST_LIGHTNING_PACKAGE", "lightning.pytorch"))
ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


# A resume leaves a library's object alone, so one of these holds what a single process has seen.
Witness = multiprocessing.managers.Namespace


class Rows(Dataset):
    def __init__(self, size, augment=False, loads=None):
        self.size, self.augment, self.loads = size, augment, loads

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.loads:
            with open(self.loads, "a") as file:
                print(index, file=file)
        return index, ROWS[index] + (torch.rand(4) + random.random() if self.augment else 0)


class Jitter:
    """As a transform of albumentations, which has generators of its own."""

    def __init__(self):
        self.draws = [numpy.random.default_rng(random.randrange(99)), torch.Generator().manual_seed(7)]

    def __call__(self, row):
        return row + self.draws[0].random() + torch.rand(4, generator=self.draws[1])


class Transformed(Rows):
    """It also counts its samples, and seeds a generator at its first."""

    def __init__(self, size):
        super().__init__(size, augment=True)
        self.transforms, self.calls, self.late = types.SimpleNamespace(steps=[Jitter()]), 0, None

    def __getitem__(self, index):
        worker = get_worker_info()
        self.late = self.late or random.Random(worker.seed if worker else 0)
        self.calls += 1
        index, row = super().__getitem__(index)
        return index, self.transforms.steps[0](row) + self.late.random() + self.calls / 9 + (worker.id if worker else 0)


class ShufflesItsShare(IterableDataset):
    """In each pass, the order of the pass before."""

    def __init__(self):
        self.names = list("01234567")

    def __iter__(self):
        random.shuffle(self.names)
        yield from ((int(name), ROWS[int(name)] + torch.rand(4)) for name in self.names[:4])


class RunsOn(IterableDataset):
    """Each epoch is a slice of one generator, as in GluonTS."""

    def __init__(self):
        self.rows = ((at % 7, ROWS[at % 64] + random.random()) for at in itertools.count())

    def __iter__(self):
        return itertools.islice(self.rows, 6)


def peeked():
    """Its persistent workers are there before the fit."""
    next(iter(made := loader(6, augment=True, generator=torch.Generator().manual_seed(3), **PERSISTENT)))
    return made


class Stream(IterableDataset):
    """Shuffles with Python's generator as it goes."""

    def __iter__(self):
        worker = get_worker_info()
        left = list(range(10))[worker.id :: worker.num_workers] if worker else list(range(10))
        while left:
            index = left.pop(random.randrange(len(left)))
            yield index, ROWS[index]


class StatefulStream(IterableDataset):
    def __init__(self):
        self.epoch, self.at = 0, 0

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield (self.at + self.epoch) % 10, ROWS[self.at] + torch.rand(4)
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.at = state["epoch"], state["at"]


class CountsPasses:
    passes = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class ShufflesInPlace:
    """Each pass shuffles the order of the pass before."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        random.shuffle(self.items)
        yield from self.items


class GoesOn(IterableDataset):
    """An epoch begins where the last one ended."""

    def __init__(self):
        self.at, self.noise = 0, Noise()

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at % 64, ROWS[self.at % 64] + self.noise.generator.random()


class Noise:
    def __init__(self):
        self.generator = random.Random(random.random())


class Model(pl.LightningModule):
    def __init__(self, scheduler="step", size=8):
        super().__init__()
        self.scheduler = scheduler
        self.net = torch.nn.Sequential(torch.nn.Linear(4, size), torch.nn.Dropout(0.3), torch.nn.Linear(size, 1))
        self.error = torchmetrics.MeanAbsoluteError()
        self.witness = Witness(seen=[])

    @property
    def seen(self):
        return self.witness.seen

    def loss(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        self.seen.append((self.current_epoch, [part[0].tolist() for part in parts]))
        rows = torch.cat([part[1] for part in parts])
        output = self.net(rows * (1 + numpy.random.rand())).float()
        self.error(output, rows[:, :1])
        loss = (output - rows[:, :1]).pow(2).mean()
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(rows), sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        value = (self.net(batch[1]).float() - batch[1][:, :1]).pow(2).mean() + torch.rand(())
        self.log("val", value, on_step=True, on_epoch=True, batch_size=2, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test", self.net(batch[1]).mean(), batch_size=2)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[1])

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.Adam(self.parameters(), lr=0.05), torch.optim.lr_scheduler
        if self.scheduler in ("step", "epoch"):
            config = {"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": self.scheduler}
        else:
            config = {"scheduler": schedulers.ReduceLROnPlateau(optimizer, "max", 0.5, 0), "monitor": self.scheduler}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Model):
    """Accumulates two batches by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


class WithEpochHook(Model):
    """Its hook changes state that is saved, and sets up state that is not."""

    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))

    def on_train_epoch_start(self):
        self.temperature *= 0.5
        self.scale = self.current_epoch + 1

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.temperature * self.scale


class KeepsOutputs(Model):
    """As Lightning's manual shows."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(self.loss(batch))
        return self.outputs[-1]

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.outputs).mean())
        self.outputs.clear()


class Scores(Model):
    """Holds each of TorchMetrics' collections and wrappers."""

    def __init__(self):
        super().__init__()
        wrappers, classes = torchmetrics.wrappers, torchmetrics.classification
        # These two share one state.
        shared = [classes.MulticlassPrecision(2), classes.MulticlassRecall(2)]
        self.classes = torch.nn.ModuleList(
            [
                torchmetrics.MetricCollection(shared),
                wrappers.ClasswiseWrapper(classes.MulticlassAccuracy(2, average=None)),
            ]
        )
        error = torchmetrics.MeanSquaredError
        self.tracker = wrappers.MetricTracker(error(), maximize=False)
        self.values = torch.nn.ModuleList(
            [
                *(wrappers.MinMaxMetric(error()), wrappers.Running(error(), window=3)),
                *(wrappers.MultioutputWrapper(error(), 4), wrappers.BootStrapper(error(), 3), error() + error()),
            ]
        )

    def on_train_epoch_start(self):
        self.tracker.increment()

    def training_step(self, batch, batch_idx):
        for metric in self.classes:
            metric.update(batch[0] % 2, batch[0] // 5)
        for metric in (*self.values, self.tracker):
            metric.update(batch[1], batch[1].flip(0))
        self.values[0].compute()
        return self.loss(batch)

    def on_train_epoch_end(self):
        for number, metric in enumerate((*self.classes, *self.values)):
            found = metric.compute()
            for name, value in found.items() if isinstance(found, dict) else [("", found)]:
                self.log(f"score {number} {name}", value.sum())
        self.log("tracked", self.tracker.compute_all().sum())


class RenamesKeys(WithEpochHook):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"old.{name}": value for name, value in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name[4:]: value for name, value in checkpoint["state_dict"].items()}


class SwapsWeights(pl.Callback):
    """Validates other weights than it trains, as averaging does."""

    def on_validation_epoch_start(self, trainer, module):
        for parameter in module.parameters():
            parameter.data.neg_()

    on_validation_epoch_end = on_validation_epoch_start


class At(pl.Callback):
    """Acts at the n-th start of a training or validation batch; by default, with the warning signal."""

    def __init__(self, n, act=lambda: signal.raise_signal(signal.SIGUSR1), rank=0):
        self.n, self.act, self.rank, self.witness = n, act, rank, Witness(count=0)

    @property
    def count(self):
        return self.witness.count

    def on_train_batch_start(self, trainer, *_, **__):
        self.witness.count += 1
        if self.count == self.n and trainer.global_rank == self.rank:
            self.act()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start


def loader(size=10, augment=False, **options):
    return DataLoader(Rows(size, augment), **{"batch_size": 2, "shuffle": "sampler" not in options, **options})


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=2, **options)


class Reloading(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.utils.data.Subset(Rows(20), torch.randperm(20)[:6].tolist()), 2, shuffle=True)


def own_generator():
    return torch.Generator().manual_seed(random.randrange(1000))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
CONFIGURATIONS = {
    "shuffle and dropout": lambda: {"train": loader(augment=True), "val": loader(4)},
    "accumulation": lambda: {
        "train": loader(14),
        "val": loader(4),
        "accumulate_grad_batches": 3,
        "val_check_interval": 2,
    },
    "val_check_interval": lambda: {
        "train": loader(),
        "val": loader(4),
        "val_check_interval": 2,
        "model": Model("epoch"),
    },
    "max_steps": lambda: {
        "train": loader(),
        "val": loader(4),
        "max_steps": 8,
        "max_epochs": -1,
        "check_val_every_n_epoch": None,
        "val_check_interval": 4,
    },
    "plateau on validation": lambda: {"train": loader(4), "val": loader(4), "model": Model("val"), "max_epochs": 4},
    "plateau on training": lambda: {"train": loader(6), "model": Model("loss_epoch"), "max_epochs": 4},
    "early stopping": lambda: {
        "train": loader(4),
        "val": loader(4),
        "max_epochs": 30,
        "callbacks": [pl.callbacks.EarlyStopping("val", min_delta=9, patience=2)],
    },
    "own generator": lambda: {"train": loader(generator=own_generator()), "val": loader(4, generator=own_generator())},
    "batch sampler": lambda: {
        "train": DataLoader(
            Rows(8), batch_sampler=BatchSampler(RandomSampler(range(8), generator=own_generator()), 2, False)
        )
    },
    "weighted sampler": lambda: {"train": loader(sampler=WeightedRandomSampler(range(1, 11), 10))},
    "owned generators": lambda: {"train": DataLoader(Transformed(6), 2, shuffle=True)},
    "workers": lambda: {"train": DataLoader(Transformed(10), 2, shuffle=True, num_workers=2)},
    "persistent workers": lambda: {
        "train": DataLoader(Transformed(6), 2, shuffle=True, **PERSISTENT),
        "val": loader(2, augment=True, num_workers=1, persistent_workers=True),
        "max_epochs": 3,
    },
    "persistent workers, cut short": lambda: {
        "train": loader(20, augment=True, **PERSISTENT),
        "limit_train_batches": 3,
    },
    "persistent workers from before": lambda: {"train": peeked()},
    "persistent workers of a stream": lambda: {"train": DataLoader(ShufflesItsShare(), 2, **PERSISTENT)},
    "an iterator that runs on": lambda: {"train": DataLoader(RunsOn(), 2), "max_epochs": 3},
    "augmenting workers, replayed": lambda: {"train": loader(8, augment=True, num_workers=2), "replay": True},
    "iterable": lambda: {"train": DataLoader(Stream(), 2), "val": loader(4)},
    "iterable with workers": lambda: {"train": DataLoader(Stream(), 2, num_workers=2)},
    "several loaders": lambda: {"train": {"long": loader(), "short": loader(4)}},
    "several loaders, one endless": lambda: {"train": {"long": DataLoader(Stream(), 2), "short": loader(4)}},
    "stateful": lambda: {"train": stateful(Rows(10, augment=True), shuffle=True), "val": loader(4)},
    "stateful with workers": lambda: {"train": stateful(Rows(8, augment=True), shuffle=True, num_workers=2)},
    "stateful with persistent workers": lambda: {"train": stateful(Rows(6, augment=True), shuffle=True, **PERSISTENT)},
    "stateful iterable": lambda: {"train": stateful(StatefulStream())},
    "manual optimisation": lambda: {"train": loader(12), "model": Manual()},
    "mixed precision": lambda: {"train": loader(), "precision": "bf16-mixed"},
    "accumulation schedule": lambda: {
        "train": loader(12),
        "callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 2})],
    },
    "epoch hook": lambda: {"train": loader(6), "model": WithEpochHook(), "max_epochs": 3},
    "outputs in a list": lambda: {"train": loader(6), "val": loader(4), "model": KeepsOutputs()},
    "renamed keys": lambda: {"train": loader(6), "model": RenamesKeys()},
    "swapped weights": lambda: {"train": loader(6), "val": loader(6), "callbacks": [SwapsWeights()]},
    "metric collections and wrappers": lambda: {"train": loader(6), "model": Scores(), "max_epochs": 3},
    "counted passes": lambda: {
        "train": loader(sampler=CountsPasses()),
        "val": loader(sampler=CountsPasses(), batch_size=4),
    },
    "counted passes with workers": lambda: {"train": loader(sampler=CountsPasses(), num_workers=1)},
    "batch list shuffled in place": lambda: {
        "train": DataLoader(Rows(6), batch_sampler=ShufflesInPlace([[0, 1], [2, 3], [4, 5]])),
        "max_epochs": 3,
    },
    "own loader shuffled in place": lambda: {"train": ShufflesInPlace(list(loader(6, shuffle=False))), "max_epochs": 3},
    "stream across epochs": lambda: {"train": DataLoader(GoesOn(), 2), "limit_train_batches": 3, "max_epochs": 3},
    "reloaded loaders": lambda: {"train": Reloading(), "reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
}
if hasattr(pl.callbacks, "EMAWeightAveraging"):
    CONFIGURATIONS["averaged weights"] = lambda: {
        "train": loader(6),
        "model": WithEpochHook(),
        "callbacks": [pl.callbacks.EMAWeightAveraging(decay=0.5)],
    }


class Fit:
    """One process's life. A resumed one gets another seed, so that nothing can be right by luck."""

    def __init__(self, name, folder, seed, *callbacks, checkpointing=None, stage=None, **more):
        from bridge_client.lightning import RequeueCallback

        random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
        options = {"max_epochs": 2, **CONFIGURATIONS[name](), **more}
        self.model = options.pop("model", None) or Model()
        self.train, self.val = options.pop("train"), options.pop("val", None)
        own = [
            *options.pop("callbacks", []),
            *callbacks,
            RequeueCallback(stage=stage, replay=options.pop("replay", False)),
        ]
        if checkpointing is not None:
            own.append(pl.callbacks.ModelCheckpoint(**checkpointing))
        self.trainer = pl.Trainer(
            callbacks=own,
            logger=options.pop("logger", None) or pl.loggers.CSVLogger(folder),
            default_root_dir=folder,
            enable_checkpointing=checkpointing is not None,
            log_every_n_steps=1,
            limit_val_batches=1.0 if self.val else 0,
            **{**QUIET, **options},
        )

    def run(self):
        self.trainer.fit(self.model, self.train, self.val)
        return self

    def outcome(self):
        trainer = self.trainer
        callbacks = {
            callback.state_key: callback.state_dict() for callback in trainer.callbacks if callback.state_dict()
        }
        table = os.path.join(trainer.logger.log_dir, "metrics.csv")
        return plain(
            {
                "weights": self.model.state_dict(),
                "optimizer": trainer.optimizers[0].state_dict(),
                "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "callbacks": callbacks,
                "place": (trainer.global_step, trainer.current_epoch),
                "random": (torch.rand(1), random.random(), numpy.random.rand()),
                "log": trainer.is_global_zero and (trainer.logger.version, rows(table)),
            }
        )


def rows(path):
    import csv

    with open(path) as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def plain(value):
    """Comparable bit for bit, with paths cut to their last part."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if torch.is_tensor(value) else os.path.basename(value) if isinstance(value, str) else value
