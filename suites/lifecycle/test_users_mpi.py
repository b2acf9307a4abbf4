"""The program initialises or finalises MPI itself."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import caught, fetch, post
from jobs.job import MPI_LAUNCHERS, assert_lost

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize(
    ("via", "level"),
    [
        ("mpirun-shm", "single"),
        *[("mpirun-mpi", level) for level in ("single", "funneled", "serialized", "multiple")],
    ],
)
def test_the_thread_level_is_respected(launch, via, level):
    def program(_):
        import mpi4py

        mpi4py.rc.thread_level = level
        hvdlib.init()
        handle = hvdlib.allreduce_async(np.ones(1 << 19), op=hvdlib.Sum)
        total = hvdlib.synchronize(handle).min()
        with ThreadPoolExecutor() as pool:
            elsewhere = pool.submit(caught, hvdlib.allreduce, np.ones(1), op=hvdlib.Sum).result()
        hvdlib.barrier()
        tasks = Path("/proc/self/task").glob("*/comm")
        background = "hvdlib-progress" in str([caught(task.read_text) for task in tasks])
        return total, hvdlib.mpi_threads_supported(), background, elsewhere

    for total, supported, background, elsewhere in launch(program, 2, via).succeed():
        assert (total, supported) == (2, level == "multiple")
        assert background == (level == "multiple" or via == "mpirun-shm")
        if via == "mpirun-mpi" and level in ("single", "funneled"):
            assert "thread_level='multiple'" in str(elsewhere)
        else:
            assert elsewhere == 2


@pytest.mark.parametrize("via", MPI_LAUNCHERS)
def test_mpi_is_started_and_ended_where_mpi4py_was_told_not_to(launch, via):
    def program(_):
        import mpi4py

        mpi4py.rc.initialize = False
        hvdlib.init()
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item(), hvdlib.mpi_threads_supported()

    job = launch(program, 2, via)
    assert job.succeed() == [(2, True)] * 2
    assert job.output == ""


@pytest.mark.parametrize("via", MPI_LAUNCHERS)
def test_the_program_may_finalize_mpi_without_shutting_down(launch, via):
    def program(rank):
        from mpi4py import MPI

        hvdlib.init()
        data = np.ones(1 << 21)
        hvdlib.allreduce_async_(data, op=hvdlib.Sum)
        post(f"submitted {rank}")
        fetch(f"submitted {1 - rank}")
        MPI.Finalize()
        after = hvdlib.rank(), caught(hvdlib.barrier)
        hvdlib.shutdown()
        return np.unique(data).tolist(), *after, caught(hvdlib.init)

    job = launch(program, 2, via)
    for rank, (values, own_rank, late_call, late_init) in enumerate(job.succeed()):
        assert (values, own_rank) == ([2], rank)
        assert isinstance(late_call, hvdlib.HorovodInternalError)
        assert "finalized MPI" in str(late_call)
        assert isinstance(late_init, ValueError)
        assert "finalized" in str(late_init)
    assert job.output == ""


@pytest.mark.parametrize("via", MPI_LAUNCHERS)
def test_peers_do_not_wait_for_a_rank_that_finalizes_early(launch, via):
    def program(rank):
        from mpi4py import MPI

        hvdlib.init()
        return MPI.Finalize() if rank == 0 else caught(hvdlib.barrier)

    assert_lost(launch(program, 2, via).succeed()[1], 0, "finalized MPI")


def test_ranks_on_two_hosts_start_over_loopback_and_hear_of_a_loss(launch):
    def program(rank):
        os.environ["HVDLIB_HOST_ID"] = f"host {rank // 2}"
        for _ in range(2):
            hvdlib.shutdown()
            hvdlib.init()
            total = hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()
        return total, hvdlib.local_size(), None if rank == 2 else caught(hvdlib.barrier)

    results = launch(program, 3, "mpirun").succeed()
    assert [result[:2] for result in results] == [(3, 2), (3, 2), (3, 1)]
    for _, _, error in results[:2]:
        assert_lost(error, 2, "exited")
