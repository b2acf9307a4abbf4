"""Registering and removing process sets."""

import numpy as np
import pytest

import hvdlib

pytestmark = pytest.mark.ranks(4)


def members_of(process_set):
    return hvdlib.allgather(np.array([hvdlib.rank()]), process_set=process_set).tolist()


@pytest.fixture
def init(start):
    """hvdlib.init itself, on each backend. `start` chooses that, and shuts down afterwards."""
    return hvdlib.init


def test_static_sets_are_filled_in_place(init, world):
    even, odd = hvdlib.ProcessSet([2, 0]), hvdlib.ProcessSet(range(1, 4, 2))
    assert (even.process_set_id, even.size(), even.rank(), even.ranks) == (None, None, None, [0, 2])
    init(process_sets=[even, odd])
    own, other = (odd, even) if world.rank % 2 else (even, odd)
    assert (even.process_set_id, odd.process_set_id) == (1, 2)
    assert (own.included(), own.size(), own.rank()) == (True, 2, world.rank // 2)
    assert (other.included(), other.size()) == (False, 2)
    with pytest.raises(ValueError, match=f"rank {world.rank} is not in"):
        other.rank()
    assert members_of(own) == own.ranks
    assert hvdlib.add_process_set([0, 1]).process_set_id == 3
    assert hvdlib.remove_process_set(even)


def test_the_dynamic_switch_is_accepted(init):
    init(process_sets="Dynamic")
    assert hvdlib.add_process_set([0, 1]).process_set_id == 1


def test_a_repeated_static_set_is_refused_and_the_job_stays_initialised(init):
    with pytest.raises(ValueError, match="already registered"):
        init(process_sets=[hvdlib.ProcessSet([0, 1]), hvdlib.ProcessSet([1, 0])])
    assert members_of(hvdlib.global_process_set) == [0, 1, 2, 3]


def test_ranks_that_list_different_static_sets_get_an_error(init, world):
    with pytest.raises(hvdlib.MismatchError, match=r"rank 3: .*\[0, 2\]"):
        init(process_sets=[hvdlib.ProcessSet([0, 1 + world.rank // 3])])


def test_the_global_set(hvd):
    everyone = hvd.global_process_set
    assert (everyone.process_set_id, everyone.ranks) == (0, [0, 1, 2, 3])
    assert (everyone.size(), everyone.rank(), everyone.included()) == (4, hvd.rank(), True)
    assert hvd.remove_process_set(everyone) is False


def test_an_average_divides_by_the_size_of_its_set(hvd):
    odd = hvd.add_process_set([1, 3])
    own = np.array([10.0 * hvd.rank()])
    if odd.included():
        assert hvd.allreduce(own, process_set=odd).tolist() == [20]
    assert hvd.allreduce(own).tolist() == [15]


def test_a_root_is_a_rank_of_the_job(hvd):
    odd = hvd.add_process_set([1, 3])
    if odd.included():
        for root in (1, 3):
            assert hvd.broadcast(np.array(hvd.rank()), root, process_set=odd) == root
        with pytest.raises(ValueError, match=r"root_rank .*\[1, 3\], not 0"):
            hvd.broadcast(np.ones(1), 0, process_set=odd)
    hvd.barrier()


def test_disjoint_sets_do_not_wait_for_each_other(hvd, world):
    low, high = hvd.add_process_set([0, 1]), hvd.add_process_set([2, 3])
    own = np.full(300_000, hvd.rank(), "float32")
    # Until the other set is done, rank 2 has half an operation pending and rank 3 is elsewhere.
    handle = hvd.allreduce_async(own, process_set=high) if hvd.rank() == 2 else None
    for _ in range(5 if low.included() else 0):
        assert (hvd.allreduce(own, process_set=low) == 0.5).all()
        hvd.barrier(low)
    world.barrier()
    if high.included():
        assert (hvd.synchronize(handle or hvd.allreduce_async(own, process_set=high)) == 2.5).all()
    hvd.barrier()


def test_freed_ids_are_reused_and_a_new_set_starts_afresh(hvd):
    kept = hvd.add_process_set([0, 3])
    choices = [[0, 1], [1, 2, 3], [2], [0, 1]]
    for ranks in choices * 3:
        members = hvd.add_process_set(ranks)
        assert members.process_set_id == 2
        if members.included():
            assert members_of(members) == ranks
        assert hvd.remove_process_set(members) is True
        assert (members.process_set_id, members.size()) == (None, None)
        assert hvd.remove_process_set(members) is False
        with pytest.raises(ValueError, match="not registered"):
            members_of(members)
    assert hvd.remove_process_set(kept)
    assert hvd.add_process_set(members) is members
    assert members.process_set_id == 1


def test_sets_come_and_go_while_other_operations_are_in_flight(hvd):
    own = np.full(100_000, hvd.rank())
    early = hvd.allreduce_async(own, op=hvd.Sum) if hvd.rank() < 2 else None
    assert hvd.remove_process_set(hvd.add_process_set([1, 2]))
    assert (hvd.synchronize(early or hvd.allreduce_async(own, op=hvd.Sum)) == 6).all()


def test_a_set_with_an_operation_in_flight_is_not_removed(hvd):
    pair = hvd.add_process_set([0, 1])
    own = np.array([hvd.rank()])
    handle = hvd.allgather_async(own, process_set=pair) if hvd.rank() == 1 else None
    with pytest.raises(ValueError, match="rank 1 did not synchronize"):
        hvd.remove_process_set(pair)
    if pair.included():
        handle = handle or hvd.allgather_async(own, process_set=pair)
        assert hvd.synchronize(handle).tolist() == [0, 1]
    assert hvd.remove_process_set(pair)


def test_bad_sets_are_refused(hvd):
    hvd.add_process_set([0, 1])
    for ranks in ([], [4], [-1, 0], [1, 1]):
        with pytest.raises(ValueError, match="distinct ranks from 0 to 3"):
            hvd.add_process_set(ranks)
    for ranks in ([1, 0], range(4)):
        with pytest.raises(ValueError, match="already registered"):
            hvd.add_process_set(ranks)
    for ranks in (["0"], [0.0], 3, None):
        with pytest.raises(ValueError, match="integer ranks"):
            hvd.add_process_set(ranks)
    assert hvd.add_process_set(np.array([3, 2])).process_set_id == 2


def test_ranks_that_disagree_in_add_process_set_get_an_error(hvd):
    for odd_one in ([0, 2], [0, 1, 2], [], [7]):
        with pytest.raises(hvd.MismatchError) as caught:
            hvd.add_process_set(odd_one if hvd.rank() == 2 else [0, 1])
        assert f"rank 2: add the set of ranks {odd_one}" in str(caught.value)
        assert "ranks 0, 1, 3: add the set of ranks [0, 1]" in str(caught.value)
        assert caught.value.ranks == [0, 1, 2, 3]
    assert hvd.add_process_set([0, 1]).process_set_id == 1


def test_ranks_that_are_no_integers_on_one_rank_fail_on_all(hvd):
    with pytest.raises((ValueError, hvd.MismatchError)):
        hvd.add_process_set([0, 1.0] if hvd.rank() == 2 else [0, 1])
    assert hvd.add_process_set([0, 1]).process_set_id == 1


def test_ranks_that_disagree_in_remove_process_set_get_an_error(hvd):
    low, high = hvd.add_process_set([0, 1]), hvd.add_process_set([2, 3])
    own = low if low.included() else high
    with pytest.raises(hvd.MismatchError, match=r"ranks 2, 3: remove the set of ranks \[2, 3\]"):
        hvd.remove_process_set(own)
    function, argument = (hvd.add_process_set, [0]) if hvd.rank() else (hvd.remove_process_set, low)
    with pytest.raises(hvd.MismatchError, match="rank 0: remove"):
        function(argument)
    assert members_of(own) == own.ranks


@pytest.mark.parametrize("static", [True, False], ids=["static", "dynamic"])
def test_the_parts_of_a_split_communicator_become_sets(init, world, static):
    part = world.comm.Split(world.rank % 2, -world.rank)
    own = hvdlib.ProcessSet(part)
    assert (own.mpi_comm, own.ranks, own.included()) == (part, None, None)
    init(comm=world.comm, process_sets=[own] if static else None)
    if not static:
        hvdlib.add_process_set(own)
    assert members_of(own) == own.ranks == [world.rank % 2, world.rank % 2 + 2]
    assert world.gather(own.process_set_id) == [1, 2, 1, 2]
    assert hvdlib.remove_process_set(own)
    assert hvdlib.add_process_set([1, 3]).process_set_id == 1
    part.Free()


def test_ranks_outside_a_communicator_are_outside_its_set(init, world):
    from mpi4py import MPI

    part = world.comm.Split(0 if world.rank else MPI.UNDEFINED)
    init()
    rest = hvdlib.add_process_set(part)
    assert (rest.ranks, rest.included()) == ([1, 2, 3], world.rank != 0)
    if world.rank:
        assert members_of(rest) == [1, 2, 3]
        part.Free()
