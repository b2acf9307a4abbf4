import pytest
import torch

from torch_distributed.backends import BACKEND, process_group


@pytest.fixture(autouse=True)
def one_thread_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def default_group(world):
    with process_group(BACKEND):
        yield
        world.barrier()  # A rank's last message may still be on its way.
