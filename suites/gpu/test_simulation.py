"""The simulation catches what it claims to, so that the other tests can fail."""

import ctypes
import signal

import numpy as np
import pytest

from gpu.rank import held, nccl, start
from jobs.inside_rank import until

pytestmark = pytest.mark.ranks(1)


def test_the_host_cannot_read_device_memory(simulated):
    job = simulated(lambda _: ctypes.string_at(start().asarray([1]).data.ptr, 8), 1).wait()
    assert job.statuses == [-signal.SIGSEGV]


def test_streams_do_not_wait_for_each_other(simulated):
    def program(rank):
        cupy = start()
        tensor = cupy.asarray(np.zeros(1))
        assert tensor.get() == 0
        stream = cupy.cuda.Stream(non_blocking=True)
        with held(stream):
            with stream:
                tensor.set(np.ones(1))
            assert tensor.get() == 0
        stream.synchronize()
        assert tensor.get() == 1

    simulated(program, 1).succeed()


def raw_nccl(calls):
    """Each rank runs `calls(rank)`: pairs of a communicator's number and an element count."""

    def program(rank):
        cupy, library, pointer = start(), nccl(), ctypes.c_void_p
        unique_id = type(
            "UniqueId", (ctypes.Structure,), {"_fields_": [("id", ctypes.c_char * 128)]}
        )
        tensor, comms = cupy.asarray(np.ones(4, "float32")), [pointer(), pointer()]

        def finish(comm):
            state = ctypes.c_int(7)
            while state.value == 7:
                library.ncclCommGetAsyncError(comm, ctypes.byref(state))

        with cupy.cuda.Device():
            for number, comm in enumerate(comms):
                config = np.array([20, 0, 0xCAFEBEEF, 21800, 0], "uint32")
                name = unique_id(b"comm%d" % number)
                library.ncclCommInitRankConfig(ctypes.byref(comm), 2, name, rank, config.ctypes)
                finish(comm)
            for number, count in calls(rank):
                data = pointer(tensor.data.ptr)
                library.ncclAllReduce(data, data, ctypes.c_size_t(count), 7, 0, comms[number], None)
                finish(comms[number])
        return tensor.get().tolist()

    return program


@pytest.mark.parametrize(
    ("calls", "complaint"),
    [
        (lambda rank: [(0, 4), (1, 2)], None),
        (lambda rank: [(0, 3 + rank)], "calls differ"),
        (lambda rank: [(rank, 4), (1 - rank, 4)], "different orders"),
    ],
    ids=["correct", "counts", "orders"],
)
def test_nccl_calls_must_agree(simulated, calls, complaint):
    job = simulated(raw_nccl(calls), 2)
    if complaint is None:
        assert job.succeed() == [[4, 4, 2, 2]] * 2
    else:
        until(lambda: any(process.poll() for process in job.processes), "a rank to end")
        assert complaint in job.output
