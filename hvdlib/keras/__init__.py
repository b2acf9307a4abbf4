"""Data-parallel training for Keras, with the API of `horovod.keras` and `horovod.tensorflow.keras`.

It serves Keras 3 on the tensorflow and torch backends, and tf-keras.
"""

from hvdlib import _api, allgather_object, broadcast_object
from hvdlib._api import *  # noqa: F403
from hvdlib.keras import callbacks, elastic
from hvdlib.keras._batch_norm import SyncBatchNormalization
from hvdlib.keras._collectives import (
    Compression,
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    pin_device,
    reducescatter,
)
from hvdlib.keras._loading import load_model
from hvdlib.keras._model_broadcast import broadcast_variables
from hvdlib.keras._optimizer.wrapper import DistributedOptimizer, PartialDistributedOptimizer
from hvdlib.keras._optimizer.wrapper import overrule_auto_jit_compile as _overrule_auto_jit_compile

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "elastic",
    "load_model",
    "pin_device",
    "reducescatter",
]
__all__ += _api.__all__

_overrule_auto_jit_compile()
