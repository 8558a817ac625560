import logging

import pytest
import torch

from tests.workloads import models


@pytest.fixture(autouse=True)
def quiet_and_small():
    torch.set_num_threads(1)
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)


def pytest_report_header():
    return f"{models.pl.__name__} {models.pl.__version__}"
