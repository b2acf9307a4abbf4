"""Horovod's questions about what it was compiled with, as they apply to hvdlib."""

from hvdlib._queries import mpi_enabled


def gloo_built() -> bool:
    """True: scripts ask this to learn whether a job can start without MPI."""
    return True


def gloo_enabled() -> bool:
    """Whether this job was started without MPI."""
    return not mpi_enabled()


def nccl_built() -> int:
    """NCCL's version code, or 0 without it."""
    return 0


def cuda_built() -> bool:
    return False


def rocm_built() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False
