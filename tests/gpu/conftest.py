"""Each test here runs once on the CPU and once on CUDA. Nothing here may need a plugin, or tests/conftest.py."""

import functools
import importlib.util
import sys
import time

import pytest

from tests.gpu.runs import Runner

# A file is a part, and with the time to end a run that overruns, it takes less than 10 minutes.
PART_SECONDS = 540


def pytest_configure(config):
    config.addinivalue_line("markers", "full: left out of `make test`, but not of `make test-gpu`")


@functools.cache
def why_no_gpu():
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no PyTorch"
    import torch

    if not torch.version.cuda:
        return f"the PyTorch of {sys.executable}, {torch.__version__}, is built without CUDA"
    return "" if torch.cuda.is_available() else f"PyTorch {torch.__version__} finds no CUDA device or driver"


@pytest.fixture(scope="module", params=["cpu", "cuda"], ids=["on_cpu", "on_cuda"])
def device(request):
    # Not `tools.need`: CI has no GPU, and that is no failure.
    if request.param == "cuda" and (why := why_no_gpu()):
        pytest.skip(f"no GPU: {why}")
    return request.param


@pytest.fixture(scope="module")
def deadline(device):
    """A busy CI machine may take its time."""
    return time.monotonic() + PART_SECONDS * (1 if device == "cuda" else 4)


@pytest.fixture
def runner(device, deadline, tmp_path):
    return Runner(device, tmp_path, deadline)
