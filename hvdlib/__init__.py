"""Collectives on NumPy and CuPy arrays, with Horovod's API.

Example::

    import numpy as np
    import hvdlib as hvd

    hvd.init()
    mean = hvd.allreduce(np.full(3, float(hvd.rank())))

For a framework's tensors, import `hvdlib.torch`, `hvdlib.tensorflow` or `hvdlib.keras` instead.
"""

from importlib.util import find_spec as _find_spec

if not _find_spec("hvdlib._native"):
    raise ModuleNotFoundError(
        f"the hvdlib in {__path__[0]} has no compiled engine. If that is a source checkout, run "
        "Python from another folder. If it was installed for hvdtest alone, install it again with "
        "--force-reinstall --no-cache-dir, and without wheel.cmake=false.",
        name="hvdlib._native",
    )

from hvdlib import _api, _pickled_names, elastic
from hvdlib._api import *  # noqa: F403
from hvdlib._core.arrays import empty
from hvdlib._core.compression import Compression
from hvdlib._core.handles import poll, synchronize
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
    join,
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
from hvdlib._core.objects import allgather_object, broadcast_object
from hvdlib._devices.for_cupy import pin_device
from hvdlib._launcher.function.api import (
    run as run,  # Not in __all__: it would hide a program's own.
)

__all__ = [
    "Compression",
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
    "synchronize",
]
__all__ += _api.__all__

_pickled_names.install()
