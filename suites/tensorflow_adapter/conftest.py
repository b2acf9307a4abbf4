import importlib

import pytest


@pytest.fixture
def backend():
    """The adapter knows no backend, so only a few tests ask for both."""
    return "shm"


@pytest.fixture
def hvd(start):
    module = importlib.import_module("hvdlib.tensorflow")
    start()
    return module


@pytest.fixture
def outer_ranks(hvd, world):
    """The process set of the first and the last rank."""
    process_set = hvd.add_process_set([0, world.size - 1])
    yield process_set
    hvd.remove_process_set(process_set)
