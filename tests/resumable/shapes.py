"""Loops as people write them. Each must end as it does alone, wherever it is stopped."""

import copy
import dataclasses
import io
import itertools
import math
import random

import numpy
import torch
import torchmetrics
from jinja2.utils import Cycler
from lightning import Fabric
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from bridge_client import Resumable
from tests.resumable.harness import ROWS, Noisy, loss_of, outcome, train_on, usual, validate

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def accumulation_across_epochs(tick):
    model, optimizer, loader = usual()
    scheduler, batches = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5), 0
    with Resumable(model=model, optimizer=optimizer, scheduler=scheduler) as run:
        history = run.state.setdefault("history", [])
        for epoch in run.epochs(3):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                loss_of(model, rows).backward()
                if (batches := batches + 1) % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            history.append(validate(model))
            scheduler.step(history[-1])
    return outcome(model, run.state, batches)


def the_top_changes_everything(tick):
    model, optimizer, loader = usual()
    scheduler, decay = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3), 1.0
    with Resumable(model=model, optimizer=optimizer, scheduler=scheduler) as run:
        for epoch in run.epochs(1, 4):
            scheduler.step()
            model[0].weight.data.mul_(0.9)
            for state in optimizer.state.values():
                state["exp_avg"].mul_(0.5)
            run.state["epochs"] = run.state.get("epochs", 0) + 1
            noise, decay = torch.randn(4) * random.random(), decay * 0.5
            scale = model[3].weight.norm().item()
            for index, rows in run.enumerate(loader, 1):
                tick(epoch, index)
                train_on(model, optimizer, (rows + noise) * decay * scale)
    return outcome(model, run.state, scheduler.get_last_lr())


def the_top_thaws_and_adds_a_group(tick):
    model, _, loader = usual()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(3):
            if epoch == 1:
                optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.1})
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(model, optimizer, rows)
    return outcome(model)


def the_top_labels_the_data_and_exports(tick):
    model, optimizer, _ = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(2):
            torch.save(model.state_dict(), f"before-{epoch}.pt")
            with torch.no_grad():
                data = TensorDataset(ROWS, model.eval()(ROWS) + 1)
            model.train()
            for index, (rows, labels) in run.enumerate(DataLoader(data, 3, shuffle=True)):
                tick(epoch, index)
                train_on(model, optimizer, rows * labels)
    return outcome(model, torch.load("before-0.pt"), torch.load("before-1.pt"))


def skipped_scaler_steps(tick):
    model, optimizer, loader = usual()
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    with Resumable(model=model, optimizer=optimizer, scaler=scaler) as run:
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                optimizer.zero_grad()
                scaler.scale(loss_of(model, rows) * (math.inf if index in (1, 3) else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
    return outcome(model, scaler.get_scale())


def optimizers_out_of_step(tick):
    model, _, loader = usual()
    scale = torch.ones((), requires_grad=True)
    often, seldom = torch.optim.Adam(model.parameters(), 0.01), torch.optim.SGD([scale], 0.01, momentum=0.9)
    with Resumable(model=model, optimizers=[often, seldom], scheduler=None) as run:
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(model, often, rows * scale)
                if index == 2:
                    seldom.step()
                    seldom.zero_grad(set_to_none=False)
    return outcome(model, scale)


def gradients_that_are_seldom_cleared(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(2):
            optimizer.zero_grad()
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                loss_of(model, rows).backward()
                optimizer.step()
    return outcome(model)


def breaks_and_progress_bars(tick):
    model, optimizer, loader = usual()
    best, quiet = None, {"file": io.StringIO()}
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in tqdm(run.epochs(9), **quiet):
            bar = tqdm(run.enumerate(loader), **quiet) if epoch % 2 else run.enumerate(tqdm(loader, **quiet))
            for index, rows in bar:
                tick(epoch, index)
                loss = train_on(model, optimizer, rows)
                if index == 2:
                    break
            best = copy.deepcopy(model.state_dict()) if epoch == 1 else best
            if epoch == 2:
                break
        model.load_state_dict(best)
    return outcome(model, epoch, loss)


def validation_everywhere(tick):
    model, optimizer, loader = usual(**PERSISTENT)
    checks = {"between": DataLoader(Noisy(6), 3, **PERSISTENT), "within": DataLoader(Noisy(4), 2, shuffle=True)}
    with Resumable(model=model, optimizer=optimizer) as run:
        run.state["losses"] = [validate(model)]
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(model, optimizer, rows)
                if index == 1:
                    run.state["losses"].append(validate(model, (one for _, one in run.enumerate(checks["within"]))))
            run.state["losses"].append(validate(model, checks["between"]))
    return outcome(model, run.state)


def phases_in_an_epoch(tick):
    model, optimizer, loader = usual()
    loaders, means = {"train": loader, "val": DataLoader(Noisy(6), 2), "again": DataLoader(Noisy(6), 3)}, []
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.7)
    with Resumable(model=model, optimizer=optimizer, scheduler=scheduler) as run:
        for epoch in run.epochs(2):
            for phase, batches in loaders.items():
                model.train(phase != "val")
                total = count = 0
                for index, rows in run.enumerate(batches):
                    if phase != "val":
                        tick(epoch, phase, index)
                    total += loss_of(model, rows).item() if phase == "val" else train_on(model, optimizer, rows)
                    count += 1
                means.append(total / count)
                scheduler.step()
    return outcome(model, means, model.training)


def a_new_loader_in_each_epoch(tick):
    model, optimizer, _ = usual()
    data, shuffler, size = Noisy(), torch.Generator().manual_seed(5), 1
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(3):
            size += 1
            some = Subset(data, torch.randperm(12)[: 2 * size].tolist())
            loader = DataLoader(some, size, shuffle=True, generator=shuffler, num_workers=epoch % 2)
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(model, optimizer, rows)
    return outcome(model)


def a_while_loop_with_no_epochs(tick):
    model, optimizer, _ = usual()
    loader, step, best = DataLoader(Noisy(6), 3, shuffle=True), 0, math.inf
    with Resumable(model=model, optimizer=optimizer) as run:
        while step < 11:
            for _, rows in run.enumerate(loader):
                tick(step)
                train_on(model, optimizer, rows)
                if (step := step + 1) == 11:
                    break
            if (loss := validate(model) + (step > 4)) < best:
                best = loss
                torch.save(model.state_dict(), "best.pt")
    return outcome(model, best, torch.load("best.pt"))


def two_loops_in_one_block(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        first = copy.deepcopy(model).eval()
        for step in run.steps(3):
            tick(step)
            train_on(model, optimizer, torch.randn(3, 4))
        teacher = copy.deepcopy(model).eval()
        torch.save(model.state_dict(), "warm.pt")
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                train_on(model, optimizer, rows + teacher(rows).detach() - first(rows).detach())
    return outcome(model, torch.load("warm.pt"))


def steps_that_fetch_ahead(tick):
    model, optimizer, _ = usual()
    given, forgotten = numpy.random.default_rng(1), random.Random(2)
    rows, mean = torch.randn(3, 4), None
    with Resumable(model=model, optimizer=optimizer, given=given) as run:
        for step in run.steps(5):
            tick(step)
            for _ in range(2):
                loss = loss_of(model, rows)
                rows = torch.randn(3, 4) * given.random() + forgotten.random()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            mean = loss.item() if mean is None else 0.9 * mean + 0.1 * loss.item()
    return outcome(model, mean, step)


def epochs_with_a_plain_loop_inside(tick):
    model, optimizer, _ = usual()
    sampler = DistributedSampler(data := Noisy(), 2, 0)
    loader = DataLoader(data, 3, sampler=sampler, **PERSISTENT)
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(3):
            tick(epoch)
            sampler.set_epoch(sampler.epoch + 1)
            for rows in loader:
                train_on(model, optimizer, rows)
    return outcome(model)


def no_optimizer(tick):
    model, _, loader = usual()
    with Resumable(model=model) as run:
        for index, rows in run.enumerate(loader):
            tick(index)
            model.zero_grad()
            loss_of(model, rows).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
    return outcome(model)


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def add(self, value):
        self.sum, self.count = self.sum + value, self.count + 1


class Average:
    """Its `state_dict` forgets the count."""

    def __init__(self, model):
        self.shadow, self.count = copy.deepcopy(model.state_dict()), 0

    def update(self, model):
        self.count += 1
        for name, one in model.named_parameters():
            self.shadow[name].lerp_(one.detach(), 1 / self.count)

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


class Trainer:
    """State in its attributes, in its methods' variables, and in a metric."""

    def __init__(self, tick):
        self.model, self.optimizer, self.loader = usual()
        self.tick, self.step, self.lines = tick, 0, []
        self.average, self.error = Average(self.model), torchmetrics.MeanSquaredError()

    def fit(self):
        losses = loss_of, lambda model, rows: model(rows).abs().mean()
        first, second = losses
        criterion = first
        with Resumable(model=self.model, optimizer=self.optimizer, average=self.average) as self.run:
            for epoch in self.run.epochs(3):
                self.lines.append(self.one_epoch(epoch, criterion))
                criterion = second
        return outcome(self.model, self.average.shadow, self.lines)

    def one_epoch(self, epoch, criterion):
        meter = Meter()
        meters, weights = [meter], Cycler(1, 2, 3)
        for index, rows in self.run.enumerate(self.loader):
            self.tick(epoch, index)
            self.step += 1
            self.optimizer.param_groups[0]["lr"] = 0.1 / self.step
            self.optimizer.zero_grad()
            (loss := criterion(self.model, rows)).backward()
            self.optimizer.step()
            self.average.update(self.model)
            self.error(rows[:, 0], rows[:, 1])
            meter.add(loss.item() * weights.next())
        return meters[0].sum / meters[0].count, self.error.compute().item()


def a_trainer_of_ones_own(tick):
    return Trainer(tick).fit()


@dataclasses.dataclass
class Tally:
    __slots__ = ("count",)
    count: int


class Settings:
    temperature = 1.0


def counter():
    count = 0

    def next_one():
        nonlocal count
        return (count := count + 1)

    return next_one


def state_in_odd_places(tick):
    model, optimizer, loader = usual()
    tally, warm_up, meters = Tally(0), counter(), [Meter() for _ in range(100)]
    buffer, Settings.temperature = numpy.zeros((1 << 12, 1100)), 1.0
    with Resumable(model=model, optimizer=optimizer) as run:
        # A library's object with no `state_dict`, an array and a generator that each have a second name.
        turns, sums = run.state.setdefault("turns", Cycler(1, 2, 3)), run.state.setdefault("sums", numpy.zeros(2))
        noise = run.state.setdefault("noise", numpy.random.default_rng(1))
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                rows = rows * noise.random() + run.state["noise"].random()
                tally.count, buffer[tally.count, 7], Settings.temperature = tally.count + 1, 1, Settings.temperature / 2
                meters[70].add(1)
                sums += 1
                scale = tally.count + warm_up() + meters[70].sum + buffer[:9].sum() + turns.next()
                train_on(model, optimizer, rows * scale * Settings.temperature)
                spread = torch.distributions.Normal(rows.mean(), 1)
            run.state["entropy"] = spread.entropy().item() + spread.mean.item()
    return outcome(model, run.state["sums"], run.state["entropy"], run.state["turns"].current)


def the_top_weighs_the_samples_and_saves_the_optimizer(tick):
    model, optimizer, _ = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(2):
            torch.save(optimizer.state_dict()["state"], f"optimizer-{epoch}.pt")
            weights = model[0](ROWS).detach().abs().sum(1).pow(4)
            for index, rows in run.enumerate(DataLoader(ROWS, 2, sampler=WeightedRandomSampler(weights, 8))):
                tick(epoch, index)
                train_on(model, optimizer, rows)
    return outcome(model, torch.load("optimizer-1.pt"))


def many_epochs_of_one_batch(tick):
    model, optimizer, loader = usual()
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(12):
            if epoch < 9:
                epoch in (1, 8) and tick(epoch)
                train_on(model, optimizer, ROWS)
                continue
            for index, rows in run.enumerate(loader):
                index == 1 and tick(epoch)
                train_on(model, optimizer, rows)
    return outcome(model)


def a_list_that_is_empty_again(tick):
    model, optimizer, loader = usual()
    recent, means = [], []
    with Resumable(model=model, optimizer=optimizer) as run:
        for epoch in run.epochs(2):
            for index, rows in run.enumerate(loader):
                tick(epoch, index)
                recent.append(train_on(model, optimizer, rows))
                if len(recent) == 3:
                    means.append(sum(recent) / 3)
                    recent.clear()
    return outcome(means, recent)


class Rotating(Sampler):
    def __init__(self):
        self.turn = 0

    def __len__(self):
        return 9

    def __iter__(self):
        self.turn += 1
        return ((at * 5 + self.turn) % 12 for at in range(9))


class Stream(IterableDataset):
    def __init__(self, size=9):
        self.size = size

    def __iter__(self):
        return (ROWS[at] for at in random.Random(torch.randint(99, ()).item()).choices(range(12), k=self.size))


def over(batches):
    """A loop over what `batches()` gives for the epochs."""

    def loop(tick):
        model, optimizer, _ = usual()
        held, of_an_epoch = batches()
        with Resumable(model=model, optimizer=optimizer) as run:
            for epoch in run.epochs(2):
                for index, rows in run.enumerate(of_an_epoch(held)):
                    tick(epoch, index)
                    train_on(model, optimizer, rows if torch.is_tensor(rows) else sum(rows))
        return outcome(model)

    return loop


def same(loader):
    return loader


def shuffled(**options):
    return DataLoader(ROWS, 4, shuffle=True, **options)


def of_fabric(**options):
    """Only the wrapper's count of passes tells the sampler its epoch."""
    loader = DataLoader(data := Noisy(24), 3, sampler=DistributedSampler(data, 2, 0), **options)
    return Fabric(accelerator="cpu").setup_dataloaders(loader)


LOOPS = {
    loop.__name__: loop
    for loop in (
        accumulation_across_epochs,
        the_top_changes_everything,
        the_top_thaws_and_adds_a_group,
        the_top_labels_the_data_and_exports,
        skipped_scaler_steps,
        optimizers_out_of_step,
        gradients_that_are_seldom_cleared,
        breaks_and_progress_bars,
        validation_everywhere,
        phases_in_an_epoch,
        a_new_loader_in_each_epoch,
        a_while_loop_with_no_epochs,
        two_loops_in_one_block,
        steps_that_fetch_ahead,
        epochs_with_a_plain_loop_inside,
        no_optimizer,
        a_trainer_of_ones_own,
        state_in_odd_places,
        the_top_weighs_the_samples_and_saves_the_optimizer,
        many_epochs_of_one_batch,
        a_list_that_is_empty_again,
    )
}
LOOPS.update(
    a_sampler_of_ones_own=over(lambda: (DataLoader(Noisy(), 3, sampler=Rotating()), same)),
    a_stateful_loader=over(lambda: (StatefulDataLoader(Noisy(), 4, shuffle=True, **PERSISTENT), same)),
    fabrics_loader=over(lambda: (of_fabric(), same)),
    fabrics_loader_with_workers=over(lambda: (of_fabric(**PERSISTENT), same)),
    a_list=over(lambda: (ROWS.split(4), list)),
    zipped_loaders=over(lambda: ([shuffled(), shuffled(**PERSISTENT)], lambda both: zip(*both))),
    a_slice=over(lambda: (shuffled(generator=torch.Generator().manual_seed(1)), lambda one: itertools.islice(one, 2))),
    a_stream=over(lambda: (DataLoader(Stream(), 3), same)),
)
