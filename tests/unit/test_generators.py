"""Snapshots of the random generators."""

import numpy
import pytest
import torch

from bridge_client._state import cudnn, generators


def test_a_state_that_has_not_changed_is_not_written_back():
    """On a GPU that would have cuDNN seed its dropout anew, so that a periodic save altered the run."""
    written = []

    class Watched(torch.Generator):
        def set_state(self, state):
            written.append(state)
            return super().set_state(state)

    given = {"mine": (generator := Watched())}
    snapshot = generators.take(given=given)
    generators.put(snapshot, given=given)
    assert not written
    first = torch.rand((), generator=generator)
    generators.put(snapshot, given=given)
    assert len(written) == 1 and torch.rand((), generator=generator) == first


def test_states_that_hold_arrays_can_be_compared():
    given = {"mine": (generator := numpy.random.Generator(numpy.random.MT19937(0)))}
    before = generators.take(given=given)
    generator.random()
    assert generators.differences(before, generators.take(given=given)) == {"mine"}


@pytest.fixture
def gpus(monkeypatch):
    """CPU generators in the place of those of three GPUs. Each counts how often it is written."""

    class Counting(torch.Generator):
        writes = 0

        def set_state(self, state):
            self.writes += 1
            return super().set_state(state)

    found = tuple(Counting().manual_seed(number) for number in range(3))
    monkeypatch.setattr(torch.cuda, "default_generators", found)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return found


def test_the_generator_of_each_gpu_is_kept_and_written_only_if_it_has_moved(gpus):
    snapshot = generators.take()
    drawn = torch.rand((), generator=gpus[2])
    generators.put(snapshot)
    assert [one.writes for one in gpus] == [0, 0, 1]
    assert torch.rand((), generator=gpus[2]) == drawn


def test_a_rank_that_has_another_gpu_takes_its_state_along(gpus, monkeypatch):
    snapshot = generators.take()
    drawn = torch.rand((), generator=gpus[0])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    generators.put(snapshot)
    assert torch.rand((), generator=gpus[2]) == drawn


class OnGpu(torch.nn.Parameter):
    is_cuda = True


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("but", ["", "one layer", "no dropout", "on the CPU", "cuDNN is off", "it is evaluated"])
def test_cudnns_dropout_is_named_only_where_it_is_drawn(gpus, monkeypatch, but):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    layer = torch.nn.GRU(2, 2, num_layers=1 if but == "one layer" else 2, dropout=0 if but == "no dropout" else 0.3)
    if but != "on the CPU":
        layer.weight_ih_l0 = OnGpu(layer.weight_ih_l0.data)
    model = torch.nn.Sequential(layer.train(but != "it is evaluated"))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", but != "cuDNN is off")
    assert ["inside GRU" in reason for reason in cudnn.lost_dropout(model)] == ([] if but else [True])
    if not but:
        # A plain loop names no model.
        assert cudnn.lost_dropout() == cudnn.lost_dropout(model)
