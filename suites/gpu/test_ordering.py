"""GPU work is ordered with the program's streams, and between overlapping process sets."""

import gc
import random

import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import fetched, held, late_compression, start

pytestmark = pytest.mark.ranks(1)

BOTH_ROUTES = pytest.mark.parametrize("backend", ["auto", "shm"], ids=["nccl", "host"])


@BOTH_ROUTES
def test_an_input_is_read_only_after_the_callers_stream_has_made_it(on_gpus, backend):
    def program(rank):
        cupy = start()
        late, tensor = cupy.asarray(np.full(5, rank + 1.0)), cupy.asarray(np.zeros(5))
        cupy.cuda.get_current_stream().synchronize()
        hvd.allreduce(tensor)
        others = hvd.add_process_set([0, 1])
        with cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            cupy.copyto(tensor, late)
            handles = [hvd.allreduce_async(tensor, op=hvd.Sum), hvd.allgather_async(tensor[::5])]
            if rank != 2:
                # Another set's work on another stream is not held up, and gives time to go wrong.
                with cupy.cuda.Stream(non_blocking=True):
                    for _ in range(20):
                        assert fetched(hvd.allreduce(late, process_set=others))[0] == 1.5
            assert not any(map(hvd.poll, handles))
        assert [fetched(hvd.synchronize(h)).tolist() for h in handles] == [[6] * 5, [1, 2, 3]]

    on_gpus(program, 3, backend=backend).succeed()


def test_a_decompressed_result_is_complete_on_every_stream(simulated):
    def program(rank):
        cupy = start()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            own = cupy.asarray(np.full(2, rank + 1.0))
            late = late_compression(stream.ptr, cupy.ndarray.copy)
            assert fetched(hvd.allreduce(own, compression=late)).tolist() == [1.5, 1.5]
            assert fetched(hvd.reducescatter(own, compression=late)).tolist() == [1.5]
            results = hvd.grouped_allreduce([own, own[:1]], compression=late)
            assert [fetched(result).tolist() for result in results] == [[1.5, 1.5], [1.5]]

    simulated(program, 2).succeed()


@BOTH_ROUTES
def test_a_dropped_input_lives_until_it_has_been_read(on_gpus, backend):
    def program(rank):
        cupy = start()
        if rank == 1:
            hvd.allreduce(np.ones(1), name="dropped")
        handle = hvd.allreduce_async(cupy.asarray(np.full(9, rank + 1.0)), op=hvd.Sum, name="x")
        gc.collect()
        cupy.asarray(np.full(9, -1.0))
        cupy.cuda.get_current_stream().synchronize()
        if rank == 0:
            hvd.allreduce(np.ones(1), name="dropped")
        assert fetched(hvd.synchronize(handle)).tolist() == [3] * 9

    on_gpus(program, 2, backend=backend).succeed()


@BOTH_ROUTES
def test_overlapping_sets_may_submit_in_any_order(on_gpus, backend):
    def program(rank):
        cupy = start()
        sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2], [0, 1, 3])]
        own = [s for s in [*sets, hvd.global_process_set] if s.included()]
        dice, tensor = random.Random(rank), cupy.asarray(np.full(3, 10**rank))
        for _ in range(40):
            dice.shuffle(own)
            handles = [hvd.allreduce_async(tensor, op=hvd.Sum, process_set=s) for s in own]
            for process_set, handle in zip(own, handles, strict=True):
                total = sum(10**member for member in process_set.ranks)
                assert fetched(hvd.synchronize(handle)).tolist() == [total] * 3

    on_gpus(program, 4, backend=backend).succeed()


def test_host_and_gpu_tensors_in_one_round_stay_apart(on_gpus):
    def program(rank):
        cupy = start()
        if rank == 1:
            hvd.allreduce(np.ones(1), name="all are pending")
        tensors = [
            convert(np.full(4, rank + i)) for i in range(3) for convert in (np.copy, cupy.asarray)
        ]
        handles = [hvd.allreduce_async(t, op=hvd.Sum, name=str(i)) for i, t in enumerate(tensors)]
        if rank == 0:
            hvd.allreduce(np.ones(1), name="all are pending")
        results = list(map(hvd.synchronize, handles))
        assert [result[0] for result in results[::2]] == [1, 3, 5]
        assert [fetched(result)[0] for result in results[1::2]] == [1, 3, 5]

    on_gpus(program, 2).succeed()


def test_a_job_can_start_again_and_drop_process_sets(on_gpus):
    def program(rank):
        for _ in range(2):
            cupy = start()
            tensor, pair = cupy.asarray(np.full(3, rank + 1.0)), hvd.add_process_set([0, 1])
            if pair.included():
                assert fetched(hvd.allreduce(tensor, process_set=pair)).tolist() == [1.5] * 3
            assert fetched(hvd.allreduce(tensor, op=hvd.Sum)).tolist() == [6] * 3
            hvd.remove_process_set(pair)
            assert fetched(hvd.allgather(tensor[:1])).tolist() == [1, 2, 3]
            hvd.shutdown()

    on_gpus(program, 3).succeed()
