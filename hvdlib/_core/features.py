"""Horovod's questions about what it was compiled with, as they apply to hvdlib."""

import os

from hvdlib import _native
from hvdlib._core.queries import mpi_enabled
from hvdlib._cuda import nccl
from hvdlib._cuda.driver import Driver
from hvdlib._settings import read_settings


def gloo_built() -> bool:
    """True: scripts ask this to learn whether a job can start without MPI."""
    return True


def gloo_enabled() -> bool:
    """Whether this job was started without MPI."""
    return not mpi_enabled()


def nccl_built() -> int:
    """The version code of the NCCL that hvdlib can load, or 0."""
    try:
        return _native.nccl_version(nccl.nccl_paths(read_settings(os.environ)))
    except RuntimeError:
        return 0


def cuda_built() -> bool:
    """Whether a CUDA driver is installed."""
    try:
        Driver()
    except OSError:
        return False
    return True


def rocm_built() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False
