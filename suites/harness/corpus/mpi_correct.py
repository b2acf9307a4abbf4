"""Correct but unusual MPI programs, which a checker must accept.

None relies on buffering. Wildcard tags stay on duplicates, as a peer may be in its next test.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

pytestmark = pytest.mark.ranks(3)

comm = MPI.COMM_WORLD
rank = comm.rank
after, before = (rank + 1) % 3, (rank - 1) % 3

threads = pytest.mark.skipif(
    MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs MPI_THREAD_MULTIPLE"
)


@pytest.fixture
def own():
    duplicate = comm.Dup()
    yield duplicate
    duplicate.Free()


def test_derived_types_with_one_signature():
    column = MPI.DOUBLE.Create_vector(4, 1, 2).Commit()
    couple = MPI.DOUBLE.Create_contiguous(2).Commit()
    data = np.arange(8.0) if rank == 0 else np.zeros(4)
    comm.Bcast([[data, 1, column], [data, 2, couple], data][rank], root=0)
    assert rank == 0 or data.tolist() == [0, 2, 4, 6]
    got = np.zeros(4)
    comm.Sendrecv([np.arange(8.0), 1, column], after, 1, [got, 2, couple], before, 1)
    assert got.tolist() == [0, 2, 4, 6]
    column.Free()
    couple.Free()


def test_short_message_ends_inside_a_struct():
    record = MPI.Datatype.Create_struct([2, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
    got = np.zeros(2, "i4,i4,f8")
    comm.Sendrecv(np.array([5, 6], "i"), after, 2, [got, 2, record], before, 2)
    record.Free()
    assert got.tolist() == [(5, 6, 0), (0, 0, 0)]


def test_packed_data_is_received_with_its_type():
    packed = bytearray(MPI.DOUBLE.Pack_size(3, comm))
    size = MPI.DOUBLE.Pack(np.full(3, float(rank)), packed, 0, comm)
    got = np.zeros(3)
    comm.Sendrecv([packed, size, MPI.PACKED], after, 3, got, before, 3)
    assert got.tolist() == [before] * 3


def test_gaps_of_a_strided_buffer_are_written_in_flight():
    evens = MPI.DOUBLE.Create_vector(4, 1, 2).Commit()
    data, got = np.arange(8.0), np.zeros(4)
    request = comm.Isend([data, 1, evens], after, tag=4)
    evens.Free()
    data[1::2] = -1
    comm.Recv(got, before, tag=4)
    request.Wait()
    assert got.tolist() == [0, 2, 4, 6]


def test_buffer_is_written_beyond_the_count_in_flight():
    data = np.full(4, rank)
    request = comm.Isend([data, 2, MPI.LONG], after, tag=5)
    comm.Recv(data[2:], before, tag=5)
    request.Wait()
    assert data.tolist() == [rank, rank, before, before]


def test_cancelled_receive():
    got, status = np.zeros(1, int), MPI.Status()
    request = comm.Irecv(got, before, tag=6)
    request.Cancel()
    request.Wait(status)
    assert status.Is_cancelled()
    comm.Barrier()
    comm.Sendrecv(np.full(1, rank), after, 6, got, before, 6)
    assert got[0] == before


def test_freed_send_request():
    data, got = np.full(2, rank), np.zeros(2, int)
    comm.Isend(data, after, tag=7).Free()
    comm.Recv(got, before, tag=7)
    # The answer shows that the send has ended, so its buffer is ours again.
    comm.sendrecv("got it", before, 8, source=after, recvtag=8)
    data[:] = -1
    assert got.tolist() == [before] * 2


def test_persistent_requests():
    out, got = np.zeros(1, int), np.zeros(1, int)
    requests = [comm.Recv_init(got, before, tag=9), comm.Send_init(out, after, tag=9)]
    never_started = comm.Send_init(out, before, tag=10)
    for step in range(4):
        out[0] = 10 * step + rank
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall([*requests, never_started])
        assert got[0] == 10 * step + before
    for request in [*requests, never_started]:
        request.Free()


def test_wildcards_with_a_type_for_each_tag(own):
    types, status = {1: np.int32, 2: np.float64}, MPI.Status()
    if rank:
        own.Send(np.full(rank, rank, types[rank]), 0, tag=rank)
        own.send(rank, 0, tag=50 + rank)
        return
    for _ in range(4):
        own.Probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        if status.tag in types:
            data = np.zeros(4, types[status.tag])
            own.Recv(data, status.source, MPI.ANY_TAG)
            assert data.sum() == status.source**2
        else:
            assert own.recv(source=MPI.ANY_SOURCE, tag=status.tag) == status.source


def test_receives_completed_out_of_order():
    # Messages match in the order of posting, whatever the order of the waits.
    out = [np.full(2, 1, np.int32), np.full(3, 2.5), np.full(1, 3, np.int8)]
    got = [np.zeros_like(data) for data in out]
    receives = [comm.Irecv(data, before, tag=11) for data in got]
    for data in out:
        comm.Send(data, after, tag=11)
    for request in reversed(receives):
        request.Wait()
    assert [data.tolist() for data in got] == [data.tolist() for data in out]


def test_requests_completed_by_polling():
    rows, out = np.zeros((3, 1), int), np.full(1, rank)
    receives = [comm.Irecv(rows[peer], peer, tag=12) for peer in range(3)]
    sends = [comm.Isend(out, peer, tag=12) for peer in range(3)]
    while MPI.Request.Testsome(receives) is not None:
        time.sleep(0.001)
    while MPI.Request.Waitany(sends) != MPI.UNDEFINED:
        pass
    assert rows.ravel().tolist() == [0, 1, 2]


def test_matched_probes():
    out, got = np.full(2, float(rank)), np.zeros(2)
    sends = [comm.Isend(out, after, tag=13), comm.isend({"from": rank}, after, tag=13)]
    first = comm.Mprobe(before, tag=13)
    while (second := comm.improbe(before, tag=13)) is None:
        time.sleep(0.001)
    assert second.recv() == {"from": before}
    first.Irecv(got).Wait()
    MPI.Request.Waitall(sends)
    assert got.tolist() == [before] * 2


def test_proc_null_at_the_ends_of_a_line():
    line = comm.Create_cart([3], periods=[False])
    source, dest = line.Shift(0, 1)
    got = np.full(1, -1)
    line.Recv(got, source)
    line.Ssend(np.full(1, rank), dest)
    assert line.recv(source=MPI.PROC_NULL) is None
    line.Free()
    assert got[0] == rank - 1


def test_in_place_and_arguments_that_only_the_root_reads():
    data = np.full(2, rank + 1.0)
    comm.Reduce(*((MPI.IN_PLACE, data) if rank == 1 else (data, None)), root=1)
    assert data[0] == [1, 6, 3][rank]
    whole = np.full(3, rank)
    comm.Gather(*((MPI.IN_PLACE, whole) if rank == 0 else (whole[:1], np.zeros(9, "f"))), root=0)
    assert rank or whole.tolist() == [0, 1, 2]
    whole = np.full(3, rank)
    comm.Allgatherv(MPI.IN_PLACE, [whole, [2, 0, 1]])
    assert whole.tolist() == [0, 0, 2]


def test_intercommunicator():
    local = comm.Split(int(rank == 2))
    inter = local.Create_intercomm(0, comm, 0 if rank == 2 else 2, tag=14)
    data = np.full(2, rank + 1)
    inter.Bcast(data, root=[MPI.ROOT, MPI.PROC_NULL, 0][rank])
    assert data[0] == [1, 2, 1][rank]
    # Each side may contribute its own count and type.
    out, got = (np.ones(3), np.zeros(2, "i")) if rank == 2 else (np.ones(1, "i"), np.zeros(3))
    inter.Allgather(out, got)
    assert got.all()
    if rank:
        assert inter.sendrecv(rank, rank - 1, source=rank - 1) == 3 - rank
    inter.Free()
    local.Free()


def test_parts_make_different_collectives():
    part = comm.Split(MPI.UNDEFINED if rank == 1 else 0, key=-rank)
    if part == MPI.COMM_NULL:
        assert MPI.COMM_SELF.allgather(rank) == [1]
    else:
        assert part.bcast(rank, root=0) == 2
        part.Free()
    assert comm.allreduce(1) == 3


def test_operation_that_each_rank_creates():
    def add(left, right, _datatype):
        np.frombuffer(right)[:] += np.frombuffer(left)

    # One more on rank 0, so that the ranks' handles differ.
    ops = [MPI.Op.Create(add, commute=True) for _ in range(2 if rank == 0 else 1)]
    total = np.zeros(2)
    comm.Allreduce(np.ones(2), total, ops[-1])
    for op in ops:
        op.Free()
    assert total.tolist() == [3, 3]


def test_sparse_exchange_with_a_nonblocking_barrier(own):
    sends = [own.issend(rank, peer, tag=15) for peer in [[1, 2], [2], []][rank]]
    got, barrier = [], None
    while barrier is None or not barrier.Test():
        if own.iprobe(MPI.ANY_SOURCE, tag=15):
            got.append(own.recv(source=MPI.ANY_SOURCE, tag=15))
        if barrier is None and MPI.Request.Testall(sends):
            barrier = own.Ibarrier()
    assert sorted(got) == [[], [0], [0, 1]][rank]


def test_messages_between_nonblocking_collectives(own):
    first, second = np.ones(1), np.full(1, rank)
    starts = [lambda: comm.Iallreduce(MPI.IN_PLACE, first), lambda: own.Ibcast(second, root=2)]
    # Order matters only within a communicator.
    requests = [start() for start in (starts[::-1] if rank == 1 else starts)]
    if rank == 0:
        MPI.Request.Waitall(requests)
        comm.ssend("late", 1, tag=16)
    elif rank == 1:
        assert comm.recv(source=0, tag=16) == "late"
    MPI.Request.Waitall(requests)
    assert (first[0], second[0]) == (3, 2)


def test_slow_rank():
    if rank == 0:
        time.sleep(2.5)
        comm.send("awake", 1, tag=17)
    elif rank == 1:
        assert comm.recv(source=0, tag=17) == "awake"
    assert comm.allreduce(rank) == 3


@threads
def test_thread_sends_while_every_main_thread_receives():
    late = threading.Timer(2.5, comm.send, ("token", 1), {"tag": 18})
    if rank == 0:
        late.start()
    token = comm.recv(source=before, tag=18)
    if rank == 0:
        late.join()
    else:
        comm.send(token, after, tag=18)
    assert token == "token"


@threads
def test_threads_with_a_communicator_each(own):
    def work(communicator):
        return [communicator.allreduce(step) for step in range(3)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, [own, comm] if rank == 1 else [comm, own]))
    assert results == [[0, 3, 6]] * 2


def test_pkl5():
    big = pkl5.Intracomm(comm)
    request = big.isend({"data": np.full(50_000, rank)}, after, tag=19)
    got = big.recv(source=before, tag=19)
    request.wait()
    assert (got["data"] == before).all()
    assert big.bcast(np.arange(9) if rank == 1 else None, root=1).sum() == 36
    assert [len(part) for part in big.allgather(np.zeros(rank))] == [0, 1, 2]


def test_one_sided_window():
    window = MPI.Win.Allocate(8, 8, comm=comm)
    out, got = np.full(1, rank), np.zeros(1, int)
    window.Fence()
    window.Put(out, after)
    window.Fence(MPI.MODE_NOSUCCEED)
    comm.Barrier()
    window.Lock(after, MPI.LOCK_SHARED)
    window.Rget(got, after).Wait()
    window.Unlock(after)
    window.Free()
    assert got[0] == rank


def test_requests_completed_through_aliases():
    out, got = np.full(1, rank), np.zeros(1, int)
    receive, send = comm.Irecv(got, before, tag=20), comm.Isend(out, after, tag=20)
    MPI.Request(receive).Wait()
    MPI.Request.fromhandle(send.handle).Wait()
    assert got[0] == before


def test_ring_of_buffered_sends():
    out, got = np.full(20_000, float(rank)), np.zeros(20_000)
    MPI.Attach_buffer(bytearray(out.nbytes + 2 * MPI.BSEND_OVERHEAD + 1024))
    comm.Bsend(out, after, tag=21)
    comm.bsend("end", after, tag=22)
    out[:] = -1
    comm.Barrier()
    assert comm.recv(source=before, tag=22) == "end"
    comm.Recv(got, before, tag=21)
    MPI.Detach_buffer()
    assert (got == before).all()
