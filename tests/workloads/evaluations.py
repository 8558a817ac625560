"""Lightning evaluations that know nothing of requeue-bridge. Each case is a function that makes a fresh one."""

import csv
import functools
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.workloads.models import QUIET, pl
from tests.workloads.noting import computes, note, plain

GATHERED = []
THRESHOLD = 0.5


class Rows(Dataset):
    def __init__(self, size=14, first=0, augments=False):
        self.values, self.augments = torch.arange(first, first + size).float(), augments

    def __len__(self):
        return len(self.values)

    def __getitem__(self, at):
        note("TEST_LOADED", at)
        return self.values[at : at + 1] + (torch.rand(1) if self.augments else 0)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(at)]) for at in range(13))


class Net(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.scale = torch.nn.Linear(1, 3), 1.0
        self.mean, self.outputs = torchmetrics.MeanMetric(), []
        self.register_buffer("total", torch.zeros(()))
        torch.manual_seed(7)

    def forward(self, rows):
        computes(rows[0].item())
        return self.net(rows) * self.scale

    def predict_step(self, rows, index, dataloader_idx=0):
        return {"scores": (scores := self(rows)), "is_high": scores > THRESHOLD}

    def test_step(self, rows, index, dataloader_idx=0):
        scores = self(rows)
        self.log("plain", scores.mean(), batch_size=len(rows), sync_dist=True)
        self.log("most", scores.max(), reduce_fx="max", on_step=True, on_epoch=True, batch_size=len(rows))
        self.mean.update(scores)
        self.outputs.append(scores)
        self.total += scores.sum()

    def on_test_epoch_end(self):
        self.log_dict({"metric": self.mean, "median": torch.cat(self.outputs).median(), "total": self.total})

    validation_step, on_validation_epoch_end = test_step, on_test_epoch_end


class Draws(Net):
    def predict_step(self, rows, index):
        return torch.nn.functional.dropout(self(rows), 0.5) + np.random.rand()


class Gathers(Net):
    counts = {}  # noqa: RUF012

    def predict_step(self, rows, index):
        GATHERED.append(self(rows).sum().item())
        self.counts[index % 2] = self.counts.get(index % 2, 0) + 1


class Writer(pl.callbacks.BasePredictionWriter):
    def __init__(self, folder="out", when="batch_and_epoch"):
        super().__init__(when)
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def write_on_batch_end(self, trainer, module, prediction, indices, batch, index, loader):
        with open(self.folder / f"lines-{trainer.global_rank}", "a") as file:
            print(loader, index, indices, file=file)
        torch.save(prediction, self.folder / f"{trainer.global_rank}-{loader}-{index}.pt")

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        (self.folder / f"all-{trainer.global_rank}").write_text(repr((plain(predictions), indices)))


class Table(pl.Callback):
    """Begins its file anew in each attempt."""

    def on_predict_start(self, trainer, module):
        self.file = open("table.csv", "w")  # noqa: SIM115
        self.rows = csv.writer(self.file)
        self.rows.writerow(["batch", "score"])

    def on_predict_batch_end(self, trainer, module, outputs, batch, index):
        self.rows.writerow([index, outputs["scores"].sum().item()])

    def on_predict_end(self, trainer, module):
        self.file.close()

    def on_exception(self, *_):
        self.file.close()


def evaluate(call, loaders, module=Net, callbacks=(), **options):
    """What it returns, and all else that it leaves."""
    np.random.seed(1)
    GATHERED.clear()
    Gathers.counts.clear()
    trainer = pl.Trainer(**{"logger": False, **QUIET, **options}, callbacks=[make() for make in callbacks])
    result = getattr(trainer, call)(module(), loaders(), **({} if call == "predict" else {"verbose": False}))
    trainer.strategy.barrier()
    files = {str(one): one.read_text() for one in sorted([*Path().glob("out/[la]*"), *Path().glob("*.csv")])}
    left = [plain(dict(trainer.callback_metrics)), list(GATHERED), dict(Gathers.counts), torch.rand(1).item()]
    return plain(result), files, sorted(map(str, Path().glob("out/*.pt"))), left


def loader(data=Rows, **options):
    return lambda: DataLoader(data(), batch_size=2, **options)


def several():
    return [DataLoader(Rows(size, first), batch_size=2) for size, first in ((4, 0), (7, 20), (4, 40))]


def hooked():
    module, found = Net(), []
    module.net.register_forward_hook(lambda layer, rows, scores: found.append(scores.sum().item()))
    module.on_predict_end = lambda: GATHERED.extend(found)
    return module


def bound():
    """No variable of the hooks' leads to what they gather in."""
    module, by_partial, by_method = Net(), [], []
    add = by_method.append

    def hook(found, layer, rows, scores, by_default=[]):  # noqa: B006
        for keep in (found.append, add, by_default.append):
            keep(scores.sum().item())
        GATHERED[:] = by_default

    module.net.register_forward_hook(functools.partial(hook, by_partial))
    # Code of no module's, into which a resume does not look.
    module.on_predict_end = eval("lambda: all_.extend(a + b)", {"all_": GATHERED, "a": by_partial, "b": by_method})
    return module


class Fills(Net):
    """A few places of large tables, one of which is made in inference mode."""

    def on_predict_start(self):
        self.table, self.lists = torch.zeros(3000, 100), {key: [] for key in range(300)}

    def predict_step(self, rows, index):
        self.table[index + 1, 1] = self(rows).sum()
        self.lists[200 + index].append(index)

    def on_predict_end(self):
        GATHERED.extend([self.table.sum().item(), *filter(None, self.lists.values())])


AUGMENTED = functools.partial(Rows, augments=True)
CASES = {
    "predict": ("predict", loader()),
    "predict several": ("predict", several, Net, [Writer]),
    "test": ("test", loader()),
    "validate several": ("validate", several),
    "stream": ("test", loader(Stream)),
    "shuffled and augmented": ("predict", loader(AUGMENTED, shuffle=True)),
    "augmented in workers": ("predict", loader(AUGMENTED, num_workers=2, persistent_workers=True)),
    "long": ("predict", loader(functools.partial(Rows, 120))),
    "draws": ("predict", loader(), Draws),
    "globals": ("predict", loader(), Gathers),
    "forward hook": ("predict", loader(), hooked),
    "bound to hooks": ("predict", loader(), bound),
    "filled in": ("predict", loader(), Fills),
    "open file": ("predict", loader(), Net, [Table]),
}
