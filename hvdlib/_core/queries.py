"""Where this rank stands in the job, and what the installation can do."""

from __future__ import annotations

import os
from collections import Counter
from importlib.util import find_spec

from hvdlib import _native
from hvdlib._core.process_set import observed
from hvdlib._core.runtime import current_runtime
from hvdlib._cuda import nccl
from hvdlib._cuda.driver import Driver
from hvdlib._settings import read_settings


@observed
def rank() -> int:
    """Returns this process's number in the job, from 0 to `size() - 1`.

    Raises:
        ValueError: `init` has not been called. The other queries about the job raise it too.
    """
    return current_runtime().job.rank


@observed
def size() -> int:
    """Returns the number of ranks in the job."""
    return current_runtime().job.size


@observed
def local_rank() -> int:
    """Returns this rank's position among the ranks on its host, from 0 to `local_size() - 1`.

    In an elastic job the ranks of a host are in slot order. A new worker gets the position of the
    one that it replaces, unless a lower slot is empty. Choose GPUs with `local_device()` there.
    """
    job = current_runtime().job
    local = [rank for rank, host in enumerate(job.hosts) if host == job.hosts[job.rank]]
    return sorted(local, key=job.slots.__getitem__ if job.slots else None).index(job.rank)


@observed
def local_size() -> int:
    """Returns the number of ranks on this host."""
    job = current_runtime().job
    return job.hosts.count(job.hosts[job.rank])


def _cross_hosts() -> list[str]:
    position = local_rank()
    return [
        host for host, ranks in Counter(current_runtime().job.hosts).items() if ranks > position
    ]


@observed
def cross_rank() -> int:
    """Returns this host's position among the hosts that have a rank with this `local_rank()`."""
    return _cross_hosts().index(current_runtime().job.hosts[rank()])


@observed
def cross_size() -> int:
    """Returns the number of hosts that have a rank with this `local_rank()`."""
    return len(_cross_hosts())


def is_homogeneous() -> bool:
    """Returns whether all hosts run the same number of ranks."""
    return len(set(Counter(current_runtime().job.hosts).values())) == 1


def mpi_built() -> bool:
    """Returns whether mpi4py is installed. hvdlib loads MPI through it at run time."""
    return find_spec("mpi4py") is not None


def mpi_enabled() -> bool:
    """Returns whether the job was started through MPI, whichever backend moves its data."""
    return current_runtime().job.mpi is not None


def mpi_threads_supported() -> bool:
    """Returns whether MPI allows calls from several threads at once.

    Raises:
        ValueError: The job was not started through MPI.
    """
    if not mpi_enabled():
        raise ValueError("this job was not started through MPI")
    from hvdlib._bootstrap.mpi import threads_supported

    return threads_supported()


def gloo_built() -> bool:
    """Returns True. Horovod scripts ask this to learn whether a job can start without MPI."""
    return True


def gloo_enabled() -> bool:
    """Returns whether the job was started without MPI. hvdlib does not use Gloo itself."""
    return not mpi_enabled()


def nccl_built() -> int:
    """Returns the version code of the NCCL that hvdlib can load, or 0 if there is none."""
    try:
        return _native.nccl_version(nccl.nccl_paths(read_settings(os.environ)))
    except RuntimeError:
        return 0


def cuda_built() -> bool:
    """Returns whether a CUDA driver is installed."""
    try:
        Driver()
    except OSError:
        return False
    return True


def rocm_built() -> bool:
    """Returns False. hvdlib does not support ROCm."""
    return False


def ddl_built() -> bool:
    """Returns False. hvdlib does not support IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Returns False. hvdlib does not support oneCCL."""
    return False
