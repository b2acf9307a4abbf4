"""broadcast_object and allgather_object."""

import threading

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(1, 3)


def sample(rank):
    return [None, "", {"rank": rank, "é": [1.5, (2, 3)]}, bytes([rank]) * 3_000_001, rank]


def test_broadcast_object_from_every_root(hvd):
    for root in range(hvd.size()):
        for expected in sample(root):
            own = expected if hvd.rank() == root else threading.Lock()
            assert hvd.broadcast_object(own, root) == expected


def test_the_default_root_is_rank_zero(hvd):
    assert hvd.broadcast_object(hvd.rank() + 10, name="start") == 10


def test_allgather_object_of_different_types_and_sizes(hvd):
    for turn in range(5):
        expected = [sample(rank)[(turn + rank) % 5] for rank in range(hvd.size())]
        assert hvd.allgather_object(expected[hvd.rank()]) == expected


def test_closures_and_writable_arrays_travel(hvd):
    rank = hvd.rank()
    assert [get() for get in hvd.allgather_object(lambda: rank)] == list(range(hvd.size()))
    array = hvd.broadcast_object(np.arange(3) + rank, hvd.size() - 1)
    array -= hvd.size() - 1
    assert array.tolist() == [0, 1, 2]


@pytest.mark.ranks(3)
def test_objects_within_a_process_set(hvd):
    outer = hvd.add_process_set([0, 2])
    if outer.included():
        assert hvd.broadcast_object(hvd.rank(), 2, process_set=outer) == 2
        assert hvd.allgather_object(hvd.rank(), process_set=outer) == [0, 2]
    else:
        with pytest.raises(ValueError, match="rank 1 is not in"):
            hvd.allgather_object(1, process_set=outer)
    hvd.barrier()


@pytest.mark.ranks(3)
def test_an_object_that_cannot_be_pickled_fails_on_every_rank(hvd):
    own = threading.Lock() if hvd.rank() == 1 else 0
    error = TypeError if hvd.rank() == 1 else hvd.HorovodInternalError
    for call in (lambda: hvd.broadcast_object(own, 1), lambda: hvd.allgather_object(own)):
        with pytest.raises(error, match="pickle") as caught:
            call()
        assert hvd.rank() == 1 or caught.value.ranks == [1]
        assert hvd.allgather_object(hvd.rank()) == [0, 1, 2]


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_the_root_of_an_object_get_an_error(hvd):
    with pytest.raises(hvd.MismatchError, match="root"):
        hvd.broadcast_object("mine", hvd.rank())
    assert hvd.broadcast_object(hvd.rank(), 1) == 1
