"""Collectives and data-parallel training for TensorFlow, with the API of `horovod.tensorflow`."""

from typing import Any as _Any

# First, so that a missing TensorFlow is reported with advice.
from hvdlib.tensorflow import _patches  # noqa: F401

# isort: split
from hvdlib import _api
from hvdlib._api import *  # noqa: F403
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
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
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
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "pin_device",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _api.__all__

_setup.install()


def __getattr__(name: str) -> _Any:
    # Keras takes seconds to import, and settles on a backend when it is.
    if name == "SyncBatchNormalization":
        from hvdlib.keras import SyncBatchNormalization

        return SyncBatchNormalization
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
