"""Collectives and data-parallel training for PyTorch, with the API of `horovod.torch`."""

# First, so that a missing torch is reported with advice.
from hvdlib.torch import _internals

# isort: split
from _hvdbase.torch_backend import register as _register_backend
from hvdlib import _api, allgather_object, broadcast_object, poll, synchronize
from hvdlib._api import *  # noqa: F403
from hvdlib._core import module_views as _views
from hvdlib.torch import elastic
from hvdlib.torch._batch_norm.layer import SyncBatchNorm
from hvdlib.torch._broadcast.optimizer_state import broadcast_optimizer_state
from hvdlib.torch._broadcast.parameters import broadcast_parameters, diverged_parameters
from hvdlib.torch._collectives import (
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
    gather,
    gather_async,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    recv,
    recv_async,
    reduce,
    reduce_async,
    reducescatter,
    reducescatter_async,
    scatter,
    scatter_async,
    send,
    send_async,
)
from hvdlib.torch._compression import Compression
from hvdlib.torch._device import pin_device
from hvdlib.torch._optimizer import DistributedOptimizer, join
from hvdlib.torch._sparse import sparse_allreduce_async
from hvdlib.torch._tensors import empty

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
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
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "diverged_parameters",
    "elastic",
    "empty",
    "gather",
    "gather_async",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "pin_device",
    "poll",
    "recv",
    "recv_async",
    "reduce",
    "reduce_async",
    "reducescatter",
    "reducescatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _api.__all__

_register_backend()
_internals.guard_torch_save()
_views.add_common_submodules(__name__)
_views.add_submodule(__name__, "optimizer", ["DistributedOptimizer"])
_views.add_submodule(__name__, "sync_batch_norm", ["SyncBatchNorm"])
