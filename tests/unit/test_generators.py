"""Snapshots of the random generators."""

import numpy
import torch

from bridge_client._state import generators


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
