"""Installs the simulated GPU, unless PyTorch was built for a real one."""

import gc
import os

import pytest
import torch

from tests.devices import simdevice

simdevice.install()
if not simdevice.SIMULATED:  # or two unguarded runs would differ too
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)


def pytest_itemcollected(item):
    item.add_marker("gpu")


@pytest.fixture(autouse=True)
def fresh_device():
    simdevice.reset()
    if not torch.cuda.is_available():
        pytest.skip("a CUDA build of PyTorch without a device")
    torch.compiler.reset()
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def mps():
    if not simdevice.SIMULATED:
        pytest.skip("it needs the simulator")
    with simdevice.as_mps():
        yield


@pytest.fixture
def no_collector():
    """It counts objects and not bytes, so a real run may go for hours without a full collection."""
    gc.disable()
    yield
    gc.enable()
