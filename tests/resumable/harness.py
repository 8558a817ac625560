"""Runs a loop alone and under stops. A loop is a function of `tick`, which it calls for each batch that it trains."""

import itertools
import os
import random
from unittest import mock

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from bridge_client import Interrupted
from tests.contract.acts import Killed, kill, on_ranks, warn

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


class Noisy(Dataset):
    """Augments from each kind of generator."""

    def __init__(self, size=12):
        self.size, self.own = size, numpy.random.default_rng(3)

    def __len__(self):
        return self.size

    def __getitem__(self, at):
        return ROWS[at % len(ROWS)] + 0.1 * (torch.randn(4) + random.random() + numpy.random.rand() + self.own.random())


def network(seed=0, width=8):
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
    layers = torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1)
    return torch.nn.Sequential(*layers)


def usual(**options):
    model = network()
    return model, torch.optim.AdamW(model.parameters(), 0.01), DataLoader(Noisy(), 3, shuffle=True, **options)


def loss_of(model, rows):
    return (model(rows) - rows.sum(1, keepdim=True)).pow(2).mean()


def train_on(model, optimizer, rows):
    optimizer.zero_grad()
    (loss := loss_of(model, rows)).backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def validate(model, batches=(ROWS,)):
    model.eval()
    total = sum(loss_of(model, rows).item() for rows in batches)
    model.train()
    return total


def outcome(*things):
    """With the next random numbers."""

    def plain(one):
        one = one.state_dict() if isinstance(one, torch.nn.Module) else one
        if isinstance(one, dict):
            return {key: plain(inner) for key, inner in one.items()}
        return one.full_tensor().tolist() if hasattr(one, "full_tensor") else getattr(one, "tolist", lambda: one)()

    return [*map(plain, things), torch.rand(()).item(), random.random(), numpy.random.rand()]


def ticking(acts=None):
    """Gives a `tick`, and what it is called with. `acts` are by its count."""
    seen = []

    def tick(*place):
        (acts or {}).get(len(seen), int)()
        seen.append(place)

    return tick, seen


def alone(loop):
    tick, seen = ticking()
    with mock.patch.dict(os.environ, REQUEUE_BRIDGE_SOCKET=""):
        return loop(tick), seen


def stopped(agent, loop, at):
    tick, seen = ticking({at: warn})
    with pytest.raises(Interrupted):
        loop(tick)
    agent.next_attempt()
    return seen


def crashed(agent, loop, at):
    with pytest.raises(Killed):
        loop(ticking({at: kill})[0])
    agent.next_attempt(99)


def stopped_again_and_again(agent, loop, every=1):
    """Gives the result, all ticks, and the number of stops."""
    all_seen = []
    for stops in itertools.count():
        tick, seen = ticking({every - 1: warn})
        try:
            return loop(tick), all_seen + seen, stops
        except Interrupted:
            all_seen += seen
            agent.next_attempt()
        assert stops < 100


def across_ranks(agent, capfd, folder, loop, ranks):
    """Stopped three times, it trains each batch once, ends as it does alone, and is then handed back."""

    def attempt(acts):
        def work(_):
            tick, seen = ticking(acts)
            try:
                return loop(tick), seen
            except Interrupted:
                return None, seen

        return on_ranks(ranks, folder, work)

    expected, seen = on_ranks(ranks, folder, lambda _: alone(loop)), [[] for _ in range(ranks)]
    for acts in ({0: warn}, {1: warn}, {0: warn}, {}):
        outcomes = attempt(acts)
        assert all(isinstance(one, tuple) and (one[0] is None) == bool(acts) for one in outcomes), outcomes
        seen = [before + now for before, (_, now) in zip(seen, outcomes)]
        agent.next_attempt(75 if acts else 99)
    assert [(result, batches) for (result, _), batches in zip(outcomes, seen)] == expected
    assert attempt({}) == [(result, []) for result, _ in expected]
    said = capfd.readouterr().err
    assert resumes(said) == ["exactly"] * 3 and "requeue-bridge: warning" not in said, said


def resumes(said):
    """For each, the word "exactly" or what is approximate."""
    lines = [line for line in said.splitlines() if "resumed at step" in line]
    return ["exactly" if line.endswith(", exactly") else line.partition("; approximate: ")[2] for line in lines]
