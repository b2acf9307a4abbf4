"""The public names that `hvdlib` and its three framework modules share."""

from hvdlib._core.dispatch import Adasum, Average, Max, Min, Product, Sum
from hvdlib._core.lifecycle import init, is_initialized, shutdown
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.queries import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    size,
)
from hvdlib._core.registration import add_process_set, remove_process_set
from hvdlib._core.timeline import start_timeline, stop_timeline
from hvdlib._devices.choice import local_device
from hvdlib._errors import (
    DeviceError,
    DivergenceError,
    HorovodInternalError,
    MismatchError,
    PeerLostError,
    StallError,
)

__all__ = [
    "Adasum",
    "Average",
    "DeviceError",
    "DivergenceError",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerLostError",
    "ProcessSet",
    "Product",
    "StallError",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_device",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
