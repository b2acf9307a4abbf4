"""A rank is killed, stopped or interrupted halfway through a large allreduce."""

import os
import signal

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import (
    await_stop,
    caught,
    fetch,
    post,
    send,
    when_half_written,
)
from jobs.job import assert_lost

pytestmark = pytest.mark.ranks(1)

LENGTH = 6 << 20
PATHS = {
    "staged": {"via": "plain", "pull_threshold": 0},
    "cma": {"via": "plain", "pull_threshold": "1MiB"},
    "mpi": {"via": "mpirun-mpi"},
}


@pytest.mark.parametrize("path", PATHS)
def test_killed(launch, path):
    def program(rank):
        hvdlib.init()
        data = np.ones(LENGTH, "float32")
        if rank == 1:
            when_half_written(data, lambda: (post("fired", True), send(1, signal.SIGKILL)))
        return caught(hvdlib.allreduce_, data, name="big")

    job = launch(program, 3, **PATHS[path]).wait()
    assert job.posted("fired")
    assert any(job.statuses)
    if path != "mpi":  # whose launcher kills the survivors
        for rank in (0, 2):
            assert_lost(job.results[rank], 1, "killed", "'big'")


@pytest.mark.parametrize("path", PATHS)
def test_stopped_briefly(launch, path):
    def program(rank):
        hvdlib.init()
        data = np.full(LENGTH, rank + 1, "float32")
        if rank == 1:
            when_half_written(data, lambda: send(1, signal.SIGSTOP))
        if rank != 0:
            return np.unique(hvdlib.allreduce_(data, op=hvdlib.Sum)).tolist()
        handle = hvdlib.allreduce_async_(data, op=hvdlib.Sum)
        await_stop(1)
        post("finished early", hvdlib.poll(handle))
        send(1, signal.SIGCONT)
        return np.unique(hvdlib.synchronize(handle)).tolist()

    job = launch(program, 3, **PATHS[path])
    assert job.succeed() == [[6]] * 3
    assert job.posted("finished early") is False


@pytest.mark.parametrize("path", PATHS)
def test_a_peer_that_resumes_after_an_abort_corrupts_nothing(launch, path):
    def program(rank):
        hvdlib.init()
        data = np.ones(LENGTH, "float32")
        if rank == 1:
            when_half_written(data, lambda: send(1, signal.SIGSTOP))
        error = caught(hvdlib.allreduce_, data, name="big", op=hvdlib.Sum)
        if rank == 1:
            post("resumed")
            intact = None
        else:
            data[:] = -7  # the memory now serves another purpose
            post(f"reused {rank}")
            if rank == 0:
                fetch("reused 2")
                await_stop(1)
                send(1, signal.SIGCONT)
            fetch("resumed")
            intact = bool((data == -7).all())
        hvdlib.shutdown()
        del os.environ["HVDLIB_DEADLOCK_TIME_SECONDS"]
        hvdlib.init()
        again = hvdlib.allreduce(np.ones(LENGTH, "float32"), op=hvdlib.Sum)
        return error, intact, np.unique(again).tolist()

    results = launch(program, 3, deadlock_time_seconds=1, **PATHS[path]).succeed()
    for error, intact, _ in (results[0], results[2]):
        assert isinstance(error, hvdlib.StallError), repr(error)
        assert 1 in error.ranks
        assert "unresponsive" in str(error)
        assert intact
    # It must not return a sum of memory that its owners had reused.
    assert isinstance(results[1][0], hvdlib.HorovodInternalError)
    assert [again for _, _, again in results] == [[3]] * 3


@pytest.mark.parametrize("path", PATHS)
def test_interrupted(launch, path):
    def program(rank):
        hvdlib.init()
        data = np.ones(LENGTH, "float32")
        if rank == 1:  # holds the operation open until rank 0 has left it
            when_half_written(data, lambda: (send(0, signal.SIGINT), fetch("reused")))
        error = caught(hvdlib.allreduce_, data, name="big", op=hvdlib.Sum)
        data[:] = -7
        if rank == 0:
            post("reused")
        hvdlib.shutdown()
        hvdlib.init()
        again = hvdlib.allreduce(np.ones(LENGTH, "float32"), op=hvdlib.Sum)
        return error, bool((data == -7).all()), np.unique(again).tolist()

    results = launch(program, 3, **PATHS[path]).succeed()
    assert isinstance(results[0][0], KeyboardInterrupt)
    for error, _, _ in results[1:]:
        assert_lost(error, 0, "interrupted by KeyboardInterrupt", "'big'")
    assert [result[1:] for result in results] == [(True, [3])] * 3
