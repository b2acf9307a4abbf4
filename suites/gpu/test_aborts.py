"""A member that leaves or is lost while kernels are in flight."""

import signal

import numpy as np
import pytest

import hvdlib as hvd
from gpu.rank import counter, fetched, held, nccl, start
from hvdlib._core.handles import finish_followed, follow
from hvdlib._core.harness_api import abort
from jobs.inside_rank import await_death, await_stop, caught, fetch, post, send, until
from jobs.job import assert_lost

pytestmark = pytest.mark.ranks(1)


def connected():
    cupy = start()
    tensor = hvd.allreduce(cupy.asarray(np.ones(3)))
    hvd.barrier()
    return cupy, tensor


def follow_a_kernel_that_rank_1_leaves(rank, number):
    """Rank 0 returns as a program would from reading the loss."""
    cupy, tensor = connected()
    assert isinstance(caught(hvd.allreduce, np.ones(rank + 1)), hvd.MismatchError)  # hides nothing
    nccl().simNcclHold(rank)
    follow(hvd.allreduce_async_(tensor, name="gradient"), 0)
    if rank == 1:
        fetch("followed")
        signal.raise_signal(number)
    post("followed")
    cupy.cuda.get_current_stream().synchronize()


def test_a_loss_frees_a_stream_that_follows_and_is_raised_once(simulated):
    def program(rank):
        follow_a_kernel_that_rank_1_leaves(rank, signal.SIGKILL)
        return caught(hvd.barrier), caught(finish_followed), caught(finish_followed)

    later, own, again = simulated(program, 2).wait().results[0]
    assert_lost(later, 1, "killed")
    assert_lost(own, 1, "killed", "'gradient'", "undefined")
    assert again is None


@pytest.mark.parametrize("has_been_told", [False, True])
def test_a_loss_in_the_last_step_is_raised_by_shutdown(simulated, has_been_told):
    def program(rank):
        follow_a_kernel_that_rank_1_leaves(rank, signal.SIGKILL)
        if has_been_told:
            caught(hvd.barrier)
        return caught(hvd.shutdown), hvd.is_initialized()

    error, is_initialized = simulated(program, 2).wait().results[0]
    assert not is_initialized
    if has_been_told:
        assert error is None
    else:
        assert_lost(error, 1, "'gradient'")


def test_a_loss_in_the_last_step_fails_a_program_that_just_ends(simulated):
    job = simulated(lambda rank: follow_a_kernel_that_rank_1_leaves(rank, signal.SIGKILL), 2)
    assert job.wait().statuses == [1, -signal.SIGKILL]
    assert "are undefined: rank 1 ended without shutting down" in job.output


def test_a_stopped_rank_frees_a_stream_that_follows_although_no_abort_returns(simulated):
    def program(rank):
        follow_a_kernel_that_rank_1_leaves(rank, signal.SIGSTOP)
        error = caught(finish_followed)
        hvd.shutdown()
        send(1, signal.SIGKILL)
        return error

    error = simulated(program, 2, deadlock_time_seconds=1).wait().results[0]
    assert isinstance(error, hvd.StallError)
    assert error.ranks == [1]


@pytest.mark.parametrize("how", ["shutdown", "kill"])
def test_idle_members_abort_too(simulated, how):
    def program(rank):
        connected()
        if rank == 1:
            fetch("idle 0"), fetch("idle 2")
            hvd.shutdown() if how == "shutdown" else signal.raise_signal(signal.SIGKILL)
        post(f"idle {rank}")
        until(lambda: counter("communicators") == 0, "the abort to return")

    assert simulated(program, 3).wait().statuses == [0, -signal.SIGKILL * (how == "kill"), 0]


def test_a_root_that_is_done_does_not_take_its_data_with_it(on_gpus):
    def program(rank):
        cupy, tensor = connected()
        hvd.broadcast_(tensor, 0)
        own = cupy.asarray(np.full(3, rank + 7.0))
        cupy.cuda.get_current_stream().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with held(stream):
                cupy.copyto(tensor, own)
                handle = hvd.broadcast_async_(tensor, 0)
                hvd.barrier()
                if rank == 1:
                    fetch("leaving")
            if rank == 0:
                post("leaving")
                hvd.shutdown()
            else:
                assert fetched(hvd.synchronize(handle)).tolist() == [7] * 3

    on_gpus(program, 2).succeed()


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_kernel_that_a_peers_abort_has_ended_is_no_success(simulated, is_stopped):
    def program(rank):
        _, tensor = connected()
        nccl().simNcclHold(int(rank == 0))
        started = counter("kernels started")
        handle = hvd.allreduce_async(tensor)
        until(lambda: counter("kernels started") > started, "the kernel")
        if rank == 1:
            post("running")
            if is_stopped:
                signal.raise_signal(signal.SIGSTOP)
            return caught(hvd.synchronize, handle)
        fetch("running")
        if is_stopped:
            await_stop(1)
        abort("gave up")
        until(lambda: counter("kernels aborted") == 1, "the kernel to end")
        return send(1, signal.SIGCONT)

    assert_lost(simulated(program, 2).succeed()[1], 0, "gave up")


def test_a_kernel_that_runs_after_its_error_cannot_spoil_what_the_stream_writes_next(simulated):
    def program(rank):
        cupy, tensor = connected()
        restored = cupy.asarray(np.full(3, 7.0))
        blocker, stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        cupy.cuda.get_current_stream().synchronize()
        with held(blocker):
            with blocker:
                first = hvd.allreduce_async(restored.copy())
            until(lambda: counter("groups") == 2, "the first launch")
            with stream:
                second = hvd.allreduce_async_(tensor)
                until(lambda: counter("groups") == 3, "the second launch")
                hvd.barrier()
                if rank == 1:
                    fetch("queued")
                    signal.raise_signal(signal.SIGKILL)
                post("queued")
                await_death(1)
                errors = [caught(hvd.synchronize, handle) for handle in (first, second)]
                cupy.copyto(tensor, restored)
        until(lambda: counter("kernels aborted") == 2, "the kernels")
        stream.synchronize()
        assert fetched(tensor).tolist() == [7] * 3
        return errors

    for error in simulated(program, 2).wait().results[0]:
        assert_lost(error, 1, "killed")
