"""A rank is killed, stopped or interrupted halfway through a large collective."""

import os
import resource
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
    "zero copy": {"via": "plain"},
    "mpi": {"via": "mpirun-mpi"},
}
MOVES = {
    "broadcast": lambda data: hvdlib.broadcast_(data, 0, name="big"),
    "allgather": lambda data: hvdlib.allgather(np.ones(LENGTH // 3, "f"), name="big", out=data),
    "alltoall": lambda data: hvdlib.alltoall(np.ones(LENGTH, "f"), name="big", out=data),
}


def filled(path, value):
    data = (hvdlib.empty if path == "zero copy" else np.empty)(LENGTH, "float32")
    data[:] = value
    return data


@pytest.mark.parametrize("path", PATHS)
def test_killed(launch, path):
    def program(rank):
        hvdlib.init()
        data = filled(path, 1)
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
        data = filled(path, rank + 1)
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
        data = filled(path, 1)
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
        data = filled(path, 1)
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


@pytest.mark.parametrize(("ranks", "heap_can_grow"), [(2, True), (3, True), (2, False)])
@pytest.mark.parametrize("pending", [1, 2], ids=["offered with the round", "offered in a step"])
def test_a_resumed_peer_reaches_no_part_of_a_shared_array(launch, ranks, heap_can_grow, pending):
    """The slice starts and ends within pages, whose other bytes the program goes on using."""

    def program(rank):
        hvdlib.init()
        memory = filled("zero copy", 5)
        window = memory[3 + rank : rank - 1021]
        window[:] = 1
        if not heap_can_grow:
            resource.setrlimit(resource.RLIMIT_FSIZE, (memory.nbytes, memory.nbytes))
        if rank == 1:
            when_half_written(window[window.size // 16 :], lambda: send(1, signal.SIGSTOP))
        group = [window] if pending == 1 else [window, np.ones(1, "float32")]
        error = caught(hvdlib.grouped_allreduce_, group, op=hvdlib.Sum)
        kept = set(np.unique(window)) <= {1, ranks} and (memory == 5).sum() == 1024
        if rank != 1:
            memory[:] = -7
            post(f"reused {rank}")
        if rank == 0:
            fetch(f"reused {0 if ranks == 2 else 2}")
            await_stop(1)
            send(1, signal.SIGCONT)
        elif rank == 1:
            post("resumed")
        fetch("resumed")
        intact = rank == 1 or bool((memory == -7).all())
        hvdlib.shutdown()
        del os.environ["HVDLIB_DEADLOCK_TIME_SECONDS"]
        hvdlib.init()
        sums = []
        for part in (window, memory, memory[1 << 20 : 2 << 20]):
            part[:] = 2
            sums += np.unique(hvdlib.allreduce_(part, op=hvdlib.Sum)).tolist()
        return isinstance(error, hvdlib.HorovodInternalError), bool(kept), intact, sums

    results = launch(program, ranks, "plain", deadlock_time_seconds=1).succeed()
    assert results == [(True, True, True, [2 * ranks] * 3)] * ranks


def test_a_forked_child_still_shares_its_array_after_a_failed_allreduce(launch):
    def program(rank):
        hvdlib.init()
        data = filled("zero copy", 1)
        if rank == 1:
            when_half_written(data, lambda: send(1, signal.SIGKILL))
        elif (child := os.fork()) == 0:
            fetch("rewritten")
            os._exit(0 if (data == 9).all() else 1)
        error = caught(hvdlib.allreduce_, data[: LENGTH * 3 // 4], name="big")
        data[:] = 9
        post("rewritten")
        return error, os.waitpid(child, 0)[1]

    error, status = launch(program, 2, "plain").wait().results[0]
    assert_lost(error, 1, "killed", "'big'")
    assert status == 0


@pytest.mark.parametrize("kind", MOVES)
def test_killed_while_bytes_are_moved(launch, kind):
    def program(rank):
        hvdlib.init()
        data = filled("staged", 1)
        if rank == 1:
            when_half_written(data, lambda: (post("fired", True), send(1, signal.SIGKILL)))
        return caught(MOVES[kind], data)

    job = launch(program, 3, "plain").wait()
    assert job.posted("fired")
    for rank in (0, 2):
        assert_lost(job.results[rank], 1, "killed", "'big'")


@pytest.mark.parametrize("kind", MOVES)
def test_stopped_briefly_while_bytes_are_moved(launch, kind):
    """The others must not run ahead over buffers that it has yet to read."""

    def program(rank):
        hvdlib.init()
        ramp = np.arange(LENGTH, dtype="float32")
        data = ramp.copy() if (rank, kind) == (0, "broadcast") else filled("staged", -1)
        third = np.split(ramp, 3)[rank]
        if rank == 1:
            when_half_written(data, lambda: send(1, signal.SIGSTOP))
        if kind == "broadcast":
            handle = hvdlib.broadcast_async_(data, 0)
        elif kind == "allgather":
            handle = hvdlib.allgather_async(third, out=data)
        else:
            handle = hvdlib.alltoall_async(np.tile(third, 3), out=data)
        if rank == 0:
            await_stop(1)
            post("finished early", hvdlib.poll(handle))
            send(1, signal.SIGCONT)
        hvdlib.synchronize(handle)
        return np.array_equal(data, ramp)

    job = launch(program, 3, "plain")
    assert job.succeed() == [True] * 3
    assert job.posted("finished early") is False
