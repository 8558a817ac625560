import logging

import pytest
import torch

from bridge_client._ranks.stop_coordinator import StopCoordinator


@pytest.fixture(autouse=True)
def quiet_and_small():
    torch.set_num_threads(1)
    for package in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)


@pytest.fixture
def always_due(monkeypatch):
    """In place of the agent's clock, which could not hit every step."""
    monkeypatch.setattr(StopCoordinator, "reached_save", lambda stops: True)
