"""Which way the data goes, and what is left behind. Only the simulation can tell."""

import gc

import ml_dtypes
import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import counter, driver, fetched, route, start
from lifecycle.inside_rank import caught

pytestmark = pytest.mark.ranks(1)


def test_nccl_serves_what_it_can(simulated):
    def program(rank):
        cupy = start()

        def ones(count, dtype="float32"):
            return cupy.asarray(np.ones(count, dtype))

        for dtype in ("float16", ml_dtypes.bfloat16, "float32", "float64", "complex64"):
            assert route(hvd.allreduce, ones(4, dtype)) == {"ncclAllReduce"}
        assert route(hvd.allreduce, ones(4), postscale_factor=0.3) == {"ncclAllReduce"}
        assert route(hvd.allreduce, ones(4, "int64"), op=hvd.Max) == {"ncclAllReduce"}
        assert route(hvd.broadcast, ones(4, "int16"), 1) == {"ncclBroadcast"}
        assert route(hvd.allgather, ones(4)) == {"ncclAllGather"}
        assert route(hvd.allgather, ones(4 + rank)) == {"ncclSend", "ncclRecv"}
        assert route(hvd.alltoall, ones(4)) == {"ncclSend", "ncclRecv"}
        assert route(hvd.reducescatter, ones(4)) == {"ncclReduceScatter"}
        assert route(hvd.reducescatter, ones(5)) == {"ncclReduce"}
        assert route(hvd.allreduce, ones(4, "int16"), op=hvd.Sum) == {"host"}
        assert route(hvd.allreduce, ones(4), op=hvd.Max) == {"host"}
        groups = counter("groups")
        hvd.grouped_allreduce([ones(n) for n in range(1, 100)])
        assert counter("groups") == groups + 1

    job = simulated(program, 2, backend="nccl")
    job.succeed()
    assert job.output == ""


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("shared", "ranks 1 and 2 share a GPU"),
        ("absent", "rank 1 cannot load NCCL"),
        ("old", "rank 0 cannot load NCCL (its version, 22605, is older than 2.27)"),
        ("mixed", "ranks 0 and 1 have different versions of NCCL"),
    ],
)
def test_the_host_serves_where_nccl_cannot_and_says_so_once(simulated, trouble, reason):
    changes = {
        "absent": (1, "HVDLIB_NCCL_LIBRARY=/nowhere/libnccl.so.2"),
        "old": (0, "SIMULATED_NCCL_VERSION=22605"),
        "mixed": (1, "SIMULATED_NCCL_VERSION=22805"),
    }
    odd_rank, change = changes.get(trouble, (None, None))

    def program(rank):
        cupy = start(min(rank, 1) if trouble == "shared" else rank)
        for _ in range(2):
            tensor = cupy.asarray(np.ones(3))
            assert route(hvd.allreduce_, tensor, op=hvd.Sum) == {"host"}
            assert fetched(tensor).tolist() == [3, 3, 3]
        # A set without the rank that is in the way still gets NCCL.
        pair = hvd.add_process_set([1, 2] if trouble == "old" else [0, 2])
        if pair.included():
            assert route(hvd.allreduce, tensor, process_set=pair) == {"ncclAllReduce"}

    job = simulated(program, 3, wrap=lambda rank: ["env", change] if rank == odd_rank else [])
    job.succeed()
    assert job.output == f"hvdlib: GPU tensors go through host memory, because {reason}\n"


def test_the_nccl_backend_is_refused_on_all_ranks_if_one_lacks_nccl(simulated):
    def without(rank):
        return ["env", "HVDLIB_NCCL_LIBRARY=/nowhere/libnccl.so.2"] if rank == 1 else []

    for error in simulated(lambda _: caught(hvd.init), 2, backend="nccl", wrap=without).succeed():
        assert isinstance(error, ValueError)
        assert "rank 1 cannot load NCCL: /nowhere/libnccl.so.2" in str(error)


def test_nothing_is_touched_before_a_gpu_tensor_or_left_after_shutdown(simulated):
    def program(rank):
        kinds = ("contexts", "streams", "events", "pinned", "allocations", "communicators", "ops")
        hvd.init()
        hvd.allreduce(np.ones(3))
        assert (hvd.cuda_built(), hvd.nccl_built() > 21800) == (True, True)
        assert not any(map(counter, kinds))
        hvd.shutdown()
        for _ in range(2):
            cupy = start()
            tensor = cupy.asarray(np.ones(6))
            cupy.cuda.get_current_stream().synchronize()  # which frees the previous tensor
            before = list(map(counter, kinds))
            alone = [hvd.add_process_set([member]) for member in range(2)]
            hvd.allreduce_(tensor, postscale_factor=0.5, process_set=alone[rank])
            hvd.allreduce_(tensor, op=hvd.Max)
            hvd.allgather(tensor)
            assert counter("communicators") == 2
            for process_set in alone:
                hvd.remove_process_set(process_set)
            assert counter("communicators") == 1
            hvd.allgather_async(tensor)
            hvd.shutdown()
            gc.collect()
            cupy.cuda.get_current_stream().synchronize()
            assert list(map(counter, kinds)) == before

    simulated(program, 2).succeed()


def test_gathering_works_on_a_gpu_without_memory_pools(simulated):
    def program(rank):
        cupy = start()
        driver().simFail(b"cuMemAllocAsync", 801)
        assert fetched(hvd.allgather(cupy.asarray([rank]))).tolist() == [0, 1]

    simulated(program, 2).succeed()
