"""MPI messages and requests that are mishandled, each with its correct twin.

Every program has its own tags, so that what a wrong one leaves behind meets no other program.
"""

import numpy as np
import pytest
from mpi4py import MPI
from pairs import pair

pytestmark = pytest.mark.ranks(3)

comm = MPI.COMM_WORLD
rank = comm.rank


@pair("messages", "Send", "Recv")
def test_integers_received_as_floats(wrong):
    if rank == 0:
        comm.Send(np.arange(4, dtype=np.int32), 1, tag=30)
    elif rank == 1:
        data = np.zeros(4, np.float32 if wrong else np.int32)
        comm.Recv(data, 0, tag=30)
        assert wrong or data.tolist() == [0, 1, 2, 3]


@pair("messages", "Isend", "Irecv")
def test_floats_received_as_doubles_from_any_source(wrong):
    data = np.full(4, rank, np.float32 if wrong and rank == 2 else np.float64)
    if rank == 2:
        comm.Isend(data, 0, tag=31).Wait()
    elif rank == 0:
        comm.Irecv(data, MPI.ANY_SOURCE, tag=31).Wait()
        assert wrong or data.tolist() == [2] * 4


@pair("messages", "Send", "Recv")
def test_column_of_doubles_received_as_integers(wrong):
    if rank == 1:
        column = MPI.DOUBLE.Create_vector(3, 1, 3).Commit()
        comm.Send([np.arange(9.0), 1, column], 2, tag=32)
        column.Free()
    elif rank == 2:
        data = np.zeros(3, np.int64 if wrong else np.float64)
        comm.Recv(data, 1, tag=32)
        assert wrong or data.tolist() == [0, 3, 6]


@pair("messages", "Send", "Recv")
def test_struct_with_its_fields_swapped(wrong):
    fields = [MPI.FLOAT, MPI.INT] if wrong and rank == 1 else [MPI.INT, MPI.FLOAT]
    record = MPI.Datatype.Create_struct([1, 1], [0, 4], fields).Commit()
    data = np.array([(7, 0.5) if rank == 0 else (0, 0)], "i4,f4")
    if rank == 0:
        comm.Send([data, 1, record], 1, tag=33)
    elif rank == 1:
        comm.Recv([data, 1, record], 0, tag=33)
        assert wrong or data.tolist() == [(7, 0.5)]
    record.Free()


@pair("messages", "send", "tag=35")
def test_last_message_is_never_received(wrong):
    if rank == 0:
        comm.send([1, 2], 2, tag=34)
        if wrong:
            comm.send("done", 2, tag=35)
    elif rank == 2:
        assert comm.recv(source=0, tag=34) == [1, 2]


@pair("messages", "Send", "tag=36")
def test_one_worker_is_never_heard(wrong):
    own, data = comm.Dup(), np.full(1, rank)
    if rank == 0:
        for worker in range(1, 2 if wrong else 3):
            own.Recv(data, worker, tag=36)
            assert data[0] == worker
    else:
        own.Send(data, 0, tag=36)
    own.Free()


@pair("requests", "Isend")
def test_send_is_never_completed(wrong):
    data = np.full(2, rank)
    if rank == 0:
        request = comm.Isend(data, 1, tag=40)
        if not wrong:
            request.Wait()
    elif rank == 1:
        comm.Recv(data, 0, tag=40)
        assert data.tolist() == [0, 0]
    comm.Barrier()


@pair("requests", "Irecv")
def test_waitany_leaves_a_receive(wrong):
    rows = np.zeros((2, 1), int)
    if rank == 0:
        requests = [comm.Irecv(rows[i], i + 1, tag=41) for i in range(2)]
        (MPI.Request.Waitany if wrong else MPI.Request.Waitall)(requests)
        assert wrong or rows.tolist() == [[1], [2]]
    else:
        comm.Ssend(np.full(1, rank), 0, tag=41)
    comm.Barrier()


@pair("requests", "Send_init")
def test_last_start_is_never_completed(wrong):
    data = np.full(1, rank)
    if rank < 2:
        request = comm.Send_init(data, 0, tag=42) if rank else comm.Recv_init(data, 1, tag=42)
        for step in range(3):
            request.Start()
            if not (wrong and rank == 1 and step == 2):
                request.Wait()
        assert data[0] == 1
        if not wrong:
            request.Free()
    comm.Barrier()


@pair("requests", "Ibarrier")
def test_nonblocking_collective_is_never_completed(wrong):
    request = comm.Ibarrier()
    total = comm.allreduce(rank)
    if not (wrong and rank == 1):
        request.Wait()
    comm.Barrier()
    assert total == 3


@pair("requests", "Isend")
def test_send_buffer_is_reused_in_flight(wrong):
    data = np.full(8, float(rank))
    if rank == 2:
        request = comm.Isend(data, 0, tag=43)
        if not wrong:
            request.Wait()
        data[3] = -1
        request.Wait()
    elif rank == 0:
        comm.Recv(data, 2, tag=43)
        assert wrong or data.tolist() == [2] * 8


@pair("requests", "Iallreduce")
def test_reduction_input_is_cleared_in_flight(wrong):
    part, total = np.ones(4), np.zeros(4)
    request = comm.Iallreduce(part, total)
    if wrong:
        part[:] = 0
    request.Wait()
    part[:] = 0
    assert wrong or total.tolist() == [3] * 4
