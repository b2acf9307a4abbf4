"""MPI collectives on which the ranks disagree, each with its correct twin."""

import numpy as np
import pytest
from mpi4py import MPI
from pairs import pair

pytestmark = pytest.mark.ranks(3)

comm = MPI.COMM_WORLD
rank = comm.rank


@pair("collectives", "Allreduce", "Reduce")
def test_reduce_meets_allreduce(wrong):
    total = np.zeros(2)
    if wrong and rank == 2:
        comm.Reduce(np.ones(2), total, root=0)
    else:
        comm.Allreduce(np.ones(2), total)
    assert wrong or total.tolist() == [3, 3]


@pair("collectives", "Bcast", "Reduce")
def test_two_collectives_in_another_order(wrong):
    scale, total = np.full(1, 4.0 if rank == 0 else 0.0), np.zeros(1)
    steps = [lambda: comm.Bcast(scale, root=0), lambda: comm.Reduce(np.ones(1), total, root=0)]
    if wrong and rank == 1:
        steps.reverse()
    for step in steps:
        step()
    assert wrong or (scale[0], total[0]) == (4, 3 if rank == 0 else 0)


@pair("collectives", "Bcast", "root=1")
def test_bcast_from_two_roots(wrong):
    data = np.full(4, rank + 10)
    comm.Bcast(data, root=1 if wrong and rank == 1 else 0)
    assert wrong or data.tolist() == [10] * 4


@pair("collectives", "gather", "root=2")
def test_objects_gathered_to_two_roots(wrong):
    names = comm.gather(f"part{rank}", root=2 if wrong and rank == 1 else 0)
    assert wrong or names == (["part0", "part1", "part2"] if rank == 0 else None)


@pair("collectives", "Allreduce", "MAX", "SUM")
def test_allreduce_with_two_operations(wrong):
    result = np.zeros(3)
    comm.Allreduce(np.full(3, rank + 1.0), result, MPI.MAX if wrong and rank == 2 else MPI.SUM)
    assert wrong or result.tolist() == [6, 6, 6]


@pair("collectives", "allreduce", "MIN", "MAX")
def test_objects_reduced_with_two_operations(wrong):
    longest = comm.allreduce(10 - rank, op=MPI.MIN if wrong and rank == 0 else MPI.MAX)
    assert wrong or longest == 10


@pair("collectives", "Allreduce")
def test_allreduce_of_two_types_of_one_size(wrong):
    data = np.ones(4, np.int64 if wrong and rank == 1 else np.float64)
    comm.Allreduce(MPI.IN_PLACE, data)
    assert wrong or data.tolist() == [3] * 4


@pair("collectives", "Bcast")
def test_bcast_of_less_than_a_rank_expects(wrong):
    data = np.full(7 if wrong and rank == 2 else 5, rank + 1.0)
    comm.Bcast(data, root=0)
    assert wrong or data.tolist() == [1] * 5


@pair("collectives", "bcast", "Bcast")
def test_object_method_meets_buffer_method(wrong):
    data = np.full(64, float(rank))
    if wrong and rank == 0:
        comm.bcast(data.tolist()[:2], root=0)
    else:
        comm.Bcast(data, root=0)
    assert wrong or not data.any()


@pair("collectives", "Gatherv")
def test_gatherv_of_less_than_the_root_expects(wrong):
    part = np.full(2 if wrong and rank == 2 else rank + 1, float(rank))
    whole = np.zeros(6)
    comm.Gatherv(part, [whole, [1, 2, 3]] if rank == 0 else None, root=0)
    if rank == 0:
        assert wrong or whole.tolist() == [0, 1, 1, 2, 2, 2]


@pair("collectives", "Alltoallv")
def test_alltoallv_with_one_count_short(wrong):
    counts = [1, 2, 2] if wrong and rank == 1 else [2, 2, 2]
    received = np.zeros(6)
    comm.Alltoallv([np.full(6, float(rank)), counts], [received, [2, 2, 2]])
    assert wrong or received.tolist() == [0, 0, 1, 1, 2, 2]


@pair("collectives", "Ibcast", "Iallreduce")
def test_nonblocking_collectives_started_in_another_order(wrong):
    seed, total = np.full(1, rank + 5.0), np.zeros(1)
    ones = np.ones(1)
    starts = [lambda: comm.Ibcast(seed, root=0), lambda: comm.Iallreduce(ones, total)]
    if wrong and rank == 2:
        starts.reverse()
    MPI.Request.Waitall([start() for start in starts])
    assert wrong or (seed[0], total[0]) == (5, 3)


@pair("collectives", "Ibarrier", "Barrier")
def test_nonblocking_barrier_meets_blocking_one(wrong):
    own = comm.Dup()
    if wrong and rank == 0:
        own.Barrier()
    else:
        own.Ibarrier().Wait()
    assert wrong or own.allreduce(1) == 3
    own.Free()


@pair("collectives", "Bcast", "root=1")
def test_roots_differ_on_a_split_communicator(wrong):
    # The key reverses the order, so world rank 2 is rank 0 of its part.
    part = comm.Split(rank % 2, key=-rank)
    data = np.full(2, rank)
    part.Bcast(data, root=1 if wrong and rank == 0 else 0)
    part.Free()
    assert wrong or data[0] == (1 if rank == 1 else 2)


@pair("collectives", "Scan", "Exscan")
def test_scan_meets_exscan_on_a_grid(wrong):
    line = comm.Create_cart([3], periods=[False])
    offset = np.zeros(1, int)
    scan = line.Exscan if wrong and rank == 2 else line.Scan
    scan(np.full(1, 4), offset)
    line.Free()
    assert wrong or offset[0] == 4 * (rank + 1)
