"""A fault at a wait finds the blocking call already submitted."""

import numpy as np
import pytest

from hvdtest import Fault, InjectedFaultError

# A plain array takes a native fast path, and a list the general one.
BOTH_PATHS = pytest.mark.parametrize("tensor", [np.ones(1), [1.0]], ids=["fast", "general"])


@pytest.fixture
def backend():
    return "shm"


@BOTH_PATHS
@pytest.mark.ranks(2, timeout=30, faults=[Fault("stop", rank=1, at="wait")])
def test_a_peer_gets_the_data_of_a_rank_that_stops_in_its_wait(hvd, tensor):
    assert hvd.allreduce(tensor, op=hvd.Sum) == 2


@BOTH_PATHS
@pytest.mark.ranks(2, timeout=30, faults=[Fault("raise", rank=1, at="wait")])
def test_a_call_that_raises_in_its_wait_completes_and_the_job_goes_on(hvd, tensor):
    if hvd.rank() == 1:
        with pytest.raises(InjectedFaultError):
            hvd.allreduce(tensor, op=hvd.Sum)
    else:
        assert hvd.allreduce(tensor, op=hvd.Sum) == 2
    assert hvd.allgather_object(hvd.rank()) == [0, 1]


@pytest.mark.ranks(2, faults=[Fault("raise", rank=0, at="wait")])
def test_a_call_that_is_refused_has_no_wait(hvd):
    with pytest.raises(ValueError, match="name"):
        hvd.allreduce([1.0], name="x" * 70_000)
    if hvd.rank() == 0:
        with pytest.raises(InjectedFaultError):
            hvd.barrier()
    else:
        hvd.barrier()
