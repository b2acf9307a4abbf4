"""Which way the data goes, and what is left behind."""

import gc

import ml_dtypes
import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import counter, fetched, is_simulated, route, start, usable
from jobs.inside_rank import caught

pytestmark = pytest.mark.ranks(1)


def test_nccl_serves_what_it_can(on_gpus):
    def program(rank):
        cupy = start()

        def ones(count, dtype="float32"):
            return cupy.asarray(np.ones(count, dtype))

        for dtype in usable(
            ["float16", np.dtype(ml_dtypes.bfloat16), "float32", "float64", "complex64"]
        ):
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
        if is_simulated():
            groups = counter("groups")
            hvd.grouped_allreduce([ones(n) for n in range(1, 100)])
            assert counter("groups") == groups + 1

    job = on_gpus(program, 2, backend="nccl")
    job.succeed()
    assert job.output == ""


def sum_on_one_gpu(rank):
    tensor = start(0).asarray(np.full(3, rank + 1.0))
    way = route(hvd.allreduce_, tensor, op=hvd.Sum)
    assert fetched(tensor).tolist() == [3, 3, 3]
    return way, hvd.nccl_built()


ALLOW = "NCCL_MULTI_RANK_GPU_ENABLE=1"


@pytest.mark.parametrize("where", ["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("variables", "nccl_from_version"),
    [
        (["NCCL_MULTI_RANK_GPU_ENABLE=0"] * 2, None),
        (["NCCL_HOSTID=a", "NCCL_HOSTID=b"], 22000),
        (["NCCL_HOSTID=a", "NCCL_HOSTID=a"], None),
        ([ALLOW, ALLOW], 23000),
        ([ALLOW, "NCCL_MULTI_RANK_GPU_ENABLE="], None),
    ],
    ids=["refused", "two hosts", "one host", "allowed", "allowed by one"],
)
def test_ranks_on_one_gpu_use_nccl_if_it_accepts_them(request, where, variables, nccl_from_version):
    job = request.getfixturevalue(where)(sum_on_one_gpu, 2, wrap=lambda r: ["env", variables[r]])
    for way, version in job.succeed():
        accepted = nccl_from_version is not None and version >= nccl_from_version
        assert way == {"ncclAllReduce" if accepted else "host"}
        assert ("ranks 0 and 1 share a GPU" in job.output) != accepted


def test_an_older_nccl_cannot_be_allowed_to_share_a_gpu(simulated):
    job = simulated(sum_on_one_gpu, 2, NCCL_MULTI_RANK_GPU_ENABLE=1, SIMULATED_NCCL_VERSION=22907)
    assert job.succeed() == [({"host"}, 22907)] * 2


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("shared", "ranks 1 and 2 share a GPU"),
        ("absent", "rank 1 cannot load NCCL"),
        ("old", "rank 0 cannot load NCCL (its version, 21903, is older than 2.20)"),
        ("mixed", "ranks 0 and 1 have different versions of NCCL"),
    ],
)
def test_the_host_serves_where_nccl_cannot_and_says_so_once(simulated, trouble, reason):
    changes = {
        "absent": (1, "HVDLIB_NCCL_LIBRARY=/nowhere/libnccl.so.2"),
        "old": (0, "SIMULATED_NCCL_VERSION=21903"),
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
