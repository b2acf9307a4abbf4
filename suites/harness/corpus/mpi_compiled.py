"""Correct programs in which rank 0 calls MPI as compiled code would, unseen by mpi4py."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI

pytestmark = pytest.mark.ranks(3)

comm = MPI.COMM_WORLD
rank = comm.rank

# Look-ups through the extension reach the libmpi that it is linked to.
libmpi = ctypes.CDLL(MPI.__file__)


def as_c(value):
    if isinstance(value, int):
        return ctypes.c_int(value)
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    # Handles are integers in MPICH and pointers in Open MPI.
    is_int = MPI._sizeof(value) == ctypes.sizeof(ctypes.c_int)
    return (ctypes.c_uint if is_int else ctypes.c_void_p)(MPI._handleof(value))


def call(name, *args):
    assert getattr(libmpi, name)(*map(as_c, args)) == MPI.SUCCESS


def test_compiled_send():
    data = np.full(3, rank + 1.0)
    if rank == 0:
        for peer in (1, 2):
            call("MPI_Send", data, 3, MPI.DOUBLE, peer, 1, comm)
    else:
        comm.Recv(data, 0, tag=1)
    assert data.tolist() == [1, 1, 1]


def test_compiled_receive():
    data = np.full(3, float(rank))
    if rank == 0:
        status = np.zeros(MPI._sizeof(MPI.Status), np.uint8)
        for peer in (1, 2):
            call("MPI_Recv", data, 3, MPI.DOUBLE, peer, 2, comm, status)
            assert data.tolist() == [peer] * 3
    else:
        comm.Send(data, 0, tag=2)


def test_compiled_bcast():
    data = np.full(2, rank + 1.0)
    if rank == 0:
        call("MPI_Bcast", data, 2, MPI.DOUBLE, 0, comm)
    else:
        comm.Bcast(data, root=0)
    assert data.tolist() == [1, 1]


def test_compiled_barrier_before_a_call_that_all_make_in_python():
    if rank == 0:
        call("MPI_Barrier", comm)
    else:
        comm.Barrier()
    assert comm.allgather(rank) == [0, 1, 2]


def test_compiled_allreduce_on_a_duplicate():
    own, part, total = comm.Dup(), np.full(2, rank + 1.0), np.zeros(2)
    if rank == 0:
        call("MPI_Allreduce", part, total, 2, MPI.DOUBLE, MPI.SUM, own)
    else:
        own.Allreduce(part, total)
    own.Free()
    assert total.tolist() == [6, 6]
