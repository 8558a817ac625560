import gc

import pytest
import torch

from bridge_client import automatic
from bridge_client._ranks.stop_coordinator import StopCoordinator


@pytest.fixture(autouse=True)
def quick_collections():
    """Each train() begins with a full one, which would walk all that has been imported."""
    gc.freeze()


@pytest.fixture
def agent(agent):
    """With the hook that the client bundle sets as transformers is imported."""
    torch.set_num_threads(1)
    automatic.hugging_face()
    return agent


@pytest.fixture
def always_due(monkeypatch):
    """In place of the agent's clock, which could not hit every step."""
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda watch: True)
