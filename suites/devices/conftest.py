import sys

import pytest

import hvdlib
from devices import runtime


@pytest.fixture
def gpus(simulated_gpus, monkeypatch):
    """The simulated machine, with a model of CuPy on it. hvdlib is shut down afterwards."""
    monkeypatch.setitem(sys.modules, "cupy", runtime.cupy())
    yield simulated_gpus
    hvdlib.shutdown()


@pytest.fixture
def show(monkeypatch):
    """Sets CUDA_VISIBLE_DEVICES, or leaves it unset for None."""
    return lambda value: value is None or monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
