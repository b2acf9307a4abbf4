import pytest
import torch

import hvdlib.torch


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def backend():
    """The adapter knows no backend, so only a few tests ask for both."""
    return "shm"


@pytest.fixture
def hvd(start):
    start()
    return hvdlib.torch


@pytest.fixture
def small_buckets(monkeypatch):
    """Gives the tests' tiny models several buckets, some of which leave during backward even if no
    core is spare. Their larger weights count as large."""
    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.LARGE_BYTES", 256)
    monkeypatch.setattr("hvdlib.torch._optimizer.changes.MARK_BYTES", 256)
    monkeypatch.setattr("hvdlib.torch._optimizer.buckets.BUCKET_BYTES", 256)
    monkeypatch.setattr("hvdlib.torch._optimizer.reducer.can_overlap", lambda *_: True)
