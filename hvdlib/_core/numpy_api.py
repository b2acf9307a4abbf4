"""The collectives on NumPy and CuPy arrays."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

from hvdlib import _native
from hvdlib._core.arrays import Array, NumpyArrays
from hvdlib._core.collectives import Collectives
from hvdlib._core.dispatch import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from hvdlib._core.process_set import global_process_set

F = TypeVar("F", bound=Callable[..., Any])

_numpy: Collectives[Array] = Collectives(NumpyArrays())


def _with_fast_path(general: F, kind: _native.Kind, in_place: bool = False) -> F:
    fast_path = _native.fast_path(general, kind, in_place, False, global_process_set)
    update_wrapper(fast_path, general).__module__ = "hvdlib"
    return cast(F, fast_path)


allreduce = _with_fast_path(_numpy.allreduce, ALLREDUCE)
allreduce_ = _with_fast_path(_numpy.allreduce_, ALLREDUCE, in_place=True)
allreduce_async = _numpy.allreduce_async
allreduce_async_ = _numpy.allreduce_async_
grouped_allreduce = _numpy.grouped_allreduce
grouped_allreduce_ = _numpy.grouped_allreduce_
grouped_allreduce_async = _numpy.grouped_allreduce_async
grouped_allreduce_async_ = _numpy.grouped_allreduce_async_
allgather = _with_fast_path(_numpy.allgather, ALLGATHER)
allgather_async = _numpy.allgather_async
grouped_allgather = _numpy.grouped_allgather
grouped_allgather_async = _numpy.grouped_allgather_async
broadcast = _with_fast_path(_numpy.broadcast, BROADCAST)
broadcast_ = _with_fast_path(_numpy.broadcast_, BROADCAST, in_place=True)
broadcast_async = _numpy.broadcast_async
broadcast_async_ = _numpy.broadcast_async_
alltoall = _with_fast_path(_numpy.alltoall, ALLTOALL)
alltoall_async = _numpy.alltoall_async
reducescatter = _with_fast_path(_numpy.reducescatter, REDUCESCATTER)
reducescatter_async = _numpy.reducescatter_async
grouped_reducescatter = _numpy.grouped_reducescatter
grouped_reducescatter_async = _numpy.grouped_reducescatter_async
barrier = _numpy.barrier
join = _numpy.join
