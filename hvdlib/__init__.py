"""Collectives on NumPy and CuPy arrays, with Horovod's API."""

from hvdlib import elastic
from hvdlib._base.errors import (
    DeviceError,
    DivergenceError,
    HorovodInternalError,
    MismatchError,
    PeerLostError,
    StallError,
)
from hvdlib._core.arrays import empty
from hvdlib._core.compression import Compression
from hvdlib._core.dispatch import Adasum, Average, Max, Min, Product, Sum
from hvdlib._core.handles import poll, synchronize
from hvdlib._core.lifecycle import init, is_initialized, shutdown
from hvdlib._core.numpy_api import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    join,
    reducescatter,
    reducescatter_async,
)
from hvdlib._core.objects import allgather_object, broadcast_object
from hvdlib._core.process_set import ProcessSet, global_process_set
from hvdlib._core.queries import (
    cross_rank,
    cross_size,
    cuda_built,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    size,
)
from hvdlib._core.registration import add_process_set, remove_process_set
from hvdlib._core.timeline import start_timeline, stop_timeline
from hvdlib._devices.choice import local_device
from hvdlib._devices.for_cupy import pin_device
from hvdlib._launcher.run import (
    run as run,  # Not in __all__, which every framework's module repeats.
)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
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
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "elastic",
    "empty",
    "global_process_set",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_device",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "pin_device",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
