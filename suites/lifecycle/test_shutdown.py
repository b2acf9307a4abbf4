"""Shutdown needs no barrier before it."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import (
    await_stop,
    await_submission,
    caught,
    fetch,
    next_line,
    post,
    send,
    until,
)
from jobs.job import EACH_BACKEND, assert_lost


@pytest.fixture
def rank_0_gone(hvd, world):
    if world.rank == 0:
        hvd.shutdown()
    world.barrier()


@pytest.mark.ranks(2, 3)
@pytest.mark.usefixtures("rank_0_gone")
def test_an_invalid_call_after_a_peer_left_is_the_callers_own_error(hvd, world):
    if world.rank != 0:
        with pytest.raises(ValueError, match="alltoall"):
            hvd.alltoall(np.ones(world.size + 1))


@pytest.mark.ranks(2, 3)
@pytest.mark.usefixtures("rank_0_gone")
def test_every_valid_call_after_a_peer_left_names_it(hvd, world):
    if world.rank == 0:
        return
    data = np.ones(world.size)
    site = next_line()
    error = caught(lambda: hvd.allreduce(data, name="loss"))
    assert_lost(error, 0, "shut down", "allreduce", "'loss'", site)
    for call in (hvd.allgather, hvd.alltoall, hvd.reducescatter, hvd.allgather_object):
        assert_lost(caught(call, data), 0)
    assert_lost(caught(hvd.broadcast, data, 1), 0)
    assert_lost(caught(hvd.synchronize, hvd.allreduce_async(data)), 0)
    assert_lost(caught(hvd.add_process_set, [1]), 0)
    assert_lost(caught(hvd.barrier), 0)
    assert_lost(caught(hvd.join), 0)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("rank_0_gone")
def test_rank_and_size_work_until_a_ranks_own_shutdown(hvd, world):
    if world.rank != 0:
        assert_lost(caught(hvd.barrier), 0)
        assert (hvd.rank(), hvd.size(), hvd.local_size()) == (world.rank, 3, 3)
        hvd.shutdown()
    assert not hvd.is_initialized()
    for query in (hvd.rank, hvd.size):
        with pytest.raises(ValueError, match="init"):
            query()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("length", [1, 1 << 20])
def test_operations_that_all_submitted_complete(hvd, world, length):
    arrays = [np.full(length, world.rank + step, "float32") for step in range(5)]
    handles = [hvd.allreduce_async_(array, op=hvd.Sum) for array in arrays]
    world.barrier()
    if world.rank == 0:
        hvd.shutdown()
    world.barrier()  # the peers have not waited for anything yet
    if world.rank != 0:
        for handle in handles:
            hvd.synchronize(handle)
    for step, array in enumerate(arrays):
        assert (array == sum(range(step, step + world.size))).all()


@pytest.mark.ranks(3)
def test_a_rank_may_leave_the_moment_its_last_operation_returns(start, world):
    for cycle in range(30):
        hvd = start()
        total = hvd.allreduce(np.ones(1 << (cycle % 3 * 9)), op=hvd.Sum)
        hvd.shutdown()
        assert (total == world.size).all()


@pytest.mark.ranks(2, 3)
def test_shutdown_does_not_wait_for_an_operation_that_peers_never_submit(hvd, world):
    if world.rank == 0:
        hvd.allreduce_async(np.ones(3), name="only here")
        hvd.shutdown()
    world.barrier()
    if world.rank != 0:
        assert_lost(caught(hvd.allreduce, np.ones(3), name="only here"), 0, "shut down")


@pytest.mark.ranks(3)
def test_a_peers_shutdown_ends_an_operation_that_already_waits(hvd, world):
    handle = hvd.allreduce_async(np.ones(3)) if world.rank != 2 else None
    world.barrier()
    if world.rank == 2:
        hvd.shutdown()
    else:
        assert_lost(caught(hvd.synchronize, handle), 2, "shut down")


@pytest.mark.ranks(3)
def test_a_set_without_the_departed_rank_goes_on(hvd, world):
    pair = hvd.add_process_set([1, 2])
    if world.rank == 0:
        hvd.shutdown()
    world.barrier()
    if world.rank != 0:
        assert_lost(caught(hvd.barrier), 0)
        assert hvd.allreduce(np.array([world.rank]), op=hvd.Sum, process_set=pair) == 3


@pytest.mark.ranks(2)
def test_shutdown_frees_another_thread_from_its_wait(hvd, world):
    if world.rank == 0:
        outcome = []
        thread = threading.Thread(target=lambda: outcome.append(caught(hvd.barrier)))
        thread.start()
        await_submission()
        hvd.shutdown()
        thread.join()
        assert isinstance(outcome[0], hvd.HorovodInternalError)
        assert "this rank (0) shut down" in str(outcome[0])
    world.barrier()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_signal_handler_may_shut_down_during_a_wait(launch, via):
    def program(rank):
        hvdlib.init()
        if rank == 1:
            fetch("result 0")
            return caught(hvdlib.barrier)
        signal.signal(signal.SIGUSR1, lambda *_: hvdlib.shutdown())
        threading.Thread(
            target=lambda: (await_submission(), signal.raise_signal(signal.SIGUSR1))
        ).start()
        return caught(hvdlib.barrier)

    own, peers = launch(program, 2, via).succeed()
    assert "this rank (0) shut down" in str(own)
    assert_lost(peers, 0, "shut down")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", ["plain", "plain-tcp"])
def test_a_shutdown_within_a_shutdown_returns_once_the_engine_has_stopped(launch, via):
    """The first one waits for a stopped peer's answer when the signal comes."""

    def engine_threads():
        names = [caught(path.read_text) for path in Path("/proc/self/task").glob("*/comm")]
        return [name for name in names if str(name).startswith("hvdlib-watch")]

    def signal_once_closed():
        def is_closed():
            handle = caught(hvdlib.allreduce_async, 1)
            return isinstance(handle, Exception) or hvdlib.poll(handle)

        until(is_closed, "the first shutdown")
        signal.raise_signal(signal.SIGUSR1)

    def program(rank):
        hvdlib.init()
        hvdlib.barrier()
        if rank == 1:
            return signal.raise_signal(signal.SIGSTOP)
        await_stop(1)
        seen = [engine_threads()]

        def shut_down_again(*_):
            seen.append(hvdlib.is_initialized())
            hvdlib.shutdown()
            seen.append(engine_threads())

        signal.signal(signal.SIGUSR1, shut_down_again)
        hvdlib.allreduce_async(np.ones(1), name="unanswered")
        threading.Thread(target=signal_once_closed).start()
        hvdlib.shutdown()
        send(1, signal.SIGCONT)
        return seen

    before, was_within, after = launch(program, 2, via).succeed()[0]
    assert (len(before), was_within, after) == (1, True, [])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("via", EACH_BACKEND)
def test_a_program_may_end_with_work_in_flight_and_a_thread_waiting(launch, via):
    def program(rank):
        hvdlib.init()
        waiter = threading.Thread(target=caught, args=(hvdlib.allreduce, np.ones(2)), daemon=True)
        if rank == 0:
            waiter.start()
            await_submission()
        handle = hvdlib.allreduce_async(np.ones(1 << 21), name="last", op=hvdlib.Sum)
        post(f"submitted {rank}")
        fetch(f"submitted {1 - rank}")
        return hvdlib.synchronize(handle).min() if rank == 1 else None

    job = launch(program, 2, via)
    assert job.succeed()[1] == 2
    assert job.output == ""
