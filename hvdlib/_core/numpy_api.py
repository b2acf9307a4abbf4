"""The collectives on NumPy and CuPy arrays."""

from hvdlib import _native
from hvdlib._core.arrays import Array, NumpyArrays
from hvdlib._core.collectives import Collectives
from hvdlib._core.dispatch import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from hvdlib._core.fast_path import with_fast_path

_numpy: Collectives[Array] = Collectives(NumpyArrays())
_plain = _native.plain_arrays()

allreduce = with_fast_path(_numpy.allreduce, ALLREDUCE, _plain, "hvdlib")
allreduce_ = with_fast_path(_numpy.allreduce_, ALLREDUCE, _plain, "hvdlib", in_place=True)
allreduce_async = _numpy.allreduce_async
allreduce_async_ = _numpy.allreduce_async_
grouped_allreduce = _numpy.grouped_allreduce
grouped_allreduce_ = _numpy.grouped_allreduce_
grouped_allreduce_async = _numpy.grouped_allreduce_async
grouped_allreduce_async_ = _numpy.grouped_allreduce_async_
allgather = with_fast_path(_numpy.allgather, ALLGATHER, _plain, "hvdlib")
allgather_async = _numpy.allgather_async
grouped_allgather = _numpy.grouped_allgather
grouped_allgather_async = _numpy.grouped_allgather_async
broadcast = with_fast_path(_numpy.broadcast, BROADCAST, _plain, "hvdlib")
broadcast_ = with_fast_path(_numpy.broadcast_, BROADCAST, _plain, "hvdlib", in_place=True)
broadcast_async = _numpy.broadcast_async
broadcast_async_ = _numpy.broadcast_async_
alltoall = with_fast_path(_numpy.alltoall, ALLTOALL, _plain, "hvdlib")
alltoall_async = _numpy.alltoall_async
reducescatter = with_fast_path(_numpy.reducescatter, REDUCESCATTER, _plain, "hvdlib")
reducescatter_async = _numpy.reducescatter_async
grouped_reducescatter = _numpy.grouped_reducescatter
grouped_reducescatter_async = _numpy.grouped_reducescatter_async
barrier = _numpy.barrier
join = _numpy.join
