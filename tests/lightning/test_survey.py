"""What `rehearse --compare` sees of a fit: a change to any part has a name, and what is the attempt's makes none."""

import collections
import copy
import random
import time
import types

import numpy
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from bridge_client._session.survey import Survey
from bridge_client._storage.catalog import Catalog
from bridge_client.lightning.training import Training
from host_agent.rehearsal import notes
from host_agent.rehearsal.comparison import Comparison
from tests.workloads.models import pl


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.5


class Lookahead(torch.optim.Adam):
    rounds = 0


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        self.mean, self.meter, self._count, self.bank = MeanMetric(), Meter(), 3, numpy.zeros(1 << 18)
        self.rng, self.seen = random.Random(0), collections.deque([{"loss": torch.ones(2)}])
        self.cycle = types.SimpleNamespace(step=1)
        self.cycle.itself = self.cycle

    def training_step(self, batch, index):
        self.log("loss", loss := self.net(batch).pow(2).mean(), on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = Lookahead(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Averager(pl.Callback):
    def setup(self, trainer, module, stage):
        self.average, self.began, self.folder, self.key = copy.deepcopy(module.net), time.time(), "/tmp/one", "secret"

    def state_dict(self):
        return {}


def changes(change):
    """What differs once `change` has been at a fit in mid-epoch."""
    found = []

    class Looks(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            survey = Survey(Training(trainer, None, None, Catalog(), False))
            before = survey.take()
            change(trainer, module, trainer.callbacks[0])
            runs = ({0: [{"stage": "", "step": 1, **parts}]} for parts in (before, survey.take()))
            found.extend(str(one) for one in notes.differences(*runs) if not one.is_of_the_attempt)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = pl.Trainer(
        max_steps=1, accelerator="cpu", callbacks=[Averager(), pl.callbacks.EarlyStopping("loss"), Looks()], **quiet
    )
    trainer.fit(Model(), DataLoader(torch.rand(8, 2), 4))
    return found


CHANGES = {
    "the weight net.0.bias differs": lambda t, m, c: m.net[0].bias.data.neg_(),
    "the buffer net.1.running_mean differs": lambda t, m, c: m.net[1].running_mean.add_(1),
    "requires_grad of the weight net.0.bias is False instead of True": lambda t, m, c: m.net[0].bias.requires_grad_(
        False
    ),
    "the evaluation mode of the layer net.1 is on instead of not set": lambda t, m, c: m.net[1].eval(),
    "state[net.0.weight]['step'] of the optimizer Lookahead is 2.0 instead of 1.0": lambda t, m, c: (
        t.optimizers[0].state[m.net[0].weight]["step"].add_(1)
    ),
    "param_groups[0]['eps'] of the optimizer Lookahead is 1 instead of 1e-08": lambda t, m, c: (
        t.optimizers[0].param_groups[0].update(eps=1)
    ),
    "rounds of the optimizer Lookahead is 2 instead of not set": lambda t, m, c: setattr(t.optimizers[0], "rounds", 2),
    "last_epoch of the scheduler StepLR is 9 instead of 0": lambda t, m, c: setattr(
        t.lr_scheduler_configs[0].scheduler, "last_epoch", 9
    ),
    "average.0.weight of Averager 1 differs": lambda t, m, c: c.average[0].weight.data.add_(1),
    "key of Averager 1 differs": lambda t, m, c: setattr(c, "key", "other"),
    "state_dict()['wait_count'] of EarlyStopping 1 is 1 instead of 0": lambda t, m, c: setattr(
        t.callbacks[1], "wait_count", 1
    ),
    "_count of the module is 0 instead of 3": lambda t, m, c: setattr(m, "_count", 0),
    "meter.total of the module is 0.0 instead of 0.5": lambda t, m, c: setattr(m.meter, "total", 0.0),
    "cycle.step of the module is 2 instead of 1": lambda t, m, c: setattr(m.cycle, "step", 2),
    "bank of the module differs": lambda t, m, c: m.bank.put(12345, 1),
    "seen[0]['loss'] of the module differs": lambda t, m, c: m.seen[0]["loss"].add_(1),
    "rng of the module differs": lambda t, m, c: m.rng.random(),
    "weight of the MeanMetric mean is 1.0 instead of 0.0": lambda t, m, c: m.mean.update(0.0),
    "the epoch's sum for 'loss' in training_step of self.log": lambda t, m, c: t._results[
        "training_step.loss"
    ].value.add_(1),
    "the random state of NumPy differs": lambda t, m, c: numpy.random.rand(),
    "the random state of PyTorch on the CPU differs": lambda t, m, c: torch.rand(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named(name):
    found = changes(CHANGES[name])
    assert len(found) == 1 and found[0].startswith(name), found


def test_the_time_a_path_and_a_handle_are_the_attempts():
    with open(__file__) as file:
        assert not changes(lambda t, m, c: vars(c).update(began=time.time() + 9, folder="/tmp/two", file=file))


def notes_of(*steps):
    listed = [{"stage": "", "step": at, "points": 1, "rest": rest} for at, rest in enumerate(steps)]
    return notes.Notes({0: {**listed[0], "has_resumed": False}}, {0: listed})


@pytest.mark.parametrize(
    ("undisturbed", "resumed", "control", "passes"),
    [
        pytest.param("1 2", "0 2", "", True, id="the first step overwrites it"),
        pytest.param("1 2", "0 1", "1 2", False, id="a count is lost"),
        pytest.param("1.5 2.5", "0.0 1.1", "1.4 2.6", True, id="a duration"),
        pytest.param("#a #b", "#c #d", "#e #f", False, id="an array is lost, and differs in each run"),
    ],
)
def test_what_the_control_excuses(undisturbed, resumed, control, passes):
    one, other = (notes_of(*({"x": text} for text in run.split())) for run in (undisturbed, resumed))
    comparison = Comparison(one, other, 1)
    assert bool(comparison.control_request()) == bool(control)
    comparison.control = notes_of(*({"x": text} for text in control.split())) if control else None
    assert comparison.report() == passes
