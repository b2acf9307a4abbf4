"""The collectives on NumPy and CuPy arrays."""

from hvdlib import _native
from hvdlib._core.arrays import Array, NumpyArrays
from hvdlib._core.collectives import Collectives
from hvdlib._core.fast_path import with_fast_path

_numpy: Collectives[Array] = Collectives(NumpyArrays())
_plain = _native.plain_arrays()

allreduce = with_fast_path(_numpy.allreduce, _plain, "hvdlib")
allreduce_ = with_fast_path(_numpy.allreduce_, _plain, "hvdlib")
allreduce_async = with_fast_path(_numpy.allreduce_async, _plain, "hvdlib")
allreduce_async_ = with_fast_path(_numpy.allreduce_async_, _plain, "hvdlib")
grouped_allreduce = _numpy.grouped_allreduce
grouped_allreduce_ = _numpy.grouped_allreduce_
grouped_allreduce_async = _numpy.grouped_allreduce_async
grouped_allreduce_async_ = _numpy.grouped_allreduce_async_
allgather = with_fast_path(_numpy.allgather, _plain, "hvdlib")
allgather_async = with_fast_path(_numpy.allgather_async, _plain, "hvdlib")
grouped_allgather = _numpy.grouped_allgather
grouped_allgather_async = _numpy.grouped_allgather_async
broadcast = with_fast_path(_numpy.broadcast, _plain, "hvdlib")
broadcast_ = with_fast_path(_numpy.broadcast_, _plain, "hvdlib")
broadcast_async = with_fast_path(_numpy.broadcast_async, _plain, "hvdlib")
broadcast_async_ = with_fast_path(_numpy.broadcast_async_, _plain, "hvdlib")
alltoall = with_fast_path(_numpy.alltoall, _plain, "hvdlib")
alltoall_async = _numpy.alltoall_async
reducescatter = with_fast_path(_numpy.reducescatter, _plain, "hvdlib")
reducescatter_async = with_fast_path(_numpy.reducescatter_async, _plain, "hvdlib")
grouped_reducescatter = _numpy.grouped_reducescatter
grouped_reducescatter_async = _numpy.grouped_reducescatter_async
reduce = _numpy.reduce
reduce_async = _numpy.reduce_async
gather = _numpy.gather
gather_async = _numpy.gather_async
scatter = _numpy.scatter
scatter_async = _numpy.scatter_async
send = with_fast_path(_numpy.send, _plain, "hvdlib")
send_async = with_fast_path(_numpy.send_async, _plain, "hvdlib")
recv = with_fast_path(_numpy.recv, _plain, "hvdlib")
recv_async = with_fast_path(_numpy.recv_async, _plain, "hvdlib")
barrier = _numpy.barrier
join = _numpy.join
