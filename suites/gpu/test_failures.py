"""Mistakes and losses end in an error on every rank, with the GPU's kernels stopped."""

import ctypes
import signal
from unittest import mock

import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import counter, driver, fetched, held, nccl, nccl_calls, start
from jobs.inside_rank import caught, fetch, post, send, until
from jobs.job import assert_lost

pytestmark = pytest.mark.ranks(1)


def test_ranks_that_mix_cpu_and_gpu_tensors_are_told_and_can_go_on(on_gpus):
    def program(rank):
        cupy, host = start(), np.ones(3, "float32")
        errors = []
        for name in (None, "named"):
            hvd.allreduce(host, name=name)  # so that its signature is cached
            errors.append(caught(hvd.allreduce, cupy.asarray(host) if rank else host, name=name))
        assert fetched(hvd.allreduce(cupy.asarray(host))).tolist() == [1, 1, 1]
        return errors

    for errors in on_gpus(program, 2).succeed():
        for error in errors:
            assert isinstance(error, hvd.MismatchError)
            assert "disagree on the device, CPU or GPU" in str(error)
            assert "rank 1: allreduce of float32[3] on the GPU" in str(error)


def test_calls_that_cannot_work_are_refused(simulated):
    def program(rank):
        cupy = start()
        tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
        with pytest.raises(ValueError, match="tensors 0 and 1 of the group are on different dev"):
            hvd.grouped_allreduce([tensor, np.ones(3)])
        with pytest.raises(ValueError, match="overlaps itself"):
            hvd.allreduce_(cupy.broadcast_to(tensor, (2, 3)))
        with cupy.cuda.Device(5), pytest.raises(ValueError, match=f"GPU 5, but .* GPU {rank} "):
            hvd.allreduce(cupy.asarray(np.ones(3)))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            driver().simCapture(ctypes.c_void_p(stream.ptr), 1)
            with pytest.raises(ValueError, match="CUDA graph"):
                hvd.allreduce(tensor)
        # The capture goes on, and work on other streams does not spoil it.
        assert fetched(hvd.allreduce(tensor, op=hvd.Sum)).tolist() == [2, 2, 2]

    simulated(program, 2).succeed()


def stuck_in_a_kernel(fault):
    """Rank 1's kernel never moves data. Once all are running, it calls `fault`."""

    def program(rank):
        cupy = start()
        tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
        pair = hvd.add_process_set([0, 2])
        if rank != 1:
            hvd.allreduce(tensor, process_set=pair)
        nccl().simNcclHold(int(rank == 1))
        started = counter("kernels started")
        handle = hvd.allreduce_async_(tensor, name="gradient")
        until(lambda: counter("kernels started") > started, "the kernel")
        post(f"running {rank}")
        if rank == 1:
            fetch("running 0"), fetch("running 2")
            fault()
        error = caught(hvd.synchronize, handle)
        assert counter("kernels ended") == started + 1
        if rank != 1:
            # The GPU is free again for a set that has lost nobody.
            assert fetched(hvd.allreduce(cupy.asarray([rank + 0.0]), process_set=pair)) == 1
        return error

    return program


def test_a_killed_rank_stops_the_survivors_kernels(simulated):
    job = simulated(stuck_in_a_kernel(lambda: signal.raise_signal(signal.SIGKILL)), 3).wait()
    for rank in (0, 2):
        assert_lost(job.results[rank], 1, "killed", "'gradient'")


def test_a_rank_that_dies_within_nccl_is_named_and_the_others_go_on(on_gpus):
    def program(rank):
        cupy = start()
        pair = hvd.add_process_set([0, 2])
        tensor = hvd.allreduce(cupy.asarray(np.zeros(1 << 22, "float32")))

        def reduce_until_it_fails():
            while True:
                hvd.allreduce_(tensor, name="gradient")

        if rank == 1:
            hvd.allreduce_async_(tensor, name="gradient")
            until(lambda: nccl_calls()["ncclAllReduce"] == 2, "the call of NCCL")
            signal.raise_signal(signal.SIGKILL)
        error = caught(reduce_until_it_fails)
        assert fetched(hvd.allreduce(cupy.asarray([rank + 0.0]), process_set=pair)) == 1
        return error

    job = on_gpus(program, 3).wait()
    assert job.statuses == [0, -signal.SIGKILL, 0]
    for rank in (0, 2):
        assert_lost(job.results[rank], 1)


def test_an_asynchronous_nccl_error_reaches_every_rank(simulated):
    results = simulated(stuck_in_a_kernel(lambda: nccl().simNcclFail(6)), 3).succeed()
    assert type(results[1]) is hvd.HorovodInternalError
    assert "there was a network error" in str(results[1])
    for rank in (0, 2):
        assert_lost(results[rank], 1, "there was a network error")


def test_a_fault_on_the_gpu_reaches_every_rank(simulated):
    program = stuck_in_a_kernel(lambda: driver().simFail(b"cuEventQuery", 700))
    results = simulated(program, 3).succeed()
    for rank in (0, 2):
        assert_lost(results[rank], 1, "on GPU 1 gave CUDA_ERROR_ILLEGAL_ADDRESS")


def test_a_rank_is_blamed_for_its_death_even_if_nccl_notices_first(simulated):
    def program(rank):
        cupy = start()
        tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
        nccl().simNcclHold(1)
        handle = hvd.allreduce_async(tensor)
        until(lambda: counter("kernels started") == 2, "the kernel")
        if rank == 0:
            nccl().simNcclFail(6)
            assert not hvd.poll(handle)
            send(1, signal.SIGKILL)
        return caught(hvd.synchronize, handle)

    assert_lost(simulated(program, 2).wait().results[0], 1, "killed")


def test_ctrl_c_ends_a_wait_for_a_kernel(simulated):
    def program(rank):
        cupy = start()
        tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
        nccl().simNcclHold(1)
        if rank == 0:
            return caught(hvd.allreduce, tensor)
        handle = hvd.allreduce_async(tensor)
        until(lambda: counter("kernels started") == 2, "the kernel")
        send(0, signal.SIGINT)
        return caught(hvd.synchronize, handle)

    interruption, error = simulated(program, 2).succeed()
    assert isinstance(interruption, KeyboardInterrupt)
    assert_lost(error, 0, "KeyboardInterrupt")


def test_a_loss_is_reported_while_the_programs_stream_is_still_busy(on_gpus):
    def program(rank):
        cupy = start()
        tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
        late = cupy.empty(3)
        with cupy.cuda.Stream(non_blocking=True) as stream, held(stream):
            cupy.copyto(late, tensor)
            handle = hvd.allreduce_async(late, name="late")
            hvd.barrier()
            if rank == 1:
                signal.raise_signal(signal.SIGKILL)
            return caught(hvd.synchronize, handle)

    assert_lost(on_gpus(program, 2).wait().results[0], 1, "'late'")


@pytest.mark.parametrize("blocks", [True, False])
def test_no_memory_for_a_gathered_result_reaches_every_rank(simulated, blocks):
    def program(rank):
        cupy = start()
        tensor = cupy.asarray(np.ones(3))
        if rank == 1:
            cupy.empty = mock.Mock(side_effect=MemoryError("48 bytes are too many"))
        if blocks:
            return caught(hvd.allgather, tensor)
        return caught(hvd.synchronize, hvd.allgather_async(tensor))

    survivor, own = simulated(program, 2).succeed()
    assert "could not allocate a gathered result: MemoryError: 48 bytes" in str(own)
    assert_lost(survivor, 1, "48 bytes are too many")
