"""A rank's place in the job."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hvdlib


def place(hvd):
    return hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("backend", ["shm", "mpi", "tcp"])
def test_one_host(hvd, world):
    assert (hvd.rank(), hvd.size()) == (world.rank, world.size)
    assert place(hvd) == (world.rank, world.size, 0, 1)
    assert hvd.is_homogeneous() is True
    assert hvd.is_initialized() is True


@pytest.mark.ranks(4)
@pytest.mark.parametrize("backend", ["mpi", "auto"])
@pytest.mark.parametrize(
    ("hosts", "places", "homogeneous"),
    [
        ("aabb", [(0, 2, 0, 2), (1, 2, 0, 2), (0, 2, 1, 2), (1, 2, 1, 2)], True),
        ("baba", [(0, 2, 0, 2), (0, 2, 1, 2), (1, 2, 0, 2), (1, 2, 1, 2)], True),
        ("abbb", [(0, 1, 0, 2), (0, 3, 1, 2), (1, 3, 0, 1), (2, 3, 0, 1)], False),
        ("abcd", [(0, 1, 0, 4), (0, 1, 1, 4), (0, 1, 2, 4), (0, 1, 3, 4)], True),
    ],
    ids=["blocks", "alternating", "uneven", "apart"],
)
def test_several_hosts(start, world, hosts, places, homogeneous):
    hvd = start(host_id=hosts[world.rank])
    assert place(hvd) == places[world.rank]
    assert hvd.is_homogeneous() is homogeneous
    assert hvd.allreduce(np.array([10 ** hvd.rank()]), op=hvd.Sum).tolist() == [1111]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["shm"])
def test_shared_memory_is_refused_across_hosts(start, world):
    with pytest.raises(ValueError, match="one host"):
        start(host_id=f"host{world.rank}")
    assert not hvdlib.is_initialized()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["mpi"])
def test_mpi_queries(hvd):
    assert hvd.mpi_built() is hvd.mpi_enabled() is hvd.mpi_threads_supported() is True


@pytest.mark.ranks(1)
def test_nothing_works_before_init():
    assert hvdlib.is_initialized() is False
    for query in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
        with pytest.raises(ValueError, match=r"init\(\)"):
            getattr(hvdlib, query)()
    for function in (hvdlib.allreduce, hvdlib.allgather, hvdlib.broadcast_object):
        with pytest.raises(hvdlib.HorovodInternalError, match=r"init\(\)"):
            function(np.ones(1))
    for function in (hvdlib.barrier, hvdlib.join):
        with pytest.raises(hvdlib.HorovodInternalError, match=r"init\(\)"):
            function()


@pytest.mark.ranks(1)
def test_without_a_launcher_the_job_is_one_rank_and_needs_no_mpi():
    script = (
        "import sys; sys.modules['mpi4py'] = None; import hvdlib; hvdlib.init(); "
        "print(hvdlib.rank(), hvdlib.size(), hvdlib.mpi_enabled(), "
        "hvdlib.allreduce([3.0], postscale_factor=2))"
    )
    # In a lone process, Open MPI 4's MPI_Init sets a launcher's variables, unseen by `os.environ`.
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=os.environ, text=True, timeout=60)
    assert output == "0 1 False [6.]\n"
