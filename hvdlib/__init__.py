"""Collectives on NumPy and CuPy arrays, with Horovod's API."""

from hvdlib import elastic
from hvdlib._calls import Adasum, Average, Max, Min, Product, Sum
from hvdlib._compression import Compression
from hvdlib._devices.choice import local_device
from hvdlib._devices.for_cupy import pin_device
from hvdlib._errors import (
    DeviceError,
    HorovodInternalError,
    MismatchError,
    PeerLostError,
    StallError,
)
from hvdlib._features import cuda_built, nccl_built
from hvdlib._handles import poll, synchronize
from hvdlib._lifecycle import init, is_initialized, shutdown
from hvdlib._numpy_api import (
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
from hvdlib._objects import allgather_object, broadcast_object
from hvdlib._process_set import ProcessSet, global_process_set
from hvdlib._queries import (
    cross_rank,
    cross_size,
    is_homogeneous,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    rank,
    size,
)
from hvdlib._registration import add_process_set, remove_process_set
from hvdlib._run import run as run  # Not in __all__, which every framework's module repeats.
from hvdlib._shared_arrays import empty
from hvdlib._timeline import start_timeline, stop_timeline

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DeviceError",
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
