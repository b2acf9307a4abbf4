"""Collectives and data-parallel training for TensorFlow, with the API of `horovod.tensorflow`."""

from typing import Any as _Any

# First, so that a missing TensorFlow is reported with advice.
from hvdlib.tensorflow import _patches  # noqa: F401

# isort: split
from hvdlib import (
    Adasum,
    Average,
    DeviceError,
    DivergenceError,
    HorovodInternalError,
    Max,
    Min,
    MismatchError,
    PeerLostError,
    ProcessSet,
    Product,
    StallError,
    Sum,
    add_process_set,
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_homogeneous,
    is_initialized,
    local_device,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    rank,
    remove_process_set,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from hvdlib._core.queries import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    nccl_built,
    rocm_built,
)
from hvdlib.tensorflow import _setup, elastic
from hvdlib.tensorflow._collectives import (
    allgather,
    allgather_object,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    reducescatter,
    size_op,
)
from hvdlib.tensorflow._compression import Compression
from hvdlib.tensorflow._device import pin_device
from hvdlib.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from hvdlib.tensorflow._v1 import (
    BroadcastGlobalVariablesHook,
    DistributedOptimizer,
    broadcast_global_variables,
)

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DeviceError",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "DivergenceError",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PartialDistributedGradientTape",
    "PeerLostError",
    "ProcessSet",
    "Product",
    "StallError",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_device",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "pin_device",
    "process_set_included_op",
    "rank",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stop_timeline",
]

_setup.install()


def __getattr__(name: str) -> _Any:
    # Keras takes seconds to import, and settles on a backend when it is.
    if name == "SyncBatchNormalization":
        from hvdlib.keras import SyncBatchNormalization

        return SyncBatchNormalization
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
